"""The gate, as a search uses it. No candidate is compiled or run in the caller's process."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from torch_kband.kernel.binding import bind
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.measure import channel, profiler
from torch_kband.measure.compile_pool import CompilePool
from torch_kband.measure.draws import compact
from torch_kband.measure.environment import host_bytes
from torch_kband.measure.footprint import peak_bytes
from torch_kband.measure.own_configs import Setting
from torch_kband.measure.protocol import Baseline, GateError, Resources, Task, Trial, Verdict, uses_atomics
from torch_kband.measure.remote import WORKER, Remote
from torch_kband.measure.rivals import Inductor, ItsOwn, Rival, UnrolledInductor
from torch_kband.measure.serve import Message
from torch_kband.measure.session import TASK_FILE
from torch_kband.region.graph import Region

__all__ = ["Gate", "GateError", "workers_started"]

GPU_KERNEL_SECONDS = 20.0
INTERPRETER_KERNEL_SECONDS = 900.0
BASELINE_SECONDS = 32.0
PATIENT_BASELINE_SECONDS = 180.0
_MOST_COMPILERS = 16
_SCRATCH_ALWAYS_ALLOWED = 1 << 30
_SCRATCH_MULTIPLE = 4  # of the memory that eager takes

Compiling = list[Future[str | None]]


def workers_started() -> int:
    """How many worker processes this process has started so far."""
    return channel.started[WORKER]


class Gate:
    """A `Judge` for one task, usable inside a `with` block.

    `workers` is the number of compiler processes. `kernel_seconds` limits one run of a kernel. `baseline_seconds`, from
    entering, limits Inductor's compile. `memory_limit`, in bytes, stands in for the free memory that the truth may use.
    `host_limit` is the host memory, in bytes, at which the examiner is ended. `meanwhile` is called while the first
    trials compile.
    """

    def __init__(
        self,
        task: Task,
        workers: int | None = None,
        *,
        kernel_seconds: float | None = None,
        baseline_seconds: float | None = None,
        memory_limit: int | None = None,
        host_limit: int | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        self._on_gpu = task.device.type == "cuda"
        if self._on_gpu and task.device.index is None:
            task = replace(task, device=torch.device("cuda", torch.cuda.current_device()))
        if kernel_seconds is None:
            kernel_seconds = GPU_KERNEL_SECONDS if self._on_gpu else INTERPRETER_KERNEL_SECONDS
        if baseline_seconds is None:
            tuned = any(value for name, value in task.inductor_options if name.startswith("max_autotune"))
            baseline_seconds = PATIENT_BASELINE_SECONDS if tuned or task.is_close else BASELINE_SECONDS
            baseline_seconds *= 2 if task.region.gradient else 1
        self.task = task
        self._workers = workers or max(1, min(len(os.sched_getaffinity(0)) - 2, _MOST_COMPILERS))
        self._kernel_seconds, self._baseline_seconds = kernel_seconds, baseline_seconds
        self._memory_limit = memory_limit
        self._host_limit = host_bytes() // 2 if host_limit is None else host_limit
        self._pool: CompilePool | None = None
        self._meanwhile, self._prepared = meanwhile, False

    def __enter__(self) -> "Gate":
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
        if self._meanwhile:
            self._meanwhile()
            self._meanwhile = None
        while waiting and time.monotonic() < deadline:
            unfinished = {future for futures in waiting.values() for future in futures if not future.done()}
            number = next((n for n, futures in waiting.items() if unfinished.isdisjoint(futures)), None)
            if number is None:
                wait(unfinished, min(deadline - time.monotonic(), 1.0), FIRST_COMPLETED)
            elif fault := _first_fault(waiting[number]):
                results[number] = Trial(fault)
                del waiting[number]
            elif self._examiner.ready_by(deadline):
                results[number] = _trial(self._examiner.ask("trial", kernels[number]))
                del waiting[number]
        for futures in waiting.values():
            for future in futures:
                future.cancel()
        return results

    def check(self, kernel: Kernel) -> Trial:
        checked = self._every_case(kernel, written=True)
        return _trial(checked if "fault" in checked else checked | self._examiner.ask("check_again", kernel))

    def verdict(self, kernel: Kernel, written: bool = False) -> Verdict:
        checked = self._every_case(kernel, written)
        if "fault" in checked:
            return Verdict(checked["fault"])
        verdict = self._rival.race(kernel) if self._on_gpu else Verdict()
        fault = verdict.fault or self._examiner.ask("check_again", kernel).get("fault")
        return replace(verdict, fault=fault, error=checked["error"])

    def times(self, kernels: Sequence[Kernel], region: Region) -> list[float | None]:
        """GPU times on the same function at other sizes, unchecked. None for a kernel that does not run there."""
        compiling = {kernel: self._compile(kernel, [region]) for kernel in kernels if self._on_gpu}
        sound = [kernel for kernel, futures in compiling.items() if not _first_fault(futures)]
        replies = {kernel: self._examiner.ask("time_at", kernel, region) for kernel in sound}
        return [replies.get(kernel, {}).get("milliseconds") for kernel in kernels]

    def baseline(self) -> Baseline:
        return self._rival.describe() if self._on_gpu else Baseline()

    def own_setting(self) -> Setting:
        """For the user's own kernel: the knobs at which it is what their autotuners would choose."""
        return self._rival.best[0] if self._on_gpu and isinstance(self._rival, ItsOwn) else {}

    def profile(self, kernels: Sequence[Kernel]) -> list[dict[str, float] | None]:
        region = self.task.region
        compiling = {kernel: self._compile(kernel, [region]) for kernel in kernels if self._on_gpu}
        sound = [kernel for kernel, futures in compiling.items() if not _first_fault(futures)]
        results = dict(zip(sound, profiler.profile(sound, region, self._folder)))
        return [results.get(kernel) for kernel in kernels]

    def _every_case(self, kernel: Kernel, written: bool) -> Message:
        compiling = self._compile(kernel, [self.task.region, *self.task.other_lengths])
        if not self._prepared and not all(future.done() for future in compiling):
            self._prepared = True
            with suppress(GateError):  # the checks raise it again, unless a fault in compiling comes first
                self._examiner.ask("prepare")
        if fault := _first_fault(compiling):
            return {"fault": fault}
        return self._examiner.ask("every_case", kernel, written)

    @cached_property
    def _rival(self) -> Rival:
        task = self.task
        if task.region.own_kernel:
            return ItsOwn(task, self._examiner, self.trials)

        def compiler(region: Region) -> Remote:
            # The task's own region goes through its file, since a large one would fill the pipe.
            opening = ("open_baseline", self._folder, None if region is task.region else region)
            return Remote(f"baseline {task.device}", opening, self._kernel_seconds)

        kind = UnrolledInductor if task.region.forward.loops else Inductor
        return kind(task, self._examiner, compiler, self._baseline_seconds)

    @cached_property
    def _scratch_limit(self) -> int:
        memory = torch.cuda.get_device_properties(self.task.device).total_memory if self._on_gpu else self._host_limit
        eager = max(peak_bytes(region) for region in (self.task.region, *self.task.other_lengths))
        return min(max(_SCRATCH_ALWAYS_ALLOWED, _SCRATCH_MULTIPLE * eager), memory)

    def _start(self, stack: ExitStack) -> None:
        device = self.task.device
        self._folder = folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kband-"))
        self._examiner = Remote(
            f"examiner {device}", ("open_examiner", folder, self._memory_limit), self._kernel_seconds, self._host_limit
        )
        remotes = [self._examiner]
        if self._on_gpu and self._rival.worker:
            remotes.append(self._rival.worker)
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
            bindings = [bind(kernel, region) for region in regions]
            if self.task.region.gradient and uses_atomics(kernel):
                raise KernelError("a backward kernel must give the same bits on every run, so it may use no atomics")
            scratch = max(sum(buffer.bytes for buffer in binding.buffers) for binding in bindings)
            if scratch > self._scratch_limit:
                raise KernelError(f"its buffers take {scratch >> 20} MiB, and the limit is {self._scratch_limit >> 20}")
        except KernelError as error:
            refused: Future[str | None] = Future()
            refused.set_result(str(error))
            return [refused]
        return [self._pool.submit(call) for binding in bindings for call in binding.calls] if self._pool else []


def _trial(reply: Message) -> Trial:
    resources = Resources(**reply["resources"]) if reply.get("resources") else None
    return Trial(reply.get("fault"), reply.get("error"), reply.get("milliseconds"), resources)


def _first_fault(compiling: Compiling) -> str | None:
    return next((fault for future in compiling if (fault := future.result())), None)
