"""Marked loops at changing sizes. Kernels are stood in for, so these test the graph side."""

import math
import random

import pytest
import torch

import torch_kband
from benchmarks.workloads import recurrence
from tests.backend.changing import assert_same, compiles, drawn, marked
from tests.backend.training import smooth
from torch_kband.backend.dynamic import recordings
from torch_kband.backend.dynamic.template import Misfit, Template, corners
from torch_kband.region.graph import TensorSpec

REPLACED = "replaced"


def pair(batch, length, trains=False):
    return drawn(*[(batch, length, 4)] * 2, trains=trains)


@pytest.fixture
def recorded(monkeypatch):
    """The sizes of each recording."""
    sizes, record = [], recordings.SizedCall.record
    monkeypatch.setattr(recordings.SizedCall, "record", lambda *args: sizes.append(args[1]) or record(*args))
    return sizes


@pytest.mark.slow
def test_a_hundred_random_lengths_take_three_compiles_and_few_recordings(ungated, recorded):
    variant, generator = ungated.compile(torch_kband.op(smooth), dynamic=None), random.Random(0)
    lengths = [*(generator.randint(1, 256) for _ in range(96)), 1, 2, 7, 8]
    for length in lengths:
        assert_same(variant, smooth, pair(2, length))
    assert compiles() == 3
    assert {x for (x,) in ungated.sized[0].served} == {x for x in lengths[1:] if x >= 8}
    assert len([x for (x,) in recorded if x > 28]) == 1


def checked(x, gate):
    assert 0 < x.shape[1] <= 150, "too long"
    return smooth(x, gate) if x.shape[1] != 1 and len(x) else x * gate


@pytest.mark.slow
def test_a_test_of_the_length_needs_no_recording_while_its_outcome_stays(ungated, recorded):
    variant = ungated.compile(torch_kband.op(checked), dynamic=True)
    for length in (20, 100, 57, 99, 33):
        assert_same(variant, checked, pair(2, length))
    assert len(ungated.sized[0].served) == 5 and [x for *_, x in recorded if x > 28] == [64, 128]
    with pytest.raises(AssertionError, match="too long"):
        variant(*pair(2, 151))


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_compile_serves_every_batch_and_length(trains, ungated):
    variant = ungated.compile(torch_kband.op(smooth), dynamic=True, fullgraph=True)
    for batch, length in [(2, 20), (5, 33), (3, 3), (4, 9)]:
        assert_same(variant, smooth, pair(batch, length, trains))
    ungated.assert_outcomes(REPLACED)
    # The backward pass runs no forward kernel.
    assert compiles() == 1 and [x.served for x in ungated.sized] == [[(2, 20), (5, 33), (4, 9)]] * (1 + trains)


def with_projection(x, gate, steps):
    state, out = x[:, 0], torch.zeros_like(x[:, 1:])
    for t in range(1, steps):
        state = gate[:, t] * state + x[:, t]
        out[:, t - 1] = state
    return out.sort(-1).values.cumsum(1), state.detach()


@pytest.mark.slow
@pytest.mark.parametrize("first", [3, 20])
def test_work_around_the_loop_a_length_as_argument_and_a_short_first_call(first, ungated):
    op = torch_kband.op(with_projection)
    variant = ungated.compile(lambda x, gate: op(x, gate, x.shape[1]))
    for batch, length in [(2, first), (5, 33), (3, 2)]:
        inputs = marked(pair(batch, length, trains=True), 0, 1)
        assert_same(variant, lambda x, gate: with_projection(x, gate, x.shape[1]), inputs)
    ungated.assert_outcomes(REPLACED)
    assert ungated.sized[1].served[-1][0] == 5


@pytest.mark.slow
@pytest.mark.parametrize("function", [recurrence.gated_delta, recurrence.delta_rule])
def test_matrix_states_need_no_recording_for_a_shorter_length(function, ungated, recorded):
    variant = ungated.compile(torch_kband.op(function), dynamic=True)
    gates = function.__code__.co_argcount - 3
    for batch, length in [(2, 40), (5, 33)]:
        inputs = drawn(*[(batch, 3, length, 4)] * 3, *[(batch, 3, length)] * gates, trains=True)
        assert_same(variant, function, [(x * 0.3).detach().requires_grad_() for x in inputs])
    assert compiles() == 1 and len(ungated.sized[1].served) == 2 and (5, 33) not in recorded


