"""Refusing nested loops that Triton 3.6 compiles wrongly, and its interpreter runs rightly.

Its pass for dead loop variables does not count the bounds of an inner `for` as a use (triton-lang/triton#9036).
A variable that an outer `for` carries for those bounds alone therefore keeps its first value.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch_kband.kernel.allowlist import refusal


def check_loop_bounds(module: ast.Module) -> None:
    for function in module.body:
        last_read = {x.id: x.lineno for x in sorted(_names(function, ast.Load), key=lambda x: x.lineno)}
        for loop in _in_order([function]):
            if isinstance(loop, ast.For) and (frozen := _frozen(loop, last_read)):
                raise refusal(
                    loop,
                    f"this loop carries `{min(frozen)}` only for the bounds of an inner loop, which Triton 3.6 "
                    "compiles wrongly. Compute the bounds from this loop's counter, or use `while`",
                )


def _frozen(loop: ast.For, last_read: Mapping[str, int]) -> set[str]:
    sources: dict[str, set[str]] = defaultdict(set)
    carried, bounds, used = set[str](), set[str](), set[str]()
    for statement in _in_order(loop.body):
        targets, reads = list[tuple[ast.expr, set[str]]](), set[str]()
        match statement:
            case ast.For(iter=span):
                bounds |= (reads := _read(span))
            case ast.If(test=test) | ast.While(test=test):
                used |= (reads := _read(test))
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                targets = list(zip(names, map(_read, values)))
            case ast.Assign(targets=names, value=value):
                targets = [(name, _read(value)) for name in names]
            case ast.AugAssign(target=ast.Name(id=own) as name, value=value):
                targets = [(name, {own} | _read(value))]
            case _:
                used |= (reads := _read(statement))
        carried |= {name for name in reads.union(*(read for _, read in targets)) if name not in sources}
        for target, read in targets:
            for x in _names(target, ast.Store):
                sources[x.id] |= read
    used |= {name for name in sources if last_read.get(name, 0) > (loop.end_lineno or loop.lineno)}
    return (carried & sources.keys() & _needed_by(bounds, sources)) - _needed_by(used, sources)


def _in_order(statements: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, ast.stmt):
            yield statement
            yield from _in_order(ast.iter_child_nodes(statement))


def _names(node: ast.AST, context: type[ast.expr_context]) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


def _read(node: ast.AST) -> set[str]:
    return {x.id for x in _names(node, ast.Load)}


def _needed_by(names: set[str], sources: Mapping[str, set[str]]) -> set[str]:
    needed, new = set(names), names
    while new := {source for name in new for source in sources.get(name, ())} - needed:
        needed |= new
    return needed
