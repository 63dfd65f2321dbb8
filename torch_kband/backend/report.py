"""What became of each region."""

import io
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal

from torch_kband.search.text import printable


class Cause(str, Enum):
    """Why a region was kept."""

    NOT_LIFTED = "cannot be lifted"
    NEEDS_GRADIENTS = "needs gradients"
    DYNAMIC_SHAPES = "has dynamic shapes"
    NO_GPU = "is not on a GPU"
    TOO_SMALL = "is too small"
    LITTLE_ROOM = "has little to gain"
    NOT_CACHED = "is not in the cache"
    FAILED_GATE = "failed the gate"
    SLOWER = "is not faster"
    NOT_WRITTEN = "got no kernel from the LLM"
    NOT_DETERMINISTIC = "must be deterministic"
    CAPTURED = "is captured"
    UNMEASURED = "has an unmeasured kernel"
    FAULT = "met a fault"


class Kept(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(f"{cause.value}: {detail}")
        self.cause, self.detail = cause, detail


@dataclass
class RegionReport:
    line: str  # "file:number: code" of the operation that pairs rows with columns, or of a loop's step
    status: Literal["replaced", "kept"] = "kept"
    reason: str | None = None  # why it was kept, or why one of its passes was
    lowering: str | None = None
    source: str | None = None  # the kernel's Triton source
    schedule: dict[str, Any] | None = None
    error: float | None = None  # RMS error against float64, relative to the result's RMS
    milliseconds: float | None = None  # a whole call; None in the interpreter
    baseline_milliseconds: float | None = None
    baseline: str | None = None
    cached: bool = False  # no search ran for it in this compile
    trials: int = 0
    seconds: float = 0.0  # spent on it in this compile, those of its backward pass included
    key: str | None = None  # for `kband region`
    share: float | None = None  # of its graph's eager time, with its equal copies; None where nothing needed it
    llm: dict[str, Any] | None = None  # the requests, tokens, dollars and turns behind its kernel
    # Where gradients are needed. Its baseline is Inductor's forward and backward pass together.
    backward: "RegionReport | None" = None

    @property
    def short_line(self) -> str:
        path, separator, code = self.line.partition(": ")
        return PurePath(path).name + separator + code

    @property
    def best_milliseconds(self) -> float | None:
        """Of the kernel, or of the baseline where that won."""
        return min((x for x in (self.milliseconds, self.baseline_milliseconds) if x is not None), default=None)


@dataclass
class Report:
    regions: list[RegionReport] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # where `adopt` would help

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        advice = list(map(printable, self.advice))
        if not self.regions:
            nothing = "kband found no region: nothing here passes large temporaries that a kernel could keep on chip."
            return "\n".join([nothing, *advice])
        table = Table("#", "status", "kernel", "error", "time", "share", box=None, pad_edge=False)
        for heading in ("line", "reason"):
            table.add_column(heading, overflow="fold")
        for number, region in enumerate(self.regions):
            passes = [region, region.backward] if region.backward else [region]
            cells = (
                str(number),
                region.status,
                " + ".join(x.lowering or "ATen" for x in passes) if region.status == "replaced" else "",
                " + ".join(f"{x.error:.1e}" for x in passes if x.error is not None),
                _times(region),
                "" if region.share is None else f"{region.share:.0%}",
                region.short_line,
                region.reason or (passes[-1].reason and f"its backward pass {passes[-1].reason}"),
            )
            table.add_row(*(Text(printable(cell or "")) for cell in cells))
        text = io.StringIO()
        Console(file=text, width=160, force_jupyter=False, color_system=None).print(table)
        return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), *self._costs(), *advice])

    def _costs(self) -> Iterator[str]:
        """One line for each distinct region that an LLM worked on."""
        seen = set()
        passes = ((number, x) for number, first in enumerate(self.regions) for x in (first, first.backward) if x)
        for number, region in passes:
            if (llm := region.llm) and region.key not in seen:
                seen.add(region.key)
                about = "about " if llm["estimated"] else ""
                parts = [f"{llm['requests']} requests"]
                parts.append(f"{about}{llm['prompt_tokens']:,} prompt and {llm['reply_tokens']:,} reply tokens")
                parts += [] if llm["dollars"] is None else [f"{about}${llm['dollars']:.4f}"]
                parts += [f"{llm['waiting']} prompt files await a reply"] if llm["waiting"] else []
                name = f"#{number}" if region is self.regions[number] else f"the backward pass of #{number}"
                yield f"LLM for {name}{', in an earlier search' if region.cached else ''}: {', '.join(parts)}"


def _times(region: RegionReport) -> str:
    if region.milliseconds is None or region.baseline_milliseconds is None:
        return ""
    if (backward := region.backward) and backward.milliseconds and backward.baseline_milliseconds:
        baseline = f"{backward.baseline} {backward.baseline_milliseconds:.3f} ms"
        return f"{region.best_milliseconds:.3f} + {backward.milliseconds:.3f} ms; {baseline}"
    return f"{region.milliseconds:.3f} ms; {region.baseline} {region.baseline_milliseconds:.3f} ms"


def passes_of(report: Report) -> list[RegionReport]:
    """Each region's report, and that of its backward pass."""
    return [x for region in report.regions for x in (region, region.backward) if x]
