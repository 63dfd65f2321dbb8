"""What each input of a region means, read from the graph and from its real values. Names play no part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from torch_kband.measure.defined import DIVISIONS, SORTED_ARGUMENTS, indexings
from torch_kband.region.graph import PRODUCTS, Ref, Region, Step

MASKED = -1e4  # an added value at or below this one stands for minus infinity
WHOLE = 0  # in place of an axis, which is counted from the end

_COPIES = frozenset({"_to_copy", "clone", "repeat", "constant_pad_nd"})
CONTRACTIONS = PRODUCTS | {"sum"}
EXPONENTIALS = frozenset({"exp", "exp2", "_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "logcumsumexp"})
_RANKINGS = frozenset({"topk", "sort", "argmax", "max", "amax"})
SQUASHES = frozenset({"sigmoid", "log_sigmoid_forward", "softplus"})
_ORDERINGS = frozenset(
    {"topk", "sort", "argmax", "argmin", "max", "min", "median", "kthvalue", "mode", "cummax", "cummin"}
    | {"searchsorted", "bucketize"}
)
_OVERWRITES = frozenset({"scatter", "index_put", "index_copy", "put"})


class Kind(Enum):
    DATA = auto()
    LOG_GATE = auto()  # the logarithm of a decay
    GATE = auto()  # a decay itself, from 0 to 1
    GATE_LOGIT = auto()  # of either sign, and squashed into a decay
    MASK = auto()  # true and false, or 1 and 0
    BIAS = auto()  # added to scores, so minus infinity in it masks
    INDEX = auto()
    INTEGER = auto()
    KEY = auto()  # in a loop: a vector or matrix that the state is read with, and that feeds back into it
    STRENGTH = auto()  # in a loop: how much of what was read feeds back, from 0 to 1
    STATE = auto()  # what a loop starts from


GATES = (Kind.LOG_GATE, Kind.GATE, Kind.GATE_LOGIT)
MASKS = (Kind.MASK, Kind.BIAS, Kind.INTEGER)


@dataclass(frozen=True)
class Role:
    kind: Kind
    sign: int = -1  # of a log gate: +1 for a rate that the formula negates
    limit: int = 1  # of an index: the values from 0 up to this one are safe, unless it is `changed`
    summed: bool = True  # of a log gate: False where only an exp suggests it, so it may be any logit
    wraps: bool = False  # of an index: a negative one counts from the end
    logit: bool = False  # it is exponentiated or ranked before any product, so minus infinity in it masks
    changed: bool = False  # of an index: there is arithmetic between it and its use
    distinct: int | None = None  # of an index that overwrites: the axis along which none may repeat
    compared: tuple[float, ...] = ()  # of an index, an integer or a mask: the numbers that it is tested against
    ranked: bool = False  # it is a key to sort or search by, before any sum
    divisor: bool = False  # of an integer: it must not be zero
    multiplied: bool = False  # of an integer: its bits, whatever they are, become an operand of a product
    ascending: bool = False  # it holds the edges for a binary search


def find_roles(region: Region, real: Sequence[torch.Tensor] | None) -> list[Role]:
    flow = Flow(region)
    roles = [_role(flow, number, real[number] if real else None) for number in range(len(region.inputs))]
    return [
        replace(role, logit=_is_logit(flow, n), ranked=_is_ranked(flow, n), ascending=_is_searched(flow, n))
        for n, role in enumerate(roles)
    ]


class Flow:
    """Which steps a tensor's values reach."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.steps: list[tuple[Step, set[int], range]] = []
        self.contracted: set[int] = set()  # results of a product or a sum, and all that is made from them
        count = len(region.inputs)
        for step in region.steps:
            reads, results = {ref.number for ref in step.refs()}, range(count, count + len(step.results))
            self.steps.append((step, reads, results))
            if step.name in CONTRACTIONS or reads & self.contracted:
                self.contracted.update(results)
            count = results.stop

    def follow(self, number: int, through: Callable[[Step, set[int]], bool]) -> tuple[list[Step], set[int]]:
        """The steps that read the tensor, at once or past steps that `through` accepts, and the tensors met."""
        reached, tensors = [], {number}
        for step, reads, results in self.steps:
            if reads & tensors:
                reached.append(step)
                if through(step, reads):
                    tensors.update(results)
        return reached, tensors

    def direct(self, number: int) -> tuple[list[Step], set[int]]:
        return self.follow(number, lambda step, _: moves_only(step))

    def meets_scores(self, step: Step) -> bool:
        return any(ref.number in self.contracted for ref in step.refs())


