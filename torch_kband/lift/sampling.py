"""True values of a few rows of a region that is too large to run whole."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_kband.formula.evaluate import evaluate
from torch_kband.formula.nodes import Index
from torch_kband.lift.lifter import lift
from torch_kband.region.graph import Region

ROWS = 32
ELEMENTS_A_ROW = 32


def sample_rows(
    region: Region, inputs: Sequence[torch.Tensor], seed: int
) -> Iterator[tuple[int, tuple[Any, ...], torch.Tensor]]:
    """(output number, index, float64 value of `output[index]`) for the first row, the last, and random ones."""
    draw, device = random.Random(seed), inputs[0].device
    tensors = {f"in{number}": tensor for number, tensor in enumerate(inputs)}
    for number, output in enumerate(lift(region)):
        if not output.target.indices:
            yield number, (None,), evaluate(output.value, {}, tensors).double()[None]
            continue
        *leading, width = output.target.tensor.spec.shape
        rows = [[0] * len(leading), [size - 1 for size in leading]]
        rows += [[draw.randrange(size) for size in leading] for _ in range(ROWS - 2)]
        for row in rows:
            places = sorted({0, width - 1, *draw.sample(range(width), min(width, ELEMENTS_A_ROW - 2))})
            along = torch.tensor(places, device=device)
            positions = [*(torch.tensor([position], device=device) for position in row), along]
            at = {index: at for index, at in zip(output.target.indices, positions) if isinstance(index, Index)}
            yield number, (*row, along), evaluate(output.value, at, tensors).double().expand(along.shape)
