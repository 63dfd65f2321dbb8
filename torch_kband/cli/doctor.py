"""`kband doctor`: whether this machine and these settings let kband do its work."""

import math
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Literal

import typer

from torch_kband.cache import upkeep
from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.bundles.locations import open_bundle
from torch_kband.cache.entry import current_release
from torch_kband.cache.fingerprint import TRITON_DISTRIBUTIONS, Fingerprint, fingerprint, installed_version
from torch_kband.cache.store import Store
from torch_kband.cli import cache_views
from torch_kband.cli.output import CHECK_FAILED, AsJson, print_json, print_table, settings
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.search.text import printable
from torch_kband.settings import Settings

ENDPOINT_SECONDS = 30.0
_ENDPOINT_TOKENS = 2000
_LEAST_VERSIONS = {"torch": (2, 11), "Triton": (3, 6)}
_SOURCE = """import triton
import triton.language as tl


@triton.jit
def negate(x, y):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + at, -tl.load(x + at))
"""


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str


def doctor(as_json: AsJson = False) -> None:
    """Check the versions, GPU, profiler, cache and bundles. Exits with 1 if a check fails.

    If KBAND_LLM_MODEL is set, the endpoint gets one short request, with no code in it.
    """
    chosen = settings()
    checks = {"versions": _versions, "gpu": _gpu, "cache": _cache, "bundle": _bundles, "endpoint": _endpoint}
    findings = [finding for name, check in checks.items() for finding in _run(name, check, chosen)]
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        rows = ((x.check, x.status, printable(x.detail)) for x in findings)
        print_table(["check", "status", "detail"], rows, whole=["check", "status"])
    raise typer.Exit(CHECK_FAILED if any(finding.status == "failed" for finding in findings) else 0)


def _run(name: str, check: Callable[[Settings], Iterator[Finding]], chosen: Settings) -> Iterator[Finding]:
    try:
        yield from check(chosen)
    except Exception as error:  # a broken installation can raise anything, and the other checks still help
        yield Finding(name, "failed", f"{type(error).__name__}: {error}")


def _versions(chosen: Settings) -> Iterator[Finding]:
    found = {"torch": installed_version("torch"), "Triton": installed_version(*TRITON_DISTRIBUTIONS)}
    old = [
        f"{name} {least[0]}.{least[1]} or newer is needed"
        for name, least in _LEAST_VERSIONS.items()
        if tuple(int(part) for part in found[name].split(".")[:2] if part.isdigit()) < least
    ]
    every = {"kband": current_release(), "Python": platform.python_version(), **found}
    listed = ", ".join(f"{name} {version}" for name, version in every.items())
    yield Finding("versions", "failed" if old else "ok", "; ".join([listed, *old]))


def _gpu(chosen: Settings) -> Iterator[Finding]:
    import torch

    for number, here in enumerate(gpus := _gpus()):
        yield Finding("gpu", "ok", f"cuda:{number} is {here.card}, capability {here.capability}, driver {here.driver}")
    if not gpus:
        why = "torch sees no GPU" if torch.version.cuda or torch.version.hip else "this torch was built without CUDA"
        outcome = "KBAND_INTERPRET runs kernels on the CPU" if chosen.interpret else "kband leaves all to Inductor"
        yield Finding("gpu", "warning" if chosen.interpret else "failed", f"{why}, so {outcome}")
    if gpus or chosen.interpret:
        yield from _kernel(chosen, "cuda" if gpus else "cpu")
    else:
        yield Finding("profiler", "skipped", "it needs a GPU")


