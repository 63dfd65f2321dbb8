"""A region as short, runnable PyTorch, for a person or a model to read."""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_kband.region.graph import Gradient, Here, Loop, Ref, Region, Step, TensorSpec, TorchName, dtype_name
from torch_kband.region.run import as_module
from torch_kband.region.trace import Untraceable, trace

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "mm": "@"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "__lshift__": "<<", "__rshift__": ">>"}
_RESHAPES = frozenset({"view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach", "clone"})
_PERMUTES = frozenset({"permute", "transpose", "t"})
_INLINED = _PERMUTES | {"expand", "slice", "select", "_to_copy"}
_IDLE_OPTIONS = {"layout": TorchName("strided"), "pin_memory": False, "memory_format": TorchName("preserve_format")}


@dataclass(frozen=True)
class _Value:
    """An expression with a tensor's elements in row-major order. It is reshaped only where that matters."""

    text: str
    shape: tuple[int, ...]

    def shaped(self, shape: tuple[int, ...]) -> str:
        if shape == self.shape:
            return self.text
        for dim, size in enumerate(shape):
            if size == 1 and shape[:dim] + shape[dim + 1 :] == self.shape:
                return f"{self.text}.unsqueeze({dim})"
        return f"{self.text}.reshape({', '.join(map(str, shape)) or '()'})"


def listing(region: Region) -> str:
    """A module that defines `region(in0, ...)`, which returns a tuple with the values that `run` gives."""
    if own := region.own_kernel:  # there is no formula, so its kernel file stands in
        sides = (("in", region.inputs), ("out", region.output_specs))
        specs = [_described(f"{side}{n}", spec).strip() for side, part in sides for n, spec in enumerate(part)]
        return "\n".join(["# Whatever this kernel file computes, with each knob at its first value.", *specs, own.text])
    if gradient := region.gradient:
        return _module(_function(gradient.forward, "forward", differentiable=True), _by_autograd(region, gradient))
    return _module(_function(region, "region"))


def backward_listing(region: Region) -> str | None:
    """As `listing`, but with the calls that autograd makes for a gradient. None if a loop would be unrolled."""
    if not region.gradient or region.forward.loops:
        return None
    device = torch.device("cpu")
    try:
        traced = trace(as_module(region, device), region.inputs, [device] * len(region.inputs))
    except (Untraceable, RuntimeError):  # such as a size that depends on the data
        return None
    return _module(_function(traced.region, "region")) if traced.faithful else None


def _module(*functions: list[str]) -> str:
    return "\n\n\n".join(["import torch", *map("\n".join, functions)]) + "\n"


def _head(region: Region, name: str) -> list[str]:
    sides = (("in", region.inputs), ("out", region.output_specs))
    specs = [_described(f"{side}{number}", spec) for side, part in sides for number, spec in enumerate(part)]
    return [f"def {name}({', '.join(f'in{number}' for number in range(len(region.inputs)))}):", *specs]


def _function(region: Region, name: str, differentiable: bool = False) -> list[str]:
    inputs = [_Value(f"in{number}", spec.shape) for number, spec in enumerate(region.inputs)]
    writer = _Writer(region, inputs, itertools.count(), differentiable)
    outputs = ", ".join(writer.written())
    return [*_head(region, name), *writer.lines, f"    return ({outputs}{',' * (len(region.outputs) == 1)})"]


def _by_autograd(region: Region, gradient: Gradient) -> list[str]:
    count = len(gradient.forward.inputs)
    wanted = ", ".join(f"in{number}" for number in gradient.wanted)
    terms = " + ".join(f"(results[{output}] * in{number}).sum()" for number, output in enumerate(gradient.given, count))
    return [
        *_head(region, "region"),
        *(f"    in{number} = in{number}.detach().requires_grad_()" for number in gradient.wanted),
        f"    results = forward({', '.join(f'in{number}' for number in range(count))})",
        f"    return torch.autograd.grad({terms}, [{wanted}], materialize_grads=True)",
    ]


