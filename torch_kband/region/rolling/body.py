"""Shows that a stretch of the tape is a loop: every operand of every step must follow the rule of its column."""

from itertools import count, repeat
from typing import Any

from torch_kband.region.rolling.columns import PICKS, Column, agreeing, alike, even_part, even_rows, operands
from torch_kband.region.rolling.numbers import number_dtype
from torch_kband.region.rolling.values import Tape, Value, leaf

MAX_DELAY = 16  # steps for which a value may be carried


class Irregular(Exception):
    """The steps before `step` may be a loop, but not together with it."""

    def __init__(self, step: int, what: str) -> None:
        super().__init__(step, what)
        self.step, self.what = step, what


class Body:
    """`length` steps of `period` calls from `start`, as values over leaves. Raises `Irregular`."""

    def __init__(self, tape: Tape, start: int, period: int, length: int) -> None:
        self.tape, self.start, self.period, self.length = tape, start, period, length
        self.stop = start + period * length
        self.initial: dict[Value, Value] = {}  # these five tables are keyed by the body's leaves
        self.updates: dict[Value, Value] = {}
        self.sequences: dict[Value, Column] = {}
        self.numbers: dict[Value, tuple[Any, ...]] = {}
        self.shared: dict[Value, Value] = {}
        self.finals: dict[Value, Value] = {}  # a value of the tape, and the carry that ends as it
        self.invariant: set[Value] = set()
        self.earlier: list[dict[Value, Any]] = []  # the leaves at steps -1, -2 and so on; see `first_steps`
        self.odd_rows = 0
        self.calls: list[Value] = []
        self._known: dict[Column, Value] = {}
        self._pending: list[tuple[Value, Column, int]] = []
        for position in range(start, start + period):
            self.calls.append(self._call(tuple(tape.calls[position : self.stop : period])))
        self._close()

    @property
    def steps(self) -> int:
        return self.length + len(self.earlier)

    def step_of(self, value: Value) -> int:
        return (value.at - self.start) // self.period

    def counterpart(self, value: Value) -> Value:
        """What the body calls a value that one of the steps made."""
        if value.kind.lazy:
            return self.tape.make(value.kind, (self.counterpart(value.operands[0]),), value.numbers)
        return self.calls[(value.at - self.start) % self.period]

    def existing(self, column: Column) -> Value | None:
        """The body's value for a column, if it needs no further leaves."""
        if column in self._known or not (column[0].kind.lazy and column[0].operands) or alike(column) < len(column):
            return self._known.get(column)
        inner = self.existing(operands(column))
        return inner and self.tape.make(column[0].kind, (inner,), column[0].numbers)

    def _close(self) -> None:
        while self._pending:
            carry, column, delay = self._pending.pop()
            following = (*column[1:], self._one_step_later(column[-1]))
            try:
                self.updates[carry] = self._value(following, delay + 1)
            except Irregular as error:
                raise Irregular(min(error.step + delay + 1, self.length - 1), error.what) from None
            self.finals[following[-1]] = carry

    def _one_step_later(self, value: Value) -> Value:
        if value.kind.lazy:
            return self.tape.make(value.kind, (self._one_step_later(value.operands[0]),), value.numbers)
        return self.tape.calls[value.at + self.period]

    def _call(self, column: Column) -> Value:
        first = column[0]
        inputs = tuple(self._value(operands(column, slot)) for slot in range(len(first.operands)))
        numbers = list(first.numbers)
        by_slot = list(zip(*[x.numbers for x in column]))
        varying = [slot for slot, taken in enumerate(by_slot) if taken.count(taken[0]) < len(taken)]
        for slot in varying:
            if (dtype := number_dtype(first, varying)) is None:
                step = agreeing([(x,) for x in by_slot[slot]], repeat(by_slot[slot][:1]))  # in a tuple, NaN is NaN
                raise Irregular(step, f"aten.{first.kind.name} takes the number {by_slot[slot][step]!r}")
            numbers[slot] = leaf((), dtype)
            self.numbers[numbers[slot]] = by_slot[slot]
        value = self.tape.make(first.kind, inputs, tuple(numbers))
        if not varying and self.invariant.issuperset(inputs):
            self.invariant.add(value)
        return value

    def _value(self, column: Column, delay: int = 0) -> Value:
        if (value := self._known.get(column)) is None:
            value = self._known[column] = self._derived(column, delay)
        return value

    def _derived(self, column: Column, delay: int) -> Value:
        first, length = column[0], len(column)
        lag = next((step for step, x in enumerate(column) if x.at >= self.start), None)
        if lag is None and column.count(first) == length:
            self.shared[value := leaf(first.shape, first.dtype)] = first
            self.invariant.add(value)
            return value
        if lag is not None:
            made = column[lag]
            if lag > MAX_DELAY or self.step_of(made):
                raise Irregular(lag, "a value comes from another step than before")
            step = lag + agreeing([x.at for x in column[lag:]], count(made.at, self.period))
            if step < length:
                raise Irregular(step, "a value is reset, or comes from another step than before")
        same_kind = agreeing([x.kind for x in column], repeat(first.kind))
        if first.kind.lazy and same_kind == length and (first.kind.name == "full" or alike(column) == length):
            return self._call(column)
        if lag is None:
            return self._sequence(column)
        if lag:
            self.initial[value := leaf(first.shape, first.dtype)] = first
            self._pending.append((value, column, delay))
            return value
        if same_kind < length:
            raise Irregular(same_kind, "a value is viewed or cast in another way")
        if not first.kind.lazy:
            return self.counterpart(first)
        if first.kind.name in PICKS and self._value(operands(column)) in self.invariant:
            return self._sequence(tuple(self.tape.make(x.kind, first.operands, x.numbers) for x in column))
        raise Irregular(alike(column), "a value of the loop is indexed by the step")

    def _sequence(self, column: Column) -> Value:
        part = even_part(column)
        if part is None:
            step = max(even_rows(column), agreeing(column, repeat(column[0])))
            raise Irregular(step, "it reads another tensor, or another position, than the steps before lead to")
        self.odd_rows += len(column) - (part.stop - part.start)
        self.sequences[value := leaf(column[0].shape, column[0].dtype)] = column
        return value