def _kernel(chosen: Settings, device: str) -> Iterator[Finding]:
    """By the same workers, compiler and profiler as in a search."""
    import torch

    from torch_kband.measure.client import Gate
    from torch_kband.measure.protocol import Task
    from torch_kband.region.trace import trace_region

    x, kernel = torch.randn(1 << 12, device=device), Kernel(_SOURCE, (Launch("negate", ("16",), ("in0", "out0")),))
    with Gate(Task(trace_region(torch.neg, [x]), x.device, [x]), workers=1) as gate:
        [trial] = gate.trials([kernel], math.inf)
        fault = trial.fault if trial else "it was not reached"
        yield Finding("kernel", "failed" if fault else "ok", fault or f"a test kernel passed its check on {x.device}")
        if fault or device == "cpu" or not chosen.profiler:
            yield Finding(
                "profiler", "skipped", "it needs a working GPU" if chosen.profiler else "KBAND_PROFILER is off"
            )
        else:
            yield _profiler(gate.profile([kernel]) != [None])


def _profiler(works: bool) -> Finding:
    from torch_kband.measure.profiler import find_program

    if program := find_program():
        why = f"{program} gives no counters, which a driver may keep for administrators"
    else:
        why = "Nsight Compute (ncu) is neither on PATH nor in CUDA_HOME"
    detail = f"{program} gives counters" if works else f"{why}; searches use the roofline estimate"
    return Finding("profiler", "ok" if works else "warning", detail)


def _cache(chosen: Settings) -> Iterator[Finding]:
    found, folder = upkeep.survey(chosen.cache_dir), Store(chosen.cache_dir).folder
    yield Finding("cache", "ok", f"{chosen.cache_dir} holds {cache_views.tally(cache_views.counts(found.records))}")
    if found.problems:
        yield Finding("cache", "failed", f"problems: {len(found.problems)}. The first: {found.problems[0]}")
    try:
        with tempfile.TemporaryFile(dir=next(x for x in (folder, *folder.parents) if x.exists()), buffering=0) as probe:
            probe.write(bytes(1 << 16))
    except OSError as error:
        detail = f"it cannot be written ({error.strerror}), so no result is kept"
        yield Finding("cache", "failed" if chosen.search else "warning", detail)


def _bundles(chosen: Settings) -> Iterator[Finding]:
    for location in chosen.bundles:
        try:
            records = (bundle := open_bundle(location, chosen.bundle_keys)).all()
        except BundleError as error:
            yield Finding("bundle", "failed", str(error))
            continue
        gpus = _gpus() or ([_interpreter()] if chosen.interpret else [])
        # The precision flags are the model's to set.
        theirs = [replace(one.fingerprint, precision=gpus[0].precision) for one in records if gpus]
        exact, like = sum(x in gpus for x in theirs), sum(any(map(x.is_like, gpus)) for x in theirs)
        detail = f"{bundle.name} holds {cache_views.tally(cache_views.counts(records))}. Of {len(records)} records, "
        detail += f"{exact} fit this machine as they are, and {like - exact} after verification"
        yield Finding("bundle", "ok" if like else "warning", detail)


def _endpoint(chosen: Settings) -> Iterator[Finding]:
    if chosen.llm_model is None:
        yield Finding("endpoint", "skipped", "KBAND_LLM_MODEL is not set, so nothing is sent anywhere")
        return
    from torch_kband.search.llm.messages import Question
    from torch_kband.search.llm.model import Model

    brief = replace(chosen, llm_exchanges=None, budget_tokens=_ENDPOINT_TOKENS, budget_dollars=None)
    with Model(brief, "", time.monotonic() + ENDPOINT_SECONDS) as model:
        answer = model.ask(Question("check", None, None, 0, "Reply with the one word: ready")).result()
    if answer is None:
        yield Finding("endpoint", "failed", model.trouble or "it gave no answer")
    else:
        yield Finding("endpoint", "ok", f"{chosen.llm_model} answered")


def _gpus() -> list[Fingerprint]:
    import torch

    return [fingerprint(torch.device("cuda", number)) for number in range(torch.cuda.device_count())]


def _interpreter() -> Fingerprint:
    import torch

    return fingerprint(torch.device("cpu"))
