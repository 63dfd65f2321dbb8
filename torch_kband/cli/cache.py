"""`kband cache`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from torch_kband import files
from torch_kband.cache import upkeep
from torch_kband.cache.bundles import archive
from torch_kband.cache.bundles.bundle import Bundle, combined, pack
from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.bundles.locations import open_bundle
from torch_kband.cache.record import Record
from torch_kband.cache.store import CacheError, Store
from torch_kband.cli import cache_views
from torch_kband.cli.output import CHECK_FAILED, AsJson, expanded, fail, print_json, print_lines, settings

_WHERE = "A path, package://NAME/PATH, or an fsspec URL."
_KEY_HELP = "The start of a key from `kband cache list`."

From = Annotated[
    list[str] | None,
    typer.Option("--from", metavar="BUNDLE", help=f"Read this bundle instead of the cache. {_WHERE} Several merge."),
]
Card = Annotated[str | None, typer.Option(metavar="TEXT", help="Only GPUs with this in their name, such as h100.")]
SignedBy = Annotated[
    list[Path] | None,
    typer.Option(metavar="PEM", help="Require a signature by this Ed25519 public key. Default: KBAND_BUNDLE_KEYS."),
]

app = typer.Typer(
    help="The results of searches (KBAND_CACHE_DIR), and bundles that ship them.",
    epilog="Exit codes: 0 done, 1 something is damaged, 2 bad input, a refused bundle or an unusable cache.",
    no_args_is_help=True,
)


@app.command("list")
def list_entries(bundles: From = None, card: Card = None, as_json: AsJson = False) -> None:
    """List each search's result: a kernel, or a loss to Inductor."""
    records = _selected(_read(bundles, thorough=False).records, upkeep.Selection(card=card))
    if as_json:
        print_json([cache_views.summary(one, entry) for one in records for entry in one.entries])
    elif records:
        cache_views.print_list(records)
    else:
        typer.echo(_none_in(bundles, card))


@app.command()
def show(
    key: Annotated[str, typer.Argument(help=_KEY_HELP)],
    bundles: From = None,
    card: Card = None,
    as_json: AsJson = False,
) -> None:
    """Print one region's results, with their kernels' source."""
    records = _selected(_read(bundles, thorough=False).records, upkeep.Selection([_key(key)], card))
    if (count := len({one.region for one in records})) != 1:
        fail(f"the keys of {count or 'no'} regions start with {key!r}; see `kband cache list`")
    if as_json:
        print_json([{"key": one.key, **one.to_dict()} for one in records])
    else:
        print_lines(line for one in records for entry in one.entries for line in cache_views.details(one, entry))


@app.command()
def verify(
    bundles: Annotated[
        list[str] | None, typer.Argument(metavar="[BUNDLE]...", help=f"{_WHERE} Default: the cache.")
    ] = None,
    signed_by: SignedBy = None,
    as_json: AsJson = False,
) -> None:
    """Check every checksum and every kernel's syntax. No kernel runs. Exits with 1 if anything is wrong."""
    if signed_by and not bundles:
        fail("only bundles are signed; name one")
    reports = [_verified(location, signed_by) for location in bundles or ()]
    if not bundles:
        with _failing():
            found = upkeep.survey(settings().cache_dir)
        reports = [{"name": str(settings().cache_dir), **cache_views.counts(found.records), "problems": found.problems}]
    if as_json:
        print_json(reports)
    else:
        print_lines(line for report in reports for line in cache_views.verdict(report))
    raise typer.Exit(CHECK_FAILED if any(report["problems"] for report in reports) else 0)


