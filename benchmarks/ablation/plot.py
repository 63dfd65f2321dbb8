"""The best time so far against trials, a panel for each region."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.ablation.methods import NEAR, PLOTTED_TRIALS, Lags
from benchmarks.ablation.summary import Runs

# The main contenders are solid and have bands. The colours can be told apart with any common colour blindness.
_STYLES = {
    "default": ("#0072B2", "-"),
    "published preset": ("#D55E00", "-"),
    "no clusters": ("#56B4E9", "--"),
    "no mask": ("#000000", ":"),
    "no forecast": ("#009E73", "--"),
    "round-robin": ("#CC79A7", "-."),
    "random arm": ("#E69F00", ":"),
    "random choice": ("#666666", "-"),
}


def plot(runs: Runs, first_guesses: dict[str, int], path: Path) -> None:
    columns = 3 if len(runs) > 4 else min(len(runs), 2)
    rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(max(4 * columns, 9), 3 * rows + 0.8), layout="constrained")
    rng, trials = np.random.default_rng(0), np.arange(1, PLOTTED_TRIALS + 1)
    for position, (region, methods) in enumerate(runs.items(), 1):
        axes, top = figure.add_subplot(rows, columns, position), NEAR
        for method, seeds in methods.items():
            curves, (colour, line) = np.array([_best_so_far(lags) for lags in seeds]), _STYLES[method]
            mean, main = curves.mean(axis=0), line == "-"
            axes.plot(trials, mean, line, color=colour, linewidth=2 if main else 1.2, label=method)
            if main:
                low, high = np.percentile(rng.choice(curves, (1000, len(curves))).mean(axis=1), [2.5, 97.5], axis=0)
                axes.fill_between(trials, low, high, color=colour, alpha=0.15, linewidth=0)
            top = max(top, mean[first_guesses[region] - 1])
        axes.axvspan(0, first_guesses[region], color="#EEEEEE", zorder=0, label="first guesses")
        axes.axhline(NEAR, color="#B00020", linewidth=0.6, label="within 3%")
        axes.set(title=region, xlim=(0, PLOTTED_TRIALS), ylim=(1 - (top - 1) / 25, 1 + (top - 1) * 1.25))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("trials")
    figure.supylabel("best time so far / the table's best")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)


def _best_so_far(lags: Lags) -> np.ndarray:
    """Finite even before a kernel has run, so that it can be averaged."""
    return np.minimum.accumulate([*lags, *[math.inf] * PLOTTED_TRIALS])[:PLOTTED_TRIALS].clip(max=1e3)
