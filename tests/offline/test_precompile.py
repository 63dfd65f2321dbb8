"""What is precompiled is what a later compile looks up."""

import os

import pytest
import torch

import torch_kband
from tests.checks import assert_matches
from tests.offline.models import ATTENTION, LOOP, all_cached, kband, lengths, marked, model_in, saved, served
from torch_kband.cache.database import Row
from torch_kband.cache.store import CacheError, Store
from torch_kband.offline.model_files import call_at, open_model
from torch_kband.offline.sizes import points_of
from torch_kband.settings import BUDGET_SECONDS

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.slow
def test_a_list_and_a_range_serve_dynamos_automatic_mode(tmp_path, monkeypatch):
    (path := tmp_path / "my model.PY").write_bytes(ATTENTION.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setenv("KBAND_SEARCH", "off")  # as in an image that is built for production
    report = kband("precompile", path, "--size", "length = 20, 8..40", "--json")
    assert [(x["status"], x["cached"]) for x in report["regions"]] == [("replaced", False)] * 2
    budgets = {x.budget_seconds for one in Store(tmp_path / "kband cache").records() for x in one.entries}
    assert budgets == {BUDGET_SECONDS}  # the range does not count as a recompile, which tries one kernel
    model = model_in(saved(tmp_path))
    assert all_cached(served(model, *lengths(20, 33, 9)), 2)
    assert all_cached(served(model, marked(*lengths(12))), 1)
    monkeypatch.delenv("KBAND_STRICT")
    assert "replaced" in kband("explain", path, "--size", "length=20")
    with pytest.warns(UserWarning, match="differs in shapes"):
        assert "is not in the cache" in kband("explain", path, code=1)


@pytest.mark.slow
def test_training_gets_both_passes_of_a_model_without_weights(tmp_path):
    kband("precompile", path := saved(tmp_path, LOOP), "--train")
    inputs = [torch.randn(2, 20, 8, requires_grad=True) for _ in range(2)]
    assert all_cached(served(model_in(path), inputs, trains=True), 1, trains=True)


@pytest.mark.slow
def test_an_exported_model_serves_itself_and_its_source(tmp_path):
    model = model_in(saved(tmp_path))
    shapes = {"x": {1: torch.export.Dim("length", max=512)}}
    torch.export.save(torch.export.export(model, tuple(*lengths(24)), dynamic_shapes=shapes), tmp_path / "m.pt2")
    path = (tmp_path / "m.pt2").rename(tmp_path / "my model.PT2")
    assert "its dynamic ones are: x:1" in kband("precompile", path, "--size", "x:0=4", code=2)
    assert "to 512" in kband("precompile", path, "--size", "x:1=8..513", code=2)
    kband("precompile", path, "--size", "x:1=30,8..40")
    with path.open("rb") as file:
        assert all_cached(served(torch.export.load(file).module(), *lengths(30, 11)), 2)
    assert all_cached(served(model, *lengths(30)), 1)


@pytest.mark.slow
def test_the_function_fills_the_cache_and_leaves_no_trace(tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(24), model_in(saved(tmp_path)), torch.nn.Dropout())
    [[x]], state = lengths(24), torch.get_rng_state()
    with torch.no_grad():
        [region] = torch_kband.precompile(model, input=x).regions
    assert (region.status, region.cached) == ("replaced", False)
    assert torch.equal(state, torch.get_rng_state()) and not model[0].running_mean.any()
    assert all_cached(served(model.eval(), [x]), 1)

    kband("cache", "export", tmp_path / "old.zip")
    monkeypatch.setenv("KBAND_BUNDLES", str(tmp_path / "old.zip"))
    monkeypatch.setenv("KBAND_CACHE_DIR", str(tmp_path / "next"))
    with torch.no_grad():
        assert all_cached(torch_kband.precompile(model, x).regions, 1)
    kband("cache", "export", tmp_path / "new.zip")
    assert (tmp_path / "new.zip").read_bytes() == (tmp_path / "old.zip").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("given", [{"mode": "max-autotune"}, {"dynamic": True}], ids=["mode", "dynamic"])
def test_a_compiled_model_is_precompiled_as_it_will_run(given, tmp_path, monkeypatch):
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "0")
    monkeypatch.setenv("KBAND_SEARCH", "off")  # so a miss raises
    model, [[x]] = model_in(saved(tmp_path)), lengths(24)
    compiled = torch.compile(model, backend="kband", **given)
    with torch.no_grad():
        assert [region.status for region in torch_kband.precompile(compiled, x).regions] == ["replaced"]
        assert_matches(compiled(x), model(x))
        assert all_cached(torch_kband.explain(compiled, x).regions, 1)
    entries = [entry for one in Store(tmp_path / "kband cache").records() for entry in one.entries]
    assert [(entry.thorough, bool(entry.sized)) for entry in entries] == [("mode" in given, "dynamic" in given)]


@pytest.mark.slow
def test_a_captured_range_outlives_a_graph_break(tmp_path):
    path = saved(tmp_path, ATTENTION.replace("q @ k.mT", "torch._dynamo.graph_break() or q @ k.mT"))
    [region] = kband("precompile", path, "--size", "length=8..40", "--capture", tmp_path / "a", "--json")["regions"]
    assert served(model_in(path), *lengths(20, 13), capture_dir=tmp_path / "b")[-1].key == region["key"]


def test_a_number_that_follows_a_range_is_pointed_out(tmp_path, capsys):
    file = open_model(saved(tmp_path, ATTENTION.replace("(shape)]", "(shape), length]")))
    call_at(file, points_of(["length=8..40"])[0], torch.device("cpu"), train=False)
    assert "a Python number among the inputs follows length" in capsys.readouterr().err


