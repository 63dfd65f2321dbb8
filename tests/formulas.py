"""Attention formulas and spellings beyond the benchmark workloads. A parameter's name says how its input is drawn."""

import inspect
import math

import torch
import torch.nn.functional as F

FORMULAS = {}  # name: (function, the lowering that suits it best)


def formula(lowering):
    def register(function):
        FORMULAS[function.__name__] = (function, lowering)
        return function

    return register


def draw_inputs(function, batch=2, heads=2, time=70, dim=16, dtype=torch.float32, device="cpu"):
    other = time + 21

    def normal(*shape):
        return torch.randn(*shape, device=device)

    def lengths():
        return torch.randint(time // 3, time, (batch, 1), device=device)

    positions = torch.arange(time, device=device)
    draw = {
        **dict.fromkeys(("q", "k", "v", "q2", "k2"), lambda: normal(batch, heads, time, dim).to(dtype)),
        **dict.fromkeys(("qt", "kt", "vt"), lambda: normal(batch, time, heads, dim).to(dtype)),
        **dict.fromkeys(("far_k", "far_v"), lambda: normal(batch, heads, other, dim).to(dtype)),
        **dict.fromkeys(("one_k", "one_v"), lambda: normal(batch, 1, time, dim).to(dtype)),
        **dict.fromkeys(("sink_k", "sink_v"), lambda: normal(batch, heads, 4, dim).to(dtype)),
        **dict.fromkeys(("x", "y"), lambda: normal(time, dim).to(dtype)),
        "grouped_q": lambda: normal(batch, 2 * heads, time, dim).to(dtype),
        "wide_v": lambda: normal(batch, heads, time, 3 * dim - 8).to(dtype),
        "log_gate": lambda: F.logsigmoid(normal(batch, heads, time) + 3),
        "logit": lambda: normal(batch, heads, time),
        "gamma": lambda: torch.linspace(-0.9, 0.98, heads, device=device),
        "rate": lambda: 0.2 * torch.rand(heads, device=device),
        "table": lambda: normal(17, heads),
        "direction": lambda: normal(dim).to(dtype) / 4,
        "mixing": lambda: normal(heads, heads).to(dtype),
        "allowed": lambda: (torch.rand(time, time, device=device) < 0.7).tril() | (positions == 0),
        "bias": lambda: torch.full((batch, 1, time, time), torch.finfo(dtype).min, dtype=dtype, device=device).triu(1),
        "present": lambda: (positions < lengths()).long(),
        "length": lambda: lengths()[:, 0],
        "document": lambda: (torch.rand(batch, time, device=device) < 3 / time).cumsum(-1),
    }
    return tuple(draw[name]() for name in inspect.signature(function).parameters)


def _distance(q, k=None):
    rows, columns = (torch.arange(x.shape[-2], device=q.device) for x in (q, q if k is None else k))
    return rows[:, None] - columns[None, :]


def _scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


@formula("streamed")
def plain_softmax(q, k, v):
    return _scores(q, k).softmax(-1) @ v


@formula("streamed")
def added_triangle(q, k, v):
    t = q.shape[2]
    mask = torch.full((t, t), float("-inf"), device=q.device, dtype=q.dtype).triu(1)
    return torch.einsum("bhij,bhje->bhie", F.softmax(torch.einsum("bhid,bhjd->bhij", q, k) / 4 + mask, dim=-1), v)


@formula("streamed")
def flat_bmm_in_place(q, k, v):
    b, h, t, d = q.shape
    scores = torch.bmm(q.reshape(b * h, t, d), k.reshape(b * h, t, d).transpose(1, 2))
    scores /= d**0.5
    scores.masked_fill_(torch.ones(t, t, device=q.device).triu(1) == 1, -1e4)
    return torch.bmm(scores.softmax(2), v.flatten(0, 1)).view(b, h, t, d)


@formula("streamed")
def multiply_and_sum(q, k, v):
    scores = (q[:, :, :, None, :] * k[:, :, None, :, :]).sum(-1) / 4
    weights = torch.exp(scores - scores.max(-1, keepdim=True).values)
    return (weights[..., None] * v[:, :, None]).sum(-2) / weights.sum(-1)[..., None]


@formula("streamed")
def time_major_heads(qt, kt, vt):
    scores = torch.einsum("bihd,bjhd->bhij", qt, kt) * 0.25
    weights = torch.where(_distance(qt.transpose(1, 2)) >= 0, scores, torch.finfo(scores.dtype).min).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, vt).flatten(2)


@formula("streamed")
def merged_heads(q, k, v):
    out = _scores(q, k).masked_fill(_distance(q) < 0, -math.inf).softmax(-1) @ v
    return out.transpose(1, 2).contiguous().view(q.shape[0], q.shape[2], -1)


@formula("streamed")
def cross_attention(q, far_k, far_v):
    return _scores(q, far_k).float().softmax(-1).to(q.dtype) @ far_v


@formula("streamed")
def cached_causal(q, far_k, far_v):
    t, s = q.shape[2], far_k.shape[2]
    mask = torch.ones(t, s, dtype=torch.bool, device=q.device).tril(s - t)
    return _scores(q, far_k).masked_fill(mask.logical_not(), -math.inf).softmax(-1) @ far_v


