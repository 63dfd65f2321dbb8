"""The inverse of I - L, where L couples each step's writes to those of earlier steps in the chunk."""

from collections.abc import Mapping

from torch_kband.lower.matrix.chunk import MIDDLE, Chunk
from torch_kband.lower.precision import Operands
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

Blocks = Mapping[tuple[int, int], Value]  # a square tile for each pair of writes

_LARGEST_ROW = 8  # the mean sum of magnitudes in a row of the inverse, by which it multiplies rounding errors


def square_product(
    chunk: Chunk, left: Value, right: Value, onto: Value | None = None, operands: Operands | None = None
) -> Value:
    rows, columns, middle = chunk.rows, chunk.columns, Axis(MIDDLE, "m", chunk.rows.size)
    right = chunk.tiles.renamed(chunk.operand(right, operands), {rows: columns, columns: middle})
    onto = onto and chunk.tiles.renamed(onto, {columns: middle})
    return chunk.tiles.renamed(chunk.product(left, right, columns, onto, operands), {middle: columns})


def inverse(chunk: Chunk, coupling: Blocks) -> Blocks:
    """Solved diagonal blocks X double in size: between two of them, the inverse is X L X."""
    tiles, writes = chunk.tiles, sorted({write for write, _ in coupling})
    # Errors grow from level to level, so it needs more digits than the other products. Its range is checked.
    exact = chunk.operands.precision == "ieee"
    operands = Operands("float16") if chunk.is_coarse else Operands("float32", "ieee" if exact else "tf32x3")

    def times(left: Blocks, right: Blocks) -> Blocks:
        totals: dict[tuple[int, int], Value] = {}
        for row, column in coupling:
            for middle in writes:
                onto = totals.get((row, column))
                totals[row, column] = square_product(chunk, left[row, middle], right[middle, column], onto, operands)
        return totals

    def doubled(level: Value | int, solved: Blocks) -> Blocks:
        between, is_new = times(times(solved, coupling), solved), chunk.across_halves(level)
        return {at: tiles("where", is_new, between[at], x) for at, x in solved.items()}

    identity = tiles("where", tiles("eq", tiles.lanes(chunk.rows), tiles.lanes(chunk.columns)), 1.0, 0.0)
    solved: Blocks = {
        (row, column): tiles("where", chunk.across_halves(0), block, identity if row == column else 0.0)
        for (row, column), block in coupling.items()
    }
    names = {at: f"inverse{at[0]}{at[1]}" for at in solved}

    def step(level: Value, state: dict[str, Value]) -> dict[str, Value]:
        return {names[at]: x for at, x in doubled(level, {at: state[names[at]] for at in names}).items()}

    if chunk.is_coarse and not chunk.careful:
        for level in range(1, chunk.levels):
            solved = {at: named(block, "inverse") for at, block in doubled(level, solved).items()}
    else:  # a loop compiles sooner
        final = tiles.loop("level", (1, chunk.levels, 1), {names[at]: solved[at] for at in names}, step, chunk.levels)
        solved = {at: final[name] for at, name in names.items()}
    bound = float(_LARGEST_ROW * chunk.rows.size * len(solved))
    chunk.unstable = chunk.exceeds(bound, *solved.values(), already=chunk.unstable)
    return solved
