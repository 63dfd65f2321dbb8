"""From a pack's folder to a `Pack`."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch_kband.kernel.check import ELEMENT_TYPES
from torch_kband.search.strategies import STRATEGIES
from torch_kband.search.techniques.table import Table, read_text
from torch_kband.search.techniques.technique import (
    CHANGES,
    LISTINGS,
    RESOURCES,
    SIDES,
    Evidence,
    Operand,
    Operands,
    Pack,
    PackError,
    Technique,
)

FORMAT = 1
BUILT_IN = Path(__file__).with_name("packs")
MANIFEST, DESCRIPTION = "pack.toml", "technique.toml"
PROSE_CHARACTERS = 8000  # the summary and all notes, which go into every prompt
LARGEST_TENSOR = 1 << 28


def read_packs(folder: Path) -> list[Pack]:
    """The pack that the folder is, or those that it holds."""
    try:
        if not folder.is_dir():
            raise PackError(f"{folder}: not a folder")
        manifests = [folder / MANIFEST] if (folder / MANIFEST).exists() else sorted(folder.glob(f"*/{MANIFEST}"))
        if not manifests:
            raise PackError(f"{folder}: no {MANIFEST} in it, or in a folder inside it")
        return [_read_pack(manifest.parent) for manifest in manifests]
    except OSError as error:
        raise PackError(f"{error.filename or folder}: {error.strerror}") from None


def _read_pack(folder: Path) -> Pack:
    table = Table.read(folder / MANIFEST, ("format", "gpus", "target", "summary", "first", "borrow"))
    if table.get("format", int) != FORMAT:
        raise table.error(f"format is {table.values['format']}, and this kband reads format {FORMAT}")
    target = table.get("target", str).lower()
    if not re.fullmatch(r"sm_\d{2,3}|gfx[\da-f]{3,4}", target):
        raise table.error(f"target must be like sm_90 or gfx942, not {target!r}")
    # Any of the three files makes a technique, so that one with a file missing is reported and not passed over.
    own = {path.parent for name in (DESCRIPTION, "before.py", "after.py") for path in folder.glob(f"*/{name}")}
    techniques = [_read_technique(path) for path in sorted(own)]
    techniques += [_borrowed(entry) for entry in table.tables("borrow", ("technique", "line", "evidence"), False)]
    if not techniques:
        raise table.error("the pack has no technique")
    names, listings = [technique.name for technique in techniques], _listings(target)
    for technique in techniques:
        if names.count(technique.name) > 1:
            raise table.error(f"two techniques are named {technique.name}")
        for evidence in technique.evidence:
            if evidence.pattern and evidence.subject not in listings:
                raise table.error(
                    f"{technique.name} needs evidence in {listings[0]}: {target} has no {evidence.subject}"
                )
    first = tuple(table.items("first", str, False))
    if unknown := [name for name in first if name not in names]:
        raise table.error(f"first names {unknown[0]!r}, which is no technique of the pack")
    summary = table.prose("summary")
    length = len(summary) + sum(len(technique.name) + len(technique.note) for technique in techniques)
    if length > PROSE_CHARACTERS:
        raise table.error(f"the summary and notes have {length} characters, and a prompt takes {PROSE_CHARACTERS}")
    gpus = tuple(pattern.lower() for pattern in table.items("gpus", str))
    return Pack(folder.resolve().name, folder, gpus, target, summary, tuple(techniques), first)


def _listings(target: str) -> tuple[str, ...]:
    return ("ptx", "sass") if target.startswith("sm_") else ("amdgcn",)


def _borrowed(entry: Table) -> Technique:
    folders = {
        f"{path.parent.parent.name}/{path.parent.name}": path.parent for path in BUILT_IN.glob(f"*/*/{DESCRIPTION}")
    }
    technique = _read_technique(folders[entry.choice("technique", entry.get("technique", str), sorted(folders))])
    note = f"{technique.note} {entry.prose('line', '')}".strip()
    return replace(
        technique, note=note, evidence=_evidence(entry) if "evidence" in entry.values else technique.evidence
    )


def _read_technique(folder: Path) -> Technique:
    keys = ("note", "strategies", "reference", "inputs", "outputs", "sizes", "evidence", "interpret")
    table = Table.read(folder / DESCRIPTION, keys)
    sizes = table.get("sizes", dict, {})
    for name, pair in sizes.items():
        if not (type(pair) is list and len(pair) == 2 and all(type(size) is int for size in pair)):
            raise table.error(f"size {name} must be two whole numbers: for the interpreter, and for a GPU")
    small, large = (_operands(table, {name: pair[which] for name, pair in sizes.items()}) for which in (0, 1))
    interpreted = table.items("interpret", str, False) if "interpret" in table.values else SIDES
    return Technique(
        name=folder.name,
        folder=folder,
        note=table.prose("note"),
        strategies=tuple(table.choice("strategy", name, STRATEGIES) for name in table.items("strategies", str)),
        before=read_text(folder / "before.py"),
        after=read_text(folder / "after.py"),
        reference=table.get("reference", str),
        large=large,
        small=small,
        evidence=_evidence(table),
        interpret=tuple(table.choice("kernel", side, SIDES) for side in interpreted),
    )


def _operands(table: Table, sizes: dict[str, int]) -> Operands:
    return Operands(
        tuple(_operand(entry, sizes, drawn=True) for entry in table.tables("inputs", ("dtype", "shape", "between"))),
        tuple(_operand(entry, sizes, drawn=False) for entry in table.tables("outputs", ("dtype", "shape"))),
    )


def _operand(entry: Table, sizes: dict[str, int], drawn: bool) -> Operand:
    def number(value: Any) -> int:
        if type(value) is int:
            return value
        if type(value) is str and value in sizes:
            return sizes[value]
        raise entry.error(f"{value!r} is neither a whole number nor a name in sizes")

    dtype = entry.choice("dtype", entry.get("dtype", str), ELEMENT_TYPES)
    shape = tuple(map(number, entry.get("shape", list)))
    if min(shape, default=1) < 1 or math.prod(shape) > LARGEST_TENSOR:
        raise entry.error(f"shape {list(shape)} must have from 1 to {LARGEST_TENSOR} elements")
    if not drawn or ("float" in dtype and "between" not in entry.values):
        return Operand(dtype, shape)
    bounds = [number(value) for value in entry.get("between", list)]
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise entry.error("between must be the lowest value and one past the highest")
    return Operand(dtype, shape, (bounds[0], bounds[1]))


def _evidence(table: Table) -> tuple[Evidence, ...]:
    found = []
    for entry in table.tables("evidence", (*LISTINGS, "resource", "expect", "in_loops")):
        subjects = [key for key in (*LISTINGS, "resource") if key in entry.values]
        if len(subjects) != 1:
            raise entry.error(f"give exactly one of {', '.join(LISTINGS)} and resource")
        [subject] = subjects
        text, expect = entry.get(subject, str), entry.choice("change", entry.get("expect", str), CHANGES)
        in_loops = entry.get("in_loops", bool, False)
        if in_loops and subject not in ("ptx", "amdgcn"):
            raise entry.error("in_loops goes with ptx or amdgcn")
        if subject == "resource":
            found.append(Evidence(entry.choice("resource", text, RESOURCES), expect))
            continue
        try:
            if re.compile(text).match(""):
                raise entry.error(f"{text!r} matches everywhere")
        except re.error as error:
            raise entry.error(f"{text!r} is no regular expression: {error}") from None
        found.append(Evidence(subject, expect, text, in_loops))
    return tuple(found)
