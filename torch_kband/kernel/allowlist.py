"""The syntax and names that a kernel's source may hold, checked before any of it runs.

The body of a jit function is real Python to the interpreter, and the compiler evaluates its attributes and constant
expressions on the host. So bodies are checked as strictly as the module around them.
"""

import ast
import re
from collections.abc import Collection
from functools import lru_cache

from torch_kband.kernel import vocabulary
from torch_kband.kernel.errors import KernelError

MOST_CHARACTERS = 200_000
MOST_DEPTH = 100
DROPPED_IMPORTS = ("torch", "math")

_CONSTEXPR = "triton.language.constexpr"
_ASSEMBLY = "triton.language.inline_asm_elementwise"
# Triton finds a function's text by lines, and str.splitlines breaks at these where Python's parser does not.
_ODD_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x85\u2028\u2029\ud800-\udfff]|\r(?!\n)")
_INSTRUCTION = re.compile(r"(?:@!?\w+\s+)?(?P<name>\.?\w+)(?:\.[\w.]*)?\s(?:[\w\s$,{}<>|.+!-]|%laneid)*", re.ASCII)
_PLAIN_SYNTAX = (
    *(ast.Assign, ast.AugAssign, ast.Expr, ast.For, ast.If, ast.While, ast.Return, ast.Pass, ast.Assert),
    *(ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Constant, ast.Tuple, ast.List, ast.Slice),
    *(ast.Starred, ast.JoinedStr, ast.FormattedValue),
    *(ast.operator, ast.boolop, ast.unaryop, ast.cmpop, ast.expr_context),
)


def refusal(node: ast.AST, advice: str) -> KernelError:
    text = ast.unparse(node).strip().partition("\n")[0]
    return KernelError(f"line {getattr(node, 'lineno', 1)}: `{text[:80]}`: {advice}")


