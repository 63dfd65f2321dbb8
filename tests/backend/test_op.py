"""`torch_kband.op` makes one node, and changes nothing else."""

import copy
import inspect
import pickle
import subprocess
import sys
from collections import namedtuple
from functools import partial

import pytest
import torch

import torch_kband
from tests.backend.marked import decayed, sequence, watched_fixture  # noqa: F401
from torch_kband import op
from torch_kband.backend.ops.bodies import body_of
from torch_kband.region.run import run

Pair = namedtuple("Pair", "rows last")


@op
def spelled(x, extras, state=None, *, kind="tanh", scale=1.0):
    """Takes and gives a bit of everything."""
    rows = decayed(x * extras["gates"][0] + extras["shift"], scale)
    rows = getattr(torch, kind)(rows if state is None else rows + state[:, None])
    return {"pair": Pair(rows, rows[:, -1]), "rest": [None, 3, (rows.sum(),)]}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.rand(4))

    @op
    def forward(self, x):
        return decayed(x, self.rate)

    def plain(self, x):
        return decayed(x, self.rate)

    @op
    @staticmethod
    def static(x):
        return decayed(x)

    @classmethod
    @op
    def of_class(cls, x):
        return decayed(x, cls.shared)

    shared = 0.25


def test_arguments_and_results_of_any_shape(watched):
    compiled, x = watched.compile(spelled), sequence()
    extras = {"gates": [sequence()], "shift": 2}
    watched.assert_same(compiled, spelled, x, extras)
    watched.assert_same(compiled, spelled, x, extras, torch.randn(2, 4), kind="sin", scale=0.5)
    watched.assert_same(compiled, spelled, x, {"gates": [x], "shift": 3}, scale=0.25)
    pair = compiled(x, extras)["pair"]
    assert type(pair) is Pair and pair.last.data_ptr() == pair.rows[:, -1].data_ptr()


def test_every_kind_of_function(watched):
    layer, anonymous, bound = Layer(), op(lambda x: decayed(x)), op(partial(decayed, rate=0.1))
    method = op(layer.plain)

    def model(x):
        return method(bound(anonymous(layer.of_class(layer.static(layer(x))))))

    watched.assert_same(watched.compile(model), model, sequence(), nodes=6)


def test_the_body_and_its_program_give_what_the_node_gives(watched):
    x = sequence()
    watched.compile(op(decayed))(x)
    body = body_of(watched.nodes[0])
    assert "marked.py:" in body.line and body.line.endswith("def decayed(x, rate=0.5):") and body.verify is None
    torch.testing.assert_close([body.function(x), run(body.program, [x])], [[decayed(x)]] * 2)


def test_new_lengths_and_short_ones(watched):
    compiled = watched.compile(op(decayed))
    for length, nodes in [(3, 0), (12, 1), (13, 1), (20, 1), (3, 1), (16, 1), (1, 0)]:
        watched.assert_same(compiled, decayed, sequence(length), nodes=nodes)
    assert watched.reasons == [] and len(watched.graphs) == 3


def test_equal_layers_are_traced_once(watched):
    model = torch.nn.Sequential(Layer(), Layer(), Layer())
    with torch.no_grad():
        watched.assert_same(watched.compile(lambda x: model(x)), model, sequence(), nodes=3)
    assert len({node.target for node in watched.nodes}) == 1


