"""The gradients of a formula, as a formula. That of a product is another product, and a gather needs no scatter."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.algebra import merged
from torch_kband.formula.derivatives import activity, pulled
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.merging import as_one, divisions, outermost_first
from torch_kband.formula.nodes import Expr, Formula, Index, Load, Output, Reduce
from torch_kband.formula.products import by_name, has_product

Domain = frozenset[Index]


def gradients(seeds: Iterable[tuple[Expr, Load]], targets: Mapping[str, Load]) -> Formula:
    """From values with their cotangents. `targets` has any element of each wanted tensor's gradient, by its name."""
    is_active = activity(lambda expr: isinstance(expr, Load) and expr.tensor.name in targets)
    parts: dict[str, list[Expr]] = {name: [] for name in targets}

    def pull(value: Expr, cotangent: Expr, domain: Domain) -> None:
        for leaf, part in pulled([(value, cotangent)], is_active).items():
            if isinstance(leaf, Load):
                parts[leaf.tensor.name].append(_collected(leaf, part, domain, targets[leaf.tensor.name]))
            elif isinstance(leaf, Reduce):
                index, body = rewrite.opened(leaf, rewrite.fresh_index(leaf.index.extent, domain))
                total = _summed(part, domain - leaf.free)
                if leaf.op == "max":  # entries that tie share it evenly
                    if has_product(body):  # summed again in another order, no entry might equal the maximum
                        raise Unsupported("the gradient of a maximum over the entries of a product")
                    ties = build.cast(build.apply("eq", body, leaf), "float")
                    total = build.mul(ties, build.div(total, rewrite.reduce("sum", index, ties)))
                pull(body, total, leaf.free | {index})
            else:
                raise Unsupported("the gradient of a running sum beside a matrix product")

    for value, cotangent in seeds:
        pull(value, cotangent, cotangent.free)
    return tuple(Output(targets[name], merged(rewrite.total(own))) for name, own in parts.items())


def _summed(body: Expr, indices: Iterable[Index]) -> Expr:
    """Indices that all tensors take together become one. The longest sum is the innermost, and so a product."""
    groups: dict[frozenset[Load], list[Index]] = defaultdict(list)
    for index in by_name(indices):
        groups[frozenset(load for load in body.loads() if index in load.free)].append(index)
    wholes = []
    for group in groups.values():
        whole, (body,) = as_one([body], outermost_first(group, body), f"s{group[0].name}")
        wholes.append(whole)
    for whole in sorted(wholes, key=lambda whole: -whole.extent):
        body = rewrite.reduce("sum", whole, body)
    return body


def _collected(read: Load, cotangent: Expr, domain: Domain, target: Load) -> Expr:
    """What all reads of the target's element add to it."""
    values: dict[Index, Expr] = {}
    conditions: list[Expr] = []
    unsolved, positions, places = [], list(read.indices), list(target.indices)
    while division := next(divisions(positions), None):  # as after a flatten
        first, second, number, divisor = division
        conditions += integers.within(places[second], divisor)
        positions[second], places[second] = number, integers.affine([(places[first], divisor), (places[second], 1)])
        del positions[first], places[first]
    for position, place in zip(positions, places):
        if (solution := _solved(position, place)) and values.keys().isdisjoint(solution[0]):
            values |= solution[0]
            conditions += solution[1]
        else:
            unsolved.append(build.apply("eq", position, place))
    live = build.all_of(rewrite.substitute(test, values) for test in unsolved)
    total = _summed(build.where(live, rewrite.substitute(cotangent, values), build.ZERO), domain - values.keys())
    return build.where(build.all_of(conditions), total, build.ZERO)


def _solved(position: Expr, place: Expr) -> tuple[dict[Index, Expr], list[Expr]] | None:
    """If the position's indices are the digits of a number: their values at the place, and when it is reached."""
    terms, offset = integers.linear_parts(position)
    number, unit, values = integers.shifted(place, -offset), 1, dict[Index, Expr]()
    for count, (index, factor) in enumerate(sorted(terms.items(), key=lambda term: term[1]), 1):
        if not isinstance(index, Index) or factor != unit:
            return None
        digits = integers.floordiv(number, unit)
        values[index] = digits if count == len(terms) else integers.mod(digits, index.extent)
        unit *= index.extent
    return values, integers.within(number, unit)
