"""The backward kernels that can be derived for a region: those of each backward lowering that applies to it."""

from collections.abc import Callable, Mapping
from functools import partial

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lift.faithful import faithful
from torch_kband.lift.lifter import lift
from torch_kband.lift.recurrence import lift_recurrence
from torch_kband.lift.running import has_running, lift_running
from torch_kband.lower.backward.chunked.lowering import ChunkedBackward
from torch_kband.lower.backward.matrix.lowering import MatrixBackward
from torch_kband.lower.backward.steps.scanned import ScannedBackward
from torch_kband.lower.backward.steps.stepped import SteppedBackward
from torch_kband.lower.backward.streamed.lowering import StreamedBackward
from torch_kband.lower.backward.wiring import Wiring, wiring_of
from torch_kband.lower.lowerings import Lowering, LoweringSpace
from torch_kband.lower.pairwise import Pairwise, recognise
from torch_kband.lower.precision import Arithmetic
from torch_kband.region.graph import Gradient, Region

# The most promising first, and the most general last.
OF_PAIRWISE: Mapping[str, Callable[[Pairwise, Wiring, Arithmetic], Lowering]] = {
    "chunked": ChunkedBackward,
    "streamed": StreamedBackward,
}
OF_RECURRENCES: Mapping[str, Callable[[Recurrence, Wiring, Arithmetic], Lowering]] = {
    "chunked": MatrixBackward,
    "scanned": ScannedBackward,
    "stepped": SteppedBackward,
}


def derive_backward(region: Region, gradient: Gradient) -> LoweringSpace:
    """Raises `Unsupported` if no lowering applies."""
    forward, wiring = faithful(gradient.forward, gradient.wanted), wiring_of(gradient)

    def of_recurrence(form: Recurrence) -> LoweringSpace:
        lowerings = {name: partial(make, form, wiring) for name, make in OF_RECURRENCES.items()}
        return LoweringSpace(region, form, lowerings, filter(None, (wiring.cotangent(x.target) for x in form.outputs)))

    if forward.loops:
        return of_recurrence(lift_recurrence(forward))
    try:
        shape = recognise(lift(forward), differentiable=True)
        lowerings = {name: partial(make, shape, wiring) for name, make in OF_PAIRWISE.items()}
        return LoweringSpace(
            region, shape, lowerings, filter(None, (wiring.cotangent(x.target) for x in shape.outputs))
        )
    except Unsupported:
        if not has_running(forward):
            raise
    return of_recurrence(lift_running(forward))