@pytest.mark.parametrize("fallback", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_kept_node_has_eagers_gradients(watched, monkeypatch, fallback, device):
    monkeypatch.setenv("KBAND_FALLBACK", fallback)
    layer = Layer().to(device)

    @op
    def step(x, unused, frozen):
        rows = layer(x * frozen.detach() + 0 * unused.shape[0])
        return rows, rows[:, -1].detach(), rows.argmax(1), rows[:, 0]

    def outcome(function):
        torch.manual_seed(0)
        inputs = [sequence(requires_grad=True, device=device) for _ in range(3)]
        results = function(*inputs)
        gradients = torch.autograd.grad(results[0].sum() + results[3].sum(), [*inputs, layer.rate], allow_unused=True)
        return results, [x.requires_grad for x in results], gradients

    torch.testing.assert_close(outcome(watched.compile(step)), outcome(step))
    assert len(watched.nodes) == 1


@pytest.mark.parametrize("fallback", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_autocast_and_inference_mode(watched, monkeypatch, fallback, device):
    monkeypatch.setenv("KBAND_FALLBACK", fallback)
    function = op(lambda x, w: decayed(x @ w))
    compiled, inputs = watched.compile(function), (sequence(device=device), torch.randn(4, 4, device=device))
    for context in (torch.autocast(device, torch.bfloat16), torch.inference_mode(), torch.no_grad()):
        with context:
            watched.assert_same(compiled, function, *inputs)


@pytest.mark.slow
def test_changed_code_never_gets_cached_gradients(watched, monkeypatch):
    monkeypatch.setenv("KBAND_FALLBACK", "inductor")
    # The same values, and so the same program, with different gradients.
    for body in (lambda x: decayed(x.detach() + x), lambda x: decayed(x + x)):
        x = sequence(requires_grad=True)
        gradients = [torch.autograd.grad(f(x).sum(), x) for f in (watched.compile(op(body)), body)]
        torch.testing.assert_close(*gradients)


def test_inside_a_checkpoint_and_under_a_default_device(watched):
    layer, x = Layer(), sequence(requires_grad=True)

    def model(x):
        return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)

    gradients = [torch.autograd.grad(f(x).sum(), [x, layer.rate]) for f in (watched.compile(model), model)]
    torch.testing.assert_close(*gradients)
    with torch.device("cpu"):
        watched.assert_same(watched.compile(op(decayed)), decayed, sequence())
    assert watched.reasons == []


def test_other_backends_and_export_see_the_loop():
    graphs, layer, x = [], Layer(), sequence()
    compiled = torch.compile(layer, backend=lambda module, _: graphs.append(module) or module, fullgraph=True)
    torch.testing.assert_close(compiled(x), layer.plain(x))
    graphs.append(torch.export.export(layer, (x,)).module())
    assert all("kband_op" not in module.code and "stack" in module.code for module in graphs)


def test_it_looks_copies_and_pickles_as_before():
    assert list(inspect.signature(spelled).parameters) == ["x", "extras", "state", "kind", "scale"]
    assert (spelled.__name__, spelled.__doc__) == ("spelled", "Takes and gives a bit of everything.")
    assert pickle.loads(pickle.dumps(spelled)) is spelled
    layer, x = Layer(), sequence()
    layer.method, layer.function = op(layer.plain), op(decayed)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        other.rate.data.zero_()
        torch.testing.assert_close([other(x), other.method(x), other.function(x)], [x, x, decayed(x)])


@pytest.mark.slow
def test_importing_is_light_and_another_process_can_unpickle():
    code = "import sys, pickle, torch_kband; assert 'torch' not in sys.modules; pickle.loads(sys.stdin.buffer.read())"
    code += "; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(op(inspect.getdoc)), check=True)


@pytest.mark.parametrize("bad", [3, None, "name", Layer, Layer(), property(), lambda: (yield)])
def test_bad_use_is_a_type_error(bad):
    with pytest.raises(TypeError, match=r"torch_kband\.op must"):
        op(bad)
    with pytest.raises(TypeError, match="same_as must be a function, not int"):
        op(same_as=3)(decayed)


def test_explain_says_why_a_call_was_traced_as_usual(interpreted):
    report = torch_kband.explain(op(lambda x: (decayed(x[:, :2]), x)), sequence())
    assert any("returns an input" in (region.reason or "") for region in report.regions)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["op", "twin", "custom op"])
