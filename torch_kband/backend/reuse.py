"""The gate and the race for a kernel that won under other versions. A warm start never imports this."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from torch_kband.backend.searching import task_for
from torch_kband.backend.sized_search import checked_sizes, family_task
from torch_kband.cache.entry import Entry
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.sized import SizedKernel, holding
from torch_kband.kernel.sizes import evaluate_size
from torch_kband.lower.schedule import RegionSpace
from torch_kband.lower.sized.space import SizedSpace
from torch_kband.measure.client import PATIENT_BASELINE_SECONDS, Gate
from torch_kband.region.family import Family, Sizes
from torch_kband.search.text import shown

if TYPE_CHECKING:
    from torch_kband.backend.resolve import Request


def verified_again(entry: Entry, request: "Request", space: RegionSpace | None, family: Family | None) -> Entry | str:
    """The entry with today's error and times, or why its kernel is of no use. Raises `GateError`."""
    assert entry.kernel is not None
    written, variants = entry.text is not None, list[Kernel]()
    if family is None:
        task = task_for(request.task(), space)
    else:
        sized = SizedKernel.from_dict(entry.sized or {})
        sizes, variants = _sizes(sized, family, request), [variant.kernel for variant in sized.variants[1:]]
        if missing := next((one for one in sizes if family.at(one) is None), None):
            return f"the function cannot be traced at the sizes {missing}"
        task = family_task(request, family, sizes)
    with Gate(task, baseline_seconds=PATIENT_BASELINE_SECONDS if written else None) as gate:
        verdict = gate.verdict(entry.kernel, written)
        if fault := verdict.fault or next(filter(None, (gate.verdict(kernel).fault for kernel in variants)), None):
            return shown(fault)
        if not verdict.wins:
            return f"it takes {verdict.milliseconds:.3g} ms against {verdict.baseline_milliseconds:.3g} ms"
        [trial] = gate.trials([entry.kernel], math.inf) if verdict.milliseconds else [None]
    return replace(
        entry,
        error=verdict.error,
        milliseconds=verdict.milliseconds,
        baseline_milliseconds=verdict.baseline_milliseconds,
        baseline=verdict.baseline,
        gpu_milliseconds=trial.milliseconds if trial else None,
        inductor_options=request.inductor_options,
    )


def _sizes(sized: SizedKernel, family: Family, request: "Request") -> list[Sizes]:
    """Those of its race, then those that name its binaries, then whichever others a search would check today."""
    sizes = [example for variant in sized.variants for example in variant.examples]
    places, condition = [(size.input, size.dim) for size in family.free], sized.variants[0].condition
    with suppress(Unsupported):
        today = checked_sizes(SizedSpace(family, lambda lengths: sizes[0]), request.device)
        sizes += [one for one in today if evaluate_size(condition, holding(places, one))]
    return list(dict.fromkeys(sizes))
