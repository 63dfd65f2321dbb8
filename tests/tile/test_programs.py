"""Tile programs, printed and then run in Triton's interpreter."""

import math
import operator
import random

import pytest
import torch

from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.runner import Runner
from torch_kband.region.trace import trace_region
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.passes import Cost, remove_dead_code
from torch_kband.tile.printer import triton_source
from torch_kband.tile.program import Axis, Function, Loop, Value, statements
from torch_kband.tile.read_ahead import read_scalars_ahead

ROWS, COLUMNS = Axis(0, "r", 16), Axis(1, "c", 16)


class Program:
    """Reads one vector of 16 elements, and stores each result in a row of one matrix."""

    def __init__(self, dtype="float32"):
        self.tiles, self.dtype = Builder(), dtype
        self.pointers = tuple(self.tiles.parameter(name, "pointer") for name in ("in0", "out0"))
        self.x = self.tiles.load(self.tiles("add", self.pointers[0], self.tiles.lanes(ROWS)), dtype, None)
        self.input, self.count = (torch.arange(16) - 5).to(getattr(torch, dtype)), 0

    def store(self, *values):
        for value in values:
            pointer = self.tiles("add", self.pointers[1], self.tiles("add", self.tiles.lanes(ROWS), 16 * self.count))
            self.tiles.store(pointer, self.tiles.cast(self.tiles.broadcast(value, (ROWS,)), self.dtype), None)
            self.count += 1

    def source(self):
        remove_dead_code(self.tiles.root)
        return triton_source([Function("program", "A test.", self.pointers, self.tiles.root)])

    def assert_gives(self, *expected):
        kernel = Kernel(self.source(), (Launch("program", ("1",), ("in0", "out0")),))
        region = trace_region(lambda x: x.repeat(self.count, 1), [self.input])
        (actual,) = Runner(kernel, region, self.input.device)(self.input)
        rows = [torch.as_tensor(row, dtype=actual.dtype).expand(16) for row in expected]
        torch.testing.assert_close(actual, torch.stack(rows), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_keep_their_grouping(seed):
    pick, program = random.Random(seed).choice, Program("int64")
    tiles = program.tiles

    def applied(name, *args):
        meaning = {"and": operator.and_, "or": operator.or_, "not": operator.invert, "where": torch.where}
        return tiles(name, *(a for a, _ in args)), (meaning.get(name) or getattr(torch, name))(*(b for _, b in args))

    def constant(*values):
        value = pick(values)
        return value, torch.tensor(value)

    def number(depth):
        if not depth:
            return pick([(program.x, program.input)] * 2 + [constant(-3, 0, 1, 2)])
        if (name := pick(["add", "sub", "sub", "mul", "where"])) == "where":
            return applied(name, condition(depth - 1), number(depth - 1), (program.x, program.input))
        return applied(name, number(depth - 1), number(depth - 1))

    def condition(depth):
        name = pick(["and", "or", "not", "eq"] if depth else ["lt", "ge"])
        if not depth:
            return applied(name, number(1), number(0))
        return applied(name, *(condition(depth - 1) for _ in range(1 + (name != "not"))))

    results = [number(3) for _ in range(12)]
    program.store(*(value for value, _ in results))
    program.assert_gives(*(expected for _, expected in results))


def test_division_keeps_its_grouping():
    program = Program("int32")
    tiles, x, at = program.tiles, program.tiles("add", program.x, 6), program.input + 6
    program.store(tiles("mul", x, tiles("floordiv", x, 3)), tiles("mod", 40, tiles("mul", x, 2)))
    program.assert_gives(at * (at // 3), 40 % (at * 2))


def test_float_literals_are_float32():
    program, limits = Program(), torch.finfo(torch.float32)
    numbers = [0.1, -1 / 3, 1e-30, limits.min, limits.max, limits.tiny, 1e39, -math.inf, math.nan]
    program.store(*(program.tiles("where", program.tiles("lt", program.x, 99.0), n, program.x) for n in numbers))
    program.assert_gives(*torch.tensor(numbers, dtype=torch.float64).float())


@pytest.mark.parametrize("number", [2**31, 3 * 10**9, -(2**40), 2**63 - 1])
def test_integer_literals_beyond_32_bits(number):
    program = Program("int64")
    tiles, narrow = program.tiles, program.tiles.cast(program.x, "int32")
    program.store(tiles("where", tiles("lt", narrow, 0), number, -1), tiles("lt", narrow, number))
    program.assert_gives(torch.where(program.input < 0, number, -1), program.input < number)


def test_a_neutral_operand_still_promotes():
    tiles = Builder()
    lanes = tiles.lanes(ROWS)
    assert tiles("mul", lanes, 1) is lanes
    assert tiles("mul", lanes, 1.0).dtype == tiles("add", 0.0, lanes).dtype == "float32"


def test_carried_values_change_together():
    program = Program()

    def step(_, state):
        return {"a": state["b"], "b": program.tiles("add", state["a"], state["b"])}

    program.store(*program.tiles.loop("t", (0, 5, 1), {"a": program.x, "b": program.x}, step, 5).values())
    program.assert_gives(8 * program.input, 13 * program.input)


def doubled(tiles, value, times):
    return tiles.loop("t", (0, times, 1), {"a": value}, lambda _, state: {"a": tiles("mul", state["a"], 2.0)}, 1)["a"]


@pytest.mark.parametrize("times", [0, 2])
def test_a_later_loop_does_not_overwrite_a_result_still_needed(times):
    program = Program()
    first = doubled(program.tiles, program.x, 1)
    early = program.tiles("add", first, 1.0)
    program.store(doubled(program.tiles, doubled(program.tiles, first, times), 1), early, first)
    program.assert_gives(4 * 2**times * program.input, 2 * program.input + 1, 2 * program.input)


def test_nested_loops_carry_scalars_and_tiles():
    program = Program()
    tiles = program.tiles

    def step(counter, state):
        return {"a": doubled(tiles, state["a"], counter), "steps": tiles("add", state["steps"], counter)}

    program.store(*tiles.loop("t", (0, 3, 1), {"a": program.x, "steps": tiles.value(0)}, step, 3).values())
    program.assert_gives(8 * program.input, 3)


@pytest.mark.parametrize("hint", ["range", "float", "lambda", "tl", "in0", "x0"])
def test_a_hint_hides_no_other_name(hint):
    program = Program()
    value = named(program.tiles("add", program.x, 1.0), hint)
    program.store(program.tiles("maximum", doubled(program.tiles, value, 1), -math.inf), program.x)
    program.assert_gives(2 * program.input + 2, program.input)


def test_axes_line_up_in_products_reductions_and_scans():
    program, inner = Program(), Axis(2, "d", 16)
    tiles, x, steps = program.tiles, program.input, torch.arange(16.0)
    along = {axis: tiles.cast(tiles.lanes(axis), "float32") for axis in (COLUMNS, inner)}
    left, right = tiles("add", along[inner], program.x), tiles("maximum", along[COLUMNS], along[inner])
    product = tiles.scan("sum", tiles.dot(right, left, inner, "ieee"), ROWS, True)
    program.store(tiles.reduce("max", product, COLUMNS))
    expected = (x[:, None] + steps) @ steps[:, None].maximum(steps)
    program.assert_gives(expected.flip(0).cumsum(0).flip(0).amax(1))


def test_dead_code_goes_and_invariant_code_leaves_its_loop():
    program = Program()
    tiles = program.tiles

    def step(_, state):
        fed = tiles("add", state["feeds"], tiles("abs", program.x))
        return {"kept": tiles("add", state["kept"], state["feeds"]), "feeds": fed, "dead": tiles("exp", state["dead"])}

    doubled(tiles, program.x, 3)
    program.store(tiles.loop("t", (0, 2, 1), dict.fromkeys(("kept", "feeds", "dead"), program.x), step, 2)["kept"])
    program.assert_gives(3 * program.input + program.input.abs())
    (loop,) = (statement for statement in statements(tiles.root) if isinstance(statement, Loop))
    assert [carry.current.hint for carry in loop.carries] == ["kept", "feeds"]
    assert [value.op for value in loop.body.statements if isinstance(value, Value)] == ["add", "add"]


def test_a_store_keeps_the_loops_around_it():
    program = Program()

    def inner(counter, state):
        program.store(program.tiles("add", program.x, counter))
        return state

    program.tiles.loop("t", (0, 3, 1), {}, lambda t, _: program.tiles.loop("u", (0, t, 1), {}, inner, 1), 3)
    program.assert_gives(program.input + 1)


def test_cost_counts_bytes_for_every_program():
    program, cost = Program(), Cost()
    program.store(program.x)
    cost.count(program.tiles.root, 3)
    assert cost.moved_bytes == 3 * 2 * 16 * 4


@pytest.mark.parametrize(("start", "stop", "step"), [(0, 16, 1), (3, 16, 4), (15, 16, 8), (16, 16, 1)])
def test_scalars_read_ahead_are_those_of_their_turn(start, stop, step):
    program = Program()
    tiles = program.tiles

    def body(counter, state):
        own = tiles.load(tiles("add", program.pointers[0], counter), "float32", None)
        before = tiles.load(
            tiles("add", program.pointers[0], tiles("sub", counter, 4)), "float32", tiles("ge", counter, 4)
        )
        return {"total": tiles("add", tiles("mul", state["total"], 2.0), tiles("mul", own, tiles("add", before, 9.0)))}

    total = tiles.loop("t", (start, stop, step), {"total": program.x}, body, 1)["total"]
    read_scalars_ahead(tiles)
    program.store(total)
    expected = x = program.input
    for t in range(start, stop, step):
        expected = 2 * expected + x[t] * ((x[t - 4] if t >= 4 else 0) + 9)
    program.assert_gives(expected)
    (loop,) = (x for x in statements(tiles.root) if isinstance(x, Loop))
    assert sum(carry.following.op == "load" for carry in loop.carries) == 2
