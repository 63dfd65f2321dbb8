"""Entries as `kband cache` prints them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torch_kband.cache.entry import Entry
from torch_kband.cache.record import Record
from torch_kband.cli.output import print_table
from torch_kband.search.text import printable

Facts = dict[str, Any]


def summary(record: Record, entry: Entry) -> Facts:
    subject, kernel = entry.subject or {}, "unmeasured" if record.fingerprint.is_unmeasured else "kernel"
    return {
        "key": record.key,
        "result": "withdrawn" if entry.withdrawn else "loss" if entry.loss else kernel,
        "loss": entry.loss and entry.loss.text,
        "dynamic": entry.sized is not None or "size ranges" in subject,
        **{name: subject.get(name) for name in ("pass", "line", "shapes", "dtypes")},
        **asdict(record.fingerprint),
        **{name: getattr(entry, name) for name in ("lowering", "milliseconds", "baseline", "baseline_milliseconds")},
        **{name: getattr(entry, name) for name in ("error", "budget_seconds", "thorough", "trials", "llm", "release")},
    }


def print_list(records: Sequence[Record]) -> None:
    def cells(row: Facts) -> list[Any]:
        result = row["lowering"] if row["result"] == "kernel" else row["result"]
        versions = f"driver {row['driver']}, torch {row['torch']}, Triton {row['triton']}"
        return [row["key"][:16], row["pass"], result, _times(row), row["shapes"], row["card"], versions, row["line"]]

    rows = (cells(summary(one, entry)) for one in records for entry in one.entries)
    headings = ["key", "pass", "kernel", "time", "shapes", "card", "versions", "line"]
    print_table(headings, ([printable(cell or "") for cell in row] for row in rows), whole=["key"])


def details(record: Record, entry: Entry) -> Iterator[str]:
    facts = summary(record, entry) | (entry.subject or {})
    facts |= {name: getattr(entry, name) for name in ("inductor_options", "schedule", "searched_on")}
    for name, value in facts.items():
        if value not in (None, "", {}):
            yield f"{name.replace('_', ' ')}: {json.dumps(value) if isinstance(value, dict) else value}"
    variants = (entry.sized or {}).get("variants", ())
    sources = [entry.kernel and entry.kernel.source, *(variant["kernel"]["source"] for variant in variants)]
    yield from (f"\n{source}" for source in dict.fromkeys(sources) if source)
    yield ""


def counts(records: Sequence[Record]) -> Facts:
    entries = [entry for one in records for entry in one.entries if not entry.withdrawn]
    kernels = sum(entry.kernel is not None for entry in entries)
    cards = sorted({one.fingerprint.card for one in records})
    return {"records": len(records), "kernels": kernels, "losses": len(entries) - kernels, "cards": cards}


def tally(facts: Facts) -> str:
    kernels = f"{facts['kernels']} kernel{'s' * (facts['kernels'] != 1)}"
    losses = f"{facts['losses']} loss{'es' * (facts['losses'] != 1)}"
    return printable(f"{kernels} and {losses}{' for ' * bool(facts['cards'])}{', '.join(facts['cards'])}")


def verdict(report: Facts) -> Iterator[str]:
    if "name" in report:
        yield f"{report['name']}: {'damaged' if report['problems'] else 'sound'}, with {tally(report)}"
    if "provenance" in report:
        facts = report["provenance"] | {"signature": report["signature"]}
        yield from (f"  {name}: {value}" for name, value in facts.items() if value is not None)
    yield from report["problems"]


def _times(row: Facts) -> str:
    if not (row["milliseconds"] and row["baseline_milliseconds"]):
        return ""
    return f"{row['milliseconds']:.3f} ms; {row['baseline']} {row['baseline_milliseconds']:.3f} ms"
