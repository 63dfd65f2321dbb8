"""Running a region on one stretch of time after another, so that what it builds for its loop is never whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from torch_kband.measure.footprint import peak_bytes, tensor_bytes
from torch_kband.region.graph import PRODUCTS, Loop, Region, Step
from torch_kband.region.resize import resized
from torch_kband.region.run import Function, RunLoop
from torch_kband.region.time_axes import growth

_PIECES = 16
# Where these keep the time axis, each of its positions is made from the same position of their operands.
_LOCAL = PRODUCTS | {"_to_copy", "_unsafe_view", "alias", "clone", "detach", "expand", "permute", "select", "squeeze"}
_LOCAL |= {"t", "transpose", "unsqueeze", "view", "sum", "mean", "amax", "linalg_vector_norm", "log_sigmoid_forward"}
_LOCAL |= {"softplus", "silu", "gelu", "rsub", "where", "masked_fill"}


@dataclass(frozen=True)
class Pieces:
    whole: Region
    regions: tuple[Region, ...]  # the same function on each stretch
    time_dims: dict[int, int]  # by tensor

    def peak_bytes(self, widen: torch.dtype | None) -> int:
        ends = sum(tensor_bytes(spec, widen) for spec in (*self.whole.inputs, *self.whole.output_specs * 2))
        return ends + peak_bytes(self.regions[-1], widen)

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        run: Callable[[Region, list[torch.Tensor], RunLoop], list[torch.Tensor]],
        run_loop: RunLoop,
    ) -> list[torch.Tensor]:
        carries: list[torch.Tensor] = []

        def going_on(loop: Loop, body: Function, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            results = run_loop(loop, body, [*carries, *tensors[len(carries) :]])
            carries[:] = [x.clone() for x in results[: len(loop.carries)]]
            return results

        start, results = 0, []
        for region in self.regions:
            steps, dims = region.loops[0].length, self.time_dims
            parts = [x.narrow(dims[n], start, steps) if n in dims else x for n, x in enumerate(inputs)]
            results.append(run(region, parts, going_on))
            start += steps
        columns = zip((self.time_dims.get(ref.number) for ref in self.whole.outputs), zip(*results))
        return [column[-1] if dim is None else torch.cat(column, dim) for dim, column in columns]


@lru_cache(maxsize=8)
def pieces_of(region: Region, device: torch.device) -> Pieces | None:
    """None unless all work outside the one loop treats each step by itself."""
    if len(region.loops) != 1 or (length := region.loops[0].length) < 2 * _PIECES:
        return None
    rates = growth(region)
    dims = dict(rates.keys())
    ends = (*range(len(region.inputs)), *(ref.number for ref in region.outputs))
    is_plain = all(region.specs[n].shape[dims[n]] == length for n in ends if n in dims)
    if len(dims) < len(rates) or not is_plain or not _is_local(region, dims):
        return None
    steps = length // _PIECES
    usual, last = (resized(region, {length: size}, device) for size in (steps, steps + length % _PIECES))
    return Pieces(region, (*[usual] * (_PIECES - 1), last), dims) if usual and last else None


def _is_local(region: Region, dims: dict[int, int]) -> bool:
    count, first = len(region.inputs), set[int]()  # what is made from the first step, which may only start a carry
    finals = set[int]()  # and from the last carries, which must not meet the rows
    for step in region.steps:
        reads, results = {ref.number for ref in step.refs()}, range(count, count + len(step.results))
        count = results.stop
        if loop := step.loop:
            if any(ref.number in first for ref in (*loop.sequences, *loop.shared)):
                return False
            finals.update(results[: len(loop.carries)])
            continue
        has_time, keeps_time = not reads.isdisjoint(dims), results[0] in dims
        if has_time and not keeps_time and not _takes_first(step):
            return False
        if reads & first or (has_time and not keeps_time):
            first.update(results)
        if reads & finals:
            finals.update(results)
        if keeps_time and not (step.name in _LOCAL or torch.Tag.pointwise in step.operator.tags):
            return False
    return finals.isdisjoint(dims) and first.isdisjoint(ref.number for ref in region.outputs)


def _takes_first(step: Step) -> bool:
    return step.name.startswith("new_") or (step.name == "select" and dict(step.arguments)["index"] == 0)
