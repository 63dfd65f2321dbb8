"""Building regions from the steps of others."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from torch_kband.region.graph import Ref, Region, Step, TensorSpec


class RegionBuilder:
    def __init__(self, inputs: Iterable[TensorSpec]) -> None:
        self.inputs, self.steps = tuple(inputs), list[Step]()
        self.count = len(self.inputs)

    def add(self, step: Step, refs: Mapping[Ref, Ref]) -> list[Ref]:
        """Its results. `refs` says what the tensors that it reads are called here."""
        self.steps.append(step.reading(refs.__getitem__))
        self.count += len(step.results)
        return [Ref(number) for number in range(self.count - len(step.results), self.count)]

    def inline(self, region: Region, inputs: Sequence[Ref]) -> list[Ref]:
        refs = {Ref(number): ref for number, ref in enumerate(inputs)}
        for step in region.steps:
            refs.update({Ref(number): ref for number, ref in enumerate(self.add(step, refs), len(refs))})
        return [refs[ref] for ref in region.outputs]

    def region(self, outputs: Iterable[Ref], allow_tf32: bool) -> Region:
        return Region(self.inputs, tuple(self.steps), tuple(outputs), allow_tf32)


class Dataflow:
    """Which step of a region makes each tensor, and which steps read it. Steps go by their positions."""

    def __init__(self, region: Region) -> None:
        self.region, count = region, len(region.inputs)
        self.inputs = [Ref(number) for number in range(count)]
        self.operands = [list(step.refs()) for step in region.steps]
        self.results: list[list[Ref]] = []
        for step in region.steps:
            self.results.append([Ref(count + part) for part in range(len(step.results))])
            count += len(step.results)
        self.maker = {ref: position for position, refs in enumerate(self.results) for ref in refs}
        self.live = sorted(self.leading_to(region.outputs))
        self.readers: dict[Ref, set[int]] = {Ref(number): set() for number in range(count)}
        for position in self.live:
            for ref in self.operands[position]:
                self.readers[ref].add(position)
        for ref in region.outputs:
            self.readers[ref].add(len(region.steps))

    def leading_to(self, refs: Iterable[Ref], given: Collection[Ref] = ()) -> Iterator[int]:
        """The steps that make these tensors, each after its operands, in an order that only the graph decides."""
        seen: set[int] = set()
        pending: list[Ref | int] = [*reversed(list(refs))]
        while pending:
            item = pending.pop()
            if isinstance(item, int):
                yield item
            elif item not in given and (position := self.maker.get(item)) is not None and position not in seen:
                seen.add(position)
                pending += [position, *self.operands[position][::-1]]

    def between(self, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> Region:
        builder = RegionBuilder(self.region.specs[ref.number] for ref in inputs)
        refs = {ref: Ref(number) for number, ref in enumerate(inputs)}
        for position in self.leading_to(outputs, set(inputs)):
            refs.update(zip(self.results[position], builder.add(self.region.steps[position], refs)))
        return builder.region((refs[ref] for ref in outputs), self.region.allow_tf32)
