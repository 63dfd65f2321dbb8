"""Tile programs as Triton source."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count

from torch_kband.tile.program import (
    AT_RUN_TIME,
    Block,
    Combiner,
    Exit,
    Function,
    Loop,
    Statement,
    Store,
    Value,
    statements,
)

_LONGEST_INLINED = 60
_ATOM = 9
NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+)?(?:e[+-]\d+)?")

# Spelling and Python's precedence.
_INFIX = {"lt": ("<", 1), "le": ("<=", 1), "ge": (">=", 1), "eq": ("==", 1), "or": ("|", 2), "xor": ("^", 3)}
_INFIX |= {"and": ("&", 4), "shift_left": ("<<", 5), "shift_right": (">>", 5), "add": ("+", 6), "sub": ("-", 6)}
_INFIX |= {"mul": ("*", 7), "div": ("/", 7), "floordiv": ("//", 7), "mod": ("%", 7)}
_IN_LIBDEVICE = {"tanh", "log1p", "expm1", "pow", "atan", "sinh", "cosh", "rint", "trunc", "sin", "cos"}
_IN_LIBDEVICE |= {"fast_dividef", "fast_log2f"}
_ALWAYS_INLINED = {"constant", "parameter", "expand", "transpose", "relabel", "stop", "part"}
_COMBINING = ("associative_scan", "reduce_by")
_RESERVED = {"tl", "triton", "libdevice", "range", "float", *keyword.kwlist}


def triton_source(functions: Sequence[Function], alike: bool = False) -> str:
    """With `alike`, programs that differ only in their numbers give texts that differ only in those."""
    values = (x for function in functions for x in statements(function.body) if isinstance(x, Value))
    combiners: dict[str, Combiner] = {repr(x.detail[0]): x.detail[0] for x in values if x.op in _COMBINING}
    bodies = [_Printer(combiner.function, alike, combiner.results).source() for combiner in combiners.values()]
    bodies += [_Printer(function, alike).source() for function in functions]
    imports = "import triton\nimport triton.language as tl"
    if any("libdevice." in body for body in bodies):
        imports += "\nfrom triton.language.extra import libdevice"
    return "\n\n\n".join([imports, *bodies]) + "\n"


def _literal(value: float) -> str:
    if not isinstance(value, float):
        return str(value)
    # Triton reads a literal outside float32's range as float64.
    if math.isnan(value) or abs(value) >= 2.0**128 - 2.0**103:
        return f'float("{value * math.inf}")'
    if abs(value) > 3e38:
        return repr(math.copysign(min(abs(value), 2.0**128 - 2.0**104), value))
    return repr(float(f"{value:.9g}") if abs(value) > 1.2e-38 else math.copysign(2.0**-126, value) if value else 0.0)


def _uses(statement: Statement) -> list[Value]:
    following = [carry.following for carry in statement.carries] if isinstance(statement, Loop) else []
    return [*statement.args, *following]


class _Printer:
    def __init__(self, function: Function, alike: bool, results: Sequence[Value] = ()) -> None:
        self.function, self.alike, self.results = function, alike, list(results)
        self.lines: list[str] = []
        self.spelling: dict[Value, tuple[str, int]] = {}
        self.use_count = Counter(value for statement in statements(function.body) for value in _uses(statement))
        self.use_count.update(results)
        for value in reversed(list(statements(function.body))):  # users first, so that counts pass down a chain
            if isinstance(value, Value) and value.op in _ALWAYS_INLINED and value.args:
                self.use_count[value.args[0]] += max(self.use_count[value] - 1, 0)

    def source(self) -> str:
        function = self.function
        pointers = [value.detail for value in function.parameters if value.dtype == "pointer"]
        numbers = (value for value in function.parameters if value.dtype != "pointer")
        sizes = [value.detail + ": tl.constexpr" * (value.label != AT_RUN_TIME) for value in numbers]
        rows = [pointers, *(sizes[start : start + 3] for start in range(0, len(sizes), 3))]
        if self.results:
            rows = [[value.detail for value in function.parameters]]
        self.lines = ["@triton.jit", f"def {function.name}(", *(f"    {', '.join(row)}," for row in rows), "):"]
        self.lines.append(f"    # {function.comment}")
        self._block(function.body, {value.detail for value in function.parameters} | _RESERVED, self.results)
        if self.results:
            self.lines.append(f"    return {', '.join(map(self._text, self.results))}")
        return "\n".join(self.lines)

    def _block(self, block: Block, taken: set[str], needed_last: list[Value]) -> None:
        indent = "    " * (block.depth + 1)
        nearby = self._used_before_next_loop(block, needed_last)
        for statement in block.statements:
            if isinstance(statement, Loop):
                self._loop(statement, taken, indent)
            elif isinstance(statement, Store) and statement.args[0].op == "descriptor":
                descriptor, value, *start = map(self._text, statement.args)
                value = f"tl.reshape({value}, {statement.args[0].detail[2]})" if len(start) > 2 else value
                self.lines.append(f"{indent}{descriptor}.store([{', '.join(start)}], {value})")
            elif isinstance(statement, Store):
                pointer, value, *mask = map(self._text, statement.args)
                self.lines.append(f"{indent}tl.store({pointer}, {value}{''.join(f', mask={m}' for m in mask)})")
            elif isinstance(statement, Exit):
                self.lines += [f"{indent}if {self._text(statement.args[0])}:", f"{indent}    return"]
            else:
                text, _ = self.spelling[statement] = self._spell(statement)
                once = self.use_count[statement] == 1 and statement in nearby and not statement.hint
                width = len(NUMBER.sub("000", text) if self.alike else text)
                if statement.op not in _ALWAYS_INLINED and not (once and width <= _LONGEST_INLINED):
                    self.lines.append(f"{indent}{self._name(statement, taken)} = {text}")

    @staticmethod
    def _used_before_next_loop(block: Block, needed_last: list[Value]) -> set[Value]:
        """Only these can move to their use: a loop in between may reassign a name that they read."""
        nearby: set[Value] = set()
        used = set(needed_last)
        for statement in reversed(block.statements):
            if isinstance(statement, Loop):
                used = set()
            elif statement in used:
                nearby.add(statement)
            elif isinstance(statement, Value) and statement.op in _ALWAYS_INLINED:
                continue
            used.update(statement.args)
        return nearby

    def _name(self, value: Value, taken: set[str]) -> str:
        stem = value.hint or value.label
        names = chain([stem], (f"{stem}_{n}" for n in count(2))) if stem else (f"x{n}" for n in count())
        name = next(name for name in names if name not in taken)
        taken.add(name)
        self.spelling[value] = (name, _ATOM)
        return name

    def _loop(self, loop: Loop, taken: set[str], indent: str) -> None:
        span = [self._text(loop.start), self._text(loop.stop), *([str(loop.step)] if loop.step != 1 else [])]
        for carry in loop.carries:
            initial = carry.initial
            if initial.op == "carried" and initial.block is carry.final.block and self.use_count[initial] == 1:
                self.spelling[carry.current] = self.spelling[initial]
            else:
                text = self._text(initial)
                if not initial.axes and initial.op != "cast":  # a plain number would not be carried as a tensor
                    text = f"tl.cast({text}, tl.{initial.dtype})"
                self.lines.append(f"{indent}{self._name(carry.current, taken)} = {text}")
            self.spelling[carry.final] = self.spelling[carry.current]
        inner = set(taken)
        limits = ", ".join(span)
        options = f", num_stages={loop.stages}" * loop.prefetch + ", flatten=True" * loop.flatten
        steps = f"tl.range({limits}{options})" if options else f"range({limits})"
        self.lines.append(f"{indent}for {self._name(loop.counter, inner)} in {steps}:")
        changed = [carry for carry in loop.carries if carry.following is not carry.current]
        for carry in changed if len(changed) > 1 else ():
            carry.following.hint = carry.following.hint or f"next_{carry.current.hint}"
        self._block(loop.body, inner, [carry.following for carry in changed])
        if changed:
            names, values = ([self._text(getattr(c, part)) for c in changed] for part in ("current", "following"))
            self.lines.append(f"{indent}    {', '.join(names)} = {', '.join(values)}")
        elif not loop.body.statements:
            self.lines.append(f"{indent}    pass")

    def _text(self, value: Value, at_least: int = 0) -> str:
        text, precedence = self.spelling[value]
        return text if precedence >= at_least else f"({text})"

    def _spell(self, value: Value) -> tuple[str, int]:
        if value.op in _INFIX:
            symbol, precedence = _INFIX[value.op]
            left = self._text(value.args[0], precedence + (precedence == 1))
            return f"{left} {symbol} {self._text(value.args[1], precedence + 1)}", precedence
        if value.op == "not":  # ~ would turn a Python True into -2
            return (
                (f"~{self._text(value.args[0], _ATOM)}", 8)
                if value.axes
                else (f"{self._text(value.args[0], 2)} == 0", 1)
            )
        if value.op in ("relabel", "stop"):
            return self.spelling[value.args[0]]
        return self._call(value), _ATOM

    def _call(self, value: Value) -> str:
        args, shape = [self._text(arg) for arg in value.args], [axis.size for axis in value.axes]
        match value.op, value.detail:
            case "constant", constant if value.dtype == "int64":  # a bare one is read as unsigned, or refused
                return f"tl.full([], {constant}, tl.int64)"
            case "constant", constant:
                return _literal(constant)
            case "parameter", name:
                return str(name)
            case "program_id", _:
                return "tl.program_id(0)"
            case "arange", _:
                return f"tl.arange(0, {shape[0]})"
            case "expand", _:
                parts = (":" if axis in value.args[0].axes else "None" for axis in value.axes)
                return f"{self._text(value.args[0], _ATOM)}[{', '.join(parts)}]"
            case "full", _:
                return f"tl.full({shape}, {args[0]}, tl.{value.dtype})"
            case "broadcast", _:
                return f"tl.broadcast_to({args[0]}, {shape})"
            case "cast", _ if value.axes:
                return f"{self._text(value.args[0], _ATOM)}.to(tl.{value.dtype})"
            case "cast", _:
                return f"tl.cast({args[0]}, tl.{value.dtype})"
            case "load", _ if len(args) > 1:
                return f"tl.load({args[0]}, mask={args[1]}, other={'0.0' if 'float' in value.dtype else 0})"
            case "descriptor", (sizes, strides, block):
                return f"tl.make_tensor_descriptor({args[0]}, {sizes}, {strides}, {block})"
            case "load_block", _:
                block = f"{args[0]}.load([{', '.join(args[1:])}])"
                return f"tl.reshape({block}, {shape})" if len(args) > 3 else block
            case "reduce_by", (combiner, dim):
                return f"tl.reduce({args[0]}, {dim}, {combiner.function.name})"
            case "four_bytes", text:
                return f'tl.inline_asm_elementwise("{text}", "=r,=r,r", [{args[0]}], tl.{value.dtype}, True, 4)'
            case "bitcast", _:
                return f"{self._text(value.args[0], _ATOM)}.to(tl.{value.dtype}, bitcast=True)"
            case "gather", dim:
                return f"tl.gather({args[0]}, {args[1]}, {dim})"
            case "permute", order:
                return f"tl.permute({args[0]}, {list(order)})"
            case "reshape", _:
                return f"tl.reshape({args[0]}, {shape})"
            case "part", _ if value.args[0].op == "associative_scan" and len(value.args[0].args) == 1:
                return args[0]
            case "part", number:
                return f"{args[0]}[{number}]"
            case "associative_scan", (combiner, dim):
                return f"tl.associative_scan(({', '.join(args)}), {dim}, {combiner.function.name})"
            case "saturated", _:
                return f"tl.clamp({args[0]}, {_literal(-3.4e38)}, {_literal(3.4e38)}, tl.PropagateNan.ALL)"
            case "leading_half", _:
                bits = f"{self._text(value.args[0], _ATOM)}.to(tl.int32, bitcast=True)"
                return f"({bits} & -65536).to(tl.float32, bitcast=True)"
            case "transpose", _:
                return f"tl.trans({args[0]})"
            case "dot", str(precision):
                return f'tl.dot({", ".join(args)}, input_precision="{precision}")'
            case "reduce", (op, dim):
                return f"tl.{op}({args[0]}, {dim})"
            case "scan", (op, dim, reverse):
                return f"tl.cum{op}({args[0]}, {dim}{', reverse=True' * reverse})"
            case "maximum_or_nan" | "minimum_or_nan", _:
                return f"tl.{value.op[:7]}({', '.join(args)}, tl.PropagateNan.ALL)"
        return f"{'libdevice' if value.op in _IN_LIBDEVICE else 'tl'}.{value.op}({', '.join(args)})"