def moves_only(step: Step) -> bool:
    return step.is_view or step.name in _COPIES


def _role(flow: Flow, number: int, real: torch.Tensor | None) -> Role:
    dtype = flow.region.inputs[number].dtype
    if dtype == torch.bool:
        return Role(Kind.MASK)
    if not dtype.is_floating_point:
        return _integer_role(flow, number)
    values = real.float() if real is not None and real.numel() else torch.zeros(1)
    low, high = values.min().item(), values.max().item()
    users = flow.direct(number)[0]
    tested = any(step.name in ("eq", "ne") or step.results[0].dtype == torch.bool for step in users)
    only_tested = tested and all(moves_only(step) or step.results[0].dtype == torch.bool for step in users)
    if only_tested or (low < high and bool(((values == 0) | (values == 1)).all())):
        return Role(Kind.MASK, compared=_compared(users))
    onward = {step.name for step in flow.follow(number, lambda step, _: step.name not in CONTRACTIONS)[0]}
    if onward & EXPONENTIALS and any(step.name == "add" and flow.meets_scores(step) for step in users):
        return Role(Kind.BIAS)
    gate = _gate_role(flow, number, onward, low, high)
    if gate is not None:
        return gate
    if low <= MASKED and high == 0:
        return Role(Kind.BIAS)
    # A decay that multiplies a state or a distance looks like any other factor, so only its values can tell.
    if any(step.name in ("mul", "pow") and len(set(step.refs())) > 1 for step in users):
        if 0 <= low < high <= 1:
            return Role(Kind.GATE)
        if high < 0 and onward & EXPONENTIALS:
            return Role(Kind.LOG_GATE)
    return Role(Kind.DATA)


def _is_logit(flow: Flow, number: int) -> bool:
    ends = EXPONENTIALS | _RANKINGS
    names = {step.name for step in flow.follow(number, lambda step, _: step.name not in ends | CONTRACTIONS)[0]}
    return bool(names & ends) and names.isdisjoint(CONTRACTIONS)


def _gate_role(flow: Flow, number: int, onward: set[str], low: float, high: float) -> Role | None:
    size = torch.Size(flow.region.inputs[number].shape).numel()

    def stays_a_gate(step: Step, reads: set[int]) -> bool:
        # Past a contraction, or a broadcast against another tensor, the values are scores or a state.
        grows = len(reads) > 1 and torch.Size(step.results[0].shape).numel() > size
        return not (grows or step.name in CONTRACTIONS or flow.meets_scores(step))

    names = [step.name for step in flow.follow(number, stays_a_gate)[0] if not flow.meets_scores(step)]
    accumulated = "cumprod" in names or ("cumsum" in names and bool(onward & EXPONENTIALS))
    # An exponential that goes on into a matrix product is a feature map.
    per_step = bool({"exp", "exp2", "sigmoid"} & set(names)) and PRODUCTS.isdisjoint(names)
    if not (accumulated or per_step):
        return None
    first = next(name for name in names if name in (*SQUASHES, "log", "log2", "cumprod", "cumsum", "exp", "exp2"))
    if first in ("log", "log2", "cumprod"):
        return Role(Kind.GATE)
    if first in SQUASHES or low < 0 < high:
        return Role(Kind.GATE_LOGIT)
    return Role(Kind.LOG_GATE, sign=1 if high > 0 or (low == 0 and "neg" in names) else -1, summed=accumulated)


