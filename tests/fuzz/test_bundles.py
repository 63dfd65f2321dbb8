"""A changed bundle is refused with a `BundleError`, or else all that takes its records can use them."""

import json
from contextlib import suppress
from dataclasses import asdict, replace

import torch

from tests.cache.samples import H100, LOST, dynamic, members, record, resealed, won, zipped
from tests.fuzz.mutations import changed_code, changed_json, changed_zip
from torch_kband.backend.evidence import Evidence
from torch_kband.backend.report import Kept, RegionReport, Report
from torch_kband.backend.resolve import fill_in
from torch_kband.cache import choice
from torch_kband.cache.bundles.bundle import Bundle, combined, pack
from torch_kband.cache.bundles.errors import BundleError
from torch_kband.cache.fingerprint import Fingerprint
from torch_kband.cache.record import DAMAGE, canonical, checksum, record_key
from torch_kband.cache.store import Store
from torch_kband.cli import cache_views
from torch_kband.kernel.plan import Buffer
from torch_kband.lower.schedule import Work
from torch_kband.page.content import page_of
from torch_kband.page.render import render
from torch_kband.search.roofline import Peaks
from torch_kband.search.summary import ArmTotals, Summary, Tried
from torch_kband.settings import Settings, read_settings

SEARCH = Summary(
    (Tried("streamed", None, True, 2.0), Tried("streamed", "tiling", True, 1.0)),
    (ArmTotals("built-in", "tiling", 1, 1, 0.5),),
    1,
    Work(1e8, 1e9, 1e10, 1e8),
    Peaks(3e12, 7e12, 9e14, 3e13),
)
USAGE = {"requests": 1, "prompt_tokens": 9, "reply_tokens": 9, "waiting": 0, "dollars": 0.1, "estimated": False}
WRITTEN = won(
    3,
    text="# as written\n",
    llm="a model",
    consulted=USAGE | {"model": "m", "turns": [{"fault": None}]},
    schedule={"ROWS": 4},
    inductor_options={"max_autotune": True},
    subject={"line": "m.py:1: x", "pass": "forward", "shapes": "[2]"},
    searched_on=asdict(H100),
)
SCRATCH = replace(won(4).kernel, buffers=(Buffer("part", ("cdiv(in0.shape[0], 2)",), "float32"),))
ENTRIES = [[WRITTEN], [dynamic()], [LOST, replace(won(thorough=True), kernel=SCRATCH)], [won(search=SEARCH.to_dict())]]
BUNDLES = [pack([record(number, *entries)], "a note") for number, entries in enumerate(ENTRIES)]


def changed(rng):
    """Checksums and names are made to fit again, or nearly every change would end at the first check."""
    files, kind = members(data := rng.choice(BUNDLES)), rng.random()
    if kind < 0.12:
        return changed_zip(data, rng)
    if kind < 0.24:
        body = changed_json(json.loads(files["manifest.json"])["body"], rng)
        return zipped(files | {"manifest.json": canonical({"format": 1, "sha256": checksum(body), "body": body})})
    if kind < 0.36:
        name = rng.choice([name for name in files if name.endswith(".py")])
        files[name] = changed_code(files[name].decode(), rng).encode(errors="surrogatepass")
    else:
        [name] = [name for name in files if name.startswith("records/")]
        body = changed_json(json.loads(files.pop(name)), rng)
        with suppress(*DAMAGE):
            name = f"records/{record_key(body['region'][:64], Fingerprint(**body['fingerprint']))}.json"
        files[name.encode(errors="replace").decode()] = canonical(body).encode()
    return zipped(resealed(files))


def use(records):
    (store := Store(read_settings()[0].cache_dir)).merge(records := combined(records))
    cache_views.print_list(records)
    for one in records:
        [stored] = store.records(one.key)
        Bundle(pack([stored]), "again").all()
        choice.best(one.entries, Settings(), {}, "a model")
        for entry in one.entries:
            assert "\n".join(cache_views.details(one, entry))
            with suppress(Kept):
                fill_in(report := RegionReport("m.py:1: x", "replaced", key="key"), entry)
            assert repr(Report([report]))
            page = page_of("m.py", Report([report]), Evidence({}, {"key": entry}), torch.device("cpu"))
            assert render(page).encode()
    store.rewrite(lambda rows: dict.fromkeys(row.key for row in rows))


def test_a_changed_bundle_is_refused_or_can_be_used(campaign):
    def case(rng):
        data = changed(rng)
        try:
            records = Bundle(data, "b.zip").all()
        except BundleError as error:
            assert str(error).isprintable() and len(str(error)) < 2000, str(error)
            return "refused"
        use(records)
        return "used"

    outcomes = campaign(case, 300)
    assert outcomes["refused"] > outcomes["used"] > outcomes.total() / 10
