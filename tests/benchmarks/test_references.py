"""The benchmark's yardsticks compute the workloads."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks import decode, flex, liger, scaling, sdpa, workloads
from benchmarks.cases import VECTOR_STATE, Size, build_case
from benchmarks.contenders import enter
from benchmarks.reference import float64_result, float64_rows, relative_error

TINY = Size(batch=2, heads=8, time=24, dim=8, dtype="float32", device="cpu")


@pytest.mark.parametrize("name", [*workloads.ALL, "transformer"])
def test_the_reference_is_eager_in_float64(name):
    case = build_case(name, TINY)
    truth = float64_result(case)
    assert (truth[0] if isinstance(truth, tuple) else truth).dtype == torch.float64
    assert 0 < relative_error(case.fn(*case.inputs), truth) < 1e-3
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("name", workloads.RECURRENCE)
def test_the_reference_has_the_gradients_of_an_eager_loop(name):
    case = build_case(name, replace(TINY, time=6, backward=True))
    assert 0 < relative_error(enter(case, "eager").call(), float64_result(case)) < 1e-5


@pytest.mark.parametrize("name", [*workloads.DENSE, *workloads.QUANTIZED])
def test_the_reference_has_the_gradients_of_a_product_but_none_for_quantized_values(name):
    case = build_case(name, replace(TINY, time=6, backward=True))
    result = enter(case, "eager").call()
    assert len(result) == 1 + sum(x.dtype == torch.float32 for x in case.inputs)
    assert 0 < relative_error(result, float64_result(case)) < 1e-5


@pytest.mark.gpu
def test_liger_computes_the_workload_and_its_gradients():
    pytest.importorskip("liger_kernel")
    case = build_case(liger.WORKLOAD, replace(TINY, device="cuda", backward=True))
    assert relative_error(enter(case, liger.NAME).call(), float64_result(case)) < 1e-5


@pytest.mark.parametrize("name", sorted({*scaling.LINEAR, *scaling.LONG}))
def test_row_formulas_agree_with_the_whole_matrix(name):
    case, rows = build_case(name, TINY), [0, 7, 23]
    assert relative_error(float64_rows(case, rows), float64_result(case)[:, :, rows]) < 1e-12


def test_sdpa_computes_the_workload_and_its_gradients():
    case = build_case(sdpa.WORKLOAD, replace(TINY, backward=True))
    assert relative_error(enter(case, "sdpa_flash").call(), float64_result(case)) < 1e-5


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", flex.BUILDERS)
def test_flex_attention_computes_the_workload(name):
    case = build_case(name, TINY)
    call = flex.BUILDERS[name](lambda fn: fn, *case.inputs)
    assert relative_error(call(), float64_result(case)) < 1e-5


@pytest.mark.parametrize("name", decode.STEPS)
def test_decoding_token_by_token_computes_the_workload(name):
    case, state = build_case(name, TINY), torch.zeros_like(decode.build_step(name, TINY).inputs[0])
    axis, outputs = 1 if name in VECTOR_STATE else 2, []
    for t in range(TINY.time):
        output, state = decode.STEPS[name](state, *(x.narrow(axis, t, 1) if x.ndim > 2 else x for x in case.inputs))
        outputs.append(output)
    assert relative_error(torch.cat(outputs, axis), float64_result(case)) < 1e-5


def test_a_nan_in_any_output_shows_in_the_error():
    truth = (torch.ones(3, dtype=torch.float64),) * 2
    assert math.isnan(relative_error((torch.ones(3), torch.full((3,), math.nan)), truth))


def test_a_result_in_another_layout_is_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        relative_error(torch.ones(3, 1), torch.ones(1, 3))


@pytest.mark.slow
def test_the_transformer_is_one_graph_with_a_block_for_each_attention():
    case, graphs = build_case("transformer", Size(1, 4, 8, 4, "bfloat16", "cpu")), []
    compiled = torch.compile(case.fn, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    assert torch.equal(compiled(*case.inputs), case.fn(*case.inputs))
    assert len(graphs) == 1
    assert [block.mixer.attention for block in case.fn.blocks] == list(workloads.ATTENTION.values())
