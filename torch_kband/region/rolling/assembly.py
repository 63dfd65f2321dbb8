"""Writes out, as a region, the values that the outputs need."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_kband.region.graph import Here, Loop, Ref, Region, Step, TensorSpec, TorchName
from torch_kband.region.rolling.body import Body
from torch_kband.region.rolling.first_steps import initial_value, whole_column
from torch_kband.region.rolling.ghosts import Layout, Layouts
from torch_kband.region.rolling.memory import Place
from torch_kband.region.rolling.numbers import as_tensor, with_tensors
from torch_kband.region.rolling.recorder import Recorder
from torch_kband.region.rolling.results import Result, Results
from torch_kband.region.rolling.values import Value, may_overlap
from torch_kband.region.run import call_arguments, step_operator
from torch_kband.region.trace import Untraceable

MAX_STEPS = 10_000  # outside loops


class TooLong(Untraceable):
    pass


def _in_order(roots: Iterable[Value], needs: Callable[[Value], Sequence[Value]], seen: set[Value]) -> list[Value]:
    """Each value not yet seen, after those that it needs."""
    order, pending = [], [(root, False) for root in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            if len(seen) > MAX_STEPS:
                raise TooLong(f"more than {MAX_STEPS:,} of its ATen calls are in no regular loop")
            pending += [(value, True), *((x, False) for x in reversed(needs(value)))]
    return order


def _in_place_of(old: Value, new: Value) -> Value:
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise Untraceable(f"aten.{old.kind.name} gives another shape or dtype on a loop's rows")
    return new


class _Writer:
    """Steps, with the strides that they give when the region runs."""

    def __init__(self, layouts: Layouts, device: torch.device, inputs: dict[Value, TensorSpec]) -> None:
        self.layouts, self.device = layouts, device
        self.inputs, self.specs, self.steps = tuple(inputs.values()), list(inputs.values()), list[Step]()
        self.refs = {value: Ref(number) for number, value in enumerate(inputs)}
        self.bases = list(range(len(inputs)))  # the tensor whose memory each one may share
        self._known: dict[Any, list[tuple[Layout, int]]] = {}

    def add(self, step: Step, base: Ref | None = None) -> Ref:
        first = len(self.specs)
        self.steps.append(step)
        self.specs += step.results
        self.bases += [self.bases[base.number] if base else n for n in range(first, len(self.specs))]
        return Ref(first)

    def call(self, name: str, overload: str = "default", /, **named: Any) -> Ref:
        step = Step(name, overload, tuple(named.items()), ())
        args, kwargs = call_arguments(step, self._layout, self.device)
        key = (name, overload, repr((args, kwargs)))
        if key not in self._known:
            try:
                self._known[key] = self.layouts.results(step_operator(step), args, kwargs)
            except (RuntimeError, ValueError) as error:
                raise Untraceable(f"aten.{name} does not run with other strides: {error}") from error
        base = named["self"] if step.operator.is_view else None
        aligned = self.specs[base.number].aligned if base else True
        results = tuple(
            TensorSpec(x.shape, x.strides, x.dtype, aligned and offset * x.dtype.itemsize % 16 == 0)
            for x, offset in self._known[key]
        )
        return self.add(replace(step, results=results), base)

    def _layout(self, ref: Ref) -> Layout:
        spec = self.specs[ref.number]
        return self.layouts.of(spec.shape, spec.strides, spec.dtype, self.device)

    def write(self, value: Value) -> None:
        def encoded(item: Any) -> Any:
            return self.refs[item] if isinstance(item, Value) else item

        named: dict[str, Any] = {
            k: tuple(map(encoded, x)) if isinstance(x, tuple) else encoded(x) for k, x in value.arguments().items()
        }
        if value.kind.name == "part":
            ref = Ref(named["self"].number + named["number"])
        else:
            ref = self.call(*value.kind.operator.__name__.split("."), **named)
        spec, self.refs[value] = self.specs[ref.number], ref
        if (spec.shape, spec.dtype) != (value.shape, value.dtype):
            raise Untraceable(f"aten.{value.kind.name} gives another shape or dtype when it runs alone")

    def laid_out(self, ref: Ref, layout: Layout) -> Ref:
        """A copy with these strides."""
        shape, strides, dtype = layout.shape, layout.strides, layout.dtype
        if strides == TensorSpec.contiguous(shape, dtype).strides:
            return self.call("clone", self=ref, memory_format=TorchName("contiguous_format"))
        stored = tuple(size if stride else min(size, 1) for size, stride in zip(shape, strides))
        if may_overlap(stored, strides):
            raise Untraceable("it returns a view whose elements overlap")
        for dim in (dim for dim, size in enumerate(shape) if size != stored[dim]):
            ref = self.call("slice", "Tensor", self=ref, dim=dim, start=0, end=1, step=1)
        empty = self.call("empty_strided", size=stored, stride=strides, dtype=dtype, device=Here())
        ref = self.call("copy", self=empty, src=ref, non_blocking=False)
        return ref if stored == shape else self.call("expand", self=ref, size=shape)

    def region(self, outputs: Iterable[Ref], allow_tf32: bool) -> Region:
        return Region(self.inputs, tuple(self.steps), tuple(outputs), allow_tf32)


class _Demand:
    """The part of a body that is needed."""

    def __init__(self) -> None:
        self.results: dict[Value, Result] = {}
        self.seen: set[Value] = set()
        self.inputs: dict[Value, Value] = {}  # a leaf of the body, and what it is outside


class Assembly:
    def __init__(self, recorder: Recorder, bodies: Sequence[Body], device: torch.device, allow_tf32: bool) -> None:
        self.recorder, self.tape, self.device, self.allow_tf32 = recorder, recorder.tape, device, allow_tf32
        self.results = Results(self.tape, bodies)
        self.written: list[Body] = []
        self._demands = {body: _Demand() for body in bodies}
        self._replaced: dict[Value, Value] = {}

    def region(self, specs: Sequence[TensorSpec]) -> Region:
        inputs, outputs = self.recorder.inputs, self.recorder.outputs
        roots = [value for value, _ in outputs]
        _in_order(roots, self._needs, set())  # first, to learn all that each loop must make
        writer = _Writer(self.recorder.layouts, self.device, {x.value: spec for x, spec in zip(inputs, specs)})
        for value in _in_order(roots, self._needs, set(writer.refs)):
            if value in self.results.meanings:
                if value not in writer.refs:
                    self._write_loop(writer, self.results.meanings[value].body)
            elif self._replaced[value] is value:
                writer.write(value)
            else:
                writer.refs[value] = writer.refs[self._replaced[value]]
        owners = {number: place.memory for number, place in enumerate(inputs)}
        refs: dict[Place, Ref] = {}
        for value, place in outputs:
            ref = writer.refs[value]
            # Equal values are one on the tape, but a clone must not come back as what it was cloned from.
            is_own = owners.setdefault(writer.bases[ref.number], place.memory) is place.memory
            if place not in refs:
                fits = is_own and writer.specs[ref.number].strides == place.layout.strides
                refs[place] = ref if fits else writer.laid_out(ref, place.layout)
        return writer.region((refs[place] for _, place in outputs), self.allow_tf32)

    def _needs(self, value: Value) -> Sequence[Value]:
        if result := self.results.meanings.get(value):
            body, demand = result.body, self._demands[result.body]
            demand.results[value] = result
            live = _in_order(
                [result.value], lambda x: [body.updates[x]] if x in body.updates else x.sources, demand.seen
            )
            demand.inputs |= {x: self._outside(body, x) for x in live if x.kind.name == "leaf"}
            return list(demand.inputs.values())
        if value not in self._replaced:
            self._replaced[value] = _in_place_of(value, self.results.replacement(value))
        return value.operands if self._replaced[value] is value else [self._replaced[value]]

    def _outside(self, body: Body, leaf: Value) -> Value:
        if leaf in body.shared:
            return body.shared[leaf]
        if leaf in body.initial:
            return initial_value(body, leaf)
        if leaf in body.sequences:
            return self.results.stacked(whole_column(body, leaf))
        return as_tensor(self.tape, whole_column(body, leaf), leaf.dtype)

    def _write_loop(self, writer: _Writer, body: Body) -> None:
        demand = self._demands[body]
        outside = {leaf: writer.refs[value] for leaf, value in demand.inputs.items()}
        updates = {leaf: body.updates[leaf] for leaf in outside if leaf in body.updates}
        lasts = {leaf: leaf for leaf in updates}
        for result in demand.results.values():
            if not result.is_rows and result.value not in lasts:  # carried only to get out
                own = result.value
                lasts[own] = carry = Value(own.kind)
                outside[carry] = writer.call("full", size=own.shape, fill_value=0, dtype=own.dtype, device=Here())
                updates[carry] = own
        shared = [leaf for leaf in outside if leaf in body.shared]
        sequences = [leaf for leaf in outside if leaf not in updates and leaf not in body.shared]
        rows = [result.value for result in demand.results.values() if result.is_rows]
        inner = self._body_region([*updates, *sequences, *shared], [*updates.values(), *rows])
        carried, stepped, fixed = (tuple(outside[leaf] for leaf in group) for group in (updates, sequences, shared))
        first = writer.add(Loop(inner, carried, stepped, fixed, body.steps).step).number
        for value, (_, own, is_rows) in demand.results.items():
            writer.refs[value] = Ref(
                first + (len(updates) + rows.index(own) if is_rows else [*updates].index(lasts[own]))
            )
        self.written.append(body)

    def _body_region(self, leaves: list[Value], outputs: list[Value]) -> Region:
        specs = {leaf: TensorSpec.contiguous(leaf.shape, leaf.dtype) for leaf in leaves}
        writer, rewritten = _Writer(self.recorder.layouts, self.device, specs), dict[Value, Value]()

        def needs(value: Value) -> Sequence[Value]:
            new = rewritten[value] = with_tensors(self.tape, value)
            return value.operands if new is value else [new]

        for value in _in_order(outputs, needs, set(leaves)):
            if rewritten[value] is value:
                writer.write(value)
            else:
                writer.refs[value] = writer.refs[rewritten[value]]
        return writer.region((writer.refs[value] for value in outputs), self.allow_tf32)
