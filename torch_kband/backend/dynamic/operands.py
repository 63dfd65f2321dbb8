"""Which sizes of a marked call's tensors stay free: those that count the steps of its loops, and the batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic import symbols
from torch_kband.backend.dynamic.forms import Form, values_of
from torch_kband.backend.dynamic.recordings import PROBE_LENGTHS, Recordings, SizedCall, Verdict
from torch_kband.backend.dynamic.symbols import Expr
from torch_kband.backend.dynamic.template import Misfit
from torch_kband.backend.ops.calls import Call
from torch_kband.backend.ops.frames import Operand
from torch_kband.backend.ops.reads import Path
from torch_kband.kernel.sized import Place
from torch_kband.region.graph import Loop

_MOST_FREE = 3  # each doubles the number of recordings
_SHIFT = 8  # by which a size may differ from the number of steps that it decides
_STATIC_COMPILES = 2  # of a frame, before a function that differs from length to length runs without a kernel


@dataclass(frozen=True)
class _Size:
    value: Any  # Dynamo's
    place: Place

    @property
    def expr(self) -> Expr:
        return symbols.expr_of(self.value)

    @property
    def traced(self) -> int:
        return int(dynamo.concrete(self.value))

    @property
    def is_marked(self) -> bool:
        return any(map(symbols.is_marked, self.expr.free_symbols))

    @property
    def varies(self) -> bool:
        return self.is_marked or any(map(symbols.has_changed, self.expr.free_symbols))


@dataclass
class Studies:
    """What is known of one call, for the layers that make an equal one."""

    lengths: dict[str, list[int]] = field(default_factory=dict)
    recordings: dict[str, Recordings | None] = field(default_factory=dict)


def _states(loops: Sequence[Loop]) -> list[tuple[int, ...]]:
    return [spec.shape for loop in loops if loop.carries for spec in loop.body.output_specs]


class Operands:
    """The call hides that q, k and v are equally long. So equal sizes are taken for one, and a guard says so."""

    def __init__(self, call: Call, operands: Sequence[Operand], numbers: Mapping[Path, Any], loops: list[Loop]) -> None:
        self._call, self._operands, self._loops = call, operands, loops
        self._sizes: list[_Size] = []
        self._equal: list[tuple[Any, Any]] = []
        self._shapes = [self._shape(number, x.example) for number, x in enumerate(operands)]
        self._numbers = {path: (x, self._known(x, set())) for path, x in numbers.items()}

    def freed(self, studies: Studies, check: Callable[[], None]) -> Recordings | None:
        """Calls `check`, then adds the guards. None, and no guard, if the call is better off with fixed sizes."""
        key = repr((self._shapes, [x for _, x in self._numbers.values()], [x.varies for x in self._sizes]))
        if key not in studies.lengths:
            studies.lengths[key] = self._lengths()
        lengths = studies.lengths[key]
        free = sorted({*lengths, *self._batch(lengths), *(n for n, x in enumerate(self._sizes) if x.is_marked)})
        fixed = self._fixed(free)
        changing = {n for n in free if self._sizes[n].expr.free_symbols - fixed}
        if not (lengths and changing) or len(free) > _MOST_FREE or any(map(symbols.is_marked, fixed)):
            return None
        if (key := f"{key} {free}") not in studies.recordings:
            studies.recordings[key] = self._recordings(free, lengths)
        recordings = studies.recordings[key]
        if recordings is None or not self._is_worthwhile(recordings, free, changing.intersection(lengths)):
            return None
        check()
        for one, other in self._equal:
            bool(one == other)  # adds the guard
        for symbol in fixed:
            symbols.fix(symbol)
        text = "the op returns what it did at other sizes"
        exprs = [self._sizes[n].expr for n in free]
        symbols.guard_sizes(exprs, lambda sizes: recordings.verdict(sizes) is not Verdict.UNKNOWN, text)
        return recordings

    def _shape(self, number: int, tensor: torch.Tensor) -> list[Expr]:
        """A fixed length is taken for a size too, because short recordings are quick."""
        shape, taken = [], set[int]()
        for dim, size in enumerate(tensor.shape):
            value = dynamo.concrete(size)
            if value < 2 or not (dynamo.symbols_in(size) or any(value == loop.length for loop in self._loops)):
                shape.append(symbols.expr_of(value))
            elif (known := self._known(size, taken) or self._longer(tensor, dim)) is not None:
                shape.append(known)
            else:
                taken.add(len(self._sizes))
                shape.append(symbols.variable(len(self._sizes)))
                self._sizes.append(_Size(size, (number, dim)))
        return shape

    def _known(self, size: Any, taken: set[int]) -> Expr | None:
        """Two dimensions of one tensor are never the same size, even if Dynamo gave them one symbol."""
        expr, others = symbols.expr_of(size), [(n, x) for n, x in enumerate(self._sizes) if n not in taken]
        for number, other in others:
            if (shift := expr - other.expr).is_Integer and (expr.free_symbols or not shift):
                taken.add(number)
                return symbols.variable(number) + shift
        for number, other in others if expr.free_symbols and not isinstance(size, torch.SymFloat) else ():
            if other.traced == dynamo.concrete(size) and other.expr.free_symbols:
                taken.add(number)
                self._equal.append((size, other.value))
                return symbols.variable(number)
        return None

    def _longer(self, tensor: torch.Tensor, dim: int) -> Expr | None:
        """A sequence like an earlier one but for a few steps, such as T + 1 values beside T rewards."""
        size, shape = tensor.shape[dim], [dynamo.concrete(x) for x in tensor.shape]
        for number, other in enumerate(self._sizes) if dynamo.symbols_in(size) else ():
            shift, (operand, other_dim) = shape[dim] - other.traced, other.place
            alike = (*shape[:dim], other.traced, *shape[dim + 1 :]) == self._operands[operand].spec.shape
            counts_steps = any(loop.length in (shape[dim], other.traced) for loop in self._loops)
            if alike and other_dim == dim and counts_steps and 0 < abs(shift) <= _SHIFT and other.expr.free_symbols:
                self._equal.append((size, other.value + shift))
                return symbols.variable(number) + shift
        return None

    def _sized(self, free: Sequence[int]) -> SizedCall:
        values = values_of([size.traced for size in self._sizes])
        values |= {symbols.variable(old): symbols.variable(new) for new, old in enumerate(free)}
        forms = tuple(Form.like(x.spec, shape).replaced(values) for x, shape in zip(self._operands, self._shapes))
        numbers = {path: symbols.substituted(x, values) for path, (_, x) in self._numbers.items() if x is not None}
        active = (n for n, x in enumerate(self._operands) if x.requires_grad and torch.is_grad_enabled())
        return SizedCall(self._call, forms, tuple(x.device for x in self._operands), tuple(active), numbers)

    def _lengths(self) -> list[int]:
        """Those that change the number of steps, and nothing within a step."""
        sizes, loops, found = self._sizes, self._loops, list[int]()
        if loops:
            distances = {n: min(abs(x.traced - loop.length) for loop in loops) for n, x in enumerate(sizes)}
            tried = sorted((n for n in distances if distances[n] <= _SHIFT), key=distances.__getitem__)
        else:  # too few steps to be seen as a loop, or steps that are not all alike. A loop over the batch is none
            tried = [n for n, x in enumerate(sizes) if x.varies and (x.place[1] or x.is_marked)]
        values: list[int] = []
        for number in tried:
            value = next(x for x in PROBE_LENGTHS if x != sizes[number].traced)
            program = self._sized([*found, number]).record((*values, value)).program
            new = program.loops if program else []
            is_alike = not loops or _states(new) == _states(loops)
            if new and is_alike and [x.length for x in new] != [x.length for x in loops]:
                found, values, loops = [*found, number], [*values, value], new
        return found

    def _batch(self, lengths: Sequence[int]) -> list[int]:
        """The first other size of the first sequence, unless that is its width."""
        timed = {symbols.variable(number) for number in lengths}
        sequence = next((shape for shape in self._shapes if any(x.free_symbols & timed for x in shape)), [])
        others = [x for dim, x in enumerate(sequence) if not x.free_symbols & timed and dim < max(len(sequence) - 1, 1)]
        numbers = {symbols.variable(number): number for number in range(len(self._sizes))}
        return [numbers[x] for x in others[:1] if x in numbers]

    def _fixed(self, free: Sequence[int]) -> set[symbols.Symbol]:
        values = [x.value for n, x in enumerate(self._sizes) if n not in free]
        values += [value for value, known in self._numbers.values() if known is None]
        values += [size for x in self._operands for size in x.example.shape if dynamo.concrete(size) < 2]
        return dynamo.symbols_in(values)

    def _recordings(self, free: Sequence[int], lengths: Sequence[int]) -> Recordings | None:
        sizes, are_lengths = [self._sizes[n] for n in free], [n in lengths for n in free]
        try:
            return Recordings(self._sized(free), [x.place for x in sizes], are_lengths, tuple(x.traced for x in sizes))
        except Misfit:
            return None

    def _is_worthwhile(self, recordings: Recordings, free: Sequence[int], changing_lengths: set[int]) -> bool:
        verdict = recordings.verdict(recordings.traced)
        if verdict is not Verdict.OTHER or (recordings.template and not self._loops):
            return verdict is not Verdict.UNKNOWN
        # Fixed sizes would give it a kernel, but only until Dynamo stops compiling.
        is_late = bool(changing_lengths) and symbols.compiles_so_far() >= _STATIC_COMPILES
        return is_late or any(self._sizes[n].is_marked for n in free)
