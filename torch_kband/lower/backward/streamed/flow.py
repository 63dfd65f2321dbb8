"""The chain rule through the weights: from cotangents of w(i, j) to sums over the columns, and sums over the rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from torch_kband.formula import build, derivatives, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load, Named, Op, Reduce
from torch_kband.lower.backward.streamed.loss import Seed
from torch_kband.lower.frame import dot_sides
from torch_kband.lower.pairwise import Running

IsActive = Callable[[Expr], bool]


@dataclass(frozen=True)
class Term:
    """The target belongs to one side. Its cotangent is `scale` times the weight, summed along the other side."""

    target: Expr
    weight: Expr
    scale: float = 1.0
    feature: Index | None = None  # if the target is part of a sum over features
    dot: Expr | None = None  # if that sum is this dot product, the weight multiplies its other operand

    def changed(self, change: rewrite.Visit) -> "Term":
        """As the loop computes it. The target is read outside the loop."""
        return replace(self, weight=change(self.weight), dot=self.dot and change(self.dot))


@dataclass
class CotangentFlow:
    row: Index
    column: Index
    running: Sequence[Running]
    arriving: dict[Named, Expr] = field(default_factory=dict)  # by slope, the cotangent of its running sum; last first
    terms: dict[Index, list[Term]] = field(default_factory=dict)  # of the row, and of the column
    entries: dict[Load, Expr] = field(default_factory=dict)  # cotangents of loads that vary with both

    def changed(self, change: rewrite.Visit, side: Index) -> "CotangentFlow":
        """With the terms of one side alone."""
        running = [replace(each, term=change(each.term)) for each in self.running]
        arriving = {slope: change(cotangent) for slope, cotangent in self.arriving.items()}
        return CotangentFlow(
            self.row, self.column, running, arriving, {side: [x.changed(change) for x in self.terms[side]]}
        )


def flow_of(
    seeds: Iterable[Seed], row: Index, column: Index, running: Sequence[Running], is_source: IsActive
) -> CotangentFlow:
    """The cotangent of a running sum's term is left as a name, its slope, which `running.step` supplies."""
    seeds, flow = list(seeds), CotangentFlow(row, column, running, terms={row: [], column: []})
    summed: dict[Expr, Expr] = {each.result: each.term for each in running}
    is_active: IsActive = derivatives.activity(lambda x: is_active(summed[x]) if x in summed else is_source(x))
    for each in reversed(running):
        if cotangent := _leaves(flow, seeds, is_active).get(each.result):
            slope = Named(f"{each.result.name}_slope", each.result.indices)
            flow.arriving[slope] = cotangent
            seeds.append((each.term, slope))
    for leaf, cotangent in _leaves(flow, seeds, is_active).items():
        if not {row, column} <= leaf.free:
            _add_term(flow, leaf, cotangent)
        elif isinstance(leaf, Load):
            flow.entries[leaf] = cotangent
        elif leaf not in summed:
            _open(flow, leaf, cotangent, is_active)
    if flow.entries and running:
        raise Unsupported("a gradient of a tensor of pairs, beside a running sum along the rows")
    return flow


def _leaves(flow: CotangentFlow, seeds: Sequence[Seed], is_active: IsActive) -> dict[Expr, Expr]:
    leaves = derivatives.pulled(seeds, is_active, lambda node: not {flow.row, flow.column} <= node.free)
    computed = {node for seed in seeds for part in seed for node in part.walk()}
    return {leaf: _factored(cotangent, computed) for leaf, cotangent in leaves.items() if cotangent is not build.ZERO}


def _add_term(
    flow: CotangentFlow, target: Expr, weight: Expr, feature: Index | None = None, dot: Expr | None = None
) -> None:
    live, weight = derivatives.unmasked(weight)
    scale, weight = build.constant_factor(weight)
    term = Term(target, build.where(live, weight, build.ZERO), scale, feature, dot)
    flow.terms[flow.column if flow.column in target.free else flow.row].append(term)


def _open(flow: CotangentFlow, fold: Expr, cotangent: Expr, is_active: IsActive) -> None:
    if not isinstance(fold, Reduce) or fold.op != "sum":
        raise Unsupported("a gradient through a maximum or running sum over the features of each pair")
    feature, body = rewrite.opened(fold, Index("d0", fold.index.extent))  # as `Frame.with_features` names it
    if sides := dot_sides(body, flow.row, flow.column):
        for side in filter(is_active, sides):
            _add_term(flow, side, cotangent, feature, fold)
        return
    for leaf, part in _leaves(flow, [(body, cotangent)], is_active).items():
        if {flow.row, flow.column} <= leaf.free:
            raise Unsupported("a gradient of a value for each pair and feature, or through a long sum of dot products")
        _add_term(flow, leaf, part, feature)


def _factored(cotangent: Expr, computed: set[Expr]) -> Expr:
    """g * a + g * b as g * (a + b): a value that is used several times costs one product with its cotangent."""

    def split(expr: Expr) -> tuple[float, list[Expr]]:
        scale, rest = build.constant_factor(expr)
        return scale, rewrite.factors(rest, lambda part: part not in computed)

    def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
        if node in computed or not isinstance(node, Op):
            return node
        if node.name not in ("add", "sub") or node.kind != "float":
            return None
        (a, left), (b, right) = (split(visit(arg)) for arg in node.args)
        common = []
        for part in list(left):
            if part in right:
                left.remove(part)
                right.remove(part)
                common.append(part)
        if not common:
            return None
        rests = build.scale(a, rewrite.product(left)), build.scale(b, rewrite.product(right))
        return rewrite.product([*common, build.apply(node.name, *rests)])

    return rewrite.transform(cotangent, rule)
