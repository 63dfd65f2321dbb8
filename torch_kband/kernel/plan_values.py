"""The expressions of a `plan` function. Whatever depends on a tensor's layout stays a size, to be worked out later."""

import ast
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch_kband.kernel.allowlist import refusal
from torch_kband.kernel.check import ELEMENT_TYPES, is_region_tensor, region_tensor_names
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Buffer
from torch_kband.kernel.sizes import Layout, evaluate_size, parse_size

if TYPE_CHECKING:
    from torch_kband.region.graph import Region

MOST_BUFFERS = 32
MOST_SIZE_CHARACTERS = 1000
MOST_ITEMS = 128  # of a tuple
MOST_WORK = 100_000  # terms evaluated and characters of sizes written, since a loop repeats both

_DTYPE_SPELLINGS = {"float": "float32", "half": "float16", "double": "float64", "long": "int64", "int": "int32"}
_DTYPE_SPELLINGS |= {"int1": "bool", "float8e4nv": "float8_e4m3fn", "float8e5": "float8_e5m2"}
_DTYPE_SPELLINGS |= {short: name for name, (short, _) in ELEMENT_TYPES.items()}
_NO_FLOATS = "a plan passes only tensors and integers; write floats, strings and dtypes inside the jit function"
_KNOWN = (
    "a plan knows integers, x.shape, x.stride(i), x.numel(), + - * // %, comparisons, `a if c else b`, cdiv, min, max, "
    "next_power_of_2, `NAME = tune(...)` and `name = empty(shape, dtype)`; views and arithmetic on tensors belong in "
    "jit functions"
)


@dataclass(frozen=True)
class Tensor:
    name: str
    rank: int
    dtype: str


@dataclass(frozen=True)
class Size:
    text: str


