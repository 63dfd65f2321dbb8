"""Running a loop a block of steps at a time. On a GPU one block is captured as a CUDA graph, and replayed."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from torch_kband.measure.footprint import BLOCK_STEPS
from torch_kband.region.graph import PRODUCTS, Loop, Step
from torch_kband.region.run import Function, in_turn, pulled_back

Tensors = list[torch.Tensor]
Call = Callable[[], Tensors]

SHORT = 4 * BLOCK_STEPS  # capturing a block costs about as much as running three
# A capture that fails can leave the allocator unusable, so only steps that are known to be plain launches are tried.
_NOT_POINTWISE = (
    "_fused_rms_norm _log_softmax _softmax _thnn_fused_lstm_cell _to_copy "
    "all amax amin any arange argmax argmin cat clone constant_pad_nd copy cumprod "
    "cumsum diag_embed elu eye fill flip floor_divide full full_like gelu glu hardtanh leaky_relu linalg_cross "
    "linalg_vector_norm log_sigmoid_forward logsumexp masked_fill max mean min native_layer_norm new_full new_ones "
    "new_zeros ones ones_like prod repeat roll rsub scalar_tensor select_scatter silu slice_scatter softplus stack std "
    "sum tril triu unsafe_split var var_mean where zeros zeros_like"
)
_LAUNCHES = PRODUCTS | frozenset(_NOT_POINTWISE.split())


@dataclass(frozen=True)
class Stepping:
    loop: Loop
    body: Function
    may_capture: bool  # `body` does nothing but call the steps' operators
    manner: Hashable = None  # equal where `body` runs equal steps alike. None if that cannot be told


class _Block:
    """A function of tensors that stay in place, since a graph holds their addresses."""

    def __init__(self, stepping: Stepping, function: Callable[[Tensors], Tensors], arguments: Tensors) -> None:
        self.arguments = [*map(_copy, arguments)]
        plain, on_gpu = partial(function, self.arguments), bool(arguments) and all(x.is_cuda for x in arguments)
        may_capture = on_gpu and stepping.may_capture and all(map(_only_launches, stepping.loop.body.steps))
        self._call = (_captured(plain) if may_capture else None) or plain

    def __call__(self, leading: Tensors) -> Tensors:
        """The other arguments stay as they are. The next call may overwrite the results."""
        _assign(self.arguments, leading)
        return self._call()


_kept: list[dict[Hashable, _Block]] = []


@contextmanager
def reusing_blocks() -> Iterator[None]:
    """Meanwhile a block is captured once for all draws and lengths, and keeps its memory."""
    _kept.append({})
    try:
        yield
    finally:
        _kept.pop()


def in_blocks(stepping: Stepping, tensors: Sequence[torch.Tensor]) -> Tensors:
    """As `in_turn`."""
    if stepping.loop.length < SHORT:
        return in_turn(stepping.loop, stepping.body, tensors)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(_Recomputed.apply(stepping, *tensors))
    return _forward(stepping, tensors, lambda carries: None)


class _Recomputed(torch.autograd.Function):
    """Only the carries at the start of each block are saved."""

    @staticmethod
    def forward(ctx: Any, stepping: Stepping, *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.stepping, ctx.starts = stepping, []
        return tuple(_forward(stepping, tensors, lambda carries: ctx.starts.append([*map(_copy, carries)])))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        stepping, tensors, needed = ctx.stepping, [x.detach() for x in ctx.saved_tensors], ctx.needs_input_grad[1:]
        loop = stepping.loop
        count, fixed = len(loop.carries), len(loop.carries) + len(loop.sequences)
        carried = [n for n in range(count) if tensors[n].is_floating_point()]
        wanted = (*carried, *(n for n in range(count, len(tensors)) if needed[n]))
        totals = {n: torch.zeros_like(tensors[n]) for n in wanted}
        totals |= {n: x.clone() for n in carried if (x := cotangents[n]) is not None}
        rows = {n: x for n, x in enumerate(cotangents) if n >= count and x is not None}
        given, shared = (*rows, *carried), tensors[fixed:]

        def changing(start: int) -> Tensors:
            sequences, seeds = (
                [x[start : start + BLOCK_STEPS] for x in xs] for xs in (tensors[count:fixed], rows.values())
            )
            return [*seeds, *(totals[n] for n in carried), *ctx.starts[start // BLOCK_STEPS], *sequences]

        pull = partial(_pull, stepping, wanted, given)
        block = _block(stepping, (wanted, given), partial(pull, BLOCK_STEPS), [*changing(0), *shared])
        for start in reversed(range(0, loop.length, BLOCK_STEPS)):
            steps, arguments = min(BLOCK_STEPS, loop.length - start), changing(start)
            for n, found in zip(wanted, block(arguments) if steps == BLOCK_STEPS else pull(steps, arguments + shared)):
                if n >= fixed:
                    totals[n] += found
                else:
                    (totals[n] if n < count else totals[n][start : start + steps]).copy_(found)
        return None, *(totals[n] if needed[n] else None for n in range(len(tensors)))


def _forward(stepping: Stepping, tensors: Sequence[torch.Tensor], at_each_start: Callable[[Tensors], None]) -> Tensors:
    loop = stepping.loop
    count, fixed = len(loop.carries), len(loop.carries) + len(loop.sequences)
    carries, sequences, shared = list(tensors[:count]), tensors[count:fixed], list(tensors[fixed:])
    first = [*carries, *(x[:BLOCK_STEPS] for x in sequences), *shared]
    block, rows = _block(stepping, "forward", partial(_advance, stepping, BLOCK_STEPS), first), Tensors()
    for start in range(0, loop.length, BLOCK_STEPS):
        at_each_start(carries)
        steps = min(BLOCK_STEPS, loop.length - start)
        arguments = [*carries, *(x[start : start + steps] for x in sequences)]
        results = block(arguments) if steps == BLOCK_STEPS else _advance(stepping, steps, arguments + shared)
        carries = results[:count]
        rows = rows or [x.new_empty(loop.length, *x.shape[1:]) for x in results[count:]]
        _assign([x[start : start + steps] for x in rows], results[count:])
    return [*map(_copy, carries), *rows]


def _advance(stepping: Stepping, steps: int, operands: Tensors) -> Tensors:
    count, results = len(stepping.loop.carries), in_turn(replace(stepping.loop, length=steps), stepping.body, operands)
    return [*map(_copy, results[:count]), *results[count:]]  # a carry may be a view of another, or of a sequence


def _pull(stepping: Stepping, wanted: Sequence[int], given: Sequence[int], steps: int, tensors: Tensors) -> Tensors:
    """From the cotangents of the `given` results, and then the loop's operands."""
    function = partial(in_turn, replace(stepping.loop, length=steps), stepping.body)
    return [*map(_copy, pulled_back(function, tensors[len(given) :], wanted, dict(zip(given, tensors))))]


