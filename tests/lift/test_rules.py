"""Each lifting rule, evaluated as a formula, against eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from torch_kband.formula.errors import Unsupported
from torch_kband.formula.evaluate import evaluate
from torch_kband.formula.nodes import Index
from torch_kband.lift.call import RULES
from torch_kband.lift.lifter import lift
from torch_kband.lift.sampling import sample_rows
from torch_kband.region.graph import TensorSpec
from torch_kband.region.run import run
from torch_kband.region.trace import trace, trace_region

NAMES = {"torch": torch, "F": F, "aten": torch.ops.aten, "inf": math.inf, "arange": torch.arange}


def draw():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "x": normal(2, 3, 4),
        "y": normal(3, 1),
        "a": normal(4, 4),
        "w": normal(4),
        "s": normal(),
        "p": normal(2, 3, 4).abs() + 0.1,
        "n": torch.arange(-12, 12).view(2, 3, 4),
        "m": normal(3, 4) > 0,
        "at": torch.tensor([[2, 0], [1, 1]]),
        "byte": torch.tensor([0, 1, 200, 255], dtype=torch.uint8),
        "odd": torch.tensor([-math.inf, -1.0, 0.0, 0.1, 30.0, math.inf, math.nan]),
        "fills": torch.tensor([-1e4, 0.1, 0.0, -1e9], dtype=torch.bfloat16),
    }


def function_of(text):
    """The text as a function of the tensors that it names."""
    code = compile(text, text, "eval")
    tensors = {name: tensor for name, tensor in draw().items() if name in code.co_names or name == "s"}

    def function(*inputs):
        return eval(code, {**NAMES, "assigned": assigned, **dict(zip(tensors, inputs))})

    return function, list(tensors.values())


def traced(text):
    function, inputs = function_of(text)
    return function, inputs, trace_region(function, inputs)


def assigned(tensor, where, value):
    tensor = tensor.clone()
    tensor[where] = value
    return tensor


def assert_lifts(function, inputs, region):
    tensors = {f"in{number}": tensor for number, tensor in enumerate(inputs)}
    for output, expected in zip(lift(region), tree_leaves(function(*inputs)), strict=True):
        grid = torch.meshgrid(*map(torch.arange, expected.shape), indexing="ij") if expected.dim() else ()
        at = {index: places for index, places in zip(output.target.indices, grid) if isinstance(index, Index)}
        actual = evaluate(output.value, at, tensors).expand(expected.shape)
        assert output.value.kind == output.target.kind
        torch.testing.assert_close(actual.to(expected.dtype), expected, equal_nan=True)


def spellings(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";") if part.strip()]


FUNCTIONS = """exp expm1 log log1p sqrt rsqrt tanh sigmoid erf sin cos tan atan sinh cosh abs neg floor ceil trunc round
reciprocal exp2 log2 log10 sign sgn isnan isinf isneginf isposinf isfinite relu square logical_not nan_to_num"""
ACTIVATIONS = "silu mish hardsigmoid hardswish logsigmoid softplus gelu elu celu selu leaky_relu relu6 hardtanh"

LIFTED = [
    *(f"{tensor}.{name}()" for name in FUNCTIONS.split() for tensor in ("odd", "n")),
    *(f"F.{name}(x * 9)" for name in ACTIVATIONS.split()),
    *spellings("""
    x.view(6, 4); x.reshape(4, 6).t(); x.mT.reshape(-1)[5:]; y.squeeze(); y.unsqueeze(-1).expand(2, 3, 5, 2); s.view(1)
    x.permute(-1, 0, 1); s.t(); w.t(); s.transpose(0, -1); x[:, -2:, ::3]; x[-1, :, -4]; x.narrow(-1, -3, 2); x.detach()
    x.unbind(-2); x.split(3, -1); x.split([1, 2], 1); x.unsafe_chunk(2, -1); x.flip(0, -1); s.flip(0); y.repeat(2, 2, 3)
    x.repeat_interleave(3, 1); x.diagonal(1, -1, 1); x.diagonal(-1, 0, 2); torch.tensor(2.5) * x; x.type_as(n)
    x.roll(1, -1); x.roll((-5, 2, 1), (0, 2, 2)); w.roll(1); s.roll(1); x.unfold(-1, 2, 2); x.unfold(1, 2, 1)
    s.unfold(0, 1, 1); w.diag(); x.diag_embed(-1, 0, 2); y.diag_embed(2); x.diag_embed(1, -1, -2); x.diff()
    torch.cat([x, n, x[..., :1]], -1); torch.cat([m, ~m]); torch.cat([w[:0], w]); torch.cat([x, -x], 1).softmax(1)
    torch.stack([x, n, p], -1); torch.stack([s, -s]); torch.stack([m, ~m], 1).any(1); torch.stack([x, p], -2).sum(-2)
    F.pad(x, (1, -2, 0, 2), value=3); F.pad(y, (2, 1)); F.pad(m, (1, 0), value=True); F.pad(x, (2, 2)).amax(-1)
    x.tril(-1); n.triu(2); m.tril(); y.triu(-1); x[:, at]; x[at % 2 - 1, :, at]
    x[:, at, at - 3]; x.index_select(-1, at[0]); x.index_select(1, at[0, 0]); s.index_select(0, at[0, 1])
    a.gather(-1, at); a.gather(0, at); F.embedding(at, a); x.take_along_dim(n % 4, -1); F.one_hot(at, 3)
    assigned(x, x > 0, -inf); assigned(x, (slice(None), m), s); assigned(n, (..., w > 0), 7); assigned(m, ~m, True)
    x.index_put((x > 0,), s, accumulate=True); torch.empty_like(x).copy_(y); torch.empty(4).copy_(n[0, 0])
    n.clone().copy_(x * 9); torch.empty(2).fill_(s); x.clone().zero_(); F.dropout(x, 0.5, training=False)
    torch.zeros(2); torch.zeros_like(m); x.new_zeros(1); torch.ones(2); torch.ones_like(n); m.new_ones(2)
    torch.full((2,), 2.7, dtype=torch.long); torch.full_like(m, 2); x.new_full((), -inf); torch.eye(3, 2)
    arange(5); arange(7, -3, -2); arange(0.5, 3, 0.25); arange(3.0); arange(1); torch.linspace(-1, 2, 7)
    torch.linspace(3, 5, 1); torch.logspace(0, -3, 4, base=2); (x * 5).long(); x.bool(); m.float(); byte.int() - 9
    x + y; 2 - x; x.sub(n, alpha=3); torch.rsub(n, 2, alpha=2); m + m.flip(0); m * 2.5; m * n; n * s; m * m.flip(1)
    x.maximum(y); n.minimum(m); x / n; n / 5; 1 / m; x / 0; n // 5; n % 5; n.fmod(5); n.div(5, rounding_mode='trunc')
    arange(-9.0, 9) // 4; arange(-9.0, 9) % 4; arange(-9.0, 9).fmod(4); arange(-9.0, 9).div(2, rounding_mode='trunc')
    (arange(-99, 99) / 49).floor(); (arange(-99, 99) / 49).long(); (n * 49 / -49).ceil(); (n * 49 / 49).trunc()
    x ** 3; x ** -2; p ** 0.5; p ** -0.5; p ** 1.7; x ** 0; 2 ** x; 1 ** x; 0 ** p; (-2.0) ** n; p ** x; n ** 2
    x < y; n >= 0.5; n <= 3; m == 1; m != m.flip(0); m > m.flip(0); odd != odd; ~(odd < 0); arange(5) == 2.0
    odd == 0.1; odd > 0.1; fills <= -1e4; fills == -1e9; fills > 0.1; fills == torch.tensor(0.1); fills.float() <= -1e4
    torch.full((4,), 0.1) == fills; torch.tensor(-1e4) >= fills; F.threshold(odd, 0.1, -5.0)
    m & (x > 0); m | False; m ^ m.flip(0); ~m; x.logical_and(n); n.logical_or(m); n.logical_xor(m); aten.__and__(m, m)
    aten.__or__(m, ~m); torch.where(m, x, 2); torch.where(m, 1, -inf) + x; torch.where(m, 0.0, -inf) + x
    x.masked_fill(m, s); n.masked_fill(m, 2.7); m.masked_fill(x[0] > 0, True); (1 - m.float()) * -1e9 + x
    x.clamp(-1, 0.5); x.clamp(min=y); n.clamp(max=2.5); x.clamp(1, -1); odd.clamp_min(0); n.clamp_max(0)
    F.elu(x, 0.0); F.celu(x, 2.0); aten.elu(x, 1.0, 2.0, 0.0); F.softplus(x, 3, 1); F.softplus(x, 0); F.glu(x)
    F.glu(x, 0); F.gelu(x, approximate='tanh'); odd.logaddexp(odd[:, None]); odd.xlogy(odd[:, None]); torch.xlogy(2, p)
    torch.special.xlog1py(n, p); torch.special.entr(odd); x.lerp(y, 0.3); x.lerp(y, p); (x * 1e30).lerp(y, 1.0)
    x.addcmul(y, p, value=2); x.addcdiv(y, p); n.addcmul(n, n, value=-2); odd.nan_to_num(1, 2, 3)
    x.clone().add_(n, alpha=2); x.clone().div_(2).exp_().clamp_(max=1); x.clone().gt_(0); n.clone().logical_not_()
    x.clone().masked_fill_(m, 0).tril_(); m.clone().__ior__(x[0] > 0); x.clone().pow_(2); x.clone().cumsum_(1)
    w @ a; x @ a; x @ x.mT; a @ w; w @ w; y @ y.T; y.T @ y; torch.addmm(w, a, a, beta=2, alpha=-1)
    torch.baddbmm(s * inf, x, x.mT, beta=0); torch.einsum('abc,bd,ce->ade', x, y, a)
    x.sum(); x.sum(-1); x.sum((2, 0), True); y.sum(1); s.sum(0); m.sum(0); x.mean((-1, -2)); y.expand(3, 5).sum(1)
    m.long().sum(); byte.sum(); (x * 3).clamp(-2, 2).sum(0); torch.stack([s, -s]).sum(dtype=torch.bool)
    x.amax((0, -1)); x.amin(1, True); x.max(); x.min(-1).values; m.amax(0); arange(5).max(); (x * -2).amax(1)
    m.any(0); m.all(); odd.all(); x.relu().any((0, 1), True); m.any(dim=()); m.all(dim=()); x.amax(dim=())
    x.logsumexp((0, 2)); (x + torch.where(y > 0, 0, -inf)).logsumexp(-1); n.logsumexp(0, True); s.logsumexp(0)
    x.norm(dim=-1); x.norm(1); x.norm(inf, 0); x.norm(3, 1, True); x.var(); x.std(-1, correction=0, keepdim=True)
    torch.var_mean(x, (0, 1)); torch.std_mean(x, -1); F.layer_norm(x, (4,), w, -w); F.layer_norm(x, (3, 4))
    F.rms_norm(x, (4,), w); F.normalize(x, dim=1); torch.cdist(x, a); torch.cdist(x, a, 1); aten._euclidean_dist(x, p)
    x.softmax(0); x.log_softmax(-1); y.softmax(1); x.softmax(-1).softmax(-2); aten._safe_softmax(x.tril(-1).log(), 0)
    aten._safe_softmax(p.tril(-1).log(), -1); F.scaled_dot_product_attention(x, p, x, is_causal=True)
    x.cumsum(-1); x.cumprod(1); m.cumsum(0); m.cumprod(1); y.cumsum(1); x.flip(-1).cumsum(-1).flip(-1); byte.cumsum(0)
    x.cumsum(-1).cumsum(-1)[..., 1:].sum(-1); w[m.sum(0)]; (w[m.sum(0)] * a).sum(-1); a.cumsum(0)[m.sum(0)].amax(0)
    n & 5; n | 3; n ^ byte; ~byte; ~n; byte & 0xF0; byte >> 4; byte << 3; n >> 2; n[0] >> arange(4); (byte << 4) >> 4
    byte + byte; byte - 8; -byte; byte.to(torch.int8) - 8; (n * 99).to(torch.int8).abs(); byte.short() * 300; n >> n * 6
    byte >> byte % 12; byte.to(torch.int8) >> n.to(torch.int8); byte.int() * 2**24 >> 28; n.int() * 2**28 & -16
    F.nll_loss(a, byte.long() % 4); F.nll_loss(a, byte.long() % 4, w, ignore_index=1); F.nll_loss(w, at[0, 0])
    F.cross_entropy(x, n[:, 0] % 3, reduction='none'); F.cross_entropy(x, n[:, 0] % 3, ignore_index=0, reduction='sum')
    """),
]

DECLINED = spellings("""
    x.sort().values; x.max(-1).indices; x.view(torch.int32); x // 2; x % 2; n // n; n // -2; n.sum(); n.cumsum(0)
    torch.full((2,), 7).div(-2, rounding_mode='trunc'); torch.where(m, 3, 0) // 0; n << n; n << 1; 2 ** n
    arange(200, dtype=torch.uint8) * 2; x.double().exp(); x[:0].sum(); x.round(decimals=1); x.norm(0); x.roll(1)
    x.half().to(torch.uint8); byte.cumprod(0)
    assigned(a, at, 0.0); assigned(x, (..., w > 0), y); torch.linspace(0, 9, 4, dtype=torch.long); torch.empty(2)
    x.to(torch.float8_e4m3fn).float(); torch.native_layer_norm(x, (4,), None, None, 1e-5)[1]
