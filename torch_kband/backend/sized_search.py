"""One family's search: at which sizes its kernels are tuned, verified and raced. A warm start never imports this."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

import torch

from torch_kband.backend.report import Cause, Kept
from torch_kband.backend.resolve import Request
from torch_kband.backend.searching import entry_of, pass_label
from torch_kband.backend.seeding import seeded
from torch_kband.backend.subject import subject_of
from torch_kband.cache.entry import Entry
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.results import Results
from torch_kband.cache.store import Store
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.binding import bind
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.sized import SizedKernel, Variant, size_name
from torch_kband.lower.derive import derive
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.sized.parameters import EVEN
from torch_kband.lower.sized.space import SizedSpace
from torch_kband.measure.catalogue import Draw
from torch_kband.measure.client import Gate
from torch_kband.measure.loop_draws import drawer_for
from torch_kband.measure.protocol import GateError, Task
from torch_kband.region.family import Family, Sizes
from torch_kband.region.graph import Region
from torch_kband.search.bandit import POLICIES
from torch_kband.search.priors import Priors
from torch_kband.search.run import Outcome, search

LEAST_ENTRIES = 2**20  # as for a region with fixed sizes
USUAL_LENGTH, LONGEST_TUNED = 2048, 8192
_INTERPRETED = (67, 2)  # the length and the other sizes at which kernels are tried on a CPU
_LADDER = (9, 29)  # past the least length. At the least ones, a wrong window may still hide nothing
_TUNED_BYTES = 2**27  # of inputs and outputs, unless the traced call has more
# Another range starts at this ratio to the tuned length, and is timed at twice that ratio.
_RANGE_RATIO = 4
_WORTH_A_VARIANT = 0.93
_MORE_STARTS = 2


def search_family(request: Request, family: Family, results: Results) -> Entry:
    device, settings = request.device, request.settings
    space = family_space(family, device)
    region = _region(family, space.tuned)
    checked = checked_sizes(space, device)
    with Gate(family_task(request, family, checked)) as gate:
        outcome = search(
            seeded(space, [*results.kernels(), *fixed_winners(request, space, results)]),
            gate,
            budget_seconds=settings.budget_seconds,
            device=device,
            label=pass_label(region, request.label),
            thorough=settings.thorough,
            policy=POLICIES[settings.policy],
            priors=Priors(Store(settings.cache_dir).priors_path(fingerprint(device), bool(region.gradient))),
            profile=settings.profiler,
        )
        entry = entry_of(outcome, request.inductor_options, lifted=True)
        entry = replace(entry, budget_seconds=settings.budget_seconds, thorough=settings.thorough)
        if not (outcome.kernel and outcome.finalist):
            return _with_advice(entry)
        ranges = {"": outcome.finalist.setting}
        if device.type == "cuda" and settings.budget_seconds:
            with suppress(GateError):  # the winner serves those lengths too
                ranges.update(other_ranges(space, gate, outcome, settings.budget_seconds / 2))
    return with_variants(entry, space, ranges, checked)


def family_space(family: Family, device: torch.device) -> SizedSpace:
    """Raises `Kept`. Only the device's type counts, so it need not be present."""
    try:
        space = SizedSpace(family, partial(tuned_sizes, family, device))
    except Unsupported as refusal:
        raise _refused(family, refusal) from None
    graph = _region(family, space.tuned).forward
    if device.type == "cuda" and not graph.loops and max(math.prod(x.shape) for x in graph.specs) < LEAST_ENTRIES:
        raise Kept(Cause.TOO_SMALL, f"its tensors have fewer than {LEAST_ENTRIES:,} entries at the sizes {space.tuned}")
    return space


def with_variants(entry: Entry, space: SizedSpace, ranges: Mapping[str, Schedule], checked: Sequence[Sizes]) -> Entry:
    variants = tuple(variant(space, schedule, when, checked) for when, schedule in ranges.items())
    facts = {"raced_at": _named(space.family, space.tuned), "serves": variants[0].condition}
    facts["other_ranges"] = {when: asdict(schedule) for when, schedule in ranges.items() if when}
    sized = SizedKernel(space.layouts.fitted, variants)
    return replace(entry, schedule={**(entry.schedule or {}), "sizes": facts}, sized=sized.to_dict())


