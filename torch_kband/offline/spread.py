"""Many regions on many devices. Each device searches one region at a time, and a lost device costs only its turn."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from torch_kband.backend.report import Cause, Kept, RegionReport
from torch_kband.cache.captured import Captured
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.offline.region_search import reported
from torch_kband.search.progress import say
from torch_kband.search.text import printable

MOST_LOSSES = 2  # of devices over one region, which may well be what ends them


class Lost(Exception):
    """A seat's process or machine has gone."""


class Seat(Protocol):
    """A device, and the process that searches on it."""

    name: str
    fingerprint: Fingerprint

    def search(self, captured: Captured) -> RegionReport:
        """Its result is in this machine's cache afterwards. Raises `Lost`."""

    def close(self) -> None:
        """From any thread. A search that is under way raises `Lost`."""


def are_alike(one: Fingerprint, other: Fingerprint) -> bool:
    """The precision flags come with each region."""
    return replace(one, precision=other.precision) == other


def tell(text: str) -> None:
    say(printable(f"kband: {text}"))


def in_turn(regions: Sequence[Captured], work: Callable[[Captured], RegionReport]) -> list[RegionReport]:
    reports = []
    for captured in regions:
        reports.append(work(captured))
        _tell_done(len(reports), len(regions), reports[-1])
    return reports


def spread(regions: Sequence[Captured], seats: Sequence[Seat]) -> list[RegionReport]:
    """A report for each region, in their order. It closes the seats."""
    waiting, changed = deque(range(len(regions))), threading.Condition()
    reports: dict[int, RegionReport] = {}
    losses, busy = Counter[int](), set[int]()
    stopped = False

    def serve(seat: Seat) -> None:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or not busy or stopped)  # a busy seat may yet hand its region back
                if stopped or not waiting:
                    return
                busy.add(number := waiting.popleft())
            try:
                reports[number] = seat.search(regions[number])
                _tell_done(len(reports), len(regions), reports[number], f" on {seat.name}")
            except Lost as loss:
                losses[number] += 1
                if not stopped:
                    tell(f"lost {seat.name} while it searched {regions[number].line}: {loss}")
                return
            finally:
                with changed:
                    busy.remove(number)
                    if number not in reports and 0 < losses[number] < MOST_LOSSES:
                        waiting.appendleft(number)
                    changed.notify_all()

    with ThreadPoolExecutor(len(seats), "kband-seat") as threads:
        try:
            for future in [threads.submit(serve, seat) for seat in seats]:
                future.result()
        finally:  # after Ctrl-C too
            with changed:
                stopped = True
                changed.notify_all()
            for seat in seats:
                seat.close()
    return [reports.get(number) or reported(captured, _unsearched) for number, captured in enumerate(regions)]


def _unsearched(report: RegionReport) -> None:
    raise Kept(Cause.FAULT, "the devices that were to search it were lost; run the command again")


def _tell_done(count: int, total: int, report: RegionReport, place: str = "") -> None:
    outcome = report.reason or f"has a {report.lowering} kernel"
    cost = "cached" if report.cached else f"{report.seconds:.0f} s{place}"
    tell(f"[{count}/{total}] {report.line}: {outcome} ({cost})")
