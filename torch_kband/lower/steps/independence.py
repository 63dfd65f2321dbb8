"""Which indices of a recurrence are independent, so that programs can share them out, and which a step mixes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import TopologicalSorter
from math import prod

from torch_kband.formula import integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load, Output
from torch_kband.formula.outputs import substituted
from torch_kband.formula.recurrence import Carry, Recurrence

MAX_STATE = 2**15  # entries that one program holds
_MOST_WHOLE = 256  # entries of an output along indices that the state lacks; more go to further programs

Slot = tuple[int, Index]  # an index of one equation; those of the carries come first


def padded_size(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


def power_below(count: int) -> int:
    """The largest power of two up to the count, and at least 1."""
    return 1 << max(count.bit_length() - 1, 0)


def own_indices(target: Load) -> list[Index]:
    return [index for position in target.indices for index in sorted(position.free, key=lambda x: x.name)]


@dataclass(frozen=True)
class Walk:
    """What one kernel computes. An independent index has one name in all equations, and carries are read at it."""

    form: Recurrence  # a carry stands after those whose new values it reads
    independent: tuple[Index, ...]

    @cached_property
    def targets(self) -> list[Load]:
        return [x.before for x in self.form.carries] + [x.target for x in (*self.form.outputs, *self.form.finals)]

    @cached_property
    def mixed(self) -> tuple[Index, ...]:
        """The indices that lie whole in every program."""
        widest_first = sorted(self.targets, key=lambda target: -len(target.free - {self.form.time}))
        indices = dict.fromkeys(index for target in widest_first for index in own_indices(target))
        return tuple(index for index in indices if index not in (*self.independent, self.form.time))

    @cached_property
    def step_nodes(self) -> list[Expr]:
        values = [x.update for x in self.form.carries] + [x.value for x in self.form.outputs]
        return list(dict.fromkeys(node for value in values for node in value.walk()))

    @cached_property
    def step_loads(self) -> list[Load]:
        """What a step reads from memory."""
        return [node for node in self.step_nodes if isinstance(node, Load) and not self.form.carry_of(node)]

    def stages(self, wanted: int) -> int:
        """Triton's pipeliner crashes on a load whose address depends on the state."""
        return 1 if any(map(self.form.reads_state, self.step_loads)) else wanted

    def width(self, expr: Expr) -> int:
        """The entries of its tile for one value of each independent index."""
        return prod(padded_size(index.extent) for index in expr.free - {*self.independent, self.form.time})

    @property
    def state_entries(self) -> int:
        return sum(self.width(carry.before) for carry in self.form.carries)

    @property
    def widest(self) -> int:
        return max(self.state_entries, *map(self.width, self.targets))

    @property
    def channels(self) -> int:
        return prod(index.extent for index in self.independent)


def walks(form: Recurrence) -> list[Walk]:
    """Results with unrelated independent indices get a walk each. Raises `Unsupported` if a state is too large."""
    outputs, finals = ([piece for x in group for piece in _pieces(form, x)] for group in (form.outputs, form.finals))
    form, independent = _aligned(replace(form, outputs=tuple(outputs), finals=tuple(finals)))
    spans = {x: x.target.free & set(independent) for x in (*form.outputs, *form.finals)}
    found = []
    while spans:
        widest = max(spans.values(), key=len)
        taken = {x for x, span in spans.items() if span <= widest}
        spans = {x: span for x, span in spans.items() if x not in taken}
        outputs, finals = ([x for x in group if x in taken] for group in (form.outputs, form.finals))
        part = Recurrence(form.time, needed_carries(form, [x.value for x in taken]), tuple(outputs), tuple(finals))
        found.append(Walk(part, tuple(index for index in independent if index in widest)))
    for walk in found:
        if (entries := max(walk.state_entries, *map(walk.width, walk.targets))) > MAX_STATE:
            raise Unsupported(f"a step mixes {entries} entries of its state, and the limit is {MAX_STATE}")
        if any(index.extent >= 2**30 for index in (*walk.independent, form.time)):
            raise Unsupported("an axis of the loop is 2**30 long or more")
    return found


def needed_carries(form: Recurrence, values: Sequence[Expr]) -> tuple[Carry, ...]:
    """Those that the values depend on, each after the ones whose new values it reads."""
    read = form.carries_behind(values)
    by_after = {carry.after: carry for carry in form.carries if carry in read}
    needs = {x: [by_after[y.tensor] for y in x.update.loads() if y.tensor in by_after] for x in by_after.values()}
    return tuple(TopologicalSorter(needs).static_order())


def _pieces(form: Recurrence, output: Output) -> Iterator[Output]:
    """An output that concatenates, as one for each piece: each may then read the state at its own indices."""
    for index in own_indices(output.target):
        if index is not form.time and (seam := rewrite.seam(index, output.value)) is not None:
            first, second = (integers.index_over(index.name, size) for size in (seam, index.extent - seam))
            for position in (first, integers.shifted(second, seam)):
                yield from _pieces(form, *substituted((output,), {index: position}))
            return
    yield output


def _aligned(form: Recurrence) -> tuple[Recurrence, list[Index]]:
    """With one name for the indices that reads of the state tie together. Gives the independent ones too."""
    equations = [Output(x.before, x.update) for x in form.carries] + [*form.outputs, *form.finals]
    owns = [[index for index in own_indices(x.target) if index is not form.time] for x in equations]
    family = {(number, index): (number, index) for number, own in enumerate(owns) for index in own}
    moved: set[Slot] = set()
    for number, equation in enumerate(equations):
        for load, carry in ((x, y) for x in equation.value.loads() if (y := form.carry_of(x))):
            for own, position in zip(carry.before.indices, load.indices):
                if not isinstance(own, Index):
                    continue
                slot = (form.carries.index(carry), own)
                if isinstance(position, Index) and position in owns[number] and position.extent == own.extent:
                    old, new = family[number, position], family[slot]
                    family = {member: new if head == old else head for member, head in family.items()}
                else:
                    moved.add(slot)
    repeats = Counter((number, head) for (number, _), head in family.items())  # as in a transposed read
    mixed = {family[slot] for slot in moved} | {head for (_, head), count in repeats.items() if count > 1}
    for number, equation in enumerate(equations) if mixed else ():
        room = _MOST_WHOLE if number >= len(form.carries) and form.reads_state(equation.value) else 0
        for index in reversed(owns[number]):
            if family[number, index] == (number, index) and index.extent <= room:
                mixed.add((number, index))
                room //= index.extent

    heads, seen = list(dict.fromkeys(family.values())), Counter[tuple[int, Slot]]()
    names: list[dict[Index, Expr]] = [{} for _ in equations]
    for (number, index), head in family.items():
        name = f"{'m' if head in mixed else 'c'}{heads.index(head)}{'x' * seen[number, head]}"
        names[number][index] = Index(name, index.extent)
        seen[number, head] += 1
    renamed = [substituted((equation,), own)[0] for equation, own in zip(equations, names)]
    carries = tuple(
        Carry(new.target, carry.after, rewrite.substitute(carry.initial, own), new.value)
        for carry, new, own in zip(form.carries, renamed, names)
    )
    results, count = tuple(renamed[len(carries) :]), len(form.outputs)
    independent = [Index(f"c{number}", head[1].extent) for number, head in enumerate(heads) if head not in mixed]
    return Recurrence(form.time, carries, results[:count], results[count:]), independent
