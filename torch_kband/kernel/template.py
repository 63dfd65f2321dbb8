"""A kernel as one text file: imports, jit functions, and a `plan` function that is read and never executed."""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch_kband.kernel.allowlist import check_source, is_dropped, parse, refusal
from torch_kband.kernel.binding import bind
from torch_kband.kernel.check import region_tensor_names
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.plan_values import Evaluator
from torch_kband.kernel.planning import Planner, knob_call

if TYPE_CHECKING:
    from torch_kband.region.graph import Region

MOST_TEXT_CHARACTERS = 100_000
MOST_KNOBS = 8
MOST_CHOICES = 8

_WIDTH = 120


@dataclass(frozen=True)
class Template:
    """One kernel for each choice of its knobs."""

    text: str
    knobs: dict[str, tuple[int, ...]] = field(compare=False)  # in written order, each with its default first
    _source: str = field(compare=False, repr=False)
    _plan: ast.FunctionDef = field(compare=False, repr=False)
    _region: "Region" = field(repr=False)

    def kernel(self, values: Mapping[str, int] | None = None) -> Kernel:
        """Knobs that `values` leaves out take their defaults. A choice that gives no valid plan is a `KernelError`."""
        for name, value in (values or {}).items():
            if value not in self.knobs.get(name, ()):
                raise KernelError(f"the plan has no knob {name} with the choice {value}")
        knobs = {name: choices[0] for name, choices in self.knobs.items()} | dict(values or {})
        statements = check_source(self._source).body
        evaluator = Evaluator(self._region)
        for node in statements:
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                with suppress(KernelError):  # a float, which only jit functions can use
                    evaluator.names[ast.unparse(node.targets[0])] = evaluator.value(node.value.args[0])
        evaluator.names.update(zip((parameter.arg for parameter in self._plan.args.args), evaluator.tensors))
        functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
        kernel = Kernel(self._source, *Planner(functions, evaluator).read(self._plan, knobs))
        try:
            bind(kernel, self._region)
        except KernelError as error:
            raise KernelError(f"line {self._plan.lineno}, in plan: {error}") from None
        return kernel


def parse_template(text: str, region: "Region") -> Template:
    """A `KernelError` names the line and what to write instead."""
    text = re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))
    module = parse(text, MOST_TEXT_CHARACTERS)
    names = region_tensor_names(region)
    header = f"def plan({', '.join(names)}):"
    plans = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "plan"]
    if len(plans) != 1:
        raise KernelError(f"the file needs exactly one `{header}`, which launches its jit functions")
    [plan] = plans
    if plan.decorator_list or len(plan.args.args) != len(names) or plan.args.posonlyargs or plan.args.vararg:
        raise KernelError(f"line {plan.lineno}: write `{header}`, with no decorator: the inputs, then the outputs")
    template = Template(text, _knobs(plan, region), _source(text, module, plan), plan, region)
    template.kernel()
    return template


def _source(text: str, module: ast.Module, plan: ast.FunctionDef) -> str:
    """The text without its plan. Every other statement keeps its line."""
    lines = text.split("\n")
    shared = {b.lineno for a, b in zip(module.body, module.body[1:]) if a.end_lineno == b.lineno}
    for node in module.body:
        first, last = node.lineno, node.end_lineno or node.lineno
        replacement = "" if node is plan or is_dropped(node) else _as_constexpr(node)
        if replacement is not None and shared.isdisjoint((first, last)):
            lines[first - 1 : last] = [replacement] + [""] * (last - first)
    return "\n".join(lines).rstrip() + "\n"


def _as_constexpr(node: ast.stmt) -> str | None:
    """Triton's compiler reads a global only in this one spelling."""
    match node:
        case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(
            ast.Name(id=name), _, ast.expr() as value
        ):
            if not (isinstance(value, ast.Call) and ast.unparse(value.func).endswith("constexpr")):
                return f"{name} = tl.constexpr({ast.unparse(value)})"
            if isinstance(node, ast.AnnAssign):
                return f"{name} = {ast.unparse(value)}"
    return None


def _knobs(plan: ast.FunctionDef, region: "Region") -> dict[str, tuple[int, ...]]:
    knobs: dict[str, tuple[int, ...]] = {}
    for name, call in filter(None, map(knob_call, plan.body)):
        listed = (
            call.args[0].elts if len(call.args) == 1 and isinstance(call.args[0], ast.List | ast.Tuple) else call.args
        )
        try:
            choices = tuple(dict.fromkeys(Evaluator(region).fixed(node) for node in listed))
        except KernelError:
            choices = ()
        if call.keywords or not 1 <= len(choices) <= MOST_CHOICES:
            raise refusal(call, f"tune takes 1 to {MOST_CHOICES} literal integers, the default first")
        if name in knobs or len(knobs) == MOST_KNOBS:
            raise refusal(call, f"a plan has at most {MOST_KNOBS} knobs, each with a name of its own")
        knobs[name] = choices
    return knobs


def as_text(kernel: Kernel, region: "Region") -> str:
    """The file that `parse_template` reads back as this kernel."""
    lines = [f"def plan({', '.join(region_tensor_names(region))}):"]
    for buffer in kernel.buffers:
        shape = ", ".join(buffer.shape) + "," * (len(buffer.shape) == 1)
        lines.append(f'    {buffer.name} = empty(({shape}), "{buffer.dtype}")')
    for launch in kernel.launches:
        lines += _launch_lines(launch)
    return kernel.source.rstrip() + "\n\n\n" + "\n".join(lines) + "\n"


def _launch_lines(launch: Launch) -> list[str]:
    items = [*_with_starred_strides(launch.arguments), f"num_warps={launch.warps}", f"num_stages={launch.stages}"]
    if launch.max_registers is not None:
        items.append(f"maxnreg={launch.max_registers}")
    start = f"    {launch.function}[{', '.join(launch.grid)}]("
    if len(line := f"{start}{', '.join(items)})") <= _WIDTH:
        return [line]
    lines, room = [start], -math.inf
    for item in items:
        if len(item) + 2 > room:
            lines.append(" " * 7)
        lines[-1] += f" {item},"
        room = _WIDTH - len(lines[-1])
    return [*lines, "    )"]


def _with_starred_strides(arguments: tuple[str, ...]) -> list[str]:
    items, position = [], 0
    while position < len(arguments):
        tensor, count = arguments[position].removesuffix(".stride(0)"), 0
        while tensor.isidentifier() and arguments[position + count :][:1] == (f"{tensor}.stride({count})",):
            count += 1
        items.append(f"*{tensor}.stride()[:{count}]" if count > 1 else arguments[position])
        position += max(count, 1)
    return items
