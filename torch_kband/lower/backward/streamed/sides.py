"""Functions that hold a block of one side, sweep the other past it, and sum the terms of a flow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch_kband.formula.nodes import Expr, Index
from torch_kband.lower.backward.streamed import running, sums
from torch_kband.lower.backward.streamed.flow import CotangentFlow, Term
from torch_kband.lower.backward.streamed.running import Checkpoints
from torch_kband.lower.backward.streamed.task import Task, blocks_apart, finish, store
from torch_kband.lower.columns import Blocks, Stretch
from torch_kband.lower.frame import COLUMN, Frame, Place, State, block_of
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.streamed import Simplify, any_starved, block_frame, goes_backwards, is_starved
from torch_kband.lower.writer import Writer, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

Tile = Callable[[Frame, Simplify, State], State]
_ROWS_AT_A_GLANCE = 2048


@dataclass(frozen=True)
class Side:
    """A flow, as the functions that hold one of its indices see it."""

    flow: CotangentFlow
    blocks: Blocks
    checkpoints: Checkpoints | None = None

    @property
    def terms(self) -> dict[str, Term]:
        terms = self.flow.terms[self.blocks.held]
        return {f"sum_{self.blocks.visited.name}_{number}": term for number, term in enumerate(terms)}

    def start(self, frame: Frame) -> State:
        return {name: sums.empty_sum(frame, term, self.blocks.held) for name, term in self.terms.items()}

    def add(self, frame: Frame, simplify: Simplify, state: State, by_dot: bool) -> State:
        """One tile. The state holds that of the running sums too."""
        held, visited = self.blocks.held, self.blocks.visited
        frame = sums.with_looped_sums(frame, (simplify(term.weight) for term in self.terms.values()), held, visited)
        frame, state = running.step(frame, self.flow, simplify, state, by_dot)
        return state | {
            x: sums.add_tile(frame, term, held, visited, simplify, state[x]) for x, term in self.terms.items()
        }

    def sweep(self, frame: Frame, numbers: Mapping[Index, Value], state: State, tile: Tile) -> State:
        tiles, blocks, by_rows = frame.tiles, self.blocks, self.blocks.held is self.flow.row
        stretches, axis = blocks.stretches(frame, numbers), Axis(COLUMN, "c", blocks.size)
        if not (by_rows and self.flow.running):
            stretches = list(sums.edges_first(stretches))
        if guards := blocks.mask.guards:  # where a row has faint entries only, nothing may be skipped
            starved = named((any_starved if by_rows else _any_row_starved)(frame, self.flow.row, guards), "starved")
            stretches = [replace(stretch, stop=tiles("where", starved, 0, stretch.stop)) for stretch in stretches]
            stretches.append(Stretch(0, tiles("where", starved, frame.writer.length(blocks.visited), 0), axis.size, 0))
        reverse = by_rows and goes_backwards(self.flow.running)

        def walk(stretch: Stretch, state: State) -> State:
            return stretch.walk(
                frame, blocks.visited, axis, reverse, state, lambda at, x: tile(at, stretch.simplify, x)
            )

        for stretch in reversed(stretches) if reverse else stretches:
            state = walk(stretch, state)
        return state


def write_rows(
    task: Task, sides: Sequence[Side], schedule: Schedule, results: Mapping[Expr, Expr] | None = None
) -> None:
    """The rows' gradients. Or, given some results and the buffers that hold them, more of their cotangents."""
    writer, row = Writer(task.draft), task.shape.row
    frame, numbers = block_frame(writer, replace(task.shape, channel=None), schedule, [side.blocks for side in sides])
    totals = [(side, _sum_along_rows(frame, numbers, side, schedule.scan_by_dot)) for side in sides]
    tape, name = task.tape(writer), task.draft.unused_name(f"{task.name}_{'cotangents' if results else 'rows'}")
    taped = sums.taping(frame).taped(tape)
    for side, state in totals:
        for key, term in side.terms.items():
            sums.seed(taped, term, row, state[key])
    if results:
        found = tape.pull([frame(load) for load in results.values()])
        for result, value in ((result, frame(load)) for result, load in results.items()):
            if value in found:
                task.add_cotangent(result, task.keep(frame, "row_cotangent", found[value]))
    else:
        tape.flush(blocks_apart(frame, numbers), name)
    what = "the cotangents of its earlier results" if results else "its gradients"
    finish(writer, name, f"One block of rows against tiles of columns: {what}.", schedule)