@formula("streamed")
def multi_query(q, one_k, one_v):
    return (_scores(q, one_k) + (_distance(q) < 0) * -3e4).to(q.dtype).softmax(-1) @ one_v


@formula("streamed")
def grouped_by_einsum(grouped_q, k, v):
    q = grouped_q.unflatten(1, (k.shape[1], -1))
    weights = (torch.einsum("bkgid,bkjd->bkgij", q, k) / 4).softmax(-1)
    return torch.einsum("bkgij,bkjd->bkgid", weights, v).flatten(1, 2)


@formula("streamed")
def two_sided_window(q, k, wide_v):
    return _scores(q, k).masked_fill(_distance(q).abs() > 9, -math.inf).softmax(-1) @ wide_v


@formula("streamed")
def window_and_first_tokens(q, k, v):
    distance, first = _distance(q), torch.arange(q.shape[2], device=q.device) < 3
    return _scores(q, k).masked_fill(~((distance >= 0) & ((distance < 8) | first)), -math.inf).softmax(-1) @ v


@formula("streamed")
def block_causal(q, k, v):
    block = torch.arange(q.shape[2], device=q.device) // 12
    return _scores(q, k).masked_fill(block[:, None] < block[None, :], -math.inf).softmax(-1) @ v


@formula("streamed")
def dilated(q, k, v):
    return _scores(q, k).masked_fill(_distance(q) % 3 != 0, -math.inf).softmax(-1) @ v


@formula("streamed")
def linear_biases(q, k, v):
    slopes = 2.0 ** -torch.arange(1, q.shape[1] + 1, device=q.device)
    return (_scores(q, k) - slopes[:, None, None] * _distance(q).abs()).softmax(-1).to(v.dtype) @ v


@formula("streamed")
def relative_table(q, k, v, table):
    bias = table[_distance(q).clamp(-8, 8) + 8].permute(2, 0, 1)
    return (_scores(q, k) + bias).softmax(-1).to(v.dtype) @ v


@formula("streamed")
def mask_input(q, k, v, allowed):
    return _scores(q, k).masked_fill(~allowed, -math.inf).softmax(-1) @ v


@formula("streamed")
def bias_input(q, k, v, bias):
    return F.softmax(_scores(q, k) + bias[:, :, :, : k.shape[2]], dim=-1, dtype=torch.float32).to(q.dtype) @ v


@formula("streamed")
def padding_arithmetic(q, k, v, present):
    bias = (1.0 - present[:, None, None, :].to(q.dtype)) * torch.finfo(q.dtype).min
    return (_scores(q, k) + bias).softmax(-1) @ v


@formula("streamed")
def emptied_rows_zeroed(q, k, v, length):
    inside = torch.arange(q.shape[2], device=q.device) < length[:, None]
    hidden = ~(inside[:, None, :, None] & inside[:, None, None, :])
    return _scores(q, k).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0.0) @ v


@formula("streamed")
def packed_documents(q, k, v, document):
    same = (document[:, :, None] == document[:, None, :]).tril()
    return _scores(q, k).masked_fill(~same[:, None], torch.finfo(q.dtype).min).softmax(-1) @ v


@formula("streamed")
def differential(q, k, q2, k2, v):
    future = _distance(q) < 0
    first, second = (_scores(*pair).masked_fill(future, -math.inf).softmax(-1) for pair in ((q, k), (q2, k2)))
    return (first - 0.4 * second) @ v


@formula("streamed")
def with_log_sum_exp(q, k, v):
    scores = _scores(q, k).float().masked_fill(_distance(q) < 0, -math.inf)
    total = scores.logsumexp(-1)
    return (scores - total[..., None]).exp().to(v.dtype) @ v, total


@formula("streamed")
def row_entropy(q, k):
    logs = _scores(q, k).float().log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


@formula("streamed")
def sink_tokens(q, k, v, sink_k, sink_v):
    scores = torch.cat([_scores(q, sink_k), _scores(q, k).masked_fill(_distance(q) < 0, -math.inf)], -1)
    return scores.softmax(-1) @ torch.cat([sink_v, v], 2)


@formula("streamed")
def squared_relu(q, k, v):
    return torch.tril(F.relu(_scores(q, k)).pow_(2)) / q.shape[2] @ v


@formula("streamed")
def softplus_normalised(q, k, v):
    return F.normalize(F.softplus(_scores(q, k).float()).tril(), p=1, dim=-1).to(v.dtype) @ v


@formula("streamed")
def standardised_scores(q, k, v):
    scores = (q @ k.mT).float()
    return ((scores - scores.mean(-1, keepdim=True)) / scores.std(-1, keepdim=True)).softmax(-1).to(v.dtype) @ v


@formula("streamed")
def gaussian_kernel(x, y):
    squares = (x.float()[:, None] - y.float()[None]).square().sum(-1)
    return (-squares / x.shape[-1]).exp() @ y.float()


