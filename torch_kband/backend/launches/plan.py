"""A recorded body as a kernel file, whose knobs at their defaults give the user's own launches."""

import ast
from collections.abc import Sequence
from math import prod

import torch

from torch_kband.backend.launches.blocks import Tuned, has_bare_loads, text_of
from torch_kband.backend.launches.memory import Fill, Memory
from torch_kband.backend.launches.recording import KernelCall, Launch, Recorder
from torch_kband.backend.launches.source import unique
from torch_kband.backend.ops.reads import Unfollowable
from torch_kband.kernel.template import MOST_CHOICES, MOST_KNOBS
from torch_kband.region.graph import TensorSpec, dtype_name

_WARPS = (1, 2, 4, 8, 16)
_FILL = """\
@triton.jit
def {{}}(x, count):
    i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    tl.store(x + i, tl.full((1024,), {value}, {dtype}).to(x.dtype.element_ty), mask=i < count)"""


class PlanWriter:
    def __init__(self, recorder: Recorder, outputs: Sequence[torch.Tensor]) -> None:
        self._recorder, self._source = recorder, recorder.source
        self._launches = [event for event in recorder.events if not isinstance(event, Fill)]
        self._knobs: dict[str, Sequence[int]] = {}
        self.configs: list[tuple[str, ...]] = []  # for each autotuned launch, the knobs that choose its config
        self._names = {x: f"in{x.input}" for x in recorder.memories.found.values() if x.input is not None}
        for number, output in enumerate(outputs):
            memory = recorder.memories.of(output)
            if memory in self._names or not memory.is_all(output):
                raise Unfollowable("it returns an input, a part of a tensor, or one tensor twice")
            self._names[memory] = f"out{number}"
        self._output_sizes = {x.numel() for x in outputs} - {1}
        self._header = f"def plan({', '.join(self._names.values())}):"
        self._counts: dict[int, Tuned] = {}  # the sizes of grids that follow a knob
        self._resized: set[Memory] = set()

    def text(self) -> str:
        choosers = [self._chooser(launch) for launch in self._launches]
        if len(self._knobs) > MOST_KNOBS:
            raise Unfollowable("it has too many autotuned launches")
        constants = self._choose_blocks()
        has_room = len(self._knobs) + len(self._launches) <= MOST_KNOBS  # else the search varies all warps at once
        warps = [self._warps(launch) if has_room else None for launch in self._launches]
        lines = [f"{name} = tune({', '.join(map(str, choices))})" for name, choices in self._knobs.items()]
        lines += [*constants, *self._buffers()]
        settings = zip(choosers, warps)
        for event in self._recorder.events:
            lines += [self._fill(event)] if isinstance(event, Fill) else self._launch(event, *next(settings))
        plan = ast.parse("\n    ".join([self._header, *lines]))
        return f"{self._source.text}\n\n\n{ast.unparse(plan)}\n"

    def _knob(self, name: str, choices: Sequence[int]) -> str:
        name = unique(name, {*self._knobs, *self._source.names})
        self._knobs[name] = choices
        return name

    def _chooser(self, launch: Launch) -> str | None:
        """The number of the config. A knob has few choices, so a long list takes two."""
        if len(launch) == 1:
            return None
        names = [self._knob("CONFIG", range(min(len(launch), MOST_CHOICES)))]
        if len(launch) > MOST_CHOICES:
            names.append(self._knob("CONFIG_GROUP", range(-(-len(launch) // MOST_CHOICES))))
        self.configs.append(tuple(names))
        return f" + {MOST_CHOICES} * ".join(names)

    def _choose_blocks(self) -> list[str]:
        """Makes knobs of those that may vary, and gives the lines that fix the others."""
        bare, fixed = has_bare_loads(self._source.text), []
        shown = self._shown_in_outputs()
        for name, block in self._recorder.blocks.found.items():
            is_free = block.is_free and name not in shown
            if is_free and len(self._knobs) < MOST_KNOBS and len(choices := block.choices(bare)) > 1:
                self._knobs[name] = choices
            else:
                fixed.append(f"{name} = {block.value}")
        for size in (size for launch in self._launches for size in launch[0].grid):
            if isinstance(size, Tuned) and size > 1 and not size.knobs.isdisjoint(self._knobs):
                self._counts.setdefault(int(size), size)
        return fixed

    def _shown_in_outputs(self) -> set[str]:
        """A result with an entry for each program, such as a flag for NaN, may look alike on all the gate's draws."""
        knobs: set[str] = set()
        for grid in (launch[0].grid for launch in self._launches):
            if prod(map(int, grid)) in self._output_sizes:
                knobs.update(knob for size in grid if isinstance(size, Tuned) for knob in size.knobs)
        return knobs

    def _warps(self, launch: Launch) -> str:
        own = launch[0].options.get("num_warps", 4) if len(launch) == 1 else 0  # 0 for each config's own
        return self._knob("WARPS", [own, *(x for x in _WARPS if x != own)])

    def _buffers(self) -> list[str]:
        """One with an element for each program of a grid grows and shrinks with it."""
        lines = []
        for memory in self._recorder.memories.found.values():
            if memory not in self._names:
                tensor = memory.tensor
                shape = tuple(tensor.shape) if tensor.is_contiguous() else (TensorSpec.of(tensor).span,)
                sizes = "".join(f"{text_of(self._counts.get(size, size))}, " for size in shape or (1,))
                name = self._names[memory] = unique("buffer", {*self._names.values(), *self._source.names})
                lines.append(f'{name} = empty(({sizes}), "{dtype_name(tensor.dtype)}")')
                if not self._counts.keys().isdisjoint(shape):
                    self._resized.add(memory)
        return lines

    def _fill(self, fill: Fill) -> str:
        name, dtype = self._names[fill.memory], fill.memory.tensor.dtype
        number = float(fill.value) if dtype.is_floating_point else int(fill.value)
        if dtype == torch.bool:
            number = int(bool(fill.value))
        wide = "tl.float64" if dtype == torch.float64 else "tl.float32" if dtype.is_floating_point else "tl.int64"
        function = self._source.add("fill", _FILL.format(value=self._source.literal(number), dtype=wide))
        return f"{function}[cdiv({name}.numel(), 1024)]({name}, {name}.numel())"

    def _launch(self, launch: Launch, chooser: str | None, warps: str | None) -> list[str]:
        if chooser is None:
            return [self._call(launch[0], warps)]
        lines = []
        for number, call in enumerate(launch):
            own = warps and f"{warps} or {call.options.get('num_warps', 4)}"
            lines += [f"if {chooser} {'>=' if call is launch[-1] else '=='} {number}:", f"    {self._call(call, own)}"]
        return lines

    def _call(self, call: KernelCall, warps: str | None) -> str:
        follows = any(x in self._resized for x in call.arguments if isinstance(x, Memory))

        def size(number: int) -> str:
            if follows and self._knobs.keys().isdisjoint(getattr(number, "knobs", ())):
                for count in self._counts.values():
                    if number == count and not isinstance(number, Tuned):
                        return count.text
                    if isinstance(number, Tuned) and number == 1 << (int(count) - 1).bit_length():
                        return f"next_power_of_2({count.text})"
            return text_of(number)

        options = {name: str(value) for name, value in call.options.items()} | ({"num_warps": warps} if warps else {})
        items = [self._names[x] if isinstance(x, Memory) else size(x) for x in call.arguments]
        items += [f"{name}={value}" for name, value in options.items()]
        return f"{call.function}[{', '.join(map(size, call.grid))}]({', '.join(items)})"
