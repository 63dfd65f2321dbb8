"""Recorded exchanges as training data, with a reward and an advantage for each role."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_kband.search.llm.exchanges import RECORD, Exchanges

FORMAT = 1


def trajectories(root: Path) -> tuple[list[dict[str, Any]], list[str]]:
    """A row for each answered and scored exchange, and what is wrong with the files left out.

    `root` is an exchanges folder, or one region's folder in it.
    """
    rows, problems = [], []
    groups = defaultdict(list)
    for folder in _regions(root):
        exchanges, damaged = Exchanges(folder).all()
        problems += damaged
        region = next((exchange.record.region for exchange in exchanges if exchange.record.region), folder.name)
        for turn, exchange in enumerate(exchanges):
            record = exchange.record
            if exchange.answer is None or record.reward is None:
                continue
            role = record.role if record.role in ("select", "summarise") else "write"
            row = {
                "format": FORMAT,
                "region": region,
                "role": role,
                "kind": record.role,
                "turn": turn,
                "prompt": exchange.question.prompt,
                "reply": exchange.answer.text,
                "reward": record.reward,
                "facts": record.facts,
            }
            rows.append(row)
            # A region has many writes to compare, but selects and summarises only once or twice.
            groups[role, region if role == "write" else None].append(row)
    for group in groups.values():
        _add_advantages(group)
    return rows, problems


def _regions(root: Path) -> Iterator[Path]:
    folders = sorted(path for path in root.iterdir() if path.is_dir() and path.name[0] != ".")
    yield from folders or ([root.absolute()] if any(root.glob(f"*{RECORD}")) else [])


def _add_advantages(group: list[dict[str, Any]]) -> None:
    total, others = sum(row["reward"] for row in group), len(group) - 1
    for row in group:
        row["advantage"] = row["reward"] - (total - row["reward"]) / others if others else 0.0
