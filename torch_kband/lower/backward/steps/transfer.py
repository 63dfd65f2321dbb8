"""What a segment of time does to the cotangent of an elementwise state: g = slopes' * later g + offsets.

That is linear whatever the step is, and both parts add up on the way forward.
"""

from collections.abc import Iterable, Sequence

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.recurrence import Carry, Recurrence
from torch_kband.lower.backward.steps.frame import StepFrame, key
from torch_kband.lower.backward.steps.kept import KeptStates
from torch_kband.lower.backward.steps.route import Route
from torch_kband.lower.frame import State
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Value

_MOST_SLOPES = 25


def couplings(form: Recurrence, active: Sequence[Carry]) -> list[tuple[Carry, Carry]]:
    """Each carry with those that its later values depend on. Raises `Unsupported` unless that is entry by entry."""
    pairs = []
    for carry in active:
        behind = {carry, *form.carries_behind([carry.update])}
        pairs += [(carry, source) for source in active if source in behind]
        for load, source in ((x, y) for x in carry.update.loads() if (y := form.carry_of(x)) and y in active):
            if load.indices != source.before.indices:
                raise Unsupported("a step mixes the entries of its state")
    if any(carry.before.free != source.before.free for carry, source in pairs):
        raise Unsupported("a step mixes the entries of its state")
    if len(pairs) > _MOST_SLOPES:
        raise Unsupported("too many carried values read one another")
    return pairs


class Transfer:
    def __init__(self, route: Route) -> None:
        self._active = route.active
        pairs = couplings(route.walk.form, route.active)
        self._slopes = {(key(late), key(early)): f"{key(late)}_by_{key(early)}" for late, early in pairs}
        self._offsets = {key(carry): f"{key(carry)}_offset" for carry in route.active}
        self._like = {self._slopes[key(late), key(early)]: early for late, early in pairs}
        self._like |= {self._offsets[key(carry)]: carry for carry in route.active}
        self.kept = KeptStates(route, "transfers", route.segment, self._like)

    def of_no_step(self, frame: StepFrame) -> State:
        ones = {name for (late, early), name in self._slopes.items() if late == early}
        return {
            name: frame.tiles.broadcast(float(name in ones), frame.axes(carry.before.free))
            for name, carry in self._like.items()
        }

    def extended(self, step: StepFrame, so_far: State) -> State:
        """By a taped step that has been taken."""
        tiles, tape, leaves, result = step.tiles, step.record, step.leaves, State()

        def through(slopes: dict[Value, Value], early: str) -> Iterable[Value]:
            known = ((slope, self._slopes.get((leaves[leaf], early))) for leaf, slope in slopes.items())
            return (tiles("mul", slope, so_far[name]) for slope, name in known if name)

        for output in step.form.outputs:
            step.seed(output)
        direct = tape.pull(leaves)
        for early, name in self._offsets.items():
            result[name] = _total(tiles, [so_far[name], *through(direct, early)])
        for carry in self._active:
            slopes = dict(tape.adjoint.pull([(step.state[carry.after], tiles.value(1.0), ())], leaves))
            for (late, early), name in self._slopes.items():
                if late == key(carry):
                    # Slopes above 1 may overflow together while the cotangent stays 0, and inf * 0 is NaN.
                    slope = tiles("saturated", _total(tiles, through(slopes, early)))
                    result[name] = tiles.broadcast(slope, so_far[name].axes)
        return result

    def applied(self, frame: StepFrame, segment: Value, later: State) -> State:
        """The cotangents at the start of a segment, from those at its end."""
        tiles, kept = frame.tiles, self.kept.load(frame, segment)
        result = {early: kept[name] for early, name in self._offsets.items()}
        for (late, early), name in self._slopes.items():
            passed = tiles("where", tiles("eq", kept[name], 0.0), 0.0, tiles("mul", kept[name], later[late]))
            result[early] = tiles("add", result[early], passed)
        return result


def _total(tiles: Builder, terms: Iterable[Value]) -> Value:
    total = tiles.value(0.0)
    for term in terms:
        total = tiles("add", total, term)
    return total
