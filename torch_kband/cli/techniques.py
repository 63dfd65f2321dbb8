"""`kband techniques`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from torch_kband.cli.output import CHECK_FAILED, AsJson, expanded, fail, print_json, print_table, settings

if TYPE_CHECKING:
    from torch_kband.search.techniques.check import Outcome
    from torch_kband.search.techniques.technique import Pack

app = typer.Typer(no_args_is_help=True, help="What the LLM is taught about each GPU, and whether it holds.")

Packs = Annotated[
    list[str] | None, typer.Argument(help="Names or folders of packs. All by default.", metavar="[PACK]...")
]


@app.command("list")
def list_techniques(packs: Packs = None, as_json: AsJson = False) -> None:
    """List the techniques of each pack."""
    rows = [
        {"pack": pack.name, "gpus": pack.gpus, "technique": technique.name, "strategies": technique.strategies}
        for pack in _chosen(packs or ())
        for technique in pack.techniques
    ]
    if as_json:
        print_json(rows)
    else:
        cells = ([x if isinstance(x, str) else ", ".join(x) for x in row.values()] for row in rows)
        print_table(("Pack", "GPUs", "Technique", "Strategies"), cells)


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="TECHNIQUE, or PACK/TECHNIQUE with a pack's name or folder.")],
    as_json: AsJson = False,
) -> None:
    """Print a technique's note, evidence, reference and kernels."""
    where, _, wanted = name.rstrip("/").rpartition("/")
    packs = _chosen([where] if where else ())
    found = [(pack, item) for pack in packs for item in pack.techniques if item.name.lower() == wanted.lower()]
    if not found:
        fail(f"no technique is named {name!r}; see `kband techniques list`")
    # Of the packs that have it, the one that it comes from.
    pack, technique = min(found, key=lambda pair: pair[1].folder.parent != pair[0].folder)
    if as_json:
        return print_json({"pack": pack.name, **asdict(technique), "folder": str(technique.folder)})
    typer.echo(f"{pack.name}/{technique.name} ({', '.join(technique.strategies)})\n\n{technique.note}\n")
    typer.echo(f"Evidence for {pack.target}: {'; '.join(map(str, technique.evidence))}")
    typer.echo(f"Inputs: {', '.join(f'{item.dtype}{list(item.shape)}' for item in technique.large.inputs)}")
    for part in ("reference", "before", "after"):
        typer.echo(f"\n# {part}\n{getattr(technique, part).strip()}")


@app.command()
def check(
    packs: Packs = None,
    only: Annotated[list[str] | None, typer.Option(help="Check only this technique. May be repeated.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compile each technique for its pack's target, check its evidence, and verify both kernels.

    Where the present GPU is the pack's they run there and are timed, otherwise in the interpreter.
    Exits with 1 if any fails.
    """
    import torch

    from torch_kband.search.techniques.check import check_packs

    chosen = _chosen(packs or ())
    if only:
        wanted = {name.lower() for name in only}
        if unknown := wanted - {technique.name.lower() for pack in chosen for technique in pack.techniques}:
            fail(f"no technique is named {min(unknown)!r}; see `kband techniques list`")
        chosen = [replace(x, techniques=tuple(t for t in x.techniques if t.name.lower() in wanted)) for x in chosen]
    outcomes = check_packs(chosen, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    failed = [outcome for outcome in outcomes if outcome.faults]
    if as_json:
        print_json([{**asdict(outcome), "passed": not outcome.faults} for outcome in outcomes])
    else:
        print_table(("Technique", "Result", "Compiled", "Verified", "Before, after", "Evidence"), map(_row, outcomes))
        for outcome in failed:
            typer.echo(f"\n{outcome.pack}/{outcome.technique}: " + "\n".join(outcome.faults))
        typer.echo(f"\n{len(outcomes) - len(failed)} of {len(outcomes)} passed")
    if failed:
        raise typer.Exit(CHECK_FAILED)


def _row(outcome: "Outcome") -> list[str]:
    return [
        f"{outcome.pack}/{outcome.technique}",
        "FAILED" if outcome.faults else "ok",
        outcome.target if outcome.findings else "no",
        outcome.verified or "no",
        ", ".join(f"{milliseconds * 1e3:.1f} us" for milliseconds in outcome.milliseconds.values()),
        "; ".join(f"{finding.evidence} ({finding.before} to {finding.after})" for finding in outcome.findings),
    ]


def _chosen(names: Sequence[str]) -> list["Pack"]:
    from torch_kband.search.techniques.manifest import read_packs
    from torch_kband.search.techniques.pack import PackError, all_packs

    try:
        known, chosen = all_packs(settings().packs), []
        for name in names:
            named = [pack for pack in known if pack.name.lower() == name.lower()]
            if not named and not os.path.exists(os.path.expanduser(name)):
                fail(f"{name!r} is no folder and no pack; the packs are {', '.join(pack.name for pack in known)}")
            chosen += named[:1] or read_packs(expanded(name))
    except PackError as error:
        fail(str(error))
    return list(dict.fromkeys(chosen)) or known
