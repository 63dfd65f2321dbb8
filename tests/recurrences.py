"""Recurrences and spellings beyond the benchmark workloads. A parameter's name says how its input is drawn."""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Entry(NamedTuple):
    function: Callable
    lowering: str  # the one that suits it best

    def inputs(self, length=19, dtype=torch.float32, device="cpu", **sizes):
        return draw_inputs(self.function, length, dtype, device, **sizes)


RECURRENCES = {}  # name: Entry


def recurrence(lowering):
    def register(function):
        RECURRENCES[function.__name__] = Entry(function, lowering)
        return function

    return register


def draw_inputs(function, length=19, dtype=torch.float32, device="cpu", batch=1, heads=2, key=16, value=12, width=6):
    """Also for the benchmark workloads. Matrix states are [key, value]; vector states have `width` channels."""
    tokens, series, hidden = (batch, heads, length), (batch, length, width), 4

    def normal(*shape):
        return torch.randn(*shape, device=device)

    def uniform(*shape):
        return torch.rand(*shape, device=device)

    def unit(*shape):
        return F.normalize(normal(*shape), dim=-1)

    draw = {
        # [batch, heads, time, ...]
        **dict.fromkeys(("q", "q2", "k"), lambda: normal(*tokens, key)),
        **dict.fromkeys(("v", "gate_v"), lambda: normal(*tokens, value)),
        **dict.fromkeys(("logit", "forget_logit"), lambda: normal(*tokens)),
        "unit_k": lambda: unit(*tokens, key),
        "beta": lambda: normal(*tokens).sigmoid(),
        "gate": lambda: (normal(*tokens) + 3).sigmoid(),
        "gates": lambda: (normal(*tokens, key) + 3).sigmoid(),
        "value_gates": lambda: (normal(*tokens, value) + 3).sigmoid(),
        "log_gate": lambda: F.logsigmoid(normal(*tokens) + 3),
        "log_gates": lambda: F.logsigmoid(normal(*tokens, key) + 3),
        **{f"unit_k{n}": lambda n=n: unit(*tokens, n, key) for n in (2, 3)},
        **{f"v{n}": lambda n=n: normal(*tokens, n, value) for n in (2, 3)},
        **{f"beta{n}": lambda n=n: normal(*tokens, n).sigmoid() for n in (2, 3)},
        # [batch, time, heads, ...]
        **dict.fromkeys(("qt", "kt"), lambda: normal(batch, length, heads, key)),
        **dict.fromkeys(("group_b", "group_c"), lambda: normal(batch, length, heads, key)),
        "vt": lambda: normal(batch, length, heads, value),
        "grouped_x": lambda: normal(batch, length, 2 * heads, value),
        "grouped_dt": lambda: normal(batch, length, 2 * heads),
        # Parameters and initial states
        **dict.fromkeys(("grouped_rate", "grouped_skip"), lambda: normal(2 * heads) / 2),
        "gamma": lambda: torch.linspace(0.8, 0.98, heads, device=device),
        "bonus": lambda: normal(heads, key),
        "norm_weight": lambda: 1 + normal(value) / 4,
        "memory": lambda: normal(batch, heads, key, value),
        # [batch, time, channels]
        **dict.fromkeys(("x", "step"), lambda: normal(*series)),
        **dict.fromkeys(("b", "c"), lambda: normal(batch, length, hidden)),
        **{f"x{n}": lambda n=n: normal(batch, length, n * width) for n in (3, 4)},
        "decay": lambda: (normal(*series) + 2).sigmoid(),
        "log_decay": lambda: F.logsigmoid(normal(*series) + 2),
        "signal": lambda: normal(batch, length),
        "done": lambda: uniform(batch, length) < 0.15,
        # [time, batch, channels]
        **dict.fromkeys(("xs", "ys"), lambda: normal(length, batch, width)),
        # Parameters and initial states
        **dict.fromkeys(("rate", "angle", "bias"), lambda: normal(width)),
        **dict.fromkeys(("h0", "c0"), lambda: normal(batch, width)),
        **{f"weight{n}": lambda n=n: normal(n * width, width) / (2 * width**0.5) for n in (1, 3, 4)},
        "diagonals": lambda: normal(4, width) / 4,
        "log_a": lambda: normal(width, hidden) / 2,
        "transition": lambda: normal(width, width).softmax(-1),
        "pair": lambda: normal(batch, length, width, 2),
    }
    drawn = (draw[name]() for name in inspect.signature(function).parameters)
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in drawn)


