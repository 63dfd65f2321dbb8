"""The child's end of a channel: pickled requests in, lines of JSON out. It does not import torch."""

import json
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

IDLE_SECONDS = 30.0

Message = dict[str, Any]


class Server:
    """Made before any slow import, so that a process whose parent dies meanwhile ends too."""

    def __init__(self) -> None:
        requests, replies, parent = map(int, sys.argv[1:4])
        for descriptor in (requests, replies):
            os.set_inheritable(descriptor, False)
        self._requests, self._replies = os.fdopen(requests, "rb"), os.fdopen(replies, "w")
        self._triton_environment: dict[str, str] = {}
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()

    def send(self, message: Message) -> None:
        self._replies.write(json.dumps(message) + "\n")
        self._replies.flush()

    def serve(self, answer: Callable[..., Message], in_use: Callable[[], bool] = lambda: False) -> None:
        """Answer requests, one at a time, until one fails, the parent goes, or none comes for a while."""
        poller = select.poll()
        poller.register(self._requests, select.POLLIN)
        try:
            while poller.poll(None if in_use() else IDLE_SECONDS * 1e3):
                environment, arguments = pickle.load(self._requests)
                self._follow(environment)
                try:
                    self.send({"reply": answer(*arguments)})
                except Exception as error:
                    traceback.print_exc()
                    own = type(error).__module__.startswith("torch_kband")
                    self.send({"failure": str(error) if own else f"{type(error).__name__}: {error}"})
                    break
        except (EOFError, BrokenPipeError):
            pass
        _end()

    def _follow(self, environment: dict[str, str]) -> None:
        """Triton's cache folder and keys come from its variables, and Inductor changes them in the parent."""
        for name in self._triton_environment.keys() - environment.keys():
            os.environ.pop(name, None)
        os.environ.update(environment)
        self._triton_environment = environment


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    _end()


def _end() -> None:
    # This process leads its own group, which also holds the compilers that it started.
    os.killpg(os.getpid(), signal.SIGKILL)
