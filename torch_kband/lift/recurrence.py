"""A region with one loop as a recurrence. The work before and after the loop becomes part of its step."""

from collections.abc import Callable
from functools import partial

from torch_kband.formula import integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Index, Load, Output, Tensor
from torch_kband.formula.outputs import substituted, unmerged
from torch_kband.formula.recurrence import Carry, Recurrence
from torch_kband.lift.call import Indices
from torch_kband.lift.lifter import Lifter, checked, whole
from torch_kband.region.graph import Loop, Ref, Region

Element = Callable[[Indices], Expr]


def lift_recurrence(region: Region) -> Recurrence:
    """Raises `Unsupported`. Carries are written over indices `s<carry>_<dimension>`, and time is `t`."""
    if len(region.loops) != 1:
        raise Unsupported(f"a kernel runs one loop, and this region has {len(region.loops)}")
    try:
        return _LoopLifter(region).recurrence()
    except RecursionError:
        raise Unsupported("the chain of operations is too long") from None


def _load(tensor: Tensor, indices: Indices) -> Expr:
    return Load(tensor, indices, tensor.spec.dtype)


class _LoopLifter:
    def __init__(self, region: Region) -> None:
        [self.loop] = [loop] = region.loops
        position = next(number for number, step in enumerate(region.steps) if step.loop)
        first = len(region.inputs) + sum(len(step.results) for step in region.steps[:position])
        specs, count = region.steps[position].results, len(loop.carries)
        self.time = Index("t", loop.length)
        self.before = [Tensor(f"state{number}", spec, True) for number, spec in enumerate(specs[:count])]
        self.after = [Tensor(f"next{number}", spec, True) for number, spec in enumerate(specs[:count])]
        self.rows = {Tensor(f"rows{n}", spec, True): loop.body.outputs[n] for n, spec in enumerate(specs) if n >= count}
        results = enumerate([*self.before, *self.rows], first)
        self.outer = Lifter(region, {Ref(number): partial(_load, tensor) for number, tensor in results})

        inputs: list[Element] = [partial(_load, tensor) for tensor in self.before]
        inputs += [partial(self._slice, ref) for ref in loop.sequences]
        inputs += [partial(self.outer.element, ref) for ref in loop.shared]
        # Readers of a new value name it, so that its update stands once.
        stateful = _made_from_carries(loop)
        self.owners = {ref: n for n, ref in reversed(list(enumerate(loop.body.outputs[:count]))) if ref in stateful}
        given: dict[Ref, Element] = {ref: partial(_load, self.after[number]) for ref, number in self.owners.items()}
        self.body = Lifter(loop.body, given | {Ref(number): element for number, element in enumerate(inputs)})

    def _slice(self, sequence: Ref, indices: Indices) -> Expr:
        return self.outer.element(sequence, (self.time, *indices))

    def recurrence(self) -> Recurrence:
        outputs, finals = [], []
        for output in unmerged(self.outer.outputs()):
            if any(load.tensor in self.rows for load in output.value.loads()):
                outputs.append(self._at_its_step(output))
            else:
                finals.append(output)
        carries = tuple(map(self._carry, range(len(self.before))))
        return _without_unread(Recurrence(self.time, carries, tuple(outputs), tuple(finals)))

    def _carry(self, number: int) -> Carry:
        before, ref = whole(self.before[number], f"s{number}"), self.loop.body.outputs[number]
        update = self.body.derived if self.owners.get(ref) == number else self.body.element
        initial = self.outer.element(self.loop.carries[number], before.indices)
        return Carry(before, self.after[number], initial, checked(update(ref, before.indices), before.precision))

    def _at_its_step(self, output: Output) -> Output:
        loads = output.value.loads()
        steps = {load.indices[0] for load in loads if load.tensor in self.rows}
        if len(steps) > 1 or any(load.tensor in self.before for load in loads):
            raise Unsupported("a result mixes the rows of different steps")
        [step] = steps
        coefficients, offset = integers.linear_parts(step)
        match list(coefficients.items()):
            case [(Index() as index, 1 | -1 as sign)] if index in output.target.free:
                if integers.within(step, self.time.extent):
                    raise Unsupported("a result joins the loop's rows with others")
                [output] = substituted((output,), {index: integers.affine([(self.time, sign)], -sign * offset)})
            case _:
                raise Unsupported("a result does not take one row from each step")

        def rule(node: Expr, _: rewrite.Visit) -> Expr | None:
            if isinstance(node, Load) and node.tensor in self.rows:
                return self.body.element(self.rows[node.tensor], node.indices[1:])
            return None

        return Output(output.target, rewrite.transform_opened(output.value, rule))


def _made_from_carries(loop: Loop) -> set[Ref]:
    carries = {Ref(number) for number in range(len(loop.carries))}
    made, count = set[Ref](), len(loop.body.inputs)
    for step in loop.body.steps:
        if any(ref in carries or ref in made for ref in step.refs()):
            made.update(Ref(count + part) for part in range(len(step.results)))
        count += len(step.results)
    return made


def _without_unread(form: Recurrence) -> Recurrence:
    read = form.carries_behind(output.value for output in (*form.outputs, *form.finals))
    return Recurrence(form.time, tuple(x for x in form.carries if x in read), form.outputs, form.finals)
