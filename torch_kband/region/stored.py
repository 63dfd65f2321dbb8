"""A region as JSON. What is read back may come from anywhere, so it can name only plain ATen operators."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_kband.region.graph import Here, Ref, Region, Step, TensorSpec, TorchName, dtype_name

FORMAT = 1
# They return tensors and write to no argument, yet reach files, the terminal or memory outside their operands.
_WITH_EFFECTS = frozenset({"from_file", "_reshape_alias", "_reshape_alias_copy", "_functional_assert_async"})


def to_json(region: Region) -> dict[str, Any]:
    """Strict JSON: it holds no infinity and no NaN."""
    steps = [
        {
            "operator": f"{step.name}.{step.overload}",
            "arguments": [[name, _encoded(value)] for name, value in step.arguments],
            "results": [_encoded_spec(spec) for spec in step.results],
        }
        for step in region.steps
    ]
    return {
        "format": FORMAT,
        "key": region.key,
        "inputs": [_encoded_spec(spec) for spec in region.inputs],
        "steps": steps,
        "outputs": [ref.number for ref in region.outputs],
        "allow_tf32": region.allow_tf32,
    }


def from_json(data: Mapping[str, Any]) -> Region:
    """Raises ValueError if the data is damaged, or names anything but a functional ATen operator."""
    try:
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this kband reads format {FORMAT}")
        inputs, steps = tuple(map(_spec, data["inputs"])), list[Step]()
        count = len(inputs)
        for step in data["steps"]:
            steps.append(_step(step, count))
            count += len(steps[-1].results)
        outputs = tuple(_ref(number, count) for number in data["outputs"])
        region = Region(inputs, tuple(steps), outputs, _typed(data["allow_tf32"], bool))
        if region.key != data["key"]:
            raise ValueError("its content does not match its key")
    except KeyError as error:
        raise ValueError(f"not a stored region: {error} is missing") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"not a stored region: {error}") from None
    return region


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
