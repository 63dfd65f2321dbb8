"""The side-by-side results as text."""

from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from benchmarks.cases import GROUPS, LARGE_PRODUCTS
from benchmarks.contenders import KINDS, kind_of
from benchmarks.results import Cell, aligned, median, ratio

Cells = Mapping[str, Cell]

# Above this error an expert computes another function. Right ones land near 0.003 in bfloat16.
LARGEST_EXPERT_ERROR = 0.05
# For the first, FLA widens its inputs to float32 and is too easy to beat. For the second, it runs only the scan.
UNEQUAL_EXPERTS = ("normalized_linear", "gated_unit")
STANDINGS = {
    "over_eager": "x eager call",
    "over_inductor": "x inductor",
    "over_expert": "x expert",
    "times_inductor_memory": "x inductor MiB",
    "times_expert_memory": "x expert MiB",
    "floor_ms": "floor",
    "times_floor": "x floor",
}


def time_of(cell: Cell, device: str) -> float | None:
    return median(cell, "gpu_ms" if device == "cuda" else "call_ms")


def _is_wrong_expert(name: str, cell: Cell) -> bool:
    return kind_of(name) == "expert" and "error" in cell and not cell["error"] <= LARGEST_EXPERT_ERROR


def best_expert(cells: Cells, device: str) -> str | None:
    times = {
        name: time
        for name, cell in cells.items()
        if kind_of(name) == "expert" and not _is_wrong_expert(name, cell) and (time := time_of(cell, device))
    }
    return min(times, key=times.__getitem__, default=None)


def standings(cells: Cells, device: str) -> dict[str, Any]:
    """How many times faster kband is than eager, Inductor and the fastest right expert, and slower than its floor."""
    expert = best_expert(cells, device)
    inductor, fastest, kband = (time_of(cells.get(name or "", {}), device) for name in ("inductor", expert, "kband"))
    floor = next((cell["floor_ms"] for cell in cells.values() if "floor_ms" in cell), None)
    return {
        "expert": expert,
        "over_eager": ratio(*(median(cells.get(name, {}), "call_ms") for name in ("eager", "kband"))),
        "over_inductor": ratio(inductor, kband),
        "over_expert": ratio(fastest, kband),
        "times_inductor_memory": ratio(*(cells.get(name, {}).get("peak_mib") for name in ("kband", "inductor"))),
        "times_expert_memory": ratio(*(cells.get(name or "", {}).get("peak_mib") for name in ("kband", expert))),
        "floor_ms": floor,
        "times_floor": ratio(kband, floor),
    }


def geometric_means(results: Mapping[str, Cells], device: str) -> dict[str, dict[str, Any]]:
    """For each group and peer: the mean, the lowest ratio, and how many of the group's rows have a ratio."""
    means: dict[str, dict[str, Any]] = {}
    for group, names in (GROUPS | {"large_products": LARGE_PRODUCTS}).items():
        rows = {name: standings(cells, device) for name, cells in results.items() if name in names}
        for key, left_out in (("over_inductor", ()), ("over_expert", UNEQUAL_EXPERTS)):
            if ratios := [row[key] for name, row in rows.items() if row[key] and name not in left_out]:
                summary = {"mean": geometric_mean(ratios), "lowest": min(ratios), "count": len(ratios), "of": len(rows)}
                means.setdefault(group, {})[key] = summary
    return means


def kband_status(cell: Cell) -> str | None:
    regions = cell.get("regions")
    if regions is None:
        return None
    lowerings = [region["lowering"] for region in regions if region["status"] == "replaced"]
    if not lowerings:
        return "kept" if regions else "no region"
    count = f" {len(lowerings)}/{len(regions)}" if len(regions) > 1 else ""
    return f"replaced{count} {'+'.join(sorted({str(lowering) for lowering in lowerings}))}"


def notes(workload: str, cells: Cells) -> list[str]:
    lines = []
    for name, cell in cells.items():
        if "failure" in cell:
            lines.append(f"{workload}, {name}: {cell['failure']}")
        if "no_reference" in cell:
            lines.append(f"{workload}, float64 reference: {cell['no_reference']}")
        if _is_wrong_expert(name, cell):
            lines.append(f"{workload}, {name}: error {cell['error']:.2g}, so it does not count as the expert")
        kept = [region for region in cell.get("regions", ()) if region["status"] == "kept"]
        lines += [f"{workload}, {name}: kept {region['line']}: {region['reason']}" for region in kept]
    return list(dict.fromkeys(lines))


def _first_call(cell: Cell) -> str | None:
    first = cell.get("first_call", {})
    if "seconds" not in first:
        return None
    cached = any(region["cached"] for region in first.get("regions", ()))
    return f"{first['seconds']:.1f} ({'cached' if cached else first['caches']})"


def details(workload: str, cells: Cells) -> str:
    """Every figure of one workload, a line for each contender."""
    rows: list[list[Any]] = [[workload, "GPU ms", "10-90%", "call ms", "host us", "MiB", "error", "first call s"]]
    for name, cell in cells.items():
        spread = "{low:.3g}-{high:.3g}".format(**cell["gpu_ms"]) if "gpu_ms" in cell else None
        times = [median(cell, "gpu_ms"), spread, median(cell, "call_ms"), median(cell, "host_us")]
        rows.append([f"  {name}", *times, cell.get("peak_mib"), cell.get("error"), _first_call(cell)])
    return "\n".join([aligned(rows), *notes(workload, cells)])


def overview(results: Mapping[str, Cells], device: str) -> str:
    """A line for each workload, then the means, then the reason for each gap."""
    unit = "GPU ms" if device == "cuda" else "call ms"
    rows: list[list[Any]] = [[unit, *KINDS, *STANDINGS.values(), "error", "first call s", "status"]]
    for workload, cells in results.items():
        standing, kband = standings(cells, device), cells.get("kband", {})
        any_expert = next((name for name in cells if kind_of(name) == "expert"), "")
        shown = [cells.get((standing["expert"] or any_expert) if kind == "expert" else kind, {}) for kind in KINDS]
        times = [_time_or_gap(cell, device) for cell in shown]
        if standing["expert"] is None and _is_wrong_expert(any_expert, cells.get(any_expert, {})):
            times[KINDS.index("expert")] = "wrong"
        ratios = [standing[key] for key in STANDINGS]
        rows.append([workload, *times, *ratios, kband.get("error"), _first_call(kband), kband_status(kband)])
    means = [
        "{}: {mean:.3g}x {} as a geometric mean of {count} of {of} workloads, lowest {lowest:.3g}x".format(
            group, key.replace("_", " "), **summary
        )
        for group, summaries in geometric_means(results, device).items()
        for key, summary in summaries.items()
    ]
    return "\n".join([aligned(rows), *means, *(line for item in results.items() for line in notes(*item))])


def _time_or_gap(cell: Cell, device: str) -> float | str | None:
    if "failure" not in cell:
        time = time_of(cell, device)
        return f"{median(cell, 'call_ms'):.0f} (call)" if time is None and "call_ms" in cell else time
    return next((word for word in ("skipped", "out of memory") if cell["failure"].startswith(word)), "failed")
