"""Random programs with views, writes and shared tensors do the same with their regions replaced as in eager."""

import random

import pytest
import torch

from tests.backend.graphs import sharing

# Each makes a [6, 6, 6] tensor from two, with operations that give the same bits whatever the layout.
VALUES = [
    *[
        "{a}.sort(dim={dim}, stable=True).values",
        "{a}.cummax({dim}).values",
        "{a}.gather({dim}, {b}.argsort(dim={dim}, stable=True))",
    ]
    * 2,
    *["{a} + {b}", "{a} * 0.5", "torch.maximum({a}, -{b})", "{a} - {b}.amax({dim}, keepdim=True)", "{a}.clone()"],
    *["{a}.transpose({dim}, 0)", "{a}[:, :1].expand(6, 6, 6)", "{a}.contiguous()", "{a}.view_as({b})", "{a}[None][0]"],
    *["torch.cat({a}.chunk(2, {dim})[::-1], {dim})", "{a}.split(1, {dim})[2].expand(6, 6, 6)", "{a} + torch.arange(6)"],
    *["{a} + {b}.topk(2, {dim}).values.amin({dim}, keepdim=True)", "{a} + torch.rand(6)", "{a}.double().neg().float()"],
    *["sum({a}.sort(dim={dim}, stable=True))", "torch.zeros_like({a}) + 1", "torch.ones(6, 6, 6)"],
]
WRITES = [
    "{a}.mul_(2)",
    "{a}[1] = 3",
    "{a}[:, 2].neg_()",
    "{a}.add_({b} * 2)",
    "{a}.scatter_({dim}, {b}.argsort(dim={dim}, stable=True), {b} * 2)",
]


def program(seed):
    """The source of a function. It is run as it is written, to keep writes away from expanded tensors."""
    rng, names, lines = random.Random(seed), ["x", "y"], []
    scope = {"torch": torch, "x": torch.randn(6, 6, 6), "y": torch.randn(6, 6, 6)}
    while len(lines) < 14:
        a, b, writes = rng.choice(names[-4:]), rng.choice(names), rng.random() < 0.18
        text = rng.choice(WRITES if writes else VALUES).format(a=a, b=b, dim=rng.randrange(3))
        if writes and 0 in scope[a].stride():
            continue
        lines.append(text if writes else f"t{len(names)} = {text}")
        exec(lines[-1], scope)
        names += [] if writes else [f"t{len(names)}"]
    returned = ", ".join([names[-1], *rng.sample(names, 3)])
    return "def function(x, y):\n" + "".join(f"    {line}\n" for line in [*lines, f"return {returned}"])


def effects(function):
    torch.manual_seed(0)
    inputs = torch.randn(6, 6, 6), torch.randn(6, 6, 6)
    tensors = [*function(*inputs), *inputs]
    return [x.tolist() for x in tensors], sharing(tensors), torch.rand(1).item()


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60, 6))])
def test_random_programs_do_what_eager_does(first, standing_in):
    for seed in range(first, first + 6):
        torch._dynamo.reset()  # functions without a file share one recompile limit
        scope = {"torch": torch}
        exec(program(seed), scope)
        assert effects(standing_in.compile(scope["function"])) == effects(scope["function"]), program(seed)
    assert sum(region.status == "replaced" for region in standing_in.regions) >= 3
