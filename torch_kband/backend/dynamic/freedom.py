"""Which of a region's symbols its kernel takes at run time. Guards fix the others."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.symbols import Expr, Symbol
from torch_kband.backend.operations import Operation
from torch_kband.backend.regions import Candidate
from torch_kband.backend.report import Cause, Kept
from torch_kband.backend.running import running_dim, runs
from torch_kband.backend.seeds import crossing
from torch_kband.region.family import MOST_FREE


@dataclass(frozen=True)
class Freedom:
    free: list[Symbol]
    fixed: list[Symbol]

    def guard(self) -> None:
        """Only once the region is replaced: one that stays with Inductor must cause no compile."""
        for symbol in self.fixed:
            symbols.fix(symbol)


def freedom_of(candidate: Candidate, exprs: Iterable[Expr]) -> Freedom:
    """Of the symbols in these expressions, in their order. Raises `Kept`."""
    found = list(dict.fromkeys(x for expr in exprs for x in sorted(expr.free_symbols, key=str)))
    if any(symbols.traced_value(symbol) is None for symbol in found):
        raise _kept("a size or number depends on data")
    if found and candidate.unlifted:
        raise _kept(dynamo.SYMBOLIC)
    lengths, batch, widths = (_symbols_in(sizes) for sizes in _roles(candidate)) if found else (set(), set(), set())
    free = []
    for symbol in found:
        value = symbols.traced_value(symbol)
        if symbol in widths:
            if symbols.is_marked(symbol):
                raise _kept(f"a width of {value} is marked dynamic, and a kernel needs its widths fixed")
        elif isinstance(value, float):
            if symbols.has_changed(symbol):
                raise _kept("a Python float changes from call to call; pass it as a tensor")
        elif symbol in lengths | batch or symbols.is_marked(symbol) or symbols.has_changed(symbol):
            if value < 2:
                raise _kept(f"a number that changes from call to call is {value}; pass it as a tensor")
            free.append(symbol)
    if len(free) > MOST_FREE:
        raise _kept(f"more than {MOST_FREE} of its sizes change")
    return Freedom(free, [symbol for symbol in found if symbol not in free])


def _kept(problem: str) -> Kept:
    return Kept(Cause.DYNAMIC_SHAPES, problem)


def _symbols_in(sizes: Iterable[Expr]) -> set[Symbol]:
    """A Python number that sets a size, such as that of a chunk, is seldom meant to change."""
    return {symbol for size in sizes for symbol in size.free_symbols if symbols.is_size(symbol)}


def _shape(operation: Operation) -> list[Expr]:
    return [symbols.expr_of(size) for size in dynamo.example(operation.node).shape]


def _roles(candidate: Candidate) -> tuple[list[Expr], list[Expr], list[Expr]]:
    """Its lengths, its batch and its widths."""
    seed, sides = candidate.seed, {x: rows | columns for x, (rows, columns) in candidate.wide.items()}
    # Outer products that are summed up along another axis are a recurrence, whose state they are.
    running = next((x for x in sides if runs(x.meaning) and running_dim(x) not in sides[x]), None)
    shape, axes = _shape(running or seed), {running_dim(running)} if running else sides[seed]
    others = [dim for dim in range(len(shape)) if dim not in axes]
    leading = [dim for dim in others if dim < max(axes) or dim < len(shape) - 1]
    first = [*leading[:1], *(dim for dim in leading if symbols.is_cut_in_blocks(shape[dim]))]
    lengths, batch = [shape[dim] for dim in axes], [_without_heads(shape[dim]) for dim in first]
    widths = [shape[dim] for dim in others if dim > max(axes) and dim not in first]
    return lengths, batch, widths if running else [*widths, *_widths(candidate)]


def _without_heads(size: Expr) -> Expr:
    return next((x for x in size.args if size.is_Mul and x.is_Symbol and symbols.is_leading(x)), size)


def _widths(candidate: Candidate) -> Iterator[Expr]:
    """What the scores are summed over, and the channels that their results gain."""
    for member in (*candidate.wide, *candidate.results):
        meaning, kept = member.meaning, set[int]()
        for number, load in meaning.loads:
            operand = member.operands[number]
            if operand in candidate.wide:
                kept |= meaning.dims_of(load)
            elif member in candidate.wide and crossing(member):
                sizes = zip(_shape(operand), load.indices)
                yield from (size for size, index in sizes if index.free and not meaning.dims_of(index))
        if kept and (meaning.reduces or member in candidate.wide):
            yield from (size for dim, size in enumerate(_shape(member)) if dim > max(kept))
