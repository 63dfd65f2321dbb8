"""What `torch.compile(backend="kband")` and `explain` call."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from torch_kband.backend import dynamo
from torch_kband.backend.adopt.advice import advice_for
from torch_kband.backend.inductor import compile_rest, inductor_options
from torch_kband.backend.ledger import Job
from torch_kband.backend.ops import bodies
from torch_kband.backend.pipeline import replace_regions
from torch_kband.backend.report import Report
from torch_kband.settings import read_settings
from torch_kband.warning import KbandWarning


def kband(
    module: GraphModule,
    arguments: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,  # a label for debugging tools, which newer versions of torch pass on
) -> Callable[..., Any]:
    return _compile(module, arguments, mode, options, report=None)


def _compile(
    module: GraphModule,
    arguments: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    report: Report | None,
    is_throwaway: bool = False,
) -> Callable[..., Any]:
    settings, others = read_settings(mode, options)
    job = Job(module, arguments, settings, inductor_options(mode, others), is_throwaway)
    on_gpu = any(dynamo.is_tensor(node) and dynamo.example(node).is_cuda for node in module.graph.nodes)
    is_active = on_gpu or settings.takes_cpu_tensors or report is not None
    advice = advice_for(module) if is_active else []
    for sentence in advice if report is None else ():
        warnings.warn(f"kband: {sentence}", KbandWarning, stacklevel=1)
    regions = replace_regions(job) if is_active else []
    regions = bodies.take_declined() + regions
    rest = module.forward if settings.fallback == "eager" else compile_rest(module, arguments, job.inductor_options)
    if report is not None:  # only now, because Inductor can make Dynamo start the frame again
        report.regions += regions
        report.advice = list(dict.fromkeys(report.advice + advice))
    return rest


def compile_of(fn: Callable[..., Any]) -> dynamo.Compile:
    """How `fn` was compiled with kband. The defaults if it was not."""
    found = dynamo.uncompiled(fn)[1]
    return found if found and found.backend is kband else dynamo.Compile()


def explain_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    is_throwaway: bool = False,
    dynamic: bool = False,
) -> Report:
    read_settings(mode, options)  # a bad setting is reported as itself, not as a failed compile
    report, compiled, plain = Report(), set[CodeType](), dynamo.uncompiled(fn)[0]

    def backend(module: GraphModule, arguments: Sequence[Any], **_: Any) -> Callable[..., Any]:
        compiled.add(dynamo.code_being_compiled())
        return _compile(module, arguments, mode, options, report, is_throwaway)

    bodies.take_declined()  # of earlier compiles
    try:
        with torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
            # Sizes that are marked dynamic stay so. Marked functions read the options while Dynamo traces them.
            torch.compile(plain, backend=backend, dynamic=dynamic, options=options)(*args, **kwargs)
    finally:
        for code in compiled:
            dynamo.forget(code)
    report.regions += bodies.take_declined()  # in frames that made no graph
    return report
