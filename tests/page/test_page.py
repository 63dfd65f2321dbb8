"""What `kband explain --html` writes, and when it refuses to."""

import html
import re

import pytest
import torch

from tests.cache.samples import LOST, won
from tests.format_1.test_format_1 import BUNDLE
from tests.offline.models import LOOP, kband, saved
from tests.page.samples import MARKUP, explained
from torch_kband.backend.evidence import Evidence
from torch_kband.backend.report import RegionReport, Report
from torch_kband.page.content import page_of
from torch_kband.page.excerpts import MOST_LINES, excerpt_of
from torch_kband.page.render import render

pytestmark = pytest.mark.usefixtures("interpreted")


def words(page):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", page)).split())


def rendered(*regions, entry=None, **report):
    return render(page_of("m.py", Report([*regions], **report), Evidence({}, {"key": entry}), torch.device("cpu")))


@pytest.mark.slow
def test_each_pass_shows_its_search_and_shows_it_again_from_the_cache(timed):
    (searched, report), (cached, later) = ((path.read_text(), report) for path, report in timed)
    region = report["regions"][0]
    assert not region["cached"] and later["regions"][0]["cached"] and 0 < later["regions"][0]["share"] < 1
    figures = re.findall(r"(?s)<figure.*?</figure>", searched)
    assert len(figures) == 6 and figures == re.findall(r"(?s)<figure.*?</figure>", cached)
    for half, curve in ((region, figures[1]), (region["backward"], figures[4])):
        assert curve.count("<title>Trial") == half["trials"] > 10
    both = region["milliseconds"] + region["backward"]["milliseconds"]
    assert f"inductor 4.5 ms kband {both:.3g} ms {4.5 / both:.3g}\u00d7 the speed, forward and" in words(searched)
    assert "in an earlier search" in words(cached) and "in an earlier search" not in words(searched)
    assert all(part in words(searched) for part in ("1 of 2 regions replaced", "Formula", "ATen operations", "sort"))


@pytest.mark.slow
def test_without_a_gpu_nothing_is_invented(tmp_path):
    path, report = explained(tmp_path, "--size", "length=8..40", text=LOOP, name="loop.py")
    page, [region] = path.read_text(), report["regions"]
    assert "<figure" not in page and not re.search(r"\d ms|the speed", text := words(page))
    assert "no kernel was timed" in text and "One call not timed" in text and "a range of sizes" in text
    assert f"{region['error']:.1e}" in text and "state0[" in text and "@triton" in text and "gate [:, t ]" in text
    assert str(tmp_path) not in page


@pytest.mark.slow
def test_a_bundle_of_the_first_release_gives_a_page(tmp_path, monkeypatch):
    monkeypatch.setenv("KBAND_BUNDLES", str(BUNDLE))
    monkeypatch.setenv("KBAND_SEARCH", "off")
    path, report = explained(tmp_path, "--size", "length=70..80", text=LOOP)
    [region], text = report["regions"], words(path.read_text())
    assert region["cached"] and "Kernel scanned" in text and "in an earlier search" in text and "state0[" in text


def test_a_model_that_fails_gets_a_page_that_says_so(tmp_path):
    failing = LOOP.replace("return [torch.randn(2, length, 8),", f"raise ValueError({MARKUP!r})  #")
    page = explained(tmp_path, text=failing, code=1)[0].read_text()
    assert f"failed: ValueError: {MARKUP}" in words(page) and "found no region" not in page


def test_a_bad_place_for_the_page_is_refused_before_the_model_runs(tmp_path):
    model = saved(tmp_path, "1 / 0")
    (link := tmp_path / "link.html").symlink_to(model)
    for page, cause in ((tmp_path, "is a folder"), (tmp_path / "no/p.html", "does not exist"), (link, "model's file")):
        assert cause in kband("explain", model, "--html", page, code=2)
    assert model.read_text() == "1 / 0"


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the model would be searched")
def test_a_page_that_cannot_be_written_does_not_cost_the_report(tmp_path, monkeypatch):
    monkeypatch.delenv("KBAND_INTERPRET")
    printed = kband("explain", saved(tmp_path), "--html", tmp_path / ("p" * 300), code=1)
    assert "cannot be written (File name too long)" in printed and "is not on a GPU" in printed


@pytest.mark.parametrize("search", [None, {}, {"trials": [{"milliseconds": "<b>"}]}])
def test_an_entry_without_a_sound_search_shows_its_times_only(search):
    region = RegionReport("m.py:1: x", "replaced", key="key", milliseconds=1.0, baseline_milliseconds=9.0, baseline="b")
    page = rendered(region, entry=won(search=search))
    assert "without its trials" in page and "b 9 ms kband 1 ms" in words(page) and "<figure" not in page


def test_a_kernel_without_a_baseline_has_a_time_and_no_speed_up():
    text = words(rendered(RegionReport("m.py:1: x", "replaced", key="key", milliseconds=1.5), entry=won()))
    assert "1.5 ms forward; not raced" in text and "the speed" not in text and "not timed" not in text


def test_equal_regions_share_a_section_and_a_loser_is_marked():
    times = {"milliseconds": 2.0, "baseline_milliseconds": 1.0, "baseline": "inductor", "error": float("nan")}
    region = RegionReport("m.py:1: \x1b[2J\ud800\u202e", reason="is not faster: <b>", key="key", **times)
    page = rendered(region, RegionReport("unknown line", reason="is too small"), region, entry=LOST, advice=[MARKUP])
    assert page.count('class="region"') == 2 and page.replace("\n", "").isprintable()
    for part in ("0 of 3 regions", "report: 2.", "the speed; not used", "because it is not faster: <b>", MARKUP):
        assert part in words(page)
    assert "nan" not in words(page) and "found no region" in rendered()


def test_an_excerpt_is_the_function_of_a_file_that_still_holds_the_line(tmp_path):
    body = "".join(f"    x += {number}\n" for number in range(100))
    path = saved(tmp_path, f"a = 1\n@op\ndef short(x):\n    return x\ndef long(x):\n{body}", "a:3: b.py")
    assert excerpt_of(f"{path}:4: return x").shown == range(2, 5)
    assert excerpt_of(f"{path}:1: a = 1").shown == range(1, 6)
    for number in (6, 55, 105):
        shown = excerpt_of(f"{path}:{number}: x += {number - 6}").shown
        assert len(shown) == MOST_LINES and number in shown and shown[0] >= 5 and shown[-1] <= 105
    for line in (f"{path}:4: return y", f"{path}:999: x", f"{path}.gone:4: return x", "\0:1: x", "unknown line"):
        assert excerpt_of(line) is None
