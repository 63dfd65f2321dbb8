"""Record, find the loops, write the region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_kband.garbage import collection_paused
from torch_kband.region.graph import Region, TensorSpec
from torch_kband.region.rolling.assembly import Assembly, TooLong
from torch_kband.region.rolling.recorder import Recorder, user_line
from torch_kband.region.rolling.stretches import find_loops
from torch_kband.region.trace import Untraceable, tf32_allowed, without_data


@dataclass(frozen=True)
class Unrolled:
    """A long stretch that repeats and is no loop."""

    reason: str
    mark: Any


@dataclass(frozen=True)
class Rolled:
    region: Region
    marks: tuple[Any, ...]  # one for each of `region.loops`, taken early in the loop
    unrolled: tuple[Unrolled, ...]


def roll(
    fn: Callable[..., Any],
    specs: Sequence[TensorSpec],
    devices: Sequence[torch.device],
    mark: Callable[[], Any] = user_line,
    gradients: bool = False,
) -> Rolled:
    """`rolled`, with where each loop stands and why others stay unrolled.

    `mark` is called every few calls while `fn` runs. By default it gives the user's file and line number.
    """
    device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
    recorder = Recorder(mark, gradients)
    with without_data(devices), collection_paused():
        try:
            recorder.record(fn, specs, devices)
            device = recorder.layouts.on(device, (), (), torch.float32).device
            if any(place.layout.device != device for _, place in recorder.outputs):
                raise Untraceable("it returns a tensor on another device than its inputs")
            bodies, faults = find_loops(recorder.tape)
            unrolled = tuple(
                Unrolled(f"a loop of {x.steps} steps differs at step {x.step}: {x.what}", recorder.mark_at(x.position))
                for x in faults
            )
            assembly = Assembly(recorder, bodies, device, device.type == "cuda" and tf32_allowed())
            region = assembly.region(specs)
        except TooLong as error:
            raise Untraceable(unrolled[0].reason if unrolled else str(error)) from None
        except RecursionError:
            raise Untraceable("a chain of views or of first steps is too long") from None
    return Rolled(region, tuple(recorder.mark_at(body.start) for body in assembly.written), unrolled)


def rolled(
    fn: Callable[..., Any], specs: Sequence[TensorSpec], devices: Sequence[torch.device], gradients: bool = False
) -> Region:
    """What `fn` does to tensors like these, under the caller's autocast state, with a `Loop` for each regular loop.

    The outputs are the tensors among its results, with eager's dtypes and strides. With `gradients`, the region has
    the function's gradients too: whatever stops them is a `detach`. Raises `Untraceable`.
    """
    return roll(fn, specs, devices, gradients=gradients).region
