"""`kband region`: play the LLM's part for a region that a compile has met."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torch_kband import files
from torch_kband.cli.output import CHECK_FAILED, AsJson, fail, print_json, print_table, settings
from torch_kband.search.text import printable

if TYPE_CHECKING:  # they import torch, which `--help` should not wait for
    from torch_kband.backend.by_hand import Bench, Submission
    from torch_kband.cache.notes import Note

MOST_FILE_BYTES = 1 << 20
_KEY_LINE = re.compile(r"(?im)^[ \t]*# *region: *([0-9a-f]{4,64})\s*$")
_KEY_HELP = "The start of a key from `kband region list`."

app = typer.Typer(help="Write a region's kernel yourself, or have a coding agent do it.", no_args_is_help=True)


@app.command("list")
def list_regions(as_json: AsJson = False) -> None:
    """List the regions that compiles have met, by their share of the step's time."""
    rows = [
        {
            "key": note.region.key[:16],
            "pass": "backward" if note.region.gradient else "forward",
            "device": note.device,
            "share": note.share,
            "line": note.line,
            "unlifted": note.unlifted,
        }
        for note in _notes()
    ]
    if as_json:
        print_json(rows)
    elif rows:
        cells = ((row | {"share": f"{row['share'] or 0:.0%}"}).values() for row in rows)
        texts = ([printable(str(cell or "")) for cell in row] for row in cells)
        print_table(["key", "pass", "device", "share", "line", "why it does not lift"], texts)
    else:
        typer.echo(_none_yet())


@app.command()
def show(
    key: Annotated[str | None, typer.Argument(help=f"{_KEY_HELP} Default: the largest share.")] = None,
    strategy: Annotated[str, typer.Option(help="How to improve a kernel that exists.")] = "algorithm",
) -> None:
    """Print the task, as an LLM would get it."""
    from torch_kband.search.strategies import STRATEGIES

    strategy = re.sub(r"[-_\s]+", " ", strategy.strip().lower())
    if strategy not in STRATEGIES:
        fail(f"there is no strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
    note = _chosen(key, must_be_alone=False)
    with _bench(note) as bench:
        typer.echo(printable(bench.task(strategy)))
    typer.echo(f"Add the line `# region: {note.region.key[:16]}`, save the file, and run `kband region submit FILE`.")


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="A kernel or a restatement, bare or in a Markdown code block.")],
    key: Annotated[
        str | None, typer.Option("--region", help=f"{_KEY_HELP} Default: the file's `# region:` line.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Tune a kernel, put it through the gate, and cache it if it wins. Exits with 1 if it is wrong or loses."""
    from torch_kband.search.turns import code_in

    try:
        text = files.read_text(file, MOST_FILE_BYTES)
    except (OSError, ValueError) as error:
        fail(f"{file} {files.cause(error)}")
    named = _KEY_LINE.search(text)
    with _bench(note := _chosen(key or (named and named[1]), must_be_alone=True)) as bench:
        submission = bench.submit(code_in(text) or text)
    if as_json:
        print_json(asdict(submission))
    else:
        typer.echo("\n".join(_lines(submission, bool(note.region.gradient))))
    raise typer.Exit(0 if submission.cached else CHECK_FAILED)


def _lines(submission: "Submission", is_backward: bool) -> Iterator[str]:
    verdict = submission.verdict
    if verdict.fault:
        yield f"Refused: {verdict.fault}"
        return
    yield f"Passed the gate, with an error of {verdict.error:.1e}."
    if submission.setting:
        yield "Best setting: " + ", ".join(f"{name} = {value}" for name, value in submission.setting.items())
    yield submission.digest or ""
    if verdict.milliseconds and verdict.baseline_milliseconds:
        rival = f"{verdict.baseline_milliseconds:.4g} ms for {verdict.baseline}"
        rival += ", forward and backward together" * is_backward
        yield f"Whole call: {verdict.milliseconds:.4g} ms, against {rival}."
    if submission.rival_milliseconds:
        yield f"The kernel that was in the cache has a GPU time of {submission.rival_milliseconds:.4g} ms."
    yield "Cached: the next compile uses it." if submission.cached else "Not cached: it is not the fastest."


def _notes() -> "list[Note]":
    from torch_kband.cache.store import Store

    return Store(settings().cache_dir).notes.all()


def _none_yet() -> str:
    return f'no region is noted in {settings().cache_dir}; run the model once under torch.compile(backend="kband")'


def _chosen(key: str | None, must_be_alone: bool) -> "Note":
    notes = _notes()
    matching = [note for note in notes if note.region.key.startswith((key or "").strip().lower())]
    if not matching:
        fail(f"no region's key starts with {key!r}; see `kband region list`" if notes else _none_yet())
    if len(matching) > 1 and (key or must_be_alone):
        fail(f"{len(matching)} regions could be meant; name one by its key from `kband region list`")
    return matching[0]


@contextmanager
def _bench(note: "Note") -> "Iterator[Bench]":
    import torch

    from torch_kband.backend.by_hand import Bench
    from torch_kband.cache.store import CacheError
    from torch_kband.measure.protocol import GateError
    from torch_kband.search.techniques.pack import PackError

    if note.device == "cuda" and not torch.cuda.is_available():
        fail("this region was compiled for a GPU, and torch sees none")
    try:
        yield Bench(note, settings())
    except (GateError, CacheError, PackError) as error:
        fail(str(error))
