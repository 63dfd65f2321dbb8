"""How fast an untried setting may be, judged from its relatives: a Gaussian process over the steps between them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Fields = Mapping[str, Any]

# Chosen on the development tables of `benchmarks/ablation`, where results change little around them.
_LIKENESS_A_STEP = 0.6
_NOISE = 0.02  # as a share of the variance
_SHARPNESS = 3  # the model fits (best time / time) to this power, so that very slow kernels all look alike
_OPTIMISM = 0.375  # what a setting unlike all those tried is given on top of its mean
_LEAST_SCORE = 0.01


def forecast(tried: Sequence[Fields], milliseconds: Sequence[float], untried: Sequence[Fields]) -> list[float]:
    """A hopeful time for each of `untried`. At least one setting has been tried."""
    best, count = min(milliseconds), len(tried)
    scores = (best / np.array(milliseconds)) ** _SHARPNESS
    steps = _steps([*tried, *untried])
    likeness = _LIKENESS_A_STEP ** np.abs(steps[:, :, None] - steps[:, None, :count])
    # Half of the variance is in effects of single fields, which hold everywhere; half in how the fields interact.
    covariance = ((likeness**2).mean(axis=0) + likeness.prod(axis=0)) / 2
    among, across = covariance[:count] + _NOISE * np.eye(count), covariance[count:]
    weights = np.linalg.solve(among, across.T).T
    mean = scores.mean() + weights @ (scores - scores.mean())
    doubt = np.sqrt(np.maximum(1 - (weights * across).sum(axis=1), 0))
    return (best / np.maximum(mean + _OPTIMISM * doubt, _LEAST_SCORE) ** (1 / _SHARPNESS)).tolist()


def _steps(settings: Sequence[Fields]) -> np.ndarray:
    """For each field that varies, each setting's rank. None means no limit, and a field left out is 0."""
    rows = []
    for name in dict.fromkeys(name for setting in settings for name in setting):
        values = [math.inf if (value := setting.get(name, 0)) is None else value for setting in settings]
        if (ranks := np.unique(values, return_inverse=True)[1]).any():
            rows.append(ranks)
    return np.array(rows) if rows else np.zeros((1, len(settings)))
