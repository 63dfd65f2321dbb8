"""What to do for an ATen call. It is worked out once for each operator and layout of arguments, then replayed."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from torch_kband.region.graph import Here, TorchName
from torch_kband.region.rolling.ghosts import READS_DATA, Ghost, Layout, Layouts, ghost, rebind
from torch_kband.region.rolling.memory import Place, join, read, write
from torch_kband.region.rolling.values import NUMBERS, Hole, Tape, Value, aten, may_overlap, number_mark
from torch_kband.region.trace import Untraceable, pure_name, pure_overload

Plan = Callable[[list[Ghost], tuple[Any, ...]], Any]  # takes the call's tensors and numbers
Compute = Callable[[list[Ghost], tuple[Any, ...]], Value]

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}  # None: the call's own number
_FILLS = {form.format(name): fill for name, fill in _FILLS.items() for form in ("{}", "{}_like", "new_{}")}
_FILLS |= {"empty_strided": 0, "new_empty_strided": 0, "empty_permuted": 0, "zero": 0}
_FILLS |= {"scalar_tensor": None, "fill": None}
_BY_STRIDES = {"as_strided", "as_strided_copy", "as_strided_scatter", "resize", "resize_as", "set"}


@cache
def number_names(operator: Any) -> frozenset[str]:
    """The arguments whose number may change from step to step, as it has no say in the result's layout."""
    name = pure_name(operator.__name__.split(".")[0])
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    if name not in _FILLS and name != "rsub" and not any(torch.Tag.pointwise in x.tags for x in overloads):
        return frozenset()
    types = ("number", "Tensor", "Optional[number]")
    return frozenset(argument.name for argument in operator._schema.arguments if str(argument.type) in types)


def plan(tape: Tape, layouts: Layouts, operator: Any, given: dict[str, Any]) -> Plan:
    """`given` holds the arguments by name, in the order of the call, with layouts in place of tensors."""
    schema, name = operator._schema, operator.__name__.split(".")[0]
    _check(operator, name, given)
    targets = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    if not targets:
        if operator.is_view or name in _RESHAPES:
            derive = _view(tape, layouts, operator, given)
            return lambda tensors, _: ghost(derive(tensors[0].place))
        results = _results(layouts, operator, given)
        if name.endswith("empty_strided") and may_overlap(results[0].shape, results[0].strides):
            raise Untraceable("it makes a tensor whose elements overlap")
        compute = _computation(tape, operator, given, results)
        if len(results) == 1 and str(schema.returns[0].type) == "Tensor":
            return lambda tensors, numbers: ghost(Place(results[0], compute(tensors, numbers)))

        def several(tensors: list[Ghost], numbers: tuple[Any, ...]) -> Any:
            value = compute(tensors, numbers)
            parts = [ghost(Place(x, tape.part(value, n, x.shape, x.dtype))) for n, x in enumerate(results)]
            return parts if len(schema.returns) == 1 else tuple(parts)

        return several
    overload = pure_overload(pure_name(name), schema)
    if len(targets) > 1 or not overload or not isinstance(given[targets[0]], Layout):
        raise Untraceable(f"aten.{name} writes to its arguments and has no pure twin")
    twin = getattr(getattr(aten, pure_name(name)), overload)
    if torch.Tag.inplace_view in operator.tags:
        return _changing_view(_view(tape, layouts, twin, given))
    return _in_place(tape, layouts, operator, twin, given, targets[0])


def _check(operator: Any, name: str, given: dict[str, Any]) -> None:
    if operator.namespace != "aten":
        raise Untraceable(f"it calls {operator}, which is outside ATen")
    if torch.Tag.nondeterministic_seeded in operator.tags and given.get("dropout_p", "attention" not in name):
        raise Untraceable(f"it draws random numbers (aten.{name})")
    if torch.Tag.data_dependent_output in operator.tags:
        raise Untraceable(READS_DATA)
    if pure_name(name) in _BY_STRIDES or name in ("_conj", "_neg_view"):
        raise Untraceable(f"aten.{name} depends on how a tensor is stored")
    if given.get("running_mean") and given.get("training"):  # batch norm's schemas do not admit that they write
        raise Untraceable("it updates the running statistics of a batch norm")


def _results(layouts: Layouts, operator: Any, given: dict[str, Any]) -> list[Layout]:
    named = dict(given)
    positional = [named.pop(x.name) for x in operator._schema.arguments if not x.kwarg_only and x.name in named]
    return [layout for layout, _ in layouts.results(operator, positional, named)]


