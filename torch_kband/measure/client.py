"""The gate, as a search uses it. No candidate is compiled or run in the caller's process."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from torch_kband.kernel.binding import bind
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.measure import channel
from torch_kband.measure.compile_pool import CompilePool
from torch_kband.measure.draws import compact
from torch_kband.measure.protocol import GateError, Resources, Task, Trial, Verdict
from torch_kband.measure.remote import WORKER, Remote
from torch_kband.measure.serve import Message
from torch_kband.measure.session import TASK_FILE
from torch_kband.region.graph import Region

__all__ = ["Gate", "GateError", "workers_started"]

GPU_KERNEL_SECONDS = 20.0
INTERPRETER_KERNEL_SECONDS = 900.0
BASELINE_SECONDS = 32.0
AUTOTUNED_BASELINE_SECONDS = 180.0
RACE_ROUNDS = 5
_MOST_COMPILERS = 16

Compiling = list[Future[str | None]]


def workers_started() -> int:
    """How many worker processes this process has started so far."""
    return channel.started[WORKER]


class Gate:
    """A `Judge` for one task, usable inside a `with` block.

    `workers` is the number of compiler processes. `kernel_seconds` limits one run of a kernel. `baseline_seconds`, from
    entering, limits Inductor's compile. `memory_limit`, in bytes, stands in for the free memory that the truth may use.
    """

    def __init__(
        self,
        task: Task,
        workers: int | None = None,
        *,
        kernel_seconds: float | None = None,
        baseline_seconds: float | None = None,
        memory_limit: int | None = None,
    ) -> None:
        self._on_gpu = task.device.type == "cuda"
        if self._on_gpu and task.device.index is None:
            task = replace(task, device=torch.device("cuda", torch.cuda.current_device()))
        if kernel_seconds is None:
            kernel_seconds = GPU_KERNEL_SECONDS if self._on_gpu else INTERPRETER_KERNEL_SECONDS
        if baseline_seconds is None:
            tuned = any(value for name, value in task.inductor_options if name.startswith("max_autotune"))
            baseline_seconds = AUTOTUNED_BASELINE_SECONDS if tuned else BASELINE_SECONDS
        self.task = task
        self._workers = workers or max(1, min(len(os.sched_getaffinity(0)) - 2, _MOST_COMPILERS))
        self._kernel_seconds, self._baseline_seconds = kernel_seconds, baseline_seconds
        self._memory_limit = memory_limit
        self._pool: CompilePool | None = None
        self._baseline: Remote | None = None

    def __enter__(self) -> "Gate":
        self._baseline_deadline = time.monotonic() + self._baseline_seconds
        with ExitStack() as stack:
            try:
                self._start(stack)
            except (OSError, channel.Broken) as error:
                raise GateError(f"the gate cannot start: {error}") from error
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def trials(self, kernels: Sequence[Kernel], deadline: float) -> list[Trial | None]:
        results: list[Trial | None] = [None] * len(kernels)
        waiting = {number: self._compile(kernel, [self.task.region]) for number, kernel in enumerate(kernels)}
        while waiting and time.monotonic() < deadline:
            unfinished = {future for futures in waiting.values() for future in futures if not future.done()}
            number = next((n for n, futures in waiting.items() if unfinished.isdisjoint(futures)), None)
            if number is None:
                wait(unfinished, min(deadline - time.monotonic(), 1.0), FIRST_COMPLETED)
            elif fault := _first_fault(waiting[number]):
                results[number] = Trial(fault)
                del waiting[number]
            elif self._examiner.ready_by(deadline):
                reply = self._examiner.ask("trial", kernels[number])
                resources = Resources(**reply["resources"]) if reply.get("resources") else None
                results[number] = Trial(reply.get("fault"), reply.get("error"), reply.get("milliseconds"), resources)
                del waiting[number]
        for futures in waiting.values():
            for future in futures:
                future.cancel()
        return results

    def verdict(self, kernel: Kernel) -> Verdict:
        if fault := _first_fault(self._compile(kernel, [self.task.region, *self.task.other_lengths])):
            return Verdict(fault)
        checked = self._examiner.ask("every_case", kernel)
        if "fault" in checked:
            return Verdict(checked["fault"])
        verdict = self._race(kernel) if self._on_gpu else Verdict()
        fault = verdict.fault or self._examiner.ask("check_again", kernel).get("fault")
        return replace(verdict, fault=fault, error=checked["error"])

    def _start(self, stack: ExitStack) -> None:
        device = self.task.device
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kband-"))
        self._examiner = Remote(
            f"examiner {device}", ("open_examiner", folder, self._memory_limit), self._kernel_seconds
        )
        remotes = [self._examiner]
        if self._on_gpu:
            self._baseline = Remote(f"baseline {device}", ("open_baseline", folder), self._kernel_seconds)
            remotes.append(self._baseline)
        for remote in remotes:
            stack.callback(remote.close)
            remote.spawn()
        if self._on_gpu:
            self._pool = CompilePool(torch.cuda.get_device_capability(device), self._workers)
            stack.callback(self._pool.close)
            self._pool.start()
        # The task goes through a file: a pipe would block until the workers are up.
        real = self.task.real_inputs
        try:
            real = None if real is None else [compact(x.detach()).to("cpu", copy=True) for x in real]
            torch.save(replace(self.task, real_inputs=real), Path(folder, TASK_FILE))
        except Exception as error:
            raise GateError(f"the task cannot be handed to the gate's worker: {error}") from error
        for remote in remotes:
            remote.open()

    def _compile(self, kernel: Kernel, regions: Sequence[Region]) -> Compiling:
        try:
            calls = [call for region in regions for call in bind(kernel, region).calls]
        except KernelError as error:
            refused: Future[str | None] = Future()
            refused.set_result(str(error))
            return [refused]
        return [self._pool.submit(call) for call in calls] if self._pool else []

    def _race(self, kernel: Kernel) -> Verdict:
        ours: list[float] = []
        theirs: list[Message] = []
        for _ in range(RACE_ROUNDS):
            theirs.append(self._baseline_round())
            reply = self._examiner.ask("race", kernel)
            if "fault" in reply:
                return Verdict(reply["fault"])
            ours.append(reply["milliseconds"])
        name = theirs[0]["baseline"]
        baseline = statistics.median(reply["milliseconds"] for reply in theirs if reply["baseline"] == name)
        return Verdict(milliseconds=statistics.median(ours), baseline_milliseconds=baseline, baseline=name)

    def _baseline_round(self) -> Message:
        if self._baseline is not None:
            try:
                if self._baseline.ready_by(self._baseline_deadline):
                    return self._baseline.ask("race")
            except GateError:
                pass  # Inductor cannot compile the region, or its code does not fit in memory.
            self._baseline.kill()
            self._baseline = None
        return self._examiner.ask("race_eager")


def _first_fault(compiling: Compiling) -> str | None:
    return next((fault for future in compiling if (fault := future.result())), None)
