"""Refusing nested loops that Triton 3.6 compiles wrongly, and its interpreter runs rightly.

Its pass for dead loop variables does not count the bounds of an inner `for` as a use (triton-lang/triton#9036).
A variable that an outer `for` carries for those bounds alone therefore keeps its first value.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from torch_kband.kernel.allowlist import assigned_names, refusal

_HINTS = ("multiple_of", "max_contiguous", "max_constancy")  # they leave no operation behind


@dataclass(frozen=True)
class _Loop:
    node: ast.For
    first: int  # of the values made in it
    carries: dict[str, tuple[int, int]]  # the value at the start of a turn, and that after the loop
    effects: list[int]


def check_loop_bounds(module: ast.Module) -> None:
    for function in (node for node in module.body if isinstance(node, ast.FunctionDef)):
        flow = _Dataflow(function.body)
        needed = flow.behind([*flow.effects, *flow.bounds])
        for loop in flow.loops:
            read_later = [value for value, result in loop.carries.values() if result in needed]
            kept = flow.behind([*loop.effects, *read_later], loop.first)
            for name, (value, _) in sorted(loop.carries.items()):
                if value in needed and value not in kept:
                    raise refusal(
                        loop.node,
                        f"this loop carries `{name}` only for the bounds of an inner loop, which Triton 3.6 "
                        "compiles wrongly. Compute the bounds from this loop's counter, or use `while`",
                    )


class _Dataflow:
    """Numbers every value that a variable takes, and notes which others it is made from."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self.loops: list[_Loop] = []
        self.effects: list[int] = []
        self.bounds: list[int] = []
        self._sources: list[list[int]] = [[]]
        self._variables: dict[str, int] = {}
        self._follow(body, guard=0)

    def behind(self, values: Iterable[int], first: int = 0) -> set[int]:
        found = new = set(values)
        while new := {source for value in new for source in self._sources[value] if source >= first} - found:
            found |= new
        return found

    def _follow(self, statements: list[ast.stmt], guard: int) -> None:
        """`guard` stands for the conditions under which they run."""
        for statement in statements:
            match statement:
                case ast.For() | ast.While():
                    self._loop(statement, guard)
                case ast.If():
                    self._branch(statement, self._value(statement.test, guard))
                case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=parts)):
                    for target, value in zip(targets, [self._value(part) for part in parts]):
                        self._assign([target], value)
                case ast.Assign(targets=targets):
                    self._assign(targets, self._value(statement.value))
                case ast.AnnAssign(target=target, value=ast.expr() as part):
                    self._assign([target], self._value(part))
                case ast.AugAssign(target=target):
                    self._assign([target], self._value(statement))
                case ast.Expr(value=part) if _called(part) in _HINTS:
                    pass
                case _:
                    self.effects.append(self._value(statement, guard))

    def _branch(self, node: ast.If, guard: int) -> None:
        before = {name: self._variables.get(name, 0) for name in assigned_names(node)}
        merged = {name: self._new([guard]) for name in before}
        for body in (node.body, node.orelse):
            self._variables |= before
            self._follow(body, guard)
            for name, value in merged.items():
                self._sources[value].append(self._variables[name])
        self._variables |= merged

    def _loop(self, node: ast.For | ast.While, guard: int) -> None:
        if isinstance(node, ast.For):
            self.bounds.append(self._value(node.iter))
        first, earlier = len(self._sources), len(self.effects)
        carried = {x: self._new([self._variables[x]]) for x in assigned_names(*node.body) if x in self._variables}
        self._variables |= carried
        if isinstance(node, ast.For):
            self._assign([node.target], 0)
        else:
            self.effects.append(self._value(node.test, guard))
        self._follow(node.body, guard)
        for name, value in carried.items():
            self._sources[value].append(self._variables[name])
            self._variables[name] = self._new([value])
        if isinstance(node, ast.For) and _called(node.iter) != "static_range":
            carries = {name: (value, self._variables[name]) for name, value in carried.items()}
            self.loops.append(_Loop(node, first, carries, self.effects[earlier:]))

    def _assign(self, targets: list[ast.expr], value: int) -> None:
        self._variables |= dict.fromkeys(assigned_names(*targets), value)

    def _value(self, node: ast.AST, *others: int) -> int:
        return self._new([*others, *(self._variables.get(x.id, 0) for x in ast.walk(node) if isinstance(x, ast.Name))])

    def _new(self, sources: list[int]) -> int:
        self._sources.append(sources)
        return len(self._sources) - 1


def _called(node: ast.expr) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name
    return None
