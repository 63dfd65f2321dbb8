"""`kband trajectories`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from torch_kband import files
from torch_kband.cli.output import CHECK_FAILED, expanded, fail
from torch_kband.search.llm.trajectories import trajectories

app = typer.Typer(help="Recorded LLM exchanges as training data.", no_args_is_help=True)


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="A folder that KBAND_LLM_EXCHANGES named during searches.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file, not to stdout.")] = None,
) -> None:
    """Write a JSON line for each answered and scored exchange, with its role's reward and advantage.

    Exits with 1 if damaged files were left out, or if there is nothing to export.
    """
    try:
        rows, problems = trajectories(expanded(folder))
    except OSError as error:
        fail(f"{folder} {files.cause(error)}")
    for problem in problems:
        typer.echo(f"kband: skipped: {problem}", err=True)
    if not rows:
        fail(f"{folder} holds no exchange that was both answered and scored", CHECK_FAILED)
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if output is None:
        typer.echo(text, nl=False)
    else:
        try:
            files.write_output(expanded(output), text)
        except OSError as error:
            fail(f"cannot write {output} ({error.strerror})")
        typer.echo(f"Exchanges written to {output}: {len(rows)}")
    if problems:
        raise typer.Exit(CHECK_FAILED)
