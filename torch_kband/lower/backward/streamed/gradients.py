"""The functions of a streamed backward kernel, in order.

1. Blocks of rows compute their results again, and the cotangents that the outputs give those (`results`).
2. If weights read results, one trip for each level, from the last, completes the cotangents of the earlier ones.
3. Blocks of rows sum their gradients, unless the first function did.
4. Blocks of columns sum theirs, and tiles those of tensors of pairs (`entries`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch_kband.formula import derivatives
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load
from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.streamed.entries import write_entries
from torch_kband.lower.backward.streamed.flow import CotangentFlow, IsActive, flow_of
from torch_kband.lower.backward.streamed.loss import Loss
from torch_kband.lower.backward.streamed.results import KeptResults, can_ride, write_results
from torch_kband.lower.backward.streamed.running import Checkpoints
from torch_kband.lower.backward.streamed.sides import Side, write_columns, write_rows
from torch_kband.lower.backward.streamed.task import Task
from torch_kband.lower.frame import MAX_FEATURES
from torch_kband.lower.mask import find_mask
from torch_kband.lower.pairwise import Pairwise, Sweep
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import find_blocks
from torch_kband.lower.writer import KernelDraft, tile_size


def by_column(sweeps: Sequence[Sweep]) -> list[list[Sweep]]:
    columns = dict.fromkeys(sweep.column for sweep in sweeps)
    return [[sweep for sweep in sweeps if sweep.column is column] for column in columns]


def can_survey(shape: Pairwise, is_wanted: Callable[[Load], bool]) -> bool:
    """A factor that is 0 empties a block, but has a gradient there. Checkpoints are found by the band alone."""
    masks = (find_mask(shape, sweeps, read_inputs=True) for sweeps in by_column(shape.sweeps))
    return not shape.running and not any(is_wanted(load) for mask in masks for load in mask.live.loads())


def write_gradients(draft: KernelDraft, loss: Loss, collector: Collector, schedule: Schedule, name: str) -> None:
    """The stages must be filled, and are left to be pulled."""
    task, shape = Task(draft, loss, collector, name), loss.shape
    if shape.channel and shape.channel.extent > MAX_FEATURES:
        raise Unsupported(f"a gradient needs whole values, and these have more than {MAX_FEATURES} channels")
    draft.learn_sizes(*(part for seed in loss.seeds for part in seed), *(sweep.weight for sweep in shape.sweeps))
    values = tile_size(shape.channel.extent) if shape.channel else schedule.values
    schedule = replace(schedule, values=values, survey=schedule.survey and can_survey(shape, task.is_wanted))
    if shape.running:  # checkpoints lie between tiles
        schedule = replace(schedule, columns=min(schedule.columns, schedule.side_rows))
    ride = can_ride(shape) and not schedule.two_trips
    writing = _Writing(task, write_results(task, schedule, _reached(task), ride), schedule)
    for level in sorted({sweep.level for sweep in shape.sweeps} - {0}, reverse=True):
        writing.earlier_cotangents(level)
    writing.gradients(rows_are_done=ride)


def _reached(task: Task) -> set[Expr]:
    """The results that lie on a way from an output to a wanted load."""
    shape = task.shape
    reads: dict[Expr, list[Expr]] = {each.result: [each.term] for each in shape.running}
    reads |= {sweep.result: [sweep.weight, *filter(None, [sweep.value])] for sweep in shape.sweeps}

    def leading_to(is_end: IsActive) -> IsActive:
        leads: IsActive = derivatives.activity(lambda expr: is_end(expr) or any(map(leads, reads.get(expr, ()))))
        return leads

    def is_read(result: Expr) -> bool:
        return any(map(leading_to(lambda expr: expr is result), (value for value, _ in task.loss.seeds)))

    return set(filter(is_read, filter(leading_to(task.is_wanted), reads)))


class _Writing:
    def __init__(self, task: Task, kept: KeptResults, schedule: Schedule) -> None:
        self.task, self.kept, self.shape, self.schedule = task, kept, task.shape, schedule
        self.turned = replace(
            schedule,
            rows=schedule.side_rows,
            columns=schedule.side_columns,
            warps=schedule.side_warps,
            stages=schedule.side_stages,
            max_registers=schedule.side_registers,
        )

    def earlier_cotangents(self, level: int) -> None:
        reached = _reached(self.task)
        results = {result: load for result, load in self.kept.results.items() if result in reached}
        flows = self._flows([x for x in self.shape.sweeps if x.level == level], lambda expr: expr in results.values())
        if sides := [self._side(flow, sweeps, flow.row) for flow, sweeps in flows if flow.terms[flow.row]]:
            write_rows(self.task, sides, self.schedule, results)

    def gradients(self, rows_are_done: bool) -> None:
        task, row, schedule = self.task, self.shape.row, self.schedule
        flows = self._flows(self.shape.sweeps, task.is_wanted)
        checkpoints = {
            flow.column: Checkpoints.of(task, flow, schedule.segments, schedule.side_rows)
            for flow, _ in flows
            if flow.running and flow.terms[flow.column]
        }
        unfinished = [
            (f, sweeps) for f, sweeps in flows if (f.terms[row] or f.column in checkpoints) and not rows_are_done
        ]
        if unfinished:
            sides = [self._side(flow, sweeps, row, checkpoints.get(flow.column)) for flow, sweeps in unfinished]
            write_rows(task, sides, schedule)
        for flow, sweeps in flows:
            if flow.terms[flow.column]:
                self._columns(self._side(flow, sweeps, flow.column, checkpoints.get(flow.column)))
            for load, cotangent in flow.entries.items():
                write_entries(task, flow.column, load, cotangent)

    def _columns(self, side: Side) -> None:
        column, terms = side.flow.column, side.flow.terms[side.flow.column]
        alone = [term for term in terms if term.feature][1:] if self.schedule.apart else []
        for group in ([term for term in terms if term not in alone], *([term] for term in alone)):
            write_columns(self.task, replace(side, flow=replace(side.flow, terms={column: group})), self.turned)

    def _flows(self, sweeps: Sequence[Sweep], is_source: IsActive) -> list[tuple[CotangentFlow, list[Sweep]]]:
        flows = []
        for own in by_column([sweep for sweep in sweeps if sweep.result in self.task.cotangents]):
            running = [replace(each, term=self.kept.loaded(each.term)) for each in self.shape.running_in(own)]
            seeds = [self.kept.seed(self.task, sweep) for sweep in own]
            flows.append((flow_of(seeds, self.shape.row, own[0].column, running, is_source), own))
        return flows

    def _side(
        self, flow: CotangentFlow, sweeps: list[Sweep], held: Index, checkpoints: Checkpoints | None = None
    ) -> Side:
        turned = held is flow.column
        blocks = find_blocks(self.task.draft, self.shape, sweeps, self.turned if turned else self.schedule, turned)
        mask = replace(blocks.mask, guards=tuple(map(self.kept.loaded, blocks.mask.guards)))
        loaded = flow.changed(lambda x: self.task.operands.in_dots(x, flow.row, flow.column, blocks.visited), held)
        return Side(loaded, replace(blocks, mask=mask), checkpoints)
