"""Random expressions, built through the simplifier and computed directly."""

import math
import random

import pytest
import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.bounds import bounds
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.evaluate import evaluate
from torch_kband.formula.functions import DTYPES, KEEP_ZERO, MEANING
from torch_kband.formula.nodes import Const, Index, Load, Op, Output, Tensor
from torch_kband.formula.printer import show
from torch_kband.region.graph import TensorSpec

ROW, COLUMN = Index("i", 12), Index("j", 7)
AT = {ROW: torch.arange(12)[:, None], COLUMN: torch.arange(7)[None]}
_generator = torch.Generator().manual_seed(0)
TENSORS = {
    "x": torch.randn(12, 7, generator=_generator, dtype=torch.float64),
    "n": torch.randint(-99, 99, (12, 7), generator=_generator, dtype=torch.int8),
}


def load(name, *indices):
    return Load(Tensor(name, TensorSpec.of(TENSORS[name])), indices, TENSORS[name].dtype)


def value_of(expr):
    return evaluate(expr, AT, TENSORS)


class Expressions:
    """Each method gives an expression, and its value computed with no simplification."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def leaf(self, *choices):
        expr = self.pick(choices)
        return expr, value_of(expr)

    def constant(self, *values):
        return self.leaf(*map(Const, values))

    def applied(self, name, *args):
        expr, value = build.apply(name, *(expr for expr, _ in args)), MEANING[name](*(value for _, value in args))
        assert DTYPES[expr.kind] == value.dtype
        return expr, value

    def integer(self, depth):
        if depth <= 0:
            return self.leaf(ROW, ROW, COLUMN, COLUMN, Const(3), Const(-7), load("n", ROW, COLUMN))
        first = self.integer(depth - 1)
        match self.pick(["add", "add", "sub", "mul", "scale", "scale", "floordiv", "mod", "maximum", "abs", "where"]):
            case "scale":
                return self.applied("mul", first, self.constant(-4, -1, 0, 2, 3, 6, 7))
            case "floordiv" | "mod" as name:
                return self.applied(name, first, self.constant(1, 2, 3, 4, 6, 12, 14))
            case "abs":
                return self.applied("abs", first)
            case "where":
                return self.applied("where", self.condition(depth - 2), first, self.integer(depth - 2))
            case name:
                name = self.pick(["maximum", "minimum"]) if name == "maximum" else name
                return self.applied(name, first, self.integer(depth - 1))

    def condition(self, depth):
        match self.pick(["lt", "le", "eq", "window", *(["and", "or", "not"] if depth > 0 else [])]):
            case "and" | "or" as name:
                return self.applied(name, self.condition(depth - 1), self.condition(depth - 1))
            case "not":
                return self.applied("not", self.condition(depth - 1))
            case "window":
                sides = self.applied("abs", self.integer(depth)), self.constant(0, 2, 5)
                return self.applied(self.pick(["lt", "le"]), *sides[:: self.pick([1, -1])])
            case name:
                return self.applied(name, self.integer(depth), self.integer(depth - 1))

    def real(self, depth):
        if depth <= 0:
            x = load("x", ROW, COLUMN)
            return self.leaf(x, x, load("x", Const(1), COLUMN), *map(Const, (0.0, 1.0, -2.0, 0.3)))
        first = self.real(depth - 1)
        match self.pick(["add", "sub", "mul", "mul", "maximum", "div", "pow", "unary", "where", "mask", "float"]):
            case "div":
                divisor = self.pick([self.constant(-3.0, 0.5), self.leaf(load("x", ROW, Const(2)))])
                return self.applied("div", first, divisor)
            case "pow":
                return self.applied("pow", first, self.constant(0.0, 1.0, 2.0, 3.0))
            case "unary":
                return self.applied(self.pick(["abs", "tanh", "sigmoid"]), first)
            case "where":
                return self.applied("where", self.condition(1), first, self.real(depth - 2))
            case "mask":
                mask = self.applied("where", self.condition(1), self.constant(0.0, 1.0), self.constant(0.0, -9.0))
                return self.applied(self.pick(["add", "sub", "mul"]), *(first, mask)[:: self.pick([1, -1])])
            case "float":
                return self.applied("float", self.integer(1))
            case name:
                return self.applied(name, first, self.real(depth - 1))


@pytest.mark.parametrize("seed", range(8))
def test_integers_keep_their_value_and_stay_in_bounds(seed):
    expressions = Expressions(seed)
    for _ in range(40):
        expr, value = expressions.integer(4)
        low, high = bounds(expr)
        assert torch.equal(value_of(expr), value)
        assert low <= int(value.min()) and int(value.max()) <= high


@pytest.mark.parametrize("seed", range(4))
def test_conditions_and_their_negations_keep_their_value(seed):
    expressions = Expressions(seed)
    for _ in range(40):
        expr, value = expressions.condition(2)
        assert torch.equal(value_of(expr), value)
        assert torch.equal(value_of(build.negate(expr)), ~value)


@pytest.mark.parametrize("seed", range(4))
def test_reals_keep_their_value_when_built_and_taken_apart(seed):
    expressions = Expressions(seed)
    for _ in range(30):
        expr, value = expressions.real(4)
        parts = rewrite.total(rewrite.terms(expr)), rewrite.product(rewrite.factors(expr))
        for same in (expr, *parts, build.scale(*rewrite.positive_scale(expr))):
            torch.testing.assert_close(value_of(same), value)


@pytest.mark.parametrize("seed", range(4))
def test_reductions_and_scans_of_random_bodies(seed):
    expressions, mirrored = Expressions(seed), integers.mirrored(COLUMN, 7)
    for _ in range(15):
        seam = expressions.applied("lt", expressions.leaf(COLUMN), expressions.constant(0, 1, 4, 6))
        body, value = expressions.applied("join", seam, expressions.real(3), expressions.real(2))
        for expr, expected in (
            (rewrite.reduce("sum", COLUMN, body), value.sum(1, keepdim=True)),
            (rewrite.reduce("max", COLUMN, body), value.amax(1, keepdim=True)),
            (rewrite.scan("sum", COLUMN, body, mirrored), value.cumsum(1).flip(1)),
            (rewrite.scan("prod", COLUMN, body, COLUMN, True), value.flip(1).cumprod(1).flip(1)),
        ):
            torch.testing.assert_close(value_of(expr), expected.expand(12, 7))


def test_a_quotient_and_its_remainder_recombine():
    flat = integers.affine([(ROW, 7), (COLUMN, 1)])
    assert (integers.floordiv(flat, 7), integers.mod(flat, 7)) == (ROW, COLUMN)
    assert integers.affine([(integers.floordiv(flat, 5), 5), (integers.mod(flat, 5), 1)]) is flat


def test_sums_that_differ_only_in_their_index_name_are_one_node():
    first, second = (rewrite.reduce("sum", j, load("x", ROW, j)) for j in (COLUMN, Index("k", 7)))
    assert first is second
    assert first.free == {ROW}


def test_substitution_does_not_capture_an_index():
    total = rewrite.reduce("sum", COLUMN, load("x", ROW, COLUMN))
    moved = rewrite.substitute(total, {ROW: COLUMN})
    torch.testing.assert_close(value_of(moved)[0], TENSORS["x"].sum(1)[:7])


def test_a_sum_substituted_into_another_keeps_its_own_index():
    positive = build.cast(build.apply("lt", build.ZERO, load("x", ROW, COLUMN)), "float")
    count = build.cast(rewrite.reduce("sum", COLUMN, positive), "int")
    nested = rewrite.substitute(rewrite.reduce("sum", COLUMN, load("x", ROW, COLUMN)), {ROW: count})
    expected = TENSORS["x"].sum(1)[(TENSORS["x"] > 0).sum(1)]
    for expr in (nested, rewrite.refolded(nested, lambda body: body)):
        torch.testing.assert_close(value_of(expr)[:, 0], expected)


def test_constants_of_different_kinds_are_different_nodes():
    assert len({Const(1), Const(1.0), Const(True)}) == 3
    assert Const(math.nan) is Const(math.nan)


def test_constants_do_not_merge_beyond_float32():
    inner = build.scale(1e30, load("x", ROW, COLUMN))
    assert build.scale(1e30, inner) is Op("mul", (Const(1e30), inner))


@pytest.mark.parametrize("name", sorted(KEEP_ZERO))
def test_functions_said_to_keep_zero_do(name):
    assert build.apply(name, build.ZERO) is build.ZERO


def test_a_formula_reads_as_index_notation():
    value = rewrite.reduce("sum", COLUMN, build.exp(load("x", ROW, integers.mirrored(COLUMN, 7))))
    assert show((Output(load("x", ROW, Const(0)), value),)) == "x[i, 0] = sum(exp(x[i, (-_1 + 6)]) for _1 < 7)"


@pytest.mark.parametrize(("operation", "parts"), [("mul", rewrite.factors), ("add", rewrite.terms)])
def test_a_value_combined_with_itself_forty_times_is_refused_at_once(operation, parts):
    value = build.exp(build.cast(ROW, "float"))
    for _ in range(40):
        value = build.apply(operation, value, value)
    with pytest.raises(Unsupported, match="more than 1,024 parts"):
        parts(value)
