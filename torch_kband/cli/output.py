"""What all commands print, and how they end on bad input."""

import json
from collections.abc import Iterable, Sequence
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
