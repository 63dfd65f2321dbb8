"""How the tensors of a forward formula are named in its backward kernel."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch_kband.formula.nodes import Load, Tensor
from torch_kband.region.graph import Gradient


@dataclass(frozen=True)
class Wiring:
    """The forward inputs keep their names. The forward outputs are not in memory."""

    cotangents: Mapping[str, Tensor]  # by the name of a forward output; one that is missing has none
    gradients: Mapping[str, Tensor]  # by the name of a forward input; one that is missing needs none

    def cotangent(self, target: Load) -> Load | None:
        """Of the element that a forward formula stores."""
        tensor = self.cotangents.get(target.tensor.name)
        return Load(tensor, target.indices, tensor.spec.dtype) if tensor else None


def wiring_of(gradient: Gradient) -> Wiring:
    region, given = gradient.region, enumerate(gradient.given, len(gradient.forward.inputs))
    cotangents = {f"out{output}": Tensor(f"in{number}", region.inputs[number]) for number, output in given}
    wanted = enumerate(zip(gradient.wanted, region.output_specs))
    return Wiring(cotangents, {f"in{source}": Tensor(f"out{number}", spec) for number, (source, spec) in wanted})
