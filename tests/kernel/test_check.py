from dataclasses import replace

import pytest
import torch

from torch_kband.kernel.binding import bind
from torch_kband.kernel.check import check_kernel
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Buffer, Kernel, Launch
from torch_kband.kernel.sizes import Layout, evaluate_size
from torch_kband.region.trace import trace_region

SOURCE = "@triton.jit\ndef copy(source, target, n, BLOCK: tl.constexpr):\n    pass\n\ndef plain():\n    pass\n"
LAUNCH = Launch("copy", ("cdiv(in0.shape[0], 4)",), ("in0", "out0", "in0.shape[0]", "4"))
KERNEL = Kernel(SOURCE, (LAUNCH,))
LAYOUTS = {"in0": Layout((5, 7), (7, 1))}


def launching(**changes):
    return replace(KERNEL, launches=(replace(LAUNCH, **changes),))


@pytest.mark.parametrize(
    ("text", "value"),
    [("cdiv(in0.shape[1], 2)", 4), ("in0.stride(0) * in0.shape[-2] - 1", 34), ("max(1, -3, min(9 // 2, 17 % 6))", 4)],
)
def test_sizes(text, value):
    assert evaluate_size(text, LAYOUTS) == value


@pytest.mark.parametrize(
    "text", ["abs(1)", "in0.numel", "2 ** 8", "1.5", "1 +", "in0.shape[2]", "in1.shape[0]", "1 // 0"]
)
def test_bad_sizes(text):
    with pytest.raises(KernelError):
        evaluate_size(text, LAYOUTS)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (replace(KERNEL, source="def ("), "does not parse"),
        (replace(KERNEL, launches=()), "launches nothing"),
        (replace(KERNEL, buffers=(Buffer("in7", ("1",), "float32"),)), "is taken"),
        (replace(KERNEL, buffers=(Buffer("state", ("1",), "real"),)), "has dtype 'real'"),
        (launching(function="plain"), "no @triton.jit function"),
        (launching(arguments=("in0",)), "1 arguments for 4 parameters"),
        (launching(arguments=("in1", "out0", "1", "4")), "'in1' is an unknown tensor"),
        (launching(arguments=("in0", "out0", "1", "in0")), "tl.constexpr parameter BLOCK"),
        (launching(grid=("state.shape[0]",)), "unknown tensor 'state'"),
        (launching(grid=("1", "65536")), "a GPU takes at most"),
        (launching(grid=()), "1 to 3 dimensions"),
        (launching(warps=3), "power of two"),
    ],
)
def test_flaws_are_named(kernel, message):
    with pytest.raises(KernelError, match=message):
        bind(kernel, trace_region(torch.neg, [torch.zeros(9)]))


def test_only_aligned_tensors_get_the_hint():
    check_kernel(KERNEL)
    [call] = bind(KERNEL, trace_region(torch.neg, [torch.zeros(10)[1:]])).calls
    assert call.grid == (3, 1, 1)
    assert [(a.type, a.divisible) for a in call.arguments] == [
        ("*fp32", False),
        ("*fp32", True),
        ("i32", False),
        ("constexpr", False),
    ]