def _changing_view(derive: Callable[[Place], Place]) -> Plan:
    def change(tensors: list[Ghost], _: tuple[Any, ...]) -> Ghost:
        place = tensors[0].place
        if place.memory.is_input and not place.parent:
            raise Untraceable("it changes the shape of one of its inputs in place")
        rebind(tensors[0], derive(place))
        return tensors[0]

    return change


def _in_place(tape: Tape, layouts: Layouts, operator: Any, twin: Any, given: dict[str, Any], target: str) -> Plan:
    layout, is_out = given[target], target != "self"
    if _results(layouts, operator, given)[0].shape != layout.shape:
        raise Untraceable(f"{operator} resizes its result")
    position = sum(isinstance(x, Layout) for x in _flat(list(given.values())[: list(given).index(target)]))
    pure = {name: x for name, x in given.items() if not (is_out and name == target)}
    results = [layout] if twin is aten.copy.default else _results(layouts, twin, pure)
    pointwise = torch.Tag.pointwise in twin.tags
    if results[0].shape != layout.shape or (results[0].dtype != layout.dtype and is_out and not pointwise):
        raise Untraceable(f"{operator} writes to a tensor of another shape or dtype")
    compute = _computation(tape, twin, pure, results)

    def update(tensors: list[Ghost], numbers: tuple[Any, ...]) -> Ghost:
        operands = tensors[:position] + tensors[position + 1 :] if is_out else tensors
        write(tape, tensors[position].place, tape.cast(compute(operands, numbers), layout.dtype))
        return tensors[position]

    return update


def _view(tape: Tape, layouts: Layouts, operator: Any, given: dict[str, Any]) -> Callable[[Place], Place]:
    name, source = operator.__name__.split(".")[0], given["self"]
    [layout], dims = _results(layouts, operator, given), list(range(len(source.shape)))
    arguments: tuple[Any, ...]
    if layout.dtype == source.dtype and (name in _RESHAPES or (name == "expand" and layout.shape == source.shape)):
        how, arguments = "view", (layout.shape,)
    elif name == "expand":
        how, arguments = "expand", (layout.shape,)
    elif name == "permute":
        how, arguments = "permute", (tuple(dims[dim] for dim in given["dims"]),)
    elif name in ("t", "transpose"):
        if dims:
            first, second = given.get("dim0", 0), given.get("dim1", -1)
            dims[first], dims[second] = dims[second], dims[first]
        how, arguments = "permute", (tuple(dims),)
    else:
        how, arguments = "make", (_kind(tape, operator, given, layout),)
    if how == "view" and layout is source:
        return lambda place: place
    return lambda place: Place(layout, place, how, arguments)


def _computation(tape: Tape, operator: Any, given: dict[str, Any], results: list[Layout]) -> Compute:
    name, shape, dtype = operator.__name__.split(".")[0], results[0].shape, results[0].dtype
    if name in ("clone", "_to_copy", "copy") or operator is aten.fill.Tensor:
        return lambda tensors, _: tape.expand(tape.cast(read(tape, tensors[-1].place), dtype), shape)
    if name in _FILLS and not any(isinstance(x, complex) for x in given.values()):
        return lambda _, numbers: tape.full(shape, numbers[0] if numbers else _FILLS[name], dtype)
    if name in ("cat", "stack"):  # with `out=`
        return lambda tensors, _: join(tape, name, [x.place for x in tensors], given.get("dim", 0), len(shape))
    kind = _kind(tape, operator, given, results[0])
    return lambda tensors, numbers: tape.make(kind, tuple([read(tape, x.place) for x in tensors]), numbers)


def _flat(items: Any) -> list[Any]:
    return [x for item in items for x in (item if isinstance(item, list | tuple) else (item,))]


def _kind(tape: Tape, operator: Any, given: dict[str, Any], result: Layout) -> Any:
    free = [name for name, x in given.items() if name in number_names(operator) and type(x) in NUMBERS]
    defaults = {x.name: x.default_value for x in operator._schema.arguments if not x.kwarg_only}
    template = [(name, Hole.NUMBER if name in free else _encoded(x)) for name, x in (defaults | given).items()]
    operands = tuple((x.shape, x.dtype) for x in _flat(given.values()) if isinstance(x, Layout))
    return tape.kind(operator, template, result, (operands, tuple(number_mark(given[name]) for name in free)))


def _encoded(item: Any) -> Any:
    if isinstance(item, Layout):
        return Hole.TENSOR
    if isinstance(item, torch.device):
        return Here()
    if isinstance(item, torch.layout | torch.memory_format):
        return TorchName(str(item).removeprefix("torch."))
    if isinstance(item, list | tuple):
        return tuple(map(_encoded, item))
    if not isinstance(item, bool | int | float | str | torch.dtype | None):
        raise Untraceable(f"it passes a {type(item).__name__} to an ATen call")
    return item
