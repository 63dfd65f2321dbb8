"""The linear-time backward pass of weights that factorise."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.workloads import ATTENTION, make_inputs
from tests.checks import followed_by_nan
from tests.formulas import FORMULAS, draw_inputs
from tests.gradient_checks import assert_gradients_match, cotangents_for, gradient_of
from tests.loop_checks import slow_except
from tests.random_formulas import random_formula
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.binding import bind
from torch_kband.kernel.runner import Runner
from torch_kband.lift.faithful import faithful
from torch_kband.lift.lifter import lift
from torch_kband.lower.backward.chunked.lowering import ChunkedBackward
from torch_kband.lower.backward.wiring import wiring_of
from torch_kband.lower.derive import derive
from torch_kband.lower.pairwise import recognise
from torch_kband.lower.precision import Arithmetic

WORKLOADS = ["causal_linear", "normalized_linear", "cumsum_linear", "retention", "scalar_gated", "matrix_lstm"]
SMALL = {"batch": 1, "heads": 2, "time": 41, "dim": 12, "dtype": torch.float32, "device": "cpu"}


def chunked(space):
    starts = [start for start in space.starts() if start.lowering == "chunked"]
    assert starts, space.refusals
    return starts


def chunks_of(*changes, rows=16):
    return lambda space: [replace(chunked(space)[0], rows=rows, **change) for change in changes]


WHOLE, SPLIT = {"segments": 1, "apart": False}, {"segments": 4, "apart": True, "two_trips": True}


def check(function, inputs, *changes, **selection):
    inputs = [followed_by_nan(x) for x in inputs]
    assert_gradients_match(function, inputs, chunks_of(*changes or [WHOLE]), **selection)


@pytest.mark.parametrize("name", slow_except(WORKLOADS, "retention", "scalar_gated"))
def test_workloads(name):
    check(ATTENTION[name], make_inputs(ATTENTION[name], **SMALL), {"segments": 2, "apart": True}, SPLIT)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, lowering) in FORMULAS.items() if lowering == "chunked"])
def test_other_spellings(name):
    function = FORMULAS[name][0]
    check(function, draw_inputs(function, **SMALL), WHOLE if len(name) % 2 else SPLIT)


def _distance(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)


def _gaps(log_gate):
    total = log_gate.cumsum(-1)
    return total[..., :, None] - total[..., None, :]


def _decay(logs, q, lag=0):
    return logs.masked_fill(_distance(q, q) < lag, -math.inf).exp().to(q.dtype)


def grouped_keys(grouped_q, k, v):
    return (grouped_q @ k.repeat_interleave(2, 1).mT).tril() @ v.repeat_interleave(2, 1)


def one_tensor_thrice(q):
    return (q @ q.mT).tril() @ q


def unit_keys(q, k, v):
    """All three are NaN in the lanes past the end."""
    k = k / k.square().sum(-1, keepdim=True).sqrt()
    return (q / q.abs().sqrt() @ k.mT).tril() @ (v / v.abs().sqrt())


def learned_everywhere(q, k, v, direction, gamma):
    weights = (torch.tanh(q + direction) @ torch.sigmoid(k * direction).mT).tril()
    return (weights @ torch.tanh(v * gamma[:, None, None])) * direction + q


def bent_output(q, k, v, q2):
    return F.silu((q @ k.mT).tril() @ v / 16) * q2


def two_products(q, k, q2, k2, v, log_gate):
    return ((q @ k.mT) * _decay(_gaps(log_gate), q) + (q2 @ k2.mT).tril()) @ v


def with_row_sums(q, k, v):
    weights = (q @ k.mT).tril()
    return weights @ v, weights.sum(-1)


def row_sums_alone(q, k, log_gate):
    return ((q @ k.mT) * _decay(_gaps(log_gate), q)).sum(-1)


def shared_by_heads(one_k, one_v, q):
    weights = (one_v @ one_k.mT).tril()
    return q * (weights @ one_v), weights.sum(-1)


def centred(q, k, v):
    scores = (q @ k.mT).tril()
    return (scores - scores.sum(-1, keepdim=True) / 41).tril() @ v


def fewer_columns(far_k, k, v):
    return (far_k @ k.mT).tril() @ v


def unseen_columns(q, far_k, far_v):
    return (q @ far_k.mT).tril() @ far_v


def gated_ahead(q, k, v, log_gate):
    return ((q @ k.mT) * _decay(_gaps(log_gate), q, -19)) @ v


def gated_behind(q, k, v, log_gate):
    return ((q @ k.mT) * _decay(_gaps(log_gate), q, 19)) @ v


def gated_from_the_end(q, k, v, log_gate):
    return ((q @ k.mT) * _decay(_gaps(log_gate), q).mT) @ v


def gated_and_padded(q, k, v, log_gate, present):
    logs = _gaps(log_gate).masked_fill(present[:, None, None, :] == 0, -math.inf)
    return ((q @ k.mT) * _decay(logs, q)) @ v


def rate_times_steps(q, k, v, logit, rate):
    steps = F.softplus(logit)
    return ((q @ k.mT) * _decay(_gaps(steps) * -rate[:, None, None], q) * steps[..., None, :].to(q.dtype)) @ v


def unmasked_exponents(q, far_k, far_v):
    return ((q @ far_k.mT) * (3 * far_k[..., None, :, 0] + q[..., :1]).exp()) @ far_v


def unnormalised_peak(q, k, v, log_gate, logit):
    """The peak's own gradient is as large as any other."""
    logs = (_gaps(log_gate) + logit[..., None, :]).masked_fill(_distance(q, k) < 0, -math.inf)
    return ((q @ k.mT) * (logs - logs.amax(-1, keepdim=True)).exp()) @ v