@pytest.mark.slow
def test_a_changing_batch_at_a_fixed_length_and_a_new_width(ungated):
    variant = ungated.compile(torch_kband.op(smooth), dynamic=None)
    for shape in [(2, 20, 4), (3, 20, 4), (7, 20, 4), (7, 20, 6), (3, 20, 6)]:
        assert_same(variant, smooth, drawn(shape, shape))
    assert compiles() == 3 and [x.served for x in ungated.sized] == [[(3, 20), (7, 20)], [(7, 20), (3, 20)]]


def with_sorted_rows(x, gate):
    rows = x.reshape(-1, 4).sort(-1).values.view(x.shape)
    return smooth(rows, gate)[0]


@pytest.mark.slow
def test_the_calls_around_the_loop_take_slices_of_buffers_that_change(ungated):
    variant = ungated.compile(torch_kband.op(with_sorted_rows), dynamic=True)
    for length, room in [(20, 50), (33, 50), (21, 77), (30, 30)]:
        buffers = pair(3, room, trains=True)
        sliced = [lambda *x, f=f, n=length: f(*(y[:, :n] for y in x)) for f in (variant, with_sorted_rows)]
        assert_same(*sliced, buffers)
    assert len(ungated.sized[0].served) == 4


@pytest.mark.slow
def test_sizes_that_are_equal_at_first_may_part(ungated):
    variant = ungated.compile(torch_kband.op(smooth), dynamic=True)
    for shape in [(9, 9, 9), (3, 20, 9), (9, 31, 9), (9, 9, 9), (2, 1, 9), (1, 12, 9)]:
        assert_same(variant, smooth, drawn(shape, shape))
    assert {(3, 20), (9, 31)} <= set(ungated.sized[0].served)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_a_sequence_with_one_more_step_than_another(order, ungated):
    def advantages(*tensors):
        rewards, values = tensors[::order]
        total, rows = torch.zeros_like(rewards[:, 0]), []
        for t in reversed(range(rewards.shape[1])):
            rows.append(total := rewards[:, t] + 0.99 * values[:, t + 1] - values[:, t] + 0.9 * total)
        return torch.stack(rows[::-1], 1)

    variant = ungated.compile(torch_kband.op(advantages), dynamic=True)
    for length, more, count in [(19, 1, 1), (25, 1, 1), (40, 1, 1), (30, 3, 2)]:
        assert_same(variant, advantages, drawn((2, length, 4), (2, length + more, 4))[::order])
        assert compiles() == count
    assert len(ungated.sized[0].served) >= 3


def irregular(at_step=lambda state, t, steps: state, at_end=lambda out, rows, count: out):
    def function(x, gate):
        state, rows = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            state = gate[:, t] * at_step(state, t, x.shape[1]) + x[:, t]
            rows.append(state)
        return at_end(torch.stack(rows, 1), rows, t)

    return function


def counted_by_hand(x, gate):
    state, rows, count = torch.zeros_like(x[:, 0]), [], 0
    for x_t, gate_t in zip(x.unbind(1), gate.unbind(1)):
        state, count = gate_t * state + x_t, count + 1
        rows.append(state)
    return torch.stack(rows, 1) * (2 if count == 41 else 1)


IRREGULAR = {
    "resets": irregular(lambda state, t, _: state * 0 if t % 32 == 31 else state),
    "special step": irregular(lambda state, t, _: -state if t == 38 else state),
    "special length": irregular(lambda state, _, steps: -state if steps == 41 else state),
    "middle": irregular(lambda state, t, steps: -state if 2 * t == steps + 35 else state),
    "threshold": irregular(at_end=lambda out, *_: out * 2 if out.shape[1] > 38 else out),
    "float on the left": irregular(at_end=lambda out, *_: out * 2 if 0.5 * out.size(1) == 20.5 else out),
    "logarithm": irregular(at_end=lambda out, *_: out * 2 if round(10 * math.log(out.size(1))) == 37 else out),
    "list's length": irregular(at_end=lambda out, rows, _: out * 2 if len(rows) == 41 else out),
    "last step's number": irregular(at_end=lambda out, _, t: out * 2 if t == 40 else out),
    "index from the end": irregular(at_end=lambda out, *_: out + out[:, out.shape[1] - 64 :].sum(1, keepdim=True)),
    "scale": irregular(at_end=lambda out, *_: out / out.shape[1] ** 0.5),
    "counted by hand": counted_by_hand,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IRREGULAR)
