"""Which steps of a program go into the kernel of each of its loops."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum
from math import prod

import torch

from torch_kband.backend.loops.parts import Dataflow
from torch_kband.lift import lifter  # noqa: F401  (it fills the table of rules)
from torch_kband.lift.call import REMAPS, RULES
from torch_kband.region.graph import Ref, Region, Step, TensorSpec

MAX_TERMS = 256  # of a reduction that joins the kernel
MAX_STEPS = 150  # before the loop
_MUCH_REUSE = 32  # entries of the state for each entry that a step reads

_CASTS = frozenset({"_to_copy", "clone", "copy", "flip"})
_RELABELS = frozenset(
    {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "permute", "transpose", "t", "alias", "detach"}
)
_SLICES = frozenset({"slice", "split", "split_with_sizes", "unsafe_split"})
_FACTORIES = frozenset(
    {f"{name}{like}" for name in ("zeros", "ones", "full", "empty") for like in ("", "_like")}
    | {"new_zeros", "new_ones", "new_full", "new_empty", "empty_strided", "scalar_tensor", "arange", "eye", "fill"}
)
_REDUCTIONS = frozenset({"sum", "mean", "amax", "amin", "linalg_vector_norm", "var", "std", "logsumexp"})
_POINTWISE = frozenset({"softplus", "log_sigmoid_forward", "silu", "gelu", "masked_fill", "where", "rsub", "elu"})


class Reach(IntEnum):
    """How much a core takes on one side of its loop."""

    NOTHING = 0
    POINTWISE = 1  # with views, casts and factories
    REDUCTIONS = 2


_ALL, _SOME, _NONE = Reach.REDUCTIONS, Reach.POINTWISE, Reach.NOTHING
_REACHES = ((_ALL, _ALL), (_SOME, _ALL), (_ALL, _SOME), (_SOME, _SOME), (_ALL, _NONE), (_SOME, _NONE), (_NONE, _ALL))


@dataclass(frozen=True)
class Core:
    region: Region
    inputs: list[Ref]  # as the program numbers them
    outputs: list[Ref]
    taken: frozenset[int]  # the loop and the steps after it. Those before it are only copied


def cores(flow: Dataflow, loop: int, taken: Collection[int] = ()) -> list[Core]:
    """From the largest to the bare loop. `taken` holds the steps of the cores of earlier loops."""
    carver = _Carver(flow, loop, taken)
    found, bare = [carver.core(before, after) for before, after in _REACHES], carver.core(_NONE, _NONE)
    unique = {core.region.key: core for core in found if core.region.key != bare.region.key}
    return [*unique.values(), bare]


class _Carver:
    def __init__(self, flow: Dataflow, loop: int, taken: Collection[int]) -> None:
        self.flow, self.loop, self.taken = flow, loop, taken
        self.steps, self.specs = flow.region.steps, flow.region.specs
        own = self.steps[loop].loop
        assert own is not None
        self.length = own.length
        self.state = max((self._elements(ref) for ref in own.carries), default=1)

    def core(self, before: Reach, after: Reach) -> Core:
        flow, behind = self.flow, self._suffix(after)
        members = self._trimmed(behind | self._prefix(behind, before), behind)
        outputs = self._outputs(behind)
        given = {ref for position in members for ref in flow.operands[position] if flow.maker.get(ref) not in members}
        order = (ref for position in flow.leading_to(outputs, given) for ref in flow.operands[position])
        inputs = list(dict.fromkeys(ref for ref in order if ref in given))
        return Core(flow.between(inputs, outputs), inputs, outputs, frozenset(behind))

    def _elements(self, ref: Ref) -> int:
        return prod(self.specs[ref.number].shape)

    def _outputs(self, members: set[int]) -> list[Ref]:
        flow = self.flow
        return [ref for position in sorted(members) for ref in flow.results[position] if flow.readers[ref] - members]

    def _is_possible(self, position: int) -> bool:
        specs = [self.specs[ref.number] for ref in (*self.flow.operands[position], *self.flow.results[position][:1])]
        is_odd = any(x.dtype.is_complex or x.dtype == torch.float64 or 0 in x.shape for x in specs)
        step = self.steps[position]
        return not (is_odd or position in self.taken or step.loop or step.overload == "dtype")

    def _terms(self, position: int) -> int | None:
        """How many terms make one element, if it is a reduction or a batch of matrix-vector products."""
        step, operands = self.steps[position], self.flow.operands[position]
        if step.name in _REDUCTIONS:
            return self._elements(operands[0]) // prod(step.results[0].shape)
        if step.name == "bmm":
            left, right = (self.specs[ref.number] for ref in operands)
            is_shared = any(x.strides[0] == 0 or x.shape[0] == 1 for x in (left, right))
            if left.shape[-1] == 1 or (1 in step.results[0].shape[1:] and not is_shared):
                return left.shape[-1]
        return None

    def _prefix(self, behind: set[int], reach: Reach) -> set[int]:
        flow, members = self.flow, set[int]()
        wanted = {flow.maker.get(ref) for position in behind for ref in flow.operands[position]}
        for position in reversed(flow.live if reach else []):
            if (
                position in wanted
                and position not in behind
                and len(members) < MAX_STEPS
                and self._feeds(position, reach)
            ):
                members.add(position)
                wanted.update(flow.maker.get(ref) for ref in flow.operands[position])
        return members

    def _feeds(self, position: int, reach: Reach) -> bool:
        step = self.steps[position]
        if not self._is_possible(position) or self._is_better_stored(position):
            return False
        if step.name in REMAPS | _CASTS | _FACTORIES or _is_pointwise(step) or (terms := self._terms(position)) == 1:
            return True
        if reach < Reach.REDUCTIONS or terms is None or terms > MAX_TERMS or step.name == "bmm":
            return False
        # One that leaves less than a value for each step runs over time, and would be redone at every step.
        shape = self.specs[self.flow.operands[position][0].number].shape
        return shape[-1:] == (terms,) and (self.length in step.results[0].shape or self.length not in shape)

    def _is_better_stored(self, position: int) -> bool:
        """A copy that lays channels side by side costs one pass. Without it, every program would load across them."""
        if self.steps[position].name != "clone":
            return False
        source, copy = self.specs[self.flow.operands[position][0].number], self.steps[position].results[0]
        is_turned = _innermost(source) not in (None, _innermost(copy)) and self.length in copy.shape[:-1]
        return is_turned and self.state * self.length >= _MUCH_REUSE * prod(copy.shape)

    def _suffix(self, reach: Reach) -> set[int]:
        """The loop and the steps that follow it, up to where the least is stored."""
        flow, members = self.flow, {self.loop}
        best, least = set(members), self._stored(members)
        for position in self._followers(reach) if reach else ():
            members.add(position)
            if (stored := self._stored(members)) <= least:
                best, least = set(members), stored
        for position in sorted(best, reverse=True):  # a view at the end costs nothing outside
            if self.steps[position].name in _RELABELS and best.isdisjoint(flow.readers[flow.results[position][0]]):
                best.remove(position)
        return best

    def _stored(self, members: set[int]) -> int:
        return sum(self.specs[ref.number].stored_bytes for ref in self._outputs(members))

    def _followers(self, reach: Reach) -> Iterator[int]:
        flow, members = self.flow, {self.loop}
        waiting: set[int] = set()  # the steps that follow from this loop or a later one, and stay outside
        reduced: set[int] = set()
        for position in (position for position in flow.live if position > self.loop):
            makers = {flow.maker.get(ref, -1) for ref in flow.operands[position]}
            own = [ref for ref in flow.operands[position] if flow.maker.get(ref) in members]
            if own and makers.isdisjoint(waiting) and self._finishes(position, own, reach):
                sizes = [self._elements(ref) for ref in own if flow.maker[ref] in reduced]
                # A norm spreads its reduction over the channels again, which ties all their programs together.
                if all(size == self._elements(flow.results[position][0]) for size in sizes):
                    members.add(position)
                    if sizes or (self._terms(position) or 1) > 1:
                        reduced.add(position)
                    yield position
                    continue
            if own or self.steps[position].loop or not makers.isdisjoint(waiting):
                waiting.add(position)

    def _finishes(self, position: int, own: list[Ref], reach: Reach) -> bool:
        step, largest = self.steps[position], max(map(self._elements, own))
        if not self._is_possible(position):
            return False
        if step.name in _RELABELS | _CASTS | {"expand"} or _is_pointwise(step):
            return prod(step.results[0].shape) == largest == step.results[0].span
        terms = self._terms(position)
        is_of_states = largest >= self.length * self.state
        return reach == Reach.REDUCTIONS and is_of_states and terms is not None and 1 < terms <= MAX_TERMS

    def _trimmed(self, members: set[int], behind: set[int]) -> set[int]:
        """Without the views of its inputs, so that it is the same wherever they come from."""
        flow = self.flow
        for position in sorted(members - behind):
            step = self.steps[position]
            if step.name in _RELABELS | _SLICES and flow.maker.get(source := flow.operands[position][0]) not in members:
                results = flow.results[position]
                is_alone = step.name in _SLICES or flow.readers[source] & members == {position}
                if is_alone and not any(self.loop in flow.readers[ref] for ref in results):
                    members.remove(position)
        return members


def _innermost(spec: TensorSpec) -> int | None:
    return next((dim for dim, size in enumerate(spec.shape) if size > 1 and spec.strides[dim] == 1), None)


def _is_pointwise(step: Step) -> bool:
    return step.name in RULES and (step.name in _POINTWISE or torch.Tag.pointwise in step.operator.tags)
