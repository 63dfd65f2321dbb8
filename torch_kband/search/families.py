"""Kernels that differ only in their settings: the schedules of a formula, or the knobs of a written kernel."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.template import Template
from torch_kband.lower.schedule import Schedule, Space, Work
from torch_kband.search import strategies

OWN = "own"  # the family that the compiler derives from the region itself


class Family(Protocol):
    name: str
    text: str | None  # what somebody wrote; None if nothing but the region's graph is behind it
    tuned: Any  # the setting that an earlier search found, which is then the first start; else None

    def starts(self) -> list[Any]: ...

    def neighbours(self, setting: Any, strategy: str) -> list[Any]: ...

    def repairs(self, setting: Any) -> Iterator[Any]:
        """Settings that may work where this one failed."""

    def build(self, setting: Any) -> Kernel:
        """Raises `Unsupported` or `KernelError`."""

    def work(self, setting: Any) -> Work: ...

    def lowering(self, setting: Any) -> str: ...

    def to_dict(self, setting: Any) -> dict[str, Any]: ...

    def from_dict(self, data: Mapping[str, Any]) -> Any: ...


@dataclass(eq=False)
class Derived:
    """From the region's graph, or from a restatement of it."""

    space: Space
    name: str = OWN
    text: str | None = None
    tuned: Schedule | None = None

    def starts(self) -> list[Schedule]:
        return [self.tuned, *self.space.starts()] if self.tuned else self.space.starts()

    def neighbours(self, setting: Schedule, strategy: str) -> list[Schedule]:
        return strategies.neighbours(self.space, setting, strategy)

    def repairs(self, setting: Schedule) -> Iterator[Schedule]:
        return strategies.repairs(self.space, setting)

    def build(self, setting: Schedule) -> Kernel:
        return self.space.build(setting)

    def work(self, setting: Schedule) -> Work:
        return self.space.work(setting)

    def lowering(self, setting: Schedule) -> str:
        return setting.lowering if self.text is None else f"restated, {setting.lowering}"

    def to_dict(self, setting: Schedule) -> dict[str, Any]:
        return asdict(setting)

    def from_dict(self, data: Mapping[str, Any]) -> Schedule:
        return Schedule(**data)


Knobs = tuple[tuple[str, int], ...]

# Launch options that the plan leaves fixed are tuned all the same, as steps away from what it says.
_MORE_WARPS, _MORE_STAGES = "warps, doubled", "stages, added"
_STEPS = (0, -1, 1, 2)
_STRATEGY_OF = {"warps": "vectorization", "stages": "pipeline", "max_registers": "reordering"}


class Written:
    """By an LLM or a person. Its work cannot be counted from its text, so the region's stands in."""

    def __init__(self, template: Template, name: str, work: Work) -> None:
        self.name, self._template, self._work = name, template, work
        self.text: str | None = template.text
        self.tuned: Knobs | None = None

    def starts(self) -> list[Knobs]:
        return [self.tuned or self.from_dict({})]

    def neighbours(self, setting: Knobs, strategy: str) -> list[Knobs]:
        own, warps = self._serving(strategy), self._serving("vectorization")
        moves = [[name] for name in own] + [[name, *warps] for name in own if strategy == "tiling"]
        found = (self._stepped(setting, move, direction) for move in moves for direction in (1, -1))
        return [other for other in dict.fromkeys(found) if other != setting]

    def repairs(self, setting: Knobs) -> Iterator[Knobs]:
        stages, tiles = self._serving("pipeline"), self._serving("tiling")
        for move in (stages, tiles, tiles + stages):
            yield (setting := self._stepped(setting, move, -1))

    def build(self, setting: Knobs) -> Kernel:
        values = dict(setting)
        warps, stages = values.pop(_MORE_WARPS, 0), values.pop(_MORE_STAGES, 0)
        kernel = self._template.kernel(values)
        launches = (
            replace(launch, warps=min(max(int(launch.warps * 2**warps), 1), 32), stages=max(launch.stages + stages, 1))
            for launch in kernel.launches
        )
        return replace(kernel, launches=tuple(launches))

    def work(self, setting: Knobs) -> Work:
        return self._work

    def lowering(self, setting: Knobs) -> str:
        return "written"

    def to_dict(self, setting: Knobs) -> dict[str, Any]:
        return {name: value for name, value in setting if value or name in self._template.knobs}

    def from_dict(self, data: Mapping[str, Any]) -> Knobs:
        return tuple((name, data.get(name, choices[0])) for name, (_, choices) in self._knobs.items())

    @cached_property
    def _knobs(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each knob's strategy and choices."""
        knobs = {name: (self._strategy(name, choices), choices) for name, choices in self._template.knobs.items()}
        covered = {strategy for strategy, _ in knobs.values()}
        implied = {_MORE_WARPS: "vectorization"} | ({_MORE_STAGES: "pipeline"} if "for " in self._template.text else {})
        return knobs | {name: (strategy, _STEPS) for name, strategy in implied.items() if strategy not in covered}

    def _strategy(self, name: str, choices: tuple[int, ...]) -> str:
        try:
            pairs = list(zip(self._template.kernel().launches, self._template.kernel({name: choices[-1]}).launches))
        except KernelError:
            return "tiling"
        changed = (option for option in _STRATEGY_OF if any(getattr(a, option) != getattr(b, option) for a, b in pairs))
        return _STRATEGY_OF.get(next(changed, ""), "tiling")

    def _serving(self, strategy: str) -> list[str]:
        return [name for name, (served, _) in self._knobs.items() if served == strategy]

    def _stepped(self, setting: Knobs, names: list[str], direction: int) -> Knobs:
        return tuple(
            (name, strategies.step(value, direction, tuple(sorted(self._knobs[name][1]))) if name in names else value)
            for name, value in setting
        )
