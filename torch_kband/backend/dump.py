"""Every stage of a region as a readable file."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from torch_kband.backend.report import RegionReport
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.printer import show
from torch_kband.kernel.plan import Kernel
from torch_kband.lift.faithful import faithful
from torch_kband.lift.lifter import lift
from torch_kband.lift.recurrence import lift_recurrence
from torch_kband.lift.running import lift_running
from torch_kband.lower.pairwise import recognise
from torch_kband.region.graph import Region
from torch_kband.region.listing import backward_listing, listing
from torch_kband.region.run import as_module

if TYPE_CHECKING:
    from torch_kband.search.run import Outcome


def dump(root: Path, region: Region, device: torch.device, kernel: Kernel | None, report: RegionReport) -> None:
    specs = "".join(f"# in{number}: {spec}\n" for number, spec in enumerate(region.inputs))
    is_plain = not (region.loops or region.own_kernel or region.gradient)
    files = {
        "1-region.py": specs + as_module(region, device).code if is_plain else listing(region),
        "6-report.json": json.dumps(asdict(report), indent=2),
    }
    if calls := backward_listing(region):
        files["1-autograd.py"] = calls
    files |= formula_files(region)
    if kernel and report.source:
        plan = {name: part for name, part in kernel.to_dict().items() if name != "source"}
        files |= {"4-kernel.py": report.source, "5-plan.json": json.dumps(plan, indent=2)}
    _write(root, region, files)


def formula_files(region: Region) -> dict[str, str]:
    files = {}
    lifted = faithful(region.forward, region.gradient.wanted) if region.gradient else region
    try:
        if lifted.loops:
            files["2-formula.txt"] = str(lift_recurrence(lifted))
        elif not region.own_kernel:
            files["2-formula.txt"] = show(formula := lift(lifted))
            files["3-sweeps.txt"] = str(recognise(formula, differentiable=bool(region.gradient)))
    except Unsupported:
        with suppress(Unsupported):  # the report says why
            files["2-formula.txt"] = str(lift_running(lifted))
    return files


def dump_search(root: Path, region: Region, outcome: "Outcome") -> None:
    trials = [
        {
            "family": attempt.candidate.family.name,
            "schedule": attempt.candidate.family.to_dict(attempt.setting),
            "strategy": attempt.candidate.strategy,
            **asdict(attempt.trial),
        }
        for attempt in outcome.history
    ]
    _write(root, region, {"search.json": json.dumps({"trials": trials, "faults": outcome.faults}, indent=2)})


def _write(root: Path, region: Region, files: dict[str, str]) -> None:
    folder = root / region.key[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text.rstrip() + "\n", encoding="utf-8")
