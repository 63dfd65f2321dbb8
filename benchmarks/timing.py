"""Times and memory of calls that are already compiled. Contenders take turns, so that drift hits all alike."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from benchmarks.results import Cell, recording_failure

Call = Callable[[], Any]
Sampler = Callable[[], list[float]]

MOST_ROUNDS, FEWEST_ROUNDS = 40, 3
SECONDS_PER_CONTENDER = 0.4
FLUSH_BYTES = 256 << 20  # several times any card's L2
COPIED_BYTES = {"cuda": 1 << 30, "cpu": 16 << 20}


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed(call: Call) -> tuple[Any, float]:
    """The result, and the seconds until the GPU has finished it."""
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return result, time.perf_counter() - start


def peak_bytes(call: Call) -> int:
    """GPU memory that a call takes beyond its inputs, its output included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure_once(call: Call, cell: Cell, device: str) -> Any:
    """The result of a call that is too slow to repeat. Its time and peak memory go to the cell."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    result, seconds = timed(call)
    cell["call_ms"] = summarize([seconds * 1e3])
    if device == "cuda":
        cell["peak_mib"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return result


def summarize(samples: list[float]) -> dict[str, float]:
    low, median, high = np.percentile(samples, [10, 50, 90]).tolist()
    return {"median": median, "low": low, "high": high, "samples": len(samples)}


def take_turns(samplers: Mapping[str, Sampler], cells: Mapping[str, Cell], key: str) -> None:
    """Stores each sampler's summary in its cell. Slow contenders leave after fewer rounds."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    spent = dict.fromkeys(samplers, 0.0)
    order = list(samplers)
    for round_number in range(MOST_ROUNDS):
        for name in order:
            if "failure" in cells[name] or (round_number >= FEWEST_ROUNDS and spent[name] > SECONDS_PER_CONTENDER):
                continue
            start = time.perf_counter()
            with recording_failure(cells[name]):
                samples[name] += samplers[name]()
            spent[name] += time.perf_counter() - start
        order = order[1:] + order[:1]
    for name in samplers:
        if "failure" not in cells[name]:
            cells[name][key] = summarize(samples[name])


def whole_call_sampler(call: Call, device: str) -> Sampler:
    def milliseconds() -> list[float]:
        if device == "cuda":
            _flush_buffer().zero_()
        return [timed(call)[1] * 1e3]

    return milliseconds


def host_sampler(call: Call) -> Sampler:
    """Enqueues a burst that is too short to fill the launch queue, and waits only after it."""

    def microseconds() -> list[float]:
        burst: list[float] = []
        while len(burst) < 8 and sum(burst) < 2000:
            start = time.perf_counter()
            call()
            burst.append((time.perf_counter() - start) * 1e6)
        synchronize()
        return burst

    return microseconds


def measure_gpu_times(calls: Mapping[str, Call], cells: Mapping[str, Cell]) -> None:
    samplers = {}
    for name, call in calls.items():
        with recording_failure(cells[name]):
            try:
                samplers[name], cells[name]["gpu_method"] = _replay_sampler(call), "graph replay"
            except RuntimeError:
                samplers[name], cells[name]["gpu_method"] = _kernel_sum_sampler(call), "sum of kernels"
    take_turns(samplers, cells, "gpu_ms")


@cache
def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a millisecond, by the faster of the driver's copy and a kernel's."""
    source = torch.ones(COPIED_BYTES[device] // 4, device=device)
    target, times = torch.empty_like(source), []
    for copy in (partial(target.copy_, source), partial(torch.neg, source, out=target)):
        sampler = _replay_sampler(copy) if device == "cuda" else whole_call_sampler(copy, device)
        times.append(summarize([sample for _ in range(15) for sample in sampler()])["median"])
    return 2 * source.nbytes / min(times)


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


@cache
def _capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # cuBLAS keeps a workspace for each stream. Made later, it could pin a freed block of gigabytes.
        torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    return stream


@contextmanager
def _refusing_synchronization() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _replay_sampler(call: Call) -> Sampler:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    with torch.cuda.stream(stream):
        # A failed capture can spoil the process, so a rehearsal finds the calls that wait for the GPU.
        with _refusing_synchronization():
            call()
        with torch.cuda.graph(graph, stream=stream):
            call()
    graph.replay()
    torch.cuda.synchronize()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def milliseconds() -> list[float]:
        # The flushes also keep the GPU busy until the replay is queued behind them.
        for _ in range(3):
            _flush_buffer().zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return [start.elapsed_time(end)]

    return milliseconds


def _kernel_sum_sampler(call: Call) -> Sampler:
    def milliseconds() -> list[float]:
        _flush_buffer().zero_()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            timed(call)
        kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        if not kernels:
            raise RuntimeError("the call cannot be captured, and the profiler saw no kernel")
        return [sum(event.time_range.elapsed_us() for event in kernels) / 1e3]

    return milliseconds