@formula("streamed")
def additive(q, k, v, direction):
    return (torch.tanh(q[..., :, None, :] + k[..., None, :, :]) * direction).sum(-1).softmax(-1) @ v


@formula("streamed")
def softmax_over_queries(q, k, v):
    return _scores(q, k).softmax(-2) @ v


@formula("streamed")
def talking_heads(q, k, v, mixing):
    return torch.einsum("bhij,hg->bgij", _scores(q, k) / 2, mixing).softmax(-1) @ v


@formula("streamed")
def counted_positions(q, k, v):
    scores = _scores(q, k).float().masked_fill(_distance(q) < 0, -math.inf)
    positions = scores.sigmoid().flip(-1).cumsum(-1).flip(-1)
    return (scores - 0.3 * positions).softmax(-1).to(v.dtype) @ v


@formula("streamed")
def first_success(q, k, v):
    chance = torch.sigmoid(_scores(q, k).float() - 2)
    failed = F.pad(torch.cumprod(1 - chance, -1)[..., :-1], (1, 0), value=1.0)
    return (chance * failed).to(v.dtype) @ v


@formula("streamed")
def running_sum_by_product(q, k, v):
    z, t = _scores(q, k).float(), q.shape[2]
    later = torch.ones(t, t, device=q.device).tril(-1)
    passed = (F.logsigmoid(-z) * later) @ later
    return ((F.logsigmoid(z) + passed).exp() * later).to(v.dtype) @ v


@formula("chunked")
def segment_sums(q, k, v, log_gate):
    distance = _distance(q)
    steps = log_gate[..., None].expand(-1, -1, -1, q.shape[2]).masked_fill(distance <= 0, 0)
    return (_scores(q, k) * steps.cumsum(-2).masked_fill(distance < 0, -math.inf).exp().to(q.dtype)) @ v


@formula("streamed")
def windowed_linear(q, k, v):
    return _scores(q, k).tril().triu(-20) @ v


@formula("streamed")
def featured_softmax(q, k, v):
    return _scores(F.silu(q), torch.tanh(k)).softmax(-1) @ F.gelu(v)


@formula("chunked")
def unmasked_linear(q, far_k, far_v):
    weights = torch.relu(q) @ torch.sigmoid(far_k).mT
    return weights / (weights.sum(-1, keepdim=True) + 1e-3) @ far_v


@formula("chunked")
def strictly_causal_linear(q, k, wide_v):
    return _scores(q, k).tril(-1) @ wide_v


@formula("chunked")
def anticausal_linear(q, k, v):
    return (_scores(q, k) * (_distance(q) <= 0)) @ v


@formula("chunked")
def cached_linear(q, far_k, far_v):
    return _scores(q, far_k).tril(far_k.shape[2] - q.shape[2]) @ far_v


@formula("chunked")
def delayed_linear(q, k, v):
    return _scores(q, k).tril(-5) @ v


@formula("chunked")
def first_order_taylor(q, k, v):
    weights = (1 + _scores(q, k) / 8).tril()
    return weights @ v / weights.sum(-1, keepdim=True)


@formula("chunked")
def signed_powers(q, k, v, gamma):
    decay = gamma[:, None, None] ** _distance(q).abs()
    return (_scores(q, k) * decay.tril().to(q.dtype)) @ v


@formula("chunked")
def exponential_decay(q, k, v, rate):
    position = torch.arange(q.shape[2], device=q.device, dtype=torch.float32)
    distance = position[:, None] - position[None, :]
    exponent = torch.where(distance >= 0, -rate.view(-1, 1, 1) * distance, -math.inf)
    return torch.einsum("bhij,bhje->bhie", torch.einsum("bhid,bhjd->bhij", q, k) * exponent.exp().to(q.dtype), v)


@formula("chunked")
def ratio_of_products(q, k, v, logit):
    product = (1 - torch.sigmoid(logit - 4)).cumprod(-1)
    return (_scores(q, k) * (product[..., None] / product[..., None, :]).tril().to(q.dtype)) @ v


@formula("chunked")
def gated_with_steps(qt, kt, vt, log_gate, logit):
    total = log_gate.cumsum(-1)
    decay = torch.exp((total.unsqueeze(-1) - total.unsqueeze(-2)).tril()).tril() * logit.sigmoid()[..., None, :]
    return torch.einsum("bhij,bjhe->bihe", torch.einsum("bihd,bjhd->bhij", qt, kt) * decay.to(qt.dtype), vt)


@formula("chunked")
def pooled_by_logits(v, log_gate, logit):
    total = log_gate.cumsum(-1)
    scores = total[..., :, None] - total[..., None, :] + 5 * logit[..., None, :]
    return scores.masked_fill(_distance(v) < 0, -math.inf).softmax(-1).to(v.dtype) @ v


@formula("chunked")
def padded_linear(q, k, v, present):
    return _scores(q, k).masked_fill((_distance(q) < 0) | (present[:, None, None, :] == 0), 0) @ v


@formula("chunked")
def reversed_outer_sums(q, k, v):
    states = torch.einsum("bhtd,bhte->bhtde", k, v).flip(2).cumsum(2).flip(2)
    return (q[..., None] * states).sum(-2) / 8
