"""Loops to mark, and a kband backend that only records its graphs."""

import pytest
import torch

from torch_kband.backend import entry
from torch_kband.backend.ops import bodies, opaque

T = 12


def decayed(x, rate=0.5):
    state, rows = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = rate * state + x[:, t]
        rows.append(state)
    return torch.stack(rows, 1)


def sequence(length=T, **options):
    return torch.randn(2, length, 4, **options)


class Watched:
    def __init__(self):
        self.graphs, self.reasons, self.on_graph = [], [], lambda module, arguments: None

    @property
    def nodes(self):
        """The marked calls in the last graph."""
        return [x for x in self.graphs[-1].graph.nodes if getattr(x.target, "namespace", None) == opaque.NAMESPACE]

    def compile(self, function, fullgraph=True, **options):
        return torch.compile(function, backend="kband", fullgraph=fullgraph, **options)

    def assert_same(self, compiled, eager, *args, nodes=1, **kwargs):
        torch.testing.assert_close(compiled(*args, **kwargs), eager(*args, **kwargs))
        assert len(self.nodes) == nodes, self.reasons


@pytest.fixture(name="watched")
def watched_fixture(interpreted, monkeypatch):
    watched, take_declined = Watched(), bodies.take_declined

    def record(job):
        watched.graphs.append(job.module)
        watched.reasons += [region.reason for region in take_declined()]
        watched.on_graph(job.module, job.arguments)
        return []

    take_declined()
    monkeypatch.setattr(entry, "replace_regions", record)
    return watched
