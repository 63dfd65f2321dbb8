import json
import math

import pytest
from typer.testing import CliRunner

from torch_kband.cli.main import app
from torch_kband.search.llm.messages import Question
from torch_kband.search.llm.model import Model
from torch_kband.settings import Settings


def export(*arguments):
    return CliRunner().invoke(app, ["trajectories", "export", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    searches = {
        "a" * 64: [("select", 1), ("first", 0), ("rewrite", None), ("repair", 0.5), ("trial", 1), ("summarise", 2)],
        "b" * 64: [("select", 0.25), ("restate", 0.75)],
    }
    for region, turns in searches.items():
        with Model(Settings(llm_exchanges=tmp_path / "my runs"), region, math.inf) as model:
            for role, reward in turns:
                question = Question(role, None, None, 0, f"{role}?")
                model.ask(question)
                (tmp_path / "my runs" / region[:16] / f"{question.name}.reply.md").write_text(f"{role}\n!")
                if reward is not None:
                    model.score(question, reward, {"correct": True})
            unanswered = Question("first", None, None, 1, "?")
            model.ask(unanswered)
            model.score(unanswered, 9, {})
    return tmp_path / "my runs"


def test_each_role_is_compared_with_its_own_group(folder):
    rows = [json.loads(line) for line in export(folder).stdout.splitlines()]
    assert [(row["region"][0], row["role"], row["kind"], row["turn"], row["advantage"]) for row in rows] == [
        ("a", "select", "select", 0, 0.75),
        ("a", "write", "first", 1, -0.75),
        ("a", "write", "repair", 3, 0),
        ("a", "write", "trial", 4, 0.75),
        ("a", "summarise", "summarise", 5, 0),
        ("b", "select", "select", 0, -0.75),
        ("b", "write", "restate", 1, 0),
    ]
    assert [rows[0][key] for key in ("prompt", "reply", "facts")] == ["select?", "select\n!", {"correct": True}]
    assert len(export(folder / ("b" * 16)).stdout.splitlines()) == 2


def test_a_damaged_record_is_named_and_the_rest_is_written(folder, tmp_path):
    (folder / ("a" * 16) / "first-0.json").write_text("{")
    result = export(folder, "--output", tmp_path / "out.jsonl")
    assert (result.exit_code, len((tmp_path / "out.jsonl").read_text().splitlines())) == (1, 6)
    assert "first-0.json" in result.stderr


def test_bad_paths(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    results = export(tmp_path / "missing"), export(folder, "-o", tmp_path / "no" / "out"), export(tmp_path / "empty")
    assert [result.exit_code for result in results] == [2, 2, 1]
