"""The backward kernels of weights that factorise: their functions, and the choices among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch_kband.formula import build
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Index
from torch_kband.lower.backward.chunked.chunk import ChunkFrame
from torch_kband.lower.backward.chunked.course import Course, legs_of
from torch_kband.lower.backward.chunked.guesses import Widths, first_guesses
from torch_kband.lower.backward.chunked.parts import Along, Part, columns_divide, rows_divide
from torch_kband.lower.backward.chunked.seeds import seeds_of
from torch_kband.lower.backward.chunked.walks import KEPT, Walks
from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.stages import fill_stages, pull_stages
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.factorise import factorise
from torch_kband.lower.pairwise import Pairwise
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import program_frame
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.passes import remove_dead_code
from torch_kband.tile.program import Store, Value, statements

_LARGEST_STATE = 2**16


@dataclass(frozen=True)
class Job:
    write: Callable[[Walks, Course], None]
    along: Along | None = None  # how several programs may share its state


class ChunkedBackward:
    def __init__(self, shape: Pairwise, wiring: Wiring, arithmetic: Arithmetic) -> None:
        form = factorise(shape)
        if form is None:
            raise Unsupported("the weights do not factorise")
        self._shape, self._form, self._wiring, self._narrow = shape, form, wiring, arithmetic.narrow
        self._seeds = seeds_of(form.shape, wiring)
        self._widths = Widths.of(form)
        if self._widths.features * self._widths.values > _LARGEST_STATE:
            raise Unsupported(f"the state has more than {_LARGEST_STATE:,} entries")
        self._columns_divide = columns_divide(form.shape, self._seeds)
        self._rows_divide = self._columns_divide and rows_divide(form.shape, self._seeds, wiring)
        self._kept = self._read_in_reverse(arithmetic)

    def _read_in_reverse(self, arithmetic: Arithmetic) -> frozenset[str]:
        """The buffers that the forward walk has to fill, found by writing the reverse walk on trial."""
        draft = KernelDraft(arithmetic)
        collector, jobs = self._begin(draft), self._reverse_jobs(apart=False)
        body = self._function(draft, collector, Schedule("chunked", rows=16), 1, jobs).tiles.root
        remove_dead_code(body)
        values = (x for x in statements(body) if isinstance(x, Value) and x.op == "parameter")
        return frozenset(x.detail for x in values if x.dtype == "pointer" and x.detail.startswith(KEPT.name))

    def starts(self) -> list[Schedule]:
        return first_guesses(
            self._form.shape, self._widths, in_turn=bool(self._kept), in_parts=self._rows_divide, narrow=self._narrow
        )

    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        choices: dict[str, tuple[Any, ...]] = {
            "rows": (16, 32, 64, 128),
            "segments": (1, 2, 4, 8, 16),
            "warps": (2, 4, 8),
            "stages": (1, 2, 3, 4, 5),
            "side_warps": (2, 4, 8),
            "side_stages": (1, 2, 3, 4),
            "apart": (False, True),
        }
        if self._columns_divide and self._widths.widest > 32:
            choices["values"] = tuple(size for size in (32, 64, 128, 256, 512) if size <= self._widths.widest)
        if not self._kept:
            choices["two_trips"] = (False, True)
        if not self._narrow:
            choices["exact_dots"] = (False, True)
        return choices

    def write(self, draft: KernelDraft, schedule: Schedule) -> None:
        collector, reverse = self._begin(draft), self._reverse_jobs(schedule.apart)
        along = Along.FEATURES if schedule.apart and self._rows_divide else None
        forward = Job(partial(Walks.forward, needed=self._kept), along)
        function = partial(self._function, draft, collector, schedule)
        options = (schedule.warps, schedule.stages, schedule.max_registers)
        if self._kept or schedule.two_trips:
            comment = "Forward in time with the state, for the gradients of what the rows read."
            _finish(function(schedule.segments, [forward]), "walk_forward", comment, options)
            comment = "Back in time with the state's cotangent, for the gradients of what the columns read."
            options = (schedule.side_warps, schedule.side_stages, schedule.side_registers)
            with collector.adding_in_place():
                _finish(function(max(schedule.segments // len(reverse), 1), reverse), "walk_back", comment, options)
        else:
            comment = "Some programs walk back in time with the state's cotangent, the others forward with the state."
            _finish(function(schedule.segments, [*reverse, forward]), "walk_both_ways", comment, options)
        pull_stages(draft, self._shape, collector)
        collector.finish()

    def _reverse_jobs(self, apart: bool) -> list[Job]:
        if not apart:
            return [Job(partial(Walks.reverse, job="columns", takes=lambda _: True))]
        is_key = Along.FEATURES.runs_through
        keys, values = (Along.FEATURES, Along.CHANNELS) if self._columns_divide else (None, None)
        return [
            Job(partial(Walks.reverse, job="keys", takes=is_key), keys),
            Job(partial(Walks.reverse, job="values", takes=lambda tile: not is_key(tile)), values),
        ]

    def _begin(self, draft: KernelDraft) -> Collector:
        shape, collector = self._shape, Collector(draft, self._wiring)
        draft.learn_sizes(*(build.mul(sweep.weight, sweep.value or build.ONE) for sweep in shape.sweeps))
        fill_stages(draft, shape, collector)
        return collector

    def _function(
        self, draft: KernelDraft, collector: Collector, schedule: Schedule, segments: int, jobs: Sequence[Job]
    ) -> Writer:
        """Each program does one part of one of the jobs: the loops of the others are empty in it."""
        writer, shape, size, width = Writer(draft), self._form.shape, schedule.rows, schedule.values
        counts = [cdiv(job.along.extent(shape), width) if job.along else 1 for job in jobs]
        role, segment = Index("job", sum(counts)), Index("segment", segments)
        grid = [*(index for index in (role, segment) if index.extent > 1), *reversed(shape.batch)]
        numbers = writer.spread([(index, 1) for index in grid])
        whole = program_frame(writer, shape, numbers, self._widths.values)
        course = Course(writer, legs_of(draft, self._form, size), segments, numbers.get(segment))
        for n, (job, count) in enumerate(zip(jobs, counts)):
            taken, number = _share_of(writer.tiles, numbers.get(role), sum(counts[:n]), count)
            part = Part(job.along, Index("part", count), number, width) if job.along and number else None
            frame = ChunkFrame(whole, shape.channel, part)
            walks = Walks(frame, self._form, size, self._seeds, self._wiring, collector)
            job.write(walks, replace(course, taken=taken, jobs=role.extent / count))
        return writer


def _share_of(tiles: Builder, role: Value | None, first: int, count: int) -> tuple[Value | None, Value | None]:
    """Whether this program does the job, and which part: 0 if it does not, as loads before a loop run anyway."""
    if role is None:
        return None, None
    if count == 1:
        return named(tiles("eq", role, first), f"does_job{first}"), None
    taken = named(tiles("and", tiles("ge", role, first), tiles("lt", role, first + count)), f"does_job{first}")
    return taken, named(tiles("where", taken, tiles("sub", role, first), 0), "part")


def _finish(writer: Writer, name: str, comment: str, options: tuple[int, int, int | None]) -> None:
    """Unless none of its gradients is wanted."""
    if any(isinstance(statement, Store) for statement in statements(writer.tiles.root)):
        writer.finish(name, comment, *options)