def _zeros(k, v):
    return k.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1])


def _outer(a, b):
    return a.unsqueeze(-1) * b.unsqueeze(-2)


def _read(q, state):
    return torch.einsum("bhk,bhkv->bhv", q, state)


# Matrix states


@recurrence("chunked")
def running_outer_products(q, k, v):
    state, outputs = 0, []
    for q_t, k_t, v_t in zip(q.split(1, dim=2), k.split(1, dim=2), v.split(1, dim=2)):
        state = state + k_t.mT @ v_t
        outputs.append(q_t @ state)
    return torch.cat(outputs, dim=2)


@recurrence("chunked")
def fixed_decay_time_second(qt, kt, vt, gamma):
    batch, length, heads, key = qt.shape
    state = torch.zeros(batch, heads, key, vt.shape[-1], dtype=qt.dtype, device=qt.device)
    out, t = torch.empty_like(vt), 0
    while t < length:
        state = gamma.view(1, -1, 1, 1) * state + _outer(kt[:, t], vt[:, t])
        out[:, t] = _read(qt[:, t], state) / math.sqrt(key)
        t += 1
    return out


@recurrence("chunked")
def mamba2_grouped(grouped_x, grouped_dt, grouped_rate, group_b, group_c, grouped_skip):
    x, dt, a = grouped_x.float(), F.softplus(grouped_dt.float() - 2), -grouped_rate.float().exp()
    b, c = (z.float().repeat_interleave(2, dim=2) for z in (group_b, group_c))
    state, ys = x.new_zeros(x.shape[0], x.shape[2], x.shape[3], b.shape[-1]), []
    for t in range(x.shape[1]):
        fade = torch.exp(dt[:, t] * a)[..., None, None]
        state = state * fade + torch.einsum("bh,bhn,bhp->bhpn", dt[:, t], b[:, t], x[:, t])
        ys.append(torch.einsum("bhpn,bhn->bhp", state, c[:, t]) + grouped_skip[:, None] * x[:, t])
    return torch.stack(ys, dim=1).to(grouped_x.dtype), state


@recurrence("chunked")
def householder_with_eye(q, unit_k, v, beta):
    eye = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)
    state, outputs = _zeros(unit_k, v), []
    for t in range(q.shape[2]):
        k_t, b_t = unit_k[:, :, t, :, None], beta[:, :, t, None, None]
        state = (eye - b_t * k_t @ k_t.mT) @ state + b_t * k_t @ v[:, :, t, None, :]
        outputs.append((state.mT @ q[:, :, t, :, None]).squeeze(-1))
    return torch.stack(outputs, dim=-2)


@recurrence("chunked")
def delta_values_first(q, unit_k, v, gate, beta):
    state, outputs = _zeros(v, unit_k), []
    for t in range(q.size(2)):
        k_t = unit_k.select(2, t)
        state = gate[:, :, t, None, None] * state
        recalled = torch.einsum("bhvk,bhk->bhv", state, k_t)
        state = state - beta[:, :, t, None, None] * _outer(recalled - v.select(2, t), k_t)
        outputs.append(torch.einsum("bhvk,bhk->bhv", state, q.select(2, t)))
    return torch.stack(outputs).permute(1, 2, 0, 3), state


@recurrence("chunked")
def delta_with_memory(q, unit_k, v, log_gate, beta, memory):
    state, out = memory.float(), torch.zeros_like(v)
    for t in range(v.shape[2]):
        k_t = unit_k[:, :, t].float()
        state = state * log_gate[:, :, t, None, None].float().exp()
        state = state + _outer(k_t * beta[:, :, t, None], v[:, :, t] - _read(k_t, state))
        out[:, :, t] = _read(q[:, :, t].float(), state)
    return out, state


