"""What the functions of one backward walk agree on."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from torch_kband.formula import build, derivatives, integers, rewrite
from torch_kband.formula.nodes import Expr, Index, Load, Output
from torch_kband.formula.recurrence import Carry, Recurrence
from torch_kband.lower.backward.collector import Collector, Skip
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.steps.independence import MAX_STATE, Walk, power_below, walks
from torch_kband.lower.steps.state_frame import lane_sizes
from torch_kband.lower.writer import KernelDraft, cdiv

LARGEST_TILE = 2**18  # entries; also of all the gradients that add up on chip


def backward_walks(form: Recurrence, wiring: Wiring) -> list[Walk]:
    """Of the results that have a cotangent. Each has that cotangent for its target."""

    def by_choice(node: Expr, visit: rewrite.Visit) -> Expr | None:
        """A table that is read where the state says: its gradient can only add up on chip."""
        if isinstance(node, Load) and node.tensor.name in wiring.gradients:
            for dim, position in enumerate(node.indices):
                if form.reads_state(position):
                    size = node.tensor.spec.shape[dim]
                    row = integers.index_over(rewrite.fresh_index(size, [node], "row").name, size)
                    entry = visit(
                        Load(node.tensor, (*node.indices[:dim], row, *node.indices[dim + 1 :]), node.precision)
                    )
                    chosen = build.where(build.apply("eq", row, position), entry, build.ZERO)
                    return rewrite.reduce("sum", row, chosen) if isinstance(row, Index) else chosen
        return None

    def read(value: Expr) -> Expr:
        return (
            rewrite.transform_opened(value, by_choice)
            if any(by_choice(x, lambda y: y) for x in value.loads())
            else value
        )

    def given(results: Sequence[Output]) -> Iterator[Output]:
        return (Output(target, read(x.value)) for x in results if (target := wiring.cotangent(x.target)))

    carries = tuple(Carry(x.before, x.after, x.initial, read(x.update)) for x in form.carries)
    return walks(Recurrence(form.time, carries, tuple(given(form.outputs)), tuple(given(form.finals))))


def active_carries(form: Recurrence, wiring: Wiring) -> list[Carry]:
    """Those through which a gradient can reach an input that needs one."""
    found: list[Carry] = []
    while True:
        is_active = _activity(form, wiring, found)
        reached = [x for x in form.carries if is_active(x.initial) or is_active(x.update)]
        if len(reached) == len(found):
            return found
        found = reached


def _activity(form: Recurrence, wiring: Wiring, carries: Sequence[Carry]) -> Callable[[Expr], bool]:
    return derivatives.activity(
        lambda x: isinstance(x, Load) and (x.tensor.name in wiring.gradients or form.carry_of(x) in carries)
    )


class Route:
    """Time is cut into segments for different programs, those into chunks whose first state is kept, and those into
    blocks of steps that are written out."""

    def __init__(
        self,
        draft: KernelDraft,
        walk: Walk,
        wiring: Wiring,
        collector: Collector,
        schedule: Schedule,
        skip: Skip | None = None,
    ) -> None:
        self.draft, self.walk, self.wiring, self.collector = draft, walk, wiring, collector
        self.schedule, self.skip, form = schedule, skip, walk.form
        draft.learn_sizes(*walk.targets, *walk.step_loads, *(carry.initial for carry in form.carries))
        self.lanes = lane_sizes(walk, min(schedule.values, power_below(MAX_STATE // walk.widest)))
        self.active = active_carries(form, wiring)
        self.segment = Index("segment", schedule.segments)
        self.chunk = max(schedule.columns, schedule.rows) if form.carries else schedule.rows  # steps
        self.chunks = Index(f"{form.time.name}_by{self.chunk}", cdiv(form.time.extent, self.chunk))
        draft.sizes[self.chunks] = draft.size_text(form.time, self.chunk)
        is_active = _activity(form, wiring, ())
        self.is_steady = cache(lambda x: form.time not in x.free and is_active(x) and not form.reads_state(x))
