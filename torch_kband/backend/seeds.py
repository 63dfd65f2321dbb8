"""Where a region may start. A seed pairs an axis of one operand with an axis of another, as q @ k.T does."""

from math import prod

import torch

from torch_kband.backend import dynamo
from torch_kband.backend.meaning import Dims
from torch_kband.backend.operations import Operation
from torch_kband.formula.nodes import Reduce
from torch_kband.lower.frame import MAX_FEATURES

Axes = tuple[Dims, Dims]  # the dimensions that hold the rows, and those that hold the columns
_LOOKAHEAD = 32


def find_seeds(operations: list[Operation]) -> list[tuple[Operation, Axes]]:
    """The likeliest scores first."""
    seeds = [(operation, axes) for operation in operations if (axes := crossing(operation))]
    return sorted(seeds, key=lambda seed: _priority(*seed))


def _size(operation: Operation, dims: Dims) -> int:
    assert operation.spec is not None
    return prod(operation.spec.shape[dim] for dim in dims)


def _origin(operation: Operation) -> Operation:
    while operation.meaning.remaps and operation.operands:
        operation = operation.operands[0]
    return operation


def is_weight(operation: Operation) -> bool:
    return isinstance(dynamo.example(_origin(operation).node), torch.nn.Parameter)


def varying(operation: Operation) -> list[tuple[Operation, Dims]]:
    """The operands that hold data, each with the result's dimensions that it varies along."""
    reads = ((operation.operands[number], operation.meaning.dims_of(load)) for number, load in operation.meaning.loads)
    return [(operand, dims) for operand, dims in reads if not operand.needs_no_data]


def crossing(operation: Operation) -> Axes | None:
    element = operation.meaning.element
    if element is None or element.kind != "float":
        return None
    pairs = [(a, b) for a in varying(operation) for b in varying(operation) if a[1] - b[1] and b[1] - a[1]]
    if not pairs:
        return None
    (left, rows), (right, columns) = pairs[0]
    axes = rows - columns, columns - rows
    if operation.meaning.reduces:
        terms = max(node.index.extent for node in element.walk() if isinstance(node, Reduce))
        weights = is_weight(left) or is_weight(right)
        if (weights and not rows & columns) or terms > max(MAX_FEATURES, min(_size(operation, dims) for dims in axes)):
            return None  # an ordinary layer, or a product that shrinks its operands
    return axes


def is_projection(seed: Operation) -> bool:
    origins = [_origin(operand) for operand in seed.operands]
    is_matrix_input = [not x.operands and x.spec is not None and len(x.spec.shape) <= 2 for x in origins]
    return seed.meaning.reduces and any(is_matrix_input) and not all(is_matrix_input)


def is_square(seed: Operation, axes: Axes) -> bool:
    return _size(seed, axes[0]) == _size(seed, axes[1])


def _feeds_softmax(seed: Operation) -> bool:
    reached = [seed]
    for operation in reached:
        steps = operation.meaning.trace.region.steps if operation.meaning.trace else ()
        if any("softmax" in step.name for step in steps):
            return True
        if len(reached) < _LOOKAHEAD and (operation is seed or not operation.meaning.reduces):
            reached += [user for user in operation.users if user.elements >= seed.elements]
    return False


def _priority(seed: Operation, axes: Axes) -> tuple[int, ...]:
    """Scores come before the projections that feed them, and before the product that consumes them.

    Sizes tell them apart only when both lengths exceed the head size.
    """
    shorter, is_product = min(_size(seed, dims) for dims in axes), seed.meaning.reduces
    return is_projection(seed), not _feeds_softmax(seed), -shorter, not is_product, not is_square(seed, axes)