@pytest.mark.slow
def test_an_exported_input_keeps_its_layout_at_another_size(tmp_path):
    class Sum(torch.nn.Module):
        def forward(self, x, y):
            return x + y

    def inputs(length):
        return torch.ones(2, length, 3, 4).transpose(1, 2), torch.ones(2, 1, length, 4).expand(2, 3, length, 4)

    shapes = [{2: torch.export.Dim.DYNAMIC}] * 2
    torch.export.save(torch.export.export(Sum(), inputs(5), dynamic_shapes=shapes), tmp_path / "m.pt2")
    resized = open_model(tmp_path / "m.pt2").inputs({"x:2": 7})[0]
    assert [(x.shape, x.stride()) for x in resized] == [(x.shape, x.stride()) for x in inputs(7)]


def test_a_file_runs_as_a_script_and_disturbs_nothing(tmp_path, monkeypatch, capfd):
    start = "import argparse, os\nargparse.ArgumentParser().parse_args()\nos.chdir('data')\nos.write(1, b'building')\n"
    text = ATTENTION.replace('print("making inputs")', "os.stat('tokens')").replace("(q @ k.mT).sigmoid() @ v", "q")
    (tmp_path / "data" / "tokens").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["kband", "precompile"])
    kband("precompile", saved(tmp_path, start + text), "--size", "length=5")
    printed = capfd.readouterr()
    assert os.path.samefile(".", tmp_path) and "building" in printed.err and not printed.out


def test_a_tilde_that_names_no_user_is_part_of_a_name():
    assert "does not exist" in kband("precompile", "~old model.py", code=2)
    assert "cannot be read" in kband("cache", "import", "~old kernels.zip", "--trust", code=2)


def test_the_function_takes_no_file():
    with pytest.raises(TypeError, match="a module or a function, not str"):
        torch_kband.precompile("model.py")


def test_a_cache_that_cannot_be_written_is_refused_before_any_search(tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "is_writable", lambda self: False)
    assert "cannot write the kernel cache" in kband("precompile", saved(tmp_path), code=2)
    with pytest.raises(CacheError):
        torch_kband.precompile(pytest.fail)


@pytest.mark.slow
def test_a_call_that_fails_costs_no_other_and_a_lost_result_is_a_failure(tmp_path, monkeypatch):
    def full(*_):
        raise CacheError("the disk is full")

    monkeypatch.delenv("KBAND_STRICT")
    monkeypatch.setattr(Store, "change", full)
    monkeypatch.setattr(Store, "rows", lambda *_: [Row("of an earlier search", b"", 1.0)])
    path = saved(tmp_path, ATTENTION.replace('print("making inputs")', "1 / (length - 7)"))
    with pytest.warns(UserWarning, match="disk is full"):
        report = kband("precompile", path, "--size", "length=7,20", "--json", code=1)
    assert [x["status"] for x in report["regions"]] == ["replaced"]
    assert "length=7 failed: ZeroDivisionError" in report["problems"][0] and "is not in" in report["problems"][1]


@pytest.mark.parametrize(
    ("name", "text", "arguments", "words"),
    [
        ("absent.py", None, [], "does not exist"),
        ("m" * 300 + ".py", None, [], "cannot be read"),
        ("m.py", "open('weights.pt')", [], "No such file or directory: 'weights.pt'"),
        ("m.txt", ATTENTION, [], "neither a .py file nor a .pt2"),
        ("m.pt2", "PK", [], "not an archive from torch.export.save"),
        ("m.py", "def (", [], "SyntaxError"),
        ("m.py", "import sys; sys.exit(0)", [], "SystemExit"),
        ("m.py", "Model = int", [], "does not define get_inputs or get_init_inputs"),
        ("m.py", ATTENTION.replace("[width]", "width"), [], "get_init_inputs() must return a list"),
        ("m.py", ATTENTION, ["--size", "shape=3"], "its sizes are: batch, length, width"),
        ("m.py", ATTENTION + "spare = 1", ["--size", "spare=2..9"], "no input's shape follows spare"),
        ("m.py", ATTENTION, ["--size", "length"], "gives no size"),
        ("m.py", ATTENTION, ["--size", "length=9..3"], "rising range"),
        ("m.py", ATTENTION, ["--size", "length=__import__('os')"], "rising range"),
        ("m.py", ATTENTION, [f"--size={x}=1,2,3,4,5,6,7" for x in ("batch", "length", "width")], "limit is 256"),
        ("m.py", ATTENTION, ["--mode", "fast"], "mode must be one of"),
        ("m.py", ATTENTION, ["--target", "h9000"], "choose from sm_80"),
        ("m.py", ATTENTION, ["--capture", "there", "--target", "h100"], "a capture searches nothing"),
        ("m.py", ATTENTION, ["--capture", __file__], "cannot make the folder"),
        ("m.json", "{}", ["--train"], "are for a model's file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_input_is_named(tmp_path, name, text, arguments, words):
    path = tmp_path / name if text is None else saved(tmp_path, text, name)
    assert words in kband("precompile", path, *arguments, code=2)
    assert not (tmp_path / "kband cache").exists()


def test_without_a_gpu_the_command_says_what_would_work(tmp_path, monkeypatch):
    monkeypatch.delenv("KBAND_INTERPRET")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--capture, --target or --ray" in kband("precompile", saved(tmp_path), code=2)
    monkeypatch.setenv("KBAND_SEARCH", "off")
    assert "nothing would be looked up" in kband("explain", saved(tmp_path), code=2)
