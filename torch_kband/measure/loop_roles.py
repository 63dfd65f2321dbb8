"""What each input of a loop region means: above all, how it acts on the state on its way to the next step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import torch

from torch_kband.measure.opened import opened
from torch_kband.measure.roles import CONTRACTIONS, EXPONENTIALS, SQUASHES, Flow, Kind, Role, find_roles, moves_only
from torch_kband.region.graph import PRODUCTS, Ref, Region, Step

_SCALINGS = frozenset({"mul", "div", "addcmul", "lerp"})
_LINEAR = _SCALINGS | CONTRACTIONS | {"add", "sub", "rsub", "neg", "where", "masked_fill", "cat", "stack", "roll"}
_EXPS = frozenset({"exp", "exp2", "expm1"})
_BOUNDING = SQUASHES | {"tanh", "hardsigmoid", "_softmax"}
_ENDS = CONTRACTIONS | {"sin", "cos", "linalg_vector_norm"}
_POSITIVE = frozenset({"exp", "exp2", "sigmoid", "softplus", "abs", "relu", "sqrt", "rsqrt", "_softmax"})
_KEEPING_SIGN = frozenset({"clamp", "clamp_min", "clamp_max", "flip", "cumsum", "reciprocal", "masked_fill", "tanh"})


def find_loop_roles(region: Region, real: Sequence[torch.Tensor] | None, time_dims: Sequence[int | None]) -> list[Role]:
    feedback = _Feedback(region)
    roles = find_roles(feedback.flow.region, real)
    for number, (spec, role) in enumerate(zip(region.inputs, roles)):
        if spec.dtype.is_floating_point:
            kind = feedback.kind(number, time_dims[number] is not None)
            roles[number] = replace(
                role, kind=kind or (Kind.MASK if role.kind is Kind.MASK else Kind.DATA), summed=True
            )
    _tell_strengths_from_keys(region, roles, time_dims)
    _orient_log_gates(feedback.flow, roles, real)
    return roles


class _Feedback:
    """The tensors, made without the state, that it meets on its way to the next step."""

    def __init__(self, region: Region) -> None:
        step_of = opened(region)
        self.flow, self._carries = flow, carries = Flow(step_of.region), step_of.carries
        self._stateful = {n for carry in carries for n in flow.follow(carry, lambda step, _: _uses_values(step))[1]}
        self._feeding = set(step_of.updates)
        for _, reads, results in reversed(flow.steps):
            if not self._feeding.isdisjoint(results):
                self._feeding |= reads
        self._decays: set[int] = set()  # they scale the state
        self._offsets: set[int] = set()  # they shift a state that is kept as a logarithm
        self._factors: set[int] = set()  # they read the state, or write back what was read
        unchanged = {number for carry in carries for number in flow.direct(carry)[1]}
        linear = {number for carry in carries for number in flow.follow(carry, lambda step, _: _is_linear(step))[1]}
        read: set[int] = set()
        largest = max((self._size(carry) for carry in carries), default=0)
        for step, reads, results in flow.steps:
            states, others = reads & self._stateful, reads - self._stateful
            if not states or self._feeding.isdisjoint(results):
                continue
            if step.name in CONTRACTIONS or any(n in read for n in states):
                read.update(n for n in results if self._size(n) < largest)
            if step.name in PRODUCTS:
                self._factors |= others & {ref.number for ref in list(step.refs())[-2:]}
            elif step.name in _SCALINGS and states & linear:
                is_summed = any(user.name == "sum" for user in flow.direct(results[0])[0])
                is_factor = states <= read or (is_summed and not self._is_update(results[0], step_of.updates))
                (self._factors if is_factor else self._decays).update(self._scales(step))
            elif step.name in ("add", "sub") and states <= unchanged and self._is_exponentiated(results[0]):
                self._offsets |= others
        for step, reads, results in flow.steps:
            if step.name == "diag_embed" and self._factors & flow.follow(results[0], lambda x, _: _is_linear(x))[1]:
                self._decays |= reads - self._stateful

    def kind(self, number: int, has_time: bool) -> Kind | None:
        def goes_on(step: Step, reads: set[int]) -> bool:
            is_number = step.results[0].dtype.is_floating_point
            ends = step.name in _ENDS and not self._is_outer_product(step)
            return is_number and _uses_values(step) and not ends and not reads & self._stateful

        def reach(barred: frozenset[str]) -> set[int]:
            return self.flow.follow(number, lambda step, reads: goes_on(step, reads) and step.name not in barred)[1]

        anyhow, plainly = reach(frozenset()), reach(_EXPS | _BOUNDING)
        if plainly & self._carries and not has_time:
            return Kind.STATE
        is_logged = any(step.name in ("log", "log2") and reads & plainly for step, reads, _ in self.flow.steps)
        if is_logged and anyhow & (self._decays | self._offsets):
            return Kind.GATE
        if plainly & self._offsets:
            return Kind.LOG_GATE
        if plainly & self._decays:
            return Kind.GATE
        if not anyhow & self._offsets and self._exps_before(number, reach(_BOUNDING)) == 1:
            return Kind.LOG_GATE
        if anyhow & (self._decays | self._offsets):
            return Kind.GATE_LOGIT
        return Kind.KEY if plainly & self._factors else None

    def _exps_before(self, number: int, tensors: set[int]) -> int | None:
        """The most exponentials between an input and a factor of the state, by way of these tensors."""
        counts = {number: 0}
        for step, reads, results in self.flow.steps:
            if results[0] in tensors and (earlier := [counts[n] for n in reads if n in counts]):
                counts.update(dict.fromkeys(results, max(earlier) + (step.name in _EXPS)))
        return max((counts[n] for n in (self._decays | self._factors) & counts.keys()), default=None)

    def _scales(self, step: Step) -> set[int]:
        named = dict(step.arguments)
        names = {"addcmul": ("tensor1", "tensor2"), "lerp": ("weight",)}.get(step.name, ("self", "other"))
        numbers = {named[name].number for name in names if isinstance(named[name], Ref)}
        return numbers - self._stateful if step.name == "lerp" or numbers & self._stateful else set()

    def _is_update(self, number: int, updates: frozenset[int]) -> bool:
        """Whether it becomes the next state without being summed."""
        return not updates.isdisjoint(self.flow.follow(number, lambda step, _: step.name not in CONTRACTIONS)[1])

    def _is_exponentiated(self, number: int) -> bool:
        steps = self.flow.follow(number, lambda step, _: moves_only(step) or step.name in ("add", "sub"))[0]
        return any(step.name in EXPONENTIALS or step.name == "logaddexp" for step in steps)

    def _is_outer_product(self, step: Step) -> bool:
        return step.name in PRODUCTS and self.flow.region.specs[list(step.refs())[-2].number].shape[-1] == 1

    def _size(self, number: int) -> int:
        return prod(self.flow.region.specs[number].shape)


def _uses_values(step: Step) -> bool:
    return not (step.name.endswith("_like") or step.name.startswith("new_"))


def _is_linear(step: Step) -> bool:
    return moves_only(step) or step.name in _LINEAR


def _tell_strengths_from_keys(region: Region, roles: list[Role], time_dims: Sequence[int | None]) -> None:
    """Of the factors that change with time, those with the most elements are the keys."""
    sizes = {
        number: prod(spec.shape) // spec.shape[dim]
        for number, (spec, role, dim) in enumerate(zip(region.inputs, roles, time_dims))
        if role.kind is Kind.KEY and dim is not None
    }
    for number, size in sizes.items():
        if size == 1 or size < max(sizes.values()):
            roles[number] = replace(roles[number], kind=Kind.STRENGTH)


def _orient_log_gates(flow: Flow, roles: list[Role], real: Sequence[torch.Tensor] | None) -> None:
    """Gives each the sign at which it decays, together with the others."""
    seen = {n: _sign_of(real[n]) if real else 0 for n, role in enumerate(roles) if role.kind is Kind.LOG_GATE}
    signs = {number: sign or 1 for number, sign in seen.items()}
    for number in sorted(seen, key=lambda number: abs(seen[number])):
        steps = flow.follow(number, lambda step, _: step.name not in _EXPS)[0]
        exponent = next((next(step.refs()).number for step in steps if step.name in _EXPS), -1)
        sign = _signs(flow, signs).get(exponent, 0)
        if sign > 0 or (sign == 0 and not seen[number]):
            signs[number] *= -1
        roles[number] = replace(roles[number], sign=signs[number])


def _sign_of(values: torch.Tensor) -> int:
    return int(bool((values.float() > 0).any())) - int(bool((values.float() < 0).any()))


def _signs(flow: Flow, given: Mapping[int, int]) -> dict[int, int]:
    """Of every tensor: 1, -1, or 0 where it is not known."""
    signs = dict(given)
    for step, _, results in flow.steps:
        named = dict(step.arguments)
        first, second = (
            signs.get(x.number, 0) if isinstance(x, Ref) else (x > 0) - (x < 0) if isinstance(x, int | float) else 0
            for x in (named.get("self"), named.get("other"))
        )
        rules = {"neg": -first, "mul": first * second, "div": first * second, "log_sigmoid_forward": -1}
        rules |= {"add": first * (first == second), "sub": first * (first == -second)}
        rules |= {"rsub": second * (first == -second), "pow": 1 if named.get("exponent") == 2 else 0}
        is_kept = moves_only(step) or step.name in _KEEPING_SIGN
        signs.update(dict.fromkeys(results, rules.get(step.name, 1 if step.name in _POSITIVE else first * is_kept)))
    return signs
