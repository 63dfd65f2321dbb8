"""`kband precompile` and `kband explain`."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torch_kband import files
from torch_kband.cli.output import (
    CHECK_FAILED,
    AsJson,
    check_mode,
    expanded,
    fail,
    print_json,
    print_lines,
    printing_to_stderr,
    settings,
)

if TYPE_CHECKING:  # `kband --help` does not wait for torch
    from torch_kband.backend.report import Report
    from torch_kband.offline.file_calls import FileCalls

INTERRUPTED = 130
EXIT_CODES = "Exit codes: 0 done, 1 a call or a region met a fault, 2 bad input, 130 interrupted."
_FILE = "A .py file with Model, get_inputs() and get_init_inputs(), or a .pt2 file from torch.export. It is run."

Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=VALUES",
        help="Such as seq_len=512,1024 for a kernel each, or seq_len=128..4096 for one kernel for all. NAME is a "
        "global of the .py file, or INPUT:DIMENSION of the .pt2 file. May be repeated.",
    ),
]
Train = Annotated[bool, typer.Option("--train", help="In training mode and with gradients, so with backward kernels.")]
Mode = Annotated[str | None, typer.Option(help="torch.compile's mode, such as max-autotune.")]


def precompile(
    file: Annotated[Path, typer.Argument(help=f"{_FILE} Or captured regions: a folder, or one .json file.")],
    sizes: Sizes = None,
    train: Train = False,
    mode: Mode = None,
    capture: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Only write the regions there. This needs no GPU.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="CARD", help="Such as h100 or sm_90. Where there is none, kernels are compiled but not measured."
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Search on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Search a model's regions on all local GPUs, and fill the cache. If it is stopped, the same command resumes."""
    folder, file = capture or settings().capture_dir, expanded(file)
    is_captured = os.path.isdir(file) or file.suffix.lower() == ".json"
    if is_captured and (sizes or train or mode or capture):
        fail("--size, --train, --mode and --capture are for a model's file; captured regions have theirs already")
    if folder and not is_captured and (target is not None or ray is not None):
        fail("a capture searches nothing; give --target or --ray when you precompile its folder")

    def work(problems: list[str]) -> "Report":
        from torch_kband.backend.report import Report
        from torch_kband.cache.captured import read_captured
        from torch_kband.offline import cluster, run, targets

        card, address = None if target is None else targets.target_named(target), ray and ray.strip()
        if address is not None:
            cluster.check_address(address)
        if folder and not is_captured:
            return run.capture(_calls(file, sizes, train, mode, problems), expanded(folder).absolute(), mode)
        run.check_cache()
        started = time.time()
        if is_captured:
            regions = read_captured(file) or fail(f"{file} holds no captured region")
            report = run.with_shipped(Report(run.search_regions(regions, card, address)))
        elif card or address:
            report = run.precompile_elsewhere(_calls(file, sizes, train, mode, problems), mode, card, address)
        else:
            calls = _calls(file, sizes, train, mode, problems)
            if calls.device.type == "cpu" and not settings().interpret:
                fail("torch sees no GPU to search on. Use --capture, --target or --ray, or KBAND_INTERPRET=1")
            report = run.precompile_here(calls, mode)
        problems += run.unstored(report, started)
        return report

    _finish(work, as_json)


def explain(
    file: Annotated[Path, typer.Argument(help=_FILE)],
    sizes: Sizes = None,
    train: Train = False,
    mode: Mode = None,
    html: Annotated[
        Path | None, typer.Option(metavar="PAGE", help="Also write the report as one web page, with code and charts.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model as torch.compile would under the KBAND_* variables, and say what became of each region."""
    chosen, file = settings(), expanded(file)
    page = html and _page_path(html, file)

    def work(problems: list[str]) -> "Report":
        from torch_kband.backend.evidence import Evidence, collecting

        calls = _calls(file, sizes, train, mode, problems)
        if calls.device.type == "cpu" and not (chosen.search or chosen.takes_cpu_tensors):
            fail("torch sees no GPU, so nothing would be looked up in the cache or the bundles")
        with collecting(evidence := Evidence() if page else None):
            report = calls(lambda call: call.report(mode))
        if page and evidence:
            from torch_kband.page.content import page_of
            from torch_kband.page.render import render

            try:
                files.write_output(page, render(page_of(file.name, report, evidence, calls.device, problems)))
            except OSError as error:
                problems.append(f"{page} cannot be written ({error.strerror})")
            else:
                print_lines([f"kband: wrote {page}"], err=True)
        return report

    _finish(work, as_json)


def _page_path(path: Path, model: Path) -> Path:
    """Checked first, since the searches may take minutes."""
    page = expanded(path).absolute()
    if os.path.isdir(page):
        fail(f"{path} is a folder; name the page's file")
    if not os.path.isdir(page.parent):
        fail(f"{path} cannot be written: its folder does not exist")
    if os.path.realpath(page) == os.path.realpath(model):
        fail(f"{path} is the model's file; give the page another name")
    return page


def _calls(file: Path, sizes: Sequence[str] | None, train: bool, mode: str | None, problems: list[str]) -> "FileCalls":
    from torch_kband.offline.file_calls import FileCalls

    check_mode(mode)
    return FileCalls(file, sizes or (), train, problems)


def _finish(work: Callable[[list[str]], "Report"], as_json: bool) -> None:
    problems: list[str] = []
    try:
        from torch_kband.backend.report import Cause, passes_of
        from torch_kband.cache.captured import CaptureError
        from torch_kband.cache.store import CacheError
        from torch_kband.offline.sizes import BadInput

        try:
            with printing_to_stderr():  # what the model prints is no part of the report
                report = work(problems)
        except (BadInput, CaptureError, CacheError) as error:
            fail(str(error))
    except KeyboardInterrupt:
        fail("interrupted. Finished searches are in the cache, and the same command resumes", INTERRUPTED)
    if as_json:
        print_json(report.to_dict() | {"problems": problems})
    else:
        print_lines(repr(report).splitlines() if report.regions or not problems else ())
        print_lines((f"kband: {problem}" for problem in problems), err=True)
    faults = tuple(cause.value for cause in (Cause.FAULT, Cause.FAILED_GATE, Cause.NOT_CACHED))
    has_fault = any((x.reason or "").startswith(faults) for x in passes_of(report))
    raise typer.Exit(CHECK_FAILED if problems or has_fault else 0)