""")


@pytest.mark.parametrize("text", LIFTED)
def test_formula_equals_eager(text):
    assert_lifts(*traced(text))


@pytest.mark.parametrize("text", DECLINED)
def test_what_has_no_exact_formula_is_declined(text):
    region = traced(text)[2]
    with pytest.raises(Unsupported):
        lift(region)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch for CUDA")
@pytest.mark.parametrize(
    "text",
    spellings("""
    F.rms_norm(x, (4,), w); F.rms_norm(x * 1e-4, (3, 4)); F.rms_norm(x, (4,), eps=0.5)
    torch.lstm_cell(a, (a.exp(), a.sin()), a.repeat(4, 1).cumsum(0), a.repeat(4, 1).tril(), a.view(16), w.repeat(4))
    """),
)
def test_calls_that_only_a_gpu_fuses(text):
    function, inputs = function_of(text)
    on_gpu = trace(function, list(map(TensorSpec.of, inputs)), [torch.device("cuda:0")] * len(inputs)).region
    assert any("fused" in step.name for step in on_gpu.steps)
    assert_lifts(function, inputs, on_gpu)
    if "rms_norm" in text:  # which runs on a CPU too
        torch.testing.assert_close(run(on_gpu, inputs, torch.float64)[0].float(), function(*inputs))


def test_rules_are_named_after_aten_operations():
    assert [name for name in RULES if not hasattr(torch.ops.aten, name)] == []


@pytest.mark.parametrize(
    ("text", "precision"),
    [("x.half()", torch.float16), ("(x * 1e-3).half()", torch.float32), ("(x * 1e-3).bfloat16()", torch.bfloat16)],
)
def test_a_load_is_marked_narrow_only_if_it_fits(text, precision):
    (output,) = lift(traced(text)[2])
    assert [load.precision for load in output.value.loads()] == [precision]


@pytest.mark.parametrize("text", ["x.softmax(-1) @ a", "w.cumsum(0)", "x.sum()", "y * 2"])
def test_sampled_rows_are_the_output_at_their_index(text):
    function, inputs, region = traced(text)
    samples, expected = list(sample_rows(region, inputs, seed=0)), function(*inputs)
    assert samples
    for _, index, values in samples:
        torch.testing.assert_close(values.float(), expected[index])


def random_move(shape, pick):
    """A layout operation that suits the shape, as text."""
    dim, count = pick.randrange(len(shape)), math.prod(shape)
    sizes = []
    for _ in range(pick.randrange(3)):
        sizes.append(pick.choice([size for size in range(1, count + 1) if count // math.prod(sizes) % size == 0]))
    return pick.choice(
        [
            *[f".reshape({[*sizes, -1]})"] * 3,
            *[f".permute({pick.sample(range(len(shape)), len(shape))})"] * 2,
            f"[{':, ' * dim}{pick.randrange((shape[dim] + 1) // 2)}::{pick.randint(1, 2)}]",
            f".flip({dim})",
            f".roll({pick.randint(-5, 5)}, {dim})",
            f".repeat_interleave(2, {dim})",
            f".cumsum({dim})",
            f".sum({dim}, keepdim=True)",
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_layout_operations(seed):
    pick, text = random.Random(seed), "x.repeat(3, 1, 1)"
    for _ in range(6):
        text += random_move(eval(text, draw()).shape, pick)
    assert_lifts(*traced(text))


def test_a_reshape_and_its_inverse_cancel():
    (output,) = lift(traced("x.reshape(4, 6).reshape(24).reshape(2, 3, 4)")[2])
    assert output.value.indices == output.target.indices
