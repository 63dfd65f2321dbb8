"""Clocks for work on the current CUDA device, and what its hardware allows."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_kband.measure.footprint import eager_traffic_bytes
from torch_kband.measure.protocol import Resources
from torch_kband.measure.unrolled import overhead_milliseconds
from torch_kband.region.graph import Region

GPU_TIME_MILLISECONDS = 60.0
ROUND_MILLISECONDS = 15.0
_FLUSH_MILLISECONDS = 0.1  # about what one flush of L2 takes
_CYCLES_A_MILLISECOND = 2e6
_LONGEST_LEAD = 200.0
_L2_SPEEDUP = 4  # no L2 cache is this much faster than its card's memory


def capture(work: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def gpu_milliseconds(work: Callable[[], Any], budget: float = GPU_TIME_MILLISECONDS, lead: float = 0.0) -> float:
    """The median time on the device, each run starting with a cold L2 cache, after `lead` idle milliseconds."""
    # Filling this also keeps the device busy while the host queues the work.
    flush = torch.empty(_card().L2_cache_size, dtype=torch.int32, device="cuda")

    def sample(count: int) -> list[float]:
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        for start, end in events:
            if lead:
                torch.cuda._sleep(int(lead * _CYCLES_A_MILLISECOND))
            flush.zero_()
            start.record()
            work()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    [first] = sample(1)
    if first > budget:
        return first
    return statistics.median(sample(max(3, min(300, int(budget / (first + lead + _FLUSH_MILLISECONDS))))))


def queued_milliseconds(work: Callable[[], Any]) -> float:
    """GPU time of work that a CUDA graph may not hold: the device is kept waiting until the host has queued it all."""
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    host = (time.perf_counter() - start) * 1e3
    # On a busy host the shorter lead can end too early, and the time is then the host's.
    return min(gpu_milliseconds(work, lead=min(n * host + _FLUSH_MILLISECONDS, _LONGEST_LEAD)) for n in (2, 8))


def call_milliseconds(work: Callable[[], Any]) -> float:
    """One round of a race: wall time for each of many calls in a row, so the slower of host and device counts."""

    def sample(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / count

    sample(1)  # pays for allocations, and for the switch from the other contender's process
    first = sample(1)
    return first if first > ROUND_MILLISECONDS else sample(max(2, int(ROUND_MILLISECONDS / first)))


def memory_floor_milliseconds(region: Region) -> float:
    """No right kernel is faster. Only outputs count, as masks let it skip inputs, and they may end in L2."""
    written = sum(spec.stored_bytes for spec in region.output_specs)
    return max(written - _card().L2_cache_size, written / _L2_SPEEDUP) / _bytes_a_millisecond()


def eager_bound_milliseconds(region: Region) -> float:
    """What eager would take at least, on a card like this one with memory enough."""
    return eager_traffic_bytes(region) / _bytes_a_millisecond()


def unrolled_bound_milliseconds(region: Region, options: Mapping[str, Any]) -> float:
    """What Inductor's code for a region with loops would take at least."""
    return max(memory_floor_milliseconds(region), overhead_milliseconds(region, options))


def resources(registers: int, shared_bytes: int, threads: int, spills: int) -> Resources:
    card = _card()
    most_threads = card.max_threads_per_multi_processor
    blocks = min(
        32,
        most_threads // threads,
        card.regs_per_multiprocessor // (-(-max(registers, 1) // 8) * 8 * threads),  # handed out in eights
        card.shared_memory_per_multiprocessor // (shared_bytes + 1024),  # the driver keeps 1 KB for each block
    )
    return Resources(registers, shared_bytes, threads, max(blocks, 1) * threads / most_threads, spills)


def _card() -> Any:
    return torch.cuda.get_device_properties(torch.cuda.current_device())


def _bytes_a_millisecond() -> float:
    card = _card()
    # The clock is in kHz, and data moves on both edges. Some integrated GPUs report none.
    return 2 * card.memory_clock_rate * card.memory_bus_width / 8 or 1e10
