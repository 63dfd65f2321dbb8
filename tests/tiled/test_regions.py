"""Which work around a product becomes a region, and which of those are searched."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kband
from benchmarks import workloads
from tests import layers
from tests.backend.conftest import ungated  # noqa: F401
from tests.checks import assert_matches, compiled, truth_of
from torch_kband.backend import pipeline
from torch_kband.backend.extraction import region_of
from torch_kband.backend.layers import with_layers
from torch_kband.backend.operations import read_graph
from torch_kband.backend.pipeline import MIN_ELEMENTS
from torch_kband.backend.regions import find_candidates
from torch_kband.backend.unlifted import with_unlifted
from torch_kband.measure.protocol import UNRACED
from torch_kband.region.trace import trace_region
from torch_kband.settings import Settings

WORKLOADS = workloads.DENSE | workloads.QUANTIZED


def found(function, make_inputs, **settings):
    """The candidates at sizes that are never allocated."""
    candidates = []

    def backend(module, _):
        operations = read_graph(module.graph)
        others = with_unlifted(operations, find_candidates(operations))
        candidates.extend(with_layers(operations, others, Settings(**settings), MIN_ELEMENTS, False))
        return module.forward

    torch._dynamo.reset()
    torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*make_inputs())
    return candidates


def searched(candidates):
    return [x for x in candidates if not (x.problem or x.unlifted or x.passed_over)]


def names(candidate):
    return {step.name for step in region_of(candidate).steps}


def large(*shapes, dtype=torch.bfloat16, **options):
    return lambda: [torch.empty(shape, dtype=dtype, device="meta", **options) for shape in shapes]


@pytest.mark.parametrize("as_parameters", [False, True])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_thorough_mode_takes_each_workload_and_the_default_those_with_room(name, as_parameters):
    def inputs():
        first, *others = workloads.make_inputs(WORKLOADS[name], device="meta")
        return first, *(nn.Parameter(x, requires_grad=False) if as_parameters else x for x in others)

    [layer] = searched(found(WORKLOADS[name], inputs, thorough=True))
    assert sum(x.name in ("mm", "addmm") for x in region_of(layer).steps) == {"swiglu": 2, "low_rank_adapter": 3}.get(
        name, 1
    )
    has_room = name in ("contrastive_loss", "nearest_distance", "int8_weights", "int4_grouped")
    default = found(WORKLOADS[name], inputs)
    assert len(searched(default)) == has_room
    assert has_room or any("max-autotune" in str(x.passed_over) for x in default)


def test_work_that_inductor_fuses_with_a_norm_stays_outside():
    def block(x, up, down):
        hidden = F.gelu(F.linear(F.rms_norm(x, x.shape[-1:]) * 2, up))
        return F.layer_norm(x + F.linear(hidden, down).relu(), x.shape[-1:])

    [layer] = searched(found(block, large((8192, 1024), (4096, 1024), (1024, 4096)), thorough=True))
    assert names(layer) - {"t", "permute"} == {"mm", "gelu"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x, w),
        lambda x, w: F.linear(x, w).softmax(-1),
        lambda x, w: F.dropout(F.linear(x, w).relu()),
        lambda x, w: F.linear(x[:16], w[:64]).relu(),
    ],
)
def test_nothing_to_gain(function):
    assert not [x for x in found(function, large((8192, 1024), (4096, 1024)), thorough=True) if x.is_layer]


def test_a_chain_is_one_region_only_where_another_order_is_cheaper():
    def chain(x, first, second):
        return x @ first @ second

    [layer] = searched(found(chain, large((8192, 4096), (4096, 4096), (4096, 16))))
    assert len([x for x in region_of(layer).steps if x.name == "mm"]) == 2
    assert not searched(found(chain, large((64, 4096), (4096, 4096), (4096, 4096)), thorough=True))


def test_a_product_that_each_result_reads_twice_has_no_room():
    def rotary(x, w, cos, sin):
        y = F.linear(x, w).unflatten(-1, (-1, 128))
        return y * cos + torch.cat([-y[..., 64:], y[..., :64]], -1) * sin

    assert not found(rotary, large((8192, 4096), (4096, 4096), (8192, 1, 128), (8192, 1, 128)), thorough=True)


def test_equal_layers_that_are_passed_over_take_one_line_of_the_report():
    def stack(x, *weights):
        for w in weights:
            x = F.gelu(F.linear(x, w))
        return x

    inputs = large((8192, 1024), *[(1024, 1024)] * 3)
    assert len(found(stack, inputs)) == 1
    assert len(searched(found(stack, inputs, thorough=True))) == 3


def test_training_recomputes_so_it_is_searched_only_to_save_memory():
    def loss(x, w):
        return F.linear(x, w).float().logsumexp(-1)

    inputs = large((8192, 2048), (32768, 2048), requires_grad=True)
    assert not searched(found(loss, inputs, thorough=True))
    [layer] = searched(found(loss, inputs, save_memory=True))
    assert layer.saves_memory


@pytest.mark.parametrize("name", layers.ALL)
def test_through_the_backend(name, ungated):  # noqa: F811
    function = layers.ALL[name]
    inputs = layers.inputs_for(function)
    assert_matches(compiled(function)(*inputs), truth_of(function, inputs), trace_region(function, inputs).precision)
    assert [region.status for region in ungated.regions] == ["replaced"], ungated.regions


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_through_the_gate(name, interpreted):
    inputs = workloads.make_inputs(WORKLOADS[name], batch=1, heads=1, time=24, dim=16, device="cpu")
    [region] = torch_kband.explain(WORKLOADS[name], *inputs).regions
    assert (region.status, region.lowering) == ("replaced", "tiled"), region.reason


@pytest.mark.slow
def test_a_module_trains_through_the_gate(interpreted):
    head, x, targets = nn.Linear(32, 50), torch.randn(2, 9, 32, requires_grad=True), torch.randint(50, (2, 9))

    def loss(x):
        return F.cross_entropy(head(x).flatten(0, 1), targets.flatten())

    [region] = torch_kband.explain(loss, x).regions
    assert (region.lowering, region.backward.lowering) == ("tiled", "tiled"), region
    ours, eagers = ([y := f(x), *torch.autograd.grad(y, [x, *head.parameters()])] for f in (compiled(loss), loss))
    assert_matches([y.detach() for y in ours], [y.detach() for y in eagers])


def test_a_layer_takes_nothing_from_a_region_that_does_not_lift():
    def function(x, w):
        return workloads.IRREGULAR["sinkhorn_mixing"](F.linear(x, w).view(-1, 8, 8))

    [region] = found(function, large((65536, 64), (64, 64)), thorough=True)
    assert region.unlifted and "exp" in names(region)


@pytest.mark.parametrize("save_memory", [False, True])
def test_slower_kernels_are_used_only_to_save_memory(save_memory, ungated, monkeypatch):  # noqa: F811
    def slower(request, report, note):
        report.milliseconds, report.baseline_milliseconds, report.baseline = 2.0, 1.0, "inductor"
        return first_kernel(request, report, note)

    first_kernel, head = pipeline.resolve, nn.Linear(32, 50)
    monkeypatch.setattr(pipeline, "resolve", slower)
    monkeypatch.setattr("torch_kband.backend.layers.WIDE_ENOUGH_TO_SAVE", 1)
    ungated.compile(lambda x: head(x).logsumexp(-1), options={"save_memory": save_memory})(torch.randn(18, 32))
    ungated.assert_outcomes("replaced" if save_memory else "is not faster")
    assert [UNRACED in request.inductor_options for request in ungated.requests] == [save_memory] * 2
