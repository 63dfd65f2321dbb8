"""What a kernel races on a GPU: Inductor's code or what stands in for it, or the user's own kernel."""

import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property

from torch_kband.kernel.plan import Kernel
from torch_kband.measure.own_configs import Setting, fastest
from torch_kband.measure.protocol import (
    CLOSE_MARGIN,
    ITS_OWN,
    LOWER_BOUND,
    UNRACED,
    Baseline,
    GateError,
    Task,
    Trial,
    Verdict,
)
from torch_kband.measure.remote import Remote
from torch_kband.measure.serve import Message
from torch_kband.measure.unrolled import steps_compiled_in
from torch_kband.region.graph import Region
from torch_kband.region.resize import resized

RACE_ROUNDS = 5
_OWN_CONFIGS_SECONDS = 600.0
_HOST_MILLISECONDS = 0.02  # that a launch or an allocation takes at most, on an idle host

Trials = Callable[[Sequence[Kernel], float], list[Trial | None]]
Compiler = Callable[[Region], Remote]  # a worker, not yet started, for Inductor's code


class Rival(ABC):
    worker: Remote | None = None  # the gate starts and closes it

    def __init__(self, task: Task, examiner: Remote) -> None:
        self._task, self._examiner = task, examiner

    @abstractmethod
    def describe(self) -> Baseline: ...

    @abstractmethod
    def _round(self) -> Message:
        """The "milliseconds" of a whole call, and the name of that "baseline"."""

    def race(self, kernel: Kernel) -> Verdict:
        ours: list[float] = []
        theirs: list[Message] = []
        for _ in range(RACE_ROUNDS):
            theirs.append(self._round())
            reply = self._examiner.ask("race", kernel)
            if "fault" in reply:
                return Verdict(reply["fault"])
            ours.append(reply["milliseconds"])
        name = theirs[0]["baseline"]
        baseline = statistics.median(reply["milliseconds"] for reply in theirs if reply["baseline"] == name)
        margin = -math.inf if UNRACED in dict(self._task.inductor_options) else CLOSE_MARGIN * self._task.is_close
        return Verdict(None, None, statistics.median(ours), baseline, name, margin)


class ItsOwn(Rival):
    """The user's kernel, at the fastest of its autotuners' configs."""

    def __init__(self, task: Task, examiner: Remote, trials: Trials) -> None:
        super().__init__(task, examiner)
        self._trials = trials

    @cached_property
    def best(self) -> tuple[Setting, Kernel, float]:
        def milliseconds(kernels: Sequence[Kernel]) -> list[float]:
            trials = [x for x in self._trials(kernels, time.monotonic() + _OWN_CONFIGS_SECONDS) if x]
            if len(trials) < len(kernels):
                raise GateError("the configs of the op's own kernel take too long to compile")
            return [x.milliseconds or math.inf for x in trials]

        return fastest(self._task.region, milliseconds)

    def describe(self) -> Baseline:
        return Baseline(self.best[2], ITS_OWN)

    def race(self, kernel: Kernel) -> Verdict:
        """A kernel has to win twice: in GPU time, which the host's noise does not reach, and in whole calls."""
        own = self._ask("trial")
        ours = own if kernel == self.best[1] else self._examiner.ask("trial", kernel)
        first = Verdict(ours.get("fault"), None, ours.get("milliseconds"), own["milliseconds"], ITS_OWN)
        return super().race(kernel) if first.wins else first

    def _round(self) -> Message:
        return self._ask("race") | {"baseline": ITS_OWN}

    def _ask(self, request: str) -> Message:
        if "fault" in (reply := self._examiner.ask(request, self.best[1])):
            raise GateError(f"the op's own kernel fails {reply['fault']}")
        return reply


class Inductor(Rival):
    """Eager stands in if Inductor fails, or takes more than `seconds` from now to compile."""

    def __init__(self, task: Task, examiner: Remote, compiler: Compiler, seconds: float) -> None:
        super().__init__(task, examiner)
        self._compiler, self._seconds, self._deadline = compiler, seconds, time.monotonic() + seconds
        self._described: Message | None = None
        self.worker = compiler(task.region) if self._may_compile() else None

    def describe(self) -> Baseline:
        # A compile that is late goes on, since it may still end before the race.
        self._described = self._described or self._ask("describe")
        reply = self._described or self._stand_in(whole_calls=False)
        return Baseline(reply["milliseconds"], reply["baseline"], reply.get("code"))

    def _may_compile(self) -> bool:
        return True

    def _round(self) -> Message:
        reply = self._ask("race")
        if reply is None:
            self._drop()
        return reply or self._stand_in(whole_calls=not self._task.is_close)

    def _stand_in(self, whole_calls: bool) -> Message:
        return self._examiner.ask("time_eager", whole_calls)

    def _ask(self, request: str) -> Message | None:
        try:
            if self.worker is not None and self.worker.ready_by(self._deadline, patient=True):
                return self.worker.ask(request)
        except GateError:  # Inductor cannot compile the region, or its code does not fit in memory.
            self._drop()
        return None

    def _drop(self) -> None:
        if self.worker is not None:
            self.worker.kill()
            self.worker = None


class UnrolledInductor(Inductor):
    """Inductor may fuse the steps of a loop and be far faster than eager, so a lower bound stands in first."""

    def race(self, kernel: Kernel) -> Verdict:
        verdict = super().race(kernel)
        if verdict.baseline != LOWER_BOUND:
            return verdict
        assert verdict.milliseconds is not None and verdict.baseline_milliseconds is not None
        bound = verdict.baseline_milliseconds / (2 if self._task.region.gradient else 1)  # for the forward kernel
        if verdict.milliseconds < bound:
            return verdict
        # Other work on the card or the host slows whole calls, but not the bound. A compile would take a minute.
        if "fault" in (trial := self._examiner.ask("trial", kernel)):
            return Verdict(trial["fault"])
        calls = len(kernel.launches) + len(kernel.buffers) + len(self._task.region.outputs)
        if (undisturbed := max(trial["milliseconds"], calls * _HOST_MILLISECONDS)) < bound:
            return replace(verdict, milliseconds=undisturbed)
        milliseconds, name = self._closer_stand_in
        return replace(verdict, baseline_milliseconds=milliseconds, baseline=name)

    def _may_compile(self) -> bool:
        return self._length <= steps_compiled_in(self._task.region, self._seconds)

    def _stand_in(self, whole_calls: bool) -> Message:
        return self._examiner.ask("unrolled_bound")

    @property
    def _length(self) -> int:
        return max(loop.length for loop in self._task.region.forward.loops)

    @cached_property
    def _closer_stand_in(self) -> tuple[float, str]:
        """Inductor's time for fewer steps, scaled, or else eager's."""
        region, length = self._task.region, self._length
        steps = 0 if self._task.runs_eagerly else min(steps_compiled_in(region, self._seconds), length)
        if steps > 1 and (short := resized(region, {length: steps}, self._task.device)):
            with closing(self._compiler(short)) as worker, suppress(GateError):
                if worker.ready_by(time.monotonic() + 2 * self._seconds, patient=True):
                    # The host's share of a short call would be counted many times over, so only GPU time is scaled.
                    scaled = worker.ask("describe")["milliseconds"] * length / steps
                    name = f"inductor, scaled from {steps} steps" if steps < length else "inductor"
                    return max(scaled, worker.ask("race")["milliseconds"]), name
        reply = self._examiner.ask("time_eager", True)
        return reply["milliseconds"], reply["baseline"]
