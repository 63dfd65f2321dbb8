"""One token with a carried state: the loop marked with `torch_kband.op`, against the same loop under Inductor."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import table
from benchmarks.cases import MATRIX_STATE, Case, Size, build_case
from benchmarks.compare import compare
from benchmarks.options import make_parser, parse
from benchmarks.results import Cell, ResultFile, aligned, median, ratio

BACKENDS = ("kband", "inductor")
FIGURES = ("gpu_ms", "call_ms", "host_us")

# Each is the workload of its name, with a state that it takes and returns.


def gated_linear(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_gates: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for t in range(q.shape[2]):
        update = k[:, :, t, :, None].float() * v[:, :, t, None, :].float()
        state = state * log_gates[:, :, t, :, None].exp() + update
        outputs.append((q[:, :, t, :, None].float() * state).sum(-2))
    return (torch.stack(outputs, 2) * q.shape[-1] ** -0.5).to(v.dtype), state


def gated_delta(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = []
    for q_t, k_t, v_t, g_t, b_t in zip(*(x.float().unbind(2) for x in (q, k, v, log_gate, beta))):
        state = state * g_t.exp()[..., None, None]
        error = (v_t - (state * k_t[..., None]).sum(-2)) * b_t[..., None]
        state = state + k_t[..., None] * error[..., None, :]
        outputs.append(q_t[..., None, :] @ state)
    return (torch.cat(outputs, 2) * q.shape[-1] ** -0.5).to(v.dtype), state


def selective_scan(
    state: Tensor, x: Tensor, step: Tensor, log_a: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    dt, outputs = F.softplus(step.float() - 2.0), []
    decay = torch.exp(dt[..., None] * -log_a.exp())
    drive = dt[..., None] * b[:, :, None, :].float() * x[..., None].float()
    for t in range(x.shape[1]):
        state = decay[:, t] * state + drive[:, t]
        outputs.append(torch.einsum("bcn,bn->bc", state, c[:, t].float()))
    return torch.stack(outputs, 1).to(x.dtype), state


def gated_unit(state: Tensor, x: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    a, out = torch.exp(-0.5 * torch.sigmoid(step.float())), torch.zeros_like(x)
    drive = torch.sqrt(1 - a * a) * x.float()
    for t in range(x.shape[1]):
        state = a[:, t] * state + drive[:, t]
        out[:, t] = state.to(x.dtype)
    return out, state


STEPS = {fn.__name__: fn for fn in (gated_linear, gated_delta, selective_scan, gated_unit)}


def build_step(name: str, size: Size) -> Case:
    case = build_case(name, replace(size, time=1))
    if name in MATRIX_STATE:
        shape = (size.batch, size.heads, size.dim, size.dim)
    else:
        shape = (size.batch, *(case.inputs[2].shape if name == "selective_scan" else case.inputs[0].shape[2:]))
    return replace(case, fn=STEPS[name], inputs=(torch.randn(shape, device=size.device), *case.inputs))


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("benchmarks.decode", __doc__, "decode.json")
    options = parse(parser, argv, STEPS)
    if others := [name for name in options.names if name not in STEPS]:
        parser.error(f"no decoding step for {', '.join(others)}; choose from {', '.join(STEPS)}")
    size = replace(options.size, time=1)
    file, rows = ResultFile(options.output, size), []
    for workload in options.names:
        cells: dict[str, Cell] = {backend: {} for backend in BACKENDS}
        compare(workload, size, cells, build=build_step)
        ratios = {key: ratio(median(cells["inductor"], key), median(cells["kband"], key)) for key in FIGURES}
        file.add("workloads", workload, {"over_inductor": ratios, "contenders": cells})
        rows.append([workload, *ratios.values(), table.kband_status(cells["kband"])])
        print(table.details(workload, cells), flush=True)
    heading = ["x inductor", "GPU time", "whole call", "host time", "status"]
    print("", file.heading, aligned([heading, *rows]), f"Wrote {options.output}", sep="\n")


if __name__ == "__main__":
    main()
