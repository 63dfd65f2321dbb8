"""A region in words, kept with its entry. A key is only a hash, and cannot say how two regions differ."""

from collections.abc import Iterable

from torch_kband.kernel.sized import size_name
from torch_kband.region.family import Family
from torch_kband.region.graph import Region, dtype_name

# Which of these a graph holds depends on its inputs' layouts and dtypes.
_INCIDENTAL = frozenset({"view", "_unsafe_view", "clone", "expand", "alias", "_to_copy", "squeeze", "unsqueeze"})


def subject_of(region: Region, line: str, family: Family | None = None) -> dict[str, str]:
    forward, gradient = region.forward, region.gradient
    steps = (step for graph in (forward, *(loop.body for loop in forward.loops)) for step in graph.steps)
    subject = {
        "line": line,
        "pass": "backward" if gradient else "forward",
        "operations": " ".join(sorted({step.name for step in steps} - _INCIDENTAL)),
        "dtypes": " ".join(dtype_name(spec.dtype) for spec in forward.inputs),
        "alignment": " ".join("16" if spec.aligned else "1" for spec in forward.inputs),
    }
    if gradient:
        subject["gradients"] = f"of inputs {list(gradient.wanted)} from outputs {list(gradient.given)}"
    if family is None:
        shapes, strides = (_lists(getattr(x, name) for x in forward.inputs) for name in ("shape", "strides"))
        return subject | {"shapes": shapes, "strides": strides}
    other = (family.at(family.near([2 * size + 1 for size in family.traced])) or region).forward
    free = {(size.input, size.dim) for size in family.free}
    masked = (
        [
            "*" if size != theirs or (number, dim) in free else size
            for dim, (size, theirs) in enumerate(zip(a.shape, b.shape))
        ]
        for number, (a, b) in enumerate(zip(forward.inputs, other.inputs))
    )
    ranges = (f"{size_name((x.input, x.dim))} from {x.least}{f' to {x.most}' * bool(x.most)}" for x in family.free)
    return subject | {"shapes": _lists(masked), "size ranges": ", ".join(ranges)}


def _lists(rows: Iterable[Iterable[object]]) -> str:
    return " ".join(f"[{','.join(map(str, row))}]" for row in rows)