UNSEEN = [
    *(grouped_keys, one_tensor_thrice, unit_keys, learned_everywhere, bent_output, two_products, with_row_sums),
    *(row_sums_alone, shared_by_heads, centred, fewer_columns, unseen_columns, gated_ahead, gated_behind),
    *(gated_from_the_end, gated_and_padded, rate_times_steps, unmasked_exponents, unnormalised_peak),
]


@pytest.mark.parametrize("function", slow_except(UNSEEN, grouped_keys, bent_output))
def test_unseen_formulas(function):
    check(function, draw_inputs(function, **SMALL), SPLIT if len(function.__name__) % 2 else WHOLE)


IN_PARTS = {"apart": True, "values": 16}
WIDE = SMALL | {"time": 35, "dim": 24}


def narrow_keys(q, k, wide_v, log_gate):
    return ((q[..., :10] @ k[..., :10].mT) * _decay(_gaps(log_gate), q)) @ wide_v


def narrow_values(q, k, v, log_gate):
    return ((q @ k.mT) * _decay(_gaps(log_gate), q)) @ v[..., :7]


def unequal_products(q, k, q2, k2, v, log_gate):
    return ((q @ k.mT + q2[..., :5] @ k2[..., :5].mT) * _decay(_gaps(log_gate), q)) @ v


def turned_features(q, k, v, log_gate, direction):
    return ((q.roll(5, -1) @ (k.flip(-1) * direction).mT) * _decay(_gaps(log_gate), q)) @ (v * direction)


def bent_diagonal(q, k, v):
    scores = q @ k.mT
    return torch.where(_distance(q, k) == 0, torch.tanh(scores / 5), scores).tril() @ v


def constant_diagonal(q, k, v, logit):
    return torch.where(_distance(q, k) == 0, logit[..., None].to(q.dtype), q @ k.mT).tril() @ v


def added_gate(q, k, v, logit):
    return (q @ k.mT).tril() @ v + logit[..., None]


def wider_diagonal(q, k, q2, k2, v):
    return torch.where(_distance(q, k) == 0, q2 @ k2.mT, q[..., :9] @ k[..., :9].mT).tril() @ v


def squared_output(q, k, v):
    return ((q @ k.mT).tril() @ v).square()


FOR_PARTS = [
    *(narrow_keys, narrow_values, unequal_products, turned_features, bent_diagonal, constant_diagonal, added_gate),
    *(wider_diagonal, squared_output, *UNSEEN),
    *(function for function, lowering in FORMULAS.values() if lowering == "chunked"),
]


@pytest.mark.parametrize(
    "function", slow_except(FOR_PARTS, unequal_products, with_row_sums, bent_diagonal, wider_diagonal)
)
def test_a_state_in_parts(function):
    check(function, draw_inputs(function, **WIDE), IN_PARTS | {"segments": 1 + len(function.__name__) % 2})


