"""The page in Chromium."""

import shutil

import pytest

from tests.page.samples import MARKUP, NAME

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

# The least WCAG contrast of any text with what lies behind it.
LEAST_CONTRAST = """() => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(x => x / 255)
        .map(x => x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4)
        .reduce((sum, x, i) => sum + x * [0.2126, 0.7152, 0.0722][i], 0.05);
    const behind = x => (colour => colour.startsWith("rgba") ? behind(x.parentElement) : colour)
        (getComputedStyle(x).backgroundColor);
    const texts = [...document.querySelectorAll("body *:not(title)")]
        .filter(x => [...x.childNodes].some(node => node.nodeType == Node.TEXT_NODE && node.data.trim()));
    return Math.min(...texts.map(x => {
        const ratio = light(getComputedStyle(x)[x instanceof SVGElement ? "fill" : "color"]) / light(behind(x));
        return Math.max(ratio, 1 / ratio);
    }));
}"""
CLIPPED_MARKS = """() => [...document.querySelectorAll(".plot > *")].filter(x => {
    const own = x.getBoundingClientRect(), plot = x.parentElement.getBoundingClientRect();
    return own.left < plot.left - 1 || own.right > plot.right + 1 || own.top < plot.top - 1
        || own.bottom > plot.bottom + 1;
}).map(x => x.outerHTML)"""


@pytest.fixture(scope="module")
def browser(timed):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = ["--disable-quic", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


def test_markup_stays_text_and_nothing_is_fetched(browser, timed):
    (path, report), requests = timed[0], []
    tab = browser.new_page(bypass_csp=True)  # so that the escaping alone has to hold
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(path.as_uri())
    assert requests == [path.as_uri()] and tab.evaluate("window.ran") is None
    assert tab.locator("script, img, link, [onerror], [src], [href]:not([href^='#'])").count() == 0
    assert tab.title().startswith(NAME) and tab.inner_text("h1") == NAME
    assert tab.inner_text("#region-0 .marked").strip() == f"scores = q @ k.mT  # {MARKUP}"
    [forward, backward] = tab.locator("#region-0 details .numbered").all_text_contents()
    assert (forward, backward) == (report["regions"][0]["source"], report["regions"][0]["backward"]["source"])


def test_it_works_without_scripts(browser, timed):
    tab = browser.new_page(java_script_enabled=False)
    tab.goto(timed[0][0].as_uri())
    assert not (kernel := tab.locator("details .numbered").first).is_visible()
    tab.locator("summary", has_text="Kernel").first.click()
    assert kernel.is_visible() and "@triton.jit" in kernel.inner_text()
    tab.get_by_role("link", name="Region 1").click()
    assert "there is no rule for aten.sort" in tab.inner_text(":target .warning")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 800), ("dark", 320)])
def test_it_fits_the_window_and_can_be_read(browser, timed, scheme, width):
    tab = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 700})
    tab.goto(timed[0][0].as_uri())
    tab.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert (tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
        scheme == "light"
    )
    assert tab.evaluate(LEAST_CONTRAST) >= 4.5
    assert tab.locator(".plot").count() == 4 and tab.evaluate(CLIPPED_MARKS) == []
