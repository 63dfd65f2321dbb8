"""Whatever changes the flow of gradients survives into the region, or the region is kept."""

import pytest
import torch

from tests.backend.training import assert_trains_like, attention_inputs, loop_inputs, smooth
from tests.loop_checks import slow_except
from torch_kband import op

REPLACED = "replaced"


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, incoming):
        return -incoming


def detached_maximum(q, k, v):
    scores = q @ k.mT
    return (scores - scores.amax(-1, keepdim=True).detach()).exp() @ v


def data_maximum(q, k, v):
    scores = q @ k.mT
    return (scores - scores.data.amax(-1, keepdim=True)).exp() @ v


def maximum_without_gradients(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        top = scores.float().amax(-1, keepdim=True)
    return (scores - top).exp() @ v


def statistic_at_the_end(q, k, v):
    scores = q @ k.mT
    out = scores.softmax(-1) @ v
    with torch.no_grad():
        return out, scores.amax(-1)


def idle_cast_without_gradients(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        same = scores.float()
    return same.softmax(-1) @ v


def gradients_only_inside(q, k, v):
    with torch.no_grad():
        k = k.sin()
        with torch.enable_grad():
            return (q @ k.mT).softmax(-1) @ v


def scaled_without_gradients(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        scores.mul_(0.5)
    return scores.softmax(-1) @ v


def masked_in_place(q, k, v):
    scores = q @ k.mT
    scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


def input_changed_afterwards(q, k, v):
    q = q + 1
    out = (q.neg() @ k.mT).softmax(-1) @ v
    return out, q.mul_(2)


def output_changed_afterwards(q, k, v):
    return ((q @ k.mT).softmax(-1) @ v).add_(q)


def input_detached_afterwards(q, k, v):
    q = q + 1
    return (q @ k.detach().mT).softmax(-1) @ v.detach(), q.detach_()


def keys_get_none(q, k, v):
    return (q @ k.detach().mT).softmax(-1) @ v


def reversed_scores(q, k, v):
    return Reversed.apply(q @ k.mT).softmax(-1) @ v


def hooked_scores(q, k, v):
    scores = q @ k.mT
    scores.register_hook(lambda incoming: incoming * 3)
    return scores.softmax(-1) @ v


def hooked_source(q, k, v):
    q = q.tanh()
    q.register_hook(lambda incoming: incoming * 3)
    return (q @ k.mT).softmax(-1) @ v


def one_tensor_thrice(q, k, v):
    return (q @ q.mT).softmax(-1) @ q


SCORES = {
    detached_maximum: REPLACED,
    data_maximum: REPLACED,
    maximum_without_gradients: REPLACED,
    statistic_at_the_end: REPLACED,
    idle_cast_without_gradients: REPLACED,
    gradients_only_inside: REPLACED,
    scaled_without_gradients: "under torch.no_grad()",
    masked_in_place: REPLACED,
    input_changed_afterwards: REPLACED,
    output_changed_afterwards: REPLACED,
    input_detached_afterwards: "detach_ changes",
    keys_get_none: REPLACED,
    reversed_scores: "higher-order",
    hooked_scores: "higher-order",
    one_tensor_thrice: REPLACED,
}


@pytest.mark.parametrize("function", SCORES, ids=lambda function: function.__name__)
def test_around_a_score_matrix(function, in_eager):
    assert_trains_like(in_eager.compile(function), function, attention_inputs())
    in_eager.assert_outcomes(SCORES[function])


def test_a_hook_on_an_input_still_runs(in_eager):
    assert_trains_like(in_eager.compile(hooked_source), hooked_source, attention_inputs())
    [region] = in_eager.regions
    assert region.status == "replaced" or "register_hook changes" in region.reason  # newer torch traces the call


def test_a_retained_gradient_is_there(in_eager):
    def function(q, k, v):
        scores = q @ k.mT
        scores.retain_grad()
        return scores.softmax(-1) @ v, scores

    found = []
    for variant in (in_eager.compile(function), function):
        out, scores = variant(*attention_inputs())
        out.square().sum().backward()
        found.append(scores.grad)
    torch.testing.assert_close(*found)


def test_a_leaf_made_inside_gets_its_gradient(in_eager):
    def function(q, k, v):
        leaf = q.detach().sin().requires_grad_()
        return (leaf @ k.mT).softmax(-1) @ v, leaf

    variants = in_eager.compile(function), function
    results = [variant(*attention_inputs()) for variant in variants]
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaf) for out, leaf in results))


POSITIONS = {
    "offsets": lambda offsets, ids: offsets + 40,
    "clipped": lambda offsets, ids: offsets.clamp(-20, 20) + 20,
    "data": lambda offsets, ids: (ids[:, None] * 7 + ids) % 80,
}


