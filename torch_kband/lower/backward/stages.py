"""Gradients through the buffers that a pairwise kernel fills beforehand.

Call `fill_stages`, write the functions that read the buffers, call `pull_stages`, and last `collector.finish`.
"""

from collections.abc import Sequence

from torch_kband.formula import derivatives, integers, rewrite
from torch_kband.formula.nodes import Load, Output, Scan
from torch_kband.lower.backward.collector import Collector
from torch_kband.lower.backward.streamed.forms import prepared
from torch_kband.lower.backward.streamed.gradients import write_gradients
from torch_kband.lower.backward.streamed.loss import loss_of
from torch_kband.lower.backward.streamed.tiling import FIRST, fitted
from torch_kband.lower.backward.tape import Tape, Taping
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.frame import COLUMN, Place, State, block_of
from torch_kband.lower.pairwise import Pairwise, recognise
from torch_kband.lower.stages import SCAN_BLOCK, advance
from torch_kband.lower.streamed import write_stages
from torch_kband.lower.writer import KernelDraft, Writer, cdiv, stage_indices
from torch_kband.tile.builder import Builder, named
from torch_kband.tile.program import Axis, Value

_PRODUCT_BLOCK = 256


def fill_stages(draft: KernelDraft, shape: Pairwise, collector: Collector) -> None:
    """From here on, the collector wants each buffer that a gradient flows through."""
    write_stages(draft, shape)
    is_active = derivatives.activity(lambda expr: isinstance(expr, Load) and collector.wants(expr.tensor))
    for stage in shape.stages:
        if is_active(stage.value):
            collector.follow(stage.target.tensor)


def pull_stages(draft: KernelDraft, shape: Pairwise, collector: Collector) -> None:
    """Hands the buffers' gradients on to what they were filled from."""
    for stage in reversed(shape.stages):
        if collector.wants(stage.target.tensor):
            (_pull_scan if isinstance(stage.value, Scan) else _pull_reduction)(draft, stage, collector)


def _pull_reduction(draft: KernelDraft, stage: Output, collector: Collector) -> None:
    """A reduction down the columns is itself pairwise, with rows and columns exchanged."""
    buffer = stage.target.tensor
    wiring, name = Wiring({buffer.name: collector.total(buffer)}, {}), f"undo_{buffer.name}"
    shape = recognise((stage,), f"{name}_", differentiable=True)
    loss = loss_of(prepared(shape), wiring)
    fill_stages(draft, shape, collector)
    write_gradients(draft, loss, collector, fitted(FIRST, loss.shape, draft.arithmetic.narrow), name)
    pull_stages(draft, shape, collector)


def _pull_scan(draft: KernelDraft, stage: Output, collector: Collector) -> None:
    """A scan the other way, in 64 bits: the cotangents of a running sum of gates nearly cancel."""
    scan, buffer = stage.value, stage.target
    assert isinstance(scan, Scan)
    gradient = Load(collector.total(buffer.tensor), buffer.indices, buffer.precision)
    writer, (*batch, along) = Writer(draft), stage_indices(stage)
    tiles, axis = writer.tiles, Axis(COLUMN, "c", SCAN_BLOCK if scan.op == "sum" else _PRODUCT_BLOCK)
    numbers = writer.spread([(index, 1) for index in reversed(batch)])
    frame = Taping(writer, {index: Place(number) for index, number in numbers.items()})
    term, ahead = rewrite.opened(scan, along)[1], -1 if scan.reverse else 1

    def neighbour(block: Taping, offset: int, is_term: bool) -> Value:
        """Of a product: the term or the running value at that distance, or 1 past the ends."""
        position = integers.shifted(along, offset)
        value = block(rewrite.substitute(term if is_term else buffer, {along: position}))
        exists = tiles("ge", block(position), 0) if offset < 0 else tiles("lt", block(position), writer.length(along))
        return tiles.masked(tiles.all_of(exists, block.places[along].valid), value, 1.0)

    def step(start: Value, state: State) -> State:
        block = frame.at(along, block_of(writer, along, axis, start))
        arrived = tiles.cast(block.padded(gradient, along, 0.0), "float64")
        if scan.op == "sum":
            within = tiles.scan("sum", arrived, axis, not scan.reverse)
            running, carry = advance(tiles, "sum", within, axis, not scan.reverse, state["carry"])
            cotangent = running
        else:  # with no division, since a term may be 0
            factors = tiles.cast(neighbour(block, ahead, is_term=True), "float64")
            running, carry = _discounted(tiles, factors, arrived, axis, not scan.reverse, state["carry"])
            cotangent = tiles("mul", running, neighbour(block, -ahead, is_term=False))
        tape = Tape(tiles, Wiring({}, {}), collector)
        tape.seed(block.taped(tape)(term), named(tiles.cast(cotangent, "float32"), "slope"), block.places[along].valid)
        apart = {index: (number, 1) for index, number in numbers.items()}
        tape.flush({**apart, along: (tiles("floordiv", start, axis.size), axis.size)}, buffer.tensor.name)
        return {"carry": carry}

    last = tiles("mul", tiles("sub", writer.blocks(along, axis.size), 1), axis.size)
    span = (0, writer.length(along), axis.size) if scan.reverse else (last, -1, -axis.size)
    tiles.loop("t0", span, {"carry": tiles.cast(tiles.value(0.0), "float64")}, step, cdiv(along.extent, axis.size))
    writer.finish(f"undo_{buffer.tensor.name}", f"The gradient through a running {scan.op}.", warps=8)


def _discounted(
    tiles: Builder, factors: Value, terms: Value, axis: Axis, reverse: bool, carry: Value
) -> tuple[Value, Value]:
    """y = term + factor * the y before it, and the last y."""

    def combine(inner: Builder, earlier: Sequence[Value], later: Sequence[Value]) -> Sequence[Value]:
        return inner("mul", earlier[0], later[0]), inner("add", inner("mul", earlier[1], later[0]), later[1])

    def in_order(value: Value) -> Value:
        return tiles.gather(value, axis, tiles("sub", axis.size - 1, tiles.lanes(axis))) if reverse else value

    comment = "Two steps of y = a * y + b as one."
    scale, shift = tiles.scan_by("discount", comment, combine, [in_order(factors), in_order(terms)], axis)
    running, carry = advance(tiles, "sum", shift, axis, False, tiles("mul", scale, carry))
    return in_order(running), carry
