"""Which parts of a graph are replaced, and that the graph still does all it did."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.backend.graphs import assert_same_effects, attend, draw, future, weights
from tests.backend.table import REPLACED, Cases
from tests.checks import assert_matches

CASES = Cases()
case = CASES.case


@torch.library.custom_op("kband_tests::clear_first_column", mutates_args=["x"])
def clear_first_column(x: torch.Tensor) -> None:
    x[..., 0] = 0


@case(REPLACED)
def scores_in_place(q, k, v):
    scores = q @ k.mT
    scores.mul_(0.3)
    scores /= 2
    scores.masked_fill_(future(q), -math.inf)
    return scores.softmax(-1) @ v


@case("in place")
def scores_through_setitem(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ v


@case("in place")
def scores_through_a_view(q, k, v):
    scores = q @ k.mT
    scores[:, :, 3].mul_(2)
    return scores.softmax(-1) @ v


@case("in place")
def scores_through_their_diagonal(q, k, v):
    scores = q @ k.mT
    scores.diagonal(dim1=-2, dim2=-1).fill_(-9)
    return scores.softmax(-1) @ v


@case("in place")
def scores_under_an_older_view(q, k, v):
    scores = q @ k.mT
    transposed = scores.mT
    scores.tanh_()
    return transposed.softmax(-1) @ v


@case(REPLACED)
def mask_through_setitem(q, k, v):
    mask = torch.zeros(20, 20)
    mask[:, 5:9] = -math.inf
    return (q @ k.mT + mask).softmax(-1) @ v


@case("writes to its arguments", REPLACED)
def mask_through_a_custom_operator(q, k, v):
    mask = torch.ones(20, 20)
    clear_first_column(mask)
    return (q @ k.mT * mask).softmax(-1) @ v


@case(REPLACED)
def mask_through_an_index(q, k, v):
    mask = torch.ones(20, 20)
    mask[q[0, 0, :, 0] > 0] = 0
    return (q @ k.mT * mask).softmax(-1) @ v


@case(REPLACED)
def mask_through_out(q, k, v):
    mask = torch.ones(20, 20)
    torch.mul(mask.tril(), 2, out=mask)
    return (q @ k.mT * mask).softmax(-1) @ v


@case(REPLACED)
def input_changed_before(q, k, v):
    q.mul_(0.5)
    k[:, :, 0] = 1
    return attend(q, k, v)


@case(REPLACED)
def input_changed_before_it_is_read(q, k, v):
    p = weights(q, k)
    v.mul_(2)
    return p @ v


@case("in place")
def input_changed_after_it_is_read(q, k, v):
    p = weights(q, k)
    k.zero_()
    return p @ v


@case(REPLACED)
def input_changed_after_a_copy(q, k, v):
    scaled = q * 0.5
    q.zero_()
    return attend(scaled, k, v)


@case(REPLACED)
def input_changed_afterwards(q, k, v):
    out = attend(q, k, v)
    k.zero_()
    v[0] = 1
    return out


@case(REPLACED)
def temporary_changed_and_returned(q, k, v):
    q = q + k
    q *= 0.5
    return attend(q, k, v), q


@case(REPLACED)
def cache_written(q, k, v):
    scaled = q * 0.3
    k[:, :, 12:16] = q[:, :, :4]
    v.index_copy_(2, torch.arange(12, 16), q[:, :, 4:8])
    return (scaled @ k[:, :, :16].mT).softmax(-1) @ v[:, :, :16]


@case(REPLACED)
def output_changed(q, k, v):
    out = attend(q, k, v)
    out += v
    return out.relu_()


@case(REPLACED)
def output_changed_through_setitem(q, k, v):
    out = attend(q, k, v)
    out[:, :, 0] = 0
    return out * 2


@case(REPLACED)
def output_changed_through_a_view(q, k, v):
    out = attend(q, k, v)
    out.transpose(1, 2)[0].mul_(3)
    return out


@case(REPLACED)
def output_written_to_an_input(q, k, v):
    v.copy_(attend(q, k, v))
    return v


@case("in place")
def output_reshaped_in_place(q, k, v):
    return attend(q, k, v).transpose_(1, 2)


@case(REPLACED)
def input_reshaped_in_place(q, k, v):
    scores = q[:, :, :8] @ k[:, :, :8].clone().transpose_(2, 3)
    return scores.softmax(-1) @ v[:, :, :8]


@case("in place")
def input_reshaped_in_place_afterwards(q, k, v):
    k = k[:, :, :8] + q[:, :, :8]
    out = (q @ k).softmax(-1) @ v[:, :, :8]
    return out, k.transpose_(2, 3)


@case(REPLACED)
def maximum_without_its_indices(q, k, v):
    scores = q @ k.mT
    p = (scores - scores.max(-1, keepdim=True)[0]).exp()
    return p @ v / p.sum(-1, keepdim=True)


@case(REPLACED)
def few_keys_then_a_norm(q, k, v):
    return F.rms_norm((q @ k[:, :, :5].mT).softmax(-1) @ v[:, :, :5], (8,))


@case(REPLACED)
def short_matrix_with_plain_projections(q, k, v):
    q, k, v = (q[0, 0, :6] @ k.view(8, -1)[:, :48]).chunk(3, -1)
    return (q @ k.T).tril() @ v


@case(REPLACED)
def aliased_outputs(q, k, v):
    out = attend(q, k, v)
    return out, out.transpose(1, 2), out.contiguous(), out[0]


@case(REPLACED)
def one_tensor_thrice(q, k, v):
    return attend(q, q, q)


@case("itself is a result")
def weights_returned(q, k, v):
    p = weights(q, k)
    return p @ v, p


@case(REPLACED)
def output_and_log_sum(q, k, v):
    scores = q @ k.mT
    log_sum = scores.logsumexp(-1)
    return (scores - log_sum[..., None]).exp() @ v, log_sum


@case(REPLACED, REPLACED)
def stacked(q, k, v):
    out = attend(q, k, v)
    return attend(out, out, out)


@case(REPLACED, REPLACED)
def stacked_on_a_shorter_one(q, k, v):
    out = (attend(q[:, :, :12], k[:, :, :12], v[:, :, :12]) * 2).tanh() * 3
    return (q @ out.mT).softmax(-1) @ v[:, :, :12]


@case(REPLACED, REPLACED)
def short_keys_for_a_longer_one(q, k, v):
    out = ((q[:, :, :10] @ k.mT).softmax(-1) @ v * 2).tanh()
    return (q @ out.repeat(1, 1, 2, 1).mT).softmax(-1) @ v


@case(REPLACED, REPLACED)
def nested(q, k, v):
    outer = q @ k.mT
    inner = (k @ q.mT).softmax(-1) @ v
    return outer.softmax(-1) @ inner


@case(REPLACED, REPLACED)
def interleaved(q, k, v):
    first, second = q @ k.mT, k @ v.mT
    out = second.softmax(-1) @ q
    return first.softmax(-1) @ v, out


@case(REPLACED)
def differential(q, k, v):
    return (weights(q, k) - 0.5 * weights(k, q)) @ v


@case(REPLACED, REPLACED, REPLACED)
def shared_mask(q, k, v):
    present = (v[:, :1, :, 0] > -1).float()
    mask = (1 - present[..., None] * present[..., None, :]) * -5
    for _ in range(3):
        q = q + (q @ k.mT + mask).softmax(-1) @ v
    return q


@case(REPLACED)
def plain_projections(q, k, v):
    x, w = q.flatten(0, 1), k[0, :, :8]
    return attend(x @ w[0], x @ w[1], F.linear(x, w[2])) @ w[0]


@case(REPLACED)  # as a layer, for the interpreter takes any
def norm_after_a_product_that_shrinks(q, k, v):
    return F.layer_norm(q.flatten(1).repeat(1, 2) @ k.view(-1, 1).expand(-1, 4), (4,))


@case()
def ordinary_layers(q, k, v):
    return F.layer_norm(q * k.mean(-1, keepdim=True), (8,)).softmax(-1) + v.cumsum(2)


@case()
def fused_already(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@case(REPLACED)
def tensor_temperature(q, k, v):
    return (q @ k.mT * v[0, 0, 0, 0].sigmoid()).softmax(-1) @ v


@case(REPLACED)
def constant_temperature(q, k, v):
    return (q @ k.mT / torch.sqrt(torch.tensor(8.0))).softmax(-1) @ v


@case(REPLACED)
def numpy_temperature(q, k, v):
    return (q @ k.mT / np.sqrt(q.shape[-1])).softmax(-1) @ v


@case(REPLACED)
def double_temperature(q, k, v):
    return (q @ k.mT * v.double().std()).softmax(-1) @ v


@case(REPLACED)
def idle_dropout(q, k, v):
    return F.dropout(F.dropout(weights(q, k), 0.5, training=False), 0.0) @ v


@case("random")
def dropout(q, k, v):
    return F.dropout(weights(q, k), 0.5) @ v


@case(REPLACED)
def noise_around(q, k, v):
    return attend(q + torch.randn_like(q), F.dropout(k, 0.2), v) + torch.rand(8)


@case("topk")
def no_rule(q, k, v):
    scores = q @ k.mT
    return scores.masked_fill(scores < scores.topk(4).values[..., -1:], -math.inf).softmax(-1) @ v


@case(REPLACED, REPLACED)
def graph_break_between(q, k, v):
    out = attend(q, k, v)
    torch._dynamo.graph_break()
    return attend(out, k, v)


@case("itself is a result", "does not build one score matrix")
def graph_break_inside(q, k, v):
    scores = q @ k.mT
    torch._dynamo.graph_break()
    return scores.softmax(-1) @ v


@case(REPLACED)
def checkpointed(q, k, v):
    return checkpoint(attend, q * 2, k, v, use_reentrant=False) + 1


@case("inside cond", "inside cond")
def branches(q, k, v):
    return torch.cond(q.sum() > 0, attend, lambda q, k, v: attend(k, q, v), (q, k, v))


@case()
def mapped(q, k, v):
    return torch.vmap(attend)(q, k, v)


@case("forward-mode")
def forward_derivative(q, k, v):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(attend(torch.autograd.forward_ad.make_dual(q, v), k, v)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_graph_does_what_eager_does(name, ungated):
    function, outcomes = CASES[name]
    assert_same_effects(ungated, function)
    ungated.assert_outcomes(*outcomes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [cache_written, output_changed_through_setitem, aliased_outputs, nested, checkpointed, numpy_temperature],
)
def test_inductor_takes_the_edited_graph(function, ungated):
    assert_same_effects(ungated, function, options={"fallback": "inductor"})
    ungated.assert_outcomes(*CASES[function.__name__][1])


@pytest.mark.parametrize(
    "shape", [(20, 8), (3, 20, 8), (2, 3, 5, 32), (8, 8, 8, 8), (1, 1, 20, 8), (2, 3, 2, 8), (2, 3, 20, 1)], ids=str
)
def test_axes_are_found_whatever_their_sizes(shape, ungated):
    inputs = draw(shape)
    assert_matches(ungated.compile(attend)(*inputs), attend(*inputs))
    ungated.assert_outcomes(REPLACED)


@pytest.mark.parametrize("time", [0, 1])
def test_no_score_matrix_is_no_region(time, ungated):
    inputs = draw((2, 3, time, 8))
    assert_matches(ungated.compile(attend)(*inputs), attend(*inputs))
    ungated.assert_outcomes()


def test_gate_gets_the_values_that_reach_the_region(ungated):
    def function(q, k, v):
        q.mul_(3)
        k[:, :, 0] = 1
        return (q @ k.mT) @ (v + q)

    q, k, v = draw()
    ungated.compile(function)(q, k, v)
    (examples,) = ungated.examples
    assert sorted(float(x.sum()) for x in examples) == pytest.approx(sorted(float(x.sum()) for x in (q, k, v + q)))


def test_effects_before_a_region_happen_once(ungated):
    calls = []

    @torch.library.custom_op("kband_tests::counted", mutates_args=[])
    def counted(size: int) -> torch.Tensor:
        calls.append(size)
        return torch.ones(size)

    counted.register_fake(lambda size: torch.empty(size))
    ungated.compile(lambda q, k, v: attend(q * counted(8), k, v))(*draw())
    ungated.assert_outcomes(REPLACED)
    assert calls == [8]


def test_draws_from_a_given_generator_happen_once(ungated):
    def function(q, k, v):
        return attend(q + torch.randn(8, generator=generator), k, v)

    inputs, generator = draw(), torch.Generator()
    generator.manual_seed(1)
    actual = ungated.compile(function)(*inputs)
    generator.manual_seed(1)
    assert_matches(actual, function(*inputs))


def test_a_kept_attention_on_matrices_is_still_reported(ungated):
    def function(q, k, v):
        p = ((q * 0.3) @ k.T).softmax(-1)
        return p @ v, p

    inputs = draw((20, 8))
    assert_matches(ungated.compile(function)(*inputs), function(*inputs))
    ungated.assert_outcomes("itself is a result")


def test_a_projection_by_a_plain_tensor_is_no_region(ungated):
    def function(x, weight):
        return x + F.layer_norm(x @ weight, (8,))

    inputs = torch.randn(2, 20, 8), torch.randn(8, 8)
    assert_matches(ungated.compile(function)(*inputs), function(*inputs))
    ungated.assert_outcomes()
