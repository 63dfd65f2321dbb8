import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from torch_kband.search.skills.library import Library, read_bundle
from torch_kband.search.skills.skill import Skill, SkillError

SKILL = Skill("split-rows", "Split long rows over programs", "reductions", ("aten.sum",), "Why.\n\n\tHow → so.\n", 1.3)


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path / "my skills")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("name", name) for name in ("", "../up", "Upper", "a" * 65, ".hidden", "a\n", 3)],
        *[("description", text) for text in ("", "x" * 121, "two\nlines", "\x1b[2J")],
        *[("body", text) for text in (" ", "x" * 2049, "\0", "\ud800", "\u202e", None)],
        *[("tags", tags) for tags in ("word", ("a",) * 17, (1,))],
        *[("speedup", number) for number in (0, math.nan, math.inf, True, "2", 10**400)],
        ("scope", None),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(SkillError, match=field.rstrip("s")):
        replace(SKILL, **{field: value})


def test_skills_come_back_as_added(library):
    assert (library.all(), library.recall("sum"), library.skipped, library.folder.exists()) == ([], [], [], False)
    assert library.add(SKILL) == library.add(SKILL) == SKILL
    path = library.folder / "split-rows.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert (library.all(), library.get(" Split-Rows"), library.get("../other")) == ([SKILL], SKILL, None)


def test_format_1_is_read(library):
    bundle = Path(__file__).with_name("format-1.json")
    (skill,) = read_bundle(bundle)
    assert (skill.tags, skill.speedup, skill.body.count("\n")) == (("aten._softmax", "reduction"), 1.5, 1)
    library.folder.mkdir()
    single = {"format": 1, **json.loads(bundle.read_text())["skills"][0]}
    (library.folder / "one-pass-softmax.json").write_text(json.dumps(single))
    assert library.all() == [skill]


def test_a_clash_of_long_names_loses_nothing(library):
    skills = [replace(SKILL, name="n" * 64, body=f"body {n}") for n in range(3)]
    stored = [library.add(skill) for skill in skills * 2]
    assert stored[:3] == stored[3:] and set(library.all()) == set(stored) and len(set(stored)) == 3


def test_processes_add_at_once(library):
    script = """
import sys
from torch_kband.search.skills.library import Library, Skill
for n in range(10):
    Library(sys.argv[1]).add(Skill("same", "d", "", (), f"{sys.argv[2]} {n}", 2))
"""
    processes = [subprocess.Popen([sys.executable, "-c", script, library.folder, name]) for name in "abc"]
    assert [process.wait() for process in processes] == [0] * 3
    assert sorted(skill.body for skill in library.all()) == [f"{name} {n}" for name in "abc" for n in range(10)]


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b"[" * 50_000, b'{"format": 2}', b'{"format": 1}'], ids=len)
def test_a_bad_file_is_skipped_named_and_kept(library, content):
    library.folder.mkdir()
    path = library.folder / "split-rows.json"
    path.write_bytes(content)
    assert library.add(SKILL).name == "split-rows-2"
    assert (len(library.all()), len(library.skipped), path.read_bytes()) == (1, 1, content)
    assert str(path) in library.skipped[0]


def test_an_unwritable_library(library):
    library.folder.write_text("a file")
    with pytest.raises(SkillError, match="cannot write"):
        library.add(SKILL)
    assert (library.all(), len(library.skipped)) == ([], 1)


def test_recall_splits_operation_names_and_prints_nothing(library, capfd, caplog):
    for n in range(10, 35):
        library.add(replace(SKILL, name=f"filler-{n}", speedup=2 + n))
    library.add(replace(SKILL, name="wanted", description="An online softmax"))
    recalled = library.recall("y = torch.ops.aten._softmax.default(x)" + " aten.sum" * 1000)
    assert (len(recalled), [skill.name for skill in recalled[:2]]) == (20, ["wanted", "filler-34"])
    assert library.recall("", 1) == library.recall("unknown words", 1) == [library.get("filler-34")]
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_recall_starts_no_other_framework(library, tmp_path):
    library.add(SKILL)
    (tmp_path / "jax.py").write_text("raise SystemExit('JAX would take the memory of the GPU')")
    script = (
        "import sys; sys.path.append(sys.argv[1]); from torch_kband.search.skills.library import Library;"
        "print(Library(sys.argv[2]).recall(sys.argv[3])[0].name)"
    )
    command = [sys.executable, "-c", script, tmp_path, library.folder, SKILL.description]
    assert subprocess.check_output(command, text=True).strip() == SKILL.name