def _integer_role(flow: Flow, number: int) -> Role:
    def stays_integer(step: Step, _: set[int]) -> bool:
        return not step.results[0].dtype.is_floating_point and step.results[0].dtype != torch.bool

    steps, tensors = flow.follow(number, stays_integer)
    unchanged = flow.direct(number)[1]
    uses = [(step, *use) for step in steps for use in indexings(flow.region, step) if use[0].number in tensors]
    compared = _compared(steps)
    if not uses:
        divisors = [dict(step.arguments).get("other") for step in steps if step.name in DIVISIONS]
        divisor = any(isinstance(ref, Ref) and ref.number in unchanged for ref in divisors)
        return Role(Kind.INTEGER, compared=compared, divisor=divisor, multiplied=_is_multiplied(flow, number, steps))
    distinct = next((_overwritten_axis(flow, step) for step, *_ in uses if _overwrites(flow, step)), None)
    return Role(
        Kind.INDEX,
        limit=max(min(size for _, _, size, _ in uses), 1),
        wraps=all(wraps for _, _, _, wraps in uses),
        changed=any(ref.number not in unchanged for _, ref, _, _ in uses),
        compared=compared,
        distinct=distinct,
    )


def _is_multiplied(flow: Flow, number: int, integer_steps: list[Step]) -> bool:
    """As quantized weights are. A mask of zeros and ones is tested, or meets scores on its way."""
    is_packed = flow.region.inputs[number].dtype.itemsize == 1 or any("shift" in step.name for step in integer_steps)
    reached = flow.follow(number, lambda step, _: step.name not in PRODUCTS)[0]
    is_plain = all(
        x.name in PRODUCTS or not (flow.meets_scores(x) or x.results[0].dtype == torch.bool) for x in reached
    )
    return is_packed and is_plain and any(step.name in PRODUCTS for step in reached)


def _compared(steps: list[Step]) -> tuple[float, ...]:
    """The numbers at which these steps change their behaviour."""
    numbers = [
        value
        for step in steps
        for name, value in step.arguments
        if name in ("min", "max", "ignore_index") or (name == "other" and step.results[0].dtype == torch.bool)
    ]
    return tuple(sorted({x for x in numbers if isinstance(x, int | float) and abs(x) < 2**62}))


def _overwrites(flow: Flow, step: Step) -> bool:
    """Whether it is undefined which value a repeated index leaves."""
    named = dict(step.arguments)
    if step.name not in _OVERWRITES or named.get("accumulate") or named.get("reduce"):
        return False
    source = named.get("src") or named.get("source") or named.get("values")
    if not isinstance(source, Ref) or flow.region.specs[source.number].span <= 1:
        return False
    makers = [maker for maker, _, results in flow.steps if source.number in results]
    return not any(maker.name.startswith(("ones", "zeros", "full", "new_")) for maker in makers)


def _overwritten_axis(flow: Flow, step: Step) -> int:
    shape = flow.region.specs[next(indexings(flow.region, step))[0].number].shape or (1,)
    return dict(step.arguments)["dim"] % len(shape) - len(shape) if step.name == "scatter" else WHOLE


def _is_ranked(flow: Flow, number: int) -> bool:
    whole = not flow.region.inputs[number].dtype.is_floating_point

    def stays_a_key(step: Step, _: set[int]) -> bool:
        dtype = step.results[0].dtype
        return step.name not in CONTRACTIONS and dtype != torch.bool and dtype.is_floating_point != whole

    steps = flow.follow(number, stays_a_key)[0]
    return any(step.name in _ORDERINGS and not flow.meets_scores(step) for step in steps)


def _is_searched(flow: Flow, number: int) -> bool:
    steps, tensors = flow.direct(number)
    searched = [dict(step.arguments).get(name) for step in steps for name in SORTED_ARGUMENTS]
    return any(isinstance(ref, Ref) and ref.number in tensors for ref in searched)
