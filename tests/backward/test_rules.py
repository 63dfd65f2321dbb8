"""The derivative rules, the tape and the collector, through a kernel that differentiates a formula tile by tile."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_matches
from tests.gradient_checks import cotangents_for, gradient_of, true_gradients
from torch_kband.formula import build, derivatives, integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.functions import MEANING
from torch_kband.formula.nodes import Const, Index, Load, Tensor
from torch_kband.kernel.runner import Runner
from torch_kband.lift.faithful import faithful
from torch_kband.lift.lifter import lift
from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.tape import Tape, Taping
from torch_kband.lower.backward.transposition import preimage
from torch_kband.lower.backward.wiring import wiring_of
from torch_kband.lower.frame import block_of
from torch_kband.lower.precision import Arithmetic
from torch_kband.lower.writer import KernelDraft, Writer
from torch_kband.region.graph import TensorSpec
from torch_kband.tile.program import Axis

TILE = 16


def assert_taped_gradients_match(function, *inputs):
    gradient = gradient_of(function, inputs)
    [output], wiring = lift(faithful(gradient.forward, gradient.wanted)), wiring_of(gradient)
    draft = KernelDraft(Arithmetic(narrow=False, allow_tf32=False, exact_dots=True))
    writer, collector = Writer(draft), Collector(draft, wiring)
    numbers = writer.spread([(index, TILE) for index in output.target.indices])
    places = {
        index: block_of(writer, index, Axis(rank, f"x{rank}", TILE), writer.tiles("mul", number, TILE))
        for rank, (index, number) in enumerate(numbers.items())
    }
    tape = Tape(writer.tiles, wiring, collector)
    Taping(writer, places).taped(tape).store(output)
    tape.flush({index: (number, TILE) for index, number in numbers.items()})
    writer.finish("backward", "")
    collector.finish()
    cotangents = cotangents_for(gradient)
    results = Runner(draft.kernel(), gradient.region, "cpu")(*inputs, *cotangents)
    assert_matches(results, true_gradients(function, inputs, gradient, cotangents))


KINKS = {
    "relu": F.relu,
    "clamp": lambda x: x.clamp(-1, 2),
    "one limit": lambda x: x.clamp_min(-1) + 3 * x.clamp_max(2),
    "a tensor as a limit": lambda x: x.clamp(min=x.flip(0) + 1) + 3 * x.clamp_max(x.flip(0) - 2),
    "tensors as both limits": lambda x: x.clamp(x.flip(0) - 2, x.flip(0) + 3) + 3 * x.clamp(x.flip(0), -x / 2),
    "hardtanh": F.hardtanh,
    "relu6": F.relu6,
    "maximum": lambda x: torch.maximum(x, x.flip(0)) + torch.minimum(x, torch.ones_like(x)),
    "abs": torch.abs,
    "leaky": lambda x: F.leaky_relu(x, 0.1) + F.elu(x, 0.7),
    "soft": lambda x: F.softplus(x) * F.logsigmoid(x) + torch.logaddexp(x, x.flip(0)),
    "hardsigmoid": F.hardsigmoid,
    "detach": lambda x: x * x.detach() + (x.round() - x).detach(),
    "threshold": lambda x: F.threshold(x, 1.0, 5.0),
    "smooth": lambda x: F.gelu(x) + F.silu(x) * x.tanh() + x.sin() * x.cos() + x.atan() + x.sinh() / x.cosh(),
    "powers": lambda x: (x * x + 1).rsqrt() + (x + 7).sqrt() * (x + 7).log() + (x + 7) ** (x / 4) + x.abs() ** 1.5,
    "small": lambda x: x.expm1() * (x + 7).log1p(),
}


@pytest.mark.parametrize("name", KINKS)
def test_slopes_are_eagers_also_at_kinks(name):
    assert_taped_gradients_match(KINKS[name], torch.arange(-6.0, 6.5, 0.5))


def _normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


_ZERO_ROW = _normal(20, 6).index_fill(0, torch.tensor([3]), 0)
READS = {
    "product": (lambda a, b: (a @ b).tanh(), _normal(20, 6), _normal(6, 35)),
    "shared": (lambda a, b, c: a * b + c, _normal(600, 5), _normal(5), _normal()),
    "repeated": (lambda a, b: a.repeat_interleave(3, 0) * b.repeat(2, 1), _normal(6, 5), _normal(9, 5)),
    "sliced": (lambda a: a[1::2, :4] * a[:-1:2, 3:].flip(1) + a[4, 1], _normal(40, 7)),
    "reshaped": (lambda a, b: a.reshape(24, 5) * b.reshape(24, 5), _normal(4, 6, 5), _normal(8, 15)),
    "joined": (lambda a, b: torch.cat([a, b]).roll(2, 0) * F.pad(a, (0, 0, 3, 0)), _normal(18, 4), _normal(3, 4)),
    "expanded": (lambda a, b: a * b, _normal(1, 5).expand(18, 5), _normal(5, 18).t()),
    "unused": (lambda a, b: a * (b > 0), _normal(18, 3), _normal(18, 3)),
    "norms": (lambda a: F.normalize(a + 1, dim=1) + a.norm(dim=1, keepdim=True) + a.std(1, keepdim=True), _ZERO_ROW),
    "softmax": (lambda a: a.softmax(1) + a.logsumexp(1, True) * a.amax(1, True), _ZERO_ROW),
}


@pytest.mark.parametrize("name", READS)
def test_every_way_to_read_a_tensor_is_undone(name):
    assert_taped_gradients_match(*READS[name])


def test_what_a_mask_hides_stays_out_of_the_gradient():
    x = Load(Tensor("x", TensorSpec.contiguous((), torch.float32)), (), torch.float32)
    is_small = build.apply("lt", x, Const(5.0))
    value = build.where(is_small, build.exp(x), build.ZERO)
    [slope] = derivatives.pulled([(value, build.ONE)], derivatives.activity(lambda expr: expr is x)).values()
    assert slope is value


def test_every_floating_operation_has_a_rule():
    others = {"lt", "le", "eq", "and", "or", "not", "nonnegative", "floordiv", "mod", "int", "where", "join"}
    others |= {"bit_and", "bit_or", "bit_xor", "shift_left", "shift_right"}
    assert set(MEANING) - others == {*derivatives._RULES, *derivatives._FLAT}


def test_a_gradient_through_an_inner_loop_is_refused():
    with pytest.raises(Unsupported, match="inner loop"):
        assert_taped_gradients_match(lambda a, b: (a[:, None] - b).abs().sum(-1), _normal(18, 4), _normal(17, 4))


@pytest.mark.parametrize("seed", range(60))
def test_a_preimage_holds_exactly_the_indices_that_reach_an_element(seed):
    draw = random.Random(seed)
    indices = [Index(name, draw.randint(2, 5)) for name in "abc"]

    def position():
        parts = [(index, draw.choice([1, 1, -1, 2, 5])) for index in draw.sample(indices, draw.randint(0, 2))]
        value = integers.affine(parts, draw.randint(0, 4))
        return draw.choice([value, value, integers.floordiv(value, 2), integers.mod(value, 3)])

    def every(over):
        for numbers in itertools.product(*(range(index.extent) for index in over)):
            yield dict(zip(over, map(Const, numbers)))

    element = [Index("x", 6), Index("y", 4)]
    load = Load(Tensor("t", TensorSpec.contiguous((6, 4), torch.float32)), (position(), position()), torch.float32)
    own, found = [index for index in indices if index in load.free], preimage(load, element)
    expected = [
        (*(rewrite.substitute(x, at).value for x in load.indices), *(at[x].value for x in own)) for at in every(own)
    ]
    actual = [
        (*(at[x].value for x in element), *(rewrite.substitute(found.values[x], at).value for x in own))
        for at in every([*element, *found.summed])
        if rewrite.substitute(found.condition, at).value
    ]
    assert sorted(actual) == sorted(row for row in expected if 0 <= row[0] < 6 and 0 <= row[1] < 4)