def _block(stepping: Stepping, job: Hashable, function: Callable[[Tensors], Tensors], arguments: Tensors) -> _Block:
    if not _kept or stepping.manner is None:
        return _Block(stepping, function, arguments)
    loop, kept = stepping.loop, _kept[-1]
    layout = len(loop.carries), len(loop.sequences), *((x.dtype, x.device) for x in arguments)
    key = loop.body.key, layout, job, stepping.manner, torch.get_float32_matmul_precision()
    if key in kept:
        _assign(kept[key].arguments, arguments)
    else:
        kept[key] = _Block(stepping, function, arguments)
    return kept[key]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _assign(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def _only_launches(step: Step) -> bool:
    return step.is_view or step.name in _LAUNCHES or torch.Tag.pointwise in step.operator.tags


def _captured(block: Call) -> Call | None:
    """None unless a replay gives what a plain call does. Each replay overwrites the results of the one before."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # nothing else frees the memory of past graphs, and a capture cannot
    try:
        with torch.cuda.stream(stream):
            with _never_waiting():
                expected = block()  # this also gives cuBLAS its workspace for the stream
            stream.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                results = block()
            finally:
                graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None
    finally:
        torch.cuda.synchronize()

    def replay() -> Tensors:
        graph.replay()
        return results

    pairs = zip(replay(), expected)
    return replay if all(bool(((x == y) | ((x != x) & (y != y))).all()) for x, y in pairs) else None


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _never_waiting() -> Iterator[None]:
    """A step that makes the host wait for the device raises, as it would in a capture."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)
