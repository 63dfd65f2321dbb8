"""Draws the README's chart from the tables of docs/benchmarks.md: `python -m benchmarks.chart`."""

# ruff: noqa: RUF001  (the tables' headings have multiplication signs)

import argparse
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
Column = dict[str, str]  # for each workload, its figure as the table writes it

# For each panel and each pass, the sections and columns that its figures come from.
_PANELS = {
    "× Inductor": {"forward": {"Attention": "× Inductor"}, "forward and backward": {"Training": "× Inductor"}},
    "× FLA or FlexAttention": {
        "forward": {"Attention": "× expert", "Recurrences": "× FLA"},
        "forward and backward": {"Training": "× expert"},
    },
}
_COLOURS = ("#0072B2", "#D55E00")
_BAR = 0.42
# The white ground is drawn, since no one colour of text reads well on both a light and a dark page.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "kband", "font.size": 10, "font.sans-serif": ["DejaVu Sans", "Arial"]}


def first_table(page: str, section: str) -> list[dict[str, str]]:
    """Its rows, by the columns' headings."""
    text = re.search(rf"(?ms)^#+ {section}\n(.*?)(?=^#+ |\Z)", page)
    for is_table, lines in groupby(text[1].splitlines() if text else (), lambda line: line.startswith("|")):
        if is_table:
            headings, _, *rows = ([cell.strip(" *`") for cell in line.strip()[1:-1].split("|")] for line in lines)
            return [dict(zip(headings, row, strict=True)) for row in rows]
    raise ValueError(f"there is no section {section} with a table")


def column(page: str, sources: Mapping[str, str]) -> Column:
    found: Column = {}
    for section, heading in sources.items():
        figures = {row["Workload"]: row[heading] for row in first_table(page, section) if row.get(heading)}
        if not figures:
            raise ValueError(f"the first table of {section} has no figures under {heading}")
        found |= figures
    return found


def draw(page: str, path: Path) -> None:
    panels = {title: {label: column(page, x) for label, x in passes.items()} for title, passes in _PANELS.items()}
    workloads = [
        list(dict.fromkeys(name for figures in panel.values() for name in figures)) for panel in panels.values()
    ]
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure = Figure(figsize=(9.5, 0.34 * max(map(len, workloads)) + 1), layout="constrained", facecolor="white")
        for axes, (title, panel), names in zip(figure.subplots(1, len(panels)), panels.items(), workloads):
            _draw_panel(axes, title, panel, names)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        figure.suptitle("kband's speed-up in GPU time. The dashed line is equal speed")
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def _draw_panel(axes: Axes, title: str, panel: dict[str, Column], workloads: list[str]) -> None:
    for offset, colour, (label, figures) in zip((-_BAR / 2, _BAR / 2), _COLOURS, panel.items()):
        places = [workloads.index(name) + offset for name in figures]
        bars = axes.barh(places, [float(x.replace(",", "")) for x in figures.values()], _BAR, color=colour, label=label)
        for name, text in zip(figures, axes.bar_label(bars, list(figures.values()), padding=3, fontsize=8.5)):
            text.set_gid(re.sub(r"\W+", "-", f"{title} {label} {name}").strip("-"))  # says whose figure it is
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set(title=title, xticks=[], ylim=(len(workloads) - 0.4, -0.6), xmargin=0.12)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("--output", type=Path, default=DOCS / "headline.svg", help="its suffix chooses the format")
    draw((DOCS / "benchmarks.md").read_text(encoding="utf-8"), parser.parse_args(argv).output)


if __name__ == "__main__":
    main()
