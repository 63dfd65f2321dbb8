"""An event loop on a thread that nothing ever waits for, not even the interpreter's exit."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch_kband.search.llm.transport import THREAD_NAME


class Background:
    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_Daemons())
        self._loop.set_exception_handler(lambda *_: None)  # the default logs exceptions, which may quote the server
        self._stopped = asyncio.Event()
        threading.Thread(target=self._serve, args=(clean_up,), name=THREAD_NAME, daemon=True).start()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop)

    def stop(self) -> None:
        """Returns at once. The thread then cancels the work, which closes its connections."""
        self._loop.call_soon_threadsafe(self._stopped.set)

    def _serve(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        async def until_stopped() -> None:
            await self._stopped.wait()
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)
            await clean_up()
            await self._loop.shutdown_asyncgens()

        with contextlib.closing(self._loop), contextlib.suppress(Exception):
            self._loop.run_until_complete(until_stopped())


class _Daemons(ThreadPoolExecutor):
    """For name look-ups. Python joins a real pool's threads at exit, and a look-up can hang."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
        return future
