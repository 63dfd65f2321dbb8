"""Why nothing answers a look-up: the parts of the key in which the nearest result differs."""

from collections.abc import Mapping
from dataclasses import asdict

from torch_kband.cache.results import Results

_MOST_CHARACTERS = 200
_FOLLOWING_SHAPES = ("strides", "alignment")

Differences = dict[str, tuple[object, object]]  # here, and there


def explain_miss(results: Results, subject: Mapping[str, str]) -> str:
    """`subject` is the region in words, as an entry holds it."""
    here = asdict(results.fingerprint)
    found = [_differences(here, asdict(one.fingerprint)) for one in results.elsewhere()]
    refuted = any(entry.withdrawn for entry in results.entries())
    if not (found or refuted):
        for one in results.with_operations(subject["operations"]):
            for theirs in (x.subject for x in one.entries if x.subject and one.region != results.region_key):
                if theirs.get("pass") == subject["pass"]:
                    found.append(_of_regions(subject, theirs) | _differences(here, asdict(one.fingerprint)))
    failure = "its kernel failed a check or lost its race here"
    if not found:
        return failure if refuted else f"no result is known for the {subject['pass']} pass of these operations"
    nearest = min(found, key=lambda differences: (len(differences), _distance(differences)))
    parts = (f"{name} ({_shown(ours)} here, {_shown(theirs)} there)" for name, (ours, theirs) in nearest.items())
    return f"the nearest result differs in {' and '.join(parts)}" + f", and {failure}" * refuted


def _of_regions(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Differences:
    found = {name: pair for name, pair in _differences(ours, theirs).items() if name != "line"}
    found = {name: pair for name, pair in found.items() if "shapes" not in found or name not in _FOLLOWING_SHAPES}
    return found or {"a constant or the order of its operations": (ours["line"], theirs.get("line"))}


def _differences(ours: Mapping[str, object], theirs: Mapping[str, object]) -> Differences:
    return {name: (value, theirs[name]) for name, value in ours.items() if theirs.get(name, value) != value}


def _distance(differences: Differences) -> int:
    return sum(len(set(str(ours).split()) ^ set(str(theirs).split())) for ours, theirs in differences.values())


def _shown(value: object) -> str:
    text = "".join(character if character.isprintable() else " " for character in str(value)) or "none"
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
