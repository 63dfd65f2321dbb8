"""The first function: a block of rows computes its results again, and from the outputs, their cotangents.

The cotangent of a plain sweep is one number for each row, so it moves out of every sum over the columns. The sums that
the rows' gradients need can therefore ride along on the same trip, each with a cotangent of 1, and be scaled later.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from torch_kband.formula import build, derivatives, rewrite
from torch_kband.formula.nodes import Const, Expr, Named
from torch_kband.lower.backward.streamed import sums
from torch_kband.lower.backward.streamed.flow import Term, flow_of
from torch_kband.lower.backward.streamed.loss import Seed, overlap
from torch_kband.lower.backward.streamed.task import Task, blocks_apart, finish, store
from torch_kband.lower.backward.tape import Taping
from torch_kband.lower.columns import Stretch
from torch_kband.lower.frame import Frame, State
from torch_kband.lower.pairwise import Pairwise, Sweep, finite_or_zero
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import Pass, Simplify, block_frame, find_blocks, passes, with_loaded_columns
from torch_kband.lower.writer import Writer
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value

# Two functions may round a score differently, so ties are found with this much slack, and a sole maximum by position.
_TIE = 2.0**-21


@dataclass(frozen=True)
class KeptResults:
    """What the function leaves in buffers, beside the task's cotangents."""

    results: dict[Expr, Expr]  # those that weights read
    shares: dict[Expr, Expr]  # for each maximum, the part of its cotangent that each entry gets

    def seed(self, task: Task, sweep: Sweep) -> Seed:
        """The sweep's weight, with its cotangent."""
        value, cotangent = sweep.weight, task.cotangents[sweep.result]
        if sweep.value and task.shape.channel:
            value, cotangent = overlap(sweep, cotangent, task.shape.channel), build.ONE
        elif sweep.op == "max":
            live, share = derivatives.unmasked(self.shares[sweep.result])
            cotangent = build.where(live, build.mul(cotangent, share), build.ZERO)
        return self.loaded(value), self.loaded(cotangent)

    def loaded(self, expr: Expr) -> Expr:
        return rewrite.replace(expr, self.results)


@dataclass(frozen=True)
class _Rider:
    result: Named
    sweep: Named
    term: Term


def can_ride(shape: Pairwise) -> bool:
    return not shape.running and not any(sweep.value or sweep.level for sweep in shape.sweeps)


def write_results(task: Task, schedule: Schedule, reached: Collection[Expr], ride: bool) -> KeptResults:
    """`reached` are the results that gradients flow through. With `ride`, it also gives the rows' gradients."""
    shape, row = with_loaded_columns(task.operands, task.shape), task.shape.row
    own = [sweep for sweep in task.shape.sweeps if sweep.result in reached]
    ties = {sweep.result: _ties(task, sweep) for sweep in own if sweep.op == "max"}
    riders = [rider for sweep in own for rider in _riders(task, sweep)] if ride else []
    trips = [(sweeps, find_blocks(task.draft, shape, sweeps, schedule)) for sweeps in passes(shape)]

    writer = Writer(task.draft)
    frame, numbers = block_frame(writer, shape, schedule, [blocks for _, blocks in trips])
    frame, everyone = sums.taping(frame), [*(rider for pair in ties.values() for rider in pair), *riders]
    for sweeps, blocks in trips:
        frame = _Trip(frame, shape, sweeps, schedule, everyone).run(
            blocks.stretches(frame, numbers), blocks.mask.guards
        )

    assert isinstance(frame, Taping)
    tape, tiles = task.tape(writer), writer.tiles
    taped, leaves = frame.taped(tape), [frame(sweep.result) for sweep in shape.sweeps]
    for value, cotangent in task.loss.seeds:
        valid = (place.valid for index, place in frame.places.items() if index in {row, *cotangent.free})
        tape.seed(taped(value), frame(cotangent), *valid)
    found = tape.pull(leaves)
    cotangents = {
        x.result: named(found[frame(x.result)], f"d_{x.result.name}") for x in own if frame(x.result) in found
    }
    for rider in (rider for rider in riders if rider.sweep in cotangents):
        factor = cotangents[rider.sweep]
        if rider.sweep in ties:
            factor = tiles("mul", factor, frame(_share(ties[rider.sweep][0])))
        total = frame(rider.result)  # 0 in a row that the mask empties, where the factor may be infinite
        sums.seed(taped, rider.term, row, tiles("where", tiles("eq", total, 0.0), 0.0, tiles("mul", total, factor)))
    name = task.draft.unused_name(f"{task.name}_results")
    tape.flush(blocks_apart(frame, numbers), name, leaves)

    for sweep in (sweep for sweep in own if sweep.result in cotangents):
        task.add_cotangent(sweep.result, _kept_cotangent(task, frame, sweep, cotangents[sweep.result]))
    read = {x for expr in (*(s.weight for s in shape.sweeps), *(r.term for r in shape.running)) for x in expr.names()}
    results: dict[Expr, str] = {x.result: x.result.name for x in shape.sweeps if x.result in read or x.op == "max"}
    results |= {finite_or_zero(build.apply("stop", x.peak)): "shift" for x in shape.sweeps if x.peak}
    kept = KeptResults(
        {result: task.keep(frame, f"row_{stem}", frame(result)) for result, stem in results.items()},
        {x.result: _kept_shares(task, frame, x, *ties[x.result]) for x in own if x.result in ties},
    )
    what = "their cotangents, and its gradients" if ride else "and their cotangents"
    finish(writer, name, f"One block of rows: its results once more, {what}.", schedule)
    return kept


