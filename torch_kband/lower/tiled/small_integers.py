"""Small integers as bfloat16, without the instructions that convert, which are several times slower."""

from dataclasses import dataclass, replace

import torch

from torch_kband.formula import integers
from torch_kband.formula.nodes import Const, Expr, Index, Load, Op
from torch_kband.lower.frame import Frame
from torch_kband.tile.builder import Builder
from torch_kband.tile.program import Value

# The bits of a number whose last bit is worth 1, and that number: in bfloat16, and in float32 with room for a sign.
_SHORT_BASE, _BASE = (0x4300, 128), (0x4B400000, 1.5 * 2**23)
_IN_BOTH_HALVES = 0x10001


@dataclass(frozen=True)
class _Field:
    """Some bits of a stored byte."""

    byte: Load
    shift: int = 0
    bits: int = 8


def as_bfloat16(frame: Frame, whole: Expr, index: Index, by_assembly: bool) -> Value:
    """With zeros past the index's end."""
    tiles, (terms, offset) = frame.tiles, integers.linear_parts(whole)
    field = _field(*terms) if by_assembly and [*terms.values()] == [1] and not frame.places[index].valid else None
    if field and (text := _assembly(field, offset)):
        stored = frame.fetch(field.byte)
        return tiles.make("four_bytes", (stored,), stored.axes, "bfloat16", text)
    raised = _read_as(tiles, tiles("add", tiles.cast(frame.padded(whole, index, 0), "int32"), _BASE[0]), "float32")
    upper = tiles("shift_right", _read_as(tiles, tiles("sub", raised, _BASE[1]), "int32"), 16)
    return _read_as(tiles, tiles.cast(upper, "int16"), "bfloat16")


def _read_as(tiles: Builder, value: Value, dtype: str) -> Value:
    return tiles.make("bitcast", (value,), value.axes, dtype)


def _field(expr: Expr) -> _Field | None:
    match expr:
        case Load(tensor) if tensor.spec.dtype.itemsize == 1:
            return _Field(expr)
        case Op(name, (inner, Const(number))) if number > 0 and (field := _field(inner)):
            power = {"bit_and": number + 1, "shift_right": 1 << min(number, 8)}.get(name, number)
            count = power.bit_length() - 1
            if power != 1 << count or count >= field.bits:
                return None
            if name in ("bit_and", "mod"):
                return replace(field, bits=count)
            if name in ("shift_right", "floordiv") and field.byte.tensor.spec.dtype == torch.uint8:
                return replace(field, shift=field.shift + count, bits=field.bits - count)
    return None


def _assembly(field: _Field, offset: int) -> str | None:
    """PTX for four bytes in one register. Each becomes the low bits of 128, from which the excess is then taken."""
    bits, base = _SHORT_BASE

    def raised(target: str, mask: int) -> str:
        return f"lop3.b32 {target}, t, {mask * _IN_BOTH_HALVES:#x}, {bits * _IN_BOTH_HALVES:#x}, 0xea;"

    if field.bits < 8 and abs(offset) <= base:
        pattern = torch.tensor(base - offset, dtype=torch.bfloat16, device="cpu").view(torch.int16).item()
        excess = f"mov.b32 b, {int(pattern) * _IN_BOTH_HALVES:#x};"
    elif field.bits == 8 and field.byte.tensor.spec.dtype == torch.int8 and not offset:
        excess = raised("b", 0x80)  # 256 with the sign bit, else 128
    else:
        return None
    low = raised("a", (1 << min(field.bits, 7)) - 1)
    pairs = (
        f"prmt.b32 t, s, 0, {order}; {low} {excess} sub.bf16x2 ${n}, a, b;"
        for n, order in enumerate(("0x4140", "0x4342"))
    )
    return f"{{ .reg .b32 s, t, a, b; shr.u32 s, $2, {field.shift}; {' '.join(pairs)} }}"
