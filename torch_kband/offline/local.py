"""A seat on one of this machine's devices: the handle, and as a program, the process that searches there."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from torch_kband.backend.report import RegionReport
from torch_kband.cache.captured import Captured
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.measure.channel import Broken, Channel
from torch_kband.measure.serve import Message, Server
from torch_kband.offline.region_search import search_captured, settings_for
from torch_kband.offline.spread import Lost
from torch_kband.settings import Settings


def local_devices(kind: str) -> list[torch.device]:
    if kind == "cpu":
        return [torch.device("cpu")]
    return [torch.device("cuda", number) for number in range(torch.cuda.device_count() * torch.cuda.is_available())]


class LocalSeat:
    """Its process shares the cache, and ends when this one does."""

    def __init__(self, device: torch.device, options: Mapping[str, Any] | None = None) -> None:
        self.name, self.fingerprint = str(device), fingerprint(device)
        self._channel, self._options = Channel(__name__), options
        self._searching = False

    def search(self, captured: Captured) -> RegionReport:
        self._searching = True
        try:
            # Unlike the gate's workers it runs no kernel, and it needs the way to the LLM.
            self._channel.send(dict(os.environ), captured.to_text(), self.name, settings_for(captured, self._options))
            message = self._channel.receive(float("inf"))
        except (Broken, OSError) as error:
            self._channel.kill()
            raise Lost(str(error)) from None
        finally:
            self._searching = False
        assert message is not None
        return RegionReport(**message["reply"])

    def close(self) -> None:
        (self._channel.interrupt if self._searching else self._channel.kill)()


def _answer(environment: dict[str, str], text: str, name: str, settings: Settings) -> Message:
    os.environ.update(environment)
    device, captured = torch.device(name), Captured.from_text(text)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return asdict(search_captured(captured, device, settings))


if __name__ == "__main__":
    Server().serve(_answer, in_use=lambda: True)
