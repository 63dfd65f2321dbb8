import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_kband
from torch_kband.search.strategies import STRATEGIES
from torch_kband.search.techniques.manifest import BUILT_IN, read_packs
from torch_kband.search.techniques.pack import LESSON_CHARACTERS, PackError, all_packs, lessons, pack_for
from torch_kband.search.techniques.table import tomllib

PACKS = {pack.name: pack for pack in all_packs()}
OWN = "blocks/technique.toml"


@pytest.fixture
def card(monkeypatch):
    def present(name):
        amd = name.startswith("gfx")
        numbers = {"major": 9, "minor": 0} if amd else {"major": int(name[3:-1]), "minor": int(name[-1])}
        monkeypatch.setattr(torch.version, "hip", "6.4" if amd else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=name, **numbers))
        return torch.device("cuda")

    return present


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[("sm_75", "generic"), ("sm_80", "ampere"), ("sm_89", "ampere"), ("sm_90", "hopper")],
        *[("sm_100", "blackwell"), ("sm_103", "blackwell"), ("sm_120", "generic")],
        *[("gfx942:sramecc+:xnack-", "cdna"), ("gfx90a", "cdna"), ("gfx1100", "generic")],
    ],
)
def test_each_card_gets_its_pack(card, name, expected):
    assert pack_for(card(name)).name == expected


def test_a_users_pack_comes_first_for_its_gpus_only(card, write_pack):
    ours = write_pack()
    write_pack("for hopper", [("pack.toml", "sm_12?", "SM_90")])
    assert pack_for(card("sm_120"), [ours]).name == "our pack"
    assert pack_for(card("sm_90"), [ours]).name == "hopper"
    assert pack_for(card("sm_90"), [ours.parent]).name == "for hopper"
    assert pack_for(torch.device("cpu"), [ours.parent]).name == "generic"


@pytest.mark.parametrize("name", PACKS)
def test_lessons_hold_every_note_and_examples_of_the_strategy(name):
    pack = PACKS[name]
    assert len(pack.techniques) >= 10
    assert sum(technique.folder.parent == pack.folder for technique in pack.techniques) >= 4
    assert max(len(technique.note.split()) for technique in pack.techniques) < 120
    for strategy in (None, *STRATEGIES):
        text = lessons(pack, strategy)
        shown = [technique for technique in pack.techniques if f"Example of {technique.name}:" in text]
        assert len(text) <= LESSON_CHARACTERS and pack.summary in text and 1 <= len(shown) <= 3
        assert all(technique.note in text for technique in pack.techniques)
        assert all(strategy in item.strategies if strategy else item.name in pack.first for item in shown)


def test_a_small_change_is_shown_as_a_difference_and_a_huge_example_not_at_all(write_pack):
    [pack] = read_packs(write_pack())
    assert "```diff\n-     triple[in0.shape[0] // 128,]" in lessons(pack, "tiling")
    huge = replace(pack.techniques[0], after="x = 1\n" * 3000)
    assert "Example" not in lessons(replace(pack, techniques=(huge,)), "tiling")


def test_a_borrowed_technique_takes_the_packs_line_and_evidence():
    generic, cdna = ({item.name: item for item in PACKS[name].techniques}["cheap_math"] for name in ("generic", "cdna"))
    assert cdna.after == generic.after and cdna.note.startswith(generic.note + " ")
    assert {evidence.subject for evidence in cdna.evidence} == {"amdgcn"}


def test_files_saved_on_windows_read_the_same(write_pack):
    folder = write_pack()
    plain = read_packs(folder)
    for path in folder.rglob("*.*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_packs(folder) == plain


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("pack.toml", "format = 1", "format = 2", "format is 2"),
        ("pack.toml", "format = 1", "format = ", "not TOML"),
        ("pack.toml", "format = 1", "format = " + "[" * 5000, "nested too deeply|not TOML"),
        ("pack.toml", "gpus", "gpu", "unknown key 'gpu'"),
        ("pack.toml", '["sm_12?"]', '"sm_120"', "gpus must be a list"),
        ("pack.toml", "sm_80", "H100", "target must be"),
        ("pack.toml", "ours", "ours " * 2000, "a prompt takes 8000"),
        ("pack.toml", "ours", "ours " * 20000, "larger than"),
        ("pack.toml", "format", 'first = ["none"]\nformat', "first names 'none'"),
        ("pack.toml", "format", 'borrow = [{ technique = "../x" }]\nformat', "unknown technique '../x'"),
        ("pack.toml", '"sm_80"', '"gfx942"\nborrow = [{ technique = "generic/cheap_math" }]', "gfx942 has no ptx"),
        (OWN, "tiling", "magic", "unknown strategy 'magic'"),
        (OWN, 'note = "Take larger blocks."', "", "note is missing"),
        (OWN, '["N"]', '["M"]', "'M' is neither"),
        (OWN, '["N"]', '["N", "N"]', "elements"),
        (OWN, "[2048, 65536]", "2048", "two whole numbers"),
        (OWN, "float32", "int64", "between is missing"),
        (OWN, 'resource = "programs"', "ptx = 'ld('", "no regular expression"),
        (OWN, 'resource = "programs"', "ptx = 'ld|'", "matches everywhere"),
        (OWN, "expect", "ptx = 'ld', expect", "exactly one of"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_pack_names_the_file_and_the_cause(write_pack, file, old, new, cause):
    folder = write_pack(edits=[(file, old, new)])
    with pytest.raises(PackError, match=cause) as caught:
        pack_for(torch.device("cpu"), [folder])
    assert str(folder / file) in str(caught.value)


def test_missing_and_unreadable_files_are_named(write_pack, tmp_path):
    folder = write_pack()
    for path, cause in [(tmp_path / "none", "not a folder"), (folder / "blocks", "no pack.toml")]:
        with pytest.raises(PackError, match=cause):
            read_packs(path)
    (folder / "blocks/after.py").write_text("x", encoding="utf-16")
    with pytest.raises(PackError, match=r"after\.py: not UTF-8"):
        read_packs(folder)
    (folder / OWN).unlink()
    with pytest.raises(PackError, match=r"technique\.toml: no such file"):
        read_packs(folder)


def test_a_damaged_description_is_read_or_refused_and_never_crashes(write_pack):
    folder, rng, refused = write_pack(), random.Random(0), 0
    words = (folder / OWN).read_text().split(" ")
    for _ in range(300):
        changed = list(words)
        changed[rng.randrange(len(words))] = rng.choice(
            ["[]", "{}", "[[]]", "1", "-1,", "true,", '"",', "[{}],", "1.5]"]
        )
        (folder / OWN).write_text(" ".join(changed))
        try:
            assert lessons(read_packs(folder)[0], None)
        except PackError:
            refused += 1
    assert 0 < refused < 300


def test_every_file_of_the_packs_is_package_data():
    package = Path(torch_kband.__file__).parent
    patterns = tomllib.loads((package.parent / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    shipped = {path for pattern in patterns["torch_kband"] for path in package.glob(pattern)}
    assert {path for path in BUILT_IN.rglob("*.*") if path.suffix != ".pyc"} <= shipped
