"""What happens when Dynamo meets a call of a marked function: it becomes one node, or is traced as usual."""

import inspect
import linecache
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic.operands import Operands, Studies
from torch_kband.backend.dynamic.recordings import Recordings
from torch_kband.backend.ops import bodies, opaque
from torch_kband.backend.ops.calls import ORIGINAL, TWIN, Call, Layout, Modes, Output, layout_of
from torch_kband.backend.ops.frames import Frame, Operand, RestartAnalysis, comptime
from torch_kband.backend.ops.promises import promise_of
from torch_kband.backend.ops.reads import Checklist, Path, Reads, Unfollowable
from torch_kband.backend.ops.rehearsal import check_original, gradient_flow, real_layout
from torch_kband.backend.ops.sandbox import SideEffect
from torch_kband.backend.report import Cause, Kept
from torch_kband.region.graph import Loop, Region
from torch_kband.region.rolling import rolled
from torch_kband.region.trace import Untraceable
from torch_kband.settings import read_settings
from torch_kband.warning import KbandWarning

__all__ = ["at_marked_call", "comptime"]

_RESTART_SECONDS = 0.2  # a trace that is younger starts again at once when it meets a new tensor
_REMEMBERED = 64  # calls of each function


@dataclass(frozen=True)
class _Outcome:
    """It serves every call for which its reads and its circumstances are the same, as in equal layers."""

    call: Call
    circumstances: Any
    layout: Layout
    operator: Any = None  # None where there is no long loop
    detached: frozenset[int] = frozenset()  # the leaves of the result that must get no gradient
    is_twin: bool = False
    check: bodies.Verify | None = None  # of a twin, at the traced sizes
    loops: tuple[Loop, ...] = ()
    studies: Studies = field(default_factory=Studies)  # with free sizes
    freed: dict[Recordings, "_Outcome"] = field(default_factory=dict)


class _NewTensor(Unfollowable):
    pass


_outcomes: dict[str, deque[_Outcome]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))


def at_marked_call(context: Any) -> None:
    frame = Frame(context)
    if not frame.is_for_kband:
        return
    line = "unknown line"
    try:
        line = _line_of(frame.function())
        _capture(frame, line)
    except RestartAnalysis:
        raise
    except Kept as kept:
        warnings.warn(f"kband: the function at {line} {kept}", KbandWarning, stacklevel=1)
        bodies.decline(line, kept)
    except (Unfollowable, Exception) as error:
        reason = str(error) if isinstance(error, Unfollowable | Untraceable) else f"{type(error).__name__}: {error}"
        bodies.decline(line, Kept(Cause.NOT_LIFTED, f"Dynamo traces this op as if unmarked, because {reason}"))


