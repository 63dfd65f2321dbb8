"""What release 0.1.0 wrote. If a test here fails, mend the code and leave the files alone."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cache.samples import members
from tests.cli.test_cache import kband
from tests.format_1.make import SKILLS
from tests.format_1.models import attention, loop_of_any_length, run
from tests.written import balance, balance_input, balance_kernel
from torch_kband.cache import upkeep
from torch_kband.cache.bundles.bundle import combined
from torch_kband.cache.bundles.locations import open_bundle
from torch_kband.cache.store import Store
from torch_kband.search.skills.library import Library, read_bundle

HERE = Path(__file__).parent
BUNDLE, KEY = HERE / "bundle.zip", HERE / "key.pub.pem"


@pytest.fixture
def cache(tmp_path):
    return Path(shutil.copytree(HERE / "cache", tmp_path / "kband cache"))


def is_within(old, new):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return all(name in new and is_within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_the_cache_opens_with_every_field_and_takes_more_entries(cache):
    found, rows = upkeep.survey(cache), Store(cache).rows()
    assert not found.problems and [len(one.entries) for one in found.records].count(1) == 4 and len(rows) == 5
    for row, one in zip(rows, found.records, strict=True):
        assert is_within(json.loads(row.text)["body"], one.to_dict())
    assert len(Store(cache).notes.all()) == 3
    one = found.records[0]
    Store(cache).put("cd" * 32, one.fingerprint, one.entries[0])
    assert len(Store(cache).records()) == 6


def test_the_bundle_opens_under_its_key_and_holds_the_same(cache):
    bundle = open_bundle(str(BUNDLE), [KEY])
    assert bundle.provenance == {"release": "0.1.0", "note": "format 1"}
    assert bundle.all() == combined(Store(cache).records())
    assert balance_kernel().encode() in members(BUNDLE.read_bytes()).values()
    facts = kband("import", BUNDLE, "--trust", "--signed-by", KEY, "--json")
    assert (facts["kernels"], facts["losses"], len(facts["cards"]), facts["changed_records"]) == (5, 1, 2, 0)


def test_the_skill_library_and_its_export_open(cache):
    library = Library(cache / "skills")
    assert library.all() == read_bundle(HERE / "skills.json") == SKILLS and not library.skipped


@pytest.mark.slow
def test_a_compile_finds_every_kernel_and_gets_right_answers(interpreted, monkeypatch):
    monkeypatch.setenv("KBAND_BUNDLES", str(BUNDLE))
    monkeypatch.setenv("KBAND_SEARCH", "off")
    reports = [trained := attention(trains=True), trained.backward, loop_of_any_length(70)]
    reports.append(run(balance, [balance_input()]))
    assert [x.lowering for x in reports if x.cached] == ["streamed", "streamed", "scanned", "written"]
    assert reports[-1].llm["requests"] == 1
