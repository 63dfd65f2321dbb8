"""What all commands print, and how they end on bad input."""

import ctypes
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torch_kband.search.text import printable
from torch_kband.settings import Settings, read_settings

CHECK_FAILED, BAD_INPUT = 1, 2

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def fail(message: str, code: int = BAD_INPUT) -> NoReturn:
    typer.echo(printable(f"kband: {message}"), err=True)
    raise typer.Exit(code)


def settings() -> Settings:
    try:
        return read_settings()[0]
    except ValueError as error:
        fail(str(error))


def check_mode(mode: str | None) -> None:
    from torch_kband.backend.inductor import inductor_options  # `kband --help` does not wait for torch

    try:
        inductor_options(mode, {})
    except ValueError as error:
        fail(str(error))


def expanded(path: Path | str) -> Path:
    """`Path.expanduser` raises for a name like ~old.zip, which a shell leaves as it is."""
    return Path(os.path.expanduser(path))


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Also what C code and child processes print, such as the build of an extension."""
    flush = ctypes.CDLL(None).fflush
    flush(None)
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        flush(None)
        os.dup2(saved, 1)
        os.close(saved)


def print_json(data: Any) -> None:
    typer.echo(json.dumps(data, indent=2))


def print_lines(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        typer.echo(printable(line), err=err)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], whole: Sequence[str] = ()) -> None:
    """The columns named in `whole` are never folded."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading in whole)
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)
