"""The size expressions of a launch plan. They are walked as syntax trees, and no other text is ever executed."""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch_kband.kernel.errors import KernelError

MOST_DEPTH = 100  # so that no later walk of a size runs out of stack

_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type[ast.cmpop], Callable[[int, int], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def contiguous(shape: tuple[int, ...]) -> "Layout":
        strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        return Layout(shape, strides)


Size = Callable[[Mapping[str, Layout]], int]


@lru_cache(maxsize=4096)
def parse_size(text: str) -> tuple[Size, frozenset[str]]:
    """The expression as a function of the tensors' layouts, and the names of the tensors that it reads."""
    names: set[str] = set()
    try:
        return _parse(_shallow(ast.parse(text.strip(), mode="eval").body), names), frozenset(names)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise KernelError(f"{text!r:.200} is not a size: {error}") from None


def _shallow(root: ast.expr) -> ast.expr:
    level: list[ast.AST] = [root]
    for _ in range(MOST_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return root
    raise ValueError(f"it is nested more than {MOST_DEPTH} deep")


def evaluate_size(text: str, layouts: Mapping[str, Layout]) -> int:
    try:
        return parse_size(text)[0](layouts)
    except KeyError as error:
        raise KernelError(f"{text!r} names the unknown tensor {error}") from None
    except IndexError:
        raise KernelError(f"{text!r} asks for a dimension that the tensor lacks") from None
    except ZeroDivisionError:
        raise KernelError(f"{text!r} divides by zero") from None


Texts = str | Sequence["Texts"]


def compile_sizes(texts: Texts) -> Callable[[Mapping[str, Layout]], Any]:
    """Many expressions as one quick function, which nests their values in tuples as the texts are nested."""

    def tree(part: Texts) -> ast.expr:
        if not isinstance(part, str):
            return ast.Tuple([tree(item) for item in part], ast.Load())
        parse_size(part)  # refuses all but arithmetic on sizes
        return _ReadingLayouts().visit(ast.parse(part.strip(), mode="eval").body)

    function: Any = ast.parse("lambda layouts: 0", mode="eval")
    function.body.body = tree(texts)
    names = {"__builtins__": {}, "cdiv": _cdiv, "next_power_of_2": _next_power_of_2, "min": min, "max": max}
    return eval(compile(ast.fix_missing_locations(function), "<kband sizes>", "eval"), names)


class _ReadingLayouts(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        field = "shape" if node.attr == "shape" else "strides"
        return ast.parse(f"layouts[{ast.unparse(node.value)!r}].{field}", mode="eval").body

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        return ast.Subscript(node.func, node.args[0], ast.Load()) if isinstance(node.func, ast.Attribute) else node


def _cdiv(total: int, part: int) -> int:
    return -(-total // part)


def _next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def _parse(node: ast.expr, names: set[str]) -> Size:
    def call(function: Callable[..., int], *operands: ast.expr) -> Size:
        sizes = [_parse(operand, names) for operand in operands]
        return lambda layouts: function(*(size(layouts) for size in sizes))

    def look_up(name: str, field: str, dimension: ast.expr) -> Size:
        names.add(name)
        position = _parse(dimension, names)
        return lambda layouts: getattr(layouts[name], field)[position(layouts)]

    match node:
        case ast.Constant(value=int(value)):
            return lambda layouts: int(value)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return call(operator.neg, operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return call(_OPERATORS[type(op)], left, right)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return call(lambda value: int(not value), operand)
        case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in _COMPARISONS:
            return call(lambda first, second: int(_COMPARISONS[type(comparison)](first, second)), left, right)
        case ast.BoolOp(op=ast.And(), values=operands):
            return call(lambda *values: values[-1] if all(values) else 0, *operands)
        case ast.BoolOp(op=ast.Or(), values=operands):
            return call(lambda *values: next(filter(None, values), 0), *operands)
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            holds, first, second = (_parse(part, names) for part in (test, body, otherwise))
            return lambda layouts: first(layouts) if holds(layouts) else second(layouts)
        case ast.Call(func=ast.Name(id="next_power_of_2"), args=[operand], keywords=[]):
            return call(_next_power_of_2, operand)
        case ast.Call(func=ast.Name(id="cdiv"), args=[left, right], keywords=[]):
            return call(_cdiv, left, right)
        case ast.Call(func=ast.Name(id="min" | "max" as which), args=[_, _, *_] as operands, keywords=[]):
            return call(min if which == "min" else max, *operands)
        case ast.Subscript(value=ast.Attribute(value=ast.Name(id=name), attr="shape"), slice=dimension):
            return look_up(name, "shape", dimension)
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="stride"), args=[dimension], keywords=[]):
            return look_up(name, "strides", dimension)
    known = "x.shape[i], x.stride(i), + - * // %, one comparison, cdiv(a, b), min, max or next_power_of_2(a)"
    raise ValueError(f"`{ast.unparse(node)}` is not an integer, {known}")
