"""Matrix-product layers that the compiler was not written against. A parameter's name says how its input is drawn."""

import inspect

import torch
import torch.nn.functional as F

DENSE, QUANTIZED = {}, {}
GROUP = 32


def dense(function):
    DENSE[function.__name__] = function
    return function


def quantized(function):
    QUANTIZED[function.__name__] = function
    return function


def inputs_for(function, rows=40, width=64, columns=72, dtype=torch.float32, device="cpu"):
    def normal(*shape, scale=1.0):
        return (torch.randn(shape) * scale).to(dtype)

    def scales(*shape):
        return (0.02 + 0.02 * torch.rand(shape)).to(dtype)

    weight, groups = width**-0.5, width // GROUP
    draw = {
        "x": lambda: normal(rows, width),
        "vector": lambda: normal(1, width),
        "batch": lambda: normal(2, rows // 2, width),
        "w": lambda: normal(columns, width, scale=weight),
        "w2": lambda: normal(columns, width, scale=weight),
        "w_stack": lambda: normal(2, width, columns, scale=weight),
        "keys": lambda: normal(rows, width, scale=weight),
        "down": lambda: normal(8, width, scale=weight),
        "up": lambda: normal(columns, 8, scale=0.3),
        "bias": lambda: normal(columns),
        "gain": lambda: normal(width),
        "other": lambda: normal(rows, columns),
        "shift": lambda: normal(2, columns),
        "keep": lambda: torch.rand(columns) < 0.7,
        "targets": lambda: torch.randint(columns, (rows,)).masked_fill(torch.arange(rows) % 7 == 3, -100),
        "picks": lambda: torch.randint(columns, (rows, 1)),
        "w8": lambda: torch.randint(-128, 128, (columns, width), dtype=torch.int8),
        "x8": lambda: torch.randint(-128, 128, (rows, width), dtype=torch.int8),
        "nibbles": lambda: torch.randint(256, (columns, width // 2), dtype=torch.uint8),
        "signed_nibbles": lambda: torch.randint(-128, 128, (columns, width // 2), dtype=torch.int8),
        "crumbs": lambda: torch.randint(256, (columns, width // 4), dtype=torch.uint8),
        "words": lambda: torch.randint(-(2**31), 2**31, (width // 8, columns), dtype=torch.int32),
        "w_fp8": lambda: torch.randn(columns, width).to(torch.float8_e4m3fn),
        "x_fp8": lambda: torch.randn(rows, width).to(torch.float8_e4m3fn),
        "w_e5": lambda: torch.randn(columns, width).to(torch.float8_e5m2),
        "table": lambda: normal(16),
        "scale": lambda: scales(columns),
        "x_scale": lambda: scales(rows, 1),
        "group_scale": lambda: scales(columns, groups),
        "group_zero": lambda: normal(columns, groups) + 8,
        "x_group_scale": lambda: scales(rows, groups),
    }
    return [draw[name]().to(device) for name in inspect.signature(function).parameters]


@dense
def bias_relu_squared(x, w, bias):
    return F.relu(F.linear(x, w, bias)).square()


@dense
def exact_gelu_on_a_batch(batch, w, bias):
    return F.gelu(F.linear(batch, w, bias))


@dense
def geglu_from_one_weight(x, w):
    value, gate = F.linear(x, w).chunk(2, -1)
    return value * F.gelu(gate, approximate="tanh")


@dense
def highway(x, w, w2, other):
    gate = torch.sigmoid(x @ w2.T)
    return gate * torch.tanh(x @ w.T) + (1 - gate) * other


@dense
def modulated(batch, w, shift):
    return F.silu(torch.einsum("btk,nk->btn", batch, w) * (1 + shift[:, None]))


@dense
def experts(batch, w_stack, bias):
    return F.leaky_relu(torch.bmm(batch, w_stack) + bias, 0.1)


@dense
def heads_apart(batch, w):
    return (F.elu(F.linear(batch, w)) + 1).unflatten(-1, (4, -1)).transpose(1, 2).contiguous()


@dense
def activation_and_its_input(x, w, bias):
    before = torch.addmm(bias, x, w.T, beta=0.5, alpha=2.0)
    return before.clamp(-1, 1), F.mish(before)


@dense
def gain_before(x, gain, w):
    return torch.tanh((x * gain) @ w.T)


@dense
def activation_before(x, w, other):
    return F.silu(x) @ w.T * other


@dense
def scaled_adapter(batch, w, down, up):
    return F.linear(batch, w) + 0.25 * (batch @ down.T @ up.T)


@dense
def chain_from_the_wrong_end(x, down, up):
    return x @ (up @ down).T


@dense
def pooled_projection(batch, w, bias):
    return F.linear(batch, w, bias).mean(1)


@dense
def summed_outputs(x, w):
    return (x @ w.T / 2).sum(-1, keepdim=True) * 1.5


@dense
def soft_capped_log_partition(x, w, bias):
    return (30 * torch.tanh(F.linear(x, w, bias) / 30)).logsumexp(-1)


@dense
def masked_best_score(x, w, keep):
    return (x @ w.T).masked_fill(~keep, -torch.inf).amax(-1)


@dense
def column_energy(x, w):
    return F.softplus(x @ w.T).sum(0)


@dense
def mean_loss_with_ignored_targets(batch, w, bias, targets):
    return F.cross_entropy(F.linear(batch, w, bias).flatten(0, 1).float(), targets)


@dense
def smoothed_loss(x, w, targets):
    return F.cross_entropy((x @ w.T).float(), targets, label_smoothing=0.1, reduction="sum")


@dense
def token_log_probability(x, w, picks):
    return (x @ w.T).float().log_softmax(-1).gather(1, picks).squeeze(1)


@dense
def entropy_of_the_logits(x, w):
    logits = (x @ w.T).float()
    return logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


@dense
def symmetric_contrast(x, keys):
    logits = (x @ keys.T).float() * 2
    return (logits.logsumexp(0) + logits.logsumexp(1)) / 2 - logits.diagonal()


@dense
def squared_error(x, w, other):
    return (x @ w.T - other).float().square().mean()


@dense
def attention_pooling_score(x, w, bias):
    return (torch.tanh(x @ w.T) * bias).sum(-1)


@dense
def one_token(vector, w, w2):
    return F.silu(F.linear(vector, w)) * F.linear(vector, w2)


@quantized
def int8_scaled_first(batch, w8, scale, bias):
    return F.linear(batch, w8.to(batch.dtype) * scale[:, None], bias)


@quantized
def both_int8(x8, x_scale, w8, scale):
    return (x8.to(scale.dtype) * x_scale) @ (w8.to(scale.dtype) * scale[:, None]).T


@quantized
def int4_with_zero_points(x, nibbles, group_scale, group_zero):
    values = torch.stack([nibbles >> 4, nibbles & 0x0F], -1).reshape(len(nibbles), -1, GROUP).to(x.dtype)
    return x @ ((values - group_zero[..., None]) * group_scale[..., None]).flatten(1).T


@quantized
def int4_in_halves(x, nibbles, scale):
    return F.linear(x, torch.cat([nibbles % 16, nibbles // 16], 1).to(x.dtype) - 8) * scale


@quantized
def signed_int4(vector, signed_nibbles, group_scale):
    values = torch.stack([(signed_nibbles << 4) >> 4, signed_nibbles >> 4], -1).flatten(1)
    return F.linear(vector, values * group_scale.repeat_interleave(GROUP, 1))


@quantized
def eight_nibbles_a_word(x, words, group_scale):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
    values = torch.bitwise_and(words[:, None] >> shifts[:, None], 15).flatten(0, 1) - 8
    return x @ (values.to(x.dtype) * group_scale.T.repeat_interleave(GROUP, 0))


@quantized
def ternary(x, crumbs, scale):
    values = torch.stack([(crumbs >> 2 * n) & 3 for n in range(4)], -1).flatten(1)
    return F.relu(F.linear(x, values.to(x.dtype) - 1) * scale)


@quantized
def looked_up_nibbles(x, nibbles, table, scale):
    codes = torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(1)
    return F.linear(x, table[codes.long()] * scale[:, None])


@quantized
def fp8_weights(x, w_e5, scale):
    return x @ w_e5.T.to(x.dtype) * scale


@quantized
def fp8_by_rows(x_fp8, x_scale, w_fp8, scale):
    return F.gelu(F.linear(x_fp8.to(scale.dtype), w_fp8.to(scale.dtype)) * x_scale * scale)


@quantized
def fp8_by_groups(x_fp8, x_group_scale, w_fp8, group_scale):
    left = x_fp8.to(group_scale.dtype) * x_group_scale.repeat_interleave(GROUP, 1)
    return left @ (w_fp8.to(group_scale.dtype) * group_scale.repeat_interleave(GROUP, 1)).T


ALL = DENSE | QUANTIZED