@recurrence("chunked")
def channel_gates_with_memory(q, k, v, log_gates, memory):
    state, outputs = memory.float(), []
    for q_t, k_t, v_t, g_t in zip(*(z.float().unbind(2) for z in (q, k, v, log_gates))):
        state = torch.addcmul(g_t.exp()[..., None] * state, k_t[..., None], v_t[..., None, :])
        outputs.append(_read(q_t, state))
    return torch.stack(outputs, 2).to(v.dtype), state


@recurrence("chunked")
def delta_product_of_two(q, unit_k2, v2, beta2):
    state, outputs = _zeros(q, v2), []
    for t in range(q.shape[2]):
        for j in range(2):
            k_j = unit_k2[:, :, t, j]
            state = state + 2 * beta2[:, :, t, j, None, None] * _outer(k_j, v2[:, :, t, j] - _read(k_j, state))
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def gated_delta_product_of_three(q, unit_k3, v3, beta3, log_gate):
    state, outputs = _zeros(q, v3), []
    for t in range(q.shape[2]):
        state = state * log_gate[:, :, t].exp()[..., None, None]
        for k_j, v_j, b_j in zip(unit_k3[:, :, t].unbind(2), v3[:, :, t].unbind(2), beta3[:, :, t].unbind(2)):
            error = v_j - (state * k_j[..., None]).sum(2)
            state = state + _outer(k_j, error * b_j[..., None])
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2), state


@recurrence("chunked")
def rank_two_transition(q, k, v, gates, unit_k2, beta2):
    down, up = unit_k2, -0.5 * (unit_k2 * beta2[..., None]).mT
    state, outputs = _zeros(k, v), []
    for t in range(q.shape[2]):
        mixed = up[:, :, t] @ (down[:, :, t] @ state)
        state = gates[:, :, t, :, None] * state + mixed + _outer(k[:, :, t], v[:, :, t])
        outputs.append(q[:, :, t : t + 1] @ state)
    return torch.cat(outputs, 2)


@recurrence("chunked")
def plain_gates_in_place(q, k, v, gates):
    state, out = _zeros(k, v), v.new_empty(v.shape)
    for t in range(q.shape[2]):
        state *= gates[:, :, t].unsqueeze(-1)
        state += _outer(k[:, :, t], v[:, :, t])
        out[:, :, t].copy_(_read(q[:, :, t], state))
    return out


@recurrence("stepped")
def gates_on_values(q, k, v, value_gates):
    state, outputs = _zeros(k, v), []
    for t in range(q.shape[2]):
        state = state * value_gates[:, :, t, None, :] + _outer(k[:, :, t], v[:, :, t])
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def hgrn2(q, k, v):
    forget = torch.sigmoid(k + 2)
    state, outputs = _zeros(k, v), []
    for t, f_t in enumerate(forget.unbind(2)):
        state = torch.diag_embed(f_t) @ state + _outer(1 - f_t, v[:, :, t])
        outputs.append(_read(F.silu(q[:, :, t]), state))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def decay_after_the_write(q, k, v, log_gates):
    state, outputs = _zeros(k, v), []
    for t in range(q.shape[2]):
        state = (state + _outer(k[:, :, t], v[:, :, t])) * log_gates[:, :, t, :, None].exp()
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def blended_memory(q, k, v, beta, memory):
    outputs = []
    for t in range(q.shape[2]):
        outputs.append(_read(q[:, :, t], memory))
        memory = torch.lerp(memory, _outer(k[:, :, t], v[:, :, t]), beta[:, :, t, None, None] / 4)
    return torch.stack(outputs, 2), memory


