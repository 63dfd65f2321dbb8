"""Compile a linear-attention layer with kband, and show the kernel, its error and its speed-up over Inductor."""

import copy
import os
import statistics
from functools import partial

import torch
from torch import Tensor, nn

import torch_kband


class LinearAttention(nn.Module):
    """Written as in a paper: the whole time x time matrix, then a mask."""

    def __init__(self, heads: int, dim: int) -> None:
        super().__init__()
        self.heads, self.dim = heads, dim
        self.project_in = nn.Linear(heads * dim, 3 * heads * dim, bias=False)
        self.project_out = nn.Linear(heads * dim, heads * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, time, width = x.shape
        q, k, v = self.project_in(x).view(batch, time, 3, self.heads, self.dim).permute(2, 0, 3, 1, 4)
        mixed = torch.tril(q @ k.mT * self.dim**-0.5) @ v
        return self.project_out(mixed.transpose(1, 2).reshape(batch, time, width))


def show_errors(layer: nn.Module, compiled: nn.Module, x: Tensor) -> None:
    wide = copy.deepcopy(layer).double()
    truth = torch.cat([wide(sequence.double()) for sequence in x.split(1)])
    kband, eager = ((model(x) - truth).norm() / truth.norm() for model in (compiled, layer))
    print(f"Relative error against float64: kband {kband:.1e}, eager {eager:.1e}")


def show_speed(layer: nn.Module, compiled: nn.Module, x: Tensor) -> None:
    from triton.testing import do_bench

    models = (torch.compile(layer, dynamic=False), compiled)
    rounds = [[do_bench(partial(model, x), return_mode="median") for model in models] for _ in range(3)]
    inductor, kband = (statistics.median(times) for times in zip(*rounds))
    print(f"The whole layer, projections included: Inductor {inductor:.3f} ms, kband {kband:.3f} ms")
    print(f"Speed-up over Inductor on {torch.cuda.get_device_name()}: {inductor / kband:.1f}x")


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        # Half precision either way: older cards have no bfloat16 tensor cores.
        device, dtype = "cuda", torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        batch, heads, time, dim = 2, 16, 4096, 64
    else:
        print("No GPU: the kernel runs in Triton's interpreter, at a small size.")
        # Inductor would need a C++ compiler for the projections.
        os.environ.update(KBAND_INTERPRET="1", KBAND_FALLBACK="eager")
        device, dtype = "cpu", torch.float32
        batch, heads, time, dim = 1, 2, 128, 16
    print(f"Compiling linear attention: batch {batch}, {heads} heads, {time} tokens, head size {dim}, {dtype}")
    torch.manual_seed(0)
    layer = LinearAttention(heads, dim).to(device, dtype)
    x = torch.randn(batch, time, heads * dim, device=device, dtype=dtype)

    report = torch_kband.explain(layer, x)
    sources = [region.source for region in report.regions if region.status == "replaced"]
    print("", *sources, report, "", sep="\n")
    if not sources:
        raise SystemExit("kband replaced no region, so there is no kernel to show.")

    compiled = torch.compile(layer, backend="kband", dynamic=False)
    show_errors(layer, compiled, x)
    if on_gpu:
        show_speed(layer, compiled, x)
    else:
        print("The interpreter says nothing about speed, so no speed-up is claimed.")


if __name__ == "__main__":
    main()
