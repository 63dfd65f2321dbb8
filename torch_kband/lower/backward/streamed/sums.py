"""The sums of a flow's terms, tile by tile, and their way into the tape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from torch_kband.formula import rewrite
from torch_kband.formula.nodes import Expr, Index, Reduce
from torch_kband.lower.backward.streamed.flow import Term
from torch_kband.lower.backward.tape import Taping
from torch_kband.lower.columns import Stretch
from torch_kband.lower.elementary import bfloat16_pieces
from torch_kband.lower.frame import Frame, Place, State, dot_sides
from torch_kband.lower.streamed import Simplify
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value


def taping(frame: Frame) -> Taping:
    return Taping(frame.writer, frame.places)


def edges_first(stretches: Sequence[Stretch]) -> Sequence[Stretch]:
    """If the unmasked loop comes first, ptxas makes each step of every product wait for the one before."""
    return stretches[::-1] if stretches[0].whole else stretches


def over(frame: Frame, indices: Sequence[Index], state: State, step: Callable[[Frame, State], State]) -> State:
    """A loop for each index, one inside the other."""
    if not indices:
        return step(frame, state)
    index, *others = indices

    def body(number: Value, state: State) -> State:
        return over(frame.at(index, Place(number)), others, state, step)

    return frame.tiles.loop(index.name, (0, frame.writer.length(index), 1), state, body, index.extent)


def with_looped_sums(frame: Frame, exprs: Iterable[Expr], first: Index, second: Index) -> Frame:
    """A sum over features that is no dot product is a loop, which each new frame would otherwise write again."""
    folds = (node for expr in exprs for node in expr.walk(into_folds=False) if isinstance(node, Reduce))
    pairwise = (fold for fold in dict.fromkeys(folds) if {first, second} <= fold.free and not fold.names())
    return frame.knowing({fold: frame(fold) for fold in pairwise if not dot_sides(fold.body, first, second)})


def empty_sum(frame: Frame, term: Term, held: Index) -> Value:
    feature, frame = frame.with_features(term.feature.extent) if term.feature else (held, frame)
    return frame.tiles.broadcast(0.0, frame.axes({held, feature}))


def add_tile(
    frame: Frame, term: Term, held: Index, visited: Index, simplify: Simplify, onto: Value, is_fine: bool = False
) -> Value:
    """If `is_fine`, the weights keep at least 16 bits on their way into a product."""
    tiles, axis, weight = frame.tiles, frame.axis(visited), simplify(term.weight)

    def weights(frame: Frame) -> Value:
        return named(frame.padded(weight, visited, 0.0, also=[held]), "slopes")

    if not term.feature:
        return tiles("add", onto, tiles.reduce("sum", weights(frame), axis))
    feature, wide = frame.with_features(term.feature.extent)
    if isinstance(term.dot, Reduce):
        # The side of the row comes first, as it did when the target was split off.
        order = [index for index in frame.places if index in (held, visited)]
        sides = dot_sides(rewrite.opened(term.dot, feature)[1], *order)
        assert sides
        operand = sides[order.index(visited)]
        operands = frame.arithmetic.operands(operand, unbounded=True)
        left, right = weights(frame), wide.padded(operand, visited, 0.0)
        if is_fine and operands.dtype == "bfloat16":
            rest, left = bfloat16_pieces(tiles, left, 2)
            onto = frame.contract(rest, right, axis, operands, onto)
        elif is_fine and operands.precision == "tf32":
            operands = replace(operands, precision="tf32x3")
        return frame.contract(left, right, axis, operands, onto)

    def step(counter: Value, state: State) -> State:
        part = tiles.reduce("sum", weights(frame.at(feature, Place(counter))), axis)
        own = tiles("where", tiles("eq", tiles.lanes(wide.axis(feature)), counter), part, 0.0)
        return {"by_feature": tiles("add", state["by_feature"], own)}

    return tiles.loop("feature", (0, feature.extent, 1), {"by_feature": onto}, step, feature.extent)["by_feature"]


def seed(frame: Taping, term: Term, held: Index, total: Value) -> None:
    feature, wide = frame.with_features(term.feature.extent) if term.feature else (held, frame)
    assert frame.tape
    cotangent = frame.tiles("mul", term.scale, total)
    frame.tape.seed(wide(term.target), cotangent, wide.places[held].valid, wide.places[feature].valid)
