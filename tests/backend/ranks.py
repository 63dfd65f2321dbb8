"""One of two processes that train together: `python -m tests.backend.ranks FOLDER RANK`. It writes what it found."""

import copy
import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.backend.training import Model
from tests.checks import assert_matches
from torch_kband.backend import entry

RANKS = 2


def whole(model):
    return torch.compile(DistributedDataParallel(model), backend="kband", dynamic=False)


def split(model):
    """A bucket for each layer, at which Dynamo cuts the graph."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 64
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1e-4), backend="kband", dynamic=False)


def sharded(model):
    model.compile(backend="kband", dynamic=False)
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


def train(wrap, rank):
    """Each rank's gradients must be those of eager on the batches of both."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = Model()
    alone = copy.deepcopy(model)
    variant = wrap(model)
    optimisers = [torch.optim.SGD(x.parameters(), 0.1) for x in (model, alone)]
    for batches in torch.randn(2, RANKS, 2, 10, 8):
        variant(batches[rank]).square().mean().backward()
        alone(batches.flatten(0, 1)).square().mean().backward()
        gradients = [x.grad.full_tensor() if wrap is sharded else x.grad for x in model.parameters()]
        assert_matches(gradients, [x.grad for x in alone.parameters()])
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def main(folder, rank):
    graphs, replace_regions = [], entry.replace_regions
    entry.replace_regions = lambda job: graphs.append(replace_regions(job)) or graphs[-1]
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=5))
    found = {}
    for wrap in (whole, split, sharded):
        train(wrap, rank)
        outcomes = [[x.reason or x.status, x.backward and x.backward.status] for graph in graphs for x in graph]
        found[wrap.__name__] = {"graphs": len(graphs), "outcomes": outcomes}
        graphs.clear()
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