def _sum_along_rows(frame: Frame, numbers: Mapping[Index, Value], side: Side, by_dot: bool) -> State:
    flow, checkpoints, start = side.flow, side.checkpoints, running.start(frame, side.flow)

    def count_down(frame: Frame, simplify: Simplify, state: State) -> State:
        return running.step(frame, flow, simplify, state, by_dot)[1]

    def tile(frame: Frame, simplify: Simplify, state: State) -> State:
        if checkpoints:
            checkpoints.save(frame, state)
        return side.add(frame, simplify, state, by_dot)

    for slope in flow.arriving:  # a trip for each total
        start[slope.name] = frame.tiles("sub", 0.0, side.sweep(frame, numbers, start, count_down)[slope.name])
        total = start[running.total_of(slope)] = frame.tiles.cast(start[slope.name], "float32")
        if checkpoints:
            store(frame, checkpoints.totals[slope.name], total)
    return side.sweep(frame, numbers, start | side.start(frame), tile)


def write_columns(task: Task, side: Side, schedule: Schedule) -> None:
    """Its tiles are transposed, so the weights enter each product as they lie in the registers."""
    flow, blocks, writer = side.flow, side.blocks, Writer(task.draft)
    read = frozenset().union(*(term.target.free for term in side.terms.values()))
    # Heads that share their keys take turns in one program. The outermost index always keeps its own programs.
    members = [index for index in task.shape.batch[1:] if index not in read]
    batch = tuple(index for index in task.shape.batch if index not in members)
    held, numbers = block_frame(
        writer, replace(task.shape, batch=batch, row=flow.column, channel=None), schedule, [blocks]
    )
    frame = Frame(writer, {flow.row: Place(), **held.places})  # dot products are split in this order

    def tile(frame: Frame, simplify: Simplify, state: State) -> State:
        carried: State = {}
        if side.checkpoints:
            number, starved = numbers[flow.column], is_starved(blocks.mask.guards)
            carried = side.checkpoints.restore(frame, flow, number, blocks.mask.band, starved, schedule.scan_by_dot)
        after = side.add(frame, simplify, state | carried, schedule.scan_by_dot)
        return {key: after[key] for key in state}

    state = sums.over(frame, members, side.start(frame), lambda at, x: side.sweep(at, numbers, x, tile))
    tape, name = task.tape(writer), task.draft.unused_name(f"{task.name}_columns")
    taped = sums.taping(held).taped(tape)
    for key, term in side.terms.items():
        sums.seed(taped, term, flow.column, state[key])
    tape.flush(blocks_apart(held, numbers), name)
    finish(writer, name, "One block of columns against tiles of rows: its gradients.", schedule)


def _any_row_starved(frame: Frame, row: Index, guards: Sequence[Expr]) -> Value:
    tiles, writer, axis = frame.tiles, frame.writer, Axis(COLUMN, "glance", _ROWS_AT_A_GLANCE)

    def step(start: Value, state: State) -> State:
        found = any_starved(frame.at(row, block_of(writer, row, axis, start)), row, guards)
        return {"starved_blocks": tiles("add", state["starved_blocks"], tiles.cast(found, "int32"))}

    span, none = (0, writer.length(row), axis.size), {"starved_blocks": tiles.value(0)}
    return tiles("lt", 0, tiles.loop("i0", span, none, step, cdiv(row.extent, axis.size))["starved_blocks"])
