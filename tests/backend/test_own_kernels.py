"""Custom ops that launch the user's own Triton kernels."""

import math
from contextlib import suppress

import pytest
import torch
import triton.language as tl

import torch_kband
from tests.backend import own_kernels as own
from torch_kband.backend import entry, pipeline, searching
from torch_kband.kernel.compiler import compile_kernel, named_target
from torch_kband.kernel.runner import Runner
from torch_kband.kernel.template import parse_template
from torch_kband.measure.client import Gate, GateError
from torch_kband.measure.protocol import ITS_OWN, Task, Verdict
from torch_kband.region.listing import listing
from torch_kband.region.stored import from_json

CPU = torch.device("cpu")
CASES = {
    "leaky": (own.leaky, own.leaky_formula, lambda: [torch.randn(7, 50)]),
    "with a bias": (
        lambda x, bias: own.leaky(x, mode="plain", bias=bias),
        lambda x, bias: (2 * x + bias).clamp(min=-0.5),
        lambda: [torch.randn(150), torch.randn(150)],
    ),
    "softmax": (
        own.later_softmax,
        lambda x: (x[:, 3:].softmax(1), x[:, 3:].amax(1)),
        lambda: [torch.randn(5, 40)],
    ),
    "scan": (own.scan, lambda x: x.cumsum(0), lambda: [torch.randn(300)]),
    "autotuned": (own.squares, lambda x: 1.5 + x.square().sum(), lambda: [torch.randn(192)]),
    "product": (own.product, lambda a, b: a @ b + 3, lambda: [torch.randn(20, 24), torch.randn(24, 40)]),
    "with a table": (
        own.shifted_blocks,
        lambda x, shifts: x + shifts.repeat_interleave(32),
        lambda: [torch.randn(96), torch.tensor([4, 0, 7])],
    ),
    "with flags": (
        own.flagged,
        lambda x: (2 * x, x.view(-1, 32).isnan().any(1).int()),
        lambda: [torch.randn(96)],
    ),
    "indexed": (own.picked, lambda x, places: -x[places], lambda: [torch.randn(90), torch.randperm(90)]),
}


@pytest.fixture
def seen(interpreted, monkeypatch):
    """The regions and the reports of a compile whose search returns the user's kernel at once."""
    regions, reports, replace_regions = [], [], entry.replace_regions

    def resolve(request, report, note):
        regions.append(request.region)
        return template_of(request.region).kernel()

    monkeypatch.setattr(pipeline, "resolve", resolve)
    monkeypatch.setattr(entry, "replace_regions", lambda job: reports.extend(replace_regions(job)) or [])
    return regions, reports


def compiled(function):
    return torch.compile(lambda *args: function(*args), backend="kband", dynamic=False)


def template_of(region):
    return parse_template(region.own_kernel.text, region)


def region_of(seen, function, *inputs):
    compiled(function)(*inputs)
    return seen[0][-1]


@pytest.mark.parametrize("name", CASES)
def test_every_value_of_every_block_knob_gives_the_ops_result(seen, name):
    function, formula, make = CASES[name]
    inputs = make()
    torch.testing.assert_close(compiled(function)(*inputs), formula(*inputs))
    [region] = seen[0]
    template, expected = template_of(region), formula(*inputs)
    knobs = {knob: values for knob, values in template.knobs.items() if not knob.startswith("WARPS")}
    names = {"autotuned": "CONFIG CONFIG_GROUP", "product": "BM_KNOB BN_KNOB"}
    names |= dict.fromkeys(["softmax", "indexed", "with a table", "with flags"], "")
    assert list(knobs) == names.get(name, "BLOCK_KNOB").split()
    for knob, value in ((knob, value) for knob, values in knobs.items() for value in values):
        torch.testing.assert_close(Runner(template.kernel({knob: value}), region, CPU)(*inputs), [expected])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_file_compiles_for_a_gpu(seen, name):
    function, _, make = CASES[name]
    region = region_of(seen, function, *make())
    assert all(x.cubin for x in compile_kernel(template_of(region).kernel(), region, named_target("sm_90")))


