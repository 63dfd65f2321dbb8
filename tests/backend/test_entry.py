"""The backend as a user meets it: the entry point, settings, the cache and the report."""

import inspect
import json
import os
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch

import torch_kband
from benchmarks import workloads
from benchmarks.workloads.attention import causal_linear, forgetting, scalar_gated
from tests import formulas
from tests.checks import assert_matches, compiled, statuses, truth_of
from torch_kband import KbandWarning
from torch_kband.backend import searching
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.measure.protocol import GateError


def small(function, device="cpu", time=40, dtype=torch.float32):
    return workloads.make_inputs(function, 1, 2, time, 16, dtype, device)


def kband_calls(function, *inputs):
    function(*inputs)  # compiling calls the operator too
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return sum(event.name.startswith("kband::") for event in profile.events())


def test_the_compiled_function_runs_the_kernel(interpreted):
    inputs, function = small(causal_linear), compiled(causal_linear)
    assert_matches(function(*inputs), causal_linear(*inputs))
    assert kband_calls(function, *inputs) == 1


@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="this torch names no compile")
def test_a_compile_may_have_a_name(interpreted):
    assert_matches(torch.compile(torch.sin, backend="kband", name="sine")(x := torch.randn(4)), x.sin())


def test_the_report_names_the_line_and_holds_the_kernel(interpreted):
    report = torch_kband.explain(causal_linear, *small(causal_linear))
    (region,) = report.regions
    assert (region.status, region.lowering, region.reason, region.cached) == ("replaced", "chunked", None, False)
    assert f"attention.py:{causal_linear.__code__.co_firstlineno + 1}: return torch.tril(" in region.line
    assert region.source.startswith("# attention.py:") and "@triton.jit" in region.source
    assert 0 < region.error < 1e-5 and region.milliseconds is None
    assert json.loads(json.dumps(report.to_dict()))["regions"][0]["lowering"] == "chunked"
    assert all(word in str(report) for word in ("replaced", "chunked", "attention.py"))


def test_a_function_without_attention_has_an_empty_report(interpreted):
    report = torch_kband.explain(lambda x, scale: x.sin() * scale, torch.randn(4), scale=2)
    assert report.regions == [] and "no region" in str(report)


def test_explain_can_be_repeated_and_leaves_room_to_compile(interpreted, monkeypatch):
    inputs = small(causal_linear)
    for _ in range(10):
        assert statuses(causal_linear, *inputs) == [("replaced", "chunked")]
    assert kband_calls(compiled(causal_linear), *inputs) == 1


@pytest.mark.slow
def test_a_frame_that_dynamo_restarts_is_reported_once(interpreted, monkeypatch):
    def attend(q, k, v, temperature):
        return (q @ k.mT / temperature).softmax(-1) @ v

    monkeypatch.setenv("KBAND_FALLBACK", "inductor")
    temperature = torch.tensor(5.0, dtype=torch.float64)
    assert statuses(attend, *small(causal_linear), temperature) == [("replaced", "streamed")]


def test_user_text_stays_text(interpreted, tmp_path):
    path = tmp_path / "my [bold]model.py"
    path.write_bytes(b'def attend(q, k, v):\r\n    return (q @ k.mT).tril() @ v  # [/red] """ \\ \xc3\xa9\r\n')
    scope = {}
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), scope)
    report = torch_kband.explain(scope["attend"], *small(causal_linear))
    assert "my [bold]model.py:2" in str(report) and "[/red]" in str(report)
    compile(report.regions[0].source, "kernel", "exec")


def test_on_a_cpu_kband_is_inductor(monkeypatch):
    monkeypatch.setenv("KBAND_FALLBACK", "eager")
    torch._dynamo.reset()
    inputs = small(causal_linear)
    assert kband_calls(compiled(causal_linear), *inputs) == 0
    ((status, reason),) = statuses(causal_linear, *inputs)
    assert status == "kept" and "KBAND_INTERPRET" in reason


def test_a_region_that_does_not_lift_is_kept_with_its_culprit(interpreted):
    def top_keys(q, k, v):
        scores = q @ k.mT
        least = scores.topk(4).values[..., -1:]
        return scores.masked_fill(scores < least, -torch.inf).softmax(-1) @ v

    inputs = small(causal_linear)
    ((status, reason),) = statuses(top_keys, *inputs)
    assert status == "kept" and "aten.topk" in reason and "least = scores.topk(4)" in reason
    assert_matches(compiled(top_keys)(*inputs), top_keys(*inputs))


