"""A region restated as plain PyTorch text. The text is walked as a tree on tensors without data, never executed."""

import ast
import math
import operator
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torch_kband.region.graph import Region, TensorSpec
from torch_kband.region.trace import Untraceable, trace

MOST_CHARACTERS = 20_000
MOST_DEPTH = 60
MOST_OPERATIONS = 2000  # expressions evaluated
MOST_ITEMS = 64  # of a tuple
LARGEST_INTEGER = 2**40

_OPERATIONS = (
    "abs add amax amin bmm ceil chunk clamp clamp_max clamp_min clip clone cos cumprod cumsum diagonal div eq erf exp "
    "exp2 expm1 flatten flip floor ge gt le log log1p log2 log_softmax logcumsumexp logical_and logical_not logical_or "
    "logsumexp lt masked_fill matmul max maximum mean min minimum mm movedim mul narrow ne neg norm permute pow "
    "reciprocal relu reshape rsqrt select sigmoid sign sin softmax sqrt square squeeze sub sum tanh transpose tril "
    "triu unflatten unsqueeze var where"
)
_ONLY_METHODS = (
    "bfloat16 bool contiguous dim expand expand_as float half int long new_full new_ones new_zeros numel size t to "
    "type_as view view_as"
)
_FACTORIES = "arange eye full ones zeros"
_ONLY_FUNCTIONS = "cat einsum finfo full_like ones_like outer stack zeros_like"
_FUNCTIONAL = "elu gelu leaky_relu log_softmax logsigmoid normalize pad relu sigmoid silu softmax softplus"
_DTYPES = "bfloat16 bool float float16 float32 half int int32 int64 long"
_METHODS = frozenset(f"{_OPERATIONS} {_ONLY_METHODS}".split())
_FUNCTIONS: dict[str, Callable[..., Any]] = (
    {f"torch.{name}": getattr(torch, name) for name in f"{_OPERATIONS} {_FACTORIES} {_ONLY_FUNCTIONS}".split()}
    | {f"F.{name}": getattr(torch.nn.functional, name) for name in _FUNCTIONAL.split()}
    | {f"math.{name}": getattr(math, name) for name in ("exp", "log", "log2", "sqrt")}
    | {"float": float, "int": int, "len": len, "min": min, "max": max}
)
_CONSTANTS = {f"torch.{name}": getattr(torch, name) for name in (*_DTYPES.split(), "inf", "pi")}
_CONSTANTS |= {"math.inf": math.inf, "math.pi": math.pi, "math.e": math.e}
_FIELDS = {torch.Tensor: ("T", "mT", "shape", "ndim", "dtype", "device"), torch.finfo: ("min", "max", "eps", "tiny")}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
}

FORM = f"""\
A restatement is one function, `def restated(in0, in1, ...)`, that takes the region's inputs and returns its outputs, \
in order and with the same shapes. It is parsed, never run, and holds only assignments to names and one return: no \
loops, branches, helper functions or in-place changes, in at most {MOST_CHARACTERS} characters. Read sizes from \
`x.shape`. It may use arithmetic, comparisons, @, slices, .T, .mT, .dtype, .device, math.sqrt, math.log, math.inf, and:
- as torch.NAME or as a method: {_OPERATIONS}
- as a method: {_ONLY_METHODS}
- as torch.NAME: {_FACTORIES} {_ONLY_FUNCTIONS}
- as F.NAME: {_FUNCTIONAL}
"""


class _Refused(Exception):
    pass


