"""Each network's figures against the targets, as data and as text."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from benchmarks.results import Cell, aligned, median, ratio
from benchmarks.table import time_of

Cells = Mapping[str, Cell]

MOST_COLD_RATIO = 1.5
NOISE = 0.01  # of a median time
# kband may be this many times as far from eager as Inductor is. Inductor counts as at least one rounding away.
DIFFERENCE_MULTIPLE = 2


def verdict(cells: Cells, device: str, rounding: float) -> dict[str, Any]:
    """A target whose figure is missing is not met."""
    kband, inductor = cells["kband"], cells["inductor"]
    speedup = ratio(time_of(inductor, device), time_of(kband, device))
    cold = ratio(kband["cold"].get("seconds"), inductor["cold"].get("seconds"))
    most_difference = DIFFERENCE_MULTIPLE * max(rounding, inductor.get("difference", 0.0))
    return {
        "speedup": speedup,
        "call_speedup": ratio(median(inductor, "call_ms"), median(kband, "call_ms")),
        "cold_ratio": cold,
        "matches_eager": "difference" in kband and kband["difference"] <= most_difference,
        "no_slower": speedup is not None and speedup >= 1 - NOISE,
        "compiles_in_time": cold is not None and cold <= MOST_COLD_RATIO,
    }


def details(name: str, cells: Cells) -> str:
    rows: list[list[Any]] = [[name, "GPU ms", "10-90%", "call ms", "difference", "cold s", "warm s"]]
    for backend, cell in cells.items():
        spread = "{low:.3g}-{high:.3g}".format(**cell["gpu_ms"]) if "gpu_ms" in cell else None
        times = [median(cell, "gpu_ms"), spread, median(cell, "call_ms")]
        rows.append([f"  {backend}", *times, cell.get("difference"), cell["cold"].get("seconds"), cell.get("warm_s")])
    failures = [f"  {backend}: {cell['failure']}" for backend, cell in cells.items() if "failure" in cell]
    regions = cells["kband"]["cold"].get("regions")
    # Equal layers share a line.
    counts = Counter(
        (x["status"], x["line"].rpartition("/transformers/")[2], x["lowering"], x["reason"]) for x in regions or ()
    )
    lines = [
        f"  {n} {status} at {line}: {reason or lowering}" for (status, line, lowering, reason), n in counts.items()
    ]
    return "\n".join([aligned(rows), *failures, *lines, *["  kband found no region"] * (regions == [])])


def overview(verdicts: Mapping[str, Mapping[str, Any]]) -> str:
    headings = ["model", "x inductor", "x inductor call", "x cold time", "matches eager", "no slower"]
    rows = [[name, *found.values()] for name, found in verdicts.items()]
    return aligned([[*headings, f"cold within {MOST_COLD_RATIO}x"], *rows])
