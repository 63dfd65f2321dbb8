"""A candidate of a symbolic graph as a function of its free sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.branches import branches_of
from torch_kband.backend.dynamic.forms import Form, values_of
from torch_kband.backend.dynamic.freedom import freedom_of
from torch_kband.backend.dynamic.halves import Outline, SizedHalves
from torch_kband.backend.dynamic.symbols import Expr, Symbol
from torch_kband.backend.extraction import Cut
from torch_kband.backend.ledger import Attempt
from torch_kband.backend.meaning import Detached, narrowed, narrowed_operands, tensor_sources
from torch_kband.backend.operations import Operation
from torch_kband.backend.ops.calls import Modes
from torch_kband.backend.pairs import StaticHalves, operator_of
from torch_kband.backend.regions import Candidate
from torch_kband.backend.report import Cause, Kept
from torch_kband.backend.splice import splice
from torch_kband.kernel.sized import Place
from torch_kband.region.activity import without_gradients
from torch_kband.region.family import FreeSize, Sizes
from torch_kband.region.graph import Region, chained
from torch_kband.region.trace import Untraceable, trace


def replace_symbolic(candidate: Candidate, cut: Cut, static: StaticHalves, attempt: Attempt) -> None:
    """`static` serves if the guards leave no size free. Raises `Kept`."""
    shapes = [symbols.expr_of(size) for x in (*cut.inputs, *cut.members) for size in dynamo.example(x.node).shape]
    numbers = [symbols.expr_of(x) for member in cut.members for x in _numbers(member.node)]
    freedom = freedom_of(candidate, [*shapes, *numbers])
    if any(x >= cut.before for view in cut.views for x in view.reader.all_input_nodes if not dynamo.is_tensor(x)):
        raise Kept(Cause.DYNAMIC_SHAPES, "one of its results is needed before all its sizes are known")
    values: dict[Symbol, Any] = {symbol: symbols.traced_value(symbol) for symbol in freedom.fixed}
    values |= {symbol: symbols.variable(number) for number, symbol in enumerate(freedom.free)}
    branches = branches_of([*shapes, *numbers], values)
    branches.check(numbers)
    if freedom.free:
        outline, carried = _outline(cut, freedom.free, branches.values, [*shapes, *numbers])
        if outline.family().at(tuple(size.traced for size in outline.free)) is None:
            raise Kept(Cause.DYNAMIC_SHAPES, "the layout of a result depends on a stride that changes")
        real_inputs = partial(_with_carriers, static.real_inputs, outline.traced, cut.device)
        halves = SizedHalves(static.ledger, cut.device, outline, real_inputs, static.share)
        gradient = cut.gradient and replace(cut.gradient, forward=outline.traced)
        operator = operator_of(halves, attempt, outline.traced, gradient)
    else:
        operator, carried = operator_of(static, attempt, cut.region, cut.gradient), []
    freedom.guard()
    branches.guard()
    splice(static.ledger.job.module.graph, cut, operator, carried)


def _with_carriers(
    real_inputs: Callable[[], Sequence[torch.Tensor] | None], region: Region, device: torch.device
) -> list[torch.Tensor] | None:
    values = real_inputs()
    return [*values, *(spec.empty(device).zero_() for spec in region.inputs[len(values) :])] if values else None


def _outline(cut: Cut, free: list[Symbol], values: dict[Expr, Any], exprs: list[Expr]) -> tuple[Outline, list[Node]]:
    """With the symbols that are no input's size. A vector of that length brings each to the kernel."""
    inputs, places, carried = [_form(x, values) for x in cut.inputs], list[Place](), list[Node]()
    for symbol in free:
        dims = ((n, dim) for n, x in enumerate(inputs) for dim, size in enumerate(x.shape) if size == values[symbol])
        places.append(next(dims, (len(inputs), 0)))
        if places[-1][0] == len(inputs):
            inputs.append(Form((values[symbol],), (symbols.expr_of(1),), torch.bool))
            carried.append(_node_of(symbol, cut))
    sizes = tuple(FreeSize(*at, symbols.traced_value(x), *symbols.range_of(x)) for at, x in zip(places, free))
    outputs = tuple(replace(_form(x, values), aligned=True) for x in cut.outputs)
    program = _Program.of(cut, tuple(inputs), values)
    rules = tuple(str(x) for expr in exprs if not (x := symbols.substituted(expr, values)).is_polynomial())
    return Outline(sizes, tuple(inputs), outputs, repr(program), program.region_at, rules), carried


