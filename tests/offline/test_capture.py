"""Regions that are written out in one place, and searched or compiled in another."""

import json
from dataclasses import replace

import pytest
import torch

from tests.offline.models import ATTENTION, LOOP, all_cached, kband, lengths, marked, model_in, saved, served
from torch_kband.cache.captured import Captured, CaptureError, Table, read_captured, write_captured
from torch_kband.cache.fingerprint import fingerprint, under_precision
from torch_kband.cache.record import checksum
from torch_kband.cache.store import Store
from torch_kband.lower.sized.space import SizedSpace
from torch_kband.measure.client import Gate
from torch_kband.offline import targets
from torch_kband.region.family import Family, FreeSize, Unrecorded
from torch_kband.region.trace import trace_region

LARGE = ATTENTION.replace("2, 24", "2, 2048")  # a GPU takes no smaller region


@pytest.fixture
def sample(tmp_path):
    region = trace_region(lambda q, k: (q @ k.mT).relu() @ k, [torch.empty(8, 16)] * 2)
    write_captured(
        tmp_path / "regions", Captured(region.key, region, None, "cuda", "m.py:1", 1, 1, None, "", False, {})
    )
    return next((tmp_path / "regions").iterdir())


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.slow
def test_a_job_writes_its_regions_and_trains_on_and_another_machine_searches_them(interpreted, tmp_path):
    model, folder = model_in(saved(tmp_path)), tmp_path / "my regions"
    [report] = served(model, *lengths(24), trains=True, capture_dir=folder)
    assert report.reason.startswith("is captured") and not (tmp_path / "kband cache").exists()
    assert [b"0.1234" in path.read_bytes() for path in folder.iterdir()] == [False, False]
    assert [x["status"] for x in kband("precompile", folder, "--json")["regions"]] == ["replaced"] * 2
    assert all_cached(served(model, *lengths(24), trains=True), 1, trains=True)


@pytest.mark.slow
def test_a_captured_range_can_be_tuned_and_serves_every_length(interpreted, tmp_path):
    kband("precompile", path := saved(tmp_path, LOOP), "--size", "length=20..40", "--capture", tmp_path / "regions")
    [captured] = read_captured(tmp_path / "regions")
    family = captured.table.family()
    assert family.traced == (40,)
    space = SizedSpace(family, lambda _: (67,))
    start = space.starts()[0]
    assert all(space.build(replace(start, rows=rows)) for rows in space.choices(start.lowering)["rows"])
    kband("precompile", tmp_path / "regions")
    calls = [marked([torch.randn(2, length, 8) for _ in range(2)]) for length in (33, 21)]
    assert all_cached(served(model_in(path), *calls), 1)


@pytest.mark.slow
def test_a_target_is_compiled_without_a_gpu(without_gpu, tmp_path):
    kband("precompile", saved(tmp_path, LARGE), "--size", "length=8,1024..2048", "--capture", tmp_path / "regions")
    assert len(read_captured(tmp_path / "regions")) == 1  # the short one is not worth a GPU's kernel
    assert "see --target and --ray" in kband("precompile", tmp_path / "regions", code=2)
    for cached in (False, True):
        [region] = kband("precompile", tmp_path / "regions", "--target", " H100", "--json")["regions"]
        assert "unmeasured" in region["reason"] and region["cached"] == cached and "@triton.jit" in region["source"]
    [row] = kband("cache", "list", "--json")
    assert (row["result"], row["capability"], row["dynamic"], row["milliseconds"]) == ("unmeasured", "9.0", True, None)
    kband("cache", "export", tmp_path / "kernels.zip")
    kband("cache", "verify", tmp_path / "kernels.zip")


@pytest.mark.slow
def test_the_command_captures_regions_that_could_not_run(without_gpu, tmp_path):
    sizes = "length=524288,524287..524288"  # terabytes of scores
    kband("precompile", saved(tmp_path), "--size", sizes, "--capture", tmp_path / "regions")
    assert sorted(bool(captured.table) for captured in read_captured(tmp_path / "regions")) == [False, True]


