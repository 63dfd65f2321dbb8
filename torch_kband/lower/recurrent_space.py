"""The kernels that can be derived for a recurrence: those of each lowering that applies to it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.drafting import Drafting
from torch_kband.lower.matrix.lowering import Chunked
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.steps.scanned import Scanned
from torch_kband.lower.steps.stepped import Stepped
from torch_kband.lower.writer import KernelDraft
from torch_kband.region.graph import Region


class Lowering(Protocol):
    """Making one from a recurrence raises `Unsupported` if it does not apply."""

    def starts(self) -> list[Schedule]: ...

    def choices(self) -> Mapping[str, tuple[Any, ...]]: ...

    def write(self, draft: KernelDraft, schedule: Schedule) -> None: ...


Lowerings = Mapping[str, Callable[[Recurrence, Arithmetic], Lowering]]

# The most promising first, and the most general last.
LOWERINGS: Lowerings = {
    "chunked": Chunked,
    "scanned": Scanned,
    "stepped": Stepped,
}
_STARTS_OF_A_RUNNER_UP = 3


class RecurrentSpace(Drafting):
    """Raises `Unsupported` if no lowering applies."""

    def __init__(self, region: Region, form: Recurrence, lowerings: Lowerings = LOWERINGS) -> None:
        super().__init__(region)
        self.form = form
        self._lowerings: dict[str, Lowering] = {}
        self.refusals: dict[str, str] = {}
        for name, recognise in lowerings.items():
            try:
                self._lowerings[name] = recognise(form, self._arithmetic())
                self.build(self._lowerings[name].starts()[0])
            except Unsupported as error:
                self._lowerings.pop(name, None)
                self.refusals[name] = str(error)
        if not self._lowerings:
            raise Unsupported(next(reversed(self.refusals.values())))

    def starts(self) -> list[Schedule]:
        first, *others = (lowering.starts() for lowering in self._lowerings.values())
        # Beside tensor cores, the others are there for when its kernels fail the gate.
        most = 1 if "chunked" in self._lowerings else _STARTS_OF_A_RUNNER_UP
        return first + [start for starts in others for start in starts[:most]]

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        return self._lowerings[lowering].choices()

    def _write(self, draft: KernelDraft, schedule: Schedule) -> None:
        if schedule.lowering not in self._lowerings:
            raise Unsupported(f"the {schedule.lowering} lowering does not apply to this recurrence")
        draft.learn_sizes(*(output.target for output in self.form.outputs))
        self._lowerings[schedule.lowering].write(draft, schedule)

    def stretched(self, length: int) -> dict[int, int]:
        return {self.form.time.extent: length}

    @property
    def length(self) -> int:
        return self.form.time.extent
