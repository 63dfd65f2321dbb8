"""Replaced regions in the ways that training loops use autograd."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.backend.conftest import StandIn
from tests.backend.training import Model, assert_trains_like, attend, attention_inputs, loop_inputs, smooth, squares
from tests.checks import assert_matches
from torch_kband import op
from torch_kband.backend import entry, pipeline
from torch_kband.backend.report import Cause, Kept, Report

REPLACED = "replaced"
slow = pytest.mark.slow
MIXERS = {"scores": (attend, attention_inputs), "marked": (op(smooth), loop_inputs)}


@pytest.fixture(params=["eager", pytest.param("aot", marks=slow)])
def rest(request, in_eager, monkeypatch):
    """The rest of the graph runs eagerly, or is split into two passes as Inductor's is. Collects those passes."""
    in_eager.passes = []

    def keep(module, _):
        in_eager.passes.append(module)
        return make_boxed_func(module.forward)

    if request.param != "eager":
        monkeypatch.delenv("KBAND_FALLBACK")
    if request.param == "aot":
        backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
        monkeypatch.setattr(entry, "compile_rest", lambda module, arguments, _: backend(module, arguments))
    return in_eager


@pytest.fixture(params=MIXERS)
def mixer(request):
    function, inputs = MIXERS[request.param]
    return function, inputs()


def without(kind, monkeypatch, cause=Cause.NOT_LIFTED):
    """No kernel is found for one of the two passes."""
    usual = pipeline.resolve

    def resolve(request, report, note):
        if bool(request.region.gradient) == (kind == "backward"):
            raise Kept(cause, "says the test")
        return usual(request, report, note)

    monkeypatch.setattr(pipeline, "resolve", resolve)


LOSSES = {
    "sum": lambda outputs: outputs[0].sum(),
    "last": lambda outputs: outputs[-1].square().sum(),
    "transposed": lambda outputs: (outputs[0].mT.contiguous() * outputs[0].detach().mT.sin()).sum(),
    "zeros": lambda outputs: outputs[0].square().sum() + (outputs[-1] * 0).sum(),
}


def test_cotangents_may_be_strided_missing_or_zeros(mixer, rest):
    function, inputs = mixer
    variant = rest.compile(function)
    for loss in LOSSES.values():
        assert_trains_like(variant, function, inputs, loss)
    rest.assert_outcomes(REPLACED)


def test_an_input_that_only_an_unused_result_reads_gets_none(in_eager):
    def function(q, k, v):
        scores = q @ k.mT
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    assert_trains_like(in_eager.compile(function), function, attention_inputs(), LOSSES["last"])
    in_eager.assert_outcomes(REPLACED)


def test_only_inputs_are_saved(mixer, rest):
    (function, inputs), saved = mixer, []
    variant = rest.compile(function)
    with torch.no_grad():
        inputs[0].mul_(0.5)  # as an optimiser does, which is no reason for a copy
    variant(*inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        variant(*inputs)
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in inputs}


@pytest.mark.parametrize(("kind", "cause"), [("backward", Cause.NOT_LIFTED), ("forward", Cause.SLOWER)])
def test_either_pass_may_be_aten(kind, cause, mixer, rest, monkeypatch):
    function, inputs = mixer
    without(kind, monkeypatch, cause)
    assert_trains_like(rest.compile(function), function, inputs)
    [region] = rest.regions
    plain, kernel = (region.backward, region) if kind == "backward" else (region, region.backward)
    assert region.status == kernel.status == REPLACED and "stand-in" in kernel.source
    assert plain.source is None and "says the test" in plain.reason
    assert "says the test" in " ".join(repr(Report([region])).split())


def test_a_long_loop_without_a_backward_kernel_is_not_written_out(rest, monkeypatch):
    without("backward", monkeypatch)
    assert_trains_like(rest.compile(op(smooth)), smooth, loop_inputs(40))
    rest.assert_outcomes(REPLACED)
    assert all(len(module.graph.nodes) < 40 for module in rest.passes)


