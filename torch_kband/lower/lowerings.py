"""The kernels that can be derived for one formula: those of each lowering that applies to it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Load
from torch_kband.formula.recurrence import Recurrence
from torch_kband.lower.drafting import Drafting
from torch_kband.lower.pairwise import Pairwise
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft
from torch_kband.region.graph import Region


class Lowering(Protocol):
    """Making one raises `Unsupported` if it does not apply."""

    def starts(self) -> list[Schedule]: ...

    def choices(self) -> Mapping[str, tuple[Any, ...]]: ...

    def write(self, draft: KernelDraft, schedule: Schedule) -> None: ...


_STARTS_OF_A_RUNNER_UP = 3


class LoweringSpace(Drafting):
    """Raises `Unsupported` if no lowering applies."""

    starts_beside_chunked = 1  # beside tensor cores, the others are there for when its kernels fail the gate

    def __init__(
        self,
        region: Region,
        form: Recurrence | Pairwise,
        lowerings: Mapping[str, Callable[[Arithmetic], Lowering]],
        sized: Iterable[Load],
    ) -> None:
        """The most promising lowering comes first. Lengths are read from the tensors of `sized`."""
        super().__init__(region)
        self.form, self._sized = form, tuple(sized)
        self._lowerings: dict[str, Lowering] = {}
        self.refusals: dict[str, str] = {}
        for name, recognise in lowerings.items():
            try:
                self._lowerings[name] = recognise(self._arithmetic())
                self._draft(self._lowerings[name].starts()[0])
            except Unsupported as error:
                self._lowerings.pop(name, None)
                self.refusals[name] = str(error)
        if not self._lowerings:
            raise Unsupported(next(reversed(self.refusals.values())))

    def starts(self) -> list[Schedule]:
        first, *others = (lowering.starts() for lowering in self._lowerings.values())
        most = self.starts_beside_chunked if "chunked" in self._lowerings else _STARTS_OF_A_RUNNER_UP
        return first + [start for starts in others for start in starts[:most]]

    def choices(self, lowering: str) -> Mapping[str, tuple[Any, ...]]:
        return self._lowerings[lowering].choices()

    def _write(self, draft: KernelDraft, schedule: Schedule) -> None:
        if schedule.lowering not in self._lowerings:
            raise Unsupported(f"the {schedule.lowering} lowering does not apply to this formula")
        draft.learn_sizes(*self._sized)
        self._lowerings[schedule.lowering].write(draft, schedule)

    def stretched(self, length: int) -> dict[int, int]:
        return self.form.stretched(length) if isinstance(self.form, Pairwise) else {self.length: length}

    @property
    def length(self) -> int:
        return (self.form.row if isinstance(self.form, Pairwise) else self.form.time).extent
