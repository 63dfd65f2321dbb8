"""From Dynamo's graph to the same graph with kernels in it."""

from functools import partial

import torch

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic.graph_breaks import pass_on_dynamic_sizes
from torch_kband.backend.dynamic.members import replace_symbolic
from torch_kband.backend.dynamic.size_reads import read_sizes_from_inputs
from torch_kband.backend.examples import real_inputs
from torch_kband.backend.extraction import extract, is_symbolic, region_of
from torch_kband.backend.layers import looks_like_a_mixer, with_layers
from torch_kband.backend.ledger import Job, Ledger
from torch_kband.backend.loops.stage import LoopStage
from torch_kband.backend.operations import Operation, read_graph
from torch_kband.backend.ops.trees import trees_folded
from torch_kband.backend.pairs import StaticHalves, operator_of
from torch_kband.backend.regions import Candidate, find_candidates
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import resolve
from torch_kband.backend.running import with_running
from torch_kband.backend.shares import Shares
from torch_kband.backend.splice import splice
from torch_kband.backend.tables import leave_out_lookups
from torch_kband.backend.unlifted import with_unlifted

# A score matrix with fewer entries stays in the GPU's cache, and Inductor's kernels take microseconds on it.
MIN_ELEMENTS = 2**20


def replace_regions(job: Job) -> list[RegionReport]:
    """Edits the graph in place. Whatever goes wrong, it still computes the same."""
    ledger = _ledger(job)
    loops = LoopStage(ledger)
    with ledger.surviving("cannot look for loops"), trees_folded(job.module.graph):
        loops.replace()
    with ledger.surviving("cannot read the graph"):
        read_sizes_from_inputs(job.module.graph)
        operations = read_graph(job.module.graph)
        candidates = with_unlifted(operations, find_candidates(operations))
        candidates = with_running(operations, candidates, MIN_ELEMENTS, job.settings.interpret)
        takes_all = _takes_all_layers(job, bool(ledger.reports) or any(map(looks_like_a_mixer, candidates)))
        candidates = with_layers(operations, candidates, job.settings, MIN_ELEMENTS, takes_all)
        for candidate in candidates:
            leave_out_lookups(candidate, operations)
        shares = Shares(operations, candidates)
        for candidate in candidates:
            if not loops.explains(candidate):
                _attempt(candidate, operations, shares, ledger)
    loops.close_bodies()
    job.module.recompile()
    if job.settings.capture_dir is not None and job.settings.fallback == "eager":
        with ledger.surviving("cannot keep sizes dynamic after this graph"):
            pass_on_dynamic_sizes(job.module)
    ledger.warn()
    return ledger.reports


def _takes_all_layers(job: Job, has_mixers: bool) -> bool:
    """The interpreter has no roofline. Beside attention or a recurrence, it leaves layers to the thorough modes."""
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in job.arguments)
    return job.settings.interpret and not on_gpu and (job.settings.thorough or not has_mixers)


def _ledger(job: Job) -> Ledger:
    if job.settings.capture_dir is None:
        return Ledger(job, resolve, MIN_ELEMENTS)
    from torch_kband.backend.capturing import CapturingLedger  # a warm start never loads the lowerings

    return CapturingLedger(job, MIN_ELEMENTS)


def _attempt(candidate: Candidate, operations: list[Operation], shares: Shares, ledger: Ledger) -> None:
    job, device = ledger.job, dynamo.example(candidate.seed.node).device
    with ledger.attempt(dynamo.line_text(candidate.seed.node)) as attempt:
        ledger.check_device(device)
        if candidate.passed_over:
            raise candidate.passed_over
        attempt.saves_memory = candidate.saves_memory
        may_grow = is_symbolic(candidate) and not candidate.unlifted
        if ledger.is_for_gpu(device) and candidate.cost < MIN_ELEMENTS and not may_grow:
            subject = "its operations read" if candidate.unlifted else "its score matrix has"
            raise Kept(Cause.TOO_SMALL, f"{subject} fewer than {MIN_ELEMENTS:,} entries")
        cut = extract(candidate, operations)
        inputs = partial(real_inputs, job.module, job.arguments, operations, cut)
        halves = StaticHalves(ledger, device, inputs, lambda: shares.of(region_of(candidate)), candidate.unlifted)
        if is_symbolic(candidate):
            replace_symbolic(candidate, cut, halves, attempt)
        else:
            splice(job.module.graph, cut, operator_of(halves, attempt, cut.region, cut.gradient))
