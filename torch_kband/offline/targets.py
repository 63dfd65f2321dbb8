"""The card that kernels are for, and its kernels where there is no such card to search on."""

import re
from dataclasses import asdict, dataclass, replace

import torch

from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.backend.resolve import fill_in
from torch_kband.backend.sized_search import checked_sizes, family_space, with_variants
from torch_kband.backend.subject import subject_of
from torch_kband.cache.captured import Captured
from torch_kband.cache.entry import Entry
from torch_kband.cache.fingerprint import UNMEASURED, Fingerprint, fingerprint
from torch_kband.cache.store import Store
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.lower.card import ARCHITECTURES
from torch_kband.lower.derive import derive
from torch_kband.lower.schedule import Schedule, Space
from torch_kband.offline.region_search import reported, settings_for
from torch_kband.offline.sizes import BadInput
from torch_kband.region.graph import Region


@dataclass(frozen=True)
class Target:
    architecture: int
    card: str | None = None

    def __str__(self) -> str:
        return self.card or f"sm_{self.architecture}"

    @property
    def capability(self) -> str:
        return f"{self.architecture // 10}.{self.architecture % 10}"

    def matches(self, found: Fingerprint) -> bool:
        is_named = self.card is None or self.card in re.findall("[a-z0-9]+", found.card.lower())
        return is_named and found.capability == self.capability


def target_named(text: str) -> Target:
    """Raises `BadInput`."""
    known = {f"sm_{number}": Target(number) for number in ARCHITECTURES}
    known |= {card: Target(number, card) for number, kind in ARCHITECTURES.items() for card in kind.cards}
    if (name := re.sub("^sm_?", "sm_", text.strip().lower())) not in known:
        raise BadInput(f"there is no target {text!r}; choose from {', '.join(known)}")
    return known[name]


def compile_for(captured: Captured, target: Target) -> RegionReport:
    """Stores the first guess that compiles, under a fingerprint that no machine has. So no use of it skips the gate."""

    def work(report: RegionReport) -> None:
        here, store = fingerprint(torch.device("cpu")), Store(settings_for(captured).cache_dir)
        absent = replace(here, card=UNMEASURED, capability=target.capability, precision=captured.precision, gate=0)
        entry = store.get(captured.key, absent)
        report.cached = entry is not None
        if entry is None:
            store.put(captured.key, absent, entry := _first_guess(captured, target))
        fill_in(report, entry)
        report.source = entry.kernel.source if entry.kernel else None
        raise Kept(Cause.UNMEASURED, f"it compiles for sm_{target.architecture}, and meets the gate at its first use")

    return reported(captured, work)


def _first_guess(captured: Captured, target: Target) -> Entry:
    if captured.unlifted:
        raise Kept(Cause.NOT_LIFTED, captured.unlifted)
    family, device = captured.table.family() if captured.table else None, torch.device("cuda")
    sized = family_space(family, device) if family else None
    checked = checked_sizes(sized, device) if sized else []
    # With a ragged length, which has a binary of its own.
    regions = [region for sizes in checked[:1] + checked[-1:] if family and (region := family.at(sizes))]
    schedule, kernel = _fitting(sized or derive(captured.region), regions or [captured.region], target)
    subject = subject_of(captured.region, captured.line, family)
    entry = Entry(
        kernel, asdict(schedule), schedule.lowering, inductor_options=captured.inductor_options, subject=subject
    )
    return with_variants(entry, sized, {"": schedule}, checked) if sized else entry


def _fitting(space: Space, regions: list[Region], target: Target) -> tuple[Schedule, Kernel]:
    from torch_kband.kernel.compiler import compile_kernel, named_target  # it imports Triton

    card, limit, faults = named_target(f"sm_{target.architecture}"), ARCHITECTURES[target.architecture].shared_kib, []
    starts = space.starts()
    # Each stage of a pipeline has its own copy of the tiles, and a smaller card may have room for one only.
    for schedule in dict.fromkeys([*starts, *(replace(start, stages=1) for start in starts)]):
        try:
            kernel = space.build(schedule)
            needed = max(x.shared_bytes for region in regions for x in compile_kernel(kernel, region, card))
        except (Unsupported, KernelError) as error:
            faults.append(str(error))
            continue
        if needed <= limit << 10:
            return schedule, kernel
        faults.append(f"it needs {needed >> 10} KiB of shared memory, and the card has {limit}")
    raise Kept(Cause.FAULT, f"no first guess compiles for {target}: {faults[0]}")
