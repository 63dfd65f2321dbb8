# ruff: noqa: RUF001

from xml.etree import ElementTree

import pytest

from benchmarks import chart

SVG = "{http://www.w3.org/2000/svg}"
PAGE = """
### Attention

| Workload | New | × expert | × Inductor |
|---|---|---|---|
| `first` | 9 | **1.50** | 1,200 |
| `second` | 9 | | 6.27 |

| Workload | × Inductor |
|---|---|
| `first` | 7 |

### Recurrences

| Workload | × FLA |
|---|---|
| `loop` | 0.86 |

### Training

| Workload | × Inductor | × expert | × expert's |
|---|---|---|---|
| `first` | 37.1 | 1.96 | 0.5 |
"""


def figures(path):
    groups = ElementTree.parse(path).iter(f"{SVG}g")
    return {x.get("id"): x.findtext(f"{SVG}text") for x in groups if "-forward-" in x.get("id", "")}


def test_the_committed_chart_shows_the_current_figures(tmp_path):
    chart.main(["--output", str(fresh := tmp_path / "fresh.svg")])
    assert figures(chart.DOCS / "headline.svg") == figures(fresh), "run python -m benchmarks.chart"


def test_figures_come_from_each_first_table_by_heading_and_are_drawn_alike_twice(tmp_path):
    for name in ("one.svg", "two.svg"):
        chart.draw(PAGE, tmp_path / name)
    assert (tmp_path / "one.svg").read_bytes() == (tmp_path / "two.svg").read_bytes()
    expert = "FLA-or-FlexAttention"
    assert figures(tmp_path / "one.svg") == {
        "Inductor-forward-first": "1,200",
        "Inductor-forward-second": "6.27",
        "Inductor-forward-and-backward-first": "37.1",
        f"{expert}-forward-first": "1.50",
        f"{expert}-forward-loop": "0.86",
        f"{expert}-forward-and-backward-first": "1.96",
    }


@pytest.mark.parametrize("renamed", ["Recurrences", "× Inductor", "× FLA", "× expert"])
def test_a_renamed_section_or_column_is_an_error(tmp_path, renamed):
    with pytest.raises(ValueError, match=renamed):
        chart.draw(PAGE.replace(renamed, "Other"), tmp_path / "chart.svg")