def test_configs_are_pruned_and_heuristics_follow_each(seen):
    region = region_of(seen, own.squares, torch.randn(192))
    settings = [{"CONFIG": n % 8, "CONFIG_GROUP": n // 8} for n in range(10)]
    launches = [template_of(region).kernel(setting).launches[-1] for setting in settings]
    assert [(x.arguments[-1], x.warps) for x in launches] == [(str(2**n), w) for n in (6, 5, 7, 8, 9) for w in (2, 4)]
    assert [x.function == launches[0].function for x in launches] == [True] * 4 + [False] * 6


def test_what_the_op_reads_is_not_frozen_in(seen, monkeypatch):
    function, x = compiled(own.leaky), torch.randn(70)
    function(x)
    function(x)
    monkeypatch.setitem(own.SETTINGS, "gain", 3.0)
    torch.testing.assert_close(function(x), own.leaky_formula(x, 3.0))
    monkeypatch.setattr(own, "FLOOR", tl.constexpr(0.25))
    torch.testing.assert_close(function(x), own.leaky_formula(x, 3.0, 0.25))
    assert len({region.key for region in seen[0]}) == len(seen[0]) == 3


def test_only_the_variables_of_the_environment_that_it_reads_matter(seen, monkeypatch):
    function, x = compiled(own.by_environment), torch.randn(70)
    function(x)
    monkeypatch.setenv("SOME_OTHER", "1")
    torch.testing.assert_close(function(x), own.leaky_formula(x))
    monkeypatch.setenv("OWN_GAIN", "3")
    torch.testing.assert_close(function(x), own.leaky_formula(x, 3.0))
    assert len(seen[0]) == 2


def test_what_changes_during_the_compile_counts_from_the_next_call(seen, monkeypatch):
    resolve = pipeline.resolve
    monkeypatch.setattr(pipeline, "resolve", lambda *args: monkeypatch.setitem(own.SETTINGS, "", 0) or resolve(*args))
    function, x = compiled(own.by_environment), torch.randn(70)
    torch.testing.assert_close(function(x), own.leaky_formula(x, 2.0))
    torch.testing.assert_close(function(x), own.leaky_formula(x, 4.0))


def test_under_inference_mode_and_between_other_calls(seen):
    x = torch.randn(4, 20)
    with torch.inference_mode():
        result = compiled(lambda x: own.leaky(own.leaky(x + 1)).sum(0))(x)
    torch.testing.assert_close(result, own.leaky_formula(own.leaky_formula(x + 1)).sum(0))
    assert [report.status for report in seen[1]] == ["replaced"] * 2


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (own.with_other_work, "beside its kernels it calls mul"),
        (own.reading_values, "reads the values of a tensor"),
        (own.returning_a_part, "a part of a tensor"),
        (own.by_offset, "uses storage_offset"),
        (own.in_clusters, "the option num_ctas"),
        (own.noise, "rand is not in the allowed part"),
        (lambda x: own.leaky(x.T), "beside its kernels it calls clone"),
        (lambda x: own.centred(x * torch.ones(1, requires_grad=True)), "needs gradients"),
    ],
)
def test_anything_else_stays_closed(seen, function, words):
    with suppress(RuntimeError):  # without a GPU, the op itself cannot launch
        compiled(function)(torch.randn(4, 16))
    [report] = seen[1]
    assert (report.status, seen[0]) == ("kept", []) and words in report.reason


def test_no_stored_region_can_hold_a_kernel(seen):
    region = region_of(seen, own.scan, torch.randn(300))
    assert "def _block_scans" in listing(region)
    step = {"operator": region.steps[0].name, "arguments": [], "results": []}
    with pytest.raises(ValueError, match="not a functional ATen operator"):
        from_json({"format": 1, "inputs": [], "steps": [step]})


def test_a_gain_within_noise_is_no_win():
    assert [Verdict(None, 0.0, time, 1.0, ITS_OWN).wins for time in (0.9, 0.97, 1.0)] == [True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shape", "right", "wrong", "words"),
    [
        (own.centred, (4, 32), 32, (16, 64), "fresh inputs"),
        (own.log_sums, (24, 60), 64, (16,), "minus infinity"),
        (own.scan, (300,), 256, (), ""),
    ],
)
def test_the_gate_refuses_block_sizes_that_change_the_result(seen, function, shape, right, wrong, words):
    x = torch.randn(shape)
    region = region_of(seen, function, x)
    with Gate(Task(region, CPU, [x])) as gate:
        faults = [gate.verdict(template_of(region).kernel({"BLOCK_KNOB": n}), True).fault for n in (right, *wrong)]
    assert faults[0] is None and all(words in fault for fault in faults[1:])


@pytest.mark.slow
def test_a_norm_over_two_long_rows_is_refused_though_noise_hides_it(seen):
    x = torch.randn(2, 8192).bfloat16()
    x /= x.square().mean(1, keepdim=True).sqrt()
    region = region_of(seen, own.normed, x)
    kernel = template_of(region).kernel({"BLOCK_KNOB": 16384})
    with Gate(Task(region, CPU, [x])) as gate:
        assert gate.verdict(kernel).fault is None
        assert "from place to place" in gate.verdict(kernel, written=True).fault