def _numbers(node: Node) -> list[Any]:
    own = [x for source in node.all_input_nodes if isinstance(x := dynamo.example(source), dynamo.SYMBOLS)]
    return own + [x for call in node.all_input_nodes if dynamo.is_unpacked(call) for x in _numbers(call)]


def _form(operation: Operation, values: dict[Symbol, Any]) -> Form:
    """A stride that is a symbol of its own is guessed, and a tensor that turns out to differ is copied."""
    assert operation.spec is not None
    form = Form.of(dynamo.example(operation.node), operation.spec.aligned)
    if not all(values.keys() >= stride.free_symbols for stride in form.strides):
        form = Form.like(operation.spec, form.shape)
    return form.replaced(values)


def _node_of(symbol: Symbol, cut: Cut) -> Node:
    if node := symbols.nodes_of_symbols(cut.before.graph).get(symbol):
        return node
    raise Kept(Cause.DYNAMIC_SHAPES, "one of its sizes is no input of the graph")


@dataclass(frozen=True)
class _Member:
    call: Detached
    shape: tuple[Expr, ...]
    operands: tuple[int, ...]
    devices: tuple[torch.device, ...]
    autocasts: dynamo.Autocasts
    is_stopped: bool


@dataclass(frozen=True)
class _Program:
    """It holds no node, so it outlives the graph."""

    inputs: tuple[Form, ...]
    members: tuple[_Member, ...]
    outputs: tuple[int, ...]
    modes: Modes
    allow_tf32: bool
    default_dtype: torch.dtype

    @staticmethod
    def of(cut: Cut, inputs: tuple[Form, ...], values: dict[Symbol, Any]) -> "_Program":
        def number(value: Any) -> Expr:
            expr = symbols.expr_of(value)
            if not any(symbols.expr_of(values[symbol]).free_symbols for symbol in expr.free_symbols):
                return dynamo.concrete(value)  # as Python computed it
            return symbols.substituted(expr, values)

        positions = {x: n for n, x in enumerate(cut.inputs)} | {x: n for n, x in enumerate(cut.members, len(inputs))}
        members = tuple(
            _Member(
                Detached.of(x.node, number),
                Form.of(dynamo.example(x.node)).replaced(values).shape,
                tuple(positions[operand] for operand in x.operands),
                tuple(dynamo.example(source).device for source in tensor_sources(x.node)),
                x.autocasts,
                x in cut.stopped,
            )
            for x in cut.members
        )
        outputs, modes = tuple(positions[x] for x in cut.outputs), Modes.now([cut.device], None)
        return _Program(inputs, members, outputs, modes, cut.region.allow_tf32, torch.get_default_dtype())

    def region_at(self, sizes: Sizes) -> Region:
        inputs, values = [form.at(sizes) for form in self.inputs], values_of(sizes)
        specs, parts = list(inputs), list[tuple[Region, Sequence[int]]]()

        def number(value: Any) -> Any:
            return value if isinstance(value, int | float) else symbols.number_at(value, values)

        for member in self.members:
            function = member.call.function(member.autocasts, number)
            with self.modes.restored():
                traced = trace(function, narrowed_operands([specs[n] for n in member.operands]), member.devices)
            region = traced.region
            specs.append(region.specs[region.outputs[0].number])
            # A slice that meets the end of its tensor gets another shape, and Dynamo's guards rule that out.
            if not traced.faithful or specs[-1].shape != tuple(map(number, member.shape)):
                raise Untraceable("a call does something else at these sizes")
            parts.append((without_gradients(region) if member.is_stopped else region, member.operands))
        return replace(chained(list(map(narrowed, inputs)), parts, self.outputs), allow_tf32=self.allow_tf32)
