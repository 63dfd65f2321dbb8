"""`explain` and `precompile`, given what `torch.compile` has made."""

import copy

import pytest
import torch

import torch_kband
from torch_kband.backend import dynamo, entry
from torch_kband.backend.report import RegionReport

pytestmark = [
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.parametrize("report_on", [torch_kband.explain, torch_kband.precompile]),
]


class Sine(torch.nn.Module):
    def forward(self, x):
        return x.sin()


def a_function(**given):
    return torch.compile(lambda x: x.sin(), **given)


def a_whole_graph(**given):
    return a_function(fullgraph=True, **given)


def a_module(**given):
    return torch.compile(Sine(), **given)


def a_copied_container(**given):
    return copy.deepcopy(torch.compile(torch.nn.Sequential(Sine()), **given))


def a_module_in_place(**given):
    (model := Sine()).compile(**given)
    return model


def a_replaced_forward(**given):
    model = Sine()
    model.forward = torch.compile(model.forward, **given)
    return model


def a_decorated_forward(**given):
    class Decorated(torch.nn.Module):
        @torch.compile(**given)
        def forward(self, x):
            return x.sin()

    return Decorated()


def a_method(**given):
    return a_decorated_forward(**given).forward


MODULES = [a_module, a_module_in_place, a_replaced_forward, a_decorated_forward]


@pytest.fixture
def jobs(monkeypatch):
    """Each graph that is compiled gets one line in the report."""
    monkeypatch.setattr(entry, "replace_regions", lambda job: found.append(job) or [RegionReport("a graph")])
    found = []
    return found


@pytest.mark.parametrize("make", [a_function, a_whole_graph, a_copied_container, a_method, *MODULES])
def test_the_mode_is_taken(report_on, make, jobs):
    compiled, x = make(backend="kband", mode="max-autotune"), torch.randn(4)
    assert torch.equal(compiled(x), x.sin())
    assert [region.line for region in report_on(compiled, x).regions] == ["a graph"]
    own, reported = jobs
    assert reported.settings == own.settings and reported.settings.thorough
    assert reported.inductor_options == own.inductor_options
    assert torch.equal(compiled(x), x.sin())


@pytest.mark.parametrize("make", MODULES)
def test_a_modules_hooks_run(report_on, make, jobs):
    compiled = make(backend="kband")
    getattr(compiled, "_orig_mod", compiled).register_forward_pre_hook(lambda _, args: args[0].double())
    assert len(report_on(compiled, torch.randn(4)).regions) == len(jobs)
    [sine] = [node for job in jobs for node in job.module.graph.nodes if node.target == "sin"]
    assert dynamo.example(sine).dtype == torch.float64


def test_options_are_taken(report_on, jobs, tmp_path):
    options = {"cache_dir": tmp_path / "own", "budget_seconds": 7, "triton.cudagraphs": True, "search": False}
    report_on(a_module(backend="kband", options=options), torch.randn(4))
    [job] = jobs
    assert (job.settings.cache_dir, job.settings.budget_seconds) == (tmp_path / "own", 7)
    assert job.inductor_options == {"triton.cudagraphs": True}
    assert job.settings.search == (report_on is torch_kband.precompile) and options["search"] is False
    assert not (tmp_path / "kband cache").exists()


@pytest.mark.parametrize("dynamic", [None, False, True])
def test_sizes_are_as_dynamic_as_in_its_first_call(report_on, dynamic, jobs):
    report_on(a_function(backend="kband", dynamic=dynamic), torch.randn(4))
    assert any(map(dynamo.is_symbolic, jobs[0].module.graph.nodes)) == bool(dynamic)


@pytest.mark.parametrize("backend", ["inductor", "eager"])
@pytest.mark.parametrize("make", [a_function, a_module_in_place, a_method])
def test_another_backends_mode_is_not_taken(report_on, make, backend, jobs):
    assert len(report_on(make(backend=backend, mode="max-autotune"), torch.randn(4)).regions) == 1
    assert [job.settings.thorough for job in jobs] == [False]


def test_a_bad_option_is_reported_as_itself(report_on):
    with pytest.raises(ValueError, match="option 'fallback' must be inductor or eager"):
        report_on(a_function(backend="kband", options={"fallback": "xla"}), torch.randn(4))
