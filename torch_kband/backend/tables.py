"""Look-ups in learned tables, such as a bucketed position bias, that a backward kernel cannot undo without atomics."""

from contextlib import suppress

from torch_kband.backend import dynamo
from torch_kband.backend.extraction import extract
from torch_kband.backend.operations import Operation
from torch_kband.backend.regions import Candidate, trim_input_views
from torch_kband.backend.report import Kept
from torch_kband.formula.errors import Unsupported
from torch_kband.region.graph import Region


def leave_out_lookups(candidate: Candidate, operations: list[Operation]) -> None:
    """Inductor then stores what they find, and scatters its gradient. The rest still gets both kernels."""
    sources = candidate.members - candidate.results - set(candidate.wide)
    lookups = {x for x in sources if x.meaning.gathers and dynamo.example(x.node).requires_grad}
    if not lookups or candidate.unlifted or candidate.is_layer:
        return
    with suppress(Kept):  # the attempt to replace it will say why
        if (gradient := extract(candidate, operations).gradient) and not _derives(gradient.region):
            for source in sorted(sources, key=lambda source: -source.position):
                if source in lookups or candidate.members.isdisjoint(source.users):
                    candidate.members.remove(source)
            trim_input_views(candidate)


def _derives(region: Region) -> bool:
    from torch_kband.lower.derive import derive  # other warm starts never load the lowerings

    try:
        derive(region)
    except Unsupported:
        return False
    return True