@recurrence("chunked")
def packed_documents(q, k, v, gate, done):
    state, outputs = _zeros(k, v), []
    for t in range(q.shape[2]):
        state = state.masked_fill(done[:, t, None, None, None], 0.0)
        state = gate[:, :, t, None, None] * state + _outer(k[:, :, t], v[:, :, t])
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def normalised_linear(q, k, v):
    q, k = F.elu(q) + 1, F.elu(k) + 1
    state, total, outputs = _zeros(k, v), torch.zeros_like(k[:, :, 0]), []
    for t in range(q.shape[2]):
        state, total = state + _outer(k[:, :, t], v[:, :, t]), total + k[:, :, t]
        outputs.append(_read(q[:, :, t], state) / ((q[:, :, t] * total).sum(-1, keepdim=True) + 1e-6))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def mlstm(q, k, v, logit, forget_logit):
    cell, total, peak, outputs = _zeros(k, v), torch.zeros_like(k[:, :, 0]), torch.zeros_like(logit[:, :, 0]), []
    for t in range(q.shape[2]):
        faded = F.logsigmoid(forget_logit[:, :, t] + 3) + peak
        peak = torch.max(faded, logit[:, :, t])
        keep, write = (faded - peak).exp()[..., None], (logit[:, :, t] - peak).exp()[..., None]
        k_t = k[:, :, t] / math.sqrt(k.shape[-1])
        cell = keep[..., None] * cell + write[..., None] * _outer(k_t, v[:, :, t])
        total = keep * total + write * k_t
        bound = torch.maximum((total * q[:, :, t]).sum(-1).abs(), torch.exp(-peak))
        outputs.append(_read(q[:, :, t], cell) / bound[..., None])
    return torch.stack(outputs, 2)


@recurrence("chunked")
def norm_inside_the_step(q, k, v, log_gate, gate_v, norm_weight):
    state, outputs = _zeros(k, v), []
    for t in range(q.shape[2]):
        state = log_gate[:, :, t, None, None].exp() * state + _outer(k[:, :, t], v[:, :, t])
        read = _read(q[:, :, t], state)
        read = read * torch.rsqrt(read.pow(2).mean(-1, keepdim=True) + 1e-2) * norm_weight
        outputs.append(read * F.silu(gate_v[:, :, t]))
    return torch.stack(outputs, 1).flatten(2)


@recurrence("chunked")
def two_queries(q, q2, unit_k, v, beta):
    state, before, after = _zeros(unit_k, v), [], []
    for t in range(q.shape[2]):
        before.append(_read(q2[:, :, t], state))
        k_t = unit_k[:, :, t]
        state = state + _outer(beta[:, :, t, None] * k_t, v[:, :, t] - _read(k_t, state))
        after.append(_read(q[:, :, t], state))
    return torch.stack(before, 2), torch.stack(after, 2)


@recurrence("chunked")
def looking_ahead(q, k, v, log_gates):
    state, outputs = _zeros(k, v), []
    for t in reversed(range(q.shape[2])):
        state = log_gates[:, :, t, :, None].exp() * state + _outer(k[:, :, t], v[:, :, t])
        outputs.insert(0, _read(q[:, :, t], state))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def mean_of_outer_products(q, k, v):
    state, outputs = _zeros(k, v), []
    for t in range(q.shape[2]):
        state = state * (t / (t + 1)) + _outer(k[:, :, t], v[:, :, t]) / (t + 1)
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2)


@recurrence("chunked")
def final_memory_only(unit_k, v, beta):
    state = _zeros(unit_k, v)
    for k_t, v_t, b_t in zip(unit_k.unbind(2), v.unbind(2), beta.unbind(2)):
        state = state + b_t[..., None, None] * _outer(k_t, v_t - _read(k_t, state))
    return state


@recurrence("stepped")
def longhorn_like(q, k, v, value_gates):
    """The decay depends on both indices of the state, and does not factorise."""
    state, outputs = _zeros(v, k), []
    for t in range(q.shape[2]):
        k_t, b_t = k[:, :, t], value_gates[:, :, t]
        size = b_t / (1 + b_t * k_t.square().sum(-1, keepdim=True))
        state = (1 - _outer(size, k_t.square())) * state + _outer(size * v[:, :, t], k_t)
        outputs.append((state * q[:, :, t, None, :]).sum(-1))
    return torch.stack(outputs, 2)


