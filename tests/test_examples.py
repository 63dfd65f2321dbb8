import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from examples import train_recall, write_kernels


def test_the_example_kernels_are_current():
    for name in write_kernels.NAMES:
        stored = (write_kernels.FOLDER / f"{name}.py").read_text()
        assert stored == write_kernels.example_source(name), "run: python -m examples.write_kernels"


@pytest.mark.slow
def test_the_demo_shows_a_kernel_and_claims_a_speed_up_only_on_a_gpu():
    demo = Path(write_kernels.__file__).with_name("demo.py")
    printed = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True).stdout
    assert "@triton.jit" in printed and "Relative error" in printed
    assert ("Speed-up over Inductor" in printed) == torch.cuda.is_available()
    assert ("Triton's interpreter" in printed) != torch.cuda.is_available()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the example runs at full size")
def test_the_recall_example_follows_eagers_loss_curve(tmp_path, capsys):
    with mock.patch.dict(os.environ):
        curves = train_recall.main([f"--plot={tmp_path / 'recall.svg'}"])
    eager, kband = ([loss for _, loss in curves[name]] for name in ("eager", "kband"))
    assert kband == pytest.approx(eager, rel=1e-4)
    assert sum(eager[-4:]) < sum(eager[:4])
    assert "chunked + chunked" in capsys.readouterr().out and (tmp_path / "recall.svg").exists()
    assert [loss for _, loss in json.loads((tmp_path / "recall.json").read_text())["kband"]] == kband
