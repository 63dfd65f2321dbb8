"""Running a loop a block of steps at a time. On a GPU one block is captured as a CUDA graph, and replayed."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from torch_kband.measure.footprint import BLOCK_STEPS, is_view
from torch_kband.region.graph import PRODUCTS, Loop, Step
from torch_kband.region.run import Function, in_turn, pulled_back

Block = Callable[[], list[torch.Tensor]]

SHORT = 4 * BLOCK_STEPS  # capturing a block costs about as much as running three
# A capture that fails can leave the allocator unusable, so only steps that are known to be plain launches are tried.
_NOT_POINTWISE = (
    "_log_softmax _softmax _to_copy all amax amin any arange argmax argmin cat clone constant_pad_nd copy cumprod "
    "cumsum diag_embed elu eye fill flip floor_divide full full_like gelu glu hardtanh leaky_relu linalg_cross "
    "linalg_vector_norm log_sigmoid_forward logsumexp masked_fill max mean min native_layer_norm new_full new_ones "
    "new_zeros ones ones_like prod repeat roll rsub scalar_tensor select_scatter silu slice_scatter softplus stack std "
    "sum tril triu unsafe_split var var_mean where zeros zeros_like"
)
_LAUNCHES = PRODUCTS | frozenset(_NOT_POINTWISE.split())


def in_blocks(loop: Loop, body: Function, tensors: Sequence[torch.Tensor], may_capture: bool) -> list[torch.Tensor]:
    """As `in_turn`. `may_capture` says that `body` does nothing but call the steps' operators."""
    if loop.length < SHORT:
        return in_turn(loop, body, tensors)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(_Recomputed.apply(loop, body, may_capture, *tensors))
    return _forward(loop, body, tensors, may_capture, lambda carries: None)


class _Recomputed(torch.autograd.Function):
    """Only the carries at the start of each block are saved."""

    @staticmethod
    def forward(ctx: Any, loop: Loop, body: Function, may_capture: bool, *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.loop, ctx.starts = (loop, body, may_capture), []
        return tuple(_forward(loop, body, tensors, may_capture, lambda xs: ctx.starts.append([*map(_copy, xs)])))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        (loop, body, may_capture), tensors, needed = ctx.loop, ctx.saved_tensors, ctx.needs_input_grad[3:]
        count, fixed = len(loop.carries), len(loop.carries) + len(loop.sequences)
        tensors = [x.detach() for x in tensors]
        carried = [n for n in range(count) if tensors[n].is_floating_point()]
        wanted = carried + [n for n in range(count, len(tensors)) if needed[n]]
        totals = {n: torch.zeros_like(tensors[n]) for n in wanted}
        totals |= {n: x.clone() for n in carried if (x := cotangents[n]) is not None}
        rows = {n: x for n, x in enumerate(cotangents) if n >= count and x is not None}

        def arguments(start: int) -> list[torch.Tensor]:
            timed = (x[start : start + BLOCK_STEPS] for x in (*tensors[count:fixed], *rows.values()))
            return [*ctx.starts[start // BLOCK_STEPS], *timed, *(totals[n] for n in carried)]

        def pull(steps: int, given: list[torch.Tensor]) -> list[torch.Tensor]:
            function, seeds = partial(in_turn, replace(loop, length=steps), body), zip((*rows, *carried), given[fixed:])
            return [*map(_copy, pulled_back(function, [*given[:fixed], *tensors[fixed:]], wanted, dict(seeds)))]

        windows = [*map(_copy, arguments(0))]
        block = _replayed(loop, partial(pull, BLOCK_STEPS, windows), tensors, may_capture)
        for start in reversed(range(0, loop.length, BLOCK_STEPS)):
            if (steps := min(BLOCK_STEPS, loop.length - start)) == BLOCK_STEPS:
                _assign(windows, arguments(start))
            for n, found in zip(wanted, block() if steps == BLOCK_STEPS else pull(steps, arguments(start))):
                if n >= fixed:
                    totals[n] += found
                else:
                    (totals[n] if n < count else totals[n][start : start + steps]).copy_(found)
        return None, None, None, *(totals[n] if needed[n] else None for n in range(len(tensors)))


def _forward(
    loop: Loop,
    body: Function,
    tensors: Sequence[torch.Tensor],
    may_capture: bool,
    at_each_start: Callable[[list[torch.Tensor]], None],
) -> list[torch.Tensor]:
    count, fixed = len(loop.carries), len(loop.carries) + len(loop.sequences)
    sequences, shared = tensors[count:fixed], tensors[fixed:]
    carries = [_copy(x) for x in tensors[:count]]
    windows = [_copy(x[:BLOCK_STEPS]) for x in sequences]

    def block() -> list[torch.Tensor]:
        results = in_turn(replace(loop, length=BLOCK_STEPS), body, [*carries, *windows, *shared])
        return [*map(_copy, results[:count]), *results[count:]]  # a carry may be a view of another, or of a window

    replay = _replayed(loop, block, tensors, may_capture)
    rows: list[torch.Tensor] = []
    for start in range(0, loop.length, BLOCK_STEPS):
        steps = min(BLOCK_STEPS, loop.length - start)
        at_each_start(carries)
        parts = [x[start : start + steps] for x in sequences]
        if steps == BLOCK_STEPS:
            _assign(windows, parts)
            results = replay()
            _assign(carries, results[:count])
        else:
            results = in_turn(replace(loop, length=steps), body, [*carries, *parts, *shared])
            carries = results[:count]
        rows = rows or [x.new_empty(loop.length, *x.shape[1:]) for x in results[count:]]
        _assign([x[start : start + steps] for x in rows], results[count:])
    return [*carries, *rows]


def _replayed(loop: Loop, block: Block, tensors: Sequence[torch.Tensor], may_capture: bool) -> Block:
    on_gpu = bool(tensors) and all(x.is_cuda for x in tensors)
    return (_captured(block) if on_gpu and may_capture and all(map(_only_launches, loop.body.steps)) else None) or block


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _assign(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def _only_launches(step: Step) -> bool:
    return is_view(step) or step.name in _LAUNCHES or torch.Tag.pointwise in step.operator.tags


def _captured(block: Block) -> Block | None:
    """None unless a replay gives what a plain call does. Each replay overwrites the results of the one before."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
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

    def replay() -> list[torch.Tensor]:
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
