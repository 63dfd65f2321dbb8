"""Which constants of a launch are block sizes, and how its grid follows from them.

These are guesses. At the user's own values every expression gives the user's number, and the gate judges the others.
"""

import ast
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_kband.backend.launches.source import unique
from torch_kband.kernel.template import MOST_CHOICES

_LARGEST, _LEAST_USUAL = 16384, 16


def _arithmetic(sign: str, apply: Callable[[int, int], int]) -> tuple[Any, Any]:
    def method(left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return NotImplemented
        knobs = getattr(left, "knobs", frozenset()) | getattr(right, "knobs", frozenset())
        return Tuned(apply(int(left), int(right)), f"({text_of(left)} {sign} {text_of(right)})", knobs)

    return method, lambda right, left: method(left, right)


class Tuned(int):
    """An integer that remembers how it was computed from knobs."""

    text: str
    knobs: frozenset[str]

    def __new__(cls, value: int, text: str, knobs: frozenset[str]) -> "Tuned":
        number = super().__new__(cls, value)
        number.text, number.knobs = text, knobs
        return number

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)

    def __neg__(self) -> Any:
        return 0 - self


def text_of(number: int) -> str:
    return number.text if isinstance(number, Tuned) else str(int(number))


@dataclass
class Block:
    value: int
    is_free: bool = False  # a grid or a loop makes up for a change
    sizes: set[int] = field(default_factory=set)  # the numbers and extents that its launches get

    def choices(self, has_bare_loads: bool) -> list[int]:
        """A load without a mask may count on whole blocks, and on a GPU no check sees it read too far."""
        longest = min(2 * max(self.sizes, default=0) - 1, _LARGEST)
        least = min(self.value, _LEAST_USUAL)
        whole = [size for size in self.sizes if has_bare_loads and size % self.value == 0]
        powers = (1 << n for n in range(_LARGEST.bit_length()))
        others = [x for x in powers if least <= x <= longest and x != self.value and not any(n % x for n in whole)]
        others.sort(key=lambda x: max(x / self.value, (self.value / x) ** 2))  # too small is the commoner mistake
        return [self.value, *sorted(others[: MOST_CHOICES - 1])]


class Blocks:
    """Launches that give a parameter the same name and value share its knob."""

    def __init__(self, may_vary: bool) -> None:
        self.found: dict[str, Block] = {}
        self._may_vary = may_vary
        self._names: dict[tuple[str, int], str] = {}

    def offer(self, parameter: str, value: Any) -> Any:
        if not self._may_vary or type(value) is not int or value < 1 or value & (value - 1):
            return value
        if (parameter, value) not in self._names:
            # In capitals and with a suffix, it is no other name of a plan.
            name = self._names[parameter, value] = unique(f"{parameter.upper()}_KNOB", self.found)
            self.found[name] = Block(value)
        name = self._names[parameter, value]
        return Tuned(value, name, frozenset({name}))

    def tie(
        self, function: ast.FunctionDef, arguments: dict[str, Any], sizes: Sequence[int], grid: Sequence[int]
    ) -> tuple[int, ...]:
        """The grid, with a formula for each size that the host code seems to have worked out from a block size."""
        blocks = {name: x for name, x in arguments.items() if isinstance(x, Tuned) and x.text in self.found}
        tied = {knob for size in grid if isinstance(size, Tuned) for knob in size.knobs}
        guessed = set(_factors(function)) & set(_operands(function, "arange", 1))
        result = []
        for size in grid:
            open_blocks = (x for name, x in blocks.items() if name in guessed and x.text not in tied)
            fits = ((total, x) for x in open_blocks for total in sizes if -(-total // int(x)) == size)
            if not isinstance(size, Tuned) and size > 1 and (fit := next(fits, None)):
                size = Tuned(size, f"cdiv({fit[0]}, {fit[1].text})", fit[1].knobs)
                tied |= size.knobs
            result.append(size)
        steps = {*_operands(function, "range", 2), *_operands(function, "cdiv", 1)}
        steps &= set(_operands(function, "arange", 1))
        for name, block in blocks.items():
            self.found[block.text].is_free |= block.text in tied or name in steps
            self.found[block.text].sizes.update(sizes)
        return tuple(result)


def _calls(tree: ast.AST, ending: str) -> Iterator[ast.Call]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return (call for call in calls if ast.unparse(call.func).rpartition(".")[2].removeprefix("static_") == ending)


def _operands(tree: ast.AST, function: str, position: int) -> Iterator[str]:
    return (ast.unparse(call.args[position]) for call in _calls(tree, function) if len(call.args) > position)


def _factors(tree: ast.AST) -> Iterator[str]:
    products = (node for node in ast.walk(tree) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult))
    return (ast.unparse(factor) for node in products for factor in (node.left, node.right))


def has_bare_loads(source: str) -> bool:
    loads = _calls(ast.parse(source), "load")
    return any(len(x.args) < 2 and {"mask", "boundary_check"}.isdisjoint(k.arg for k in x.keywords) for x in loads)
