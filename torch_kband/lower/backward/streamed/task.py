"""What the functions of one streamed backward kernel share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from torch_kband.formula import build
from torch_kband.formula.nodes import Expr, Index, Load, Output
from torch_kband.lower.backward.collector import COTANGENT, Apart, Collector
from torch_kband.lower.backward.streamed.loss import Loss
from torch_kband.lower.backward.tape import Tape
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.frame import Frame
from torch_kband.lower.operands import OperandBuffers
from torch_kband.lower.pairwise import buffered
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.writer import KernelDraft, Writer
from torch_kband.tile.program import Store, Value, statements


@dataclass
class Task:
    draft: KernelDraft
    loss: Loss
    collector: Collector
    name: str
    cotangents: dict[Expr, Expr] = field(default_factory=dict)  # of the sweeps' results, as far as they are known

    def __post_init__(self) -> None:
        self.shape = self.loss.shape
        self.operands = OperandBuffers(self.draft, self.shape.batch, self.name)

    def is_wanted(self, expr: Expr) -> bool:
        return isinstance(expr, Load) and self.collector.wants(expr.tensor)

    def tape(self, writer: Writer) -> Tape:
        return Tape(writer.tiles, Wiring({}, {}), self.collector)

    def buffer(self, stem: str, *indices: Index, dtype: torch.dtype = torch.float32) -> Load:
        """A new one, over the batch and these indices."""
        stage = buffered(self.draft.unused_name(stem), (*self.shape.batch, *indices), build.ZERO, dtype)
        self.draft.add_stage_buffer(stage)
        return stage.target

    def keep(self, frame: Frame, stem: str, value: Value) -> Load:
        """One number for each row, for later functions."""
        target = self.buffer(stem, self.shape.row)
        store(frame, target, value)
        return target

    def add_cotangent(self, result: Expr, part: Expr) -> None:
        self.cotangents[result] = build.add(self.cotangents.get(result, build.ZERO), part)


def store(frame: Frame, target: Load, value: Value, only_if: Value | None = None) -> None:
    frame.knowing({COTANGENT: value}).store(Output(target, COTANGENT), only_if)


def blocks_apart(frame: Frame, numbers: Mapping[Index, Value]) -> Apart:
    return {x: (number, frame.axis(x).size if frame.places[x].axis else 1) for x, number in numbers.items()}


def finish(writer: Writer, name: str, comment: str, schedule: Schedule) -> None:
    """A function that stores nothing is left out."""
    if any(isinstance(statement, Store) for statement in statements(writer.tiles.root)):
        writer.finish(name, comment, schedule.warps, schedule.stages, schedule.max_registers)
