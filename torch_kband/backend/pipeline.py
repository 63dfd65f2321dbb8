"""From Dynamo's graph to the same graph with kernels in it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.fx import GraphModule

from torch_kband.backend import dynamo
from torch_kband.backend.dump import dump
from torch_kband.backend.examples import real_inputs
from torch_kband.backend.extraction import Cut, extract
from torch_kband.backend.operations import Operation, read_graph
from torch_kband.backend.regions import Candidate, find_candidates
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import Request, give_up, resolve
from torch_kband.backend.shares import Shares
from torch_kband.backend.splice import splice
from torch_kband.backend.unlifted import with_unlifted
from torch_kband.kernel.plan import Kernel
from torch_kband.settings import Settings

# A score matrix with fewer entries stays in the GPU's cache, and Inductor's kernels take microseconds on it.
MIN_ELEMENTS = 2**20
_UNEXPECTED = (Cause.NOT_CACHED, Cause.FAILED_GATE, Cause.FAULT)


@dataclass(frozen=True)
class Job:
    module: GraphModule
    arguments: Sequence[Any]
    settings: Settings
    inductor_options: dict[str, Any]


def replace_regions(job: Job) -> list[RegionReport]:
    """Edits the graph in place. Whatever goes wrong, it still computes the same."""
    troubles: dict[str, BaseException | None] = {}
    operations: list[Operation] = []
    candidates: list[Candidate] = []
    try:
        operations = read_graph(job.module.graph)
        candidates = find_candidates(operations)
        candidates = with_unlifted(operations, candidates)
    except Exception as error:
        troubles[f"cannot read the graph: {error!r}"] = error
    editor = _Editor(job, operations, Shares(operations, candidates), troubles)
    reports = [editor.attempt(candidate) for candidate in candidates]
    job.module.recompile()
    for message, cause in troubles.items():
        give_up(job.settings, message, cause)
    return reports


class _Editor:
    def __init__(
        self, job: Job, operations: list[Operation], shares: Shares, troubles: dict[str, BaseException | None]
    ) -> None:
        self.job, self.operations, self.shares, self.troubles = job, operations, shares, troubles
        self.resolved: dict[Any, tuple[Kernel | Exception, RegionReport]] = {}

    def attempt(self, candidate: Candidate) -> RegionReport:
        report = RegionReport(str(dynamo.line_of(candidate.seed.node) or "unknown line"))
        started, cut, kernel = time.monotonic(), None, None
        try:
            self._check_worth(candidate)
            cut = extract(candidate, self.operations)
            outcome, report = self._resolve_once(cut, candidate.unlifted, report)
            if isinstance(outcome, Exception):
                raise outcome
            kernel = outcome
            splice(self.job.module.graph, cut, kernel)
            # Escaped, because a line break in the user's file name would end the comment.
            report.source = f"# {report.short_line.encode('unicode_escape').decode()}\n{kernel.source}"
            report.status = "replaced"
        except Exception as error:
            kept = error if isinstance(error, Kept) else Kept(Cause.FAULT, f"{type(error).__name__}: {error}")
            report.reason, report.lowering = str(kept), None
            if kept.cause in _UNEXPECTED:
                self.troubles[f"the region at {report.short_line} is left to Inductor. It {kept}"] = error
        report.seconds = time.monotonic() - started
        if cut and self.job.settings.dump_dir:
            try:
                dump(self.job.settings.dump_dir, cut.region, cut.device, kernel, report)
            except OSError as error:
                self._note(error)
        return report

    def _note(self, error: Exception) -> None:
        self.troubles[str(error)] = error

    def _check_worth(self, candidate: Candidate) -> None:
        device = dynamo.example(candidate.seed.node).device
        if device.type == "cuda" and candidate.cost < MIN_ELEMENTS:
            subject = "its operations read" if candidate.unlifted else "its score matrix has"
            raise Kept(Cause.TOO_SMALL, f"{subject} fewer than {MIN_ELEMENTS:,} entries")
        if device.type != "cuda" and not (device.type == "cpu" and self.job.settings.interpret):
            raise Kept(Cause.NO_GPU, f"its tensors are on {device.type}; KBAND_INTERPRET=1 interprets kernels on a CPU")

    def _resolve_once(
        self, cut: Cut, unlifted: str | None, report: RegionReport
    ) -> tuple[Kernel | Exception, RegionReport]:
        """Equal regions of a graph share one outcome, a failure too."""
        job, key = self.job, (cut.region.key, cut.device, unlifted)
        if key in self.resolved:
            outcome, first = self.resolved[key]
            return outcome, replace(first, line=report.line, cached=first.cached or first.trials > 0)
        inputs = partial(real_inputs, job.module, job.arguments, self.operations, cut)
        request = Request(
            cut.region,
            cut.device,
            report.short_line,
            inputs,
            job.settings,
            job.inductor_options,
            share=partial(self.shares.of, cut.region),
            unlifted=unlifted,
        )
        try:
            outcome = resolve(request, report, self._note)
        except Exception as error:
            outcome = error
        self.resolved[key] = outcome, replace(report)
        return outcome, report
