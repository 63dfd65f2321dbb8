"""Checking a `same_as` twin against the function it stands for."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from torch_kband.backend.ops.rehearsal import differs
from torch_kband.backend.ops.rounding import beyond_rounding
from torch_kband.backend.ops.twin_gradients import TwinGradients
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.draws import Drawer
from torch_kband.measure.loop_draws import TEMPERS, LoopDrawer, drawer_for
from torch_kband.measure.reference import whole_reference
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.region.graph import Region

Original = Callable[..., Sequence[torch.Tensor]]
Fixed = Callable[[], Mapping[int, torch.Tensor]]

_REMEMBERING = (Draw.WEAK, Draw.STATE, Draw.MASKS)  # under strong decay, forgetting old steps goes unseen
_SIZES = (Draw.LARGE, Draw.HUGE, Draw.SMALL)  # at which a clamp or an epsilon shows that only one of the two has


def verify_twin(
    twin: Region,
    original: Original,
    devices: Sequence[torch.device],
    fixed: Fixed,
    real: Sequence[torch.Tensor | None],
    gradients: TwinGradients | None = None,
) -> None:
    """The original must pass as a kernel for the twin would. It reads the `fixed` inputs by itself, so they stay."""
    known = [x.detach() for x in real if x is not None]
    whole = known if len(known) == len(real) else None
    drawer = drawer_for(twin, whole, next((x for x in devices if x.type != "cpu"), devices[0]))
    tells = partial(_tells, drawer, original, devices, fixed, gradients)
    with torch.no_grad(), torch.autocast(drawer.device.type, enabled=False):
        if whole is not None:
            tells(Draw.REAL)
        if not _fresh_ones_tell(drawer, tells):
            raise differs("no fresh inputs were found on which its result is finite and not zero")
        for draw in (*(draw for draw in drawer.variations() if draw in _REMEMBERING), *_SIZES):
            tells(draw)


def _tells(
    drawer: Drawer,
    original: Original,
    devices: Sequence[torch.device],
    fixed: Fixed,
    gradients: TwinGradients | None,
    draw: Draw,
) -> bool:
    """Whether the draw could have shown a difference. Raises `Kept` if it does."""
    drawn = drawer.draw(draw)
    for number, value in fixed().items():
        drawn[number] = value.detach().to(drawer.device)
    try:
        reference = whole_reference(drawer.region, drawn, drawer.roles, real=draw is Draw.REAL, hard=draw in _SIZES)
    except Unusable:
        return False

    def compare(function: Original) -> None:
        outputs = function(*(x.to(device) for x, device in zip(drawn, devices)))
        for number, expected in reference.items():
            if draw in _SIZES and not outputs[number].isfinite().all():
                continue  # a closed form may overflow where the loop does not
            try:
                expected.check(outputs[number].to(drawer.device))
            except Fault as fault:
                raise differs(f"on {draw.value}, result {number} of the original {fault}") from None

    beyond_rounding(compare, original, drawer.region.output_specs)
    of_gradients = gradients is None or gradients.tells(drawer, draw, drawn)
    return of_gradients and any(expected.informative for expected in reference.values())


def _fresh_ones_tell(drawer: Drawer, tells: Callable[[Draw], bool]) -> bool:
    if not isinstance(drawer, LoopDrawer):
        return any(map(tells, (Draw.FRESH, *drawer.fallbacks())))
    for temper in TEMPERS:  # until the recurrence is stable
        drawer.temper = temper
        if tells(Draw.FRESH):
            return True
    return False