def _is_largest(sweep: Sweep) -> Expr:
    return build.apply("eq", sweep.weight, sweep.result)


def _rider(task: Task, sweep: Sweep, stem: str, term: Term) -> _Rider:
    loaded = term.changed(lambda expr: task.operands.in_dots(expr, task.shape.row, sweep.column, sweep.column))
    return _Rider(Named(f"{sweep.result.name}_{stem}", sweep.result.indices), sweep.result, loaded)


def _riders(task: Task, sweep: Sweep) -> list[_Rider]:
    row, unit = task.shape.row, build.cast(_is_largest(sweep), "float") if sweep.op == "max" else build.ONE
    terms = flow_of([(sweep.weight, unit)], row, sweep.column, (), task.is_wanted).terms[row]
    return [_rider(task, sweep, f"slope{number}", term) for number, term in enumerate(terms)]


def _ties(task: Task, sweep: Sweep) -> list[_Rider]:
    """How many entries equal the maximum, and the sum of their positions."""
    parts = {"ties": build.ONE, "position": build.cast(sweep.column, "float")}
    terms = {stem: Term(sweep.result, build.where(_is_largest(sweep), x, build.ZERO)) for stem, x in parts.items()}
    return [_rider(task, sweep, stem, term) for stem, term in terms.items()]


def _share(ties: _Rider) -> Expr:
    return build.div(build.ONE, build.apply("maximum", ties.result, build.ONE))


def _kept_shares(task: Task, frame: Frame, sweep: Sweep, ties: _Rider, position: _Rider) -> Expr:
    peak, is_tied = sweep.result, build.apply("lt", build.ONE, ties.result)
    lowest = build.sub(peak, build.scale(_TIE, build.apply("abs", peak)))
    sole = task.keep(frame, f"{peak.name}_sole", frame(build.where(is_tied, Const(-1.0), position.result)))
    floor = task.keep(frame, f"{peak.name}_floor", frame(build.where(is_tied, lowest, Const(math.inf))))
    tests = build.apply("eq", build.cast(sweep.column, "float"), sole), build.apply("le", floor, sweep.weight)
    return build.where(build.any_of(tests), task.keep(frame, f"{peak.name}_share", frame(_share(ties))), build.ZERO)


def _kept_cotangent(task: Task, frame: Frame, sweep: Sweep, value: Value) -> Expr:
    shape, name = task.shape, f"{sweep.result.name}_cotangent"
    if sweep.value and shape.channel:
        dtype = getattr(torch, frame.arithmetic.operands(sweep.value, unbounded=True).dtype)
        target = task.buffer(name, shape.row, shape.channel, dtype=dtype)
        store(frame, target, value)
        return target
    slopes = derivatives.pulled(task.loss.seeds, derivatives.activity(lambda expr: expr is sweep.result))
    if list(slopes) == [sweep.result] and isinstance(slopes[sweep.result], Const):
        return slopes[sweep.result]
    return task.keep(frame, name, value)


class _Trip(Pass):
    def __init__(
        self, frame: Frame, shape: Pairwise, sweeps: Sequence[Sweep], schedule: Schedule, riders: Sequence[_Rider]
    ) -> None:
        super().__init__(frame, shape, sweeps, schedule)
        self.riders = [(sweep, rider) for sweep in sweeps for rider in riders if rider.sweep is sweep.result]
        self.summed = {rider.sweep for rider in riders if rider.term.dot}

    def run(self, stretches: Sequence[Stretch], guards: Sequence[Expr]) -> Frame:
        return super().run(stretches if self.running else sums.edges_first(stretches), guards)

    def _start(self) -> State:
        return super()._start() | {x.result.name: sums.empty_sum(self.frame, x.term, self.row) for _, x in self.riders}

    def _knowing(self, state: State) -> Frame:
        return super()._knowing(state).knowing({rider.result: state[rider.result.name] for _, rider in self.riders})

    def _tile(self, frame: Frame, simplify: Simplify, before: State) -> tuple[Frame, State]:
        tiles, weights = self.tiles, [simplify(sweep.weight) for sweep in self.sweeps]
        frame, after = super()._tile(sums.with_looped_sums(frame, weights, self.row, self.column), simplify, before)
        for sweep, rider in self.riders:
            name, peak = rider.result.name, sweep.result.name
            onto = self._faded(frame, sweep, before, before[name])
            if sweep.op == "max":
                onto = tiles("where", tiles("eq", before[peak], after[peak]), onto, 0.0)
            # The riders of a sum and of its normaliser cancel in a row with few entries, which lie in masked tiles.
            is_fine = len(self.summed) > 1 and frame.places[self.column].valid is not None
            after[name] = sums.add_tile(frame, rider.term, self.row, self.column, simplify, onto, is_fine)
        return frame, after
