"""The shapes and strides of a family's inputs and outputs, as expressions of its free sizes."""

from bisect import bisect_left
from collections.abc import Sequence

from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.check import region_tensor_names
from torch_kband.kernel.sized import SizedLayout, holding
from torch_kband.kernel.sizes import Layout, compile_sizes
from torch_kband.lower.sized.fitting import Fitter
from torch_kband.region.family import Family, Sizes
from torch_kband.region.graph import Region, TensorSpec


def specs_of(region: Region) -> tuple[TensorSpec, ...]:
    return (*region.inputs, *region.output_specs)


class FamilyLayouts:
    """Raises `Unsupported` if a size follows no rule that can be found. The first sample is the largest."""

    def __init__(self, family: Family, samples: Sequence[Sizes]) -> None:
        self._family, self._samples, self._fitter = family, samples, Fitter(family)
        region = family.at(samples[0])
        assert region is not None
        self._names, self._specs = region_tensor_names(region), specs_of(region)
        reads_strides = any("strided" in step.name for step in region.forward.steps)
        found: list[SizedLayout] = []
        for number, spec in enumerate(self._specs):
            dims = range(len(spec.shape))
            shape = tuple(self._fit(number, "shape", dim, ()) for dim in dims)
            factors = [size for size in (*shape, *(x for other in found for x in other.shape)) if not size.isdigit()]
            strides = tuple("1" if shape[dim] == "1" else self._fit(number, "strides", dim, factors) for dim in dims)
            limits = tuple(-1 if reads_strides or x.isdigit() else own for x, own in zip(strides, spec.strides))
            found.append(SizedLayout(shape, strides, limits))
        self.fitted: tuple[SizedLayout, ...] = tuple(found)
        self._evaluate = compile_sizes([(layout.shape, layout.strides) for layout in found])

    def at(self, sizes: Sizes) -> dict[str, Layout]:
        places = [(size.input, size.dim) for size in self._family.free]
        return {name: Layout(*pair) for name, pair in zip(self._names, self._evaluate(holding(places, sizes)))}

    def holds(self, sizes: Sizes) -> bool:
        """Whether the family has a region there, with these layouts and nothing empty."""
        specs = self._specs_at(sizes)
        region = self._family.at(sizes)
        if specs is None or region is None or region.forward.has_empty_tensor:
            return False
        return all(
            spec.shape == layout.shape
            and all(size == 1 or a == b for size, a, b in zip(spec.shape, spec.strides, layout.strides))
            for spec, layout in zip(specs, self.at(sizes).values())
        )

    def least(self, number: int, others: Sizes) -> int:
        """Below which a size gives other layouts, as when a slice meets the end of its tensor."""
        by, lowest = self._family.multiples[number], self._family.near([1] * len(others))[number]

        def holds(size: int) -> bool:
            return self.holds((*others[:number], size, *others[number + 1 :]))

        sizes = range(lowest, others[number], by)
        if holds(lowest) and (len(sizes) < 2 or holds(sizes[1])):
            return lowest
        reach = next((reach for reach in (8, 128, 8192) if reach < len(sizes) and holds(sizes[reach])), len(sizes))
        return lowest + by * bisect_left(sizes, True, 1, max(reach, 1), key=holds) if sizes else lowest

    def _specs_at(self, sizes: Sizes) -> tuple[TensorSpec, ...] | None:
        specs = specs_of(region) if (region := self._family.at(sizes)) else ()
        kinds = [[(len(x.shape), x.dtype, x.aligned) for x in side] for side in (specs, self._specs)]
        return specs if kinds[0] == kinds[1] else None

    def _fit(self, number: int, field: str, dim: int, factors: Sequence[str]) -> str:
        def probe(sizes: Sizes) -> int | None:
            specs = self._specs_at(sizes)
            return getattr(specs[number], field)[dim] if specs else None

        values = {sizes: value for sizes in self._samples if (value := probe(sizes)) is not None}
        if len(values) < len(self._samples) or (text := self._fitter.integer(values, probe, factors)) is None:
            raise Unsupported(f"no rule was found for how the {field} of {self._names[number]} follow the sizes")
        return text
