"""Train a small model with a new mixer on associative recall, in eager and with kband, and plot both loss curves."""

import argparse
import copy
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_kband

Curve = list[tuple[float, float]]  # seconds and loss


@torch_kband.op
def crowded_delta(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor) -> Tensor:
    """A gated delta rule that also counts its keys, and turns down answers from where the memory is crowded."""
    memory = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1], dtype=torch.float32)
    crowd, answers = torch.zeros_like(memory[..., 0]), []
    for q_t, k_t, v_t, g_t, b_t in zip(*(x.float().unbind(2) for x in (q, k, v, log_gate, beta))):
        memory = memory * g_t.exp()[..., None, None]
        surprise = v_t - torch.einsum("bhk,bhkv->bhv", k_t, memory)
        memory = memory + k_t[..., None] * (b_t[..., None] * surprise)[..., None, :]
        crowd = g_t.exp()[..., None] * crowd + b_t[..., None] * k_t
        damping = torch.rsqrt(1 + 0.01 * (q_t * crowd).sum(-1, keepdim=True) ** 2)
        answers.append(torch.einsum("bhk,bhkv->bhv", q_t, memory) * damping)
    return torch.stack(answers, 2).to(v.dtype)


@dataclass(frozen=True)
class Task:
    """Keys alternate with values. Each sequence has its own pairs, so a value is known only once its key was seen."""

    batch: int
    length: int
    keys: int
    heads: int
    dim: int

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Tokens, and at each key that occurred before, the value that follows. Other targets are ignored."""
        keys = torch.randint(self.keys, (self.batch, self.length // 2), generator=generator)
        values = torch.randint(self.keys, (self.batch, self.keys), generator=generator).gather(1, keys)
        is_known = F.one_hot(keys, self.keys).cumsum(1).gather(2, keys[..., None])[..., 0] > 1
        targets = torch.stack([values.where(is_known, -100), torch.full_like(values, -100)], 2)
        return torch.stack([keys, self.keys + values], 2).flatten(1), targets.flatten(1)


class Model(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.heads, width = task.heads, task.heads * task.dim
        self.embed = nn.Embedding(2 * task.keys, width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.gates = nn.Linear(width, 2 * task.heads)
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, task.keys))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embed(tokens)
        previous = F.pad(x[:, :-1], (0, 0, 1, 0))
        projected = (self.query(x), self.key(previous), self.value(x))
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projected)
        q, k = (F.normalize(each, dim=-1).to(v.dtype) for each in (q, k))
        keep, write = self.gates(x).float().transpose(1, 2).chunk(2, 1)
        mixed = crowded_delta(q, k, v, F.logsigmoid(keep + 5), write.sigmoid())
        logits = self.head(mixed.transpose(1, 2).flatten(2).float())
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model: nn.Module, loss_of: Callable[..., Tensor], task: Task, steps: int, device: str) -> Curve:
    """Every run sees the same batches. The clock includes compiling."""
    generator = torch.Generator().manual_seed(1)
    batches = [[x.to(device) for x in task.draw(generator)] for _ in range(steps)]
    optimiser, curve, start = torch.optim.AdamW(model.parameters(), lr=3e-3), [], time.perf_counter()
    for tokens, targets in batches:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(tokens, targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        value = loss.item()
        curve.append((time.perf_counter() - start, value))
    return curve


def summary(curve: Curve) -> str:
    (first, _), *later = curve
    return f"first step {first:.1f} s, then {(later[-1][0] - first) / len(later) * 1e3:.1f} ms a step"


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    whole, later = figure.subplots(1, 2, sharey=True)
    for name, curve in curves.items():
        times, losses = zip(*curve)
        whole.plot(times, losses, label=f"{name}: {summary(curve)}")
        later.plot([seconds - times[0] for seconds in times], losses)
    whole.set(xlabel="seconds, with compiling and any search", ylabel="loss", yscale="log", xlim=(0, None))
    later.set(xlabel="seconds after the first step")
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> dict[str, Curve]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80 if device == "cuda" else 8)
    parser.add_argument("--plot", type=Path, default=Path("build/recall.svg"), help="the curves go beside it as JSON")
    options = parser.parse_args(argv)
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    os.environ.setdefault("KBAND_BUDGET_SECONDS", "4")  # for each pass. The next run finds both in the cache
    task = Task(batch=16, length=512, keys=32, heads=4, dim=64)
    if device == "cpu":
        print("No GPU: a tiny model trains in Triton's interpreter, which says nothing about speed.")
        os.environ.update(KBAND_INTERPRET="1", KBAND_FALLBACK="eager")
        task = Task(batch=2, length=40, keys=4, heads=1, dim=16)
    torch.manual_seed(0)
    model = Model(task).to(device)
    twin = copy.deepcopy(model)
    curves = {
        "eager": train(model, model, task, options.steps, device),
        "kband": train(twin, torch.compile(twin, backend="kband"), task, options.steps, device),
    }
    for name, curve in curves.items():
        print(f"{name}: loss {curve[0][1]:.4f} to {curve[-1][1]:.4f}; {summary(curve)}", flush=True)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    options.plot.with_suffix(".json").write_text(json.dumps(curves))
    plot(curves, options.plot)
    print(f"Wrote {options.plot} and {options.plot.with_suffix('.json')}")
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        print(torch_kband.explain(twin, *(x.to(device) for x in task.draw(torch.Generator()))))
    return curves


if __name__ == "__main__":
    main()