@recurrence("stepped")
def memory_with_momentum(q, unit_k, v, gate, beta):
    state, velocity, outputs = _zeros(unit_k, v), _zeros(unit_k, v), []
    for t in range(q.shape[2]):
        k_t = unit_k[:, :, t]
        gradient = _outer(k_t, _read(k_t, state) - v[:, :, t])
        velocity = 0.5 * velocity - 0.5 * beta[:, :, t, None, None] * gradient
        state = gate[:, :, t, None, None] * state + velocity
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2)


@recurrence("stepped")
def squashed_memory(q, unit_k, v, gate):
    state, outputs = _zeros(unit_k, v), []
    for t in range(q.shape[2]):
        state = torch.tanh(gate[:, :, t, None, None] * state + _outer(unit_k[:, :, t], v[:, :, t]))
        outputs.append(_read(q[:, :, t], state))
    return torch.stack(outputs, 2)


# Vector states in language models


@recurrence("scanned")
def min_gru(x, step, h0):
    h, outputs = h0, []
    for x_t, z_t in zip(x.unbind(1), step.sigmoid().unbind(1)):
        h = (1 - z_t) * h + z_t * x_t
        outputs.append(h)
    return torch.stack(outputs, 1), h


@recurrence("scanned")
def log_gated_sum(x, log_decay, h0):
    h, out = h0.float(), torch.empty_like(x)
    for t in range(x.shape[1]):
        h = log_decay[:, t].float().exp() * h + x[:, t]
        out[:, t] = h
    return out, h


@recurrence("scanned")
def channels_first_gates(x, decay):
    x, decay = x.transpose(1, 2), decay.transpose(1, 2)
    h, pieces = torch.zeros_like(x[..., :1]), []
    for t in range(x.shape[-1]):
        h = decay[..., t : t + 1] * h + x[..., t : t + 1]
        pieces.append(h)
    return torch.cat(pieces, -1)


@recurrence("scanned")
def reversed_with_residual(x, decay):
    """The reversed half of a bidirectional layer."""
    h, outputs = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1] - 1, -1, -1):
        h = decay[:, t] * h + x[:, t]
        outputs.append(h)
    return torch.stack(outputs[::-1], 1) + x


@recurrence("stepped")
def gru(x3, weight3, h0):
    h, outputs = h0, []
    for x_t in x3.unbind(1):
        (x_r, x_z, x_n), (h_r, h_z, h_n) = x_t.chunk(3, -1), F.linear(h, weight3).chunk(3, -1)
        reset, update = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
        h = (1 - update) * torch.tanh(x_n + reset * h_n) + update * h
        outputs.append(h)
    return torch.stack(outputs, 1), h


@recurrence("stepped")
def lstm(x4, weight4, h0, c0):
    h, c, outputs = h0, c0, []
    for t in range(x4.shape[1]):
        i, f, g, o = (x4[:, t] + h @ weight4.T).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        outputs.append(h.unsqueeze(1))
    return torch.cat(outputs, 1), (h, c)


@recurrence("stepped")
def slstm(x4, diagonals):
    gates = x4.float().unflatten(-1, (4, -1))
    h = c = n = m = gates.new_zeros(gates.shape[0], gates.shape[-1])
    outputs = []
    for t in range(gates.shape[1]):
        i, f, z, o = (gates[:, t] + diagonals * h[:, None]).unbind(1)
        faded = F.logsigmoid(f) + m
        m = torch.maximum(faded, i)
        keep, write = torch.exp(faded - m), torch.exp(i - m)
        c, n = keep * c + write * z.tanh(), keep * n + write
        h = o.sigmoid() * c / n
        outputs.append(h)
    return torch.stack(outputs, 1).to(x4.dtype)


@recurrence("stepped")
def elman_time_first(xs, weight1, bias):
    h, out = xs.new_zeros(xs.shape[1:]), torch.empty_like(xs)
    for t, x_t in enumerate(xs):
        h = torch.tanh(torch.addmm(x_t + bias, h, weight1))
        out[t] = h
    return out


