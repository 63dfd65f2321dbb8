import json
import os
import signal

import pytest
import torch
from typer.testing import CliRunner

from torch_kband.cli.main import app
from torch_kband.search.techniques import check, trial
from torch_kband.search.techniques.manifest import read_packs
from torch_kband.search.techniques.pack import all_packs

CPU = torch.device("cpu")


def kband(*arguments):
    return CliRunner().invoke(app, ["techniques", *map(str, arguments)])


@pytest.mark.slow
@pytest.mark.parametrize("pack", all_packs(), ids=lambda pack: pack.name)
def test_every_built_in_technique_shows_its_evidence_and_is_right(pack):
    outcomes = check.check_packs([pack], CPU)
    assert {outcome.technique: outcome.faults for outcome in outcomes} == {item.name: [] for item in pack.techniques}
    for outcome, technique in zip(outcomes, pack.techniques):
        assert outcome.findings and not outcome.milliseconds
        assert (outcome.verified == "interpreter") == (len(technique.interpret) == 2)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("after.py", "* 3", "* 3.001", "after.py: out0 has RMS error"),
        ("before.py", "// 128", "// 256", "before.py: 1024 elements of out0 are never written"),
        ("after.py", "x + at", "x + at + 1", "after.py: .* reads out of bounds"),
        ("after.py", "import triton\n", "import os\nimport triton\n", "after.py: line 1"),
        ("technique.toml", "in0 * 3", "in0 * 0", "only zeros"),
        ("technique.toml", "in0 * 3", "open('notes')", "technique.toml, reference"),
    ],
)
def test_a_wrong_kernel_or_reference_fails(write_pack, file, old, new, cause):
    [pack] = read_packs(write_pack(blocks=[(file, old, new)]))
    with pytest.raises(trial.Failed, match=cause):
        trial.verify(pack.techniques[0], CPU)


@pytest.mark.slow
def test_a_failure_hides_no_other_technique(write_pack):
    folder = write_pack(
        idle=[("technique.toml", "falls", "rises")],
        odd=[("after.py", "B=1024", "B=1000")],
        sound=[],
        unrun=[("technique.toml", "sizes", 'interpret = ["before"]\nsizes')],
    )
    result = kband("check", folder, "--json")
    idle, odd, sound, unrun = json.loads(result.stdout)
    assert result.exit_code == 1
    assert idle["faults"] == ["expected that programs rises, but found 512 before and 64 after"]
    assert "after.py: triple does not compile" in odd["faults"][0] and odd["verified"] is None
    assert sound["passed"] and sound["verified"] == "interpreter"
    assert unrun["verified"] == "interpreter, before only"
    result = kband("check", folder, "--only", "Sound")
    assert result.exit_code == 0 and "1 of 1 passed" in result.stdout and "(512 to 64)" in result.stdout


@pytest.mark.slow
def test_a_dead_worker_hides_no_other_technique(write_pack, monkeypatch):
    borrow, killed = check.borrow, []

    def kill_the_first(module):
        channel = borrow(module)
        if not killed:
            killed.append(os.kill(channel.pid, signal.SIGKILL))
        return channel

    monkeypatch.setattr(check, "borrow", kill_the_first)
    monkeypatch.setattr(check, "MOST_WORKERS", 1)
    first, second = check.check_packs(read_packs(write_pack(first=[], second=[])), CPU)
    assert "died" in first.faults[0] and first.verified is None
    assert second.faults == [] and second.verified == "interpreter"


@pytest.mark.gpu
def test_on_its_own_gpu_a_pack_is_run_and_timed(write_pack):
    [outcome] = check.check_packs(read_packs(write_pack(edits=[("pack.toml", "sm_12?", "*")])), torch.device("cuda"))
    assert outcome.faults == [] and outcome.verified == "gpu" and set(outcome.milliseconds) == {"before", "after"}


def test_list_and_show_cover_the_users_packs(write_pack, monkeypatch):
    folder = write_pack(blocks=[("technique.toml", "larger", "[red]larger[/red]")])
    monkeypatch.setenv("KBAND_PACKS", str(folder))
    packs = [row["pack"] for row in json.loads(kband("list", "--json").stdout)]
    assert list(dict.fromkeys(packs)) == ["our pack", "ampere", "blackwell", "cdna", "hopper", "generic"]
    assert "warpgroup_dots" in kband("list", "Hopper").stdout
    for name in ("Blocks", "our pack/blocks", f"{folder}/blocks/"):
        assert "Take [red]larger[/red] blocks." in kband("show", name).stdout
    assert json.loads(kband("show", "cheap_math", "--json").stdout)["pack"] == "generic"
    assert "v_div_fixup" in kband("show", "cdna/cheap_math").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "nothing"], "no technique is named"),
        (["list", "volta"], "no folder and no pack"),
        (["check", "generic", "--only", "nothing"], "no technique is named"),
        (["check", __file__], "not a folder"),
    ],
)
def test_bad_input_exits_with_2(arguments, cause):
    result = kband(*arguments)
    assert result.exit_code == 2 and cause in result.stderr
