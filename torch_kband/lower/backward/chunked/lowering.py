"""The backward kernels of weights that factorise: their functions, their schedules, and first guesses among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from torch_kband.formula import build
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Index
from torch_kband.lower.backward.chunked.chunk import ChunkFrame
from torch_kband.lower.backward.chunked.course import Course, legs_of
from torch_kband.lower.backward.chunked.seeds import seeds_of
from torch_kband.lower.backward.chunked.walks import KEPT, Walks
from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.stages import fill_stages, pull_stages
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.factorise import factorise
from torch_kband.lower.frame import CHANNEL, FEATURE
from torch_kband.lower.pairwise import Pairwise
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import program_frame
from torch_kband.lower.writer import KernelDraft, Writer, tile_size
from torch_kband.tile.builder import named
from torch_kband.tile.passes import remove_dead_code
from torch_kband.tile.program import Store, Value, statements

Job = Callable[[Walks, Course], None]

# `segments` is the forward walk's. With `two_trips`, or where it has to, that walk ends before the reverse one starts.
_TOGETHER = (
    Schedule("chunked", rows=64, warps=4, stages=3, apart=True),
    Schedule("chunked", rows=64, warps=4, stages=4),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=2),
    Schedule("chunked", rows=128, warps=8, stages=3),
    Schedule("chunked", rows=128, warps=8, stages=3, segments=2, apart=True, two_trips=True),
)
_IN_TURN = (
    Schedule("chunked", rows=64, warps=4, stages=3, segments=4),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=4, apart=True),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=2, apart=True),
    Schedule("chunked", rows=64, warps=4, stages=3, segments=2),
    Schedule("chunked", rows=128, warps=8, stages=3, segments=2, apart=True),
)
_HEADS = 64  # in the whole batch, that these suit. Fewer get up to 4 times the segments
_LOADED_BYTES = 200 * 1024  # of shared memory, for the chunks in flight
_STATE_PER_WARP, _LARGEST_STATE = 2048, 2**16


class ChunkedBackward:
    def __init__(self, shape: Pairwise, wiring: Wiring, arithmetic: Arithmetic) -> None:
        form = factorise(shape)
        if form is None:
            raise Unsupported("the weights do not factorise")
        self._shape, self._form, self._wiring, self._narrow = shape, form, wiring, arithmetic.narrow
        self._seeds = seeds_of(form.shape, wiring)
        self._values = tile_size(shape.channel.extent) if shape.channel else 16
        dots = {term.dot for terms in form.terms.values() for term in terms if term.dot}
        self._features = sum(tile_size(dot.index.extent) for dot in dots)
        if self._features * self._values > _LARGEST_STATE:
            raise Unsupported(f"the state has more than {_LARGEST_STATE:,} entries")
        operands = [*dots, *(sweep.value for sweep in shape.sweeps if sweep.value)]
        tiles = (load for operand in operands for load in operand.loads() if len(load.free - set(shape.batch)) > 1)
        self._itemsize = max((load.tensor.spec.dtype.itemsize for load in tiles), default=2)
        self._kept = self._read_in_reverse(arithmetic)

    def _read_in_reverse(self, arithmetic: Arithmetic) -> frozenset[str]:
        """The buffers that the forward walk has to fill, found by writing the reverse walk on trial."""
        draft = KernelDraft(arithmetic)
        collector = self._begin(draft)
        body = self._function(draft, collector, 16, 1, _reverse_jobs(apart=False)).tiles.root
        remove_dead_code(body)
        values = (x for x in statements(body) if isinstance(x, Value) and x.op == "parameter")
        return frozenset(x.detail for x in values if x.dtype == "pointer" and x.detail.startswith(KEPT.name))

    def starts(self) -> list[Schedule]:
        more = max(_HEADS // tile_size(prod(index.extent for index in self._shape.batch)), 1)
        starts = list(_IN_TURN if self._kept else _TOGETHER)
        if any(sweep.op == "max" for sweep in self._shape.sweeps):  # its ties are further tiles, which would spill
            starts = [replace(starts[0], rows=32), replace(starts[0], apart=True), *starts[:-2]]
        return list(dict.fromkeys(self._shrunk(replace(start, segments=start.segments * more)) for start in starts))

    def _shrunk(self, schedule: Schedule) -> Schedule:
        """More warps, fewer stages and shorter chunks, until they are likely to fit."""
        width = self._itemsize * 2 * (self._features + self._values)
        state = (2 if self._narrow else 16) * self._features * self._values  # with its copies as an operand
        rows, stages = schedule.rows, schedule.stages
        while rows * width * stages + state > _LOADED_BYTES and rows > 16:
            rows, stages = (rows, stages - 1) if stages > 2 else (rows // 2, stages)
        warps = 8 if rows > 64 or self._features * self._values > 4 * _STATE_PER_WARP else 4
        schedule = replace(schedule, rows=rows, stages=stages, warps=warps)
        return replace(schedule, side_warps=warps, side_stages=stages) if self._kept else schedule

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        choices: dict[str, tuple[Any, ...]] = {
            "rows": (16, 32, 64, 128),
            "segments": (1, 2, 4, 8, 16),
            "warps": (2, 4, 8),
            "stages": (1, 2, 3, 4, 5),
            "apart": (False, True),
        }
        if self._kept:
            choices |= {"side_warps": (2, 4, 8), "side_stages": (1, 2, 3, 4)}
        else:
            choices["two_trips"] = (False, True)
        if not self._narrow:
            choices["exact_dots"] = (False, True)
        return choices

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        collector, reverse = self._begin(draft), _reverse_jobs(schedule.apart)
        forward: Job = partial(Walks.forward, needed=self._kept)
        function = partial(self._function, draft, collector, schedule.rows)
        options = (schedule.warps, schedule.stages, schedule.max_registers)
        if self._kept or schedule.two_trips:
            comment = "Forward in time with the state, for the gradients of what the rows read."
            _finish(function(schedule.segments, [forward]), "walk_forward", comment, options)
            comment = "Back in time with the state's cotangent, for the gradients of what the columns read."
            options = (schedule.side_warps, schedule.side_stages, schedule.side_registers) if self._kept else options
            with collector.adding_in_place():
                _finish(function(max(schedule.segments // len(reverse), 1), reverse), "walk_back", comment, options)
        else:
            comment = "Some programs walk back in time with the state's cotangent, the others forward with the state."
            _finish(function(schedule.segments, [*reverse, forward]), "walk_both_ways", comment, options)
        pull_stages(draft, self._shape, collector)
        collector.finish()

    def _begin(self, draft: KernelDraft) -> Collector:
        shape, collector = self._shape, Collector(draft, self._wiring)
        draft.learn_sizes(*(build.mul(sweep.weight, sweep.value or build.ONE) for sweep in shape.sweeps))
        fill_stages(draft, shape, collector)
        return collector

    def _function(
        self, draft: KernelDraft, collector: Collector, size: int, segments: int, jobs: Sequence[Job]
    ) -> Writer:
        """Each program does one of the jobs: the loops of the others are empty in it."""
        writer, shape = Writer(draft), self._form.shape
        job, segment = Index("job", len(jobs)), Index("segment", segments)
        grid = [*(index for index in (job, segment) if index.extent > 1), *reversed(shape.batch)]
        numbers = writer.spread([(index, 1) for index in grid])
        frame = ChunkFrame(writer, program_frame(writer, shape, numbers, self._values).places)
        walks = Walks(frame, self._form, size, self._seeds, self._wiring, collector)
        course = Course(writer, legs_of(draft, self._form, size), segments, numbers.get(segment), jobs=len(jobs))
        for number, write in enumerate(jobs):
            taken = named(writer.tiles("eq", numbers[job], number), f"does_job{number}") if job in numbers else None
            write(walks, replace(course, taken=taken))
        return writer


def _finish(writer: Writer, name: str, comment: str, options: tuple[int, int, int | None]) -> None:
    """Unless none of its gradients is wanted."""
    if any(isinstance(statement, Store) for statement in statements(writer.tiles.root)):
        writer.finish(name, comment, *options)


def _reverse_jobs(apart: bool) -> list[Job]:
    def is_key(tile: Value) -> bool:
        return any(FEATURE <= axis.rank < CHANNEL for axis in tile.axes)

    choices = {"keys": is_key, "values": lambda tile: not is_key(tile)} if apart else {"columns": lambda _: True}
    return [partial(Walks.reverse, job=name, takes=takes) for name, takes in choices.items()]
