"""Which inputs of a region each of its tensors passes gradients to."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch_kband.region.graph import Gradient, Loop, Ref, Region, Step, renumbered

Sources = frozenset[int]
_NONE: Sources = frozenset()
_STOPS = frozenset(
    {"detach", "new_empty_strided"}
    | {form.format(name) for name in ("zeros", "ones", "full", "empty") for form in ("{}_like", "new_{}")}
)


def sources_of(region: Region, active: Collection[int]) -> list[Sources]:
    """By the tensors' numbers. Only the `active` inputs need gradients."""
    return _spread(region, [frozenset({n}) if n in active else _NONE for n in range(len(region.inputs))])


def gradient_of(region: Region, active: Collection[int]) -> Gradient | None:
    """Without the inputs that no gradient reaches, which get None in eager too, and without constant outputs."""
    sources = sources_of(region, active)
    reached = [sources[ref.number] for ref in region.outputs]
    given = tuple(number for number, inputs in enumerate(reached) if inputs)
    return Gradient(region, tuple(sorted(_NONE.union(*reached))), given) if given else None


def without_gradients(region: Region) -> Region:
    """As it runs under `torch.no_grad()`. One without steps returns its input itself, which keeps its gradient."""
    if not region.steps:
        return region
    count = len(region.inputs)
    stops = [Step("detach", "default", (("self", Ref(n)),), (spec,)) for n, spec in enumerate(region.inputs)]
    refs = [Ref(count + number) for number in range(len(region.specs))]
    outputs = tuple(refs[ref.number] for ref in region.outputs)
    return replace(region, steps=(*stops, *renumbered(region.steps, refs)), outputs=outputs)


def _spread(region: Region, inputs: Sequence[Sources]) -> list[Sources]:
    found = list(inputs)
    for step in region.steps:
        operands = [found[ref.number] for ref in step.refs()]
        if loop := step.loop:
            found += _through(loop, operands)
        else:
            own = _NONE if step.name in _STOPS else _NONE.union(*operands)
            found += [own if x.dtype.is_floating_point or x.dtype.is_complex else _NONE for x in step.results]
    return found


def _through(loop: Loop, operands: list[Sources]) -> list[Sources]:
    count = len(loop.carries)
    while True:
        inner = _spread(loop.body, operands)
        results = [inner[ref.number] for ref in loop.body.outputs]
        carries = [old | new for old, new in zip(operands[:count], results)]
        if carries == operands[:count]:
            return results
        operands = carries + operands[count:]
