"""Building tile programs. Equal values are made once, each in the outermost loop that can hold it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch_kband.tile.program import Axis, Block, Carry, Combiner, Exit, Function, Loop, Store, Value

Operand = Value | int | float | bool
Key = TypeVar("Key")
Combine = Callable[["Builder", Sequence[Value], Sequence[Value]], Sequence[Value]]

_COMPARISONS = frozenset({"lt", "le", "ge", "eq"})
_BY_WIDTH = ["int1", "int32", "int64", "bfloat16", "float16", "float32", "float64", "pointer"]
_EXACT_IN_ANY_FLOAT = ("int8", "float8_e4m3fn", "float8_e5m2")
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


class Builder:
    def __init__(self) -> None:
        self.root = Block()
        self._open = self.root
        self._known: dict[Any, Value] = {}

    def make(self, op: str, args: tuple[Value, ...], axes: tuple[Axis, ...], dtype: str, detail: Any = None) -> Value:
        key = (op, args, axes, dtype, repr(detail))
        if key not in self._known:
            block = max((arg.block for arg in args), key=lambda block: block.depth, default=self.root)
            self._known[key] = Value(op, args, axes, dtype, detail, block)
            block.statements.append(self._known[key])
        return self._known[key]

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        integer = "int32" if -(2**31) <= operand < 2**31 else "int64"
        dtype = "int1" if isinstance(operand, bool) else integer if isinstance(operand, int) else "float32"
        return self.make("constant", (), (), dtype, operand)

    def parameter(self, name: str, dtype: str) -> Value:
        return self.make("parameter", (), (), dtype, name)

    def program_id(self) -> Value:
        return named(self.make("program_id", (), (), "int32"), "program")

    def lanes(self, axis: Axis) -> Value:
        """0, 1, 2, ... along the axis."""
        return named(self.make("arange", (), (axis,), "int32"), axis.name)

    def __call__(self, op: str, *operands: Operand) -> Value:
        """A pointwise operation. Its operands broadcast by axis."""
        args = [self.value(operand) for operand in operands]
        known = [arg.detail if arg.op == "constant" else None for arg in args]
        if op in _FOLDS and None not in known:
            return self.value(_FOLDS[op](*known))
        dtype = "int1" if op in _COMPARISONS else max((arg.dtype for arg in args), key=_BY_WIDTH.index)
        if op in _NEUTRAL and known[1] == _NEUTRAL[op]:
            return self.cast(args[0], dtype)
        if op in ("add", "mul") and known[0] == _NEUTRAL[op]:
            return self.cast(args[1], dtype)
        axes = tuple(sorted({axis for arg in args for axis in arg.axes}))
        return self.make(op, tuple(self._lined_up(arg, axes) for arg in args), axes, dtype)

    def _lined_up(self, value: Value, axes: tuple[Axis, ...]) -> Value:
        if value.axes in ((), axes):
            return value
        return self.make("expand", (value,), axes, value.dtype)

    def broadcast(self, operand: Operand, axes: tuple[Axis, ...]) -> Value:
        value = self.value(operand)
        if value.axes == axes:
            return value
        return self.make("broadcast" if value.axes else "full", (self._lined_up(value, axes),), axes, value.dtype)

    def cast(self, value: Value, dtype: str) -> Value:
        if value.op == "cast" and value.dtype == "float32" and value.args[0].dtype == dtype and "float16" in dtype:
            return value.args[0]
        if value.dtype == dtype:
            return value
        is_widened = value.op == "cast" and value.dtype in ("int32", "float32")
        if is_widened and value.args[0].dtype in _EXACT_IN_ANY_FLOAT and "float" in dtype:
            return self.cast(value.args[0], dtype)
        result = self.make("cast", (value,), value.axes, dtype)
        result.label = value.hint and f"{value.hint}_{dtype}"
        return result

    def all_of(self, *conditions: Value | None) -> Value | None:
        """None stands for a condition that always holds."""
        result = None
        for condition in dict.fromkeys(filter(None, conditions)):
            result = self("and", result, condition) if result else condition
        return result

    def masked(self, condition: Value | None, value: Value, fill: Operand) -> Value:
        return self("where", condition, value, fill) if condition else value

    def load(self, pointer: Value, dtype: str, mask: Value | None) -> Value:
        """Masked elements read as zero. Loads move like any other value: see `barrier` for what a kernel stores."""
        args = (pointer, self._lined_up(mask, pointer.axes)) if mask else (pointer,)
        return self.make("load", args, pointer.axes, dtype)

    def store(self, pointer: Value, value: Value, mask: Value | None) -> None:
        args = (pointer, value, mask) if mask else (pointer, value)
        self._open.statements.append(Store(tuple(self._lined_up(arg, pointer.axes) for arg in args)))

    def descriptor(self, pointer: Value, shape: Sequence[int], strides: Sequence[int], block: Sequence[int]) -> Value:
        """For the copy engine, which reads zeros past the shape and writes nothing there."""
        return self.make("descriptor", (pointer,), (), "descriptor", (list(shape), list(strides), list(block)))

    def load_block(self, descriptor: Value, start: Sequence[Value], axes: tuple[Axis, Axis], dtype: str) -> Value:
        """The axes come in the order of the descriptor's dimensions."""
        return self._turned(self.make("load_block", (descriptor, *start), axes, dtype), (min(axes), max(axes)))

    def store_block(self, descriptor: Value, start: Sequence[Value], axes: tuple[Axis, Axis], value: Value) -> None:
        matrix = self._turned(self.broadcast(value, (min(axes), max(axes))), axes)
        self._open.statements.append(Store((descriptor, matrix, *start)))

    def barrier(self) -> None:
        """Orders a program's stores and loads. Only a load whose address varies with a loop stays on its side."""
        self._open.statements.append(Value("debug_barrier", (), (), "int1", None, self._open, "barrier"))

    def exit_if(self, condition: Value) -> None:
        """Outside all loops. Values that are made later are not computed then."""
        self.root.statements.append(Exit((condition,)))

    def gather(self, value: Value, axis: Axis, positions: Value) -> Value:
        """Each lane takes the entry at its position along the axis."""
        args = (value, self.broadcast(positions, value.axes))
        return self.make("gather", args, value.axes, value.dtype, value.axes.index(axis))

    def reduce(self, op: str, value: Value, axis: Axis) -> Value:
        kept = tuple(other for other in value.axes if other != axis)
        return self.make("reduce", (value,), kept, value.dtype, (op, value.axes.index(axis)))

    def scan(self, op: str, value: Value, axis: Axis, reverse: bool) -> Value:
        return self.make("scan", (value,), value.axes, value.dtype, (op, value.axes.index(axis), reverse))

    def relabel(self, value: Value, axes: tuple[Axis, ...]) -> Value:
        return self.make("relabel", (value,), axes, value.dtype)

    def stop(self, value: Value) -> Value:
        """The same tile, through which no gradient flows."""
        return self.make("stop", (value,), value.axes, value.dtype)

    def renamed(self, value: Value, names: Mapping[Axis, Axis]) -> Value:
        """The same entries along other axes of the same sizes."""
        axes = [names.get(axis, axis) for axis in value.axes]
        order = tuple(sorted(range(len(axes)), key=axes.__getitem__))
        if axes != sorted(axes):
            return self.make("permute", (value,), tuple(sorted(axes)), value.dtype, order)
        return value if tuple(axes) == value.axes else self.relabel(value, tuple(axes))

    def entry(self, value: Value, positions: Mapping[Axis, int]) -> Value:
        """The tile at fixed positions along its last axes. Triton then keeps those axes within each thread."""
        kept, ends = value.axes[: -len(positions)], value.axes[-len(positions) :]
        bits = [positions[axis] >> bit & 1 for axis in ends for bit in reversed(range(axis.size.bit_length() - 1))]
        value = self.make("reshape", (value,), (*kept, *_halvings(ends[0], len(bits))), value.dtype)
        for bit in reversed(bits):
            halves = self.make("split", (value,), value.axes[:-1], value.dtype)
            value = self.make("part", (halves,), halves.axes, value.dtype, bit)
        return value

    def stacked(self, values: Sequence[Value], axis: Axis) -> Value:
        """Tiles with equal axes, side by side along a new last axis."""

        def joined(parts: Sequence[Value]) -> Value:
            if len(parts) == 1:
                return parts[0]
            axes = (*values[0].axes, *_halvings(axis, len(parts).bit_length() - 1))
            return self.make("join", (joined(parts[::2]), joined(parts[1::2])), axes, parts[0].dtype)

        return self.make("reshape", (joined(values),), (*values[0].axes, axis), values[0].dtype)

    def interleaved(self, values: Sequence[Value], axis: Axis) -> Value:
        """Tiles that take turns along their last axis, which becomes this longer one."""
        both = self.stacked(values, Axis(axis.rank + 1, "turn", len(values)))
        return self.make("reshape", (both,), (*both.axes[:-2], axis), both.dtype)

    def halves(self, matrix: Value, half: Axis) -> list[Value]:
        """The first and the second half of its columns."""
        rows, which = matrix.axes[0], Axis(half.rank + 1, "half", 2)
        parts = self.make("reshape", (matrix,), (rows, which, half), matrix.dtype)
        parts = self.make("permute", (parts,), (rows, half, which), matrix.dtype, (0, 2, 1))
        return [self.entry(parts, {which: number}) for number in range(2)]

    def largest_or_nan(self, value: Value, axis: Axis) -> Value:
        """Triton's own maximum drops a NaN."""
        combiner = _combiner("larger", "Keeps a NaN.", lambda tiles, a, b: [tiles("maximum_or_nan", *a, *b)], [value])
        kept = tuple(other for other in value.axes if other != axis)
        return self.make("reduce_by", (value,), kept, value.dtype, (combiner, value.axes.index(axis)))

    def scan_by(self, name: str, comment: str, combine: Combine, values: Sequence[Value], axis: Axis) -> list[Value]:
        """The running `combine(earlier, later)` along the axis. Equal names must stand for equal functions."""
        combiner = _combiner(name, comment, combine, values)
        axes = tuple(sorted({axis, *(other for value in values for other in value.axes)}))
        args = tuple(self.broadcast(value, axes) for value in values)
        running = self.make("associative_scan", args, axes, args[0].dtype, (combiner, axes.index(axis)))
        return [self.make("part", (running,), axes, value.dtype, n) for n, value in enumerate(values)]

    def dot(self, left: Value, right: Value, axis: Axis, precision: str | None, onto: Value | None = None) -> Value:
        """The float32 product of two matrices along an axis that they share, added to `onto`."""
        axes = tuple(sorted({*left.axes, *right.axes} - {axis}))
        if axes[0] not in left.axes:
            left, right = right, left
        args = (self._turned(left, (axes[0], axis)), self._turned(right, (axis, axes[1])))
        return self.make("dot", (*args, self.broadcast(onto, axes)) if onto else args, axes, "float32", precision)

    def dots(self, left: Value, right: Value, precision: str | None, onto: Value | None = None) -> Value:
        """`dot` along the last axis, for each place along the first."""
        left, right = sorted((left, right), key=lambda stack: stack.axes[1])
        batch, columns, terms = right.axes
        turned = self.make("permute", (right,), (batch, terms, columns), right.dtype, (0, 2, 1))
        args = (left, turned, onto) if onto else (left, turned)
        return self.make("dot", args, (*left.axes[:2], columns), "float32", precision)

    def _turned(self, matrix: Value, axes: tuple[Axis, Axis]) -> Value:
        if matrix.axes == axes:
            return matrix
        return matrix.args[0] if matrix.op == "transpose" else self.make("transpose", (matrix,), axes, matrix.dtype)

    def loop(
        self,
        name: str,
        span: tuple[Operand, Operand, int],
        state: Mapping[Key, Value],
        body: Callable[[Value, dict[Key, Value]], Mapping[Key, Value]],
        trips: float,
        prefetch: bool = False,
        stages: int = 3,
        flatten: bool = False,
    ) -> dict[Key, Value]:
        """The state after `state = body(counter, state)` for each counter in `range(*span)`.

        A carried value is named after its key.
        """
        outer, inner = self._open, Block(self._open.depth + 1)
        start, stop = self.value(span[0]), self.value(span[1])

        def carried(block: Block) -> dict[Key, Value]:
            return {key: Value("carried", (), x.axes, x.dtype, None, block, str(key)) for key, x in state.items()}

        counter, current, final = Value("carried", (), (), "int32", None, inner, name), carried(inner), carried(outer)
        self._open = inner
        following = {**current, **body(counter, dict(current))}
        self._open = outer
        carries = [
            Carry(x, current[key], self.broadcast(following[key], x.axes), final[key]) for key, x in state.items()
        ]
        outer.statements.append(Loop(counter, start, stop, span[2], inner, carries, trips, prefetch, stages, flatten))
        return final


def _combiner(name: str, comment: str, combine: Combine, values: Sequence[Value]) -> Combiner:
    inner, sides = Builder(), ("earlier", "later")
    earlier, later = ([inner.parameter(f"{side}{n}", x.dtype) for n, x in enumerate(values)] for side in sides)
    results = tuple(combine(inner, earlier, later))
    return Combiner(Function(name, comment, (*earlier, *later), inner.root), results)


def _halvings(axis: Axis, count: int) -> tuple[Axis, ...]:
    return tuple(Axis(axis.rank + bit, "half", 2) for bit in range(count))


def named(value: Value, hint: str) -> Value:
    value.hint = value.hint or hint
    return value