class Evaluator:
    """A value is an int, a `Size`, a `Tensor`, a dtype's name, None, a grid's lambda, or a flat tuple."""

    def __init__(self, region: "Region") -> None:
        self.names: dict[str, Any] = {}
        self.buffers: list[Buffer] = []
        self.tensors: list[Tensor] = []
        self._layouts: dict[str, Layout] = {}
        self._work = 0
        for name, spec in zip(region_tensor_names(region), (*region.inputs, *region.output_specs)):
            self.tensors.append(Tensor(name, len(spec.shape), str(spec.dtype).removeprefix("torch.")))
            self._layouts[name] = Layout(spec.shape, spec.strides)

    def value(self, node: ast.expr, buffer_name: str = "buffer") -> Any:
        self._spend(node, 1)
        match node:
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.Constant(value=str() | None as constant):
                return constant
            case ast.Constant():
                raise refusal(node, _NO_FLOATS)
            case ast.Name(id=name):
                if name not in self.names:
                    raise refusal(node, "plan has not given this name a value; assign it first")
                return self.names[name]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return self.sequence(items)
            case ast.Lambda(args=ast.arguments(args=[_])):
                return node
            case ast.UnaryOp(op=ast.USub() | ast.Not() as op, operand=operand):
                return self._size(node, f"{'-' if isinstance(op, ast.USub) else 'not '}{self._operand(operand)}")
            case ast.BinOp():
                return self._binary(node)
            case ast.Compare(left=left, ops=ops, comparators=others):
                return self._size(node, ast.unparse(ast.Compare(self._leaf(left), ops, [*map(self._leaf, others)])))
            case ast.BoolOp(op=op, values=operands):
                return self._size(node, ast.unparse(ast.BoolOp(op, [*map(self._leaf, operands)])))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                if isinstance(choice := self.value(test), int):
                    return self.value(body if choice else otherwise)
                return self._size(
                    node, f"{self._operand(body)} if ({self.text(test, choice)}) else {self._operand(otherwise)}"
                )
            case ast.Attribute(value=ast.Name(id="torch" | "tl"), attr=dtype):
                return dtype
            case ast.Attribute(value=owner, attr="shape" | "ndim" | "dtype" | "device" as field):
                tensor = self._tensor(owner)
                return {"shape": _shape(tensor), "ndim": tensor.rank, "dtype": tensor.dtype, "device": None}[field]
            case ast.Subscript(value=owner, slice=index):
                return self._item(node, self.value(owner), index)
            case ast.Call():
                return self._call(node, buffer_name)
        raise refusal(node, _KNOWN)

    def sequence(self, nodes: list[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            if isinstance(node, ast.Starred) != isinstance(value, tuple):
                raise refusal(node, "write * before a tuple of sizes, and only there")
            items += value if isinstance(value, tuple) else [value]
            if len(items) > MOST_ITEMS:
                raise refusal(node, f"more than {MOST_ITEMS} values in a row")
        return tuple(items)

    def apply(self, function: ast.Lambda, arguments: dict[str, Any]) -> Any:
        outer, self.names = self.names, self.names | {function.args.args[0].arg: arguments}
        result = self.value(function.body)
        self.names = outer
        return result

    def text(self, node: ast.expr, value: Any) -> str:
        if isinstance(value, int | Size):
            return value.text if isinstance(value, Size) else str(value)
        if isinstance(value, Tensor | tuple):
            raise refusal(node, "an integer is needed here, such as x.shape[0]; offset pointers in the jit function")
        raise refusal(node, _NO_FLOATS)

    def fixed(self, node: ast.expr) -> int:
        value = self.value(node)
        if not isinstance(value, int):
            raise refusal(node, "only integers and knobs may decide this; for sizes write `a if condition else b`")
        return value

    def here(self, node: ast.expr, value: Any) -> int:
        """The value at the region's own sizes."""
        self._spend(node, len(text := self.text(node, value)))
        try:
            return evaluate_size(text, self._layouts)
        except KernelError as error:
            raise refusal(node, str(error)) from None

    def _spend(self, node: ast.expr, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise refusal(node, "plan does too much arithmetic; work out each size once, outside loops")

    def _operand(self, node: ast.expr) -> str:
        return f"({self.text(node, self.value(node))})"

    def _leaf(self, node: ast.expr) -> ast.expr:
        return ast.Name(self._operand(node))

    def _size(self, node: ast.expr, text: str) -> int | Size:
        if len(text) > MOST_SIZE_CHARACTERS:
            raise refusal(node, f"written out, this size has more than {MOST_SIZE_CHARACTERS} characters; simplify it")
        number = self.here(node, Size(text))
        if abs(number) >= 2**63:
            raise refusal(node, "this integer has more than 63 bits")
        return Size(ast.unparse(ast.parse(text))) if parse_size(text)[1] else number

    def _binary(self, node: ast.BinOp) -> Any:
        left, right = self.value(node.left), self.value(node.right)
        if isinstance(node.op, ast.Add) and isinstance(left, tuple) and isinstance(right, tuple):
            if len(left + right) > MOST_ITEMS:
                raise refusal(node, f"more than {MOST_ITEMS} values in a row")
            return left + right
        first, second = f"({self.text(node.left, left)})", f"({self.text(node.right, right)})"
        if isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.FloorDiv | ast.Mod):
            return self._size(node, ast.unparse(ast.BinOp(ast.Name(first), node.op, ast.Name(second))))
        if isinstance(node.op, ast.Pow | ast.LShift | ast.RShift) and isinstance(right, int) and 0 <= right < 63:
            if isinstance(node.op, ast.Pow):
                return self._size(node, " * ".join([first] * right) or "1")
            return self._size(node, f"{first} {'*' if isinstance(node.op, ast.LShift) else '//'} {2**right}")
        raise refusal(node, f"use + - * // % or cdiv; {_NO_FLOATS}")

    def _tensor(self, node: ast.expr) -> Tensor:
        value = self.value(node)
        if not isinstance(value, Tensor):
            raise refusal(node, "this is no tensor; use a parameter of plan or a buffer from empty()")
        return value

    def _item(self, node: ast.expr, owner: Any, index: ast.expr) -> Any:
        if isinstance(owner, dict) and isinstance(index, ast.Constant) and index.value in owner:
            return owner[index.value]
        if not isinstance(owner, tuple):
            raise refusal(node, "only shapes and strides can be indexed; offset pointers in the jit function")
        if isinstance(index, ast.Slice) and index.step is None:
            return owner[slice(*(None if bound is None else self.fixed(bound) for bound in (index.lower, index.upper)))]
        position = self.fixed(index)
        if not -len(owner) <= position < len(owner):
            raise refusal(node, f"there are only {len(owner)} dimensions")
        return owner[position]

    def _call(self, node: ast.Call, buffer_name: str) -> Any:
        name = ast.unparse(node.func)
        for module in ("triton.", "torch.", "tl.", "math."):
            name = name.removeprefix(module)
        if name in ("empty", "empty_like"):
            return self._buffer(node, name, buffer_name)
        if name in ("zeros", "zeros_like", "ones", "full"):
            raise refusal(node, "use empty(shape, dtype), and fill the buffer in a launch of its own")
        if node.keywords:
            raise refusal(node, _KNOWN)
        if name in ("cdiv", "min", "max", "next_power_of_2"):
            return self._size(node, f"{name}({', '.join(self.text(node, x) for x in self.sequence(node.args))})")
        match node.func, node.args:
            case _, [argument] if name in ("len", "prod", "int", "tuple"):
                value = self.value(argument)
                if name == "int" or (isinstance(value, tuple) and name == "tuple"):
                    return value
                if isinstance(value, tuple):
                    return len(value) if name == "len" else self._product(node, value)
            case ast.Attribute(value=owner, attr="size" | "stride" as field), [] | [_]:
                tensor = self._tensor(owner)
                strides = tuple(Size(f"{tensor.name}.stride({axis})") for axis in range(tensor.rank))
                sizes = _shape(tensor) if field == "size" else strides
                return self._item(node, sizes, node.args[0]) if node.args else sizes
            case ast.Attribute(value=owner, attr="numel"), []:
                return self._product(node, _shape(self._tensor(owner)))
            case ast.Attribute(value=owner, attr="dim"), []:
                return self._tensor(owner).rank
            case ast.Attribute(value=owner, attr="element_size"), [] if self._tensor(owner).dtype in ELEMENT_TYPES:
                return ELEMENT_TYPES[self._tensor(owner).dtype][1]
        raise refusal(node, _KNOWN)

    def _product(self, node: ast.expr, factors: tuple[Any, ...]) -> int | Size:
        return self._size(node, " * ".join(f"({self.text(node, factor)})" for factor in factors) or "1")

    def _buffer(self, node: ast.Call, maker: str, name: str) -> Tensor:
        given = [self.value(x) for x in node.args]
        named = {word.arg: self.value(word.value) for word in node.keywords if word.arg != "device"}
        dtype = named.pop("dtype", given.pop() if given and isinstance(given[-1], str) else None)
        if maker == "empty_like" and len(given) == 1 and isinstance(given[0], Tensor):
            given, dtype = [_shape(given[0])], dtype or given[0].dtype
        given += [named.pop(word) for word in ("shape", "size") if word in named]
        dtype = dtype.removeprefix("torch.").removeprefix("tl.") if isinstance(dtype, str) else None
        dtype = _DTYPE_SPELLINGS.get(dtype or "", dtype)
        if named or not given or dtype not in ELEMENT_TYPES:
            raise refusal(node, f"write empty((rows, columns), dtype) with one of {', '.join(ELEMENT_TYPES)}")
        if len(self.buffers) == MOST_BUFFERS:
            raise refusal(node, f"a plan has at most {MOST_BUFFERS} buffers")
        sizes = given[0] if len(given) == 1 and isinstance(given[0], tuple) else given
        while name in self._layouts or is_region_tensor(name):
            name += "_"
        shape = tuple(self.here(node, size) for size in sizes)
        self._layouts[name] = Layout.contiguous(shape)
        self.buffers.append(Buffer(name, tuple(self.text(node, size) for size in sizes), dtype))
        return Tensor(name, len(shape), dtype)


def _shape(tensor: Tensor) -> tuple[Size, ...]:
    return tuple(Size(f"{tensor.name}.shape[{axis}]") for axis in range(tensor.rank))
