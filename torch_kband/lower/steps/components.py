"""Short mixed indices written out: each entry becomes a carry of its own, and a step stays within one thread."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.nodes import IDENTITY, Const, Expr, Fold, Index, Load, Op, Output, Scan, Tensor
from torch_kband.formula.outputs import substituted
from torch_kband.formula.recurrence import Carry, Recurrence
from torch_kband.lower.steps.independence import Walk, needed_carries, own_indices

_MOST_CARRIES = 80
_MOST_NODES = 2500
_JOINS = {"sum": "add", "prod": "mul", "max": "maximum"}


class _TooLarge(Exception):
    pass


def written_out(walk: Walk, longest: int) -> Walk | None:
    """Without mixed indices of at most that extent. None if it has none, or if the step would be too long."""
    short = [index for index in walk.mixed if index.extent <= longest]
    entries = [prod(index.extent for index in short if index in target.free) for target in walk.targets]
    if not short or max(sum(entries[: len(walk.form.carries)]), *entries) > _MOST_CARRIES:
        return None
    try:
        return Walk(_Components(walk.form, short).recurrence(), walk.independent)
    except (_TooLarge, RecursionError):
        return None


def _component(tensor: Tensor, numbers: Sequence[int]) -> Tensor:
    return Tensor("_".join([tensor.name, *map(str, numbers)]), tensor.spec, True)


class _Components:
    def __init__(self, form: Recurrence, short: Sequence[Index]) -> None:
        self.form, self.short = form, short
        self.longest = max(index.extent for index in short)
        self.done: dict[Expr, Expr] = {}

    def recurrence(self) -> Recurrence:
        form, carries = self.form, []
        for carry in form.carries:
            for entry in self._entries(carry.before):
                numbers = [number.value for number in entry.values()]
                indices = tuple(Const(0) if index in entry else index for index in carry.before.indices)
                before = Load(_component(carry.before.tensor, numbers), indices, carry.before.precision)
                values = (carry.initial, self._regrouped(carry.update))
                initial, update = (self._visit(rewrite.substitute(value, entry)) for value in values)
                carries.append(Carry(before, _component(carry.after, numbers), initial, update))
        outputs, finals = tuple(self._outputs(form.outputs)), tuple(self._outputs(form.finals))
        form = Recurrence(form.time, tuple(carries), outputs, finals)
        return Recurrence(form.time, needed_carries(form, [x.value for x in (*outputs, *finals)]), outputs, finals)

    def _regrouped(self, expr: Expr) -> Expr:
        """With the factors that all entries share multiplied first, and so only once."""

        def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
            def differs(part: Expr) -> bool:
                return not part.free.isdisjoint(self.short)

            parts = rewrite.factors(node, lambda part: differs(part) and isinstance(part, Op) and part.name == "mul")
            shared = [part for part in parts if not differs(part) and not isinstance(part, Const)]
            if len(shared) < 2 or self.form.reads_state(node):
                return None
            return build.mul(*shared, *(visit(part) for part in parts if differs(part) or isinstance(part, Const)))

        return rewrite.transform(expr, rule)

    def _entries(self, target: Load) -> list[dict[Index, Const]]:
        own = [index for index in own_indices(target) if index in self.short]
        return [dict(zip(own, map(Const, numbers))) for numbers in product(*(range(x.extent) for x in own))]

    def _outputs(self, outputs: Sequence[Output]) -> Iterator[Output]:
        for output in outputs:
            for entry in self._entries(output.target):
                [piece] = substituted((output,), entry)
                yield Output(piece.target, self._visit(piece.value))

    def _visit(self, node: Expr) -> Expr:
        if node not in self.done:
            if len(self.done) > _MOST_NODES:
                raise _TooLarge
            if isinstance(node, Fold) and node.index.extent <= self.longest:
                self.done[node] = self._term_by_term(node)
            elif isinstance(node, Load) and (carry := self.form.carry_of(node)):
                self.done[node] = self._read(carry, node, [])
            else:
                self.done[node] = rewrite.rebuilt(node, self._visit)
        return self.done[node]

    def _term_by_term(self, fold: Fold) -> Expr:
        terms = []
        for number in map(Const, range(fold.index.extent)):
            term = rewrite.substitute(fold.body, {fold.index: number})
            if isinstance(fold, Scan):
                ends = (number, fold.position) if fold.reverse else (fold.position, number)
                term = build.where(integers.at_least(*ends), term, Const(IDENTITY[fold.op]))
            terms.append(self._visit(term))
        return reduce(lambda left, right: build.apply(_JOINS[fold.op], left, right), terms)

    def _read(self, carry: Carry, load: Load, numbers: list[int]) -> Expr:
        """The component that the load names, given its first numbers. A position that varies chooses among them."""
        dims = [dim for dim, index in enumerate(carry.before.indices) if index in self.short]
        if len(numbers) == len(dims):
            indices = tuple(Const(0) if dim in dims else self._visit(x) for dim, x in enumerate(load.indices))
            return Load(_component(load.tensor, numbers), indices, load.precision)
        dim = dims[len(numbers)]
        position, extent = self._visit(load.indices[dim]), load.tensor.spec.shape[dim]
        if isinstance(position, Const):
            return self._read(carry, load, [*numbers, min(max(position.value, 0), extent - 1)])
        result = self._read(carry, load, [*numbers, 0])
        for number in range(1, extent):
            reached = build.apply("le", Const(number), position)
            result = build.where(reached, self._read(carry, load, [*numbers, number]), result)
        return result