def test_a_kernel_that_fails_the_gate_is_not_used_and_the_loss_is_cached(interpreted, monkeypatch):
    class Miscompiled(PairwiseSpace):
        def starts(self):
            return super().starts()[:1]

        def build(self, schedule):
            kernel = super().build(schedule)
            return type(kernel)(kernel.source.replace("0.25 *", "0.26 *"), kernel.launches)

    monkeypatch.setattr("torch_kband.lower.derive.derive", lambda region, card=None: Miscompiled(region))
    monkeypatch.delenv("KBAND_STRICT")
    inputs = small(causal_linear)
    for cached in (False, True):
        with pytest.warns(KbandWarning, match="failed the gate"):
            (region,) = torch_kband.explain(causal_linear, *inputs).regions
        assert (region.status, region.cached, region.source) == ("kept", cached, None)
    with pytest.warns(KbandWarning):
        assert torch.equal(compiled(causal_linear)(*inputs), causal_linear(*inputs))


def test_a_fault_warns_or_under_strict_raises(interpreted, monkeypatch):
    def no_worker(*_):
        raise GateError("the worker does not start")

    monkeypatch.setattr(searching, "search_region", no_worker)
    inputs = small(causal_linear)
    with pytest.raises(Exception, match="the worker does not start"):
        compiled(causal_linear)(*inputs)
    with pytest.warns(KbandWarning, match="the worker does not start"):
        assert torch.equal(compiled(causal_linear, options={"strict": False})(*inputs), causal_linear(*inputs))


def test_with_the_search_off_only_cached_kernels_are_used(interpreted, monkeypatch):
    statuses(causal_linear, *small(causal_linear))
    monkeypatch.setenv("KBAND_SEARCH", "off")
    monkeypatch.delenv("KBAND_STRICT")
    assert statuses(causal_linear, *small(causal_linear)) == [("replaced", "chunked")]
    with pytest.warns(KbandWarning, match="not in the cache"):
        assert statuses(causal_linear, *small(causal_linear, time=41))[0][0] == "kept"


def test_an_unusable_cache_folder_costs_one_warning(interpreted, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KBAND_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.delenv("KBAND_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert statuses(causal_linear, *small(causal_linear)) == [("replaced", "chunked")]
    assert ["cannot write" in str(x.message) for x in caught if x.category is KbandWarning] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"budget_seconds": "soon"}}, "budget_seconds"),
        ({"options": {"budgte_seconds": 1}}, "budgte_seconds"),
        ({"mode": "fastest"}, "max-autotune"),
    ],
)
def test_bad_settings_get_a_clear_error(arguments, message, interpreted):
    with pytest.raises(Exception, match=message):
        compiled(causal_linear, **arguments)(*small(causal_linear))


def test_every_stage_is_dumped(interpreted, tmp_path):
    compiled(forgetting, options={"dump_dir": tmp_path / "the dump"})(*small(forgetting))
    (folder,) = (tmp_path / "the dump").iterdir()
    files = {path.name: path.read_text() for path in folder.iterdir()}
    assert "aten.cumsum" in files["1-region.py"] and "exp(" in files["2-formula.txt"]
    assert "max over j" in files["3-sweeps.txt"] and "tl.dot" in files["4-kernel.py"]
    assert len(json.loads(files["5-plan.json"])["launches"]) == 2
    assert [trial["fault"] for trial in json.loads(files["search.json"])["trials"]] == [None]
    assert json.loads(files["6-report.json"])["status"] == "replaced"


@pytest.mark.parametrize("function", [scalar_gated, forgetting])
def test_values_that_arrive_after_compiling_on_zeros(function, interpreted):
    inputs, kernel = small(function, time=150, dtype=torch.bfloat16), compiled(function)
    kernel(*map(torch.zeros_like, inputs))
    for log_gate in (-20.0, -1e-4):
        inputs[3].fill_(log_gate)
        assert_matches(kernel(*inputs), truth_of(function, inputs), torch.bfloat16)