@recurrence("stepped")
def complex_lru(pair, rate, angle):
    radius = torch.exp(-torch.exp(rate - 2))
    cos, sin = radius * angle.cos(), radius * angle.sin()
    real = imaginary = torch.zeros_like(pair[:, 0, :, 0])
    outputs = []
    for t in range(pair.shape[1]):
        u, w = pair[:, t].unbind(-1)
        real, imaginary = cos * real - sin * imaginary + u, sin * real + cos * imaginary + w
        outputs.append(torch.stack([real, imaginary], -1))
    return torch.stack(outputs, 1)


# Filters, control, simulation and statistics


@recurrence("stepped")
def biquad(x):
    """Direct form I: two of the four carried values are only delayed."""
    x1 = x2 = y1 = y2 = torch.zeros_like(x[:, 0])
    out = torch.zeros_like(x)
    for n in range(x.shape[1]):
        y = 0.2 * x[:, n] + 0.4 * x1 + 0.2 * x2 + 0.6 * y1 - 0.3 * y2
        x1, x2, y1, y2 = x[:, n], x1, y, y1
        out[:, n] = y
    return out


@recurrence("stepped")
def kalman_filter(x, rate):
    """Position and velocity from noisy positions, with the covariance written out."""
    noise = F.softplus(rate) + 0.1
    position, velocity = torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0])
    pp, pv, vv, estimates = position + 1, position.clone(), position + 1, []
    for seen in x.unbind(1):
        position = position + 0.1 * velocity
        pp, pv, vv = pp + 0.2 * pv + 0.01 * vv + 0.01, pv + 0.1 * vv, vv + 0.05
        gain_p, gain_v, surprise = pp / (pp + noise), pv / (pp + noise), seen - position
        position, velocity = position + gain_p * surprise, velocity + gain_v * surprise
        pp, pv, vv = (1 - gain_p) * pp, (1 - gain_p) * pv, vv - gain_v * pv
        estimates.append(position)
    return torch.stack(estimates, 1), pp


@recurrence("stepped")
def normalised_lms(x, signal):
    weights, errors = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        taps = x[:, t]
        error = signal[:, t] - (weights * taps).sum(-1)
        weights += 0.5 * error[:, None] * taps / (1e-3 + taps.square().sum(-1, keepdim=True))
        errors.append(error)
    return torch.stack(errors, 1), weights


@recurrence("stepped")
def holt_winters(x, rate):
    """The seasons are a Python queue."""
    alpha, level, trend = rate.sigmoid(), x[:, 0], torch.zeros_like(x[:, 0])
    seasons, forecasts = [torch.zeros_like(level) for _ in range(3)], []
    for t in range(1, x.shape[1]):
        season, previous = seasons.pop(0), level
        level = alpha * (x[:, t] - season) + (1 - alpha) * (level + 0.9 * trend)
        trend = 0.1 * (level - previous) + 0.81 * trend
        seasons.append(0.2 * (x[:, t] - level) + 0.8 * season)
        forecasts.append(level + 0.9 * trend + seasons[0])
    return torch.stack(forecasts, 1)


@recurrence("stepped")
def saturated_pid(xs):
    plant = integral = last_error = torch.zeros_like(xs[0])
    positions, efforts = [], []
    for target in xs:
        error = target - plant
        integral = (integral + 0.1 * error).clamp(-0.5, 0.5)
        effort = torch.clamp(1.2 * error + 0.8 * integral + 0.1 * (error - last_error), min=-1.0, max=1.0)
        plant, last_error = plant + 0.2 * (effort - plant), error
        positions.append(plant)
        efforts.append(effort)
    return torch.stack(positions), torch.stack(efforts)


@recurrence("stepped")
def driven_pendulum(x, h0):
    angle, speed, path, dt = h0 / 2, torch.zeros_like(h0), [], 0.1
    for t in range(x.shape[1]):
        push = 0.3 * x[:, t] + 0.2 * math.exp(-0.7 * t * dt)
        speed = speed + dt * (push - 0.8 * speed - 2.0 * torch.sin(angle))
        angle = angle + dt * speed
        path.append(angle)
    return torch.stack(path, dim=-1), speed


