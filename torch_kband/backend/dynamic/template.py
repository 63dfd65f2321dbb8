"""Data whose integers are polynomials in a few sizes, from its values at the corners of a box."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from math import prod
from typing import Any, Generic, TypeVar

from torch_kband.region.family import Sizes

Data = TypeVar("Data")


class Misfit(Exception):
    """The values differ in more than integers, or these are no polynomials with whole coefficients."""


@dataclass(frozen=True)
class _Varying:
    at: Callable[[Sequence[Any]], Any]


def corners(low: Sizes, high: Sizes) -> list[Sizes]:
    return [tuple(high[n] if mask >> n & 1 else low[n] for n in range(len(low))) for mask in range(2 ** len(low))]


def is_same(one: Any, other: Any) -> bool:
    """But for where tensors start, which a kernel checks at each call. As text, NaN equals itself."""
    return len({repr(x).replace("aligned=False", "aligned=True") for x in (one, other)}) == 1


class Template(Generic[Data]):
    """Of degree one in each size. The corners alone cannot tell that it is right anywhere else."""

    def __init__(self, low: Sizes, high: Sizes, values: Sequence[Data]) -> None:
        self._low, self._high = low, high
        self._root = self._fitted(values)

    def at(self, sizes: Sequence[Any]) -> Data:
        """The sizes may be expressions."""
        return _value(self._root, sizes)  # type: ignore[no-any-return]

    def _fitted(self, values: Sequence[Any]) -> Any:
        first, kind = values[0], type(values[0])
        if any(type(x) is not kind for x in values):
            raise Misfit
        if kind is int:
            return first if len(set(values)) == 1 else self._polynomial(list(values))
        if kind is tuple:
            if len(set(map(len, values))) > 1:
                raise Misfit
            return _whole(first, [self._fitted(column) for column in zip(*values)], tuple)
        if is_dataclass(first):
            columns = {field.name: [getattr(x, field.name) for x in values] for field in fields(first)}
            parts = [column[0] if name == "aligned" else self._fitted(column) for name, column in columns.items()]
            return _whole(first, parts, lambda items: kind(*items))
        if len(set(map(repr, values))) > 1:
            raise Misfit
        return first

    def _polynomial(self, terms: list[int]) -> _Varying:
        for number, (low, high) in enumerate(zip(self._low, self._high)):
            for mask in (mask for mask in range(len(terms)) if mask >> number & 1):
                without = mask ^ (1 << number)
                terms[mask], rest = divmod(terms[mask] - terms[without], high - low)
                terms[without] -= low * terms[mask]
                if rest:
                    raise Misfit
        used = [(x, [n for n in range(len(self._low)) if mask >> n & 1]) for mask, x in enumerate(terms) if x]
        return _Varying(lambda sizes: sum(factor * prod(sizes[n] for n in numbers) for factor, numbers in used))


def _whole(first: Any, parts: list[Any], make: Callable[[Any], Any]) -> Any:
    if not any(isinstance(part, _Varying) for part in parts):
        return first
    return _Varying(lambda sizes: make([_value(part, sizes) for part in parts]))


def _value(part: Any, sizes: Sequence[Any]) -> Any:
    return part.at(sizes) if isinstance(part, _Varying) else part
