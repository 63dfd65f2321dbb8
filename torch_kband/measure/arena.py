"""Memory in which a kernel's stray reads and writes, and its missing ones, show."""

from collections.abc import Sequence

import torch

from torch_kband.kernel.runner import Runner, copy_into
from torch_kband.measure.tolerance import Fault
from torch_kband.region.graph import TensorSpec

POISON = 0xFF  # in every floating format a NaN, and not the one that arithmetic makes
JUNK = 0x3C  # in every floating format an ordinary number
GUARD_BYTES = 1 << 18

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StrayWrite(Fault):
    """The kernel wrote where it must not, so other memory may be damaged too."""


class _Guarded:
    """A tensor with poison before it, after it, and in the gaps between its elements."""

    def __init__(self, spec: TensorSpec, device: torch.device) -> None:
        itemsize = spec.dtype.itemsize
        self._start = GUARD_BYTES + (0 if spec.aligned else itemsize)
        self._end = self._start + spec.span * itemsize
        self.memory = torch.full((self._end + GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
        self.tensor = self.memory.view(spec.dtype).as_strided(spec.shape, spec.strides, self._start // itemsize)

    def fill(self, byte: int) -> None:
        self.memory[self._start : self._end] = byte

    def guards_intact(self) -> bool:
        return bool(torch.cat([self.memory[: self._start], self.memory[self._end :]]).min() == POISON)


class Arena:
    def __init__(self, runner: Runner, inputs: Sequence[torch.Tensor]) -> None:
        self._runner = runner
        self._inputs = [_Guarded(spec, runner.device) for spec in runner.region.inputs]
        for guarded, values in zip(self._inputs, inputs):
            copy_into(guarded.tensor, values)
        self._originals = [guarded.memory.clone() for guarded in self._inputs]
        specs = {f"out{number}": spec for number, spec in enumerate(runner.region.output_specs)}
        specs |= {buffer.name: spec for buffer, spec in zip(runner.binding.buffers, runner.buffer_specs)}
        self._written = {name: _Guarded(spec, runner.device) for name, spec in specs.items()}
        tensors, count = [guarded.tensor for guarded in self._written.values()], len(runner.region.outputs)
        self.inputs = [guarded.tensor for guarded in self._inputs]
        self.outputs, self.buffers = tensors[:count], tensors[count:]

    def launch(self) -> None:
        self._runner.run_into(self.inputs, self.outputs, self.buffers)

    def fill_with_junk(self) -> None:
        """As an allocator leaves memory: a kernel that looks at what it held before goes wrong."""
        for guarded in self._written.values():
            guarded.fill(JUNK)

    def check_repeatable(self) -> None:
        """Launches again."""
        first = [x.view(_BITS[x.element_size()]).clone() for x in self.outputs]
        for guarded in self._written.values():
            guarded.fill(POISON)
        self.launch()
        for number, (bits, output) in enumerate(zip(first, self.outputs)):
            if count := int((output.view(bits.dtype) != bits).count_nonzero()):
                raise Fault(f"{count} elements of out{number} differ from one run to the next")

    def check_bounds(self) -> None:
        for number, (guarded, original) in enumerate(zip(self._inputs, self._originals)):
            if not torch.equal(guarded.memory, original):
                raise StrayWrite(f"writes the input in{number}, or next to it")
        for name, guarded in self._written.items():
            if not guarded.guards_intact():
                raise StrayWrite(f"writes out of bounds, next to {name}")

    def check_written(self) -> None:
        for number, output in enumerate(self.outputs):
            # Among integers the poison is a value like any other, and comparing with the truth finds it.
            if output.is_floating_point() or output.dtype == torch.bool:
                poisoned = output.view(_BITS[output.element_size()]) == -1
                if poisoned.any():
                    count = int(poisoned.count_nonzero())
                    raise Fault(f"{count} elements of out{number} are never written, or come from memory that was not")