def _kind(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{dtype_name(dtype)}{list(shape)}"


def _described(name: str, spec: TensorSpec) -> str:
    return f"    # {name}: {_kind(spec.shape, spec.dtype)}, strides {spec.strides}"


def _is_default(value: Any, parameter: Any) -> bool:
    if not parameter.has_default_value():
        return False
    default = tuple(parameter.default_value) if isinstance(parameter.default_value, list) else parameter.default_value
    return type(value) is type(default) and value == default


class _Writer:
    def __init__(self, region: Region, inputs: list[_Value], numbers: Iterator[int], differentiable: bool) -> None:
        self.region, self.values, self.numbers, self.differentiable = region, inputs, numbers, differentiable
        self.uses = Counter([*(ref for step in region.steps for ref in step.refs()), *region.outputs])
        self.keeps_strides = any(step.name.startswith("as_strided") for step in region.steps)
        self.lines: list[str] = []

    def written(self) -> list[str]:
        """Adds the lines of all steps, and gives the outputs."""
        for step in self.region.steps:
            self.values += self._loop(loop) if (loop := step.loop) else self._results(step)
        return [self._text(ref) for ref in self.region.outputs]

    def _loop(self, loop: Loop) -> list[_Value]:
        specs, count = loop.step.results, len(loop.carries)
        names = [f"{'state' if n < count else 'rows'}{next(self.numbers)}" for n in range(len(specs))]
        starts = [*map(self._text, loop.carries), *["[]"] * (len(specs) - count)]
        sequences, shared = ([self._variable(ref) for ref in refs] for refs in (loop.sequences, loop.shared))
        for name, start, spec in zip(names, starts, loop.body.output_specs):
            self.lines.append(f"    {name} = {start}  # {'of ' * (start == '[]')}{_kind(spec.shape, spec.dtype)}")
        inputs = zip([*names[:count], *(f"{name}[t]" for name in sequences), *shared], loop.body.inputs)
        body = _Writer(
            loop.body, [_Value(text, spec.shape) for text, spec in inputs], self.numbers, self.differentiable
        )
        results = body.written()
        body.lines += [f"    {name}.append({row})" for name, row in zip(names[count:], results[count:])]
        if count:  # at once, since one may be made of another
            body.lines.append(f"    {', '.join(names[:count])} = {', '.join(results[:count])}")
        self.lines += [f"    for t in range({loop.length}):", *(f"    {line}" for line in body.lines)]
        for name, spec in zip(names[count:], specs[count:]):
            self.lines.append(f"    {name} = torch.stack({name})  # {_kind(spec.shape, spec.dtype)}")
        return [_Value(name, spec.shape) for name, spec in zip(names, specs)]

    def _variable(self, ref: Ref) -> str:
        text = self._text(ref)
        return text if text.isidentifier() else self._named(text, [self.region.specs[ref.number]])[0].text

    def _results(self, step: Step) -> list[_Value]:
        if not self.keeps_strides and self._keeps_order(step):
            return [self.values[next(step.refs()).number]]
        if step.name == "bmm":
            text, shape = self._product(step)
            return self._named(text, [TensorSpec.contiguous(shape, step.results[0].dtype)])
        text = self._call(step)
        if step.name in _INLINED and self.uses[Ref(len(self.values))] <= 1:
            return [_Value(text, step.results[0].shape)]
        is_single = [str(result.type) for result in step.operator._schema.returns] == ["Tensor"]
        return self._named(text if is_single or len(step.results) > 1 else f"{text}[0]", list(step.results))

    def _named(self, text: str, specs: list[TensorSpec]) -> list[_Value]:
        values = [_Value(f"t{next(self.numbers)}", spec.shape) for spec in specs]
        kinds = [_kind(spec.shape, spec.dtype) for spec in specs]
        comment = kinds[0] if len(set(kinds)) == 1 else ", ".join(kinds)
        self.lines.append(f"    {', '.join(value.text for value in values)} = {text}  # {comment}")
        return values

    def _keeps_order(self, step: Step) -> bool:
        """Whether the result holds its operand's elements in the same row-major order."""
        stops_gradients = self.differentiable and step.name == "detach"
        if stops_gradients or step.name not in _RESHAPES | _PERMUTES | {"expand", "slice"}:
            return False
        source, result = self.region.specs[next(step.refs()).number], step.results[0]
        if step.name in _PERMUTES:
            before, after = ([x for x in zip(spec.shape, spec.strides) if x[0] != 1] for spec in (source, result))
            return before == after and len(set(before)) == len(before)
        return source.dtype == result.dtype and math.prod(source.shape) == math.prod(result.shape)

    def _product(self, step: Step) -> tuple[str, tuple[int, ...]]:
        """With the batch dimensions as they were before `matmul` folded them, where both operands still have them."""
        left, right = (self.values[ref.number] for ref in step.refs())
        first, second = (self.region.specs[ref.number].shape for ref in step.refs())
        fits = (left.shape[-2:], right.shape[-2:]) == (first[1:], second[1:]) and left.shape[:-2] == right.shape[:-2]
        if fits:
            return f"{left.text} @ {right.text}", (*left.shape[:-1], second[2])
        return f"{left.shaped(first)} @ {right.shaped(second)}", step.results[0].shape

    def _text(self, value: Any) -> str:
        if isinstance(value, Ref):
            return self.values[value.number].shaped(self.region.specs[value.number].shape)
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, Here):
            return "in0.device" if self.region.inputs else "None"
        if isinstance(value, TorchName):
            return f"torch.{value.name}"
        if isinstance(value, float) and not math.isfinite(value):
            return str(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
        return repr(value)

    def _call(self, step: Step) -> str:
        named, parameters = dict(step.arguments), step.operator._schema.arguments
        given = {
            x.name: named[x.name]
            for x in parameters
            if x.name in named
            and not _is_default(named[x.name], x)
            and not (x.kwarg_only and named[x.name] == _IDLE_OPTIONS.get(x.name, ()))
        }
        if text := self._idiom(step, named, list(given)):
            return text
        arguments: list[str] = []
        for position, parameter in enumerate(parameters):
            if parameter.name in given:
                plain = not parameter.has_default_value() and not parameter.kwarg_only and position == len(arguments)
                arguments.append(("" if plain else f"{parameter.name}=") + self._text(given[parameter.name]))
        name = "reshape" if step.name in ("view", "_unsafe_view") and "size" in named else step.name
        # Python's bindings are generated from the same schemas, but for those that torch wraps by hand.
        is_method = inspect.ismethoddescriptor(getattr(torch.Tensor, name, None))
        if is_method and parameters[0].name == "self" and isinstance(named["self"], Ref):
            return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"
        if name.startswith("linalg_") and inspect.isbuiltin(getattr(torch.linalg, name[7:], None)):
            return f"torch.linalg.{name[7:]}({', '.join(arguments)})"
        if inspect.isbuiltin(getattr(torch, name, None)):
            return f"torch.{name}({', '.join(arguments)})"
        return f"torch.ops.aten.{name}.{step.overload}({', '.join(arguments)})"

    def _idiom(self, step: Step, named: dict[str, Any], given: list[str]) -> str | None:
        """What people write for this call, where that is not its name."""
        if not isinstance(named.get("self"), Ref):
            return None
        name, this, rank = step.name, self._text(named["self"]), len(self.region.specs[named["self"].number].shape)
        if name in _SIGNS and len(given) == 2:
            return f"{this} {_SIGNS[name]} {self._text(named[given[1]])}"
        if name == "rsub" and len(given) == 2:
            return f"{self._text(named['other'])} - {this}"
        if name in ("neg", "bitwise_not"):
            return ("-" if name == "neg" else "~") + this
        if name in ("_softmax", "_log_softmax"):
            return f"{this}{'.float()' * named['half_to_float']}.{name[1:]}({named['dim']})"
        if name == "_to_copy" and not self.keeps_strides:
            return f"{this}.to({step.results[0].dtype})"
        if rank > 1 and _swaps_last_two(name, named, rank):
            return this.removesuffix(".mT") if this.endswith(".mT") else f"{this}.mT"
        if name == "copy" and self.differentiable:
            return f"{this}.clone().copy_({self._text(named['src'])})"
        if name == "index":
            return f"{this}[{', '.join(':' if x is None else self._text(x) for x in named['indices'])}]"
        if name in ("slice", "select"):
            return f"{this}[{':, ' * (named['dim'] % rank)}{named['index'] if name == 'select' else _span(named)}]"
        return None


def _swaps_last_two(name: str, named: dict[str, Any], rank: int) -> bool:
    if name == "permute":
        return [dim % rank for dim in named["dims"]] == [*range(rank - 2), rank - 1, rank - 2]
    return name == "transpose" and {named["dim0"] % rank, named["dim1"] % rank} == {rank - 2, rank - 1}


def _span(named: dict[str, Any]) -> str:
    end = "" if named["end"] is None or named["end"] >= 2**62 else named["end"]
    return f"{named['start'] or ''}:{end}" + (f":{named['step']}" if named["step"] != 1 else "")