@pytest.mark.slow
def test_an_unmeasured_kernel_meets_the_gate_before_its_first_use(interpreted, tmp_path, monkeypatch):
    path, verdicts, verdict = saved(tmp_path), [], Gate.verdict
    monkeypatch.setattr(Gate, "verdict", lambda *x: verdicts.append(verdict(*x)) or verdicts[-1])
    kband("precompile", path, "--size", "length=20,21", "--capture", tmp_path / "regions")
    for captured in read_captured(tmp_path / "regions"):
        assert "unmeasured" in targets.compile_for(captured, targets.target_named("sm_90")).reason
    with pytest.raises(Exception, match=r"capability \(none here, 9.0 there\)"):
        served(model_in(path), *lengths(20))

    # The interpreter stands in for the card, and one of the kernels is spoilt.
    for one in (store := Store(tmp_path / "kband cache")).records():
        [entry] = one.entries
        if "21" in entry.subject["shapes"]:
            entry = replace(entry, kernel=replace(entry.kernel, source=entry.kernel.source.replace("1.0 +", "1.1 +")))
        store.put(one.region, replace(one.fingerprint, capability="none"), entry)
    assert all(all_cached(served(model_in(path), *lengths(20)), 1) for _ in range(2)) and len(verdicts) == 1
    with pytest.raises(Exception, match="its kernel failed a check"):
        served(model_in(path), *lengths(21))


@pytest.mark.slow
def test_a_capture_on_a_cpu_has_the_precision_that_a_gpu_would(without_gpu, tmp_path):
    before = fingerprint(torch.device("cpu"))
    with under_precision("tf32"):
        kband("precompile", saved(tmp_path, LOOP), "--train", "--size", "length=32", "--capture", tmp_path / "regions")
    regions = read_captured(tmp_path / "regions")
    facts = [(x.device, x.precision, x.region.allow_tf32, x.region.forward.loops[0].body.allow_tf32) for x in regions]
    assert facts == [("cuda", "tf32", True, True)] * 2 and fingerprint(torch.device("cpu")) == before


def test_a_rule_is_not_guessed_where_its_sizes_were_not_captured():
    def region_at(sizes, parts):
        x = torch.empty(*sizes, 16, device="meta")
        return trace_region(lambda x: (x @ x.mT).tril(len(x) // parts) @ x, [x])

    def space(family):
        return SizedSpace(family, lambda _: (67,))

    # Rounding down is told from rounding up by sizes that a plain length never asks about.
    asked, free = [], (FreeSize(0, 0, 64, 2),)
    space(Family(free, lambda sizes: asked.append(sizes) or region_at(sizes, 1)))
    assert space(Family(free, lambda sizes: region_at(sizes, 4))).starts()
    with pytest.raises(Unrecorded, match="was not captured at the sizes"):
        space(Table(free, (), {sizes: region_at(sizes, 4) for sizes in asked}).family())


def test_a_file_survives_an_editor_and_a_file_manager(sample):
    [captured] = read_captured(sample)
    text = json.dumps(json.loads(sample.read_text()), indent=2).replace("\n", "\r\n")
    sample.rename(sample.with_name("A copy.JSON")).write_bytes(text.encode("utf-8-sig"))
    sample.with_name("._A copy.JSON").write_bytes(b"\0\5")
    assert read_captured(sample.parent) == [captured]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format":1,"kind"', '"format":2,"kind"', "newer release"),
        ("captured region", "bundle", "another kind of file"),
        ("relu.default", "tanh.default", "does not match its key"),
        ("relu.default", "from_file.default", "not a functional ATen operator"),
        ('"inductor_options":{}', '"inductor_options":{"cpp.cxx":"/bin/false"}', "holds what it cannot"),
        ('"precision":""', '"precision":"fp4"', "holds what it cannot"),
        ('"table":null', '"table":{"free":[]}', "0 free sizes"),
    ],
)
def test_an_altered_file_is_refused(sample, old, new, words):
    data = json.loads(sample.read_text().replace(old, new))
    sample.write_text(json.dumps(data | {"sha256": checksum(data["body"])}))
    assert words in kband("precompile", sample.parent, code=2)


def test_a_damaged_file_and_an_empty_folder_are_refused(sample):
    for text, words in ((sample.read_text().replace("m.py", "n.py"), "checksum"), ('{"format"', "not valid JSON")):
        sample.write_text(text)
        with pytest.raises(CaptureError, match=words):
            read_captured(sample)
    sample.unlink()
    assert "holds no captured region" in kband("precompile", sample.parent, code=2)