def trace_restatement(text: str, region: Region, device: torch.device | str) -> Region:
    """A region with the same inputs and output layouts. Only the gate can tell whether it computes the same."""
    if gradient := region.gradient:  # it is the forward pass that is restated
        return replace(gradient, forward=trace_restatement(text, gradient.forward, device)).region
    if region.loops:
        raise Untraceable("a region with a loop cannot be restated; write its kernel instead")
    function, device = _function(text, len(region.inputs)), torch.device(device)

    def restated(*inputs: torch.Tensor) -> list[torch.Tensor]:
        result = _Evaluator(device).result(function, inputs)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(region.outputs) or not all(isinstance(x, torch.Tensor) for x in results):
            raise _Refused(f"restated must return {len(region.outputs)} tensor(s)")
        return [_conformed(x, spec, number) for number, (x, spec) in enumerate(zip(results, region.output_specs))]

    try:
        traced = trace(restated, region.inputs, [device] * len(region.inputs))
    except Untraceable as error:
        raise Untraceable(str(error).removeprefix(f"{_Refused.__name__}: ")) from None
    if not traced.faithful or traced.written:
        raise Untraceable("restated changes a tensor in place, or reads a tensor's values; use pure operations")
    # No call gives every layout, such as one with gaps, and a kernel must write the region's own.
    layouts = dict(zip((ref.number for ref in traced.region.outputs), region.output_specs))
    steps, count = [], len(region.inputs)
    for step in traced.region.steps:
        steps.append(replace(step, results=tuple(layouts.get(n, spec) for n, spec in enumerate(step.results, count))))
        count += len(step.results)
    return replace(traced.region, steps=tuple(steps), allow_tf32=region.allow_tf32)


def _conformed(x: torch.Tensor, spec: TensorSpec, number: int) -> torch.Tensor:
    if tuple(x.shape) != spec.shape:
        raise _Refused(f"output {number} has the shape {list(x.shape)}, and the region's has {list(spec.shape)}")
    order = sorted(range(x.dim()), key=lambda axis: -spec.strides[axis])
    laid_out = x.to(spec.dtype).permute(order).clone(memory_format=torch.contiguous_format)
    return laid_out.permute([order.index(axis) for axis in range(x.dim())])


