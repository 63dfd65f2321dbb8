"""Attention variants as papers write them: the whole T x T score matrix, then a mask.

Tensors are [batch, heads, time, dim].
"""

import torch
import torch.nn.functional as F


def _causal(t, device):
    return torch.ones(t, t, dtype=torch.bool, device=device).tril()


def causal_linear(q, k, v):
    return torch.tril(q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5) @ v


def normalized_linear(q, k, v):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    scores = torch.einsum("bhid,bhjd->bhij", q, k).masked_fill(~_causal(q.shape[2], q.device), 0)
    return scores @ v / (scores.sum(-1, keepdim=True) + 1e-6)


def cumsum_linear(q, k, v):
    states = (k.unsqueeze(-1) * v.unsqueeze(-2)).cumsum(2)
    return torch.einsum("bhtd,bhtde->bhte", q * q.shape[-1] ** -0.5, states)


def retention(q, k, v):
    heads, t = q.shape[1], q.shape[2]
    gamma = 1 - 2.0 ** (-5.0 - torch.arange(heads, device=q.device))
    position = torch.arange(t, device=q.device)
    distance = position[:, None] - position[None, :]
    decay = torch.where(distance >= 0, gamma[:, None, None] ** distance.clamp(min=0), 0.0)
    return ((q @ k.mT) * q.shape[-1] ** -0.5 * decay.to(q.dtype)) @ v


def scalar_gated(q, k, v, log_gate):
    total = log_gate.cumsum(-1)
    gap = (total[..., :, None] - total[..., None, :]).masked_fill(~_causal(q.shape[2], q.device), float("-inf"))
    return ((q @ k.mT) * q.shape[-1] ** -0.5 * gap.exp().to(q.dtype)) @ v


def taylor(q, k, v):
    s = q @ k.mT * q.shape[-1] ** -0.5
    weights = (1 + s + 0.5 * s * s) * _causal(q.shape[2], q.device)
    return weights @ v / (weights.sum(-1, keepdim=True) + 1e-6)


def forgetting(q, k, v, log_gate):
    total = log_gate.cumsum(-1)
    scores = (q @ k.mT).float() * q.shape[-1] ** -0.5 + total[..., :, None] - total[..., None, :]
    scores = scores.masked_fill(~_causal(q.shape[2], q.device), float("-inf"))
    return scores.softmax(-1).to(v.dtype) @ v


def sigmoid(q, k, v):
    t = q.shape[2]
    weights = torch.sigmoid(q @ k.mT * q.shape[-1] ** -0.5 - 6.0)
    return torch.where(_causal(t, q.device), weights, 0.0) @ v


def stick_breaking(q, k, v):
    earlier = _causal(q.shape[2], q.device).tril(-1)
    z = (q @ k.mT).float() * q.shape[-1] ** -0.5
    log_pass = F.logsigmoid(-z).masked_fill(~earlier, 0.0)
    passed = log_pass.flip(-1).cumsum(-1).flip(-1) - log_pass
    return (F.logsigmoid(z) + passed).exp().masked_fill(~earlier, 0.0).to(v.dtype) @ v


def matrix_lstm(q, k, v, log_gate, input_gate):
    total = log_gate.cumsum(-1)
    log_d = total[..., :, None] - total[..., None, :] + input_gate[..., None, :]
    log_d = log_d.masked_fill(~_causal(q.shape[2], q.device), float("-inf"))
    peak = log_d.amax(-1, keepdim=True)
    weights = (q @ k.mT).float() * q.shape[-1] ** -0.5 * (log_d - peak).exp()
    norm = torch.maximum(weights.sum(-1, keepdim=True).abs(), (-peak).exp())
    return (weights / (norm + 1e-6)).to(v.dtype) @ v


def windowed_softcap(q, k, v, sinks):
    """Grouped keys, a tanh cap, a sliding window and one sink logit per head."""
    b, heads, t, d = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scores = 30.0 * torch.tanh((q @ k.mT).float() * d**-0.5 / 30.0)
    position = torch.arange(t, device=q.device)
    distance = position[:, None] - position[None, :]
    scores = scores.masked_fill((distance < 0) | (distance >= max(t // 8, 1)), float("-inf"))
    with_sink = torch.cat([scores, sinks.view(1, heads, 1, 1).expand(b, heads, t, 1)], -1)
    return with_sink.softmax(-1)[..., :-1].to(v.dtype) @ v
