"""`kband skills`."""

from pathlib import Path
from typing import Annotated

import typer

from torch_kband.cli.output import CHECK_FAILED, AsJson, expanded, fail, print_json, print_table, settings
from torch_kband.search.skills.library import Library, read_bundle, write_bundle
from torch_kband.search.skills.skill import Skill, SkillError

app = typer.Typer(help="The library of skills that searches have learnt (KBAND_SKILLS_DIR).", no_args_is_help=True)


@app.command("list")
def list_skills(as_json: AsJson = False) -> None:
    """List the skills. Files that cannot be read are named on stderr."""
    library, skills = _open()
    if as_json:
        print_json([skill.to_dict() for skill in skills])
    elif skills:
        rows = [(skill.name, f"{skill.speedup:.2f}x", skill.card, skill.description) for skill in skills]
        print_table(["name", "speed-up", "card", "description"], rows)
    else:
        typer.echo(f"No skills in {library.folder}")


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="As `kband skills list` gives it.")], as_json: AsJson = False
) -> None:
    """Print one skill."""
    library, _ = _open()
    skill = library.get(name)
    if skill is None:
        fail(f"there is no skill {name!r} in {library.folder}")
    if as_json:
        print_json(skill.to_dict())
        return
    facts = {
        "scope": skill.scope,
        "tags": ", ".join(skill.tags),
        "speed-up": f"{skill.speedup:.2f}x",
        "card": skill.card,
        "region": skill.region_key,
    }
    lines = [f"{label}: {value}" for label, value in facts.items() if value]
    typer.echo("\n".join([f"{skill.name}: {skill.description}", *lines, "", skill.body]))


@app.command()
def export(out: Annotated[Path, typer.Argument(help="The JSON file to write.")]) -> None:
    """Write all skills to one file. Exits with 1 if some of the library could not be read."""
    library, skills = _open()
    if not skills and expanded(out).is_file():  # most likely a slip for `import`
        fail(f"there are no skills in {library.folder}, so {out} is left as it is")
    try:
        write_bundle(expanded(out), skills)
    except SkillError as error:
        fail(str(error))
    typer.echo(f"Skills written to {out}: {len(skills)}", err=True)
    if library.skipped:
        raise typer.Exit(CHECK_FAILED)


@app.command("import")
def import_skills(
    file: Annotated[Path, typer.Argument(metavar="IN", help="A file from `kband skills export`.")],
) -> None:
    """Add a file's skills, if all are valid. Their text goes into prompts, so read it first."""
    library, before = _open()
    known, added = set(before), 0
    try:
        skills = read_bundle(expanded(file))
        for skill in skills:
            stored = library.add(skill)
            if stored not in known:
                added += 1
                if stored.name != skill.name:
                    typer.echo(f"The name {skill.name} was taken, so this one is {stored.name}")
    except SkillError as error:
        fail(str(error))
    typer.echo(f"Skills added to {library.folder}: {added}; already there: {len(skills) - added}")


def _open() -> tuple[Library, list[Skill]]:
    library = Library(settings().skills_folder)
    skills = library.all()
    for problem in library.skipped:
        typer.echo(f"kband: skipped: {problem}", err=True)
    return library, skills
