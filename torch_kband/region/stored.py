"""A region as JSON. What is read back may come from anywhere, so it holds only plain ATen calls and flat loops."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_kband.region.graph import LOOP, Gradient, Here, Loop, Ref, Region, Step, TensorSpec, TorchName, dtype_name

FORMAT = 1
GRADIENT_FORMAT = 2  # a forward region, and which of its gradients are meant
# They return tensors and write to no argument, yet reach files, the terminal or memory outside their operands.
_WITH_EFFECTS = frozenset({"from_file", "_reshape_alias", "_reshape_alias_copy", "_functional_assert_async"})
_LOOP_OPERANDS = ("carries", "sequences", "shared")
_LONGEST_LOOP = 2**31


def to_json(region: Region) -> dict[str, Any]:
    """Strict JSON: it holds no infinity and no NaN."""
    if gradient := region.gradient:
        ends = {"wanted": list(gradient.wanted), "given": list(gradient.given)}
        return {"format": GRADIENT_FORMAT, "key": region.key, "gradient": to_json(gradient.forward), **ends}
    return {
        "format": FORMAT,
        "key": region.key,
        "inputs": [_encoded_spec(spec) for spec in region.inputs],
        "steps": [_encoded_step(step) for step in region.steps],
        "outputs": [ref.number for ref in region.outputs],
        "allow_tf32": region.allow_tf32,
    }


def from_json(data: Mapping[str, Any]) -> Region:
    """Raises ValueError if the data is damaged, or names anything but a functional ATen operator."""
    try:
        return _gradient(data) if data["format"] == GRADIENT_FORMAT and "gradient" in data else _region(data, False)
    except KeyError as error:
        raise ValueError(f"not a stored region: {error} is missing") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"not a stored region: {error}") from None


def is_functional(name: str, overload: str) -> bool:
    """Whether the ATen operator does nothing but compute tensors from its arguments."""
    try:
        operator = getattr(getattr(torch.ops.aten, name), overload)
        schema, tags = operator._schema, operator.tags
    except (AttributeError, RuntimeError):
        return False
    gives_tensors = bool(schema.returns) and all("Tensor" in str(result.type) for result in schema.returns)
    is_random = torch.Tag.nondeterministic_seeded in tags
    return gives_tensors and not (schema.is_mutable or is_random or name in _WITH_EFFECTS)


def _encoded_step(step: Step) -> dict[str, Any]:
    if loop := step.loop:
        operands = {name: [ref.number for ref in getattr(loop, name)] for name in _LOOP_OPERANDS}
        return {"operator": LOOP, "body": to_json(loop.body), **operands, "length": loop.length}
    return {
        "operator": f"{step.name}.{step.overload}",
        "arguments": [[name, _encoded(value)] for name, value in step.arguments],
        "results": [_encoded_spec(spec) for spec in step.results],
    }


def _encoded_spec(spec: TensorSpec) -> dict[str, Any]:
    dtype = dtype_name(spec.dtype)
    return {"dtype": dtype, "shape": list(spec.shape), "strides": list(spec.strides), "aligned": spec.aligned}


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, Ref):
        return {"tensor": value.number}
    if isinstance(value, Here):
        return {"device": "here"}
    if isinstance(value, TorchName):
        return {"layout": value.name}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, float) and (value.is_integer() or not math.isfinite(value)):
        return {"float": repr(value)}  # other programs would rewrite 1.0 as 1
    return value


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{value!r:.40} is no {kind.__name__}")
    return value


def _in_torch(name: Any, *kinds: type) -> Any:
    if not isinstance(value := vars(torch).get(_typed(name, str)), kinds):
        raise ValueError(f"{name!r:.40} is no {kinds[0].__name__}")
    return value


def _spec(data: Any) -> TensorSpec:
    shape, strides = (tuple(_typed(size, int) for size in data[field]) for field in ("shape", "strides"))
    if len(shape) != len(strides) or min(shape + strides, default=0) < 0:
        raise ValueError(f"no tensor has the shape {shape} and the strides {strides}")
    return TensorSpec(shape, strides, _in_torch(data["dtype"], torch.dtype), _typed(data["aligned"], bool))


def _ref(number: Any, count: int) -> Ref:
    if not 0 <= _typed(number, int) < count:
        raise ValueError(f"tensor {number} is used before it is made")
    return Ref(number)


def _region(data: Any, in_loop: bool) -> Region:
    if data["format"] != FORMAT:
        raise ValueError(f"it has format {data['format']!r}, and this kband reads format {FORMAT}")
    inputs, steps = tuple(map(_spec, data["inputs"])), list[Step]()
    specs = list(inputs)
    for step in data["steps"]:
        if step["operator"] == LOOP and in_loop:
            raise ValueError("a loop holds another loop")
        steps.append(_loop(step, specs).step if step["operator"] == LOOP else _step(step, len(specs)))
        specs += steps[-1].results
    outputs = tuple(_ref(number, len(specs)) for number in data["outputs"])
    region = Region(inputs, tuple(steps), outputs, _typed(data["allow_tf32"], bool))
    if region.key != data["key"]:
        raise ValueError("its content does not match its key")
    return region


def _gradient(data: Any) -> Region:
    forward = _region(data["gradient"], in_loop=False)
    wanted, given = (tuple(_typed(number, int) for number in data[name]) for name in ("wanted", "given"))
    for numbers, specs in ((wanted, forward.inputs), (given, forward.output_specs)):
        floating = {number for number, spec in enumerate(specs) if spec.dtype.is_floating_point}
        if len(floating.intersection(numbers)) < len(numbers):
            raise ValueError("a gradient names a tensor twice, or one that has no gradient")
    region = Gradient(forward, wanted, given).region
    if region.key != data["key"]:
        raise ValueError("its content does not match its key")
    return region


def _loop(data: Any, specs: list[TensorSpec]) -> Loop:
    carries, sequences, shared = (tuple(_ref(number, len(specs)) for number in data[name]) for name in _LOOP_OPERANDS)
    loop = Loop(_region(data["body"], in_loop=True), carries, sequences, shared, _typed(data["length"], int))
    if not 0 < loop.length <= _LONGEST_LOOP or any(specs[x.number].shape[:1] != (loop.length,) for x in sequences):
        raise ValueError(f"a loop cannot take {loop.length} steps over these sequences")
    given = [
        (specs[ref.number].shape[skipped:], specs[ref.number].dtype)
        for refs, skipped in ((carries, 0), (sequences, 1), (shared, 0))
        for ref in refs
    ]
    taken, left = ([(x.shape, x.dtype) for x in side] for side in (loop.body.inputs, loop.body.output_specs))
    if given != taken or not left or left[: len(carries)] != given[: len(carries)]:
        raise ValueError("a loop's body does not fit its operands")
    return loop


def _step(data: Any, count: int) -> Step:
    name, _, overload = _typed(data["operator"], str).partition(".")
    if not (name.isidentifier() and overload.isidentifier() and is_functional(name, overload)):
        raise ValueError(f"{data['operator']!r:.60} is not a functional ATen operator")
    arguments = tuple(
        (key, tuple(_value(item, count) for item in value) if isinstance(value, list) else _value(value, count))
        for key, value in data["arguments"]
    )
    step = Step(name, overload, arguments, tuple(map(_spec, data["results"])))
    parameters, keys = step.operator._schema.arguments, {key for key, _ in arguments}
    if not {x.name for x in parameters if not x.kwarg_only} <= keys <= {x.name for x in parameters}:
        raise ValueError(f"{name}.{overload} takes other arguments")
    return step


def _value(data: Any, count: int) -> Any:
    match data:
        case None | bool() | int() | float() | str():
            return data
        case {"tensor": number}:
            return _ref(number, count)
        case {"device": "here"}:
            return Here()
        case {"layout": name}:
            _in_torch(name, torch.layout, torch.memory_format)
            return TorchName(name)
        case {"dtype": name}:
            return _in_torch(name, torch.dtype)
        case {"float": str(text)}:
            return float(text)
    raise ValueError(f"{data!r:.40} is no argument")
