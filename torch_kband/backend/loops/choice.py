"""Which of a loop's cores gets the kernel."""

from collections.abc import Callable

from torch_kband.backend.loops.carve import Core
from torch_kband.formula.errors import Unsupported
from torch_kband.region.graph import Region

_ON_TENSOR_CORES = "chunked"
_MORE_TRAFFIC = 3  # that tensor cores are worth


def choose(cores: list[Core], is_cached: Callable[[Region], bool]) -> Core:
    """The largest that derives, unless a little less lets the loop run on tensor cores. If none does, the largest."""
    best: Core | None = None
    for core in cores:
        if best and core.region.stored_bytes > _MORE_TRAFFIC * best.region.stored_bytes:
            continue
        if not best and is_cached(core.region):
            return core
        if (lowering := _best_lowering(core.region)) is None:
            continue
        if lowering == _ON_TENSOR_CORES:
            return core
        best = best or core
    return best or cores[0]


def _best_lowering(region: Region) -> str | None:
    from torch_kband.lower.derive import derive  # a warm start never loads the lowerings

    try:
        return derive(region).starts()[0].lowering
    except Unsupported:
        return None
