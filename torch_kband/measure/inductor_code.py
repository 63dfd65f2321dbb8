"""Inductor's generated module, cut down to what a reader of its kernels needs."""

import ast
import re

_CALLER = re.compile(r"call|partition_\d+")
_BOOKKEEPING = re.compile(r"(assert_\w+|args\.clear|torch\.cuda\.set_device)\(")


def trimmed(module_text: str) -> str | None:
    """The Triton kernels without their metadata, and the functions that call them. No comments, so no paths."""
    try:
        module = ast.parse(module_text)
        parts = [text for node in module.body for text in _kernels(node)]
    except (SyntaxError, ValueError, RecursionError):
        return None
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    parts += [ast.unparse(_Tidier().visit(node)) for node in functions if _CALLER.fullmatch(node.name)]
    return "\n\n".join(dict.fromkeys(parts)) or None


def _kernels(node: ast.stmt) -> list[str]:
    match node:
        case ast.Assign(value=ast.Call(func=ast.Attribute(attr="triton"), args=[_, ast.Constant(value=str(text)), *_])):
            functions = [part for part in ast.parse(text).body if isinstance(part, ast.FunctionDef)]
            for function in functions:
                function.decorator_list = [x for x in function.decorator_list if ast.unparse(x) == "triton.jit"]
            return [ast.unparse(function) for function in functions if function.decorator_list]
    return []


class _Tidier(ast.NodeTransformer):
    def visit_Delete(self, node: ast.Delete) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if _BOOKKEEPING.match(ast.unparse(node)) else node
