"""A session in a worker process, as the parent sees it: opened in the background, and reopened after a crash."""

import math
import time
from typing import Any

from torch_kband.measure.channel import Broken, Channel, borrow, shelve
from torch_kband.measure.protocol import GateError
from torch_kband.measure.serve import Message

WORKER = "torch_kband.measure.worker"
GATE_SECONDS = 600.0  # for the gate's own work between two runs of a kernel
QUEUE_SECONDS = 1800.0  # for one wait for the device
_CLOSE_SECONDS = 10.0


class Remote:
    def __init__(
        self, purpose: str, opening: tuple[Any, ...], kernel_seconds: float, host_limit: int | None = None
    ) -> None:
        self._purpose, self._opening, self._kernel_seconds = purpose, opening, kernel_seconds
        self._channel: Channel | None = None
        self._opened_at: float | None = None  # while the answer to the opening is awaited
        self._ready = False
        self._host_limit = host_limit
        self._queued_at: float | None = None  # while the worker waits for its turn on the device
        self._waited = 0.0  # for turns, since the last request

    def spawn(self) -> Channel:
        if self._channel is None:
            try:
                self._channel = borrow(WORKER, self._purpose)
            except Broken as error:
                raise GateError(f"the gate's worker does not start: {error}") from None
            self._channel.host_limit = self._host_limit
        return self._channel

    def open(self) -> None:
        """Returns at once."""
        if not self._ready and self._opened_at is None:
            self.spawn().send(*self._opening)
            self._opened_at, self._waited = time.monotonic(), 0.0

    def ready_by(self, deadline: float, patient: bool = False) -> bool:
        """If `patient`, waiting for the device moves the deadline."""
        self.open()
        if self._opened_at is not None:
            give_up = self._opened_at + GATE_SECONDS
            limit, stop = (min(deadline, give_up), math.inf) if patient else (give_up, deadline)
            try:
                self._ready = self._receive(limit, stop) is not None
                if not self._ready and give_up <= deadline and time.monotonic() < stop:
                    raise Broken(f"no answer in {GATE_SECONDS:.0f} s")
            except Broken as error:
                self.kill()
                raise GateError(f"the gate cannot prepare its cases: {error}") from None
            if self._ready:
                self._opened_at = None
        return self._ready

    def ask(self, *request: Any) -> Message:
        """The reply. A hang or a crash is a fault while a kernel runs, and a `GateError` at any other time."""
        self.ready_by(float("inf"))
        channel, blame = self.spawn(), False
        try:
            channel.send(*request)
            while True:
                seconds = self._kernel_seconds if blame else GATE_SECONDS
                self._waited = 0.0
                message = self._receive(time.monotonic() + seconds)
                if message is None:
                    raise Broken(f"no end after {seconds:g} s")
                if "reply" in message:
                    return message["reply"]
                blame = bool(message.get("blame"))
        except Broken as error:
            self.kill()
            if blame:
                return {"fault": f"while the kernel ran: {error}"}
            raise GateError(f"the gate's worker failed: {error}") from None
        except BaseException:
            # Interrupted: the reply that is still to come would be taken for that of the next request.
            self.kill()
            raise

    def close(self) -> None:
        """Free the session's memory and keep the process for the next gate. One that is still busy is killed."""
        channel = self._channel
        try:
            if channel is not None and (self._ready or (self._opened_at is not None and self._receive(0, 0))):
                channel.send("close")
                if channel.receive(_CLOSE_SECONDS) is not None:
                    shelve(channel, WORKER, self._purpose)
                    self._channel = None
        except Broken:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        if self._channel is not None:
            self._channel.kill()
        self._channel, self._opened_at, self._queued_at, self._ready = None, None, None, False

    def _receive(self, limit: float, stop: float = math.inf) -> Message | None:
        """The next message by both times. Waiting for the device does not count against `limit`."""
        while True:
            end = limit + self._waited
            if self._queued_at is not None and self._queued_at < end:
                end = self._queued_at + QUEUE_SECONDS
            message = self.spawn().receive(min(end, stop) - time.monotonic())
            if message is None or not message.keys() & {"queued_at", "waited"}:
                return message
            self._queued_at = message.get("queued_at")
            self._waited += message.get("waited", 0.0)