SCRIPT = """
    import sys, torch
    def attend(q, k, v):
        return ((q @ k.mT).tril() @ v).transpose(1, 2).sum(-1).cos()
    q = torch.randn(1, 2, 40, 16) / 4
    result = torch.compile(attend, backend="kband", options={"epilogue_fusion": False, "strict": True})(q, q, q)
    torch.testing.assert_close(result, attend(q, q, q), atol=1e-4, rtol=0)
    print(*(name in sys.modules for name in ("torch_kband.backend.splice", "torch_kband.measure.client", "sklearn")))
    print(any(name.startswith("region_") for name in dir(torch.ops.kband)))
"""


@pytest.mark.slow
def test_no_import_is_needed_and_a_second_process_searches_nothing(tmp_path):
    """With Inductor for the rest, from a script that has no main guard."""
    script = tmp_path / "my script.py"
    script.write_text(textwrap.dedent(SCRIPT))
    for searches in (True, False):
        done = subprocess.run(
            [sys.executable, script], env=os.environ | {"KBAND_INTERPRET": "1"}, capture_output=True, text=True
        )
        assert done.stdout.split() == ["True", str(searches), "False", "True"], done.stderr


@pytest.mark.slow
def test_ranks_that_start_together_search_once(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(textwrap.dedent(SCRIPT))
    environment = os.environ | {"KBAND_INTERPRET": "1", "KBAND_FALLBACK": "eager"}
    ranks = [
        subprocess.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True) for _ in range(8)
    ]
    answers = [rank.communicate()[0].split() for rank in ranks]
    assert sorted(answer[1] for answer in answers) == ["False"] * 7 + ["True"]
    assert all(answer[3] == "True" for answer in answers)


@pytest.mark.slow
def test_a_daemon_process_compiles_code_that_has_no_file():
    """Daemons may not use multiprocessing, and a notebook's cells are not on disk."""
    program = f"""if True:
        import multiprocessing, sys
        process = multiprocessing.get_context("fork").Process(target=exec, args=({textwrap.dedent(SCRIPT)!r}, {{}}))
        process.daemon = True
        process.start()
        process.join()
    """
    environment = os.environ | {"KBAND_INTERPRET": "1", "KBAND_FALLBACK": "eager"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True", "False", "True"], done.stderr


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="takes the whole card")
def test_on_a_nearly_full_gpu_the_model_still_runs(on_gpu, monkeypatch):
    monkeypatch.delenv("KBAND_STRICT")
    inputs = workloads.make_inputs(causal_linear, 1, 4, 1024, 64)
    truth = truth_of(causal_linear, inputs)
    causal_linear(*inputs)  # cuBLAS takes its workspace now
    filler = torch.empty(torch.cuda.mem_get_info()[0] - 2**28, dtype=torch.uint8, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KbandWarning)
        result = compiled(causal_linear)(*inputs)
    del filler
    torch.cuda.empty_cache()
    assert_matches(result, truth, torch.bfloat16)


@pytest.mark.gpu
def test_streams_graphs_and_late_values_on_a_gpu(on_gpu):
    inputs = workloads.make_inputs(forgetting, 2, 8, 1500, 64)
    function = compiled(forgetting)
    with torch.inference_mode():
        function(*map(torch.zeros_like, inputs))
    assert kband_calls(function, *inputs) == 1
    truth = truth_of(forgetting, inputs)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on another stream would run before its inputs are made
        result = function(*(x.clone() for x in inputs))
    side.synchronize()
    assert_matches(result, truth, torch.bfloat16)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*inputs)
    inputs[0].normal_()
    inputs[3].fill_(-20.0)
    graph.replay()
    assert_matches(result, truth_of(forgetting, inputs), torch.bfloat16)


@pytest.mark.gpu
def test_a_changing_mask_under_autocast_and_cuda_graphs(on_gpu):
    *qkv, allowed = formulas.draw_inputs(formulas.mask_input, 2, 8, 1500, 64, device="cuda")
    function = compiled(formulas.mask_input, mode="reduce-overhead")
    for mask in (allowed, allowed.mT.contiguous(), torch.ones_like(allowed), allowed):
        with torch.autocast("cuda", torch.bfloat16):
            result = function(*qkv, mask).clone()
        assert result.dtype == torch.bfloat16
        assert_matches(result, truth_of(formulas.mask_input, [*qkv, mask]), torch.bfloat16)
    assert any(name.startswith("region_") for name in dir(torch.ops.kband))
