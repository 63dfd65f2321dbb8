"""A changed reply of an LLM gives kernels or a refusal, and never reaches the reader's last resort."""

import json
import math
import re
from contextlib import suppress

import pytest
import torch

from tests.fuzz.mutations import changed_code, changed_json
from tests.written import balance_kernel, fenced
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.form import EXAMPLE
from torch_kband.region.trace import trace_region
from torch_kband.search.brief import Brief
from torch_kband.search.llm import replies
from torch_kband.search.llm.budget import Reservation
from torch_kband.search.llm.transport import Response
from torch_kband.search.strategies import STRATEGIES
from torch_kband.search.text import without_thinking
from torch_kband.search.turns import Refused, code_in, family_of
from torch_kband.settings import Settings

EVERY_FORM = """\
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

SCALE = 0.5
STEPS: tl.constexpr = tl.constexpr(2)

@triton.jit
def quick(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1)

@triton.jit(do_not_specialize=["n"])
def copy(x, out, n: tl.int64, step, BLOCK: tl.constexpr = 8):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    parts = [tl.load(x + i * step, mask=i < n) for _ in (0, 1)]
    tl.store(out + i, quick(libdevice.tanh(parts[0].to(tl.float32)) * SCALE), mask=i < n)

def plan(x, y):
    BLOCK: int = tune([8, 16, 32])
    STAGES = tune(2, 1)
    *outer, width = x.shape
    n = math.prod(outer) * width if x.dim() > 1 and width else x.numel()
    part = torch.empty((n, 2 ** STEPS), dtype=torch.float32, device=x.device)
    other = empty_like(part)
    grid = lambda meta: (triton.cdiv(n, meta["BLOCK"]),)
    for number in range(STEPS):
        n += number
        if BLOCK > 8:
            copy[grid](part, other, n, *x.stride()[-1:], BLOCK=BLOCK, num_stages=STAGES, maxnreg=128)
        else:
            copy[min(n, 4), 1](x, y, n=n, step=x.size(1), num_warps=next_power_of_2(BLOCK // 3))
    return y
"""
RESTATED = """\
def restated(in0):
    _, length, width = in0.shape
    scores = torch.einsum("bid,bjd->bij", in0, in0) / math.sqrt(1)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ in0[:, :length] / weights.sum(-1)[..., None]
"""
KERNELS = [EVERY_FORM, EVERY_FORM, re.sub(r"in0.shape|in0.stride\(\)", r"\g<0>[1:]", EXAMPLE), balance_kernel()]
COMPLETION = {
    "choices": [{"message": {"content": [{"type": "text", "text": "a"}]}, "finish_reason": "length"}],
    "usage": {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12},
    "error": {"message": "busy"},
}
DATES = ["3", "1.5e1", "Wed, 21 Oct 2015 07:28:00 GMT", "21 Oct 15 07:28 +0130", "Sun Nov  6 08:49:37 1994"]


@pytest.fixture(scope="module")
def brief():
    region = trace_region(lambda x: (x @ x.mT).softmax(-1) @ x, [torch.randn(2, 64, 16)])
    brief = Brief(region, torch.device("cpu"), Settings(), None)
    assert all(family_of(text, "unchanged", brief) for text in (*KERNELS, RESTATED))
    return brief


def read(reply, brief, rng):
    """As a search does, up to the gate."""
    try:
        family = family_of(code_in(without_thinking(reply)), "reply", brief)
    except Refused as refusal:
        if refusal.__cause__:
            raise refusal.__cause__ from None
        assert str(refusal).replace("\n", "").replace("\t", "").isprintable()
        return "refused"
    start = family.starts()[0]
    for setting in [start, *family.neighbours(start, rng.choice([*STRATEGIES]))[:1]]:
        with suppress(KernelError, Unsupported):
            assert family.build(setting).digest
    return "read"


@pytest.mark.parametrize(("texts", "count"), [(KERNELS, 400), ([RESTATED], 40)], ids=["kernels", "restatements"])
def test_a_changed_reply_is_read_or_refused(campaign, brief, texts, count):
    def case(rng):
        code = rng.choice(texts)
        for _ in range(rng.choice([1, 1, 2, 3])):
            code = changed_code(code, rng)
        return read(changed_code(fenced(code), rng) if rng.random() < 0.1 else fenced(code), brief, rng)

    outcomes = campaign(case, count)
    assert outcomes["refused"] > outcomes["read"] > 0


def test_a_changed_response_has_a_sound_answer_usage_and_delay(campaign):
    def case(rng):
        text = json.dumps(changed_json(COMPLETION, rng))
        headers = {"retry-after": changed_code(rng.choice(DATES), rng)}
        text = changed_code(text, rng) if rng.random() < 0.1 else text
        response = Response(rng.choice([200, 200, 429, 500, 504]), headers, text)
        answer = replies.answer_in(response)
        usage = replies.usage_of(response, answer, Reservation(100, 1000))
        assert answer is None or answer.text.encode() or answer.truncated
        assert all(type(x) is int and 0 <= x < 10**9 for x in (usage.prompt_tokens, usage.reply_tokens))
        assert isinstance(replies.complaint_in(response), str) and 0 <= replies.retry_after(response) < math.inf
        return answer is not None

    outcomes = campaign(case, 500)
    assert outcomes[True] and outcomes[False]
