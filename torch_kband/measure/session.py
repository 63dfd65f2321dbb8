"""What a worker holds for one open gate."""

import fcntl
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from torch_kband.measure.protocol import Task

TASK_FILE = "task.pt"


class Session:
    def __init__(self, folder: str) -> None:
        self.task: Task = torch.load(Path(folder, TASK_FILE), weights_only=False, mmap=True)
        self.on_gpu = self.task.device.type == "cuda"
        self._lock_path = Path(folder, "device.lock")
        self._has_device = False
        if self.on_gpu:
            torch.cuda.set_device(self.task.device)

    @contextmanager
    def device_turn(self) -> Iterator[None]:
        """The examiner and the baseline take turns on the device, so neither spoils the other's timings."""
        if self._has_device:
            yield
            return
        with self._lock_path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._has_device = True
            try:
                yield
            finally:
                self._has_device = False
                if self.on_gpu:
                    torch.cuda.empty_cache()


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
