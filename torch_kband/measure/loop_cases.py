"""The cases of a region with a loop. A draw on which the recurrence is unstable is tried again in calmer versions."""

from collections.abc import Iterator

from torch_kband.measure.cases import Case, Cases
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.draws import HARD, Drawer
from torch_kband.measure.loop_draws import EDGES, TEMPERS, LoopDrawer
from torch_kband.measure.protocol import GateError, Task
from torch_kband.measure.roles import Kind
from torch_kband.measure.tolerance import IllConditioned, Unusable

# These alone lead a chunked kernel into its careful path, or show that it forgets.
_NEEDED = (Draw.WEAK, Draw.EXTREME, Draw.RESETS)


class LoopCases(Cases):
    def __init__(self, task: Task, memory_limit: int | None) -> None:
        super().__init__(task, memory_limit)
        if self._full in self._too_large:
            # Sizes are compiled in, so a kernel that is right at other lengths is not the one that would run.
            raise GateError("the truth does not fit in memory, whole or one stretch of time after another")
        self._tempers: dict[Drawer, int] = {}  # the first at which fresh inputs can verify a kernel
        self._judged_on: set[tuple[Drawer, Draw]] = set()
        self._ill_conditioned: set[Draw] = set()

    def every(self) -> Iterator[Case]:
        yield from super().every()
        decays = any(role.kind in (Kind.LOG_GATE, Kind.GATE_LOGIT) for role in self._full.roles)
        unjudged = self._ill_conditioned.difference(draw for _, draw in self._judged_on)
        for draw in _NEEDED:
            # A plain factor may be a step size, for which a value near 1 is no decay.
            if draw in unjudged and (decays or draw is not Draw.WEAK):
                raise GateError(f"on {draw.value} the recurrence is too ill-conditioned to verify a kernel")

    def _first_informative(self, drawer: Drawer, keep: bool) -> Case | None:
        for draw in (Draw.FRESH, Draw.SYNTHETIC) if drawer.real is not None else (Draw.FRESH,):
            if (case := self._case(drawer, draw, keep)) is not None:
                return case
        return None

    def _build(self, drawer: Drawer, draw: Draw) -> Case:
        assert isinstance(drawer, LoopDrawer)
        first, calmest = self._tempers.get(drawer, 0), len(TEMPERS) - 1
        is_ordinary = draw in (Draw.FRESH, Draw.SYNTHETIC)
        if is_ordinary:
            attempts = [(temper, 0) for temper in range(len(TEMPERS))]
        elif draw is Draw.REAL or draw in HARD:
            attempts = [(first, 0)]
        else:
            attempts = [(min(first + edge, calmest), edge) for edge in range(len(EDGES))]
        counts = drawer is self._full or draw is Draw.WEAK  # which path is taken shows only in the code that will run
        reasons: list[str] = []
        self._judged_on.discard((drawer, draw))
        for temper, edge in attempts:
            drawer.temper, drawer.edge = TEMPERS[temper], EDGES[edge]
            changes = ", ".join(filter(None, (drawer.edge.name, drawer.temper.name))) * (draw is not Draw.REAL)
            try:
                case = self._judged(drawer, draw, drawer.draw(draw), draw.value + f" ({changes})" * bool(changes))
            except Unusable as reason:
                reasons.append(str(reason))
                if isinstance(reason, IllConditioned) and counts:
                    self._ill_conditioned.add(draw)
                continue
            if case.informative or not is_ordinary:
                self._tempers.setdefault(drawer, temper)
                self._judged_on.update([(drawer, draw)] * counts)
                return case
            reasons.append("the truth is all zeros")
        raise Unusable(reasons[0])
