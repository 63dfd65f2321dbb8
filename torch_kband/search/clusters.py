"""Groups of kernels that behave alike, so that what is learnt on one carries to the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_kband.measure.protocol import Resources
from torch_kband.search.attempt import Attempt


@dataclass
class Cluster:
    members: list[Attempt]
    centre: Attempt  # nearest the centroid; its signature stands for all


def features(attempt: Attempt) -> list[float]:
    used = attempt.trial.resources or Resources(registers=0, shared_bytes=0, threads=1, occupancy=0.0)
    return [
        math.log1p(attempt.milliseconds),
        used.registers,
        used.shared_bytes,
        math.log2(used.threads),
        used.occupancy,
    ]


def load_k_means() -> Any:
    from sklearn.cluster import KMeans  # takes a second, which only a search should pay

    return KMeans


def partition(attempts: Sequence[Attempt], count: int, seed: int) -> list[Cluster]:
    """k-means on z-scored features. It gives fewer clusters where there are fewer distinct kernels."""
    points = np.array([features(attempt) for attempt in attempts])
    spread = points.std(axis=0)
    points = ((points - points.mean(axis=0)) / np.where(spread > 1e-12, spread, 1.0)).round(6)
    means = load_k_means()(min(count, len(np.unique(points, axis=0))), n_init=3, random_state=seed).fit(points)
    distances = np.linalg.norm(points - means.cluster_centers_[means.labels_], axis=1)
    groups = [np.flatnonzero(means.labels_ == label).tolist() for label in np.unique(means.labels_)]
    return [Cluster([attempts[i] for i in group], attempts[min(group, key=distances.item)]) for group in groups]
