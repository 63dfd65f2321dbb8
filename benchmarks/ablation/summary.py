"""From runs to figures with intervals, and to tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.ablation.methods import NEAR, Lags

RIVAL = "random choice"
RESAMPLES = 10_000

Runs = Mapping[str, Mapping[str, Sequence[Lags]]]  # by region, then method; one for each seed


def trials_needed(lags: Lags, table_size: int) -> int:
    """A run that never came near the best counts as if it had tried the whole table."""
    return next((count for count, lag in enumerate(lags, 1) if lag <= NEAR), table_size)


def summarise(runs: Runs, sizes: Mapping[str, int]) -> dict[str, Any]:
    """Intervals are 95% bootstrap percentiles over the seeds. The regions are taken as given."""
    rng = np.random.default_rng(0)
    regions: dict[str, dict[str, Any]] = {region: {} for region in runs}
    samples: dict[str, list[np.ndarray]] = {}
    for region, methods in runs.items():
        for method, seeds in methods.items():
            needed = np.array([trials_needed(lags, sizes[region]) for lags in seeds])
            sample = np.vstack([needed, rng.choice(needed, (RESAMPLES, len(needed)))])  # row 0 is what was observed
            samples.setdefault(method, []).append(sample)
            regions[region][method] = {
                "trials": needed.tolist(),
                "never_reached": sum(min(lags) > NEAR for lags in seeds),
                "mean": _interval(sample.mean(axis=1)),
                "median": _interval(np.median(sample, axis=1)),
            }
    means = {method: np.mean(sample, axis=2) for method, sample in samples.items()}
    overall = {
        method: {
            "mean": _interval(mean.mean(axis=0)),
            "median": _interval(np.median(np.hstack(samples[method]), axis=1)),
            "ratio_of_totals": _interval(mean.sum(axis=0) / means[RIVAL].sum(axis=0)),
            "geometric_mean_of_ratios": _interval(np.exp(np.log(mean / means[RIVAL]).mean(axis=0))),
            "never_reached": sum(methods[method]["never_reached"] for methods in regions.values()),
        }
        for method, mean in means.items()
    }
    return {"overall": overall, "regions": regions}


def summarise_stops(seeds: Sequence[Lags]) -> dict[str, Any]:
    """For searches that ended by their own rule."""
    ends = [min(lags) for lags in seeds]
    return {
        "mean_trials": float(np.mean([len(lags) for lags in seeds])),
        "near": sum(end <= NEAR for end in ends),
        "mean_lag": float(np.mean(ends)),
        "worst_lag": max(ends),
    }


def markdown(results: Mapping[str, Any]) -> str:
    overall = [
        [method, _text(row["mean"], 1), _text(row["median"], 1), _text(row["ratio_of_totals"], 2),
         _text(row["geometric_mean_of_ratios"], 2), row["never_reached"]]
        for method, row in results["overall"].items()
    ]  # fmt: skip
    tables = [_table(["Method", "Mean", "Median", "Ratio of totals", "Geometric mean of ratios", "Never"], overall)]
    for figure in ("mean", "median"):
        rows = [
            [method, *(_text(region[method][figure], 1) for region in results["regions"].values())]
            for method in results["overall"]
        ]
        tables.append(_table([f"{figure.capitalize()} trials", *results["regions"]], rows))
    stops = [
        [region, results["tables"][region]["near"], f"{results['tables'][region]['best_first_guess']:.3f}",
         f"{row['mean_trials']:.1f}", f"{row['near']} of {results['seeds']}", f"{row['mean_lag']:.3f}",
         f"{row['worst_lag']:.3f}"]
        for region, row in results["own_stop"].items()
    ]  # fmt: skip
    head = ["Region", "Near schedules", "Best first guess", "Trials at own stop", "Runs near", "Mean", "Worst"]
    return "\n\n".join([*tables, _table(head, stops)])


def _interval(values: np.ndarray) -> dict[str, float]:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return {"value": float(values[0]), "low": float(low), "high": float(high)}


def _text(interval: Mapping[str, float], digits: int) -> str:
    value, low, high = (f"{interval[name]:.{digits}f}" for name in ("value", "low", "high"))
    return value if low == high else f"{value} ({low}-{high})"


def _table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
