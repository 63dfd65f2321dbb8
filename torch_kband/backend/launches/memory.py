"""The tensors of a body that runs without data: where each lies, and what ATen did to them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_kband.backend.ops.reads import Unfollowable
from torch_kband.region.graph import TensorSpec

_MOST_CALLS = 2000
_EMPTY = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero_": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILL_POSITIONS = {"full": 1, "full_like": 1, "new_full": 2, "fill_": 1}


@dataclass(eq=False)
class Memory:
    tensor: torch.Tensor  # the first that held it
    input: int | None = None

    def is_all(self, tensor: torch.Tensor) -> bool:
        spec, size = TensorSpec.of(tensor), TensorSpec.of(self.tensor).span
        is_dense = spec.span == tensor.numel() == size and not tensor.storage_offset()
        return is_dense and tensor.dtype == self.tensor.dtype


@dataclass(frozen=True)
class Fill:
    memory: Memory
    value: bool | int | float


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Memories(TorchDispatchMode):
    """It lets other ATen work pass and only notes it, since the body may not launch a kernel at all."""

    def __init__(self, inputs: list[torch.Tensor], events: list[Any]) -> None:
        super().__init__()
        self.found = {_storage(x): Memory(x, number) for number, x in enumerate(inputs)}
        self._events, self._device = events, inputs[0].device
        self._other_work: str | None = None
        self._calls = 0

    def check(self) -> None:
        if self._other_work:
            raise Unfollowable(f"beside its kernels it calls {self._other_work}")

    def of(self, tensor: torch.Tensor) -> Memory:
        self.check()
        memory = self.found.get(_storage(tensor))
        if memory is None or memory.tensor.device != self._device:
            raise Unfollowable("it uses a tensor that is neither an argument nor allocated beside them")
        if memory.tensor.dtype != tensor.dtype:
            raise Unfollowable("it views a tensor as another dtype")
        return memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func._schema.name.removeprefix("aten::")
        self._calls += func.namespace != "prim"
        if self._calls > _MOST_CALLS:
            raise Unfollowable(f"it makes more than {_MOST_CALLS} calls")
        if name in ("_local_scalar_dense", "item", "is_nonzero", "equal"):
            raise Unfollowable("its host code reads the values of a tensor")
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim" and not self._follows(func, name, args, result):
            self._other_work = self._other_work or name
        return result

    def _follows(self, func: Any, name: str, args: Any, result: Any) -> bool:
        if name in _EMPTY or name in _FILLED or name in _FILL_POSITIONS:
            if func._schema.is_mutable and not name.endswith("_"):  # with `out=`
                return False
            memory = self.found.get(_storage(result)) if name.endswith("_") else Memory(result)
            if memory is None or memory.input is not None:
                return False
            self.found[_storage(result)] = memory
            if name in _EMPTY:
                return True
            value = _FILLED[name] if name in _FILLED else args[_FILL_POSITIONS[name]]
            self._events.append(Fill(memory, value))
            return memory.is_all(result) and isinstance(value, int | float)
        # `as_strided` counts from the start of a storage, and the real arguments may lie anywhere in theirs.
        if not func.is_view or name in ("as_strided", "_neg_view"):
            return False
        return all(_storage(x) == _storage(args[0]) for x in tree_leaves(result))
