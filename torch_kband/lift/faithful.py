"""A region marked so that its formula has eager's derivatives as well as its values.

The rules then keep `detach`, and give each kink the slope that torch gives it.
"""

from collections.abc import Collection
from dataclasses import replace

from torch_kband.lift.call import DIFFERENTIABLE
from torch_kband.region.graph import Region, Step

_ANY_STRIDE = 2  # kernels read every stride but 1 from the tensor


def faithful(region: Region, wanted: Collection[int] = ()) -> Region:
    """For lifting only. The repeats of a wanted input that is expanded count as elements of their own."""
    inputs = tuple(
        replace(spec, strides=tuple(stride or _ANY_STRIDE for stride in spec.strides)) if number in wanted else spec
        for number, spec in enumerate(region.inputs)
    )
    return replace(region, inputs=inputs, steps=tuple(map(_marked, region.steps)))


def _marked(step: Step) -> Step:
    if loop := step.loop:
        return replace(loop, body=faithful(loop.body, range(len(loop.body.inputs)))).step
    return replace(step, arguments=(*step.arguments, (DIFFERENTIABLE, True)))
