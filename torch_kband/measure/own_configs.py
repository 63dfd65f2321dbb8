"""The settings that the user's own autotuners choose among."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeVar

from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.template import Template, parse_template
from torch_kband.measure.protocol import GateError
from torch_kband.region.graph import Region

Setting = dict[str, int]
_Made = TypeVar("_Made")


def _read(region: Region) -> tuple[Template, list[list[Setting]]]:
    """The kernel file, and the settings of each autotuned launch."""
    assert region.own_kernel
    template, groups = parse_template(region.own_kernel.text, region), region.own_kernel.configs or ((),)
    return template, [[dict(zip(x, values)) for values in product(*(template.knobs[n] for n in x))] for x in groups]


def first_working(region: Region, make: Callable[[Kernel], _Made]) -> _Made:
    """As an autotuner does, it passes over the configs that do not fit the card."""
    template, launches = _read(region)
    for number in range(max(map(len, launches))):
        setting = {name: x for settings in launches for name, x in settings[number % len(settings)].items()}
        try:
            return make(template.kernel(setting))
        except KernelError as error:
            fault = error
    raise GateError(f"the op's own kernel cannot be run: {fault}")


def fastest(region: Region, time: Callable[[Sequence[Kernel]], list[float]]) -> tuple[Setting, Kernel, float]:
    """Each launch's best config in turn. `time` gives milliseconds, or infinity for a kernel that fails."""
    template, launches = _read(region)
    best: Setting = {}
    for settings in launches * min(len(launches), 2):  # at first, another launch's config may not fit the card
        kernels = {template.kernel(best | setting): best | setting for setting in reversed(settings)}
        times = dict(zip(kernels, time(list(kernels))))
        kernel = min(times, key=times.__getitem__)
        best = kernels[kernel]
    if times[kernel] == math.inf:
        raise GateError("the op's own kernel does not repeat its results")
    return best, kernel, times[kernel]
