"""One kernel for a family of regions: from the cache, or else searched for and cached."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torch_kband.backend.lookup import Lookup
from torch_kband.backend.report import RegionReport
from torch_kband.backend.resolve import Request, fill_in
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.sized import SizedKernel
from torch_kband.kernel.sized_runner import Fallback, SizedRunner
from torch_kband.region.family import Family


@dataclass(frozen=True)
class FamilyKernel:
    family: Family
    device: torch.device
    kernels: SizedKernel

    @property
    def kernel(self) -> Kernel:
        """The one for the sizes at which it won its race."""
        return self.kernels.variants[0].kernel

    @property
    def digest(self) -> str:
        return self.kernels.digest

    def runner(self, fallback: Fallback) -> SizedRunner:
        """Loads every binary, so that a call only launches."""
        return SizedRunner(self.kernels, self.family, self.device, fallback)


def sized_kernel(
    request: Request, family: Family, report: RegionReport, note: Callable[[Exception], None]
) -> FamilyKernel:
    """As `resolve`. `request.region` is the family's region at the traced sizes."""
    settings = request.settings
    report.key, lookup = family.key[:16], Lookup(request, report, note, family)
    if (entry := lookup.stored(settings) or lookup.from_other_versions(settings)) is None:
        if not settings.search:
            raise lookup.miss()
        with lookup.results.lock():
            if (entry := lookup.stored(settings)) is None:  # another process may have searched meanwhile
                from torch_kband.backend.sized_search import search_family

                entry = lookup.keep(search_family(request, family, lookup.results))
    fill_in(report, entry)
    assert entry.sized is not None
    return FamilyKernel(family, request.device, SizedKernel.from_dict(entry.sized))
