"""What the rest of the function reads of its loops: stacked rows, last values, and single rows."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from torch_kband.region.rolling.body import MAX_DELAY, Body
from torch_kband.region.rolling.columns import Column, as_view, even_part, strided
from torch_kband.region.rolling.first_steps import gives_earlier
from torch_kband.region.rolling.values import LONG_JOIN, Tape, Value, leaf, with_size


class Result(NamedTuple):
    body: Body
    value: Value  # of the body. As a last value, a carry stands for its update
    is_rows: bool


class _Row(NamedTuple):
    body: Body
    value: Value
    step: int


class Results:
    def __init__(self, tape: Tape, bodies: Sequence[Body]) -> None:
        self.tape, self.bodies = tape, bodies
        self.meanings: dict[Value, Result] = {}  # by the leaves that stand for them
        self._leaves: dict[Result, Value] = {}
        self._starts = [body.start for body in bodies]

    def replacement(self, value: Value) -> Value:
        """The value itself, unless a loop makes it or it joins a loop's rows."""
        body, kind = self._owner(value), value.kind
        if body is None:
            is_long = kind.name in ("stack", "cat") and value.at >= 0 and len(value.operands) >= LONG_JOIN
            return self._joined(value) if is_long else value
        if body.calls[(value.at - body.start) % body.period] in body.invariant:
            return value
        if value in body.finals:
            return self._leaf(Result(body, body.finals[value], False))
        if kind.lazy and kind.name != "part":
            return value
        own, step = body.counterpart(value), body.step_of(value)
        if step == body.length - 1:
            return self._leaf(Result(body, own, False))
        return self.tape.select(self._leaf(Result(body, own, True)), 0, step + len(body.earlier))

    def stacked(self, values: Column) -> Value:
        """Along a new first dimension."""
        tape, part = self.tape, even_part(values)
        if part and (view := as_view(tape, values[part])):
            before, after = ([tape.stack(x, 0)] if x else [] for x in (values[: part.start], values[part.stop :]))
            return tape.cat([*before, view, *after], 0)
        inside = [x.at for x in values if self._owner(x)]
        if inside and inside[0] > inside[-1]:
            return tape.flip(self._stacked_rows(values[::-1]), 0)
        return self._stacked_rows(values)

    def _owner(self, value: Value) -> Body | None:
        index = bisect_right(self._starts, value.at) - 1
        return self.bodies[index] if index >= 0 and value.at < self.bodies[index].stop else None

    def _row(self, value: Value) -> _Row | None:
        body = self._owner(value)
        return _Row(body, body.counterpart(value), body.step_of(value)) if body else None

    def _leaf(self, result: Result) -> Value:
        if result not in self._leaves:
            shape = (result.body.steps, *result.value.shape) if result.is_rows else result.value.shape
            self._leaves[result] = leaf(shape, result.value.dtype)
            self.meanings[self._leaves[result]] = result
        return self._leaves[result]

    def _joined(self, join: Value) -> Value:
        tape, dim = self.tape, join.arguments()["dim"]
        if join.kind.name == "stack":
            return tape.move(self.stacked(join.operands), 0, dim)
        parts: list[Value] = []
        for shape, group in groupby(join.operands, lambda x: x.shape):
            values = tuple(group)
            if len(values) < LONG_JOIN or not any(map(self._owner, values)):
                parts += values
            else:
                rows = tape.move(self.stacked(values), 0, dim)
                parts.append(tape.view(rows, with_size(shape, dim, len(values) * shape[dim])))
        return tape.cat(parts, dim)

    def _stacked_rows(self, values: Column) -> Value:
        rows = [self._row(x) for x in values]
        start = 0
        for body, group in groupby(list(rows), lambda row: row.body if row else None):
            stop = start + len(list(group))
            if body:
                _claim_earlier(body, values, rows, start, stop)
            start = stop
        parts, start = [], 0
        for body, group in groupby(rows, lambda row: row.body if row else None):
            members = list(group)
            even = self._even([row for row in members if row]) if body else None
            done = start + (even.shape[0] if even else 0)
            start += len(members)
            parts += [even] if even else []
            parts += [self.tape.stack(values[done:start], 0)] if done < start else []
        return self.tape.cat(parts, 0)

    def _even(self, rows: list[_Row]) -> Value | None:
        """As many of the rows as fill whole turns, if a few values of the body take turns at evenly spaced steps."""
        tape, body, width = self.tape, rows[0].body, len({row.value for row in rows})
        turns = len(rows) // width
        if turns < 2 or not (gap := rows[width].step - rows[0].step):
            return None
        if any((a.value, a.step + gap) != (b.value, b.step) for a, b in zip(rows, rows[width:])):
            return None
        columns = [
            strided(tape, self._leaf(Result(body, row.value, True)), 0, row.step + len(body.earlier), turns, gap)
            for row in rows[:width]
        ]
        return columns[0] if width == 1 else tape.view(tape.stack(columns, 1), (turns * width, *rows[0].value.shape))


def _claim_earlier(body: Body, values: Column, rows: list[_Row | None], start: int, stop: int) -> None:
    """The loop may also make the values just before its own: as a carry, or in the first steps that joined it."""
    missing = body.length - (stop - start)
    if 0 < missing <= min(start, MAX_DELAY) and (carried := body.existing(values[start - missing : stop])):
        start -= missing
        rows[start:stop] = [_Row(body, carried, step) for step in range(body.length)]
    width = len({row.value for row in rows[start:stop] if row})
    for index in range(start - 1, -1, -1):
        later = rows[index + width]
        if rows[index] or not later or later.step > 0 or later.body is not body:
            return
        if not gives_earlier(body, later.value, 1 - later.step, values[index]):
            return
        rows[index] = _Row(body, later.value, later.step - 1)
