"""From a region to the kernels that can be derived for it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from torch_kband.formula.compensation import compensated
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lift.recurrence import lift_recurrence
from torch_kband.lift.running import has_running, lift_running
from torch_kband.lower.backward.space import derive_backward
from torch_kband.lower.card import Card
from torch_kband.lower.either import TiledOr
from torch_kband.lower.lowerings import Lowering, LoweringSpace
from torch_kband.lower.matrix.lowering import Chunked
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import RegionSpace
from torch_kband.lower.steps.scanned import Scanned
from torch_kband.lower.steps.stepped import Stepped
from torch_kband.lower.tiled.space import NoLayer, TiledSpace
from torch_kband.region.graph import Region

Lowerings = Mapping[str, Callable[[Recurrence, Arithmetic], Lowering]]

# The most promising first, and the most general last.
LOWERINGS: Lowerings = {"chunked": Chunked, "scanned": Scanned, "stepped": Stepped}
_NARROW_STEPS = 2**14  # up to which a plain float32 sum cannot drift by a 16-bit rounding


def derive(region: Region, card: Card | None = None) -> RegionSpace:
    """Raises `Unsupported` if the region has no kernel. The card only informs first guesses and choices."""
    if region.forward.loops or not region.forward.product_flops:
        return derive_mixer(region)
    try:
        tiled = TiledSpace(region, card)
    except Unsupported as refusal:
        if isinstance(refusal, NoLayer) or not region.is_layer:
            return derive_mixer(region)
        with suppress(Unsupported):
            return derive_mixer(region)
        raise
    if tiled.is_reduced or tiled.is_chain:  # it can be read as attention too
        with suppress(Unsupported):
            mixer = derive_mixer(region)
            is_streamed_better = region.gradient and tiled.is_reduced and not tiled.is_chain
            return TiledOr(tiled, mixer) if region.is_layer and not is_streamed_better else mixer
    return tiled


def derive_mixer(region: Region) -> RegionSpace:
    """As a score matrix or a recurrence. Such a kernel reads its lengths from its tensors."""
    if region.gradient:
        return derive_backward(region, region.gradient)
    if region.loops:
        return _of_recurrence(region, lift_recurrence(region))
    try:
        return PairwiseSpace(region)
    except Unsupported:
        if has_running(region):
            with suppress(Unsupported):
                return _of_recurrence(region, lift_running(region), {**LOWERINGS, "stepped": _without_drift})
        raise


def _of_recurrence(region: Region, form: Recurrence, lowerings: Lowerings = LOWERINGS) -> LoweringSpace:
    bound = {name: partial(make, form) for name, make in lowerings.items()}
    return LoweringSpace(region, form, bound, (output.target for output in form.outputs))


def _without_drift(form: Recurrence, arithmetic: Arithmetic) -> Stepped:
    """A loop rounds at every step in eager too, but a running operation does not."""
    return Stepped(form if arithmetic.narrow and form.time.extent <= _NARROW_STEPS else compensated(form), arithmetic)
