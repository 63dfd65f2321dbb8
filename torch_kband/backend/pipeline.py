"""From Dynamo's graph to the same graph with kernels in it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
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
from torch_kband.backend.splice import splice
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
    reports = []
    try:
        operations = read_graph(job.module.graph)
        candidates = find_candidates(operations)
    except Exception as error:
        operations, candidates, troubles = [], [], {f"cannot read the graph: {error!r}": error}
    for candidate in candidates:
        reports.append(_Attempt(job, operations, candidate, troubles).run())
    job.module.recompile()
    for message, cause in troubles.items():
        give_up(job.settings, message, cause)
    return reports


class _Attempt:
    def __init__(
        self, job: Job, operations: list[Operation], candidate: Candidate, troubles: dict[str, BaseException | None]
    ) -> None:
        self.job, self.operations, self.candidate, self.troubles = job, operations, candidate, troubles
        self.report = RegionReport(str(dynamo.line_of(candidate.seed.node) or "unknown line"))

    def run(self) -> RegionReport:
        report, started, cut, kernel = self.report, time.monotonic(), None, None
        try:
            self._check_worth()
            cut = extract(self.candidate, self.operations)
            kernel = self._kernel(cut)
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

    def _check_worth(self) -> None:
        device = dynamo.example(self.candidate.seed.node).device
        if device.type == "cuda" and self.candidate.cost < MIN_ELEMENTS:
            raise Kept(Cause.TOO_SMALL, f"its score matrix has fewer than {MIN_ELEMENTS:,} entries")
        if device.type != "cuda" and not (device.type == "cpu" and self.job.settings.interpret):
            raise Kept(Cause.NO_GPU, f"its tensors are on {device.type}; KBAND_INTERPRET=1 interprets kernels on a CPU")

    def _kernel(self, cut: Cut) -> Kernel:
        job, report = self.job, self.report
        inputs = partial(real_inputs, job.module, job.arguments, self.operations, cut)
        request = Request(cut.region, cut.device, report.short_line, inputs, job.settings, job.inductor_options)
        entry, report.cached = resolve(request, self._note)
        report.lowering, report.schedule, report.error = entry.lowering, entry.schedule, entry.error
        report.milliseconds, report.baseline_milliseconds = entry.milliseconds, entry.baseline_milliseconds
        report.baseline, report.trials = entry.baseline, entry.trials
        if entry.loss:
            raise Kept(Cause.SLOWER if entry.loss.kind == "slower" else Cause.FAILED_GATE, entry.loss.text)
        assert entry.kernel is not None
        return entry.kernel