@pytest.mark.slow
def test_a_kernel_that_writes_its_input_is_no_truth(seen):
    x = torch.randn(4, 16)
    with pytest.raises(Exception, match="in0"):
        compiled(own.overwriting)(x)
    with pytest.raises(GateError, match="own kernel fails"), Gate(Task(seen[0][0], CPU, [x])) as gate:
        gate.check(template_of(seen[0][0]).kernel())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["leaky", "softmax", "indexed"])
def test_through_the_search_and_then_from_the_cache(interpreted, monkeypatch, tmp_path, name):
    monkeypatch.setenv("KBAND_DUMP_DIR", str(tmp_path / "dump"))
    function, formula, make = CASES[name]
    inputs = make()
    [first] = torch_kband.explain(lambda *args: function(*args), *inputs).regions
    monkeypatch.setenv("KBAND_SEARCH", "0")
    torch.testing.assert_close(compiled(function)(*inputs), formula(*inputs))
    assert (first.status, first.cached) == ("replaced", False)


@pytest.fixture
def timed(interpreted, monkeypatch):
    """The gate's own race, with a made-up clock in place of the examiner."""

    class Clock:
        def ask(self, request, kernel, *rest):
            return {"error": 0.0, "milliseconds": self.milliseconds(kernel)}

        def ready_by(self, deadline):
            return True

    class TimedGate(Gate):
        def _start(self, stack):
            self._on_gpu, self._examiner, self._scratch_limit = True, clock, math.inf

    clock = Clock()
    monkeypatch.setattr(searching, "Gate", TimedGate)
    return clock


def explained(function, x):
    with suppress(RuntimeError):  # without a GPU, an op that stays cannot launch
        return entry.explain_call(lambda x: function(x), [x], {}).regions[0]


@pytest.mark.slow
def test_a_poor_block_is_tuned_without_an_llm(timed):
    timed.milliseconds = lambda kernel: 1 + abs(math.log2(int(kernel.launches[0].arguments[-1])) - 9)
    report = explained(own.leaky, torch.randn(3000))
    assert (report.status, report.schedule["BLOCK_KNOB"]) == ("replaced", 512)
    assert (report.milliseconds, report.baseline_milliseconds, report.baseline) == (1, 5, ITS_OWN)


def test_the_best_of_the_users_configs_is_the_one_to_beat_and_the_loss_is_cached(timed, monkeypatch):
    def milliseconds(kernel):
        launch = kernel.launches[-1]
        return 3 if launch.arguments[-1] != "512" else 0.97 if launch.warps == 8 else 1

    reports, replace_regions, timed.milliseconds = [], entry.replace_regions, milliseconds
    monkeypatch.setattr(entry, "replace_regions", lambda job: reports.extend(replace_regions(job)) or [])
    for _ in range(2):
        explained(own.squares, torch.randn(1000))
    assert [(x.status, x.cached, x.baseline_milliseconds) for x in reports] == [("kept", False, 1), ("kept", True, 1)]
    assert "may be noise" in reports[0].reason


def test_an_llm_gets_the_users_kernel_to_rewrite(timed, monkeypatch, tmp_path):
    monkeypatch.setenv("KBAND_LLM_EXCHANGES", str(tmp_path / "asked"))
    timed.milliseconds = lambda kernel: 1 + 1 / int(kernel.launches[0].arguments[-1])
    explained(own.leaky, torch.randn(300))
    prompts = [path.read_text() for path in (tmp_path / "asked").rglob("rewrite*.prompt.md")]
    assert prompts and all("def _leaky" in text.partition("# The current kernel")[2] for text in prompts)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["with a bias", "softmax", "product"])
def test_the_file_gives_what_the_users_own_launch_does(seen, monkeypatch, name):
    monkeypatch.setattr(pipeline, "MIN_ELEMENTS", 0)
    function, _, make = CASES[name]
    inputs = [x.cuda() for x in make()]
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
    assert len(seen[0]) == 1


@pytest.mark.gpu
def test_a_badly_tuned_kernel_is_replaced_by_a_tuned_relative(on_gpu, monkeypatch):
    monkeypatch.setenv("KBAND_BUDGET_SECONDS", "15")
    x = torch.randn(2**24, device="cuda")
    [report] = torch_kband.explain(lambda x: own.leaky(x), x).regions
    assert (report.status, report.baseline) == ("replaced", ITS_OWN), report.reason
    assert report.schedule["BLOCK_KNOB"] > 32
    torch.testing.assert_close(compiled(own.leaky)(x), own.leaky(x))
