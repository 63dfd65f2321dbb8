"""A backward pass as `kband region`, the LLM's prompts and the dumps show it."""

import json

import pytest
import torch

from tests.backend.test_llm import kband
from tests.gradient_checks import gradient_of
from tests.measure.test_gradients import PRODUCT
from torch_kband.backend.dump import dump
from torch_kband.backend.report import RegionReport
from torch_kband.cache.fingerprint import fingerprint
from torch_kband.cache.notes import Note
from torch_kband.cache.store import Store
from torch_kband.settings import read_settings

CPU = torch.device("cpu")


def mixed(q, k, v):
    return (q @ k.mT).sigmoid() @ v.detach() + v


def noted(function, *shapes, unlifted=None):
    region = gradient_of(function, [torch.randn(shape) for shape in shapes]).region
    note = Note(region, "cpu", "model.py:7", 0.5, unlifted, fingerprint(CPU).precision, {})
    Store(read_settings()[0].cache_dir).notes.add(note)
    return region


@pytest.mark.slow
def test_a_person_can_write_a_backward_kernel(tmp_path):
    noted(torch.mul, (100,), (100,), unlifted="it has no sum")
    assert [row["pass"] for row in json.loads(kband("region", "list", "--json").stdout)] == ["backward"]
    task = kband("region", "show").stdout
    assert "in2 is the gradient that arrives at result 0; out0 is the gradient of in0" in task
    assert "def forward(in0, in1):" in task and "in2 * in1" in task
    file = tmp_path / "kernel.py"
    for text, code, words in (
        (PRODUCT.replace("store(of_x", "atomic_add(of_x"), 1, "no atomics"),
        (PRODUCT, 0, "Cached"),
    ):
        file.write_text(text)
        result = kband("region", "submit", file)
        assert result.exit_code == code and words in result.stdout


@pytest.mark.slow
def test_the_derived_backward_kernel_is_the_one_to_improve():
    noted(mixed, *[(20, 16)] * 3)
    task = kband("region", "show").stdout
    assert "# The current kernel" in task and "def plan(in0, in1, in2, in3, out0, out1, out2)" in task
    assert "Restate `forward`" in task and ".detach()" in task and "sigmoid_backward" in task


def test_a_dump_shows_both_passes(tmp_path):
    region = noted(mixed, *[(20, 16)] * 3)
    dump(tmp_path / "dump", region, CPU, None, RegionReport("model.py:7"))
    files = {path.name: path.read_text() for path in (tmp_path / "dump").glob("*/*")}
    assert "torch.autograd.grad" in files["1-region.py"] and "sigmoid_backward" in files["1-autograd.py"]
    assert "sigmoid" in files["2-formula.txt"]