@pytest.mark.parametrize("name", slow_except(POSITIONS, "clipped"))
def test_a_learned_table_of_biases_leaves_both_passes_their_kernels(name, ungated):
    def function(q, k, v, table):
        steps = torch.arange(q.shape[1])
        bias = torch.nn.functional.embedding(POSITIONS[name](steps[:, None] - steps, ids), table).permute(2, 0, 1)
        return (q @ k.mT + bias / 2).softmax(-1) @ v

    ids, table = torch.randint(80, (40,)), torch.randn(80, 2, requires_grad=True)
    assert_trains_like(ungated.compile(function), function, [*attention_inputs((2, 40, 8)), table])
    [region] = ungated.regions
    assert region.status == region.backward.status == REPLACED, region
    assert any(x.shape == table.shape for x in ungated.requests[0].region.inputs) == (name == "offsets")


def loop_with(change):
    def function(x, gate):
        state, rows = x[:, 0].cos(), []
        for t in range(x.shape[1]):
            state = change(state, t) * gate[:, t] + x[:, t]
            rows.append(state)
        return torch.stack(rows, 1), state

    return function


def normalised_without_gradients(state, t):
    with torch.no_grad():
        size = state.abs() + 1
    return state / size


def halved_without_gradients(state, t):
    state = state + 1
    with torch.no_grad():
        state.mul_(0.5)
    return state


def halved_through_data(state, t):
    state = state + 1
    state.data.mul_(0.5)
    return state


# What becomes of the loop where it is marked, and where Dynamo unrolls it.
STEPS = {
    "plain": (lambda state, t: state, REPLACED, REPLACED),
    "detach": (lambda state, t: state.detach(), REPLACED, REPLACED),
    "straight through": (lambda state, t: state + (state.tanh() - state).detach(), REPLACED, REPLACED),
    "data": (lambda state, t: state * state.data.sigmoid(), REPLACED, "a step calls"),
    "no_grad": (normalised_without_gradients, REPLACED, "a step calls"),
    "first step": (lambda state, t: state if t else state.detach(), REPLACED, REPLACED),
    "truncated": (lambda state, t: state if t % 8 else state.detach(), None, None),
    "write under no_grad": (halved_without_gradients, "under torch.no_grad()", "a step calls"),
    "write to data": (halved_through_data, "detached", "a step calls"),
    "function": (lambda state, t: Reversed.apply(state), None, None),
}


@pytest.mark.parametrize("is_marked", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STEPS)
def test_inside_a_loop(name, is_marked, in_eager):
    function, outcome = loop_with(STEPS[name][0]), STEPS[name][1 if is_marked else 2]
    assert_trains_like(in_eager.compile(op(function) if is_marked else function), function, loop_inputs(19))
    if outcome:
        in_eager.assert_outcomes(outcome)


def gate_without_gradients(mix, x, gate):
    with torch.no_grad():
        gate = gate.sigmoid()
    return mix(x, gate)


def only_the_follower_trains(mix, x, gate):
    return mix(x.detach(), gate.detach())[0] * gate


def frozen_loop(mix, x, gate):
    with torch.no_grad():
        rows, _ = mix(x, gate)
    return rows * gate


def state_detached(mix, x, gate):
    rows, state = mix(x, gate)
    return rows, state.detach()


def gate_changed_afterwards(mix, x, gate):
    gate = gate + 0.1
    return mix(x, gate * 0.5)[0], gate.mul_(2)


@pytest.mark.parametrize("mix", [op(smooth), pytest.param(smooth, marks=pytest.mark.slow)], ids=["marked", "unrolled"])
@pytest.mark.parametrize(
    "around", [gate_without_gradients, only_the_follower_trains, frozen_loop, state_detached, gate_changed_afterwards]
)
def test_around_a_loop(around, mix, in_eager):
    def function(x, gate):
        return around(mix, x, gate)

    assert_trains_like(in_eager.compile(function), function, loop_inputs())
    in_eager.assert_outcomes(REPLACED)


@torch.library.custom_op("kband_test::smooth_with_a_formula", mutates_args=())
def with_a_formula(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return smooth(x, gate)[0]


with_a_formula.register_fake(lambda x, gate: torch.empty_like(x))
with_a_formula.register_autograd(lambda ctx, incoming: (incoming * 7, None))


def test_a_custom_op_keeps_its_formula(in_eager):
    def function(x, gate):
        return with_a_formula(x, gate) + 1

    assert_trains_like(in_eager.compile(function), function, loop_inputs())
    in_eager.assert_outcomes("autograd formula")