def test_a_nearly_regular_loop_is_never_misread(name, ungated):
    function = IRREGULAR[name]
    variant = ungated.compile(torch_kband.op(function))
    for length in (20, 64, 41, 30):
        assert_same(variant, function, marked(pair(2, length), 1))
    assert compiles() == 1
    if name in ("special step", "special length", "list's length", "counted by hand"):
        assert (30,) in ungated.sized[0].served  # it is recorded at each length, and keeps its kernel where it can
    if name == "scale":
        ungated.assert_outcomes("not the same at all lengths")


WEIGHTS, TABLE, HALF = [1.0] * 140, torch.ones(140, 4), 70


def only_so_many(limit):
    return irregular(at_end=lambda out, rows, _: out + torch.stack([row for row, _ in zip(rows, limit())], 1).sum())


LATE = {
    "step": irregular(lambda state, t, _: -state if t == 2 * HALF else state),
    "resets": irregular(lambda state, t, _: state * 0 if t % 12 == 11 and t % 13 == 12 else state),
    "slice": irregular(at_end=lambda out, *_: out + out[:, : 2 * HALF].sum()),
    "slice of a list": irregular(at_end=lambda out, rows, _: out + torch.stack(rows[-140:], 1).sum()),
    "rounded float": irregular(at_end=lambda out, rows, _: out + torch.stack(rows[: int(140.5)], 1).sum()),
    "list that ends": only_so_many(lambda: WEIGHTS),
    "tensor that ends": only_so_many(lambda: TABLE),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LATE)
def test_what_happens_only_in_long_sequences_is_never_missed(name, ungated):
    variant = ungated.compile(torch_kband.op(LATE[name]))
    for length in (20, 170):
        assert_same(variant, LATE[name], marked(pair(2, length), 1))
    ungated.assert_outcomes(REPLACED)


@pytest.mark.slow
def test_another_result_or_another_gradient_compiles_again(ungated):
    def function(x, gate, extra):
        out = smooth(x, gate)[0]
        return out[:, :30] if x.shape[1] == 41 else out + extra if x.shape[1] == 33 else out

    variant = ungated.compile(torch_kband.op(function), dynamic=True)
    for length in (20, 41, 33, 24):
        assert_same(variant, function, [*pair(2, length, trains=True), *drawn((4,), trains=True)])
    assert compiles() == 3


@pytest.mark.slow
def test_what_it_reads_stays_guarded_and_equal_layers_share_their_recordings(ungated, recorded, monkeypatch):
    monkeypatch.setenv("KBAND_FALLBACK", "inductor")

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate, self.sign = torch.nn.Parameter(torch.rand(4)), 1

        @torch_kband.op
        def forward(self, x):
            return smooth(self.sign * x, self.rate.expand_as(x))[0]

    model = torch.nn.Sequential(Layer(), Layer())
    variant = ungated.compile(model, dynamic=True)
    for batch, length in [(2, 20), (3, 33)]:
        (x,) = drawn((batch, length, 4), trains=True)
        assert_same(lambda x, *_: variant(x), lambda x, *_: model(x), [x, *model.parameters()])
    assert compiles() == 1 and len(ungated.sized) == 2 and len(ungated.sized[1].served) == 4
    model[0].sign = -1
    with torch.no_grad():
        assert_same(variant, model, [x.detach()])


def test_a_template_gives_integers_that_are_of_degree_one_in_each_size():
    generator, low, high = random.Random(0), (2, 17), (9, 28)
    for _ in range(20):
        a, b, c, d = (generator.randint(-9, 9) for _ in range(4))

        def spec(batch, length, a=a, b=b, c=c, d=d):
            return TensorSpec((batch, a * length + b), (c * batch * length + d * batch, 1), torch.float32)

        assert Template(low, high, [spec(*x) for x in corners(low, high)]).at((100, 4097)) == spec(100, 4097)
    for odd in (lambda _, n: n // 2, lambda _, n: 1 / n, lambda _, n: (0,) * n):
        with pytest.raises(Misfit):
            Template(low, high, [odd(*x) for x in corners(low, high)])
