"""What a worker holds for one open gate."""

import fcntl
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torch_kband.measure import timing
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.cotangents import cotangents
from torch_kband.measure.loop_draws import drawer_for
from torch_kband.measure.protocol import Task
from torch_kband.measure.serve import Message
from torch_kband.region.graph import Region

TASK_FILE = "task.pt"

Tell = Callable[[Message], None]  # sends the parent a message that is no reply


class Session:
    def __init__(self, folder: str, tell: Tell = lambda message: None) -> None:
        self.task: Task = torch.load(Path(folder, TASK_FILE), weights_only=False, mmap=True)
        self.on_gpu = self.task.device.type == "cuda"
        self.tell = tell
        self._folder, self._has_device = folder, False
        if self.on_gpu:
            torch.cuda.set_device(self.task.device)

    def fresh_inputs(self, region: Region | None = None) -> list[torch.Tensor]:
        task = self.task
        real = None if task.real_inputs is None else [x.to(task.device) for x in task.real_inputs]
        region = region or task.region
        inputs = drawer_for(region.forward, real, task.device).draw(Draw.FRESH)
        return inputs + cotangents(region, Draw.FRESH, task.device)

    def race_milliseconds(self, work: Callable[[], Any]) -> float:
        return (timing.queued_milliseconds if self.task.is_close else timing.call_milliseconds)(work)

    @contextmanager
    def device_turn(self) -> Iterator[None]:
        """All of a user's workers take turns on one card, so none spoils another's timings."""
        if self._has_device or not self.on_gpu:
            yield
            return
        with turn(str(torch.cuda.get_device_properties(self.task.device).uuid), self._folder, self.tell):
            self._has_device = True
            try:
                yield
            finally:
                self._has_device = False
                torch.cuda.empty_cache()


@contextmanager
def turn(card: str, own_folder: str, tell: Tell) -> Iterator[None]:
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    try:
        lock = os.open(Path(tempfile.gettempdir(), f"kband-{os.getuid()}-{card}.lock"), flags, 0o600)
    except OSError:  # another user has taken the name, so only this gate's workers take turns
        lock = os.open(Path(own_folder, "device.lock"), flags, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            start = time.monotonic()
            tell({"queued_at": start})
            fcntl.flock(lock, fcntl.LOCK_EX)
            tell({"waited": time.monotonic() - start})
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # a process forked meanwhile would keep it past the close
        os.close(lock)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
