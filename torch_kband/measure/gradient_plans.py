"""Computing true gradients within a given memory: whole, a stretch of an output at a time, or a stretch of time."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch

from torch_kband.measure.blocks import SHORT
from torch_kband.measure.draws import compact
from torch_kband.measure.footprint import autograd_bytes, eager_traffic_bytes, tensor_bytes
from torch_kband.measure.pieces import Pieces, pieces_of
from torch_kband.measure.slices import Cut, sliced
from torch_kband.region.graph import Gradient, Ref, Region, renumbered

Tensors = list[torch.Tensor]
Run = Callable[[Region, Tensors], Tensors]

MOST_TRAFFIC = 1 << 38  # bytes that eager moves in the forward pass of one draw: about a second for all its references
_FEWEST_STRETCHES = 4
_AMPLE_BYTES = 1 << 34  # larger slices are no faster


@dataclass(frozen=True)
class Whole:
    gradient: Gradient

    def restrict(self, cotangents: Tensors) -> None:
        """Zeroes the cotangents that `run` does not read."""

    def run(self, inputs: Tensors, run: Run) -> Tensors:
        return run(self.gradient.region, inputs)


@dataclass(frozen=True)
class BySlices(Whole):
    """Gradients are linear in the cotangents, so those of the stretches add up."""

    cuts: tuple[tuple[Cut, ...], ...]  # for each given output. Where all would take too long, a sample

    @cached_property
    def _slices(self) -> list[tuple[int, Cut, Region]]:
        forward, wanted = self.gradient.forward, self.gradient.wanted
        return [
            (number, cut, Gradient(sliced(forward, output, cut), wanted, (0,)).region)
            for number, (output, cuts) in enumerate(zip(self.gradient.given, self.cuts), len(forward.inputs))
            for cut in cuts
        ]

    def restrict(self, cotangents: Tensors) -> None:
        for cotangent, cuts in zip(cotangents, self.cuts):
            for before, after in pairwise(cuts):
                compact(cotangent).narrow(before.dim, before.stop, after.start - before.stop).zero_()

    def run(self, inputs: Tensors, run: Run) -> Tensors:
        operands = inputs[: len(self.gradient.forward.inputs)]
        totals = [torch.zeros_like(inputs[n], dtype=torch.float64) for n in self.gradient.wanted]
        for number, cut, region in self._slices:
            cotangent = inputs[number].narrow(cut.dim, cut.start, cut.stop - cut.start)
            for total, part in zip(totals, run(region, [*operands, cotangent])):
                total += part
        return totals


@dataclass(frozen=True)
class ByPieces(Whole):
    """Forward through the stretches of time for their first carries, and then back."""

    pieces: Pieces

    def run(self, inputs: Tensors, run: Run) -> Tensors:
        forward, wanted, given = self.gradient.forward, self.gradient.wanted, self.gradient.given
        count, ends, dims = len(forward.inputs), len(forward.outputs), self.pieces.time_dims
        numbers = [*range(count), *(forward.outputs[output].number for output in given)]
        visits, carries, start = [], Tensors(), 0
        for piece in self.pieces.regions:
            steps, region = piece.loops[0].length, _with_carries(piece, resumed=start > 0)
            parts = [x.narrow(dims[n], start, steps) if n in dims else x for n, x in zip(numbers, inputs)]
            visits.append((region, [*parts[:count], *carries], dict(zip(given, parts[count:])), start))
            carries, start = run(region, visits[-1][1])[ends:], start + steps
        totals = {n: torch.zeros_like(inputs[n], dtype=torch.float64) for n in wanted}
        carried: dict[int, torch.Tensor] = {}
        for visit, (region, operands, seeds, start) in enumerate(reversed(visits)):
            seeds = {n: x for n, x in seeds.items() if visit == 0 or forward.outputs[n].number in dims} | carried
            floats = [n for n in range(count, len(operands)) if operands[n].is_floating_point()]
            found = run(Gradient(region, (*wanted, *floats), tuple(seeds)).region, [*operands, *seeds.values()])
            carried = {n - count + ends: x for n, x in zip(floats, found[len(wanted) :])}
            for n, part in zip(wanted, found):
                (totals[n].narrow(dims[n], start, part.shape[dims[n]]) if n in dims else totals[n]).add_(part)
        return list(totals.values())


def _with_carries(piece: Region, resumed: bool) -> Region:
    """Its last carries are further outputs. If `resumed`, its first ones are further inputs."""
    [loop], count = piece.loops, len(piece.inputs)
    position = next(n for n, step in enumerate(piece.steps) if step.loop)
    first = count + sum(len(step.results) for step in piece.steps[:position])
    added = loop.step.results[: len(loop.carries)] if resumed else ()
    refs = [Ref(n if n < count else n + len(added)) for n in range(len(piece.specs))]
    steps = renumbered(piece.steps, refs)
    if resumed and (moved := steps[position].loop):
        steps[position] = replace(moved, carries=tuple(Ref(count + n) for n in range(len(added)))).step
    outputs = (*(refs[ref.number] for ref in piece.outputs), *refs[first : first + len(loop.carries)])
    return replace(piece, inputs=(*piece.inputs, *added), steps=tuple(steps), outputs=outputs)


def plan_for(gradient: Gradient, room: float, device: torch.device) -> Whole | None:
    """None if nothing fits in `room` bytes."""
    forward = gradient.forward
    if forward.loops:
        if _bytes(forward) <= room:
            return Whole(gradient)
        ends = 3 * sum(tensor_bytes(spec, torch.float64) for spec in gradient.region.inputs)
        pieces = pieces_of(forward, device)
        return ByPieces(gradient, pieces) if pieces and ends + _bytes(pieces.regions[-1]) <= room else None
    if _bytes(forward) <= min(room, _AMPLE_BYTES) and eager_traffic_bytes(forward) <= MOST_TRAFFIC:
        return Whole(gradient)
    ends = 6 * sum(tensor_bytes(spec, torch.float64) for spec in forward.inputs)  # what no slice is without
    for limit in (min(room, _AMPLE_BYTES + ends), room):
        if all(cuts := tuple(_cuts(forward, output, limit) for output in gradient.given)):
            return BySlices(gradient, cuts)
    return Whole(gradient) if _bytes(forward) <= room else None


def _bytes(forward: Region) -> int:
    return autograd_bytes(forward, torch.float64, SHORT)


def _cuts(forward: Region, output: int, room: float) -> tuple[Cut, ...]:
    """Along the longest axis that makes the work smaller. The first and the last stretch are always among them."""
    shape, strides = forward.output_specs[output].shape, forward.output_specs[output].strides
    for dim in sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -shape[dim]):
        size, width, traffic = shape[dim], 0, 0
        for power in reversed(range((size - 1).bit_length())):
            part = sliced(forward, output, Cut(dim, 0, 1 << power))
            if _bytes(part) <= room:
                width, traffic = 1 << power, eager_traffic_bytes(part)
                if traffic * _FEWEST_STRETCHES <= MOST_TRAFFIC:
                    break
        if width:
            first, *starts, last = range(0, size, width)
            most = max(MOST_TRAFFIC // max(traffic, 1), _FEWEST_STRETCHES) - 2
            chosen = (first, *sorted(random.Random(0).sample(starts, min(most, len(starts)))), last)
            return tuple(Cut(dim, start, min(start + width, size)) for start in chosen)
    return ()