@pytest.mark.parametrize(("keys", "values"), [(40, 24), (24, 56)])
def test_keys_and_values_in_different_numbers_of_parts(keys, values):
    q, k, v, log_gate = make_inputs(ATTENTION["scalar_gated"], **WIDE | {"heads": 1, "dim": 56})
    inputs = (q[..., :keys].clone(), k[..., :keys].clone(), v[..., :values].clone(), log_gate)
    check(ATTENTION["scalar_gated"], inputs, IN_PARTS | {"segments": 1})


@pytest.mark.slow
@pytest.mark.parametrize("seed", [11, 24, 38, 39, 41, 48, 56, 69, 103, 117])  # wide, and they factorise
def test_random_formulas_in_parts(seed):
    function, inputs = random_formula(seed)
    check(function, inputs, IN_PARTS | {"segments": 1 + seed % 3})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal_linear", "cumsum_linear", "retention", "scalar_gated"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wide_heads_start_in_parts(name, dtype):
    def in_parts(space):
        return [start for start in chunked(space)[:2] if start.values < 80]

    inputs = make_inputs(ATTENTION[name], **SMALL | {"heads": 1, "time": 150, "dim": 80, "dtype": dtype})
    assert_gradients_match(ATTENTION[name], inputs, in_parts)


@pytest.mark.parametrize(("function", "programs"), [(grouped_keys, 6), (bent_output, 4), (unit_keys, 3)])
def test_a_state_is_divided_as_far_as_the_formula_allows(function, programs):
    region = gradient_of(function, draw_inputs(function, **WIDE)).region
    space = derive(region)
    calls = bind(space.build(*chunks_of(IN_PARTS)(space)), region).calls
    assert max(x.value for call in calls for x in call.arguments if x.parameter == "N_JOB") == programs


def test_columns_that_tie_for_the_peak_share_its_gradient_evenly():
    q, k, v, log_gate, logit = draw_inputs(unnormalised_peak, **SMALL | {"heads": 1})
    check(unnormalised_peak, (q, k, v, 0 * log_gate, logit.clamp(max=0.0)))


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [[0], [2], [3], [1, 4]])
def test_some_gradients_alone(wanted):
    function = ATTENTION["matrix_lstm"]
    check(function, make_inputs(function, **SMALL | {"heads": 1}), {"segments": 1, "apart": True}, wanted=wanted)


@pytest.mark.parametrize("wanted", [[0], [2]])
def test_a_walk_with_nothing_to_do_is_left_out(wanted):
    function = ATTENTION["causal_linear"]
    check(function, make_inputs(function, **SMALL | {"heads": 1}), SPLIT, wanted=wanted)


@pytest.mark.parametrize("given", [[0], [1]])
def test_an_output_without_a_cotangent(given):
    check(with_row_sums, draw_inputs(with_row_sums, **SMALL | {"heads": 1}), given=given)


@pytest.mark.slow
@pytest.mark.parametrize("time", [2, 16, 17, 32])
def test_short_lengths(time):
    function = ATTENTION["matrix_lstm"]
    check(function, make_inputs(function, **SMALL | {"time": time, "heads": 1}), SPLIT)


def growing_power(q, k, v, rate):
    distance = _distance(q, k)
    return ((q @ k.mT) * torch.where(distance >= 0, rate.exp()[:, None, None] ** distance.clamp(min=0), 0.0)) @ v


def growing_exponent(q, k, v, rate):
    return ((q @ k.mT) * _decay(rate[:, None, None] * _distance(q, k), q)) @ v


@pytest.mark.parametrize("function", slow_except([growing_power, growing_exponent], growing_exponent))
@pytest.mark.parametrize(("time", "rate"), [(3, 20.0), (18, 3.0)])
def test_growth_that_overflows_only_past_the_end(function, time, rate):
    check(function, (*torch.randn(3, 1, 2, time, 8), rate * torch.tensor([1.0, 0.9])))


@pytest.mark.slow
def test_a_gate_that_resets():
    function = FORMULAS["segment_sums"][0]
    q, k, v, log_gate = draw_inputs(function, **SMALL)
    check(function, (q, k, v, log_gate.index_fill(-1, torch.tensor([7, 16, 31]), -math.inf)))


