"""Which chunks a walk visits, and how the programs that share it divide them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_kband.formula.nodes import Index
from torch_kband.lower.factorise import Recurrent
from torch_kband.lower.frame import State
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value


@dataclass(frozen=True)
class Leg:
    """Chunks of one kind."""

    chunk: Index
    early: int = 0  # how many of them lie before the first row
    has_rows: bool = True
    has_columns: bool = True


Step = Callable[[Leg, Value, State], State]  # given the chunk's number


def legs_of(draft: KernelDraft, form: Recurrent, size: int) -> list[Leg]:
    row, column = form.shape.row, form.column

    def chunks(name: str, count: int, text: str) -> Index:
        index = Index(name, max(count, 2))  # a single chunk gets the same kernel as many
        draft.sizes[index] = text
        return index

    if form.lag is None:
        columns, rows = (
            chunks(f"{x.name}_chunk", cdiv(x.extent, size), draft.size_text(x, size)) for x in (column, row)
        )
        return [Leg(columns, has_rows=False), Leg(rows, has_columns=False)]
    if not form.shift and row.extent == column.extent:
        return [Leg(chunks("chunk", cdiv(row.extent, size), draft.size_text(row, size)))]
    early = cdiv(max(-form.shift, 0), size)
    ends = {row: early * size, column: early * size + form.shift}
    count = cdiv(max(index.extent + extra for index, extra in ends.items()), size)
    texts = ", ".join(f"{draft.size_text(index)} + {extra}" for index, extra in ends.items())
    return [Leg(chunks("chunk", count, f"cdiv(max({texts}), {size})"), early)]


@dataclass(frozen=True)
class Course:
    """One program's way. It works on its own segment of each leg, and only carries the state through the others."""

    writer: Writer
    legs: Sequence[Leg]
    segments: int
    segment: Value | None
    taken: Value | None = None  # false in the programs that do another job
    jobs: float = 1  # one in so many programs does this one

    def walk(self, state: State, work: Step, carry: Step, reverse: bool) -> None:
        tiles = self.writer.tiles
        for number, leg in enumerate(reversed(self.legs) if reverse else self.legs, 1):
            count, share = self.writer.length(leg.chunk), leg.chunk.extent / self.segments / self.jobs
            first, stop, end = tiles.value(0), *[tiles.masked(self.taken, count, 0)] * 2
            if self.segment:
                span = self.writer.blocks(leg.chunk, self.segments)
                first = named(tiles("minimum", tiles("mul", self.segment, span), end), "first")
                stop = named(tiles("minimum", tiles("add", first, span), end), "stop")
                state = self._loop(leg, (0, first), state, carry, reverse, share * (self.segments - 1) / 2)
            state = self._loop(leg, (first, stop), state, work, reverse, share)
            if self.segment and number < len(self.legs):
                state = self._loop(leg, (stop, end), state, carry, reverse, share * (self.segments - 1) / 2)

    def _loop(
        self, leg: Leg, span: tuple[Value | int, Value], state: State, step: Step, reverse: bool, trips: float
    ) -> State:
        tiles = self.writer.tiles

        def body(counter: Value, state: State) -> State:
            last = tiles("sub", self.writer.length(leg.chunk), 1)
            return step(leg, named(tiles("sub", last, counter), "chunk") if reverse else counter, state)

        return tiles.loop("passed" if reverse else "chunk", (*span, 1), state, body, trips)
