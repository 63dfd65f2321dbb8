"""Runs the search and its rivals on tables of GPU timings, and counts trials until within 3% of the best. No GPU."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import sklearn.cluster  # noqa: F401  (loaded first, so that the limit on threads reaches it)
from threadpoolctl import threadpool_limits

from benchmarks.ablation.methods import METHODS, NEAR, search
from benchmarks.ablation.plot import plot
from benchmarks.ablation.regions import DEVELOPMENT, HELD_OUT
from benchmarks.ablation.summary import markdown, summarise, summarise_stops
from benchmarks.ablation.table import Table
from benchmarks.ablation.tabulate import TABLES

FORMAT = 1
GROUPS = {"development": list(DEVELOPMENT), "held-out": list(HELD_OUT)}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    choices = [*GROUPS, *DEVELOPMENT, *HELD_OUT]
    parser.add_argument("--regions", choices=choices, default="development", help="a group, or one region")
    parser.add_argument("--seeds", type=int, default=20, help="runs of each method on each region (default: 20)")
    parser.add_argument("--output", type=Path, default=Path("build/ablation"), help="folder (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        tables = {name: Table(TABLES / f"{name}.csv") for name in GROUPS.get(options.regions, [options.regions])}
    except OSError as error:
        parser.error(str(error))

    runs, stops, seeds = {}, {}, range(options.seeds)
    with threadpool_limits(1):  # on so few points, more threads only wait for each other
        for name, table in tables.items():
            print(f"searching {name}", file=sys.stderr)
            runs[name] = {label: [method(table, seed) for seed in seeds] for label, method in METHODS.items()}
            stops[name] = summarise_stops([search(table, seed, own_stop=True) for seed in seeds])
    results = {"format": FORMAT, "seeds": options.seeds, "own_stop": stops}
    results["tables"] = {name: _describe(table) for name, table in tables.items()}
    results |= summarise(runs, {name: len(table.results) for name, table in tables.items()})

    stem, text = options.output / options.regions, markdown(results)
    print(text)
    stem.with_suffix(".json").write_text(json.dumps(results, indent=1), encoding="utf-8")
    stem.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    plot(runs, {name: len(table.starts()) for name, table in tables.items()}, stem.with_suffix(".png"))
    print(f"wrote {stem}.json, .md and .png", file=sys.stderr)


def _describe(table: Table) -> dict[str, float]:
    guesses = table.trials([table.build(start) for start in table.starts()], math.inf)
    return {
        "kernels": len(table.results),
        "near": sum((trial.milliseconds or math.inf) / table.best <= NEAR for trial in table.results.values()),
        "best_first_guess": min(trial.milliseconds or math.inf for trial in guesses) / table.best,
    }


if __name__ == "__main__":
    main()