@torch.no_grad()
def test_a_kernel_replaces_the_node_and_follows_its_reads(request, device, spelling):
    request.getfixturevalue("on_gpu" if device == "cuda" else "interpreted")
    scale = 1.0

    def plain(x: torch.Tensor) -> torch.Tensor:
        return decayed(x * scale)

    if spelling == "custom op":
        function = torch.library.custom_op(f"kband_tests::replaced_{device}", plain, mutates_args=())
        function.register_fake(torch.empty_like)
    else:
        function = op(plain, same_as=(lambda x: decayed(x) * scale) if spelling == "twin" else None)
    x, compiled = sequence(40, device=device), torch.compile(lambda x: function(x), backend="kband", fullgraph=True)
    assert [region.status for region in torch_kband.explain(lambda x: function(x), x).regions] == ["replaced"]
    torch.testing.assert_close(compiled(x), plain(x))
    scale = 2.0
    torch.testing.assert_close(compiled(x), plain(x))


def test_second_derivatives_and_a_write_to_the_result(watched):
    def model(loop, x, rate):
        return loop(x * rate, rate).mul_(2).sin()

    def derivatives(function, loop):
        torch.manual_seed(0)
        x, rate = sequence(requires_grad=True), torch.rand(4, requires_grad=True)
        [first] = torch.autograd.grad(function(loop, x, rate).sum(), rate, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), (x, rate))

    torch.testing.assert_close(derivatives(watched.compile(model), op(decayed)), derivatives(model, decayed))
    assert len(watched.nodes) == 1


def test_without_a_gpu_or_the_interpreter_inductor_sees_the_loop(interpreted, monkeypatch):
    monkeypatch.delenv("KBAND_INTERPRET")
    monkeypatch.delenv("KBAND_FALLBACK")
    seen = []

    def inductor(module, *_):
        seen.append([node.target for node in module.graph.nodes if node.op.startswith("call")])
        return module.forward

    monkeypatch.setattr("torch_kband.backend.entry.compile_rest", inductor)
    for function in (decayed, op(decayed), op(lambda x: decayed(x), same_as=lambda x: -decayed(x))):
        torch.compile(function, backend="kband")(sequence())
    assert seen[0] == seen[1] == seen[2]
    torch.compile(op(lambda x: decayed(x)), backend="kband", options={"interpret": True})(sequence(40).double())
    assert len(seen[3]) == 2  # the node and its result


def test_the_report_says_that_a_kept_op_runs_eagerly(interpreted):
    for x in (sequence(40, dtype=torch.float64, requires_grad=True), sequence(40, dtype=torch.float64)):
        [region] = torch_kband.explain(op(decayed), x).regions
        assert region.reason.count("at eager's speed") == 1


def test_new_batch_sizes_share_a_graph(watched):
    compiled = watched.compile(op(lambda x: decayed(x)))
    for batch in range(2, 7):
        watched.assert_same(compiled, decayed, torch.randn(batch, 9, 4))
    assert len(watched.graphs) == 2


def test_new_widths_never_exhaust_a_full_graph(watched):
    compiled = watched.compile(op(lambda x: decayed(x)))
    with torch._dynamo.config.patch(recompile_limit=3):
        for width in range(3, 8):
            watched.assert_same(compiled, decayed, torch.randn(2, 9, width), nodes=int(width < 5))
    assert len(watched.graphs) == 3


@torch.no_grad()
def test_a_decoding_step_gives_the_unmarked_graph(watched):
    for function in (decayed, op(decayed)):
        watched.compile(function)(sequence(1), torch.rand(4))
    plain, marked = ([x.target for x in module.graph.nodes if x.op.startswith("call")] for module in watched.graphs)
    assert plain == marked


@torch.no_grad()
def test_a_decoding_step_adds_no_guard_that_runs_in_python(watched):
    def guards_in_python(loop):
        class Cell(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.rate, self.inner = torch.nn.Parameter(torch.rand(4)), torch.nn.Linear(4, 4)

            step = loop(lambda self, x: decayed(torch.tanh(self.inner(x)), self.rate))

            def forward(self, x):
                return self.step(x)

        torch._dynamo.reset()
        cell = Cell()
        watched.assert_same(watched.compile(cell), cell, sequence(1), nodes=0)
        [entry] = torch._dynamo.eval_frame._debug_get_cache_entry_list(Cell.forward.__code__)
        return str(entry.guard_manager).count("LAMBDA_GUARD")

    assert guards_in_python(op) == guards_in_python(lambda function: function)
