"""Tensors that claim a device and hold no data, cheap enough to make a million of. Private torch API stays here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    unset_fake_temporarily,
)
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_kband.region.trace import Untraceable

READS_DATA = "it reads a tensor's values in Python, so its steps may depend on the data"


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """Equal layouts are one object, which makes them quick keys."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Ghost(torch.Tensor):
    place: Any
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise Untraceable("it uses a tensor on another thread, or keeps one for a later call")

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(READS_DATA)

    data_ptr = tolist = numpy = untyped_storage = __dlpack__ = _refuse

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        raise Untraceable("it assigns to a tensor's .data")

    def detach_(self) -> "Ghost":
        """Autograd does this by itself, with no call to intercept."""
        self.place = self.detach().place  # type: ignore[attr-defined]
        return self

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


def ghost(place: Any) -> Ghost:
    layout = place.layout
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        Ghost, layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
    )
    tensor.place = place
    return tensor


def rebind(tensor: Ghost, place: Any) -> None:
    """For `squeeze_` and its like, which change the tensor object itself."""
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        tensor.as_strided_(place.layout.shape, place.layout.strides)
    tensor.place = place


def constant_values(tensor: torch.Tensor) -> list[Any] | None:
    if isinstance(tensor, FakeTensor) or tensor.is_meta:
        return None
    with unset_fake_temporarily(), _disable_current_modes():
        return tensor.flatten().tolist()


def in_custom_function() -> bool:
    """Unlike `torch.no_grad()`, the `forward` of a `torch.autograd.Function` switches forward mode off too."""
    return not torch._C._is_fwd_grad_enabled()


class Intercept(TorchDispatchMode):
    """Hands every call to `handle`, in place of running it."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off inside a backend, and turning it off for each call costs more than the call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # where `to` and `reshape` arrive whole, and may be a view or a copy
            with torch.inference_mode(False), torch.no_grad(), self:
                return func(*args, **kwargs)
        return self.handle(func, args, kwargs)


class Layouts:
    """Asks fake tensors what a call returns. Use it under `without_data`."""

    def __init__(self) -> None:
        self._known: dict[Any, Layout] = {}

    def of(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Layout:
        key = (tuple(shape), tuple(strides), dtype, device)
        return self._known.get(key) or self._known.setdefault(key, Layout(*key))

    def on(self, device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Layout:
        """With the device as tensors report it: "cuda" gets its index."""
        return self.of(shape, strides, dtype, torch.empty(0, device=device).device)

    def results(self, operator: Any, args: Any, kwargs: Any) -> list[tuple[Layout, int]]:
        """The layout and storage offset of each result. The arguments hold layouts in place of tensors."""

        def empty(x: Layout) -> torch.Tensor:
            return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)

        args, kwargs = tree_map_only(Layout, empty, (args, kwargs))
        try:
            with torch._C._DisableAutocast():
                results = tree_leaves(operator(*args, **kwargs))
        except (DataDependentOutputException, DynamicOutputShapeException):
            raise Untraceable(READS_DATA) from None
        if not results or not all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in results):
            raise Untraceable(f"{operator} returns something other than dense tensors")
        return [(self.of(x.shape, x.stride(), x.dtype, x.device), x.storage_offset()) for x in results]


def tensor_leaves(result: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
