"""The page as HTML. Every value is escaped; only Pygments, which escapes too, makes markup outside the templates."""

import json
import math
from functools import cache, lru_cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from torch_kband.page import charts
from torch_kband.page.content import Page
from torch_kband.search.text import printable


def render(page: Page) -> str:
    return printable(_template().render(page=page))


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("torch_kband.page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(highlighted=_highlighted, figure=_figure, setting=_setting)
    environment.tests.update(finite=lambda value: value is not None and math.isfinite(value))
    environment.globals.update(frame=charts)
    return environment.get_template("page.html")


@lru_cache(maxsize=8)
def _highlighted(code: str) -> list[Markup]:
    """One item for each line."""
    html = highlight(printable(code), PythonLexer(stripnl=False), HtmlFormatter(nowrap=True))
    return [Markup(line) for line in html.removesuffix("\n").split("\n")]


def _figure(value: float) -> str:
    """Three significant digits, with no exponent for the usual magnitudes."""
    return f"{value:,.0f}" if 999 < value < 1e7 else f"{value:.3g}"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
