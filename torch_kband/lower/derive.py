"""From a region to the kernels that can be derived for it."""

from torch_kband.lift.recurrence import lift_recurrence
from torch_kband.lower.recurrent_space import RecurrentSpace
from torch_kband.lower.schedule import RegionSpace
from torch_kband.lower.space import DerivedSpace
from torch_kband.region.graph import Region


def derive(region: Region) -> RegionSpace:
    """Raises `Unsupported` if the region has no kernel."""
    return RecurrentSpace(region, lift_recurrence(region)) if region.loops else DerivedSpace(region)
