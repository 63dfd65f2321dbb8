"""`kband bench`."""

from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from torch_kband.cli.output import (
    CHECK_FAILED,
    AsJson,
    check_mode,
    expanded,
    fail,
    print_json,
    print_lines,
    print_table,
    settings,
)
from torch_kband.cli.precompile import INTERRUPTED, Mode
from torch_kband.offline.bench.rows import BASELINES, THRESHOLDS, Row, summary
from torch_kband.offline.bench.run import Options, bench_file, files_in
from torch_kband.offline.sizes import BadInput
from torch_kband.search.text import printable

EXIT_CODES = "Exit codes: 0 every file is correct, 1 one is not, 2 bad input, 130 interrupted."
_FILES = ".py files with Model, get_inputs() and get_init_inputs(), or folders of them. They are run."
_CONTENDERS = (*BASELINES, "kband")


class Dtype(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def bench(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help=_FILES)],
    mode: Mode = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Cast the floating weights and inputs to this.")] = None,
    draws: Annotated[int, typer.Option(min=1, help="Seeded inputs to check on.")] = Options.draws,
    timeout: Annotated[int, typer.Option(min=1, max=10**9, help="Seconds for one file.")] = int(Options.seconds),
    as_json: AsJson = False,
) -> None:
    """Check kband against eager on each file, and time it beside eager and Inductor."""
    try:
        files = files_in([expanded(path) for path in paths])
    except BadInput as error:
        fail(str(error))
    rows, is_cut_short = list[Row](), False
    try:
        device, card = _device(mode)
        options = Options(device, mode, dtype and dtype.value, draws, timeout)
        for number, file in enumerate(files, 1):
            print_lines([f"kband: running {file} (file {number} of {len(files)})"], err=True)
            rows.append(bench_file(file, options))
    except KeyboardInterrupt:
        is_cut_short = True
    if rows and as_json:
        facts = {"card": card, "timed": card is not None, "mode": mode or "default", "dtype": options.dtype}
        print_json(facts | {"files": [row.to_dict() for row in rows], "summary": summary(rows)})
    elif rows:
        _print_rows(rows, is_timed=card is not None)
        print_lines(_summary_lines(summary(rows), card, mode))
    if is_cut_short:
        fail(f"interrupted after {len(rows)} of {len(files)} files", INTERRUPTED)
    raise typer.Exit(0 if all(row.correct for row in rows) else CHECK_FAILED)


def _device(mode: str | None) -> tuple[str, str | None]:
    """Its type, and the card's name."""
    import torch  # `kband --help` does not wait for it

    check_mode(mode)
    if settings().interpret:
        return "cpu", None
    if not torch.cuda.is_available():
        fail("torch sees no GPU to time on. KBAND_INTERPRET=1 checks correctness on the CPU")
    return "cuda", torch.cuda.get_device_name()


def _print_rows(rows: Sequence[Row], is_timed: bool) -> None:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    def cells(row: Row) -> list[str]:
        regions = "" if row.regions is None else f"{row.replaced} of {len(row.regions)}"
        times = [figure(row.milliseconds.get(name), "{:.4g}") for name in _CONTENDERS]
        times += [figure(row.speedup(name), "{:.2f}") for name in BASELINES]
        first = [row.file, "yes" if row.correct else "no", figure(row.error, "{:.1e}"), regions]
        return [printable(cell) for cell in (*first, *(times if is_timed else ()), row.note or "")]

    timed = [*(f"{name} ms" for name in _CONTENDERS), *(f"x {name}" for name in BASELINES)] if is_timed else []
    print_table(["file", "correct", "error", "replaced", *timed, "note"], map(cells, rows))


def _summary_lines(found: dict[str, Any], card: str | None, mode: str | None) -> Iterator[str]:
    yield f"\nCorrect: {found['correct']} of {found['files']} ({found['share_correct']:.0%})"
    if card is None:
        yield "Nothing was timed: under KBAND_INTERPRET=1 everything runs on the CPU."
        return
    for baseline, figures in found["against"].items():
        if figures is None:
            yield f"Against {baseline}: no file was timed"
            continue
        shares = ", ".join(f"{name} {figures[name]:.0%}" for name in THRESHOLDS)
        mean = f"geometric mean {figures['geometric_mean']:.2f}x over {figures['timed']} of {found['files']} files"
        yield f"Against {baseline}: {shares}, {mean}"
    yield f"GPU time on {card}, in the {mode or 'default'} mode."
