"""`kband bench`: its check, its rows for bad files, and its figures."""

import math
from pathlib import Path

import pytest
import torch

from tests.offline.models import ATTENTION, kband, saved
from torch_kband.cli import bench as command
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.offline.bench import agreement as checks
from torch_kband.offline.bench import trial
from torch_kband.offline.bench.rows import Row, summary
from torch_kband.offline.bench.run import Options, bench_file
from torch_kband.offline.bench.trial import Trial, in_turns
from torch_kband.offline.bench.truth import in_float64

pytestmark = pytest.mark.usefixtures("interpreted")

LAYERS = Path(__file__).parents[2] / "examples" / "layers"
REPLACED, KEPT = [{"status": "replaced"}], [{"status": "kept"}]


def model_with(*lines):
    body = "\n".join(f"        {line}" for line in lines)
    return f"""
import os, sys, torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.zeros(8))

    def forward(self, x):
{body}

get_inputs = lambda: [torch.randn(4, 8)]
get_init_inputs = lambda: []
"""


def tried(tmp_path, text, **options):
    return Trial(saved(tmp_path, text), Options(**options)).run()


def agrees(ours, eager, truth=None):
    return checks.agreement(ours, eager, checks.limits_of(torch.nn.Identity(), eager), truth)


def timed(name, regions, **milliseconds):
    return Row(name, correct=True, regions=regions, milliseconds=milliseconds)


@pytest.mark.slow
def test_a_folder_with_bad_files_gets_a_row_for_each(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    saved(folder, model_with("os.kill(os.getpid(), 9)"), "a crash.py")
    (folder / "b [bold]good[x].py").write_bytes(ATTENTION.replace("\n", "\r\n").encode())
    saved(folder, "not Python", "notes.txt")
    found = kband("bench", folder, folder / "a crash.py", "--draws=2", "--dtype=float16", "--json", code=1)
    crash, good = found["files"]
    assert (crash["correct"], crash["note"]) == (False, "eager: the process died (Killed)")
    assert (Path(good["file"]).name, good["correct"]) == ("b [bold]good[x].py", True)
    assert [x["status"] for x in good["regions"]] == ["replaced"] and 1e-5 < good["error"] < 1e-2
    assert (found["timed"], good["milliseconds"], found["summary"]["share_correct"]) == (False, {}, 0.5)


def test_a_file_ends_at_its_time_limit(tmp_path):
    row = bench_file(saved(tmp_path, "while True: pass"), Options(seconds=0.2))
    assert not row.correct and "passed its limit of 0.2 s" in row.note


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("def broken(:", "cannot be loaded: SyntaxError"),
        ("Model = int", "does not define get_inputs or get_init_inputs"),
        ("import sys; sys.exit(0)", "cannot be loaded: SystemExit: 0"),
        (model_with("sys.exit(3)"), "eager: SystemExit: 3"),
        (model_with("raise torch.OutOfMemoryError('full')"), "eager: out of memory"),
        (model_with("return x * torch.nan"), "holds no tensor with a finite value"),
        (model_with("return x + torch.compiler.is_compiling()"), "at seed 0, output 0 has RMS error"),
        (model_with("self.calls = getattr(self, 'calls', 0) + 1", "return x * self.calls"), "does not repeat its own"),
    ],
    ids=["syntax", "names", "exit", "later exit", "memory", "nan", "wrong", "state"],
)
def test_a_bad_file_is_not_correct_and_says_why(tmp_path, text, note):
    row = tried(tmp_path, text)
    assert not row.correct and note in row.note


def test_every_draw_is_checked(tmp_path):
    text = model_with("return x + torch.compiler.is_compiling() * (x[0, 0] < 1)")
    wrong_later = text.replace("torch.randn(4, 8)", "torch.full((4, 8), 2.0 - torch.initial_seed())")
    assert tried(tmp_path, wrong_later, draws=2).correct
    assert tried(tmp_path, wrong_later).note.startswith("at seed 2")


def test_writes_and_random_numbers_are_the_same_for_each_contender(tmp_path):
    row = tried(tmp_path, model_with("self.total += x.mul_(2).sum(0)", "return self.total, x + torch.randn(8)"))
    assert (row.correct, row.error, row.note) == (True, 0, None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the examples have their full size")
@pytest.mark.parametrize("path", sorted(LAYERS.glob("*.py")), ids=lambda path: path.stem)
def test_the_examples_are_correct(path):
    row = Trial(path, Options(draws=1)).run()
    assert (row.correct, row.note) == (True, None)


@pytest.mark.gpu
def test_all_three_are_timed_on_a_gpu(monkeypatch):
    monkeypatch.delenv("KBAND_INTERPRET")
    monkeypatch.delenv("KBAND_FALLBACK")
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "0")
    [row] = kband("bench", LAYERS / "linear_gelu.py", "--json")["files"]
    assert sorted(row["milliseconds"]) == ["eager", "inductor", "kband"]
    assert all(0.01 < x < 10 for x in row["milliseconds"].values())


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_is_relative_to_the_result(monkeypatch, scale, dtype):
    monkeypatch.setattr(checks, "_PIECE", 512)
    truth = torch.randn(64, 32, dtype=torch.float64) * scale
    eager, one_off = truth.to(dtype), truth.to(dtype, copy=True)
    one_off[-1, -1] += 2 * scale
    assert 0 < agrees(eager * (1 + torch.finfo(dtype).eps), eager).error < 0.02
    for wrong in (torch.zeros_like(eager), 1.05 * eager, one_off, eager.where(truth < 2 * scale, math.nan)):
        with pytest.raises(Fault, match="output 0 has RMS error"):
            agrees(wrong, eager, truth)


