"""A kernel's numbers are fitted at large sizes, so they must follow one rule at all sizes.

`min(length, 64)` has two. The one of the traced call is taken, and a guard keeps to it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.symbols import Expr, Symbol
from torch_kband.backend.report import Cause, Kept


@dataclass(frozen=True)
class Branches:
    values: dict[Expr, Any]  # for the symbols, and for each least or greatest of several expressions
    conditions: list[Expr]

    def guard(self) -> None:
        for condition in self.conditions:
            symbols.require(condition)

    def check(self, numbers: Iterable[Expr]) -> None:
        """Raises `Kept` for one such as `4096 // length`, which is constant at large sizes only."""
        for number in numbers:
            if not symbols.has_even_steps(symbols.substituted(number, self.values)):
                problem = "a whole number follows its sizes in uneven steps, as 4096 // T and int(T ** 0.5) do"
                raise Kept(Cause.DYNAMIC_SHAPES, f"{problem}; compile with dynamic=False for one kernel a shape")


def branches_of(exprs: Iterable[Expr], values: Mapping[Symbol, Any]) -> Branches:
    """`values` has a number for each fixed symbol, and a variable for each free one. Raises `Kept`."""
    found, traced = Branches(dict(values), []), {symbol: symbols.traced_value(symbol) for symbol in values}
    for choice, sign in dict.fromkeys(x for expr in exprs for x in symbols.choices_in(expr)):
        if not (choice.free_symbols <= values.keys() and symbols.substituted(choice, found.values).free_symbols):
            continue
        if any(map(symbols.has_stated_range, choice.free_symbols)):
            raise Kept(Cause.DYNAMIC_SHAPES, "a min or max of its sizes changes sides within the marked range")
        taken = max((sign * symbols.number_at(x, traced), n) for n, x in enumerate(choice.args))[1]
        found.values[choice] = symbols.substituted(choice.args[taken], found.values)
        found.conditions.extend(sign * choice.args[taken] >= sign * x for x in choice.args)
    return found
