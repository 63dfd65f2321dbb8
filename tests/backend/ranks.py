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

from examples import train_recall
from tests.backend.training import Model
from tests.checks import assert_matches
from torch_kband.backend import entry, pipeline
from torch_kband.lower.derive import derive

RANKS = 2
TASK = train_recall.Task(batch=1, length=20, keys=2, heads=1, dim=16)


def whole(model):
    return torch.compile(DistributedDataParallel(model), backend="kband", dynamic=False)


def split(model):
    """A bucket for each layer, at which Dynamo cuts the graph."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 64
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=1e-4), backend="kband", dynamic=False)


def sharded(model):
    model.compile(backend="kband", dynamic=False)
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


def recall():
    generator = torch.Generator().manual_seed(1)
    return train_recall.Model(TASK), lambda model, batch: model(*batch), lambda: TASK.draw(generator)


def mixed():
    return Model(), lambda model, batch: model(batch).square().mean(), lambda: torch.randn(1, 10, 8)


def train(wrap, problem, rank):
    """Each rank's gradients must be those of eager on the batches of both."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    model, loss, draw = problem()
    alone = copy.deepcopy(model)
    variant = wrap(model)
    optimisers = [torch.optim.SGD(x.parameters(), 0.1) for x in (model, alone)]
    for _ in range(2):
        batches = [draw() for _ in range(RANKS)]
        loss(variant, batches[rank]).backward()
        (sum(loss(alone, batch) for batch in batches) / RANKS).backward()
        gradients = [x.grad.full_tensor() if wrap is sharded else x.grad for x in model.parameters()]
        assert_matches(gradients, [x.grad for x in alone.parameters()])
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def first_kernel(request, report, note):
    space = derive(request.region)
    return space.build(space.starts()[0])


def main(folder, rank):
    pipeline.resolve = first_kernel  # the gate takes minutes in the interpreter
    graphs, replace_regions = [], entry.replace_regions
    entry.replace_regions = lambda job: graphs.append(replace_regions(job)) or graphs[-1]
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=5))
    found = {}
    for wrap, problem in (whole, recall), (split, mixed), (sharded, mixed):
        train(wrap, problem, rank)
        outcomes = [[x.reason or x.status, x.backward and x.backward.status] for graph in graphs for x in graph]
        found[wrap.__name__] = {"graphs": len(graphs), "outcomes": outcomes}
        graphs.clear()
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
