"""Where the reverse walk gets the cotangents of the rows' results from."""

from dataclasses import dataclass, replace

from torch_kband.formula import build, derivatives
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Named
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.pairwise import Pairwise, Sweep


@dataclass(frozen=True)
class Seeds:
    factor: float  # of every gradient. It is applied last, so that a cotangent is multiplied just as it was loaded
    outputs: tuple[tuple[Expr, Expr], ...]  # each output's value and its cotangent
    # The sweeps that a gradient reaches. One whose cotangent is None has it worked out by the forward walk.
    results: dict[Sweep, Expr | None]


def seeds_of(shape: Pairwise, wiring: Wiring) -> Seeds:
    outputs = []
    for output in shape.outputs:
        if cotangent := wiring.cotangent(output.target):
            if shape.row not in cotangent.free:
                raise Unsupported("an output is the same in every row")
            once = (build.apply("eq", index, Const(0)) for index in shape.batch if index not in cotangent.free)
            outputs.append((output.value, build.where(build.all_of(once), cotangent, build.ZERO)))
    if any(shape.row not in sweep.result.free for sweep in shape.sweeps):
        raise Unsupported("a sum is the same in every row")
    seeds = Seeds(1.0, tuple(outputs), {})
    if len(factors := {build.constant_factor(value)[0] for value, _ in outputs}) == 1:
        unscaled = tuple((build.constant_factor(value)[1], cotangent) for value, cotangent in outputs)
        seeds = Seeds(factors.pop(), unscaled, {})

    direct = derivatives.pulled(seeds.outputs, derivatives.activity(lambda expr: isinstance(expr, Named)))
    results: dict[Sweep, Expr | None] = {}
    for sweep in reversed(shape.sweeps):
        if any(_reaches(later.weight, sweep.result) for later in results):
            results[sweep] = None
        elif found := direct.get(sweep.result):
            needs_sum = shape.channel in found.free - sweep.result.free
            needs_state = any(shape.channel in name.free for name in found.names())
            results[sweep] = None if needs_sum or needs_state else found
    return replace(seeds, results=results)


def _reaches(expr: Expr, result: Named) -> bool:
    return derivatives.activity(lambda node: node is result)(expr)
