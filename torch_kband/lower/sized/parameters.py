"""Turning the parameters that follow the free sizes from constants into run-time arguments.

A constant tells Triton what divides it, and wide loads and dropped masks depend on that. So each function gets two
binaries: one for lengths that its tiles divide, and one for all others. The plan checks every fact that it passes on.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.check import is_region_tensor, jit_functions
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.sizes import Layout, compile_sizes
from torch_kband.lower.sized.fitting import Curve
from torch_kband.lower.sized.literals import Pattern

EVEN = 128  # lengths that this divides always get the binary without masks
_VECTOR = 16  # a greater divisor gives no wider loads

_FUNCTION = re.compile(r"@triton\.jit\ndef (\w+)\(\n.*?\n\):\n(    #[^\n]*)(.*)", re.DOTALL)
_STRIDE = re.compile(r"(\w+)\.stride\((\d+)\)")

Layouts = Mapping[str, Layout]


@dataclass(frozen=True)
class Trials:
    """Layouts at which to watch the arguments. None of them needs a derivation."""

    lengths: Sequence[str]
    any_sizes: Sequence[Layouts]  # the smallest and the largest among them
    even: Mapping[int, Sequence[Layouts]]  # with lengths that are multiples of the key


@dataclass(frozen=True)
class _Parameter:
    text: str  # as the plan gives it
    annotation: str = ""
    specialised: bool = True


def with_run_time_sizes(pattern: Pattern, trials: Trials) -> Kernel:
    names: dict[str | Curve, str] = {}

    def name_of(rule: str | Curve) -> str:
        if isinstance(rule, Curve):
            name_of(rule.size)
        return names.setdefault(rule, f"{'SCALE' if isinstance(rule, Curve) else 'SIZE'}_{len(names)}")

    kernel = pattern.kernel(name_of)
    launches = {launch.function: launch for launch in kernel.launches}
    if len(launches) < len(kernel.launches):
        raise Unsupported("a function is launched twice")
    trials = _with_buffers(trials, kernel)
    parts = kernel.source.rstrip().split("\n\n\n")
    for position, part in enumerate(parts):
        used = {rule: name for rule, name in names.items() if re.search(rf"\b{name}\b", part)}
        if (match := _FUNCTION.match(part)) and match[1] in launches:
            function = _Function(launches[match[1]], [x.name for x in jit_functions(kernel.source)[match[1]]], match[3])
            for rule in used:
                function.add_number(rule, names)
            function.free_sizes(trials)
            parts[position], launches[match[1]] = function.source(match[2]), function.launch()
        elif used:
            raise Unsupported("the step of a scan depends on the sizes")
    return Kernel("\n\n\n".join(parts) + "\n", tuple(launches.values()), kernel.buffers)


def _with_buffers(trials: Trials, kernel: Kernel) -> Trials:
    shapes = {buffer.name: compile_sizes(buffer.shape) for buffer in kernel.buffers}

    def completed(layouts: Layouts) -> Layouts:
        layouts = dict(layouts)
        for name, shape in shapes.items():
            layouts[name] = Layout.contiguous(shape(layouts))
        return layouts

    even = {unit: [*map(completed, many)] for unit, many in trials.even.items()}
    return replace(trials, any_sizes=[*map(completed, trials.any_sizes)], even=even)


class _Function:
    def __init__(self, launch: Launch, names: Sequence[str], body: str) -> None:
        self._launch, self._body = launch, body
        self._parameters = {name: _Parameter(text) for name, text in zip(names, launch.arguments)}
        self._opening: list[str] = []

    def add_number(self, rule: str | Curve, names: Mapping[str | Curve, str]) -> None:
        size = rule.size if isinstance(rule, Curve) else rule
        self._parameters[names[size]] = _Parameter(size)
        if isinstance(rule, Curve):  # in float64, so that it is rounded once, as a literal is
            value = rule.shape.format(x=f"tl.cast({names[size]}, tl.float64)")
            self._opening.append(f"{names[rule]} = tl.cast({value} * {rule.factor!r}, tl.float32)")

    def free_sizes(self, trials: Trials) -> None:
        varying: dict[str, int] = {}  # with what always divides them
        for name, parameter in self._parameters.items():
            text = parameter.text
            if text in trials.any_sizes[0]:
                continue
            values = _values(text, trials.any_sizes)
            stride = _STRIDE.fullmatch(text)
            if len(set(values)) == 1:
                # Along a dimension of size 1, a tensor may have any stride.
                self._parameters[name] = _Parameter(str(values[0]) if stride else text, "tl.constexpr")
                continue
            if stride and is_region_tensor(stride[1]):
                text = f"{text} * ({stride[1]}.shape[{stride[2]}] > 1)"
            varying[name] = math.gcd(EVEN, *values)
            annotation = "tl.int64" if max(map(abs, values)) >= 2**31 else ""
            self._parameters[name] = _Parameter(text, annotation, varying[name] >= _VECTOR)
        self._promise("ALIGNED", {name: unit for name, unit in varying.items() if 1 < unit < _VECTOR}, [])
        self._add_even_case(varying, trials)

    def _add_even_case(self, varying: Mapping[str, int], trials: Trials) -> None:
        wanted = {name: max([_VECTOR, *self._moduli(name)]) for name in varying}
        unit = max(wanted.values(), default=_VECTOR)
        units = {x: math.gcd(wanted[x], *_values(self._parameters[x].text, trials.even[unit])) for x in varying}
        units = {name: own for name, own in units.items() if own > varying[name]}
        self._promise("EVEN", units, [f"{length} % {unit} == 0" for length in trials.lengths])
        for name, own in units.items():
            for modulus in {modulus for modulus in self._moduli(name) if modulus <= own}:
                test = f"{name} % {modulus} == 0"
                self._body = re.sub(rf"(?<=\w = ){test}$", f"True if EVEN else {test}", self._body, flags=re.MULTILINE)

    def _moduli(self, name: str) -> list[int]:
        found = map(int, re.findall(rf"\b{name} % (\d+) == 0", self._body))
        return [modulus for modulus in found if EVEN % modulus == 0]

    def _promise(self, flag: str, units: Mapping[str, int], also: Sequence[str]) -> None:
        if units:
            facts = [*also, *(f"{_atom(self._parameters[name].text)} % {unit} == 0" for name, unit in units.items())]
            self._parameters[flag] = _Parameter(" and ".join(dict.fromkeys(facts)), "tl.constexpr")
            self._opening += [
                f"if {flag}:",
                *(f"    {name} = {name} // {unit} * {unit}" for name, unit in units.items()),
            ]

    def source(self, comment: str) -> str:
        free = ", ".join(f'"{name}"' for name, parameter in self._parameters.items() if not parameter.specialised)
        words = [f"{name}: {x.annotation}" if x.annotation else name for name, x in self._parameters.items()]
        lines = [f"@triton.jit(do_not_specialize=[{free}])" if free else "@triton.jit", f"def {self._launch.function}("]
        lines += [f"    {', '.join(words[start : start + 4])}," for start in range(0, len(words), 4)]
        return "\n".join([*lines, "):", comment, *(f"    {line}" for line in self._opening)]) + self._body

    def launch(self) -> Launch:
        return replace(self._launch, arguments=tuple(parameter.text for parameter in self._parameters.values()))


def _values(text: str, layouts: Sequence[Layouts]) -> list[int]:
    return [*map(compile_sizes(text), layouts)]


def _atom(text: str) -> str:
    return f"({text})" if " " in text else text