def test_eagers_own_error_is_allowed_for_but_never_excuses_zeros():
    truth = torch.randn(64, 32, dtype=torch.float64)
    ours, eager, lost = ((truth + noise * torch.randn_like(truth)).float() for noise in (0.01, 0.01, 2))
    assert agrees(ours, eager, truth).error == pytest.approx(0.01, rel=0.1)
    for arguments in ((ours, eager, None), (torch.zeros_like(ours), lost, truth), (0.9 * lost, lost, truth)):
        with pytest.raises(Fault):
            agrees(*arguments)


def test_integers_may_differ_only_as_often_as_eagers_do():
    truth = torch.arange(1, 101)
    eager, ours, wrong = truth.where(truth != 1, 0), truth.where(truth != 2, 0), truth.where(truth > 9, 0)
    assert agrees(ours, eager, truth).informative
    with pytest.raises(Fault, match="differs from eager in 8 places"):
        agrees(wrong, eager, truth)


def test_a_result_of_another_form_or_of_no_use_is_told_apart():
    x = torch.ones(3)
    for wrong in (x[:1], x.double(), (x,)):
        with pytest.raises(Fault):
            agrees(wrong, x)
    with pytest.raises(Unusable):
        agrees(None, None)
    assert not agrees(0 * x, 0 * x).informative


def test_the_truth_widens_weights_and_inner_casts():
    layers = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), torch.nn.BatchNorm1d(4), torch.nn.Linear(8, 8))
    hook = layers.register_forward_hook(lambda _, args, out: out.half() + torch.zeros(8).add_(1e-12))
    x = torch.randn(2, 4, 8).bfloat16()
    found = in_float64(layers.eval().bfloat16(), x)
    hook.remove()
    assert layers[0].weight.dtype == torch.bfloat16
    torch.testing.assert_close(found, layers.double()(x.double()) + 1e-12, rtol=0, atol=1e-14)


def test_a_result_that_is_more_exact_than_eagers_is_correct(tmp_path):
    text = model_with("return (x if torch.compiler.is_compiling() else x.bfloat16().float()).exp()")
    row = tried(tmp_path, text)
    assert row.correct and row.error < 1e-6


def test_contenders_take_turns_in_rotating_order():
    order = []
    medians = in_turns({name: name for name in "abc"}, lambda name: order.append(name) or len(order))
    assert "".join(order) == ("abcbcacab" * trial.ROUNDS)[: 3 * trial.ROUNDS]
    assert medians == {"a": 8, "b": 9, "c": 7}


ROWS = [
    timed("[red]fast[/].py", REPLACED, eager=8.0, inductor=4.0, kband=1.0),
    timed("slight.py", REPLACED, eager=1.1, inductor=1.1, kband=1.0),
    timed("kept.py", KEPT, eager=2.0, inductor=1.3, kband=1.0),
    timed("none.py", [], eager=0.5, inductor=0.9, kband=1.0),
    Row("bad\x1b[2J.py", note="[/bold] is wrong", regions=REPLACED, milliseconds={"eager": 9.0, "kband": 1.0}),
]


def test_kept_files_count_as_inductor_and_wrong_ones_as_slow():
    found = summary(ROWS)
    assert [row.speedup("inductor") for row in ROWS] == [4.0, 1.1, 1.0, 1.0, None]
    assert found["share_correct"] == 0.8
    assert found["against"] == {
        "eager": {"fast_1": 0.6, "fast_1.2": 0.4, "geometric_mean": pytest.approx(8.8**0.25), "timed": 4},
        "inductor": {"fast_1": 0.4, "fast_1.2": 0.2, "geometric_mean": pytest.approx(4.4**0.25), "timed": 4},
    }


@pytest.mark.parametrize("card", ["a card", None])
def test_the_table_shows_names_as_text_and_times_only_from_a_gpu(monkeypatch, card):
    monkeypatch.setattr(command, "_device", lambda mode: ("cuda" if card else "cpu", card))
    monkeypatch.setattr(command, "bench_file", lambda path, options: ROWS[int(path.stem)])
    text = kband("bench", *(f"{number}.py" for number in range(len(ROWS))), code=1)
    assert "[red]fast[/].py" in text and "[/bold] is wrong" in text and "\x1b" not in text
    assert "Correct: 4 of 5 (80%)" in text
    assert ("Against inductor: fast_1 40%, fast_1.2 20%, geometric mean 1.45x over 4 of 5" in text) == bool(card)
    assert ("Nothing was timed" in text) != bool(card)


def test_an_interrupted_run_reports_the_finished_files(monkeypatch):
    def interrupted(path, options):
        if path.name == "second.py":
            raise KeyboardInterrupt
        return ROWS[1]

    monkeypatch.setattr(command, "bench_file", interrupted)
    text = kband("bench", "first.py", "second.py", code=130)
    assert "Correct: 1 of 1" in text and "interrupted after 1 of 2 files" in text


def test_bad_input_stops_before_any_file_runs(tmp_path, monkeypatch):
    assert "holds no .py file" in kband("bench", tmp_path, code=2)
    assert "mode must be one of" in kband("bench", LAYERS, "--mode=quick", code=2)
    monkeypatch.delenv("KBAND_INTERPRET")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "KBAND_INTERPRET=1 checks correctness" in kband("bench", LAYERS, code=2)