@app.command()
def prune(
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", help=_KEY_HELP)] = None,
    card: Card = None,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="Only what was written earlier.")
    ] = None,
    losses: Annotated[bool, typer.Option("--losses", help="Only losses, so that they are searched again.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Repair the cache and remove what is damaged. Given conditions, also remove the entries that meet them all."""
    if card is not None and not card.strip():  # an unset variable in a script must not empty the cache
        fail("--card needs a part of a GPU's name")
    selection = upkeep.Selection([*map(_key, keys or ())], card, older_than)
    with _failing():
        chosen = selection if keys or card or losses or older_than is not None else None
        pruned = upkeep.prune(settings().cache_dir, chosen, losses, dry_run)
    if as_json:
        print_json(asdict(pruned) | {"dry_run": dry_run})
        return
    repair = (" The database is damaged." if dry_run else " The database was repaired.") * pruned.damaged_database
    verb = "Would remove" if dry_run else "Removed"
    typer.echo(f"{verb} entries: {pruned.entries}; damaged records: {pruned.damaged_records}.{repair}")


@app.command()
def export(
    out: Annotated[Path, typer.Argument(help="The zip file to write.")],
    bundles: From = None,
    card: Card = None,
    sign: Annotated[Path | None, typer.Option(metavar="PEM", help="Sign it with this Ed25519 private key.")] = None,
    note: Annotated[str | None, typer.Option(help="Text for its provenance, such as a commit.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a bundle. Equal entries give equal bytes. Exits with 1 if damaged records were left out."""
    if re.match(r"[\w+-]{2,}:/", str(out)):
        fail("a bundle is written to a local path; upload it afterwards")
    found = _read(bundles, thorough=True)
    records = combined(_selected(found.records, upkeep.Selection(card=card)))
    if not records:
        fail(f"nothing is written to {out}. {_none_in(bundles, card)}")
    try:
        data = pack(records, note, expanded(sign) if sign else None)
        files.write_output(expanded(out), data)
    except (BundleError, OSError) as error:
        fail(f"cannot write {out}: {getattr(error, 'strerror', None) or error}")
    facts = {"name": str(out), **cache_views.counts(records), "bytes": len(data), "sha256": archive.sha256(data)}
    if as_json:
        print_json(facts | {"problems": found.problems})
    else:
        typer.echo(f"Wrote {out}: {cache_views.tally(facts)}", err=True)
    raise typer.Exit(CHECK_FAILED if found.problems else 0)


@app.command("import")
def import_bundles(
    bundles: Annotated[list[str], typer.Argument(metavar="IN...", help=_WHERE)],
    trust: Annotated[bool, typer.Option("--trust", help="Required: its kernels are code that will run.")] = False,
    signed_by: SignedBy = None,
    as_json: AsJson = False,
) -> None:
    """Merge bundles into the cache, all or nothing. Of two kernels from the same kind of search, the faster stays."""
    if not trust:
        fail("a bundle's kernels are code that kband will run. Add --trust if you trust its author")
    store = Store(settings().cache_dir)
    with _failing():
        records = combined(one for location in bundles for one in _open(location, signed_by).all())
        changed = store.merge(records)
    facts = {"name": str(store.folder.parent), **cache_views.counts(records), "changed_records": changed}
    if as_json:
        print_json(facts)
    else:
        print_lines([f"Read {cache_views.tally(facts)}", f"Records added or improved in {facts['name']}: {changed}"])


def _open(location: str, signed_by: Sequence[Path] | None = None) -> Bundle:
    keys = [expanded(path) for path in signed_by] if signed_by else settings().bundle_keys
    return open_bundle(location if "://" in location else str(expanded(location)), keys)


def _verified(location: str, signed_by: Sequence[Path] | None) -> cache_views.Facts:
    try:
        records = (bundle := _open(location, signed_by)).all()
    except BundleError as error:
        return {"problems": [str(error)]}
    signature = "none" if not bundle.is_signed else "valid" if signed_by or settings().bundle_keys else "not checked"
    facts = {"provenance": bundle.provenance, "signature": signature, "problems": []}
    return {"name": bundle.name, **cache_views.counts(records), **facts}


def _read(bundles: Sequence[str] | None, thorough: bool) -> upkeep.Survey:
    with _failing():
        if bundles:
            return upkeep.Survey(combined(one for location in bundles for one in _open(location).all()))
        found = upkeep.survey(settings().cache_dir, thorough)
    print_lines((f"kband: {problem}" for problem in found.problems), err=True)
    return found


def _selected(records: Sequence[Record], selection: upkeep.Selection) -> list[Record]:
    return [one for one in records if selection.holds(one)]


def _key(text: str) -> str:
    if not re.fullmatch("[0-9a-f][0-9a-f-]*", key := text.strip().lower()):
        fail(f"{text!r} is no start of a key; see `kband cache list`")
    return key


def _none_in(bundles: Sequence[str] | None, card: str | None) -> str:
    return f"No entries{f' for {card}' * bool(card)} in {'these bundles' if bundles else settings().cache_dir}"


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except (BundleError, CacheError) as error:
        fail(str(error))
