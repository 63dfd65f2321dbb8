"""The worker's side of the gate: running one kernel on the cases, and timing it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.runner import Runner
from torch_kband.measure import timing
from torch_kband.measure.arena import Arena, StrayWrite
from torch_kband.measure.blocks import reusing_blocks
from torch_kband.measure.cases import Case, Cases
from torch_kband.measure.footprint import available_bytes, peak_bytes
from torch_kband.measure.gradient_cases import GradientCases, LoopGradientCases
from torch_kband.measure.loop_cases import LoopCases
from torch_kband.measure.own_cases import OwnCases
from torch_kband.measure.protocol import LOWER_BOUND, GateError, Resources, Task
from torch_kband.measure.reference import tf32
from torch_kband.measure.session import Session, Tell
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.region.graph import Region
from torch_kband.region.run import run

Reply = dict[str, Any]

_LAUNCH_MILLISECONDS = 2.0  # enough to tell which launch is the longest


def cases_for(task: Task, memory_limit: int | None = None) -> Cases:
    region = task.region
    if region.gradient:
        return (LoopGradientCases if region.forward.loops else GradientCases)(task, memory_limit)
    return (LoopCases if region.loops else OwnCases if region.own_kernel else Cases)(task, memory_limit)


class Examiner(Session):
    """Each public method answers one request."""

    def __init__(self, folder: str, memory_limit: int | None, tell: Tell) -> None:
        super().__init__(folder, tell)
        self._runners: dict[tuple[Kernel, str], Runner] = {}
        self._passed: dict[Kernel, float] = {}  # the error of each kernel that passed the usual cases
        self._passed_hard: set[Kernel] = set()
        with self.device_turn(), reusing_blocks():
            self._cases = cases_for(self.task, memory_limit)
            self._cases.quick()
        if self.on_gpu:
            from torch_kband.kernel.compiler import stream_getter, warm_up

            warm_up()
            stream_getter()

    def trial(self, kernel: Kernel) -> Reply:
        with self.device_turn():
            cases = self._cases.quick()
            errors = [self._check(kernel, case) for case in cases]
            return {"error": errors[0]} | (self._time(kernel, cases[0]) if self.on_gpu else {})

    def prepare(self) -> Reply:
        with self.device_turn(), reusing_blocks():
            self._cases.prepare()
        return {}

    def every_case(self, kernel: Kernel, written: bool) -> Reply:
        with self.device_turn(), reusing_blocks():
            if kernel not in self._passed:
                errors = [self._check(kernel, case) for case in self._cases.every()]
                self._passed[kernel] = errors[0]
            if written and kernel not in self._passed_hard:
                for case in self._cases.hard():
                    self._check(kernel, case)
                self._passed_hard.add(kernel)
            return {"error": self._passed[kernel]}

    def check_again(self, kernel: Kernel) -> Reply:
        with self.device_turn():
            case = self._cases.quick()[0]
            if self.on_gpu:
                return self._time(kernel, case)
            with self._running(f"a later call on {case.name}"):
                arena = Arena(self._runner(kernel, case), case.inputs)
                arena.fill_with_junk()
                arena.launch()
                case.check(arena.outputs)
                if case.region.gradient:
                    arena.check_repeatable()
            return {}

    def race(self, kernel: Kernel) -> Reply:
        """One round of whole calls, as the user's graph will make them."""
        with self.device_turn():
            case = self._cases.quick()[0]
            with self._running(f"a later call on {case.name}"):
                runner = self._runner(kernel, case)
                arena = Arena(runner, case.inputs)
                milliseconds = self.race_milliseconds(partial(runner, *arena.inputs))
                case.check(runner(*arena.inputs))
                arena.check_bounds()
            return {"milliseconds": milliseconds}

    def time_at(self, kernel: Kernel, region: Region) -> Reply:
        """Nothing is checked."""
        with self.device_turn(), suppress(torch.OutOfMemoryError):
            inputs = self.fresh_inputs(region)
            with self._running("fresh inputs of other sizes"), suppress(torch.OutOfMemoryError):
                arena = Arena(Runner(kernel, region, self.task.device), inputs)
                arena.launch()
                return {"milliseconds": timing.gpu_milliseconds(timing.capture(arena.launch).replay)}
        return {}

    def time_eager(self, whole_calls: bool) -> Reply:
        region = self.task.region
        clock = timing.call_milliseconds if whole_calls else timing.queued_milliseconds
        with self.device_turn(), tf32(region.allow_tf32), suppress(torch.OutOfMemoryError):
            # A run that cannot end would first take all the memory that the user's process has left.
            if peak_bytes(region) <= available_bytes(self.task.device):
                work = partial(run, region, self._cases.quick()[0].inputs)
                return {"milliseconds": clock(work), "baseline": "eager"}
        return {"milliseconds": timing.eager_bound_milliseconds(region), "baseline": LOWER_BOUND}

    def unrolled_bound(self) -> Reply:
        bound = timing.unrolled_bound_milliseconds(self.task.region, dict(self.task.inductor_options))
        return {"milliseconds": bound, "baseline": LOWER_BOUND}

    def _check(self, kernel: Kernel, case: Case) -> float:
        with self._running(case.name):
            arena = Arena(self._runner(kernel, case), case.inputs)
            arena.launch()
            arena.check_bounds()
            arena.check_written()
            if self.on_gpu and case.region.gradient:
                arena.check_repeatable()
            self._blame(False)  # the comparison may run further references, which take long
            with suppress(Unusable):
                return case.check(arena.outputs)
        assert case.instead
        calmer = case.instead()
        return self._check(kernel, calmer) if calmer else 0.0

    def _time(self, kernel: Kernel, case: Case) -> Reply:
        with self._running(f"a later call on {case.name}"):
            runner = self._runner(kernel, case)
            arena = Arena(runner, case.inputs)
            graph = timing.capture(arena.launch)
            # Only the timed replays can turn this junk into the right answer.
            arena.fill_with_junk()
            milliseconds = timing.gpu_milliseconds(graph.replay)
            arena.check_bounds()
            case.check(arena.outputs)
            floor = timing.memory_floor_milliseconds(case.region)
            if milliseconds < floor:
                raise Fault(f"takes {milliseconds:.3g} ms, under the memory floor of {floor:.3g} ms")
            used = _longest_launch(runner, arena)
            return {"milliseconds": milliseconds, "resources": used and asdict(used)}

    def _runner(self, kernel: Kernel, case: Case) -> Runner:
        key = (kernel, case.region.key)
        if key not in self._runners:
            self._runners[key] = Runner(kernel, case.region, self.task.device)
        return self._runners[key]

    def _blame(self, kernel_runs: bool) -> None:
        """Tell the parent whether a hang or a crash is now the kernel's fault."""
        self.tell({"blame": kernel_runs})

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        """Any other exception leaves the blame on the kernel, and the parent replaces this process."""
        self._blame(True)
        try:
            yield
            if self.on_gpu:
                torch.cuda.synchronize()
        except torch.OutOfMemoryError:
            self._blame(False)  # a fault would be cached, and memory may be free next time
            raise GateError(f"the GPU ran out of memory on {what}") from None
        except (Fault, KernelError) as error:
            if isinstance(error, StrayWrite):
                self._cases.forget()
            raise Fault(f"on {what}: {error}") from None
        self._blame(False)


def _longest_launch(runner: Runner, arena: Arena) -> Resources | None:
    if not runner.loaded:
        return None
    longest = runner.loaded[0]
    if len(runner.loaded) > 1:
        pointers = [x.data_ptr() for x in (*arena.inputs, *arena.outputs, *arena.buffers)]
        stream = torch.cuda.current_stream().cuda_stream
        times = [timing.gpu_milliseconds(partial(x, pointers, stream), _LAUNCH_MILLISECONDS) for x in runner.loaded]
        longest = runner.loaded[times.index(max(times))]
    return timing.resources(longest.registers, longest.shared_bytes, longest.threads, longest.spills)