@recurrence("stepped")
def integrate_and_fire(xs, rate):
    leak, voltage, spikes = rate.float().sigmoid(), torch.zeros_like(xs[0], dtype=torch.float32), []
    for current in xs:
        voltage = leak * voltage + current
        fired = voltage > 1.0
        voltage = torch.where(fired, 0.0, voltage)
        spikes.append(fired.to(xs.dtype))
    return torch.stack(spikes), voltage


@recurrence("stepped")
def heat_on_a_ring(x, h0):
    heat, history = h0, []
    for source in x.unbind(1):
        heat = heat + 0.2 * (heat.roll(1, -1) - 2 * heat + heat.roll(-1, -1)) + 0.1 * source
        history.append(heat)
    return torch.stack(history, 1)


@recurrence("stepped")
def heat_on_a_rod(x, h0):
    """The ends stay as they are."""
    heat = h0.clone()
    for t in range(x.shape[1]):
        heat[:, 1:-1] += 0.2 * (heat[:, :-2] - 2 * heat[:, 1:-1] + heat[:, 2:]) + 0.1 * x[:, t, 1:-1]
    return heat


@recurrence("stepped")
def hmm_forward(x, transition):
    emission, log_transition = x.log_softmax(-1), transition.log()
    alpha = emission[:, 0] - math.log(x.shape[-1])
    for t in range(1, x.shape[1]):
        alpha = torch.logsumexp(alpha[:, :, None] + log_transition, dim=1) + emission[:, t]
    return alpha.logsumexp(-1)


@recurrence("stepped")
def hmm_filter(x, transition):
    belief, beliefs = torch.full_like(x[:, 0], 1 / x.shape[-1]), []
    for likelihood in x.sigmoid().unbind(1):
        belief = (belief @ transition) * likelihood
        belief = belief / belief.sum(-1, keepdim=True)
        beliefs.append(belief)
    return torch.stack(beliefs, 1)


@recurrence("scanned")
def discounted_returns(signal, done):
    returns, running = torch.zeros_like(signal), 0.0
    for t in reversed(range(signal.shape[1])):
        running = signal[:, t] + 0.97 * running * ~done[:, t]
        returns[:, t] = running
    return returns


@recurrence("scanned")
def advantage_estimate(xs, ys):
    """Rewards, and values that are read one step ahead."""
    advantage, advantages = torch.zeros_like(xs[0]), []
    for t in reversed(range(len(xs) - 1)):
        surprise = xs[t] + 0.99 * ys[t + 1] - ys[t]
        advantage = surprise + 0.99 * 0.95 * advantage
        advantages.append(advantage)
    return torch.stack(advantages).flip(0)


@recurrence("stepped")
def adam(xs, h0):
    """On a quadratic whose minimum moves."""
    weights, mean, square = h0.float().clone(), torch.zeros_like(h0.float()), torch.zeros_like(h0.float())
    for t, target in enumerate(xs, start=1):
        gradient = weights - target
        mean.mul_(0.9).add_(gradient, alpha=0.1)
        square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        weights -= 0.05 * (mean / (1 - 0.9**t)) / ((square / (1 - 0.99**t)).sqrt() + 1e-3)
    return weights, mean, square


@recurrence("scanned")
def garch(x, rate):
    variance, volatilities = torch.ones_like(x[:, 0]), []
    for shock in x.unbind(1):
        volatilities.append(variance.sqrt())
        variance = 0.05 + 0.1 * shock**2 + 0.85 * rate.sigmoid() * variance
    return torch.stack(volatilities, 1)


@recurrence("stepped")
def running_moments(x):
    mean, scatter, count = torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0]), 0
    while count < x.shape[1]:
        sample = x[:, count]
        count += 1
        delta = sample - mean
        mean = mean + delta / count
        scatter = scatter + delta * (sample - mean)
    return mean, scatter / count


@recurrence("stepped")
def envelope_follower(x):
    envelope, outputs = torch.zeros_like(x[:, 0]), []
    for level in x.abs().unbind(1):
        envelope = envelope + torch.where(level > envelope, 0.6, 0.05) * (level - envelope)
        outputs.append(envelope)
    return torch.stack(outputs, 1)
