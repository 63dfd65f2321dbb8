"""Views and in-place writes as pure values. Rows written into a buffer stay apart until something reads across them."""

from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

import torch

from torch_kband.region.rolling.ghosts import Layout
from torch_kband.region.rolling.values import Tape, Value, aten, with_size
from torch_kband.region.trace import Untraceable

_WIDEST_WINDOW = 16  # a wider read joins all rows once, so that reading a growing prefix stays linear
_WIDEST_PIECE = 1024  # a wider write is joined at once, as a piece is noted for each index


class Piece(NamedTuple):
    start: int
    width: int
    value: Value  # without the dimension, if it was written through an index


class Memory:
    """With a `frame`, it holds `value` in that view's shape, overwritten along `dim` by the pieces."""

    __slots__ = ("dim", "frame", "is_input", "pieces", "value", "version")

    def __init__(self, value: Value) -> None:
        self.value, self.version, self.is_input, self.dim = value, 0, False, 0
        self.frame: Place | None = None
        self.pieces: dict[int, Piece] = {}  # by every index that they cover


class Place:
    """Where a tensor lives. A view is `getattr(tape, how)(parent's value, *arguments)`."""

    __slots__ = ("arguments", "how", "layout", "memory", "parent", "value", "version", "whole")
    memory: Memory
    value: Value
    whole: bool  # it shows each element of the memory once

    def __init__(self, layout: Layout, source: "Value | Place", how: str = "", arguments: tuple[Any, ...] = ()) -> None:
        self.layout, self.how, self.arguments = layout, how, arguments
        if isinstance(source, Place):
            self.parent: Place | None = source
            self.memory, self.version = source.memory, -1
            self.whole = source.whole and how in ("view", "permute")
        else:
            self.parent, self.memory, self.version, self.whole, self.value = None, Memory(source), 0, True, source


def read(tape: Tape, place: Place) -> Value:
    memory, parent = place.memory, place.parent
    if place.version == memory.version:
        return place.value
    if parent is None:
        _settle(tape, memory)
        value = memory.value
    elif memory.frame and (span := _span(place)) and _in_frame(place) and _is_local(memory, *span):
        value = _row(tape, place, *span)
    elif place.how == "make":
        value = tape.make(place.arguments[0], (read(tape, parent),))
    else:
        value = getattr(tape, place.how)(read(tape, parent), *place.arguments)
    place.value, place.version = value, memory.version
    return value


def join(tape: Tape, name: str, places: list[Place], dim: int, rank: int) -> Value:
    """A "stack" or "cat" whose result has this rank."""
    dtype = reduce(torch.promote_types, {place.layout.dtype for place in places})
    values = [tape.cast(read(tape, place), dtype) for place in places]
    if name == "stack":
        return tape.stack(values, dim % rank)
    return tape.cat([x for x in values if len(x.shape) == rank], dim % rank)  # cat skips a tensor of shape (0,)


def write(tape: Tape, place: Place, value: Value) -> None:
    memory, parent = place.memory, place.parent
    if memory.is_input:
        raise Untraceable("it writes to one of its inputs")
    if parent is None:
        memory.value, memory.frame, memory.pieces = value, None, {}
    elif place.how in ("view", "permute"):
        write(tape, parent, _undone(tape, place, value))
    elif place.how == "detach":
        raise Untraceable("it writes to a tensor that is detached, or under torch.no_grad()")
    elif place.how not in ("select", "slice"):
        raise Untraceable("it writes through a view that is no slice, reshape or transpose")
    elif (span := _span(place)) and parent.whole and span[1] <= _WIDEST_PIECE:
        _put(tape, place, Piece(*span, value))
    elif span:
        old, dim, (start, width) = read(tape, parent), place.arguments[0], span
        rest = tape.slice(old, dim, start + width, old.shape[dim] - start - width)
        new = tape.view(value, with_size(old.shape, dim, width))
        write(tape, parent, tape.cat([tape.slice(old, dim, 0, start), new, rest], dim))
    else:
        old, (dim, start, count, step) = read(tape, parent), place.arguments
        bounds = {"dim": dim, "start": start, "end": start + count * step, "step": step}
        write(tape, parent, tape.call(aten.slice_scatter.default, old.shape, old.dtype, self=old, src=value, **bounds))
    memory.version += 1


def _span(place: Place) -> tuple[int, int] | None:
    """The start and width of an index, or of a slice without gaps."""
    if place.how == "select":
        return place.arguments[1], 1
    return place.arguments[1:3] if place.how == "slice" and place.arguments[2] and place.arguments[3] == 1 else None


def _is_local(memory: Memory, start: int, width: int) -> bool:
    ends_agree = memory.pieces.get(start) is memory.pieces.get(start + width - 1)
    return width <= _WIDEST_WINDOW or (width <= _WIDEST_PIECE and ends_agree)


def _in_frame(place: Place) -> bool:
    frame, parent = place.memory.frame, place.parent
    if not (frame and parent and parent.whole):
        return False
    return parent.layout is frame.layout and place.arguments[0] == place.memory.dim


def _undone(tape: Tape, place: Place, value: Value) -> Value:
    assert place.parent
    if place.how == "view":
        return tape.view(value, place.parent.layout.shape)
    [dims] = place.arguments
    return tape.permute(value, tuple(map(dims.index, range(len(dims)))))


def _row(tape: Tape, place: Place, start: int, width: int) -> Value:
    memory = place.memory
    piece = memory.pieces.get(start)
    if piece and piece.width == width == 1:
        return tape.view(piece.value, place.layout.shape)
    if piece is None and place.how == "select":
        return tape.select(memory.value, memory.dim, start)
    return tape.view(_joined(tape, memory, start, start + width), place.layout.shape)


def _put(tape: Tape, place: Place, piece: Piece) -> None:
    memory, covered = place.memory, range(piece.start, piece.start + piece.width)
    assert place.parent
    if not _in_frame(place):
        _settle(tape, memory)
        memory.value = read(tape, place.parent)
        memory.frame, memory.dim = place.parent, place.arguments[0]
    memory.pieces.update(dict.fromkeys(covered, piece))


def _joined(tape: Tape, memory: Memory, start: int, stop: int) -> Value:
    dim, shape, parts = memory.dim, memory.value.shape, []
    inside = range(start, stop)
    written = (x for x in min(inside, memory.pieces, key=len) if x in inside and x in memory.pieces)
    edges = sorted({start, *(x + after for x in written for after in (0, 1))} - {stop})
    firsts = [next(indices) for _, indices in groupby(edges, memory.pieces.get)]
    for first, end in zip(firsts, [*firsts[1:], stop]):
        piece = memory.pieces.get(first)
        source, offset = (piece.value, piece.start) if piece else (memory.value, 0)
        is_row = len(source.shape) < len(shape)
        parts.append(source if is_row else tape.slice(source, dim, first - offset, end - first))
    joined = []
    for are_rows, group in groupby(parts, lambda part: len(part.shape) < len(shape)):
        members = list(group)
        joined += [tape.stack(members, dim)] if are_rows else members
    return tape.cat(joined, dim)


def _settle(tape: Tape, memory: Memory) -> None:
    if place := memory.frame:
        value = _joined(tape, memory, 0, place.layout.shape[memory.dim])
        while place.parent:
            value, place = _undone(tape, place, value), place.parent
        memory.value, memory.frame, memory.pieces = value, None, {}
