"""One captured region's search in this process, on the very path that a compile takes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from time import monotonic
from typing import Any

import torch

from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import Request, resolve
from torch_kband.backend.searching import pass_label
from torch_kband.backend.shares import Share
from torch_kband.backend.sized import sized_kernel
from torch_kband.cache.captured import Captured
from torch_kband.cache.fingerprint import under_precision
from torch_kband.settings import Settings, read_settings


def settings_for(captured: Captured, options: Mapping[str, Any] | None = None) -> Settings:
    """Those of this machine, under the mode of the capture."""
    mode = "max-autotune" if captured.thorough else None
    return replace(read_settings(mode, options)[0], search=True, capture_dir=None)


def reported(captured: Captured, work: Callable[[RegionReport], None]) -> RegionReport:
    """Whatever the work raises becomes the reason why the region is kept."""
    report, started = RegionReport(pass_label(captured.region, captured.line), key=captured.key[:16]), monotonic()
    try:
        work(report)
    except Kept as kept:
        report.reason = str(kept)
    except Exception as error:
        report.reason = str(Kept(Cause.FAULT, f"{type(error).__name__}: {error}"))
    report.seconds, report.share = monotonic() - started, captured.share
    return report


def search_captured(captured: Captured, device: torch.device, settings: Settings) -> RegionReport:
    def work(report: RegionReport) -> None:
        share, troubles = Share(captured.share, captured.share_of_largest), list[Exception]()
        options, unlifted = captured.inductor_options, captured.unlifted
        request = Request(
            captured.region, device, captured.line, lambda: None, settings, options, lambda: share, unlifted
        )
        with under_precision(captured.precision):
            if captured.table:
                kernel = sized_kernel(request, captured.table.family(), report, troubles.append).kernel
            else:
                kernel = resolve(request, report, troubles.append)
        report.status, report.source = "replaced", kernel.source
        if troubles:
            report.reason = str(Kept(Cause.FAULT, str(troubles[0])))

    return reported(captured, work)
