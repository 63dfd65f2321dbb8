"""Formulas as text."""

from collections.abc import Iterable

from torch_kband.formula.nodes import Affine, Const, Expr, Formula, Index, Load, Named, Op, Reduce, Scan

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "=="}
_LONGEST_LINE = 60  # a longer part gets a line and a name, which also keeps shared parts from repeating


def show(formula: Formula) -> str:
    return show_equations((output.target, output.value) for output in formula)


def show_equations(equations: Iterable[tuple[Expr, Expr]]) -> str:
    printer = _Printer()
    for target, value in equations:
        printer.lines.append(f"{printer.text(target)} = {printer.text(value)}")
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.done: dict[Expr, str] = {}

    def text(self, expr: Expr) -> str:
        if expr not in self.done:
            text = self._spell(expr)
            if len(text) > _LONGEST_LINE:
                name = f"t{len(self.lines)}[{', '.join(sorted(index.name for index in expr.free))}]"
                self.lines.append(f"{name} = {text}")
                text = name
            self.done[expr] = text
        return self.done[expr]

    def _spell(self, expr: Expr) -> str:
        match expr:
            case Const(value):
                return f"{value:g}" if expr.kind == "float" else str(value)
            case Index(name):
                return name
            case Named(name, indices):
                return f"{name}[{', '.join(map(self.text, indices))}]"
            case Load(tensor, indices):
                return f"{tensor.name}[{', '.join(map(self.text, indices))}]"
            case Affine(terms, offset):
                parts = [{1: "", -1: "-"}.get(factor, f"{factor} * ") + self.text(term) for term, factor in terms]
                return "(" + " + ".join(parts + [str(offset)] * bool(offset)).replace("+ -", "- ") + ")"
            case Op("nonnegative", (value,)):
                return f"({self.text(value)} >= 0)"
            case Op(name, args) if name in _INFIX:
                return "(" + f" {_INFIX[name]} ".join(map(self.text, args)) + ")"
            case Op(name, args):
                return f"{name}({', '.join(map(self.text, args))})"
            case Reduce(op, index, body):
                return f"{op}({self.text(body)} for {index.name} < {index.extent})"
            case Scan(op, index, body, position, reverse):
                return f"{op}({self.text(body)} for {index.name} {'>=' if reverse else '<='} {self.text(position)})"
        raise TypeError(f"not an expression: {expr!r}")