def timed(monkeypatch, forward, backward):
    """Inductor takes 3 ms for the forward pass, and 5 ms for both."""
    usual = pipeline.resolve

    def resolve(request, report, note):
        is_backward = bool(request.region.gradient)
        report.milliseconds, report.baseline_milliseconds = (backward, 5) if is_backward else (forward, 3)
        if report.milliseconds > report.baseline_milliseconds:
            raise Kept(Cause.SLOWER, "says the test")
        return usual(request, report, note)

    monkeypatch.setattr(pipeline, "resolve", resolve)


@pytest.mark.parametrize(
    ("forward", "backward", "outcome"), [(1, 2, REPLACED), (2, 3, "5 ms against 5 ms"), (9, 1, "only its backward")]
)
def test_both_passes_together_must_win(forward, backward, outcome, in_eager, monkeypatch):
    timed(monkeypatch, forward, backward)
    assert_trains_like(in_eager.compile(attend), attend, attention_inputs())
    in_eager.assert_outcomes(outcome)
    assert f"{min(forward, 3):.3f} + {backward:.3f} ms" in repr(Report(in_eager.regions))


def test_a_long_marked_loop_does_not_lose_to_a_baseline_that_would_not_run(in_eager, monkeypatch):
    timed(monkeypatch, forward=2, backward=4)
    assert_trains_like(in_eager.compile(op(smooth)), smooth, loop_inputs(40))
    in_eager.assert_outcomes(REPLACED)


def test_the_forward_kernel_is_that_of_inference(mixer, in_eager):
    function, inputs = mixer
    variant = in_eager.compile(function)
    variant(*inputs)
    with torch.no_grad():
        variant(*inputs)
    forward, backward, inference = (request.region for request in in_eager.requests)
    assert forward == inference == backward.gradient.forward


def test_the_operators_name_tells_backward_passes_apart(in_eager, monkeypatch):
    names = []

    def backend(module, arguments):
        result = entry.kband(module, arguments)
        names.extend(str(x.target) for x in module.graph.nodes if str(x.target).startswith("kband."))
        return result

    for _ in range(2):
        torch._dynamo.reset()
        torch.compile(attend, backend=backend)(*attention_inputs())
        without("backward", monkeypatch)
    assert len(set(names)) == 2


@pytest.mark.parametrize("has_kernel", [True, False])
def test_autocast(has_kernel, rest, monkeypatch):
    def mixed(function):
        return torch.autocast("cpu", torch.bfloat16)(lambda *inputs: function(*inputs))

    if not has_kernel:
        without("backward", monkeypatch)
    assert_trains_like(mixed(rest.compile(attend)), mixed(attend), attention_inputs(), dtype=torch.bfloat16)
    rest.assert_outcomes(REPLACED)
    assert rest.requests[0].region.precision == torch.bfloat16


@pytest.mark.parametrize("rest", [pytest.param("aot", marks=slow)], indirect=True)
def test_float32_inside_autocast_keeps_its_gradients_without_a_backward_kernel(rest, monkeypatch):
    def function(q, k, v):
        with torch.autocast("cpu", enabled=False):
            return attend(q, k, v)

    without("backward", monkeypatch)
    variant = torch.autocast("cpu", torch.bfloat16)(rest.compile(function))
    assert_trains_like(variant, function, attention_inputs())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [True, False])
def test_checkpointing(is_inside, reentrant, mixer, rest):
    def checkpointed(inner):
        return lambda *inputs: checkpoint(inner, *inputs, use_reentrant=reentrant)

    def gradients(variant):
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = variant(*leaves)
        squares(result).backward()
        return [x.grad for x in leaves]

    function, inputs = mixer
    variant = rest.compile(checkpointed(function)) if is_inside else checkpointed(rest.compile(function))
    assert_matches(gradients(variant), gradients(function))
    assert {region.status for region in rest.regions} == {REPLACED} and rest.regions[-1].backward.status == REPLACED


@pytest.mark.parametrize("rest", ["eager", pytest.param("inductor", marks=slow)], indirect=True)
def test_inputs_that_change_after_the_call(rest):
    marked = op(lambda x, gate, carried: smooth(x, gate * carried[:, None]))

    def function(x, gate, carried):
        rows, state = marked(x, gate, carried)
        carried.copy_(state.detach())
        return rows

    def plain(x, gate, carried):
        return smooth(x, gate * carried[:, None].clone())[0]

    def fresh(variant):
        return lambda *inputs: variant(*inputs, torch.full((2, 4), 0.5))

    assert_trains_like(fresh(rest.compile(function)), fresh(plain), loop_inputs())
    rest.assert_outcomes(REPLACED)