def fixed_winners(request: Request, space: SizedSpace, results: Results) -> list[Entry]:
    """Of these operations at fixed sizes, which Dynamo's automatic mode compiles first. Short ones tell little."""
    subject, free = subject_of(request.region, request.label, space.family), space.family.free
    shapes = re.compile(re.escape(subject["shapes"]).replace(r"\*", r"\d+"))

    def tells(theirs: Mapping[str, str]) -> bool:
        if any(theirs.get(x) != subject[x] for x in ("pass", "dtypes")) or not shapes.fullmatch(theirs["shapes"]):
            return False
        sizes = [json.loads(shape) for shape in theirs["shapes"].split()]
        return all(sizes[free[n].input][free[n].dim] * _RANGE_RATIO >= space.tuned[n] for n in space.lengths)

    records = (x for x in results.with_operations(subject["operations"]) if x.fingerprint == results.fingerprint)
    return [entry for record in records for entry in record.entries if entry.kernel and tells(entry.subject or {})]


def family_task(request: Request, family: Family, checked: Sequence[Sizes]) -> Task:
    """Kernels are timed at the first of these sizes."""
    device, (region, *others) = request.device, (_region(family, sizes) for sizes in checked)
    task = request.task(tuple(others))
    if (real := task.real_inputs) is not None and checked[0] != family.traced:
        real = [x.detach().to(device) for x in real[: len(region.forward.inputs)]]
        real = drawer_for(region.forward, real, device).draw(Draw.FRESH)
    return replace(task, region=region, real_inputs=real)


