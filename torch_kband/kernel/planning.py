"""Reading a `plan` function as launches and buffers. Its tree is walked, and none of it is executed."""

import ast
from collections.abc import Mapping
from typing import Any

from torch_kband.kernel.allowlist import is_docstring, refusal
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Buffer, Launch
from torch_kband.kernel.plan_values import Evaluator, Tensor

MOST_LAUNCHES = 32
MOST_STATEMENTS = 1000  # with loops unrolled

_OPTIONS = ("num_warps", "num_stages", "maxnreg")


def knob_call(node: ast.stmt) -> tuple[str, ast.Call] | None:
    match node:
        case (
            ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id="tune")) as call)
            | ast.AnnAssign(target=ast.Name(id=name), value=ast.Call(func=ast.Name(id="tune")) as call)
        ):
            return name, call
    return None


class Planner:
    def __init__(self, functions: Mapping[str, ast.FunctionDef], evaluator: Evaluator) -> None:
        self._functions, self._values = functions, evaluator
        self._launches: list[Launch] = []
        self._statements = 0

    def read(self, plan: ast.FunctionDef, knobs: Mapping[str, int]) -> tuple[tuple[Launch, ...], tuple[Buffer, ...]]:
        for node in plan.body:
            if isinstance(node, ast.Return):
                if not all(isinstance(x, Tensor | None) for x in self._returned(node)):
                    raise refusal(node, "plan returns nothing; launches write the outputs")
                break
            if knob := knob_call(node):
                self._values.names[knob[0]] = knobs[knob[0]]
            else:
                self._statement(node)
        if not self._launches:
            raise KernelError(f"line {plan.lineno}: plan launches nothing; write `function[grid](arguments)`")
        return tuple(self._launches), tuple(self._values.buffers)

    def _returned(self, node: ast.Return) -> tuple[Any, ...]:
        value = node.value and self._values.value(node.value)
        return value if isinstance(value, tuple) else (value,)

    def _statement(self, node: ast.stmt) -> None:
        values = self._values
        self._statements += 1
        if self._statements > MOST_STATEMENTS:
            raise refusal(node, f"plan takes more than {MOST_STATEMENTS} steps; loop inside a jit function")
        match node:
            case ast.Assign(targets=targets, value=expression):
                value = values.value(expression, targets[0].id if isinstance(targets[0], ast.Name) else "buffer")
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as expression):
                self._assign(target, values.value(expression))
            case ast.AugAssign(target=ast.Name() as target, op=op, value=expression):
                self._assign(target, values.value(ast.copy_location(ast.BinOp(target, op, expression), node)))
            case ast.Expr(value=ast.Call(func=ast.Subscript(value=ast.Name(id=name), slice=grid)) as call):
                self._launch(call, name, grid)
            case ast.If(test=test, body=body, orelse=otherwise):
                for statement in body if values.fixed(test) else otherwise:
                    self._statement(statement)
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=[_, *_] as bounds, keywords=[]), orelse=[]):
                numbers = [values.fixed(bound) for bound in bounds]
                if len(numbers) > 3 or numbers[2:] == [0]:
                    raise refusal(node, "range takes a start, a stop and a step other than 0")
                for number in range(*numbers):
                    self._assign(node.target, number)
                    for statement in node.body:
                        self._statement(statement)
            case _ if not (isinstance(node, ast.Pass | ast.Assert) or is_docstring(node)):
                advice = "plan holds only assignments and launches, `function[grid](arguments)`"
                raise refusal(node, f"{advice}; all work on tensors, zeroing too, is done by jit functions")

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._values.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List) and isinstance(value, tuple):
            parts, items = list(target.elts), list(value)
            for position, part in enumerate(parts):
                if isinstance(part, ast.Starred) and len(items) >= len(parts) - 1:
                    stop = position + len(items) - len(parts) + 1
                    parts[position], items[position:stop] = part.value, [tuple(items[position:stop])]
                    break
            if len(parts) != len(items):
                raise refusal(target, f"{len(parts)} names for {len(items)} values")
            for part, item in zip(parts, items):
                self._assign(part, item)
        else:
            raise refusal(target, "assign to a name, or unpack a shape into names")

    def _launch(self, call: ast.Call, name: str, grid_node: ast.expr) -> None:
        values = self._values
        if name not in self._functions:
            raise refusal(call, f"{name} is no @triton.jit function of this file")
        if len(self._launches) == MOST_LAUNCHES:
            raise refusal(call, f"a plan has at most {MOST_LAUNCHES} launches; loop inside a jit function")
        header = self._functions[name].args
        parameters = [parameter.arg for parameter in header.args]
        positional = values.sequence(call.args)
        if len(positional) > len(parameters):
            raise refusal(call, f"{len(positional)} arguments for the {len(parameters)} parameters of {name}")
        given, options = dict(zip(parameters, positional)), {}
        for keyword in call.keywords:
            if keyword.arg in given or keyword.arg not in (*parameters, *_OPTIONS):
                advice = f"name each parameter of {name} once; the options are {', '.join(_OPTIONS)}"
                raise refusal(keyword, advice)
            value = values.value(keyword.value)
            if keyword.arg in parameters:
                given[keyword.arg] = value
            if keyword.arg in _OPTIONS and value is not None:
                options[keyword.arg] = values.here(keyword.value, value)
        for parameter, default in zip(reversed(parameters), reversed(header.defaults)):
            if parameter not in given:
                given[parameter] = values.value(default)
        if missing := [parameter for parameter in parameters if parameter not in given]:
            raise refusal(call, f"no argument for {', '.join(missing)}")
        grid = values.value(grid_node)
        if isinstance(grid, ast.Lambda):
            grid = values.apply(grid, given)
        sizes = tuple(values.text(grid_node, size) for size in (grid if isinstance(grid, tuple) else (grid,)))
        arguments = (given[parameter] for parameter in parameters)
        texts = tuple(x.name if isinstance(x, Tensor) else values.text(call, x) for x in arguments)
        warps, stages = options.get("num_warps", 4), options.get("num_stages", 3)
        self._launches.append(Launch(name, sizes, texts, warps, stages, options.get("maxnreg")))
