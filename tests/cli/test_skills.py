import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from torch_kband.cli.main import app
from torch_kband.search.skills.library import Library
from torch_kband.search.skills.skill import Skill

SKILL = Skill("split-rows", "Use x[bold] and [/i]", "reductions", ("aten.sum",), "Why.\ny = x[/red]", 1.3, "H100")


def kband(*arguments):
    return CliRunner().invoke(app, ["skills", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path / "kband cache" / "skills")


def test_list_and_show_print_text_as_it_is(library):
    assert "No skills" in kband("list").stdout
    library.add(SKILL)
    (library.folder / "broken.json").write_text("{")
    listed = kband("list")
    assert SKILL.description in listed.stdout and "broken.json" in listed.stderr
    assert SKILL.body in kband("show", "split-rows").stdout
    assert json.loads(kband("list", "--json").stdout) == [json.loads(kband("show", "split-rows", "--json").stdout)]
    assert kband("show", "missing").exit_code == 2


def test_export_then_import_twice_with_a_clash(library, tmp_path, monkeypatch):
    library.add(SKILL)
    out, other = tmp_path / "all skills.json", Library(tmp_path / "other")
    assert (kband("export", out).exit_code, kband("export", tmp_path).exit_code) == (0, 2)
    monkeypatch.setenv("KBAND_SKILLS_DIR", str(other.folder))
    assert kband("export", out).exit_code == 2  # an empty library does not overwrite it
    mine = other.add(replace(SKILL, body="Mine."))
    assert "split-rows-2" in kband("import", out).stdout
    assert "already there: 1" in kband("import", out).stdout
    assert other.all() == [mine, replace(SKILL, name="split-rows-2")]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"format": 1, "skills": [SKILL.to_dict(), {**SKILL.to_dict(), "name": "../up"}]}, "skill 2"),
        ({"format": 1, "skills": [SKILL.to_dict(), {"name": "x"}]}, "lacks its description"),
        ({"format": 1, "skills": [SKILL.to_dict()] * 2}, "2 skills named"),
        ({"format": 1, "skills": [{}] * 5001}, "at most 5,000"),
        ({"format": 2, "skills": []}, "newer release"),
        ([], "JSON object"),
        (None, "No such file"),
    ],
)
def test_a_bad_import_writes_nothing(library, tmp_path, data, words):
    if data is not None:
        (tmp_path / "in.json").write_text(json.dumps(data))
    result = kband("import", tmp_path / "in.json")
    assert (result.exit_code, library.folder.exists()) == (2, False)
    assert words in result.stderr
