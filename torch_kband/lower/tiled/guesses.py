"""First guesses for a tiled kernel, and the choices that a search has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch_kband.lower.card import Card
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled.shapes import FULL_ROWS

SHORT = 256  # terms, up to which a block of rows stays on chip while the columns pass it

_PLAIN = Schedule("tiled", rows=128, columns=128, warps=4, splits=8, hoist=True)
_WIDE = replace(_PLAIN, columns=256, warps=8)
_NARROW = Schedule("tiled", rows=32, columns=64, terms=128, warps=2, stages=5)
_SMALLEST_CARD = 99 << 10  # shared memory, for when no card is known


@dataclass(frozen=True)
class Traits:
    """Of a formula's costliest product."""

    rows: int
    columns: int
    terms: int
    itemsize: int  # of an operand on its way into the tensor cores
    is_reduced: bool
    has_eight_bit_floats: bool
    has_bytes: bool  # of integers, in an operand
    can_be_reordered: bool

    @property
    def is_narrow(self) -> bool:
        """One operand is so small that reading the other takes all the time."""
        return min(self.rows, self.columns) <= FULL_ROWS


def starts(traits: Traits, card: Card | None) -> list[Schedule]:
    found = [_fitting(start, traits, card) for start in _shapes(traits, card)]
    if traits.has_eight_bit_floats and card and card.has_fp8:
        found = [*_eight_bit_shapes(card), *found[:2]]
    if traits.can_be_reordered:
        found = [*(replace(start, reordered=True) for start in found), *found[:2]]
    return list(dict.fromkeys(found))


def _shapes(traits: Traits, card: Card | None) -> Iterator[Schedule]:
    blocks = bool(card and card.has_descriptors)
    if traits.is_reduced and traits.terms <= SHORT:  # two stages leave room for a second program beside each
        for rows, columns, warps in ((128, 128, 8), (128, 128, 4), (256, 64, 8), (128, 64, 4)):
            shape = replace(_PLAIN, rows=rows, columns=columns, warps=warps, terms=SHORT, stages=2, span=32)
            yield from (replace(shape, descriptors=blocks), shape)
    elif traits.is_narrow:
        shape = replace(_NARROW, assembly=blocks and traits.has_bytes)
        yield from (shape, replace(shape, stages=8))
        for rows, warps, stages in ((16, 2, 4), (32, 2, 4), (16, 4, 3), (32, 4, 3)):
            yield replace(shape, rows=rows, warps=warps, stages=stages, warp_splits=True)
        yield from (replace(shape, terms=256), replace(shape, rows=64, warps=4), replace(shape, splits=4), _NARROW)
    else:
        if card and blocks:
            lasting = replace(_WIDE, descriptors=True, programs=card.multiprocessors)
            yield replace(lasting, flatten=True, halves=True, stages=4)
            yield replace(lasting, flatten=True)
            yield replace(lasting, halves=True, stages=4, group=16)
            yield lasting
            yield replace(_PLAIN, descriptors=True, programs=2 * card.multiprocessors, halves=True)
        yield from (_PLAIN, _WIDE, replace(_PLAIN, rows=64, stages=4))


def _eight_bit_shapes(card: Card) -> Iterator[Schedule]:
    """Several programs fit a multiprocessor, so that one's scaling overlaps another's products."""
    shape = replace(_PLAIN, terms=128, group=16, fp8_dots=True, two_blocks=True)
    yield replace(shape, descriptors=card.has_descriptors, programs=2 * card.multiprocessors)
    yield replace(shape, halves=True, group=32)
    yield replace(shape, rows=64, two_blocks=False, max_registers=168, group=32)


def _fitting(start: Schedule, traits: Traits, card: Card | None) -> Schedule:
    """With fewer terms a step and fewer stages, until its operands are likely to fit in shared memory."""
    limit = card.shared_bytes if card else _SMALLEST_CARD

    def needs(shape: Schedule) -> int:
        sides = shape.rows + min(shape.columns, traits.rows, traits.columns)
        return shape.stages * sides * min(shape.terms, traits.terms) * traits.itemsize

    while needs(start) > limit and (start.stages > 2 or start.terms > 16):
        is_deep = start.stages > 3 or start.terms == 16 or (traits.terms <= start.terms and start.stages > 2)
        start = replace(start, stages=start.stages - 1) if is_deep else replace(start, terms=start.terms // 2)
    return start


def choices(traits: Traits, card: Card | None) -> Mapping[str, tuple[Any, ...]]:
    sizes, either = (16, 32, 64, 128, 256), (False, True)
    found: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(("rows", "columns", "terms"), sizes),
        **dict.fromkeys(("hoist", "transposed", "halves", "flatten", "two_blocks"), either),
        "warps": (1, 2, 4, 8, 16),
        "stages": (2, 3, 4, 5, 6, 8),
        "splits": (1, 2, 4, 8, 16),
        "group": (1, 4, 8, 16, 32),
        "max_registers": (None, 168, 128),
    }
    if card:
        found["programs"] = (0, *(n * card.multiprocessors for n in range(1, 5)))
    optional = {
        "warp_splits": traits.is_narrow,
        "assembly": traits.has_bytes and card and card.has_descriptors,
        "span": traits.is_reduced,
        "descriptors": card and card.has_descriptors,
        "fp8_dots": traits.has_eight_bit_floats and card and card.has_fp8,
        "reordered": traits.can_be_reordered,
        "exact_dots": traits.itemsize > 4,
    }
    spans = tuple(2**power for power in range(8))
    return found | {name: spans if name == "span" else either for name, applies in optional.items() if applies}
