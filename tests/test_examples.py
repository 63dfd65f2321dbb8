import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import write_kernels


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
