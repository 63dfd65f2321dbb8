"""Rules for operations that move elements, and for those that make tensors from nothing."""

from math import prod

import torch

from torch_kband.formula import build, integers, rewrite
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Const, Expr, Index, Load, Op
from torch_kband.lift.call import Call, rule


@rule("clone", "detach", "alias", "expand", "lift_fresh_copy", remaps=True)
def same(call: Call) -> Expr:
    return call.fixed(call.operand()) if call.step.name == "detach" else call.operand()


@rule("_to_copy", remaps=True)
@rule("copy")
def convert(call: Call) -> Expr:
    """Rounding to 16 bits is left out, as Inductor does. It only marks what tensor cores may round."""
    source = "src" if call.step.name == "copy" else "self"
    value, dtype = call.operand(source), call.result.dtype
    if call.kind != "float" or dtype == call.spec(source).dtype or dtype.itemsize > 2:
        return value
    if dtype.itemsize < 2:
        raise Unsupported(f"rounding to {dtype}")
    if dtype == torch.float16 and any(isinstance(x, Op) and x.name in ("mul", "div") for x in value.walk()):
        return value  # a factor may move out of a sum, and what it scaled down need not fit
    wide = [load for load in value.loads() if load.kind == "float" and load.precision.itemsize > 2]
    return value if value.depth else rewrite.replace(value, {x: Load(x.tensor, x.indices, dtype) for x in wide})


@rule("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", remaps=True)
def reshape(call: Call) -> Expr:
    if call.step.overload == "dtype":
        raise Unsupported("a view as another dtype")
    source = call.shape()
    given = [(index, size) for index, size in zip(call.indices, call.result.shape) if size > 1]
    wanted = [dim for dim, size in enumerate(source) if size > 1]
    indices: list[Expr] = [Const(0)] * len(source)
    while given:  # the fewest dimensions on each side that hold the same elements
        (flat, count), group = given.pop(0), [wanted.pop(0)]
        while count != (covered := prod(source[dim] for dim in group)):
            if count > covered:
                group.append(wanted.pop(0))
            else:
                index, size = given.pop(0)
                flat, count = integers.affine([(flat, size), (index, 1)]), count * size
        for dim in reversed(group[1:]):
            indices[dim], flat = integers.mod(flat, source[dim]), integers.floordiv(flat, source[dim])
        indices[group[0]] = flat
    return call.read(indices)


@rule("permute", remaps=True)
def permute(call: Call) -> Expr:
    dims = [dim % len(call.indices) for dim in call["dims"]]
    return call.read([call.indices[dims.index(dim)] for dim in range(len(dims))])


@rule("transpose", "t", remaps=True)
def transpose(call: Call) -> Expr:
    indices, first, second = list(call.indices), call.get("dim0", 0), call.get("dim1", -1)
    if indices:
        indices[first], indices[second] = indices[second], indices[first]
    return call.read(indices)


@rule("slice", remaps=True)
def slice_(call: Call) -> Expr:
    dim = call.dim()
    start, _, step = slice(call["start"], call["end"], call["step"]).indices(call.shape()[dim])
    return call.read_along(dim, integers.affine([(call.indices[dim], step)], start))


@rule("select", "unbind", remaps=True)
def select(call: Call) -> Expr:
    dim = call.dim()
    position = call.get("index", call.part) % call.shape()[dim]
    return call.read((*call.indices[:dim], Const(position), *call.indices[dim:]))


@rule("split", "split_with_sizes", "unsafe_split", remaps=True)
def split(call: Call) -> Expr:
    dim = call.dim()
    start = sum(result.shape[dim] for result in call.step.results[: call.part])
    return call.read_along(dim, integers.shifted(call.indices[dim], start))


@rule("flip", remaps=True)
def flip(call: Call) -> Expr:
    indices = list(call.indices)
    for dim in call["dims"] if indices else ():
        indices[dim] = integers.mirrored(indices[dim], call.shape()[dim])
    return call.read(indices)


@rule("repeat", remaps=True)
def repeat(call: Call) -> Expr:
    shape = call.shape()
    own = call.indices[len(call.indices) - len(shape) :]
    return call.read([integers.mod(index, size) for index, size in zip(own, shape)])


@rule("roll")
def roll(call: Call) -> Expr:
    shape, indices = call.shape(), list(call.indices)
    if len(shape) > 1 and not call["dims"]:
        raise Unsupported("a roll of a flattened tensor")
    for shift, dim in zip(call["shifts"], call["dims"] or (0,)) if shape else ():
        indices[dim] = integers.mod(integers.shifted(indices[dim], -shift), shape[dim])
    return call.read(indices)


@rule("unfold", remaps=True)
def unfold(call: Call) -> Expr:
    *indices, within = call.indices
    if indices:
        dim = call.dim("dimension")
        indices[dim] = integers.affine([(indices[dim], call["step"]), (within, 1)])
    return call.read(indices)


@rule("diag_embed")
def diag_embed(call: Call) -> Expr:
    dims, offset = [call[name] % len(call.indices) for name in ("dim1", "dim2")], call["offset"]
    row, column = (call.indices[dim] for dim in dims)
    others = [index for dim, index in enumerate(call.indices) if dim not in dims]
    value = call.read([*others, row if offset >= 0 else column])
    return build.where(build.apply("eq", integers.shifted(row, offset), column), value, zeros(call))


@rule("diagonal", remaps=True)
def diagonal(call: Call) -> Expr:
    *others, along = call.indices
    offset = call["offset"]
    starts = {call.dim("dim1"): max(-offset, 0), call.dim("dim2"): max(offset, 0)}
    dims = range(len(call.shape()))
    return call.read([integers.shifted(along, starts[dim]) if dim in starts else others.pop(0) for dim in dims])


