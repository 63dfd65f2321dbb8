"""From a region to the kernels that can be derived for it."""

from contextlib import suppress

from torch_kband.formula.compensation import compensated
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lift.recurrence import lift_recurrence
from torch_kband.lift.running import has_running, lift_running
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.recurrent_space import LOWERINGS, RecurrentSpace
from torch_kband.lower.schedule import RegionSpace
from torch_kband.lower.steps.stepped import Stepped
from torch_kband.region.graph import Region

_NARROW_STEPS = 2**14  # up to which a plain float32 sum cannot drift by a 16-bit rounding


def derive(region: Region) -> RegionSpace:
    """Raises `Unsupported` if the region has no kernel."""
    if region.loops:
        return RecurrentSpace(region, lift_recurrence(region))
    try:
        return PairwiseSpace(region)
    except Unsupported:
        if has_running(region):
            with suppress(Unsupported):
                return RecurrentSpace(region, lift_running(region), {**LOWERINGS, "stepped": _without_drift})
        raise


def _without_drift(form: Recurrence, arithmetic: Arithmetic) -> Stepped:
    """A loop rounds at every step in eager too, but a running operation does not."""
    return Stepped(form if arithmetic.narrow and form.time.extent <= _NARROW_STEPS else compensated(form), arithmetic)
