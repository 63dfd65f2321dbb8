"""A recurrence: values that are carried from step to step, and what is stored at each step and after the last."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch_kband.formula import build, rewrite
from torch_kband.formula.nodes import Expr, Index, Load, Output, Tensor
from torch_kband.formula.printer import show_equations


def latest_extreme(name: str, kept: Expr, term: Expr) -> Expr:
    """The "maximum" or "minimum", with a tie's whole gradient for the term, as in torch's running ones."""
    reaches = build.apply("le", *((kept, term) if name == "maximum" else (term, kept)))
    return build.where(build.any_of([reaches, build.negate(build.apply("eq", term, term))]), term, kept)


@dataclass(frozen=True)
class Carry:
    """Expressions read it by loads, at any indices, from two tensors that are never in memory."""

    before: Load  # as a step finds it, at the indices that `initial` and `update` are written over
    after: Tensor  # as that step leaves it
    initial: Expr
    update: Expr  # may read every carry before the step, and others after it, never in a circle

    def at(self, expr: Expr, load: Load) -> Expr:
        """An expression over the carry's own indices, at those of a load."""
        pairs = zip(self.before.indices, load.indices)
        return rewrite.moved(expr, {own: position for own, position in pairs if isinstance(own, Index)})


@dataclass(frozen=True)
class Recurrence:
    time: Index  # counts the steps; a loop that runs backwards reads and writes at mirrored positions
    carries: tuple[Carry, ...]
    outputs: tuple[Output, ...]  # stored at every step, where the target's position is in range
    finals: tuple[Output, ...]  # stored once; for them, `before` is what the last step left

    def carry_of(self, load: Load) -> Carry | None:
        return next((x for x in self.carries if load.tensor in (x.before.tensor, x.after)), None)

    def reads_state(self, expr: Expr) -> bool:
        return any(map(self.carry_of, expr.loads()))

    def carries_behind(self, exprs: Iterable[Expr]) -> set[Carry]:
        """Those that the expressions read, and those that their updates read in turn."""
        found, pending = set[Carry](), list(exprs)
        while pending:
            for carry in set(filter(None, map(self.carry_of, pending.pop().loads()))) - found:
                found.add(carry)
                pending.append(carry.update)
        return found

    def inlined(self, expr: Expr) -> Expr:
        """With the updates written out, so that it reads the carries before the step only."""

        def rule(node: Expr, visit: rewrite.Visit) -> Expr | None:
            if isinstance(node, Load) and (carry := self.carry_of(node)) and node.tensor == carry.after:
                return visit(carry.at(carry.update, node))
            return None

        return rewrite.transform_opened(expr, rule)

    def __str__(self) -> str:
        def after(carry: Carry) -> Load:
            return Load(carry.after, carry.before.indices, carry.before.precision)

        start = show_equations((carry.before, carry.initial) for carry in self.carries)
        step = show_equations(
            [*((after(x), x.update) for x in self.carries), *((x.target, x.value) for x in self.outputs)]
        )
        lines = [start, f"for {self.time.name} < {self.time.extent}:", *(f"    {x}" for x in step.splitlines())]
        return "\n".join([*lines, show_equations((x.target, x.value) for x in self.finals)]).rstrip()