@rule("cat")
def cat(call: Call) -> Expr:
    dim = call["dim"] % len(call.indices)
    position, start, result = call.indices[dim], 0, None
    for ref in (ref for ref in call["tensors"] if 0 not in call.shape(ref)):
        piece = build.cast(call.read_along(dim, integers.shifted(position, -start), ref), call.kind)
        if result and not (start == 1 and _continues(piece, result, position)):
            piece = build.apply("join", integers.at_least(position, Const(start)), piece, result)
        result, start = piece, start + call.shape(ref)[dim]
    assert result is not None
    return result


def _continues(later: Expr, first: Expr, position: Expr) -> bool:
    """Whether one entry in front of a count is what the count would be there, as in `diff` with `prepend`."""
    if not isinstance(position, Index) or later.kind != "int" or later.reads_data:
        return False
    return rewrite.substitute(later, {position: Const(0)}) is rewrite.substitute(first, {position: Const(0)})


@rule("stack")
def stack(call: Call) -> Expr:
    indices = list(call.indices)
    position = indices.pop(call["dim"])
    result, *others = (build.cast(call.read(indices, ref), call.kind) for ref in call["tensors"])
    for start, piece in enumerate(others, 1):
        result = build.apply("join", integers.at_least(position, Const(start)), piece, result)
    return result


@rule("constant_pad_nd")
def pad(call: Call) -> Expr:
    indices, inside = list(call.indices), []
    for back, before in enumerate(call["pad"][::2], 1):
        indices[-back] = integers.shifted(indices[-back], -before)
        inside += integers.within(indices[-back], call.shape()[-back])
    return build.apply("join", build.all_of(inside), call.read(indices), call.operand("value"))


@rule("tril", "triu")
def triangle(call: Call) -> Expr:
    row, column = call.indices[-2:]
    offset = call["diagonal"]
    lower = call.step.name == "tril"
    kept = integers.at_least(row, column, -offset) if lower else integers.at_least(column, row, offset)
    return build.where(kept, call.operand(), build.cast(build.FALSE, call.kind))


def _wrapped(position: Expr, size: int) -> Expr:
    if position.kind != "int":
        raise Unsupported("indexing by a mask")
    return build.where(build.apply("nonnegative", position), position, integers.shifted(position, size))


@rule("index")
def index(call: Call) -> Expr:
    given = {dim: ref for dim, ref in enumerate(call["indices"]) if ref is not None}
    rank = max(len(call.shape(ref)) for ref in given.values())
    first = min(given) if max(given) - min(given) < len(given) else 0
    picked = call.indices[first : first + rank]
    others = [*call.indices[:first], *call.indices[first + rank :]]
    dims = enumerate(call.shape())
    return call.read([_wrapped(call.read(picked, given[dim]), n) if dim in given else others.pop(0) for dim, n in dims])


@rule("index_put")
def masked_assignment(call: Call) -> Expr:
    """`x[mask] = number`"""
    given = [(dim, ref) for dim, ref in enumerate(call["indices"]) if ref is not None]
    if len(given) != 1 or call.spec(given[0][1]).dtype != torch.bool or prod(call.shape("values")) != 1:
        raise Unsupported("an assignment through an index, other than of one number through a mask")
    (first, mask), old = given[0], call.operand()
    chosen = call.read(call.indices[: first + len(call.shape(mask))], mask)
    new = build.cast(call.read([Const(0)] * len(call.shape("values")), "values"), call.kind)
    if call["accumulate"]:
        new = build.apply("or" if call.kind == "bool" else "add", old, new)
    return build.where(chosen, new, old)


@rule("index_select")
def index_select(call: Call) -> Expr:
    if not call.indices:
        return call.operand()
    return call.read_along(call.dim(), call.read([call.indices[call.dim()]], "index"))


@rule("gather")
def gather(call: Call) -> Expr:
    return call.read_along(call.dim(), call.raw("index"))


@rule("embedding")
def embedding(call: Call) -> Expr:
    return call.read([call.read(call.indices[:-1], "indices"), call.indices[-1]], "weight")


@rule("zeros", "zeros_like", "new_zeros", "zero")
def zeros(call: Call) -> Expr:
    return build.cast(build.FALSE, call.kind)


@rule("ones", "ones_like", "new_ones")
def ones(call: Call) -> Expr:
    return build.cast(build.TRUE, call.kind)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def full(call: Call) -> Expr:
    return call.operand({"scalar_tensor": "s", "fill": "value"}.get(call.step.name, "fill_value"))


@rule("arange")
def arange(call: Call) -> Expr:
    start, step = call.get("start", 0), call.get("step", 1)
    if start == int(start) and step == int(step):
        return build.cast(integers.affine([(call.indices[0], int(step))], int(start)), call.kind)
    if not call.result.dtype.is_floating_point:
        raise Unsupported("an integer arange with fractional steps")
    return build.add(build.scale(step, build.cast(call.indices[0], "float")), Const(float(start)))


@rule("linspace", "logspace")
def linspace(call: Call) -> Expr:
    if call.kind != "float" or call.step.overload != "default":
        raise Unsupported(f"this form of aten.{call.step.name}")
    step = (call["end"] - call["start"]) / max(call["steps"] - 1, 1)
    value = build.add(build.scale(step, build.cast(call.indices[0], "float")), call.operand("start"))
    return value if call.step.name == "linspace" else build.apply("pow", call.operand("base"), value)


@rule("eye")
def eye(call: Call) -> Expr:
    return build.cast(build.apply("eq", *call.indices), call.kind)
