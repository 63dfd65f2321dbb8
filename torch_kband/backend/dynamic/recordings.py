"""A marked call at any sizes: what it returns, and whether its loop is the one that was recorded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import torch

from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.forms import Form, Results, is_laid_out_as, values_of
from torch_kband.backend.dynamic.habits import Habits, habits_of, watched_sizes
from torch_kband.backend.dynamic.template import Misfit, Template, corners, is_same
from torch_kband.backend.dynamic.watch import WatchedSandbox, watching
from torch_kband.backend.loops.maps import without_maps
from torch_kband.backend.ops import opaque
from torch_kband.backend.ops.calls import ORIGINAL, Call, Layout, layout_of
from torch_kband.backend.ops.reads import Path, Unfollowable
from torch_kband.backend.ops.rehearsal import Blank, gradient_flow
from torch_kband.backend.ops.sandbox import Sandbox
from torch_kband.kernel.sized import Place
from torch_kband.region.family import Sizes
from torch_kband.region.graph import Region
from torch_kband.region.rolling import rolled
from torch_kband.region.trace import Untraceable

# The sizes at which it is recorded to find how its numbers grow. No small number divides their differences.
PROBE_LENGTHS, PROBE_BATCHES = (17, 28), (2, 9)
_LEAST_LENGTH, _LEAST_BATCH = 64, 1024  # of a recording that is to vouch for smaller sizes. Only steps take time
_NEAR_HORIZON = 512  # one that is no further is reached at once, so that no later length needs a recording


@dataclass(frozen=True)
class Recording:
    layout: Layout | None = None  # None if the function fails, or reads what is not guarded
    program: Region | None = None


@dataclass(frozen=True)
class SizedCall:
    call: Call
    inputs: tuple[Form, ...]
    devices: tuple[torch.device, ...]
    active: tuple[int, ...]  # the inputs that need gradients
    numbers: Mapping[Path, symbols.Expr]  # the Python arguments that follow from the sizes

    def call_at(self, sizes: Sizes, sandbox: type[Sandbox] = Sandbox) -> Call:
        numbers = {path: symbols.number_at(x, values_of(sizes)) for path, x in self.numbers.items()}
        return replace(self.call, numbers=numbers, sandbox=sandbox)

    def record(self, sizes: Sizes, sandbox: type[Sandbox] = Sandbox) -> Recording:
        call, layouts = self.call_at(sizes, sandbox), list[Layout]()

        def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
            result = call.run(call.compiled, tensors)
            layouts.append(layout_of(result, tensors))
            return layouts[0].pick(result)

        try:
            program = rolled(flat, [form.at(sizes) for form in self.inputs], self.devices, bool(self.active))
        except (Untraceable, Unfollowable):
            return Recording(layouts[0] if layouts else None)
        return Recording(layouts[0], without_maps(program, layouts[0].devices[0]) if layouts[0].devices else None)

    def gradient_flow(self, sizes: Sizes, layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...], frozenset[int]]:
        inputs = enumerate(zip(self.inputs, self.devices))
        blanks = [Blank(form.at(sizes), device, number in self.active) for number, (form, device) in inputs]
        return gradient_flow(self.call_at(sizes), layout, blanks) if self.active else ((), (), frozenset())


class Verdict(Enum):
    REGULAR = auto()  # it is the template's program
    OTHER = auto()  # another program with results like the template's, so the function itself has to run
    UNKNOWN = auto()  # Dynamo has to compile again


class Recordings:
    """Raises `Misfit` if not even the layouts of the results follow from the sizes."""

    def __init__(self, call: SizedCall, places: Sequence[Place], are_lengths: Sequence[bool], traced: Sizes) -> None:
        self.call, self.are_lengths, self.traced = call, are_lengths, traced
        pairs = [PROBE_LENGTHS if is_length else PROBE_BATCHES for is_length in are_lengths]
        self.low, self.high = (tuple(pair[side] for pair in pairs) for side in (0, 1))
        found = [call.record(sizes) for sizes in corners(self.low, self.high)]
        layouts = [x.layout for x in found if x.layout and not x.layout.has_views and x.layout.specs]
        if len(layouts) < len(found):
            raise Misfit
        self.layout = layouts[0]
        specs = Template(self.low, self.high, [x.specs for x in layouts]).at(self.variables)
        self.results = Results(tuple(places), tuple(map(Form.of, specs)))
        self.flow = call.gradient_flow(self.low, self.layout)
        self.template = self._template([x.program for x in found])
        self._verdicts: dict[Sizes, Verdict] = {}
        self._vouching: list[Sizes] = []  # it is regular at these sizes, and so at all smaller ones
        self._tried: set[Sizes] = set()

    @property
    def variables(self) -> list[symbols.Symbol]:
        return list(values_of(self.traced))

    def _template(self, programs: list[Region | None]) -> Template[Region] | None:
        rolling = [program for program in programs if program and program.loops]
        try:
            return Template(self.low, self.high, rolling) if len(rolling) == len(programs) else None
        except Misfit:
            return None

    def verdict(self, sizes: Sizes) -> Verdict:
        if sizes not in self._verdicts:
            self._verdicts[sizes] = self._judged(sizes)
        return self._verdicts[sizes]

    def run(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """The function itself."""
        return self.layout.pick(self.call.call_at(self.results.sizes_of(tensors)).run(ORIGINAL, tensors))

    def operator(self, content: str = "", quick: opaque.Quick = lambda *_: None) -> torch._ops.OpOverload:
        signature = opaque.Signature(self.call.inputs, self.results, self.layout.devices, *self.flow[:2])
        return opaque.define(self.run, signature, content, quick)

    def _judged(self, sizes: Sizes) -> Verdict:
        if min(sizes) < 2:  # Dynamo compiles these apart anyway
            return Verdict.UNKNOWN
        if self._is_vouched_for(sizes):
            return Verdict.REGULAR
        recording = self.call.record(sizes)
        if self._is_regular(recording, sizes):
            self._vouching += [sizes] if self._habits and self._habits.hold_at(sizes) else []
            return Verdict.REGULAR
        if not (recording.layout and self._is_laid_out(recording.layout, sizes)):
            return Verdict.UNKNOWN
        try:
            flow = self.call.gradient_flow(sizes, recording.layout)
        except (Unfollowable, Exception):  # the real call will report it, if it is no fault of the made-up values
            return Verdict.UNKNOWN
        is_covered = all(set(own) <= set(known) for own, known in zip(flow[:2], self.flow[:2]))
        return Verdict.OTHER if is_covered else Verdict.UNKNOWN

    def _is_vouched_for(self, sizes: Sizes) -> bool:
        if any(size < low for size, low in zip(sizes, self.low)):
            return False
        if not ((habits := self._habits) and habits.hold_at(sizes)):
            return False
        needed = [int(min(size, habits.horizon)) for size in sizes]
        if any(all(size <= most for size, most in zip(needed, larger)) for larger in self._vouching):
            return True
        for larger in _worth_recording(needed, self.are_lengths, habits.horizon):
            if larger not in self._tried and habits.hold_at(larger):
                self._tried.add(larger)
                if self._is_regular(self.call.record(larger), larger):
                    self._vouching.append(larger)
                    return True
        return False

    @cached_property
    def _habits(self) -> Habits | None:
        if self.template is None:
            return None
        runs = []
        for sizes in watched_sizes(self.low, self.high):
            with watching() as run:
                recording = self.call.record(sizes, WatchedSandbox)
            if not self._is_regular(recording, sizes):
                return None
            runs.append(run)
        try:
            return habits_of(self.low, self.high, runs)
        except Misfit:
            return None

    def _is_regular(self, recording: Recording, sizes: Sizes) -> bool:
        is_laid_out = recording.layout and self._is_laid_out(recording.layout, sizes)
        return bool(is_laid_out and self.template and is_same(recording.program, self.template.at(sizes)))

    def _is_laid_out(self, layout: Layout, sizes: Sizes) -> bool:
        own = self.layout
        is_alike = (layout.tree, layout.leaves, layout.devices) == (own.tree, own.leaves, own.devices)
        return is_alike and all(map(is_laid_out_as, layout.specs, self.results.at(sizes)))


def _worth_recording(sizes: Sequence[int], are_lengths: Sequence[bool], horizon: float) -> Iterator[Sizes]:
    """Sizes that would vouch for these and for many more, the largest first."""
    doubled = [int(min(1 << (size - 1).bit_length(), horizon)) for size in sizes]
    for least in (int(horizon), _LEAST_LENGTH) if horizon <= _NEAR_HORIZON else (_LEAST_LENGTH,):
        yield tuple(max(size, least if is_length else _LEAST_BATCH) for size, is_length in zip(doubled, are_lengths))
