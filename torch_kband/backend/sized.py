"""One kernel for a family of regions: from the cache, or else searched for and cached."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import Request, fill_in
from torch_kband.cache.entry import Entry
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.store import CacheError, Store
from torch_kband.kernel import sized
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.sized_runner import Fallback, SizedRunner
from torch_kband.region.family import MOST_FREE, Family


@dataclass(frozen=True)
class SizedKernel:
    family: Family
    device: torch.device
    kernels: sized.SizedKernel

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
) -> SizedKernel:
    """As `resolve`. `request.region` is the family's region at the traced sizes."""
    settings = request.settings
    if request.unlifted:
        raise Kept(Cause.NOT_LIFTED, f"{request.unlifted}; an LLM writes kernels for fixed sizes only")
    if not 1 <= len(family.free) <= MOST_FREE:
        raise Kept(Cause.DYNAMIC_SHAPES, f"{len(family.free)} of its sizes change, and the limit is {MOST_FREE}")
    store, key = Store(settings.cache_dir), (family.key, fingerprint(request.device))
    report.key = family.key[:16]

    def look_up() -> Entry | None:
        try:
            entry = store.get(*key, settings, request.inductor_options)
        except CacheError as error:
            note(error)
            return None
        report.cached = entry is not None and (entry.sized or {}).get("format", sized.FORMAT) == sized.FORMAT
        return entry if report.cached else None

    if (entry := look_up()) is None:
        if not settings.search:
            raise Kept(Cause.NOT_CACHED, "KBAND_SEARCH is off")
        with store.lock(*key, wait_seconds=300 + 2 * settings.budget_seconds):
            if (entry := look_up()) is None:  # another process may have searched meanwhile
                from torch_kband.backend.sized_search import search_family

                entry = search_family(request, family)
                try:
                    store.put(*key, entry)
                except CacheError as error:
                    note(error)
    fill_in(report, entry)
    assert entry.sized is not None
    return SizedKernel(family, request.device, sized.SizedKernel.from_dict(entry.sized))
