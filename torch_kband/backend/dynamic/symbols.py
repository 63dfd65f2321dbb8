"""Dynamo's symbolic sizes: what they stand for, and guards on them. That private API is used here alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo import guards, pgo
from torch._dynamo.source import GlobalSource, TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy import functions
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_kband.backend import dynamo

Expr = Any  # of sympy
Symbol = Any

_DIVISIONS = (functions.FloorDiv, functions.Mod, functions.PythonMod, functions.IntTrueDiv, functions.FloatTrueDiv)
_ROUNDINGS = (functions.FloorToInt, functions.CeilToInt, functions.TruncToInt, functions.RoundToInt, functions.ToFloat)
_POWERS = (sympy.Pow, functions.PowByNatural)


def variable(number: int) -> Symbol:
    """kband's own name for a free size. Dynamo's names depend on those of the user's arguments."""
    return sympy.Symbol(f"size{number}", integer=True, positive=True)


def expr_of(value: Any) -> Expr:
    return value.node.expr if isinstance(value, dynamo.SYMBOLS) else sympy.sympify(value)


def quotient(expr: Expr, divisor: int) -> Expr:
    return functions.FloorDiv(expr, divisor)


def is_cut_in_blocks(expr: Expr) -> bool:
    return any(part.args[1].is_number for part in expr.atoms(functions.FloorDiv))


def choices_in(expr: Expr) -> Iterator[tuple[Expr, int]]:
    """Each max with 1 and each min with -1, the inner ones first."""
    for part in sympy.postorder_traversal(expr):
        if isinstance(part, functions.Max | functions.Min | sympy.Max | sympy.Min):
            yield part, 1 if isinstance(part, functions.Max | sympy.Max) else -1


def has_even_steps(expr: Expr) -> bool:
    """Whether all that is rounded or compared in it is a polynomial, perhaps divided by a constant."""
    parts = sympy.preorder_traversal(expr)
    return all(_is_even(x) for x in parts if not isinstance(x, sympy.Expr) or x.is_integer or isinstance(x, _ROUNDINGS))


def _is_even(expr: Expr) -> bool:
    if expr.is_Symbol or not expr.free_symbols:
        return True
    if isinstance(expr, (*_DIVISIONS, *_POWERS)):
        first, second = expr.args
        is_constant = not second.free_symbols and (isinstance(expr, _DIVISIONS) or (second.is_Integer and second > 0))
        return bool(is_constant) and _is_even(first)
    return isinstance(expr, (sympy.Add, sympy.Mul, *_ROUNDINGS)) and all(map(_is_even, expr.args))


def substituted(expr: Expr, values: Mapping[Expr, Any]) -> Expr:
    return sympy.sympify(expr).xreplace({old: expr_of(new) for old, new in values.items()})


def number_at(expr: Expr, values: Mapping[Symbol, Any]) -> Any:
    result = substituted(expr, values)
    return int(result) if result.is_Integer else float(result) if result.is_number else bool(result)


def computed(expr: Expr, values: Mapping[Symbol, Any]) -> Any:
    """With Python's operators, so the values may be symbolic too."""
    expr = sympy.sympify(expr)
    return int(expr) if expr.is_Integer else sympy_interp(PythonReferenceAnalysis, dict(values), expr)


def nodes_of_symbols(graph: Graph) -> dict[Symbol, Node]:
    inputs = (node for node in graph.find_nodes(op="placeholder") if isinstance(dynamo.example(node), torch.SymInt))
    return {expr: node for node in inputs if (expr := expr_of(dynamo.example(node))).is_Symbol}


def node_for(value: torch.SymInt, graph: Graph, nodes: Mapping[Symbol, Node]) -> Node | int:
    """Adds the calls that compute it from the graph's symbols."""
    expr, tracer = expr_of(value), GraphAppendingTracer(graph)
    result = computed(expr, {symbol: Proxy(nodes[symbol], tracer) for symbol in expr.free_symbols})
    if not isinstance(result, Proxy):
        return int(result)
    result.node.meta.setdefault("example_value", value)
    return result.node


def _output() -> Any:
    return InstructionTranslator.current_tx().output


def _sources(symbol: Symbol) -> list[Any]:
    """Also of the symbols that were found to equal it."""
    env = _output().shape_env
    return [x for other, sources in env.var_to_sources.items() if env.replace(other) == symbol for x in sources]


def _dimensions(symbol: Symbol) -> Iterator[tuple[str, int]]:
    for source in _sources(symbol):
        if isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE and source.idx is not None:
            yield source.base.name, source.idx


