"""Compiling many launches at once, each in a process that can be killed."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakSet

from torch_kband.kernel.binding import Call
from torch_kband.measure.channel import Broken, Channel, borrow, shelve
from torch_kband.measure.environment import host_bytes
from torch_kband.measure.protocol import GateError

COMPILE_SECONDS = 120.0
COMPILE_BYTES = 8 << 30
_MODULE = "torch_kband.measure.compile_worker"

_ready: WeakSet[Channel] = WeakSet()  # the processes that have come up


class CompilePool:
    def __init__(self, capability: tuple[int, int], workers: int) -> None:
        self._capability, self._workers = capability, workers
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="kband-compile")
        self._futures: dict[Call, Future[str | None]] = {}
        self._busy: set[Channel] = set()
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> None:
        for channel in [borrow(_MODULE) for _ in range(self._workers)]:
            shelve(channel, _MODULE)

    def submit(self, call: Call) -> Future[str | None]:
        """The future's result is why the launch does not compile, or None once it is in Triton's cache."""
        if call not in self._futures or self._futures[call].cancelled():
            self._futures[call] = self._threads.submit(self._compile, call)
        return self._futures[call]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in self._busy:
                channel.interrupt()
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, call: Call) -> str | None:
        with self._lock:
            if self._closed:
                return "the gate has closed"
            try:
                channel = borrow(_MODULE)
            except Broken as error:
                raise GateError(f"a compiler process does not start: {error}") from None
            self._busy.add(channel)
        reusable = False
        channel.host_limit = min(COMPILE_BYTES, host_bytes() // 2)
        try:
            if channel not in _ready:
                if channel.receive(COMPILE_SECONDS) is None:
                    raise Broken("it does not answer")
                _ready.add(channel)
            start = time.monotonic()
            channel.send(call, self._capability)
            message = channel.receive(COMPILE_SECONDS)
            if message is None:
                return f"{call.function} is still compiling after {time.monotonic() - start:.0f} s"
            reusable = True
            return message["reply"].get("fault")
        except Broken as error:
            if channel not in _ready:
                raise GateError(f"a compiler process does not start: {error}") from None
            return f"{call.function} crashes the compiler: {error}"
        finally:
            with self._lock:
                self._busy.discard(channel)
            if reusable:
                shelve(channel, _MODULE)
            else:
                channel.kill()