def parse(text: str, most_characters: int = MOST_CHARACTERS) -> ast.Module:
    """The tree of a text that is small and shallow enough to walk."""
    if len(text) > most_characters:
        raise KernelError(f"the source has {len(text)} characters, and the limit is {most_characters}")
    if odd := _ODD_CHARACTER.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise KernelError(f"line {line}: remove the control character {odd.group()!a}")
    try:
        module = ast.parse(text)
    except SyntaxError as error:
        raise KernelError(f"line {error.lineno}: the source does not parse: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise KernelError("the source does not parse: it is nested too deeply") from None
    level: list[ast.AST] = [module]
    for _ in range(MOST_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        for node in level:
            if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >= 2**64:
                raise KernelError(f"line {node.lineno}: an integer has more than 64 bits")
    if level:
        line = max(getattr(node, "lineno", 1) for node in level)
        raise KernelError(f"line {line}: nested more than {MOST_DEPTH} deep; split it into several statements")
    return module


def is_dropped(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import) and all(alias.name in DROPPED_IMPORTS for alias in node.names)


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def assigned_names(*nodes: ast.AST) -> set[str]:
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}


@lru_cache(maxsize=64)
def check_source(source: str) -> ast.Module:
    """The statements to execute, or a `KernelError` that names the line and what to write instead."""
    body = [node for node in parse(source).body if not is_dropped(node)]
    checker, lines = _Checker(), source.split("\n")
    for node in body:
        checker.declare(node)
    for node in body:
        if isinstance(node, ast.FunctionDef):
            # Triton takes the first line that looks like this for the start of the function.
            if not re.match(rf"def {re.escape(node.name)} *\(", lines[node.lineno - 1]):
                raise refusal(node, f"start it with `def {node.name}(` on one line")
            checker.function(node)
    return ast.Module(body, [])


class _Checker:
    def __init__(self) -> None:
        self.modules: dict[str, str] = {}  # the full name that each imported name stands for
        self.globals: set[str] = set()

    def declare(self, node: ast.stmt) -> None:
        match node:
            case ast.Import(names=names):
                for alias in names:
                    whole = alias.name if alias.asname else "triton"
                    self._import(node, alias.name, alias.asname or "triton", whole)
            case ast.ImportFrom(module=module, names=names, level=0):
                for alias in names:
                    self._import(node, f"{module}.{alias.name}", alias.asname or alias.name, f"{module}.{alias.name}")
            case ast.FunctionDef(name=name):
                self._define(node, name)
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=func, args=[value], keywords=[])) if (
                self._full_name(func) == _CONSTEXPR
            ):
                self._literal(value)
                self._define(node, name)
            case _ if not is_docstring(node):
                raise refusal(node, "the top level holds only imports, `NAME = tl.constexpr(literal)` and functions")

    def function(self, node: ast.FunctionDef) -> None:
        if len(node.decorator_list) != 1 or not self._is_jit(node.decorator_list[0]):
            advice = "needs `@triton.jit` as its one decorator, after `import triton`; tune with tune() in plan"
            raise KernelError(f"line {node.lineno}: {node.name} {advice}")
        header = node.args
        if header.vararg or header.kwarg or header.kwonlyargs or header.posonlyargs or getattr(node, "type_params", []):
            raise KernelError(f"line {node.lineno}: {node.name} must have plain parameters only")
        for default in header.defaults:
            self._literal(default)
        self._annotation(node.returns)
        for parameter in header.args:
            self._annotation(parameter.annotation)
            self._bind(parameter, parameter.arg)
        names = {parameter.arg for parameter in header.args}
        pending: list[ast.AST] = list(node.body)
        while pending:
            part = pending.pop()
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                names.add(part.id)
            elif not isinstance(part, ast.ListComp):  # its variables are not the function's
                pending.extend(ast.iter_child_nodes(part))
        known = names | self.globals | vocabulary.BUILTINS
        for statement in node.body:
            self._visit(statement, known)

    def _import(self, node: ast.stmt, imported: str, name: str, meaning: str) -> None:
        if imported not in vocabulary.MODULES:
            advice = "`import triton`, `import triton.language as tl` and `from triton.language.extra import libdevice`"
            raise refusal(node, f"the only imports are {advice}")
        if self.modules.get(name) != meaning:
            self._define(node, name)
            self.globals.remove(name)
            self.modules[name] = meaning

    def _define(self, node: ast.stmt, name: str) -> None:
        self._bind(node, name)
        if name in self.globals or name in vocabulary.BUILTINS:
            raise KernelError(f"line {node.lineno}: the name {name} is taken; choose another")
        self.globals.add(name)

    def _bind(self, node: ast.stmt | ast.expr | ast.arg, name: str) -> None:
        if name.startswith("__") or name in self.modules or name in vocabulary.COMPILER_BUILTINS:
            raise KernelError(f"line {node.lineno}: the name {name} is reserved; choose another")

    def _full_name(self, node: ast.expr) -> str | None:
        """For a chain of attributes that starts at a module."""
        if isinstance(node, ast.Attribute):
            owner = self._full_name(node.value)
            return owner and f"{owner}.{node.attr}"
        return self.modules.get(node.id) if isinstance(node, ast.Name) else None

    def _is_jit(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call) and not node.args:
            for keyword in node.keywords:
                values = keyword.value.elts if isinstance(keyword.value, ast.List | ast.Tuple) else [keyword.value]
                plain = all(isinstance(x, ast.Constant) and str(x.value).replace("_", "").isalnum() for x in values)
                if not plain or keyword.arg not in ("noinline", "do_not_specialize", "do_not_specialize_on_alignment"):
                    return False
            node = node.func
        return ast.unparse(node) == "triton.jit" and self._full_name(node) == "triton.jit"

    def _is_dtype(self, node: ast.expr) -> bool:
        return (self._full_name(node) or "").removeprefix("triton.language.") in vocabulary.DTYPES

    def _annotation(self, node: ast.expr | None) -> None:
        if node is None or self._is_dtype(node) or ast.unparse(node) in ("int", "float", "None"):
            return
        if self._full_name(node) not in (_CONSTEXPR, "triton.language.tensor"):
            raise refusal(node, "annotate with tl.constexpr, after `import triton.language as tl`, or not at all")

    def _literal(self, node: ast.expr, numeric: bool = False) -> None:
        match node:
            case ast.Constant(value=value) if not numeric or isinstance(value, int | float):
                pass
            case ast.Call(func=ast.Name(id="float"), args=[ast.Constant()], keywords=[]):
                pass
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                self._literal(operand, numeric=True)
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right=right):
                self._literal(left, numeric=True)
                self._literal(right, numeric=True)
            case _ if numeric or not self._is_dtype(node):
                raise refusal(node, "write a literal here, or compute the value inside the function")

    def _visit(self, node: ast.AST, known: Collection[str]) -> None:
        parts: list[ast.AST]
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                return self._bind(node, name)
            case ast.Name(id=name):
                if name in self.modules:
                    raise refusal(node, "a module is no value; name one of its members")
                if name not in known:
                    raise refusal(node, _unknown_name(name))
                return None
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                raise refusal(node, "only variables can be assigned; use tl.where or tl.store")
            case ast.Attribute() if full_name := self._full_name(node):
                if full_name not in vocabulary.MEMBERS or full_name == _ASSEMBLY:
                    raise refusal(node, _unknown_member(node.attr))
                return None
            case ast.Attribute(value=value, attr=attribute):
                self._visit(value, known)
                if attribute not in vocabulary.ATTRIBUTES:
                    raise refusal(node, f"the attribute {attribute} is not allowed; use a function of tl")
                return None
            case ast.Subscript(value=value, slice=index):
                parts = [value, index]
            case ast.Call():
                parts = self._call_parts(node)
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as assigned):
                self._annotation(annotation)
                parts = [target, assigned]
            case ast.ListComp(elt=item, generators=[ast.comprehension(target=ast.Name() as each, is_async=0) as loop]):
                self._visit(loop.iter, known)
                known, parts = {*known, each.id}, [each, item, *loop.ifs]
            case _ if isinstance(node, _PLAIN_SYNTAX):
                parts = list(ast.iter_child_nodes(node))
            case _:
                advice = "use assignments, for, while, if, return, and calls of tl or of top-level jit functions"
                raise refusal(node, f"{type(node).__name__} is not allowed in a jit function; {advice}")
        for part in parts:
            self._visit(part, known)
        return None

    def _call_parts(self, node: ast.Call) -> list[ast.AST]:
        if any(keyword.arg is None or keyword.arg.startswith("_") for keyword in node.keywords):
            raise refusal(node, "pass public parameters only, each by position or by name")
        parts: list[ast.AST] = [*node.args, *(keyword.value for keyword in node.keywords)]
        full_name = self._full_name(node.func) or ""
        module, _, name = full_name.rpartition(".")
        if full_name == _ASSEMBLY:
            _check_assembly(node)
        elif module not in vocabulary.LIBDEVICES or name.startswith("_") or name == "core":
            parts.insert(0, node.func)
        return parts


