import gc
import logging
import pickle
import weakref
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F

from torch_kband.region import run as running
from torch_kband.region.graph import TensorSpec, chained
from torch_kband.region.resize import resized
from torch_kband.region.run import as_module, run
from torch_kband.region.trace import Untraceable, trace, trace_region

CPU = torch.device("cpu")


def attend(q, k):
    return (q @ k.mT).tril().float().softmax(-1).to(k.dtype) @ k


def traced(function, *inputs):
    return trace(function, [TensorSpec.of(x) for x in inputs], [x.device for x in inputs])


def draw(time=7, dtype=torch.float32):
    return [torch.randn(2, time, 3, 4, dtype=dtype).transpose(1, 2) for _ in range(2)]


def test_a_region_computes_what_its_function_does():
    inputs = draw()
    region = pickle.loads(pickle.dumps(trace_region(attend, inputs)))  # as it reaches the worker
    assert torch.equal(run(region, inputs)[0], attend(*inputs))
    assert torch.equal(as_module(region, CPU)(*inputs)[0], attend(*inputs))


def test_widening_reaches_inner_casts():
    q, k = draw(dtype=torch.bfloat16)
    (actual,) = run(trace_region(attend, [q, k]), [q, k], widen=torch.float64)
    assert torch.equal(actual, (q.double() @ k.double().mT).tril().softmax(-1) @ k.double())


def test_the_key_follows_content_alone():
    def key(function, inputs):
        return trace_region(function, inputs).key

    assert key(attend, draw()) == key(lambda a, b: attend(a, b), draw())
    others = [draw(8), draw(dtype=torch.float16), [x.contiguous() for x in draw()]]
    keys = [key(attend, inputs) for inputs in (draw(), *others)] + [key(lambda q, k: attend(k, q), draw())]
    assert len(set(keys)) == len(keys)


def test_an_update_in_place_keeps_its_dtype():
    inputs = [torch.randn(5, dtype=torch.bfloat16), torch.randn(5)]
    (actual,) = run(trace_region(lambda x, y: (x * 2).add_(y), inputs), inputs)
    assert actual.dtype == torch.bfloat16
    assert torch.equal(actual, (inputs[0] * 2).add_(inputs[1]))


def test_a_write_through_a_view_is_refused():
    def function(x):
        y = x + 1
        y[0].zero_()
        return y

    with pytest.raises(Untraceable):
        trace_region(function, [torch.randn(3, 3)])


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (lambda x, a, b: x + a, set()),
        (lambda x, a, b: x[0].add_(a), {0}),
        (lambda x, a, b: torch.neg(a, out=b), {2}),
        (lambda x, a, b: F.batch_norm(x, a, b, training=True), {1, 2}),
        (lambda x, a, b: F.batch_norm(x, a, b, training=False), set()),
    ],
)
def test_writes_to_inputs_are_seen(function, written):
    assert traced(function, torch.randn(4, 3), torch.randn(3), torch.randn(3)).written == written


def test_randomness_is_seen_and_draws_nothing():
    x, state = torch.ones(4), torch.get_rng_state()
    assert traced(lambda x: F.dropout(x, 0.5), x).random
    assert not traced(lambda x: F.dropout(x, 0.5, training=False), x).random
    assert torch.equal(state, torch.get_rng_state())


def test_chained_parts_read_the_right_tensors():
    x, y = torch.randn(3), torch.randn(3)
    minus = trace_region(lambda a, b: a.exp() - b, [x, y])
    first, second = run(chained(minus.inputs, [(minus, [1, 0]), (minus, [2, 1])], [3, 2]), [x, y])
    assert torch.equal(second, y.exp() - x)
    assert torch.equal(first, second.exp() - y)


def test_a_resized_region_is_the_function_at_that_length():
    inputs = draw(11)
    region = resized(trace_region(attend, draw(7)), {7: 11}, CPU)
    assert region.inputs == tuple(map(TensorSpec.of, inputs))
    assert torch.equal(run(region, inputs)[0], attend(*inputs))


def test_resizing_follows_lengths_that_are_off_by_one():
    def steps(x):
        return x.diff(prepend=x[:1]) + x

    x = torch.randn(11)
    assert torch.equal(run(resized(trace_region(steps, [x[:7]]), {7: 11}, CPU), [x])[0], steps(x))


def test_a_length_that_does_not_fit_is_refused_silently(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    region = trace_region(lambda x, y: x + y.repeat(2), [torch.randn(8), torch.randn(4)])
    assert resized(region, {4: 7, 8: 9}, CPU) is None
    assert not caplog.records


def test_a_run_that_is_out_of_memory_frees_its_temporaries_at_once(monkeypatch):
    held = []

    def no_memory(doubled, _):
        held.append(weakref.ref(doubled))
        raise torch.OutOfMemoryError

    x = torch.randn(4, 4)
    region, usual = trace_region(lambda x: (x * 2) @ x, [x]), running.step_operator
    monkeypatch.setattr(running, "step_operator", lambda step: no_memory if step.name == "mm" else usual(step))
    gc.disable()
    try:
        with suppress(torch.OutOfMemoryError):
            running.run(region, [x])
        assert held[0]() is None
    finally:
        gc.enable()