def _function(text: str, count: int) -> ast.FunctionDef:
    if len(text) > MOST_CHARACTERS:
        raise Untraceable(f"the text has {len(text)} characters, and the limit is {MOST_CHARACTERS}")
    try:
        module = ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Untraceable(f"the text does not parse: {error}") from None
    level: list[ast.AST] = [module]
    for _ in range(MOST_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise Untraceable(f"the text is nested more than {MOST_DEPTH} deep; split it into several statements")
    match [node for node in module.body if not _is_ignored(node)]:
        case [ast.FunctionDef(name="restated", decorator_list=[]) as function] if len(function.args.args) == count:
            return function
    parameters = ", ".join(f"in{number}" for number in range(count))
    raise Untraceable(f"write `def restated({parameters}):`, with nothing beside it but imports")


def _is_ignored(node: ast.stmt) -> bool:
    docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return docstring or isinstance(node, ast.Import | ast.ImportFrom | ast.Pass)


class _Evaluator:
    def __init__(self, device: torch.device) -> None:
        self._device, self._operations = device, 0
        self._names: dict[str, Any] = {}

    def result(self, function: ast.FunctionDef, inputs: tuple[torch.Tensor, ...]) -> Any:
        self._names.update(zip((parameter.arg for parameter in function.args.args), inputs))
        for node in function.body:
            try:
                match node:
                    case ast.Return(value=ast.expr() as value):
                        return self._value(value)
                    case ast.Assign(targets=[target], value=value):
                        self._assign(target, self._value(value))
                    case ast.AugAssign(target=ast.Name() as target, op=op, value=value):
                        self._assign(target, self._value(ast.BinOp(target, op, value)))
                    case _ if not _is_ignored(node):
                        raise _Refused("only assignments to names and one return are allowed, with no loop or branch")
            except Exception as error:
                kind = "" if isinstance(error, _Refused) else f"{type(error).__name__}: "
                raise _Refused(f"line {node.lineno}: {kind}{str(error)[:400]}") from None
        raise _Refused("restated returns nothing")

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List) and isinstance(value, tuple) and len(value) == len(target.elts):
            for part, item in zip(target.elts, value):
                self._assign(part, item)
        else:
            raise _Refused("assign to a name, or unpack into as many names as there are values; try torch.where")

    def _value(self, node: ast.expr) -> Any:
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise _Refused(f"the function has more than {MOST_OPERATIONS} terms")
        value = self._evaluate(node)
        if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
            raise _Refused("an integer is over 2 ** 40; write a float")
        if isinstance(value, tuple | list):
            if len(value) > MOST_ITEMS or any(isinstance(item, tuple) and _is_nested(item) for item in value):
                raise _Refused(f"a tuple has more than {MOST_ITEMS} items, or is nested too deeply")
            return tuple(value) if type(value) is list else value
        if isinstance(value, torch.Tensor) and value.dim() > 12:
            raise _Refused("a tensor has more than 12 dimensions")
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name) if name in self._names:
                return self._names[name]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return self._sequence(items)
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(bound and self._value(bound) for bound in (lower, upper, step)))
            case ast.Subscript(value=owner, slice=index):
                return self._value(owner)[self._value(index)]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(operand))
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return _binary(op, self._value(left), self._value(right))
            case ast.Attribute() if _dotted(node) in _CONSTANTS:
                return _CONSTANTS[_dotted(node)]
            case ast.Attribute(value=owner, attr=name) if not self._is_module(owner):
                value = self._value(owner)
                paired = isinstance(value, tuple) and name in ("values", "indices")
                if paired or any(isinstance(value, kind) and name in fields for kind, fields in _FIELDS.items()):
                    return getattr(value, name)
            case ast.Call():
                return self._call(node)
        raise _Refused(f"`{ast.unparse(node)[:80]}` is unknown or not allowed; use only the listed operations")

    def _is_module(self, node: ast.expr) -> bool:
        root = ast.unparse(node).partition(".")[0]
        return root in ("torch", "F", "math") and root not in self._names and "(" not in ast.unparse(node)

    def _sequence(self, nodes: list[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            value = self._value(node.value if isinstance(node, ast.Starred) else node)
            if isinstance(node, ast.Starred) and not isinstance(value, tuple):
                raise _Refused("* unpacks only tuples")
            items += value if isinstance(node, ast.Starred) else [value]
        return tuple(items)

    def _call(self, node: ast.Call) -> Any:
        name = _dotted(node.func)
        function = _FUNCTIONS.get(name)
        if isinstance(node.func, ast.Attribute) and not self._is_module(node.func.value):
            owner, name = self._value(node.func.value), node.func.attr
            function = getattr(owner, name) if isinstance(owner, torch.Tensor) and name in _METHODS else None
        if function is None:
            raise _Refused(f"{name[:80]} is not allowed; use only the listed operations")
        if any(word.arg in (None, "out", "key", "inplace", "pin_memory") for word in node.keywords):
            raise _Refused("the keywords out, key, inplace and pin_memory, and **, are not allowed")
        arguments = self._sequence(node.args)
        named = {str(word.arg): self._value(word.value) for word in node.keywords if word.arg != "device"}
        if name.removeprefix("torch.") in _FACTORIES.split():
            function = partial(function, device=self._device)
        elif name == "to":
            arguments = tuple(self._device if isinstance(x, str | int) else x for x in arguments)
        elif (
            name in ("min", "max") and function in (min, max) and not all(isinstance(x, int | float) for x in arguments)
        ):
            raise _Refused("min and max take numbers; use torch.minimum or torch.maximum")
        elif name.endswith("chunk") and any(
            isinstance(x, int) and x > MOST_ITEMS for x in (*arguments, *named.values())
        ):
            raise _Refused(f"chunk makes at most {MOST_ITEMS} parts")
        return function(*arguments, **named)


def _is_nested(items: tuple[Any, ...]) -> bool:
    return any(isinstance(item, tuple) for item in items)


def _dotted(node: ast.expr) -> str:
    return re.sub(r"^torch\.nn\.functional\.", "F.", ast.unparse(node))


def _binary(op: ast.AST, left: Any, right: Any) -> Any:
    joined = isinstance(op, ast.Add) and isinstance(left, tuple) and isinstance(right, tuple)
    numeric = all(isinstance(x, torch.Tensor | int | float) for x in (left, right))
    if type(op) not in _OPERATORS or not (joined or numeric):
        raise _Refused("operators take tensors and numbers, and are + - * / // % ** @ & | ^ and comparisons")
    if isinstance(op, ast.Pow) and isinstance(left, int) and isinstance(right, int) and right > 64:
        raise _Refused("an integer is over 2 ** 40; write a float")
    return _OPERATORS[type(op)](left, right)
