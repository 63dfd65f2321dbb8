"""Stages as functions and launches."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from torch_kband.lower.frame import Frame, Place
from torch_kband.lower.schedule import Schedule
from torch_kband.lower.tiled.maps import write_map
from torch_kband.lower.tiled.stages import Map, Stage
from torch_kband.lower.tiled.tiles import write_tiles
from torch_kband.lower.writer import KernelDraft, Writer


def write(draft: KernelDraft, stages: Sequence[Stage], schedule: Schedule) -> None:
    for slab, group in groupby(stages, lambda stage: stage.slab):
        first = len(draft.launches)
        for stage in group:
            writer = Writer(draft, repeats=slab.extent if slab else 1)
            frame = Frame(writer, {slab: Place(writer.run_time_size("slab", slab.name))} if slab else {})
            if isinstance(stage, Map):
                write_map(frame, stage.output, draft.unused_name(f"fill_{stage.output.target.tensor.name}"))
            else:
                write_tiles(frame, stage, schedule, draft.unused_name("tiled"))
        if slab:
            draft.launches[first:] = [
                replace(launch, arguments=tuple(str(number) if x == slab.name else x for x in launch.arguments))
                for number in range(slab.extent)
                for launch in draft.launches[first:]
            ]
