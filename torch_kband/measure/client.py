"""The gate, as a search uses it. No candidate is compiled or run in the caller's process."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, suppress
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
from torch_kband.measure.own_configs import Setting, fastest
from torch_kband.measure.protocol import (
    ITS_OWN,
    LOWER_BOUND,
    Baseline,
    GateError,
    Resources,
    Task,
    Trial,
    Verdict,
    uses_atomics,
)
from torch_kband.measure.remote import WORKER, Remote
from torch_kband.measure.serve import Message
from torch_kband.measure.session import TASK_FILE
from torch_kband.measure.unrolled import steps_compiled_in
from torch_kband.region.graph import Region
from torch_kband.region.resize import resized

__all__ = ["Gate", "GateError", "workers_started"]

GPU_KERNEL_SECONDS = 20.0
INTERPRETER_KERNEL_SECONDS = 900.0
BASELINE_SECONDS = 32.0
PATIENT_BASELINE_SECONDS = 180.0
RACE_ROUNDS = 5
_MOST_COMPILERS = 16
_OWN_CONFIGS_SECONDS = 600.0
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
    `host_limit` is the host memory, in bytes, at which the examiner is ended.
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
    ) -> None:
        self._on_gpu = task.device.type == "cuda"
        if self._on_gpu and task.device.index is None:
            task = replace(task, device=torch.device("cuda", torch.cuda.current_device()))
        if kernel_seconds is None:
            kernel_seconds = GPU_KERNEL_SECONDS if self._on_gpu else INTERPRETER_KERNEL_SECONDS
        if baseline_seconds is None:
            tuned = any(value for name, value in task.inductor_options if name.startswith("max_autotune"))
            baseline_seconds = PATIENT_BASELINE_SECONDS if tuned else BASELINE_SECONDS
            baseline_seconds *= 2 if task.region.gradient else 1
        self.task = task
        self._workers = workers or max(1, min(len(os.sched_getaffinity(0)) - 2, _MOST_COMPILERS))
        self._kernel_seconds, self._baseline_seconds = kernel_seconds, baseline_seconds
        self._memory_limit = memory_limit
        self._host_limit = host_bytes() // 2 if host_limit is None else host_limit
        self._inductor: Baseline | None = None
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
        verdict = self._race(kernel) if self._on_gpu else Verdict()
        fault = verdict.fault or self._examiner.ask("check_again", kernel).get("fault")
        return replace(verdict, fault=fault, error=checked["error"])

    def times(self, kernels: Sequence[Kernel], region: Region) -> list[float | None]:
        """GPU times on the same function at other sizes, unchecked. None for a kernel that does not run there."""
        compiling = {kernel: self._compile(kernel, [region]) for kernel in kernels if self._on_gpu}
        sound = [kernel for kernel, futures in compiling.items() if not _first_fault(futures)]
        replies = {kernel: self._examiner.ask("time_at", kernel, region) for kernel in sound}
        return [replies.get(kernel, {}).get("milliseconds") for kernel in kernels]

    def baseline(self) -> Baseline:
        if not self._on_gpu:
            return Baseline()
        if self.task.region.own_kernel:
            return Baseline(self._own[2], ITS_OWN)
        if self._inductor is None:
            # A compile that is late goes on, since it may still end before the race.
            reply = self._ask_inductor("describe")
            if reply is None:
                reply = self._stand_in(whole_calls=False)
                return Baseline(reply["milliseconds"], reply["baseline"])
            self._inductor = Baseline(reply["milliseconds"], reply["baseline"], reply["code"])
        return self._inductor

    def own_setting(self) -> Setting:
        """For the user's own kernel: the knobs at which it is what their autotuners would choose."""
        return self._own[0] if self._on_gpu else {}

    def profile(self, kernels: Sequence[Kernel]) -> list[dict[str, float] | None]:
        region = self.task.region
        compiling = {kernel: self._compile(kernel, [region]) for kernel in kernels if self._on_gpu}
        sound = [kernel for kernel, futures in compiling.items() if not _first_fault(futures)]
        results = dict(zip(sound, profiler.profile(sound, region, self._folder)))
        return [results.get(kernel) for kernel in kernels]

    def _every_case(self, kernel: Kernel, written: bool) -> Message:
        if fault := _first_fault(self._compile(kernel, [self.task.region, *self.task.other_lengths])):
            return {"fault": fault}
        return self._examiner.ask("every_case", kernel, written)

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
        needs_inductor = self._on_gpu and not self.task.region.own_kernel
        if needs_inductor and self._longest_loop <= steps_compiled_in(self.task.region, self._baseline_seconds):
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

    @cached_property
    def _own(self) -> tuple[Setting, Kernel, float]:
        def milliseconds(kernels: Sequence[Kernel]) -> list[float]:
            trials = [x for x in self.trials(kernels, time.monotonic() + _OWN_CONFIGS_SECONDS) if x]
            if len(trials) < len(kernels):
                raise GateError("the configs of the op's own kernel take too long to compile")
            return [x.milliseconds or math.inf for x in trials]

        return fastest(self.task.region, milliseconds)

    def _race(self, kernel: Kernel) -> Verdict:
        if self.task.region.own_kernel:
            # It has to win twice: in GPU time, which the host's noise does not reach, and in whole calls.
            own = self._ask_own("trial")
            trial = _trial(own if kernel == self._own[1] else self._examiner.ask("trial", kernel))
            if not (first := Verdict(trial.fault, None, trial.milliseconds, own["milliseconds"], ITS_OWN)).wins:
                return first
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
        passes = 2 if self.task.region.gradient else 1  # the time of the forward kernel will be added
        if self._longest_loop and name == LOWER_BOUND and passes * statistics.median(ours) >= baseline:
            baseline, name = self._closer_stand_in
        return Verdict(milliseconds=statistics.median(ours), baseline_milliseconds=baseline, baseline=name)

    def _ask_own(self, request: str) -> Message:
        if "fault" in (reply := self._examiner.ask(request, self._own[1])):
            raise GateError(f"the op's own kernel fails {reply['fault']}")
        return reply | {"baseline": ITS_OWN}

    def _baseline_round(self) -> Message:
        if self.task.region.own_kernel:
            return self._ask_own("race")
        reply = self._ask_inductor("race")
        if reply is None:
            self._drop_inductor()
        return reply or self._stand_in(whole_calls=True)

    def _stand_in(self, whole_calls: bool) -> Message:
        # Inductor may fuse the steps of an unrolled loop, so it can be far faster than eager.
        return self._examiner.ask(*(("unrolled_bound",) if self._longest_loop else ("time_eager", whole_calls)))

    @property
    def _longest_loop(self) -> int:
        return max((loop.length for loop in self.task.region.forward.loops), default=0)

    @cached_property
    def _closer_stand_in(self) -> tuple[float, str]:
        """For a kernel that does not beat the lower bound: Inductor's time for fewer steps, scaled, or else eager's."""
        region, device, length = self.task.region, self.task.device, self._longest_loop
        steps = min(steps_compiled_in(region, self._baseline_seconds), length)
        if steps > 1 and (short := resized(region, {length: steps}, device)):
            remote = Remote(f"baseline {device}", ("open_baseline", self._folder, short), self._kernel_seconds)
            with closing(remote), suppress(GateError):
                if remote.ready_by(time.monotonic() + 2 * self._baseline_seconds, patient=True):
                    # The host's share of a short call would be counted many times over, so only GPU time is scaled.
                    scaled = remote.ask("describe")["milliseconds"] * length / steps
                    name = f"inductor, scaled from {steps} steps" if steps < length else "inductor"
                    return max(scaled, remote.ask("race")["milliseconds"]), name
        reply = self._examiner.ask("time_eager", True)
        return reply["milliseconds"], reply["baseline"]

    def _ask_inductor(self, request: str) -> Message | None:
        try:
            if self._baseline is not None and self._baseline.ready_by(self._baseline_deadline, patient=True):
                return self._baseline.ask(request)
        except GateError:  # Inductor cannot compile the region, or its code does not fit in memory.
            self._drop_inductor()
        return None

    def _drop_inductor(self) -> None:
        if self._baseline is not None:
            self._baseline.kill()
            self._baseline = None


def _trial(reply: Message) -> Trial:
    resources = Resources(**reply["resources"]) if reply.get("resources") else None
    return Trial(reply.get("fault"), reply.get("error"), reply.get("milliseconds"), resources)


def _first_fault(compiling: Compiling) -> str | None:
    return next((fault for future in compiling if (fault := future.result())), None)
