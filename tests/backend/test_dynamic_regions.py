"""Score matrices and running sums in symbolic graphs. Kernels are stood in for, so these test the graph side."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import attention
from tests.backend.changing import assert_same, compiles, drawn, marked
from tests.checks import assert_matches

REPLACED = "replaced"
SIZES = [(2, 19), (5, 40), (3, 2), (4, 8)]


def attend(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def folded(q, k, v):
    b, h, t, d = q.shape
    scores = torch.bmm(q.view(b * h, t, d), k.view(b * h, t, d).mT).view(b, h, t, t) / math.sqrt(d)
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(b, t, h * d)


def sized_by_scores(q, k, v):
    scores = q @ k.mT
    mask = torch.ones(scores.size(-2), scores.shape[-1], dtype=torch.bool).triu(1)
    scores = scores.masked_fill_(mask, -math.inf).view(scores.size())
    return scores.softmax(-1) @ v / scores.size(-1)


def windowed(q, k, v):
    position = torch.arange(q.shape[2])
    near = (position[:, None] - position).abs() <= q.shape[2] // 8
    return (q @ k.mT).masked_fill(~near, -math.inf).softmax(-1) @ v


def shifted(q, k, v):
    return attend(q[:, :, 1:].flip(2), torch.cat([k, q], 2), torch.cat([v, v], 2))


def checkpointed(q, k, v):
    return checkpoint(sized_by_scores, q, k, v, use_reentrant=False)


def qkv(batch, length, trains=False, width=8):
    return drawn(*[(batch, 3, length, width)] * 3, trains=trains)


def served(backend):
    return [sorted(sizes) for sizes in backend.sized[0].served]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        folded,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (sized_by_scores, windowed, checkpointed)),
        *(pytest.param(x, marks=pytest.mark.slow) for x in (attention.retention, attention.cumsum_linear)),
    ],
)
def test_one_compile_serves_every_batch_and_length(function, trains, ungated):
    variant = ungated.compile(function, dynamic=True, fullgraph=True)
    for batch, length in SIZES:
        assert_same(variant, function, qkv(batch, length, trains))
    ungated.assert_outcomes(REPLACED)
    assert compiles() == 1 and len(ungated.sized) == 1 + trains
    assert all(
        [sorted(x) for x in dict.fromkeys(kernel.served)] == list(map(sorted, SIZES)) for kernel in ungated.sized
    )


def test_automatic_mode_frees_what_has_changed(ungated):
    variant = ungated.compile(attend, dynamic=None)
    for batch, length in [(2, 19), (2, 30), (2, 7), (4, 9), (5, 11), (5, 1), (5, 0)]:
        assert_same(variant, attend, qkv(batch, length))
    assert compiles() == 5  # fixed, any length, any batch, and Dynamo's own for lengths of 1 and 0
    assert [len(set(kernel.served)) for kernel in ungated.sized] == [2, 2]


@pytest.mark.slow
def test_marked_sizes_stay_free_and_a_marked_width_keeps_the_region(ungated):
    variant = ungated.compile(shifted, dynamic=False)
    for batch, length in [(2, 19), (4, 9)]:
        assert_same(variant, shifted, marked(qkv(batch, length), 0, 2))
    assert_same(ungated.compile(attend), attend, marked(qkv(2, 19), 3))
    ungated.assert_outcomes(REPLACED, "a width of 8 is marked dynamic")
    assert compiles() == 2 and len(ungated.sized[0].served) == 2


@pytest.mark.slow
def test_a_new_width_gets_a_new_kernel_even_if_it_first_equalled_the_length(ungated):
    variant = ungated.compile(attend, dynamic=True)
    for batch, length, width in [(2, 8, 8), (4, 8, 8), (2, 19, 8), (4, 8, 8), (5, 33, 8), (2, 19, 16), (4, 9, 16)]:
        assert_same(variant, attend, qkv(batch, length, width=width))
    ungated.assert_outcomes(REPLACED, REPLACED, REPLACED)
    assert [len(kernel.family.free) for kernel in ungated.sized] == [1, 3, 3]  # then q and k get a length each


@pytest.mark.slow
def test_python_numbers_are_fixed_until_they_change(ungated):
    def function(q, k, v, scale, window):
        position = torch.arange(q.shape[2])
        return (q @ k.mT * scale).masked_fill(position[:, None] - position > window, -math.inf).softmax(-1) @ v

    variant = ungated.compile(function, dynamic=True)
    for length, scale, window in [(19, 0.5, 4), (30, 0.5, 4), (19, 0.5, 6), (21, 0.5, 9), (19, 0.25, 6), (9, 2.0, 6)]:
        assert_same(variant, function, [*qkv(2, length), scale, window])
    ungated.assert_outcomes(REPLACED, REPLACED, "a Python float changes")
    assert [served[-1] for served in ungated.sized[1].served] == [6, 9]


def within(window):
    def function(q, k, v):
        position = torch.arange(q.shape[2])
        far = (position[:, None] - position).abs() > window(q.shape[2])
        return (q @ k.mT).masked_fill(far, -math.inf).softmax(-1) @ v

    return function


@pytest.mark.slow
def test_a_number_that_is_constant_only_at_large_sizes_or_in_a_marked_range_keeps_the_region(ungated):
    uneven, capped = within(lambda length: 8 + 100 // length), within(lambda length: min(length // 2, 16))
    assert_same(ungated.compile(uneven, dynamic=True), uneven, qkv(2, 19))
    torch._dynamo.reset()
    inputs = qkv(2, 19)
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 2, min=4, max=512)
    assert_same(ungated.compile(capped), capped, inputs)
    ungated.assert_outcomes("uneven steps", "changes sides")


@pytest.mark.slow
def test_the_usual_numbers_that_follow_the_length_need_one_compile(ungated):
    def function(q, k, v):
        n = q.shape[2]
        scores = (q @ k.mT * n**-0.5 * math.log2(n)).tanh() / n
        return scores.tril(int(0.25 * n) + math.ceil(n / 16) + -n % 3) @ v

    variant = ungated.compile(function, dynamic=True, fullgraph=True)
    for length in (19, 30, 64):
        assert_same(variant, function, qkv(2, length))
    ungated.assert_outcomes(REPLACED)
    assert compiles() == 1


@pytest.mark.slow
def test_windows_that_agree_at_odd_lengths_have_keys_of_their_own(ungated):
    for window in (lambda n: n // 2, lambda n: (n - 1) // 2, lambda n: n // 2):
        torch._dynamo.reset()
        ungated.compile(within(window), dynamic=True)(*qkv(2, 19))
    first, second, again = (kernel.family.key for kernel in ungated.sized)
    assert first == again != second


@pytest.mark.slow
def test_grouped_heads_and_inputs_with_gaps(ungated):
    variant = ungated.compile(attention.windowed_softcap, dynamic=True)
    for batch, length in [(3, 19), (5, 40)]:
        q, keys, sinks = drawn((batch, length, 4, 8), (batch, length, 2, 2, 8), (4,))
        inputs = [q.transpose(1, 2), *keys.permute(2, 0, 3, 1, 4), sinks]
        assert_same(variant, attention.windowed_softcap, inputs)
    assert compiles() == 1 and served(ungated) == [[3, 19], [5, 40]]


@pytest.mark.slow
def test_autocast_holds_at_sizes_that_are_traced_later(ungated):
    variant = ungated.compile(attend, dynamic=True)
    for length in (19, 30):
        with torch.autocast("cpu", torch.bfloat16):
            assert_matches(variant(*(inputs := qkv(2, length))), attend(*inputs), torch.bfloat16)
    assert [x.dtype for x in ungated.sized[0].family.at((2, 50)).output_specs] == [torch.bfloat16]


@pytest.mark.slow
def test_inductor_compiles_around_it(ungated, monkeypatch):
    monkeypatch.setenv("KBAND_FALLBACK", "inductor")

    def function(q, k, v, scale):
        return folded(q * scale, k, v)[:, 1:]

    variant = ungated.compile(function, dynamic=True)
    for batch, length in [(2, 19), (5, 40)]:
        inputs = qkv(batch, length, trains=True)
        assert_same(lambda *x: variant(*x, 0.5), lambda *x: function(*x, 0.5), inputs)
    assert compiles() == 1 and len(ungated.sized[-1].served) == 2