def _check_assembly(node: ast.Call) -> None:
    given = dict(zip(("asm", "constraints"), node.args)) | {str(word.arg): word.value for word in node.keywords}
    match given.get("asm"), given.get("constraints"):
        case ast.Constant(value=str(text)), ast.Constant(value=str(constraints)):
            if not re.fullmatch(r"[=&,\srfhldcb\d]*", constraints):
                raise refusal(node, "constraints name registers only, as in '=r,r'")
        case _:
            raise refusal(node, "write the instructions and the constraints as literal strings in the call")
    for statement in text.split(";"):
        if statement := statement.lstrip("{} \t\n"):
            found = _INSTRUCTION.fullmatch(statement)
            if not found or found["name"] not in (".reg", *vocabulary.INSTRUCTIONS):
                allowed = " ".join(sorted(vocabulary.INSTRUCTIONS))
                advice = f"use no comments, labels or addresses, and only .reg and these instructions: {allowed}"
                raise KernelError(f"line {node.lineno}: the assembly {statement[:60]!r} is not allowed; {advice}")


def _unknown_name(name: str) -> str:
    if name in DROPPED_IMPORTS:
        return f"{name} cannot be used in a jit function; write the number, or use tl"
    if name in ("tl", "triton", "libdevice"):
        return (
            "import it: `import triton`, `import triton.language as tl`, `from triton.language.extra import libdevice`"
        )
    builtins = ", ".join(sorted(vocabulary.BUILTINS))
    return f"no parameter, variable, constant or jit function has this name, and the only builtins are {builtins}"


def _unknown_member(name: str) -> str:
    if name in ("tanh", "pow", "log1p", "expm1", "isnan", "isinf", "round", "rint", "tan", "atan"):
        return (
            f"Triton has no such function; call libdevice.{name}, after `from triton.language.extra import libdevice`"
        )
    return f"{name} is not in the allowed part of Triton's language, or is not called directly"