def tuned_sizes(family: Family, device: torch.device, lengths: Sequence[int]) -> Sizes:
    """The traced call may have been a tiny one, so its lengths count only if they are long."""
    numbers, traced = range(len(family.free)), family.at(family.traced)
    if device.type != "cuda":
        wanted = [_INTERPRETED[0] + 4 * lengths.index(n) if n in lengths else _INTERPRETED[1] for n in numbers]
        return sizes if family.at(sizes := family.near(wanted)) else family.traced
    wanted = list(family.traced)
    telling = sorted(wanted[n] if wanted[n] >= USUAL_LENGTH // 2 else USUAL_LENGTH for n in lengths)
    for number, length in zip(lengths, telling):
        wanted[number] = min(-(-length // EVEN) * EVEN, LONGEST_TUNED)
    room = max(_TUNED_BYTES, traced.stored_bytes if traced else 0)
    while (region := family.at(sizes := family.near(wanted))) and region.stored_bytes > room:
        shrinking = [n for n in numbers if n not in lengths and wanted[n] > 2] or [
            n for n in lengths if wanted[n] > EVEN
        ]
        if not shrinking:
            break
        wanted = [max(size // 2, 2) if n in shrinking else size for n, size in enumerate(wanted)]
    return sizes if region else family.traced


def checked_sizes(space: SizedSpace, device: torch.device) -> list[Sizes]:
    """The tuned sizes, then others: for both binaries, and the smallest, where a rule of large ones would break."""
    corners = space.corners(next(schedule for schedule in space.starts() if _built(space, schedule)))
    lengths, on_gpu = space.lengths, device.type == "cuda"

    def sizes(length: int, other: int, apart: int = 0) -> Sizes:
        numbers = range(len(space.least))
        wanted = (length + apart * lengths.index(n) if n in lengths else other for n in numbers)
        return space.family.near([max(size, least) for size, least in zip(wanted, space.least)])

    floor = max((space.least[number] for number in lengths), default=1)
    even, ragged = -(-floor // EVEN) * EVEN, floor + 64
    wanted = [sizes(even, 1), sizes(floor, 3), sizes(floor + 1, 1), sizes(floor, 2, 37), sizes(ragged + 6, 1, -5)]
    wanted = wanted if len(lengths) > 1 else wanted[:3]
    wanted += [sizes(floor + more, 1) for more in _LADDER]
    wanted += [sizes(ragged, 3), sizes(floor + 179, 1), sizes(floor + 1090, 2, 66)] if on_gpu else []
    served = (x for x in wanted if any(corner.covers(x) for corner in corners) and space.layouts.holds(x))
    return list(dict.fromkeys([space.tuned, *served]))


def other_ranges(space: SizedSpace, gate: Gate, outcome: Outcome, seconds: float) -> Iterator[tuple[str, Schedule]]:
    """Conditions on the length, each with a verified schedule that is clearly quicker there than the winner."""
    if outcome.finalist is None:
        return
    family, winner = space.family, outcome.finalist.setting
    correct = [winner, *(attempt.setting for attempt in outcome.history if attempt.correct)]
    for when, sizes in range_sizes(space):
        starts: list[Schedule] = []
        with suppress(Unsupported):
            starts = space.at(sizes).starts()[:_MORE_STARTS]
        new = {kernel: x for x in starts if x not in correct and (kernel := _built(space, x))}
        trials = gate.trials(list(new), time.monotonic() + seconds)
        correct += [schedule for schedule, trial in zip(new.values(), trials) if trial and not trial.fault]
        schedules = list(dict.fromkeys(correct))
        times = [x or math.inf for x in gate.times([*map(space.build, schedules)], _region(family, sizes))]
        best = schedules[times.index(min(times))]
        if min(times) < _WORTH_A_VARIANT * times[0] and gate.verdict(space.build(best)).fault is None:
            yield when, best


def range_sizes(space: SizedSpace) -> Iterator[tuple[str, Sizes]]:
    """The conditions under which another schedule may run, each with the sizes at which it is timed."""
    if not space.lengths:
        return
    family, longest = space.family, space.lengths[-1]
    name, length = size_name((family.free[longest].input, family.free[longest].dim)), space.tuned[longest]
    ratios = {f"{name} <= {length // _RANGE_RATIO}": 0.5 / _RANGE_RATIO, f"{name} >= {length * _RANGE_RATIO}": 4.0}
    for when, ratio in ratios.items():
        # Long sequences come in small batches, which may not fill the GPU.
        wanted = (size * ratio if n in space.lengths else size / max(ratio, 1) for n, size in enumerate(space.tuned))
        sizes = family.near([math.ceil(size) for size in wanted])
        if sizes[longest] != length and space.layouts.holds(sizes):
            yield when, sizes


def variant(space: SizedSpace, schedule: Schedule, when: str, checked: Sequence[Sizes]) -> Variant:
    kernel, examples, seen = space.build(schedule), [], set[object]()
    for sizes in checked:
        calls = bind(kernel, _region(space.family, sizes)).calls
        binaries = {
            (call.function, *(x.value if x.type == "constexpr" else (x.type, x.divisible) for x in call.arguments))
            for call in calls
        }
        examples += [] if binaries <= seen else [sizes]
        seen |= binaries
    condition = space.condition(space.corners(schedule))
    return Variant(kernel, f"{when} and {condition}" if when else condition, tuple(examples))


def _with_advice(entry: Entry) -> Entry:
    if entry.loss is None or entry.loss.kind != "gate":
        return entry
    return replace(
        entry, loss=replace(entry.loss, text=f"{entry.loss.text}; dynamic=False derives a kernel for each shape")
    )


def _built(space: SizedSpace, schedule: Schedule) -> Kernel | None:
    try:
        return space.build(schedule)
    except Unsupported:
        return None


def _region(family: Family, sizes: Sizes) -> Region:
    region = family.at(sizes)
    assert region is not None
    return region


def _named(family: Family, sizes: Sizes) -> dict[str, int]:
    return {size_name((size.input, size.dim)): value for size, value in zip(family.free, sizes)}


def _refused(family: Family, refusal: Unsupported) -> Kept:
    """Says whether fixed sizes would help."""
    try:
        region = family.at(family.near([max(size, 67 + 4 * n) for n, size in enumerate(family.traced)]))
        derive(region or _region(family, family.traced))
    except Unsupported as error:
        return Kept(Cause.NOT_LIFTED, str(error))
    return Kept(Cause.DYNAMIC_SHAPES, f"no one kernel serves all its sizes: {refusal}")
