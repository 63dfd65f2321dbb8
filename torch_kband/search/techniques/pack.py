"""Choosing the pack for a GPU, and what the model is told from it."""

import difflib
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from torch_kband.kernel.runner import architecture
from torch_kband.search.techniques.manifest import BUILT_IN, read_packs
from torch_kband.search.techniques.technique import Pack, PackError, Technique

__all__ = ["Pack", "PackError", "all_packs", "lessons", "pack_for"]

LESSON_CHARACTERS = 10_000  # about 3,000 tokens
EXAMPLES = 3
_CAVEAT = "the examples assume contiguous tensors and sizes that their tiles divide; a real kernel must not"
_SHORT_DIFFERENCE = 4  # lines; a change this small says more than the kernel around it


def all_packs(folders: Sequence[Path] = ()) -> list[Pack]:
    """In the order of choice: the user's, the built-in ones for one architecture, then generic."""
    return [*(pack for folder in folders for pack in read_packs(Path(folder))), *_built_in()]


def pack_for(device: torch.device, folders: Sequence[Path] = ()) -> Pack:
    name = architecture(device)
    return next(pack for pack in all_packs(folders) if pack.is_for(name))


def lessons(pack: Pack, strategy: str | None) -> str:
    """Prompt text: the summary, every note, and examples for one strategy or, with None, for a first kernel."""
    notes = "\n".join(f"- {technique.name}: {technique.note}" for technique in pack.techniques)
    text, shown = f"{pack.summary}\n\nTechniques ({_CAVEAT}):\n{notes}", 0
    for technique in _serving(pack, strategy):
        example = _example(technique)
        if shown < EXAMPLES and len(text) + len(example) <= LESSON_CHARACTERS:
            text, shown = text + example, shown + 1
    return text


@cache
def _built_in() -> tuple[Pack, ...]:
    return tuple(sorted(read_packs(BUILT_IN), key=lambda pack: pack.name == "generic"))


def _serving(pack: Pack, strategy: str | None) -> list[Technique]:
    if strategy is None:
        by_name = {technique.name: technique for technique in pack.techniques}
        return [by_name[name] for name in pack.first or by_name]
    serving = [technique for technique in pack.techniques if strategy in technique.strategies]
    return sorted(serving, key=lambda technique: technique.strategies.index(strategy))


def _example(technique: Technique) -> str:
    before, after = _without_imports(technique.before), _without_imports(technique.after)
    changed = [line for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line[0] in "+-"]
    language, lines = ("diff", "\n".join(changed)) if len(changed) <= _SHORT_DIFFERENCE else ("python", after)
    return f"\n\nExample of {technique.name}:\n```{language}\n{lines}\n```"


def _without_imports(kernel: str) -> str:
    return re.sub(r"(?m)^import triton.*\n", "", kernel).strip().replace("\n\n\n", "\n\n")