def _line_of(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is None:
        return "unknown line"
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    skipped = next((n for n, text in enumerate(lines) if "def " in text or "lambda" in text), 0)
    return str(dynamo.Line(code.co_filename, code.co_firstlineno + skipped, "".join(lines[skipped:][:1]).strip()))


def _capture(frame: Frame, line: str) -> None:
    root = frame.root()
    if not (frame.may_use_gpu() or read_settings(None, frame.options)[0].takes_cpu_tensors):
        return  # no kernel can come of it, so Inductor is to see it all
    outcome = next((known for known in _outcomes[line] if _serves(known, frame, root)), None)
    if outcome is None:
        outcome = _study(frame, root, line, TWIN if root[1] is not None else ORIGINAL)
        outcome.call.reads.close()
        _outcomes[line].appendleft(outcome)
    reads = outcome.call.reads
    values = reads.read_again(root)
    operands = _operands(frame, reads, values)[0] if values else []
    is_general = not outcome.is_twin or (outcome.operator is not None and promise_of(root[1]).any_length)
    may_be_free = is_general and any(dynamo.is_symbolic(x.node) for x in operands)
    if outcome.operator is None and not (outcome.is_twin or may_be_free):
        return  # Inductor fuses it, and kband's other finders see it
    if values is None:
        raise Unfollowable("what it reads changes from one read to the next")
    if outcome.operator is not None or outcome.is_twin:
        frame.check_unchanged(values)
    check = partial(frame.check_unchanged, values)
    sizes = Operands(outcome.call, operands, frame.numbers, list(outcome.loops)) if may_be_free else None
    if recordings := sizes and sizes.freed(outcome.studies, check):
        outcome = outcome.freed.get(recordings) or outcome.freed.setdefault(
            recordings, _freed(outcome, recordings, line)
        )
    elif outcome.operator is not None:
        frame.specialise(operands, [loop.length for loop in outcome.loops])
    elif not outcome.is_twin:
        return
    for anchor in filter(reads.found.__contains__, frame.anchors):
        frame.guard(anchor, Checklist(reads, anchor).holds, f"what the op at {line} reads is unchanged")
    if outcome.operator is None:
        frame.trace_twin()
    else:
        frame.call(outcome.operator, operands, partial(_assemble, frame, outcome))


def _freed(outcome: _Outcome, recordings: Recordings, line: str) -> _Outcome:
    operator = recordings.operator()
    bodies.register(operator, bodies.Body(recordings.run, line, outcome.check, is_marked=True, recordings=recordings))
    return replace(outcome, layout=recordings.layout, operator=operator, detached=recordings.flow[2])


def _assemble(frame: Frame, outcome: _Outcome, results: list[Any]) -> Any:
    leaves = list(outcome.layout.leaves)
    for position, leaf in enumerate(outcome.layout.leaves):
        if isinstance(leaf, Output):
            tensor = results[leaf.number]
            tensor = frame.method(tensor, "as_strided", *leaf.view) if leaf.view else tensor
            leaves[position] = frame.method(tensor, "detach") if position in outcome.detached else tensor
    return tree_unflatten(leaves, outcome.layout.tree)


def _operands(frame: Frame, reads: Reads, values: dict[Path, Any]) -> tuple[list[Operand], dict[Path, int]]:
    """The distinct tensors that were read, and which of them stands at each path."""
    found = {path: frame.operand(path, values) for path in reads.tensors}
    distinct = {id(operand.example): operand for operand in found.values()}
    numbers = {key: number for number, key in enumerate(distinct)}
    return list(distinct.values()), {path: numbers[id(operand.example)] for path, operand in found.items()}


def _circumstances(frame: Frame, operands: Sequence[Operand], slots: dict[Path, int]) -> Any:
    tensors = [(x.spec, x.example.device, x.example.requires_grad) for x in operands]
    settings = torch.is_grad_enabled(), torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision
    return slots, tensors, _modes(frame, operands), settings, list(frame.anchors)


def _modes(frame: Frame, operands: Sequence[Operand]) -> Modes:
    return Modes.now([x.example.device for x in operands], frame.default_device())


def _serves(outcome: _Outcome, frame: Frame, root: Any) -> bool:
    reads = outcome.call.reads
    values = reads.read_again(root)
    return values is not None and _circumstances(frame, *_operands(frame, reads, values)) == outcome.circumstances


def _study(frame: Frame, root: Any, line: str, which: Path) -> _Outcome:
    reads = Reads(root)
    for path in (TWIN, *frame.argument_tensors):
        reads.at(path)
    call = Call(reads, Modes((), None), compiled=which)
    if which == TWIN:
        _follow_original(frame, call)
        if promise_of(root[1]).any_length:  # at another length it may read what it did not read here
            reads.pin(ORIGINAL)
            call.live[ORIGINAL] = reads.pinned[ORIGINAL]
    program, layout, operands = _discover(frame, call, which)
    needs_gradients = torch.is_grad_enabled() and any(x.example.requires_grad for x in operands)
    if layout.has_views and (program.loops or which == TWIN):
        layout = replace(real_layout(call, which, operands), specs=layout.specs)
    outcome = _Outcome(call, _circumstances(frame, operands, call.slots), layout, is_twin=which == TWIN)
    devices = [x.example.device for x in operands]

    def flat(function: Path, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return layout.pick(call.run(function, tensors))

    verify = None
    if which == TWIN:
        from torch_kband.backend.ops.twins import TwinGradients, verify_twin  # it loads the gate

        check_original(call, layout, operands)
        original, active = partial(flat, ORIGINAL), [n for n, x in enumerate(operands) if x.example.requires_grad]
        both = (
            TwinGradients(partial(flat, TWIN), original, program.inputs, devices, active) if needs_gradients else None
        )
        names = promise_of(root[1]).real
        kept = {n: reads.real[path].detach() for path, n in call.slots.items() if path[-1] in names}
        verify = partial(verify_twin, program, original, devices, lambda: kept | call.live_tensors(), gradients=both)
        if not program.loops:
            verify([x.real for x in operands])
    _pin_shared(frame, reads)
    if not program.loops or not operands or not layout.specs:
        return outcome

    signature = opaque.Signature(program.inputs, layout.specs, layout.devices)
    if needs_gradients:
        differentiable, reached, detached = gradient_flow(call, layout, operands)
        signature = replace(signature, differentiable=differentiable, reached=reached)
        outcome = replace(outcome, detached=detached)
    operator = opaque.define(partial(flat, ORIGINAL), signature, program.key)
    check = verify and (lambda args, _: verify([None if dynamo.is_fake(x) else x for x in args]))
    bodies.register(operator, bodies.Body(partial(flat, which), line, check, program, is_marked=True))
    return replace(outcome, operator=operator, check=check, loops=tuple(program.loops))


def _discover(frame: Frame, call: Call, which: Path) -> tuple[Region, Layout, list[Operand]]:
    """Traces the function, again whenever it turns out to read more tensors."""
    reads, layouts, started = call.reads, [], 0.0

    def absent(path: Path) -> torch.Tensor:
        if time.monotonic() - started < _RESTART_SECONDS:
            raise _NewTensor
        real = reads.real[path]
        return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        result = call.run(which, tensors, absent)
        layouts.append(layout_of(result, tensors))
        return layouts[-1].pick(result)

    while True:
        operands, call.slots = _operands(frame, reads, reads.real)
        call.modes, started = _modes(frame, operands), time.monotonic()
        try:
            program = rolled(flat, [x.spec for x in operands], [x.example.device for x in operands])
        except (Untraceable, Unfollowable):
            if len(reads.tensors) == len(call.slots):
                raise
        if len(reads.tensors) == len(call.slots):
            return program, layouts[-1], operands


def _follow_original(frame: Frame, call: Call) -> None:
    """As far as that is possible: it may launch a Triton kernel, say. What it reads up to there is guarded."""
    try:
        _discover(frame, call, ORIGINAL)
    except SideEffect:
        raise
    except (Untraceable, Unfollowable):
        for anchor in frame.anchors:
            call.reads.pin(anchor)
            call.live[anchor] = call.reads.pinned[anchor]


def _pin_shared(frame: Frame, reads: Reads) -> None:
    """Each object of the root has a guard of its own, which cannot compare what it finds with another's."""
    for path, first in list(reads.first.items()):
        if frame.anchor_of(path) != frame.anchor_of(first):
            reads.pin(path)
            reads.pin(first)
