"""Loads and stores of whole tiles by the copy engine, through tensor descriptors."""

from dataclasses import dataclass

from torch_kband.formula import integers
from torch_kband.formula.nodes import Const, Expr, Index, Load, Output
from torch_kband.lower.frame import Frame, stored_type
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

_ALIGNMENT = 16  # bytes
_LONGEST_SIDE = 256
_MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class _Block:
    descriptor: Value
    start: list[Value]
    axes: tuple[Axis, Axis]


def with_blocks(frame: Frame, expr: Expr, index: Index) -> Frame:
    """The frame that knows those loads of the expression that the copy engine can do, with zeros past the index."""
    known: dict[Expr, Value] = {}
    for load in expr.loads():
        if block := _block(frame, load, [index]):
            value = frame.tiles.load_block(block.descriptor, block.start, block.axes, stored_type(load))
            known[load] = frame.widened(named(value, f"{load.tensor.name}_tile"), load)
    return frame.knowing(known)


def store_block(frame: Frame, output: Output) -> None:
    if block := _block(frame, output.target, [index for index in output.target.free if frame.places[index].axis]):
        value = frame.tiles.cast(frame(output.value), stored_type(output.target))
        frame.tiles.store_block(block.descriptor, block.start, block.axes, value)
    else:
        frame.store(output)


def _block(frame: Frame, access: Load, bounded: list[Index]) -> _Block | None:
    """None if the copy engine cannot reach the tile, or if the tensor goes on where a `bounded` index ends."""
    spec = access.tensor.spec
    dims = sorted((n for n, at in enumerate(access.indices) if at is not Const(0)), key=lambda n: -spec.strides[n])
    lanes: dict[int, Index] = {}
    for dim in dims:
        terms, offset = integers.linear_parts(at := access.indices[dim])
        tiled = [index for index in at.free if frame.places[index].axis]
        if at.reads_data or integers.within(at, 2**31) or len(tiled) > 1 or any(terms.get(x) != 1 for x in tiled):
            return None
        for index in tiled:
            lanes[dim], steps = index, [offset, *(factor for term, factor in terms.items() if term is not index)]
            ends_with_it = at is index and index.extent == spec.shape[dim]
            if (index in bounded and frame.places[index].valid and not ends_with_it) or any(
                index in term.free for term in terms if term is not index
            ):
                return None
            if dim == dims[-1] and any(step * spec.dtype.itemsize % _ALIGNMENT for step in steps):
                return None
    if len(set(lanes.values())) != 2 or len(lanes) != 2 or dims[-1] not in lanes or len(dims) > _MOST_DIMENSIONS:
        return None
    strides, block = [spec.strides[n] for n in dims], [frame.axis(lanes[n]).size if n in lanes else 1 for n in dims]
    in_bytes = [size * spec.dtype.itemsize for size in (*strides[:-1], block[-1])]
    if access.kind == "bool" or not spec.aligned or strides[-1] != 1 or max(block) > _LONGEST_SIDE:
        return None
    if any(size % _ALIGNMENT or not size for size in in_bytes):
        return None
    pointer = frame.writer.pointer(access.tensor)
    descriptor = frame.tiles.descriptor(pointer, [spec.shape[n] for n in dims], strides, block)
    start = [frame.tiles.cast(frame.start_of(access.indices[dim]), "int32") for dim in dims]
    first, second = (frame.axis(index) for index in lanes.values())
    return _Block(named(descriptor, f"{access.tensor.name}_blocks"), start, (first, second))
