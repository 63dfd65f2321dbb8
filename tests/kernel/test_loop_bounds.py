"""Triton 3.6 drops a variable that an outer loop carries only for an inner loop's bounds."""

import re
import textwrap
from unittest import mock

import pytest
import torch
import triton

from torch_kband.kernel import source
from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import compile_call, named_target
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.runner import Runner
from torch_kband.region.trace import trace_region

FRAME = """
import triton
import triton.language as tl

@triton.jit
def walk(x, out, rows):
    at = tl.arange(0, 16)
    total = tl.zeros([16], tl.float32)
    first, last = 0, 2
{}
    tl.store(out + at, total)
"""
ADD = "total += tl.load(x + 16 * row + at)"
FROZEN = {
    "start": f"""
        for leg in range(rows // 2):
            for row in range(first, 2 * leg + 2):
                {ADD}
            first += 2""",
    "both ends, in a tuple": f"""
        for leg in range(rows // 2):
            for row in tl.range(first, last):
                {ADD}
            first, last = last, last + 2""",
    "through another name": f"""
        for leg in range(rows // 2):
            end = tl.minimum(last, rows)
            for row in range(2 * leg, end):
                {ADD}
            last = last + 2""",
    "set in some turns": f"""
        for leg in range(rows // 2):
            if leg % 3 == 1:
                first = 2 * leg
            for row in range(first, 2 * leg + 2):
                {ADD}""",
    "annotated, and hinted": f"""
        for leg in range(rows // 2):
            tl.multiple_of(first, 2)
            for row in range(first, 2 * leg + 2):
                {ADD}
            first: tl.int32 = first + 2""",
    "names used again": f"""
        for leg in range(rows // 2):
            n = first
            for row in range(n, 2 * leg + 2):
                {ADD}
            n, first = leg + 1, first + 2
            total *= n
        first = rows
        total *= first""",
}
SOUND = {
    "from the counter": f"""
        for leg in range(rows // 2):
            first, last = 2 * leg, 2 * leg + 2
            for row in range(first, last):
                {ADD}""",
    "also an address": """
        for leg in range(rows // 2):
            for row in range(first, first + 2):
                total += tl.load(x + 16 * (first + row % 2) + at)
            first += 2""",
    "read afterwards": f"""
        for leg in range(rows // 2):
            for row in range(first, first + 2):
                {ADD}
            first += 2
        total *= first / rows""",
    "a rescaled counter": f"""
        for leg in range(rows // 2):
            leg *= 2
            for row in range(leg, leg + 2):
                {ADD}""",
    "unrolled": f"""
        for leg in tl.static_range(5):
            for row in range(first, first + 2):
                {ADD}
            first += 2""",
    "the bound of a later loop": f"""
        for leg in range(2):
            for row in range(first, first + 2):
                {ADD}
            first += 2
        for row in range(first, rows):
            {ADD}""",
    "read by an enclosing loop": f"""
        for half in range(2):
            total *= tl.where(first < 0, 0.0, 1.0)
            for leg in range(2 + half):
                for row in range(first, first + 2):
                    {ADD}
                first += 2""",
    "while": f"""
        while first < rows:
            for row in range(first, first + 2):
                {ADD}
            first += 2""",
}


def column_sums(loops, x):
    text = FRAME.format(textwrap.indent(textwrap.dedent(loops), "    "))
    return Kernel(text, (Launch("walk", ("1",), ("in0", "out0", "in0.shape[0]")),)), trace_region(
        lambda x: x.sum(0), [x]
    )


@pytest.mark.parametrize("name", FROZEN)
def test_a_bound_that_triton_would_freeze_is_refused(name, device):
    x = torch.ones(10, 16, device=device)
    with pytest.raises(KernelError, match=r"line 11: .* carries `(first|last)` only for the bounds of an inner loop"):
        Runner(*column_sums(FROZEN[name], x), device)(x)


@pytest.mark.parametrize("name", SOUND)
def test_other_nested_loops_run(name, device):
    x = torch.arange(160.0, device=device).view(10, 16)
    assert torch.equal(Runner(*column_sums(SOUND[name], x), device)(x)[0], x.sum(0))


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="Triton 3.9 compiles them all rightly")
@pytest.mark.parametrize("name", [*FROZEN, "also an address", "read afterwards"])
def test_the_rule_is_tritons(name):
    kernel, region = column_sums((FROZEN | SOUND)[name] + "  # unchecked", torch.ones(10, 16))
    with mock.patch.object(source, "check_loop_bounds"):
        code = compile_call(bind(kernel, region).calls[0], named_target("sm_90")).asm
    before, after = (re.search(r"iter_args\((.*?)\) ->", code[stage])[1].count("=") for stage in ("ttir", "ttgir"))
    assert (after < before) == (name in FROZEN)
