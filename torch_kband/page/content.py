"""What the page says, from a report and the evidence behind it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from torch_kband.backend.dump import formula_files
from torch_kband.backend.evidence import Evidence
from torch_kband.backend.report import RegionReport, Report
from torch_kband.cache.entry import Entry
from torch_kband.page.charts import Curve, Roofline, curve_of, roofline_of
from torch_kband.page.excerpts import Excerpt, excerpt_of
from torch_kband.region.graph import Region, dtype_name
from torch_kband.region.listing import listing
from torch_kband.search.summary import Summary


@dataclass(frozen=True)
class Pass:
    name: str
    report: RegionReport
    entry: Entry | None
    inputs: list[str]
    formula: str | None
    operations: str | None  # where there is no formula
    search: Summary | None
    curve: Curve | None
    roofline: Roofline | None


@dataclass(frozen=True)
class Race:
    """Whole calls. With a backward pass, each side is both passes."""

    milliseconds: float
    baseline: str
    baseline_milliseconds: float
    has_backward: bool = False


@dataclass(frozen=True)
class Section:
    numbers: list[int]  # in the report, of its equal copies
    report: RegionReport
    excerpt: Excerpt | None
    passes: list[Pass]
    race: Race | None


@dataclass(frozen=True)
class Page:
    name: str
    card: str | None  # None without a GPU
    sections: list[Section]
    advice: Sequence[str]
    problems: Sequence[str]


def page_of(name: str, report: Report, evidence: Evidence, device: torch.device, problems: Sequence[str] = ()) -> Page:
    copies = defaultdict(list)
    for number, x in enumerate(report.regions):
        copies[x.line, x.key, x.backward and x.backward.key, x.reason].append(number)
    sections = [_section(numbers, report.regions[numbers[0]], evidence) for numbers in copies.values()]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return Page(name, card, sections, report.advice, problems)


def _section(numbers: list[int], report: RegionReport, evidence: Evidence) -> Section:
    halves = {"Forward": report, "Backward": report.backward}
    passes = [_pass(name, half, evidence) for name, half in halves.items() if half]
    return Section(numbers, report, excerpt_of(report.line), passes, _race(report))


def _pass(name: str, report: RegionReport, evidence: Evidence) -> Pass:
    region, entry = evidence.regions.get(report.key), evidence.entries.get(report.key)
    inputs = [f"{dtype_name(spec.dtype)}{list(spec.shape)}" for spec in region.inputs] if region else []
    search = Summary.from_dict(entry.search) if entry else None
    charts = (curve_of(search), roofline_of(search)) if search else (None, None)
    return Pass(name, report, entry, inputs, *_in_writing(region), search, *charts)


def _in_writing(region: Region | None) -> tuple[str | None, str | None]:
    """Its formula, or else its operations."""
    if region is None:
        return None, None
    with suppress(Exception):  # a fault of the lifter is in the report already, as the reason why it is kept
        return formula_files(region)["2-formula.txt"], None
    return None, listing(region)


def _race(report: RegionReport) -> Race | None:
    if not (report.milliseconds and report.baseline_milliseconds):
        return None
    if (back := report.backward) and back.milliseconds and back.baseline_milliseconds:
        both = min(report.milliseconds, report.baseline_milliseconds) + back.milliseconds
        return Race(both, back.baseline or "baseline", back.baseline_milliseconds, has_backward=True)
    return Race(report.milliseconds, report.baseline or "baseline", report.baseline_milliseconds)
