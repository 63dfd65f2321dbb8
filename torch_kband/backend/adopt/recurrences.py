"""Plain twins of mixers that transformers chunks by hand. Each takes the arguments of the function it stands for.

The cheap work before and after a loop is written here too, so that the kernel can take it in.
"""

from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _shared(x: Tensor, heads: int) -> Tensor:
    """[batch, time, groups, width], with each group repeated for the heads that share it."""
    batch, time, groups, width = x.shape
    return x[:, :, :, None].expand(batch, time, groups, heads // groups, width).flatten(2, 3)


def _start(given: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape, dtype=torch.float32) if given is None else given.float()


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Sequences are [batch, time, heads, width]. The log gate `g` is one for each head, or one for each key."""
    batch, time, heads, values = value.shape
    q, k, v = _shared(query, heads).float(), _shared(key, heads).float(), value.float()
    if use_qk_l2norm_in_kernel:
        q, k = _unit(q), _unit(k)
    q, rate = q * q.shape[-1] ** -0.5, beta.float()
    gate = (g if g.dim() == 4 else g[..., None]).float().exp()
    state, rows = _start(initial_state, v, batch, heads, k.shape[-1], values), []
    for t in range(time):
        address = k[:, t, :, :, None]
        state = gate[:, t, :, :, None] * state
        change = rate[:, t, :, None] * (v[:, t] - (address * state).sum(2))
        state = state + address * change[:, :, None]
        rows.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(rows, 1).to(query.dtype), state if output_final_state else None


def channel_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """A state space model with a decay for each entry of the state. Time is the last axis of each sequence."""
    batch, channels, time = hidden_states.shape
    step = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)[:, None]
    step = (F.softplus(step) if delta_softplus else step).float()
    drive, writes, reads = step * hidden_states.float(), B.float(), C.float()
    state, rows = _start(None, drive, batch, channels, A.shape[-1]), []
    for t in range(time):
        state = (step[:, :, t, None] * A).exp() * state + drive[:, :, t, None] * writes[:, None, :, t]
        rows.append((state * reads[:, None, :, t]).sum(2))
    out = torch.stack(rows, 2).to(hidden_states.dtype)
    out = out if D is None else out + D[:, None] * hidden_states
    out = out if z is None else out * F.silu(z)
    return (out, state) if return_last_state else out


def head_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, inf),
    return_final_states: bool = False,
) -> Any:
    """A state space model with one decay for each head. Sequences are [batch, time, heads, width]."""
    batch, time, heads, width = hidden_states.shape
    step = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit).float()
    x, writes, reads = hidden_states.float(), _shared(B, heads).float(), _shared(C, heads).float()
    gate, drive = (step * A.float()).exp(), step[..., None] * x
    state, rows = _start(initial_states, x, batch, heads, width, B.shape[-1]), []
    for t in range(time):
        state = gate[:, t, :, None, None] * state + drive[:, t, :, :, None] * writes[:, t, :, None]
        rows.append((state * reads[:, t, :, None]).sum(3))
    out = torch.stack(rows, 1)
    out = out if D is None else out + D[..., None] * x
    return (out, state) if return_final_states else out
