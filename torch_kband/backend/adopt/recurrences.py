"""Plain twins of mixers that transformers chunks by hand. Each takes the arguments of the function it stands for.

The cheap work before and after a loop is written here too, so that the kernel can take it in.
"""

from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kband.backend.ops.promises import Promise


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, time, groups, width] in float32, with each group repeated for the heads that share it."""
    batch, time, groups, width = x.shape
    return x[:, :, :, None].expand(batch, time, groups, heads // groups, width).flatten(2, 3).float()


def _start(given: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape, dtype=torch.float32) if given is None else given.float()


@Promise(any_length=True)
def delta_memory(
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
    q, k, v = _by_head(query, heads), _by_head(key, heads), _by_head(value, heads)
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


@Promise(any_length=True)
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


@Promise(any_length=True)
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
    x, writes, reads = _by_head(hidden_states, heads), _by_head(B, heads), _by_head(C, heads)
    gate, drive = (step * A.float()).exp(), step[..., None] * x
    state, rows = _start(initial_states, x, batch, heads, width, B.shape[-1]), []
    for t in range(time):
        state = gate[:, t, :, None, None] * state + drive[:, t, :, :, None] * writes[:, t, :, None]
        rows.append((state * reads[:, t, :, None]).sum(3))
    out = torch.stack(rows, 1)
    out = out if D is None else out + D[..., None] * x
    return (out, state) if return_final_states else out


def matrix_memory(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    igate: Tensor,
    fgate: Tensor,
    c_initial: Tensor | None = None,
    n_initial: Tensor | None = None,
    m_initial: Tensor | None = None,
    return_last_states: bool | None = None,
    mode: str | None = None,
) -> Any:
    """Exponential input gates, tamed by a running maximum. Sequences are [batch, heads, time, width]."""
    config, (batch, heads, time, keys) = self.config, key.shape
    q, k, v = query.float() * keys**-0.5, key.float(), value.float()
    opening, fading = igate.float(), F.logsigmoid(fgate.float())
    memory, total = _start(c_initial, v, batch, heads, keys, v.shape[-1]), _start(n_initial, v, batch, heads, keys)
    peak, rows = _start(m_initial, v, batch, heads, 1), []
    for t in range(time):
        faded = peak + fading[:, :, t, None]
        peak = torch.maximum(faded, opening[:, :, t, None])
        gate, write = (faded - peak).exp(), (opening[:, :, t, None] - peak).exp() * k[:, :, t]
        memory = gate[..., None] * memory + write[..., None] * v[:, :, t, None]
        total = gate * total + write
        scale = torch.maximum((q[:, :, t] * total).sum(2, keepdim=True).abs(), (-peak).exp()) + config.eps
        rows.append((q[:, :, t, :, None] * memory).sum(2) / scale)
    out, dtype = torch.stack(rows, 2).to(query.dtype), key.dtype
    if "train" in (mode or config.mode):
        if not (config.return_last_states if return_last_states is None else return_last_states):
            return out
    elif time % config.chunk_size:
        dtype = getattr(torch, config.inference_state_dtype)
    return out, (memory.to(dtype), total.to(dtype), peak.to(dtype))


@Promise(real=("slope_rate", "query_decay", "key_decay", "diagonal_decay"))  # the tables follow from the rate
def fading_attention(
    self: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A whole layer of linear attention with one fixed decay for each head."""
    (batch, time, _), heads, width = hidden_states.shape, self.num_attention_heads, self.head_dim
    features = self.act_fn(self.qkv_proj(hidden_states))
    if attention_mask is not None:
        features = (features * attention_mask[..., None]).to(features.dtype)
    q, k, v = features.view(batch, time, heads, 3, width).float().unbind(3)
    gate, state, rows = (-self.slope_rate.float()).exp(), _start(None, v, batch, heads, width, width), []
    for t in range(time):
        state = gate * state + k[:, t, :, :, None] * v[:, t, :, None]
        rows.append((q[:, t, :, :, None] * state).sum(2))
    mixed = self.norm(torch.stack(rows, 1).flatten(2).to(features.dtype))
    return self.out_proj(self.output_gate(hidden_states).sigmoid() * mixed), state.to(features.dtype)