@pytest.mark.parametrize("rest", ["eager", pytest.param("inductor", marks=slow)], indirect=True)
def test_keys_that_are_overwritten_after_the_call(rest):
    def function(q, v, cache):
        out = attend(q, cache.clone(), v)
        cache.copy_(out.detach())
        return out

    def fresh(variant):
        return lambda q, v: variant(q, v, k.detach().clone())

    q, k, v = attention_inputs()
    assert_trains_like(fresh(rest.compile(function)), fresh(function), [q, v])
    rest.assert_outcomes(REPLACED)


def test_accumulation_retained_graphs_and_evaluation(rest):
    def steps(model, variant):
        optimiser, seen = torch.optim.SGD(model.parameters(), 0.05), []
        for batch in torch.randn(2, 2, 10, 8, generator=torch.Generator().manual_seed(1)):
            model.train()
            variant(batch).square().mean().backward()
            loss = variant(batch + 1).mean()
            loss.backward(retain_graph=True)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            model.eval()
            with torch.no_grad():
                seen.append(variant(batch))
        return seen, [x.detach() for x in model.parameters()]

    model = Model()
    twin = copy.deepcopy(model)
    with torch._functorch.config.patch(donated_buffer=False):  # or torch itself refuses to retain the graph
        assert_matches(steps(model, rest.compile(model)), steps(twin, twin))
    rest.assert_outcomes(*[REPLACED] * 4)
    assert [bool(region.backward) for region in rest.regions] == [True, True, False, False]


def second_derivatives(function, inputs):
    result = function(*inputs)
    first = torch.autograd.grad(squares(result), inputs, create_graph=True)
    return torch.autograd.grad(squares(first), inputs)


def test_a_second_derivative_is_right_or_an_error(mixer, rest):
    function, inputs = mixer
    try:
        actual = second_derivatives(rest.compile(function), inputs)
    except RuntimeError as error:
        assert rest.passes and ("double backward" in str(error) or "donated buffers" in str(error))
    else:
        assert_matches(actual, second_derivatives(function, inputs))
    rest.assert_outcomes(REPLACED)


def _total(function):
    return lambda *inputs: tree_leaves(function(*inputs))[0].square().sum()


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(_total(f)),
    "vmap": lambda f: lambda *xs: torch.vmap(f)(*(torch.stack([x, x / 2]) for x in xs)),
    "jvp": lambda f: lambda *xs: torch.func.jvp(_total(f), xs, tuple(map(torch.ones_like, xs))),
    "closed over": lambda f: lambda *xs: torch.func.grad(lambda scale: _total(f)(*xs) * scale**2)(torch.tensor(2.0)),
}


@slow
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_are_right(name, is_inside, mixer, in_eager):
    (function, inputs), transform = mixer, TRANSFORMS[name]
    variant = in_eager.compile(transform(function)) if is_inside else transform(in_eager.compile(function))
    assert_trains_like(variant, transform(function), inputs)


def test_a_kernel_with_atomics_is_not_used_where_results_must_repeat(in_eager, monkeypatch):
    monkeypatch.setattr(StandIn, "source", "tl.atomic_add(out0, 1)")
    torch.use_deterministic_algorithms(True)
    try:
        assert_trains_like(in_eager.compile(attend), attend, attention_inputs())
    finally:
        torch.use_deterministic_algorithms(False)
    assert_trains_like(in_eager.compile(attend), attend, attention_inputs())
    in_eager.assert_outcomes("atomics", REPLACED)


@slow
def test_results_are_identical_under_deterministic_algorithms(mixer, ungated):
    def gradients():
        result = variant(*inputs)
        return torch.autograd.grad(squares(result), inputs)

    (function, inputs), variant = mixer, ungated.compile(mixer[0])
    torch.use_deterministic_algorithms(True)  # which also fills new memory with NaN
    try:
        assert_trains_like(variant, function, inputs)
        assert all(map(torch.equal, gradients(), gradients()))
    finally:
        torch.use_deterministic_algorithms(False)
    ungated.assert_outcomes(REPLACED)
