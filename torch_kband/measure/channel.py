"""The parent's end of a child process: starting it, talking to it, keeping it for later, and killing it."""

import atexit
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from torch_kband.measure.bytecode import bytecode_variables
from torch_kband.measure.environment import child_environment, resident_bytes
from torch_kband.measure.serve import IDLE_SECONDS, Message

_WATCH_SECONDS = 0.1
_LONGEST_LINE = 1 << 20
_REUSE_SECONDS = IDLE_SECONDS - 5  # a child any closer to its own exit is not worth asking

started: Counter[str] = Counter()  # how many children of each module this process has started


class Broken(Exception):
    """The child died, failed, or cannot be understood."""


class Channel:
    def __init__(self, module: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by kill)
        self._received = b""
        self._killing = threading.Lock()
        self.alive = True
        self.host_limit: int | None = None  # bytes of memory
        self._last_heard = time.monotonic()
        # Pipes of their own, so that nothing the child prints can get into a reply.
        child_in, self._requests = os.pipe()
        self._replies, child_out = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(child_in), str(child_out), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(child_in, child_out),
                env=child_environment() | bytecode_variables(),
                start_new_session=True,
            )
        except OSError as error:
            self._close()
            raise Broken(f"cannot start {sys.executable}: {error}") from None
        finally:
            os.close(child_in)
            os.close(child_out)
        self.pid = self._process.pid
        self._poller = select.poll()
        self._poller.register(self._replies, select.POLLIN)
        started[module] += 1

    def send(self, *arguments: Any) -> None:
        triton = {name: value for name, value in child_environment().items() if name.startswith("TRITON_")}
        data = memoryview(pickle.dumps((triton, arguments)))
        # If the child is gone, the next `receive` says how.
        with suppress(BrokenPipeError):
            while data:
                data = data[os.write(self._requests, data) :]

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None if none comes in time."""
        deadline = time.monotonic() + seconds
        while b"\n" not in self._received:
            if not self._poller.poll(min(max(deadline - time.monotonic(), 0), _WATCH_SECONDS) * 1e3):
                self._check_memory()
                if time.monotonic() >= deadline:
                    return None
                continue
            data = os.read(self._replies, 1 << 16)
            if not data or len(self._received) > _LONGEST_LINE:
                raise Broken(self._epitaph())
            self._received += data
        line, self._received = self._received.split(b"\n", 1)
        try:
            message = dict(json.loads(line))
        except (TypeError, ValueError):
            raise Broken("the process sent something that is no message") from None
        if "reply" in message:
            self._last_heard = time.monotonic()
        if "failure" in message:
            raise Broken(str(message["failure"]))
        return message

    def is_reusable(self) -> bool:
        hung_up = any(event & select.POLLHUP for _, event in self._poller.poll(0))
        return not hung_up and time.monotonic() - self._last_heard < _REUSE_SECONDS

    def interrupt(self) -> None:
        """End the process from any thread. The thread that uses the channel then finds it broken."""
        with self._killing:
            # Once the process has been waited for, its id may be another's.
            if self._process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(10)

    def kill(self) -> None:
        if self.alive:
            self.interrupt()
            self._close()

    def _check_memory(self) -> None:
        # From outside, because one long call that fills memory would keep a thread of the child's from running.
        if self.host_limit is not None and resident_bytes(self.pid) > self.host_limit:
            self.interrupt()
            raise Broken(f"the process took more than {self.host_limit / 2**30:.3g} GiB of host memory")

    def _close(self) -> None:
        self.alive = False
        os.close(self._requests)
        os.close(self._replies)
        self._log.close()

    def _epitaph(self) -> str:
        self.interrupt()
        code = self._process.returncode or 0
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 500, 0))
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the process died ({signal.strsignal(-code) if code < 0 else last_words or code})"


_shelf: dict[tuple[str, str], list[Channel]] = {}
_shelf_lock = threading.Lock()


def borrow(module: str, purpose: str = "") -> Channel:
    """An idle child that was started for the same purpose, or a new one."""
    with _shelf_lock:
        idle = _shelf.get((module, purpose), [])
        while idle:
            channel = idle.pop()
            if channel.is_reusable():
                return channel
            channel.kill()
    return Channel(module)


def shelve(channel: Channel, module: str, purpose: str = "") -> None:
    with _shelf_lock:
        _shelf.setdefault((module, purpose), []).append(channel)


@atexit.register
def kill_idle() -> None:
    with _shelf_lock:
        channels = [channel for idle in _shelf.values() for channel in idle]
        _shelf.clear()
    for channel in channels:
        channel.kill()


def _disown() -> None:
    global _shelf_lock
    _shelf_lock = threading.Lock()
    _shelf.clear()


os.register_at_fork(after_in_child=_disown)
