"""One call of a marked function, as a pure function from a flat list of tensors to another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten

from torch_kband.backend.ops.reads import Path, Reads, Unfollowable, is_constant
from torch_kband.backend.ops.sandbox import Sandbox
from torch_kband.region.graph import TensorSpec
from torch_kband.region.rolling.ghosts import Ghost

# The parts of the root that a call's reads start from.
ORIGINAL: Path = ((0,),)
TWIN: Path = ((1,),)
ARGS: Path = ((2,),)
KWARGS: Path = ((3,),)


@dataclass(frozen=True)
class Modes:
    """What a compiled graph does not restore around an operator."""

    autocasts: tuple[tuple[str, torch.dtype, bool], ...]
    default_device: torch.device | None

    @staticmethod
    def now(devices: Sequence[torch.device], default_device: torch.device | None) -> "Modes":
        kinds = sorted(filter(torch.amp.is_autocast_available, {device.type for device in devices}))
        autocasts = tuple((kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds)
        return Modes(autocasts, default_device)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for autocast in self.autocasts:
                stack.enter_context(torch.autocast(*autocast))
            if self.default_device is not None:
                stack.enter_context(self.default_device)
            yield


@dataclass(frozen=True)
class Output:
    """A tensor in the result: one of the flat list, or a view of one."""

    number: int
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None = None  # sizes, strides and offset


@dataclass(frozen=True)
class Layout:
    tree: TreeSpec
    leaves: tuple[Any, ...]  # an `Output` or a constant
    specs: tuple[TensorSpec, ...]
    devices: tuple[torch.device, ...]

    @property
    def has_views(self) -> bool:
        return any(isinstance(leaf, Output) and leaf.view for leaf in self.leaves)

    def pick(self, result: Any) -> list[torch.Tensor]:
        pairs = zip(self.leaves, tree_flatten(result)[0], strict=True)
        found = {leaf.number: x for leaf, x in pairs if isinstance(leaf, Output) and leaf.view is None}
        return [found[number] for number in range(len(self.specs))]


def _memory(tensor: torch.Tensor) -> int:
    return id(tensor.place.memory) if isinstance(tensor, Ghost) else tensor.untyped_storage()._cdata


def layout_of(result: Any, inputs: Sequence[torch.Tensor]) -> Layout:
    """An operator's results may share no memory, so views of a result are made again outside it.

    Only real tensors tell where a view starts.
    """
    leaves, tree = tree_flatten(result)
    taken = set(map(_memory, inputs))
    bases: dict[int, torch.Tensor] = {}
    for leaf in leaves:
        if type(leaf).__module__ == Sandbox.__module__ or not (isinstance(leaf, torch.Tensor) or is_constant(leaf)):
            raise Unfollowable(f"it returns a {type(leaf).__name__}")
        if isinstance(leaf, torch.Tensor):
            if _memory(leaf) in taken:
                raise Unfollowable("it returns an input, or a view of one")
            if _memory(leaf) not in bases or leaf.numel() > bases[_memory(leaf)].numel():
                bases[_memory(leaf)] = leaf

    def describe(tensor: torch.Tensor) -> Output:
        base, number = bases[_memory(tensor)], list(bases).index(_memory(tensor))
        if tensor is base:
            return Output(number)
        is_dense = TensorSpec.of(base).span == base.numel() and not base.storage_offset()
        is_inside = int(tensor.storage_offset()) + TensorSpec.of(tensor).span <= base.numel()
        if not (is_dense and is_inside) or base.dtype != tensor.dtype:
            raise Unfollowable("it returns several parts of one tensor")
        return Output(number, (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())))

    described = tuple(describe(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
    specs = tuple(TensorSpec(tuple(x.shape), x.stride(), x.dtype) for x in bases.values())
    return Layout(tree, described, specs, tuple(x.device for x in bases.values()))


@dataclass
class Call:
    reads: Reads
    modes: Modes
    slots: dict[Path, int] = field(default_factory=dict)  # which tensor of the flat list stands at each path
    # If not empty, the original cannot be followed. It then gets these real objects in place of stand-ins.
    live: dict[Path, Callable[[], Any]] = field(default_factory=dict)
    numbers: dict[Path, int] = field(default_factory=dict)  # arguments that follow from free sizes
    sandbox: type[Sandbox] = Sandbox
    compiled: Path = ORIGINAL  # the function that kernels are derived from

    def live_tensors(self) -> dict[int, torch.Tensor]:
        """Those of the flat list that a live original may fetch by itself."""
        found = (self.reads.read_again(real(), path) or {} for path, real in self.live.items())
        return {self.slots[path]: x for values in found for path, x in values.items() if path in self.slots}

    def run(
        self, which: Path, tensors: Sequence[torch.Tensor], absent: Callable[[Path], torch.Tensor] | None = None
    ) -> Any:
        given: dict[Path, Any] = {path: tensors[number] for path, number in self.slots.items()}
        given |= self.numbers
        if which == ORIGINAL:
            given |= {path: real() for path, real in self.live.items()}
        sandbox = self.sandbox(self.reads, given, absent)
        with self.modes.restored():
            return sandbox.call(which, sandbox.value(ARGS), sandbox.value(KWARGS))
