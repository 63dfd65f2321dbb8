"""What one compile has tried: the outcome for each distinct region, and the troubles to warn of at the end."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.fx import GraphModule

from torch_kband.backend.evidence import collected
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import Request, give_up
from torch_kband.backend.shares import Share
from torch_kband.kernel.plan import Kernel
from torch_kband.measure.protocol import UNRACED
from torch_kband.region.family import Family
from torch_kband.region.graph import Region
from torch_kband.settings import Settings

if TYPE_CHECKING:
    from torch_kband.backend.sized import FamilyKernel

Outcome = TypeVar("Outcome")
Resolve = Callable[[Request, RegionReport, Callable[[Exception], None]], Kernel]
_UNEXPECTED = (Cause.NOT_CACHED, Cause.FAILED_GATE, Cause.FAULT)


@dataclass(frozen=True)
class Job:
    module: GraphModule
    arguments: Sequence[Any]
    settings: Settings
    inductor_options: dict[str, Any]
    is_throwaway: bool = False  # neither the call's results nor its model will be used


@dataclass
class Attempt:
    report: RegionReport
    request: Request | None = None
    kernel: Kernel | None = None
    backward: "Attempt | None" = None
    runs_eagerly: bool = False  # if it is kept
    saves_memory: bool = False  # its kernels are used even if they are slower


class Ledger:
    def __init__(self, job: Job, resolve: Resolve, min_elements: int) -> None:
        self.job, self._resolve, self.min_elements = job, resolve, min_elements
        self.reports: list[RegionReport] = []
        self._troubles: dict[str, BaseException | None] = {}
        self._resolved: dict[Any, tuple[Any, RegionReport]] = {}

    @contextmanager
    def surviving(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._troubles[f"{problem}: {error!r}"] = error

    @contextmanager
    def attempt(self, line: str) -> Iterator[Attempt]:
        """One line of the report. The region counts as replaced if the block gets its kernel and raises nothing."""
        with self._trying(line, "the region") as attempt:
            try:
                yield attempt
            finally:
                attempt.report.backward = attempt.backward.report if attempt.backward else None
            assert attempt.kernel or (attempt.backward and attempt.backward.kernel)
            attempt.report.status = "replaced"
            # Escaped, because a line break in the user's file name would end the comment.
            comment = attempt.report.short_line.encode("unicode_escape").decode()
            for part in filter(None, (attempt, attempt.backward)):
                if part.kernel:
                    part.report.source, part.report.status = f"# {comment}\n{part.kernel.source}", "replaced"
        self.reports.append(attempt.report)
        for part in filter(None, (attempt, attempt.backward)):
            self._dump(part)

    @contextmanager
    def backward_of(self, forward: Attempt) -> Iterator[Attempt]:
        """If the block raises, the report of the backward pass has a reason."""
        with self._trying(forward.report.line, "the backward pass of the region") as forward.backward:
            forward.backward.runs_eagerly, forward.backward.saves_memory = forward.runs_eagerly, forward.saves_memory
            yield forward.backward

    @contextmanager
    def _trying(self, line: str, subject: str) -> Iterator[Attempt]:
        started, attempt = time.monotonic(), Attempt(RegionReport(line))
        try:
            yield attempt
        except Exception as error:
            self.keep(attempt.report, error, subject)
        attempt.report.seconds = time.monotonic() - started

    def _dump(self, attempt: Attempt) -> None:
        if attempt.request and attempt.report.key and (evidence := collected()):
            evidence.regions[attempt.report.key] = attempt.request.region
        if (request := attempt.request) and (folder := self.job.settings.dump_dir):
            from torch_kband.backend.dump import dump

            try:
                dump(folder, request.region, request.device, attempt.kernel, attempt.report)
            except OSError as error:
                self._note(error)

    def keep(self, report: RegionReport, error: Exception, subject: str = "the region") -> None:
        kept = error if isinstance(error, Kept) else Kept(Cause.FAULT, f"{type(error).__name__}: {error}")
        report.status, report.reason, report.lowering, report.source = "kept", str(kept), None, None
        if report.backward:
            report.backward.status, report.backward.lowering, report.backward.source = "kept", None, None
        if kept.cause in _UNEXPECTED:
            self._troubles[f"{subject} at {report.short_line} is left to Inductor. It {kept}"] = error

    def check_device(self, device: torch.device) -> None:
        if device.type != "cuda" and not (device.type == "cpu" and self.job.settings.takes_cpu_tensors):
            raise Kept(Cause.NO_GPU, f"its tensors are on {device.type}; KBAND_INTERPRET=1 interprets kernels on a CPU")

    def is_for_gpu(self, device: torch.device) -> bool:
        """CPU tensors get this far only to be interpreted, or to stand for a GPU's in a capture."""
        return device.type == "cuda" or not self.job.settings.interpret

    def request(
        self,
        attempt: Attempt,
        region: Region,
        device: torch.device,
        real_inputs: Callable[[], Sequence[torch.Tensor] | None],
        share: Callable[[], Share],
        unlifted: str | None = None,
    ) -> Request:
        job, label, eagerly = self.job, attempt.report.short_line, attempt.runs_eagerly
        options = job.inductor_options | ({UNRACED: True} if attempt.saves_memory else {})
        attempt.request = Request(region, device, label, real_inputs, job.settings, options, share, unlifted, eagerly)
        if collected():  # a cached region would not ask
            with suppress(Exception):  # looking on must not change what becomes of the region
                attempt.report.share = share().of_step
        return attempt.request

    def kernel(
        self,
        attempt: Attempt,
        region: Region,
        device: torch.device,
        real_inputs: Callable[[], Sequence[torch.Tensor] | None],
        share: Callable[[], Share],
        unlifted: str | None = None,
    ) -> Kernel:
        request = self.request(attempt, region, device, real_inputs, share, unlifted)
        key = (region.key, device, unlifted)
        attempt.kernel = self._once(attempt, key, lambda report: self._resolve(request, report, self._note))
        return attempt.kernel

    def sized_kernel(self, attempt: Attempt, request: Request, key: Hashable, family: Family) -> "FamilyKernel":
        """Families with equal keys are equal."""
        from torch_kband.backend import sized

        def resolve(report: RegionReport) -> "FamilyKernel":
            return sized.sized_kernel(request, family, report, self._note)

        found = self._once(attempt, (key, request.device), resolve)
        attempt.kernel = found.kernel
        return found

    def _once(self, attempt: Attempt, key: Hashable, resolve: Callable[[RegionReport], Outcome]) -> Outcome:
        """Equal regions of a graph share one outcome, a failure too."""
        report = attempt.report
        outcome: Outcome | Exception
        if key in self._resolved:
            outcome, first = self._resolved[key]
            attempt.report = replace(first, line=report.line, cached=first.cached or first.trials > 0)
        else:
            try:
                outcome = resolve(report)
            except Exception as error:
                outcome = error
            self._resolved[key] = outcome, replace(report)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def warn(self) -> None:
        for message, cause in self._troubles.items():
            give_up(self.job.settings, message, cause)

    def _note(self, error: Exception) -> None:
        self._troubles[str(error)] = error
