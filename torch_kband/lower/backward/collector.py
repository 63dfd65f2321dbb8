"""From the cotangents of loads to the gradients of whole tensors, with no atomics.

A load that reads each element once stores straight into the gradient. Any other leaves its share in a buffer, and a
last function adds up the shares of each element in a fixed order.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index, Load, Named, Output, Tensor
from torch_kband.lower.backward.transposition import preimage, reads_each_once
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.frame import Frame, Place, State, block_of
from torch_kband.lower.pairwise import buffered
from torch_kband.lower.writer import KernelDraft, Writer, cdiv
from torch_kband.region.graph import TensorSpec
from torch_kband.tile.builder import named
from torch_kband.tile.program import Axis, Value

Apart = Mapping[Index, tuple[Value, int]]  # for each index that is walked in blocks, the block's number and size
Skip = Callable[[Writer], Value]
MAX_WASTE = 64  # how many times over an element's sum may read a buffer, where its shares cannot be located
_TILE, _WIDEST, _TERMS = 2048, 256, 32
COTANGENT = Named("cotangent", ())


@dataclass(frozen=True)
class Comb:
    """A cotangent that is 0 along an index, but for one position in each chunk. Only that one is stored."""

    index: Index
    chunk: Index  # the frame places it
    size: int
    first: int  # the position in chunk 0


@dataclass(frozen=True)
class _Share:
    place: Load  # where it is stored, over the load's indices and the blocks
    blocks: dict[Index, Index]
    term: Expr  # what it gives an element of the gradient, once summed
    summed: tuple[Index, ...]


class Collector:
    def __init__(self, draft: KernelDraft, wiring: Wiring) -> None:
        self._draft, self._targets = draft, dict(wiring.gradients)
        self._shares: dict[str, dict[Hashable, _Share]] = {name: {} for name in self._targets}
        self._addable: set[str] = set()  # gradients that hold a finished function's share

    def wants(self, tensor: Tensor) -> bool:
        return tensor.name in self._shares

    def follow(self, buffer: Tensor) -> None:
        """Collect a gradient for a buffer of the draft too, until `total` is asked for it."""
        name, spec = self._draft.unused_name(f"{buffer.name}_gradient"), buffer.spec
        target = self._targets[buffer.name] = Tensor(name, TensorSpec.contiguous(spec.shape, torch.float32), True)
        self._draft.add_buffer(target, next(x.shape for x in self._draft.buffers if x.name == buffer.name))
        self._shares[buffer.name] = {}

    def store(
        self,
        frame: Frame,
        load: Load,
        cotangent: Value,
        apart: Apart,
        tag: Hashable = None,
        only_if: Value | None = None,
        comb: Comb | None = None,
    ) -> None:
        """The load's share from one block of each index that is `apart`. Every block must store, zeros too.

        Stores with an equal load and tag fill, or overwrite, one share. Other tags add up.
        """
        name, sizes = load.tensor.name, {x: size for x, (_, size) in apart.items() if x not in load.free}
        shares = self._shares[name]
        if name in self._addable and not comb and (place := self._own_place(load, sizes)):
            self._addable.remove(name)
            cotangent = frame.tiles("add", frame(place), cotangent)
        else:
            if (load, tag) not in shares:
                shares[load, tag] = self._share(load, sizes, comb)
            place = shares[load, tag].place
            for index, block in shares[load, tag].blocks.items():
                frame = frame.at(block, Place(apart[index][0]))
        frame.knowing({COTANGENT: cotangent}).store(Output(place, COTANGENT), only_if)

    @contextmanager
    def adding_in_place(self) -> Iterator[None]:
        """For one function that overwrites no share. It may add one to each gradient that earlier ones have filled."""
        self._addable = {name for name in self._shares if self._is_taken(name)}
        yield
        self._addable = set()

    def total(self, tensor: Tensor, skip: Skip | None = None) -> Tensor:
        """The gradient, complete from here on."""
        self._complete(tensor.name, skip)
        return self._targets[tensor.name]

    def finish(self, skip: Skip | None = None) -> None:
        """Completes all gradients. Where `skip` gives a true scalar, they stay as they are."""
        for name in list(self._shares):
            self._complete(name, skip)

    def _element(self, name: str) -> Load:
        target = self._targets[name]
        indices = tuple(integers.index_over(f"{target.name}_{n}", size) for n, size in enumerate(target.spec.shape))
        return Load(target, indices, target.spec.dtype)

    def _is_taken(self, name: str) -> bool:
        return any(share.term is self._element(name) for share in self._shares[name].values())

    def _own_place(self, load: Load, sizes: Mapping[Index, int]) -> Load | None:
        """In the gradient itself, if the share has one entry for each of its elements."""
        element = self._element(load.tensor.name)
        found = preimage(load, element.indices)
        if found.summed or any(index.extent > size for index, size in sizes.items()):
            return None
        is_whole = found.condition is build.TRUE or reads_each_once(load)
        return Load(element.tensor, load.indices, element.precision) if is_whole else None

    def _share(self, load: Load, sizes: Mapping[Index, int], comb: Comb | None) -> _Share:
        draft, element = self._draft, self._element(load.tensor.name)
        if not (comb or self._is_taken(load.tensor.name)) and (place := self._own_place(load, sizes)):
            return _Share(place, {}, element, ())
        blocks = {x: Index(f"{x.name}_by{size}", cdiv(x.extent, size)) for x, size in sizes.items() if x.extent > size}
        found = preimage(load, element.indices)
        reads = prod(index.extent for index in (*element.free, *found.summed))
        if found.summed and reads > MAX_WASTE * max(prod(x.extent for x in load.free), prod(load.tensor.spec.shape)):
            raise Unsupported("a gradient would have to be scattered to positions that cannot be worked out backwards")
        draft.learn_sizes(load)
        for index, block in blocks.items():
            draft.sizes[block] = draft.size_text(index, sizes[index])
        by_stride = sorted(zip(load.indices, element.tensor.spec.strides), key=lambda pair: -pair[1])
        own = dict.fromkeys(x for position, _ in by_stride for x in sorted(position.free, key=lambda x: x.name))
        name = draft.unused_name(f"{element.tensor.name}_share")
        indices = (comb.chunk if comb and index is comb.index else index for index in (*blocks.values(), *own))
        stage = buffered(name, indices, COTANGENT, torch.float32)
        draft.add_stage_buffer(stage)
        stored = _spread_out(stage.target, comb) if comb else stage.target
        term = build.where(found.condition, rewrite.substitute(stored, found.values), build.ZERO)
        return _Share(stage.target, blocks, term, (*blocks.values(), *found.summed))

    def _complete(self, name: str, skip: Skip | None) -> None:
        element, shares = self._element(name), list(self._shares.pop(name).values())
        if [share.term for share in shares] == [element]:
            return
        draft, writer = self._draft, Writer(self._draft)
        texts = next((x.shape for x in draft.buffers if x.name == element.tensor.name), ())
        draft.sizes |= {index: text for index, text in zip(element.indices, texts) if isinstance(index, Index)}
        draft.learn_sizes(element)
        if skip:
            writer.tiles.exit_if(skip(writer))
        is_long = any(index.extent >= _TERMS for share in shares for index in share.summed)
        is_narrow = len(element.free) == 1 and any(share.summed for share in shares)  # one program would do it all
        frame = _over_elements(writer, element, _TILE // _TERMS if is_long or is_narrow else _TILE)
        total = writer.tiles.value(0.0)
        for share in shares:
            total = writer.tiles("add", total, _sum(frame, share.term, sorted(share.summed, key=lambda x: x.extent)))
        frame.knowing({COTANGENT: named(total, "total")}).store(Output(element, COTANGENT))
        writer.finish(draft.unused_name(f"add_up_{element.tensor.name}"), "The shares of one gradient, in order.")


def _spread_out(stored: Load, comb: Comb) -> Expr:
    distance = integers.shifted(comb.index, -comb.first)
    is_there = build.apply("eq", integers.mod(distance, comb.size), Const(0))
    value = rewrite.substitute(stored, {comb.chunk: integers.floordiv(distance, comb.size)})
    return build.where(is_there, value, build.ZERO)


def _over_elements(writer: Writer, element: Load, room: int) -> Frame:
    by_stride = sorted(zip(element.indices, element.tensor.spec.strides), key=lambda pair: pair[1])
    indices, sizes = [index for index, _ in by_stride if isinstance(index, Index)], {}
    for number, index in enumerate(indices):
        most = 1 if number > 1 else min(room, _WIDEST) if number + 1 < len(indices) else room
        sizes[index] = min(most, 1 << (index.extent - 1).bit_length())
        room //= sizes[index]
    places = {}
    for rank, (index, block) in enumerate(writer.spread(list(sizes.items())).items()):
        start, size = writer.tiles("mul", block, sizes[index]), sizes[index]
        places[index] = block_of(writer, index, Axis(-rank, f"lane{rank}", size), start) if size > 1 else Place(start)
    return Frame(writer, places)


def _sum(frame: Frame, term: Expr, indices: Sequence[Index]) -> Value:
    """One loop for each index. The last takes a tile of terms at a time, if it is long."""
    if not indices:
        return frame(term)
    tiles, writer, (index, *others) = frame.tiles, frame.writer, indices
    lanes = Axis(-len(frame.places), "terms", _TERMS) if not others and index.extent >= _TERMS else None

    def step(start: Value, state: State) -> State:
        if lanes:
            part = frame.at(index, block_of(writer, index, lanes, start)).padded(term, index, 0.0)
        else:
            part = _sum(frame.at(index, Place(start)), term, others)
        return {"partial": tiles("add", state["partial"], part)}

    axes, size = tuple(sorted([*frame.axes(frame.places), *filter(None, [lanes])])), lanes.size if lanes else 1
    span, empty = (0, writer.length(index), size), {"partial": tiles.broadcast(0.0, axes)}
    total = tiles.loop("term", span, empty, step, cdiv(index.extent, size))["partial"]
    return tiles.reduce("sum", total, lanes) if lanes else total
