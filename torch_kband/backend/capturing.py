"""A compile that writes its regions out instead of searching them. A warm start never imports this.

Each region that a search could replace runs as one eager operator. So the results are right, and the rest of the graph
is cut as it will be once the kernels exist. A throwaway call skips the region, whose temporaries may not fit in memory.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torch_kband.backend.ledger import Attempt, Job, Ledger
from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import Request
from torch_kband.backend.sized_search import checked_sizes, family_space, range_sizes
from torch_kband.backend.splice import blank_results
from torch_kband.backend.subject import subject_of
from torch_kband.cache.captured import Captured, Table, write_captured
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.sized_runner import Fallback
from torch_kband.lower.derive import derive
from torch_kband.region.family import Family, Sizes
from torch_kband.region.graph import Region
from torch_kband.region.stand_in import as_on_gpu

_NO_KERNEL = Kernel("", ())
_written: set[Path] = set()  # by this process


@dataclass(frozen=True)
class _Eager:
    """In the place of a `FamilyKernel`."""

    family: Family
    kernel = _NO_KERNEL
    digest = "eager"

    def runner(self, fallback: Fallback) -> Fallback:
        return fallback


class _Blank(_Eager):
    digest = "blank"

    def runner(self, fallback: Fallback) -> Fallback:
        def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
            region = self.family.at(tuple(inputs[size.input].shape[size.dim] for size in self.family.free))
            return blank_results(region, inputs[0].device) if region else fallback(*inputs)

        return run


class CapturingLedger(Ledger):
    def __init__(self, job: Job, min_elements: int) -> None:
        super().__init__(job, self._capture, min_elements)

    @contextmanager
    def attempt(self, line: str) -> Iterator[Attempt]:
        with super().attempt(line) as attempt:
            yield attempt
        for report in (attempt.report, attempt.report.backward):
            if report and report.status == "replaced":
                self.keep(report, Kept(Cause.CAPTURED, "it waits for its search"))

    def sized_kernel(self, attempt: Attempt, request: Request, key: Hashable, family: Family) -> Any:
        as_searched = partial(self._as_searched, request=request)
        searched = Family(family.free, lambda sizes: (x := family.at(sizes)) and as_searched(x), family.rules)
        self._once(attempt, (key, request.device), lambda report: self._write(request, report, searched, None))
        attempt.kernel = _NO_KERNEL
        return (_Blank if self.job.is_throwaway else _Eager)(family)

    def _capture(self, request: Request, report: RegionReport, note: Callable[[Exception], None]) -> Kernel:
        if request.region.own_kernel:
            raise Kept(
                Cause.NOT_LIFTED, "a custom op's own Triton kernel is code, so it is searched only where it runs"
            )
        region, unlifted = self._as_searched(request.region, request), request.unlifted
        if not unlifted:
            try:
                derive(region)
            except Unsupported as error:
                unlifted = str(error)
        self._write(request, report, None, unlifted)  # the machine that searches may have an LLM
        if unlifted and not request.settings.uses_llm:
            raise Kept(Cause.NOT_LIFTED, unlifted)
        return _NO_KERNEL

    def _write(self, request: Request, report: RegionReport, family: Family | None, unlifted: str | None) -> None:
        settings, share, region = request.settings, request.share(), self._as_searched(request.region, request)
        captured = Captured(
            key=(family or region).key,
            region=region,
            table=None,
            device=self._device(request).type,
            line=request.label,
            share=share.of_step,
            share_of_largest=share.of_largest,
            unlifted=unlifted,
            precision=fingerprint(request.device).precision,
            thorough=settings.thorough,
            inductor_options={name: x for name, x in request.inductor_options.items() if isinstance(x, int | float)},
        )
        report.key, report.share = captured.key[:16], share.of_step
        assert settings.capture_dir is not None
        # A family is tuned at the sizes at which it was first met, as in a compile that searches.
        if (path := settings.capture_dir / captured.file_name) not in _written or not path.exists():
            table = _table(family, self._device(request), region) if family else None
            write_captured(settings.capture_dir, replace(captured, table=table))
            _written.add(path)

    def _device(self, request: Request) -> torch.device:
        return torch.device("cuda" if self.is_for_gpu(request.device) else "cpu")

    def _as_searched(self, region: Region, request: Request) -> Region:
        return region if self._device(request).type == request.device.type else as_on_gpu(region)


def _table(family: Family, device: torch.device, traced: Region) -> Table:
    """Goes through a search's motions, and keeps the regions that they ask for. Raises `Kept`."""
    regions: dict[Sizes, Region | None] = {}

    def recording(sizes: Sizes) -> Region | None:
        regions[sizes] = family.at(sizes)
        return regions[sizes]

    watched = Family(family.free, recording, family.rules)
    space = family_space(watched, device)
    for schedule in space.starts():
        with suppress(Unsupported):
            space.build(schedule)
    for sizes in (watched.traced, *checked_sizes(space, device), *dict(range_sizes(space)).values(), *space.probes()):
        watched.at(sizes)
    subject_of(traced, watched.key, watched)
    return Table(family.free, family.rules, regions)