def traced_value(symbol: Symbol) -> Any:
    """None if data decides it."""
    value = _output().shape_env.backed_var_to_val.get(symbol)
    return None if value is None else number_at(value, {})


def range_of(symbol: Symbol) -> tuple[int, int | None]:
    """Dynamo compiles a size of 0 or 1 apart."""
    known = _output().shape_env.var_to_range[symbol]
    lower, upper = (int(x) if isinstance(x, sympy.Integer) else None for x in (known.lower, known.upper))
    return max(lower or 2, 2), upper


def is_size(symbol: Symbol) -> bool:
    """Of an input, unlike a Python number or a stride."""
    return any(True for _ in _dimensions(symbol))


def is_leading(symbol: Symbol) -> bool:
    """Whether it is the first size of an input."""
    return any(dim == 0 for _, dim in _dimensions(symbol))


def _input_dimensions(symbol: Symbol) -> list[tuple[Any, int]]:
    inputs = {argument.source.name: argument.example for argument in _output().graphargs if argument.source}
    return [(inputs.get(name), dim) for name, dim in _dimensions(symbol)]


def is_marked(symbol: Symbol) -> bool:
    """After `mark_dynamic`, a guard that fixes it is an error."""
    return any(dim in getattr(x, "_dynamo_dynamic_indices", ()) for x, dim in _input_dimensions(symbol))


def has_stated_range(symbol: Symbol) -> bool:
    """After `mark_dynamic` with `min` or `max`, so is a guard that narrows it."""
    marks = ((mark, dim) for x, dim in _input_dimensions(symbol) for mark in getattr(x, "_dynamo_dynamic_range", ()))
    return any(mark.dim == dim and (mark.min, mark.max) != (None, None) for mark, dim in marks)


def has_changed(symbol: Symbol) -> bool:
    """Since an earlier compile of this frame. With dynamic=True, most symbols never do."""
    entries = _seen_so_far()
    for name, dim in _dimensions(symbol):
        size = entries[name].size if name in entries else None
        if size is pgo.auto_dynamic or (isinstance(size, tuple) and size[dim] is pgo.auto_dynamic):
            return True
    names = (name for x in _sources(symbol) for name in (x.name, *_names_around(x)))
    return not is_size(symbol) and any(name in entries and entries[name].scalar is pgo.auto_dynamic for name in names)


def _names_around(source: Any) -> Iterator[str]:
    """A float is read from the tensor that Dynamo wraps it in."""
    while "as_tensor" in source.name:
        source = source.base
        yield source.name


def _seen_so_far() -> Mapping[str, Any]:
    frame: Any = _output().root_tx
    closure = [frame.closure] if pgo.CodeId.make.__code__.co_argcount > 1 else []  # after torch 2.11
    state = pgo.get_code_state().get(pgo.CodeId.make(frame.f_code, *closure))
    return state.automatic_dynamic if state else {}


def compiles_so_far() -> int:
    """Of the frame being compiled."""
    return getattr(CompileContext.current_compile_id(), "frame_compile_id", None) or 0


def fix(symbol: Symbol) -> None:
    """Dynamo compiles again for any other value."""
    env, value = _output().shape_env, traced_value(symbol)
    make = env.create_symfloatnode if isinstance(value, float) else env.create_symintnode
    guard_scalar(make(env.replace(symbol), hint=value))


def require(condition: Expr) -> None:
    """Dynamo compiles again where it is false."""
    _output().shape_env.evaluate_expr(condition)


def guard_sizes(exprs: Sequence[Expr], holds: Callable[[tuple[int, ...]], bool], text: str) -> None:
    """Dynamo compiles again where `holds` is false for the values of these. It is asked once for each."""
    output, read = _output(), sorted({symbol for expr in exprs for symbol in expr.free_symbols}, key=str)
    names = ", ".join(output.shape_env.var_to_sources[symbol][0].name for symbol in read)
    answers: dict[tuple[int, ...], bool] = {}

    def passes(*values: int) -> bool:
        if values not in answers:
            answers[values] = holds(tuple(number_at(expr, dict(zip(read, values))) for expr in exprs))
        return answers[values]

    def kband_sizes(builder: Any, _: Any) -> None:
        known = {**guards._get_closure_vars(), "___kband_sizes": passes}
        builder.add_python_lambda_leaf_guard_to_root([f"___kband_sizes({names})"], [text], known)

    guards.install_guard(GlobalSource(output.install_global_by_id("__kband", passes)).make_guard(kband_sizes))
