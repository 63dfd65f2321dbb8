"""Who runs a workload: eager, Inductor, kband, and each expert kernel that computes the same function."""

import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks import fla_operators, flex, liger, sdpa
from benchmarks.cases import GROUP_OF, MODES, Case
from benchmarks.gradients import Step, as_leaves, through

KINDS = ("eager", "inductor", "expert", "kband")


@dataclass(frozen=True)
class Entrant:
    call: Callable[[], Any]
    to_workload_layout: Callable[[Any], Any] = lambda result: result


def kind_of(contender: str) -> str:
    return contender if contender in KINDS else "expert"


def contenders_of(workload: str, kinds: Collection[str]) -> list[str]:
    """kband comes first, so that any search ends before the others take memory."""
    family = fla_operators.FAMILIES.get(workload)
    experts = [*(family.operators if family else ()), *(["flex_attention"] if workload in flex.BUILDERS else [])]
    experts += [liger.NAME] if workload == liger.WORKLOAD else []
    experts += list(sdpa.BACKENDS) if workload == sdpa.WORKLOAD else []
    return [name for name in ("kband", "eager", "inductor", *experts) if kind_of(name) in kinds]


def reason_to_skip(workload: str, contender: str, device: str, compile_loops: bool) -> str | None:
    if contender == "inductor" and GROUP_OF[workload] == "recurrence" and not compile_loops:
        return "compiling an unrolled token loop takes many minutes; pass --compile-loops"
    if kind_of(contender) != "expert":
        return None
    if device != "cuda":
        return "needs a GPU"
    if contender in ("flex_attention", *sdpa.BACKENDS):
        return None
    module, package = ("liger_kernel", "liger-kernel") if contender == liger.NAME else ("fla", "fla-core")
    return None if importlib.util.find_spec(module) else f"{package} is not installed"


def _for_kband(case: Case) -> Callable[..., Any]:
    import torch_kband  # Here, because the import is part of the first call's time.

    return torch_kband.op(case.fn) if case.is_loop else case.fn


def enter(case: Case, contender: str) -> Entrant:
    """Does the set-up that is not timed. Compilation waits for the first call."""
    inputs = _with_gradients(case, case.inputs)
    if contender == "eager":
        call = partial(case.fn, *inputs)
    elif contender in ("inductor", "kband"):
        fn = _for_kband(case) if contender == "kband" else case.fn
        call = partial(torch.compile(fn, backend=contender, dynamic=False, mode=MODES[case.size.mode]), *inputs)
    elif contender == "flex_attention":
        call = flex.BUILDERS[case.name](partial(torch.compile, dynamic=False, fullgraph=True), *inputs)
    elif contender in sdpa.BACKENDS:
        call = partial(sdpa.causal_attention, contender, *inputs)
    elif contender == liger.NAME:
        call = liger.bind(*inputs)
    else:
        return _enter_fla(case, contender)
    return Entrant(Step(call, inputs) if case.size.backward else call)


def _with_gradients(case: Case, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return as_leaves(tensors) if case.size.backward else list(tensors)


def _enter_fla(case: Case, operator: str) -> Entrant:
    family, view = fla_operators.FAMILIES[case.name], fla_operators.workload_layout
    arguments = _with_gradients(case, family.arrange(*case.inputs))
    call = family.bind(operator, arguments)
    if case.size.backward:
        step = Step(lambda: fla_operators.first_output(call()), arguments, view)
        return Entrant(step, partial(through, family.arrange, case.inputs))
    return Entrant(call, view)


def explain_regions(case: Case) -> list[dict[str, Any]]:
    with torch.set_grad_enabled(case.size.backward):
        return regions_of(_for_kband(case), _with_gradients(case, case.inputs), {}, MODES[case.size.mode])


def regions_of(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], mode: str | None = None
) -> list[dict[str, Any]]:
    """Compiles with kband and calls once."""
    from torch_kband.backend.entry import explain_call  # `explain` takes no mode

    fields = ("status", "lowering", "schedule", "reason", "line", "error", "cached", "trials", "seconds")
    fields += ("milliseconds", "baseline_milliseconds", "backward")
    report = explain_call(fn, args, kwargs, mode)
    return [{name: region.get(name) for name in fields} for region in report.to_dict()["regions"]]