@pytest.mark.slow
@pytest.mark.parametrize("strength", [1e-4, 0.08, 1.4, 20.0])
@pytest.mark.parametrize("function", [ATTENTION["scalar_gated"], gated_and_padded])
@pytest.mark.parametrize(("dim", "change"), [(16, WHOLE), (32, IN_PARTS | {"segments": 1})])
def test_roundings_do_not_add_up_in_the_gradient_of_a_gate(function, strength, dim, change):
    time = 2048 if strength == 0.08 else 256
    q, k, v, log_gate, *rest = draw_inputs(function, batch=1, heads=1, time=time, dim=dim, dtype=torch.bfloat16)
    inputs = (q, k, v, -strength * (1 + log_gate / 4), *rest)
    assert_gradients_match(function, inputs, chunks_of(change, rows=32), wanted=[3])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [ATTENTION["normalized_linear"], ATTENTION["matrix_lstm"], rate_times_steps])
def test_sixteen_bits(function, dtype):
    sizes = SMALL | {"time": 200, "dim": 16, "dtype": dtype}
    inputs = draw_inputs(function, **sizes) if function is rate_times_steps else make_inputs(function, **sizes)
    assert_gradients_match(function, inputs, chunks_of(WHOLE, rows=64))


def test_a_row_that_is_normalised_to_its_only_value_has_no_gradient():
    function = ATTENTION["normalized_linear"]
    inputs = make_inputs(function, **SMALL | {"time": 16, "dtype": torch.bfloat16})
    gradient = gradient_of(function, inputs, wanted=[0])
    space = derive(gradient.region)
    kernel = space.build(*chunks_of(WHOLE)(space))
    [dq] = Runner(kernel, gradient.region, inputs[0].device)(*inputs, *cotangents_for(gradient))
    assert dq[:, :, 0].abs().max() < 2.0**-13 * dq[:, :, 1].abs().max()


def test_without_gates_or_row_results_one_launch_does_all_with_no_buffer():
    function = ATTENTION["retention"]
    space = derive(gradient_of(function, make_inputs(function, **SMALL)).region)
    kernel = space.build(chunked(space)[0])
    assert (len(kernel.launches), kernel.buffers) == (1, ())


def test_a_gate_costs_its_running_sum_and_that_sum_s_gradient_beside_the_states():
    function = ATTENTION["scalar_gated"]
    *_, log_gate = inputs = make_inputs(function, device="meta")
    region = gradient_of(function, inputs).region
    space = derive(region)
    buffers = bind(space.build(chunked(space)[0]), region).buffers
    assert sum(x.bytes for x in buffers if "state" not in x.name) < 2.1 * log_gate.nbytes


def test_weights_that_do_not_factorise_are_refused():
    function = ATTENTION["sigmoid"]
    gradient = gradient_of(function, make_inputs(function, **SMALL))
    shape = recognise(lift(faithful(gradient.forward, gradient.wanted)), differentiable=True)
    with pytest.raises(Unsupported, match="factorise"):
        ChunkedBackward(shape, wiring_of(gradient), Arithmetic(False, False, False))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dim"), [("retention", 64), ("matrix_lstm", 64), ("retention", 128), ("scalar_gated", 80)]
)
def test_on_a_gpu(name, dim):
    function = ATTENTION[name]
    inputs = make_inputs(function, batch=2, heads=2, time=333, dim=dim)
    assert_gradients_match(function, inputs, lambda space: chunked(space)[:1])
    gradient = gradient_of(function, inputs)
    space, cotangents = derive(gradient.region), cotangents_for(gradient, "cuda")
    runner = Runner(space.build(chunked(space)[0]), gradient.region, inputs[0].device)
    assert all(map(torch.equal, runner(*inputs, *cotangents), runner(*inputs, *cotangents)))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [narrow_keys, narrow_values, unequal_products, wider_diagonal, with_row_sums])
def test_parts_on_a_gpu(function):
    inputs = draw_inputs(function, time=333, dim=80, dtype=torch.bfloat16, device="cuda")
    assert_gradients_match(function, inputs, lambda space: chunked(space)[:2])
