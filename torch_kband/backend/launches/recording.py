"""Running a custom op's body without data, with each launch of a Triton kernel noted instead of made.

Triton's autotuner and heuristics are read through their attributes, here alone.
"""

import copy
import inspect
import numbers
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.runtime import Autotuner, Heuristics, KernelInterface

from torch_kband.backend.launches.blocks import Blocks, Tuned
from torch_kband.backend.launches.memory import Fill, Memories, Memory
from torch_kband.backend.launches.source import Source, annotated_dtype, is_constexpr, tree_of
from torch_kband.backend.ops.reads import Path, Reads, Unfollowable
from torch_kband.backend.ops.sandbox import Sandbox
from torch_kband.kernel.planning import MOST_LAUNCHES
from torch_kband.kernel.template import MOST_CHOICES
from torch_kband.region.graph import TensorSpec

MOST_CONFIGS = MOST_CHOICES**2
_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_USUAL_OPTIONS = {"num_ctas": 1, "enable_fp_fusion": True, "debug": False}
_WRAPPERS = ("wrap_triton", "capture_triton")
# They tell where a tensor lies in its storage, which differs from call to call.
_PLACE_NAMES = frozenset({"storage_offset", "storage", "untyped_storage", "const_data_ptr", "_base", "_is_view"})


@dataclass(frozen=True)
class KernelCall:
    function: str
    grid: tuple[int, ...]
    arguments: tuple[Memory | int, ...]
    options: dict[str, int]


Launch = tuple[KernelCall, ...]  # one for each config of its autotuner


@dataclass(frozen=True)
class _Kernel:
    """What the body gets in place of one."""

    path: Path
    launch: Callable[..., None]

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self.launch, self.path, grid)


class Recorder(Sandbox):
    def __init__(self, reads: Reads, specs: Sequence[TensorSpec], device: torch.device) -> None:
        super().__init__(reads, {})
        self.uses_triton = False
        self.events: list[Launch | Fill] = []
        self.source = Source(reads)
        # An integer input may be a table that was made for one block size, and the gate cannot vary it.
        self.blocks = Blocks(may_vary=not any(spec.is_integer for spec in specs))
        self._fakes = FakeTensorMode()
        with self._fakes:
            self.inputs = [spec.empty(device) for spec in specs]
        self.memories = Memories(self.inputs, self.events)

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._fakes, torch.no_grad(), self.memories:
            result = self.call((), args, kwargs)
        self.memories.check()
        return result

    def _make(self, path: Path) -> Any:
        self._reads.at(path)
        value = self._reads.real[path]
        home = getattr(value, "__module__", None) if isinstance(value, types.FunctionType) else type(value).__module__
        if str(home).startswith("torch.") and getattr(value, "__name__", None) in _WRAPPERS:
            return lambda kernel: kernel
        is_kernel = isinstance(value, KernelInterface)
        if is_kernel or isinstance(value, tl.dtype | tl.constexpr) or _is_arithmetic(value):
            self.uses_triton = True
            self._reads.pin(path)
            return _Kernel(path, self._launch) if is_kernel else value
        return super()._make(path)

    def _function(self, path: Path, code: types.CodeType) -> Any:
        if names := sorted(_PLACE_NAMES.intersection(_names_in(code))):
            # Raised when the body ends, by which time it is known to use Triton.
            self._refusal = Unfollowable(f"{code.co_name} uses {names[0]}")
        return super()._function(path, code)

    def _launch(self, path: Path, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        if len(self.events) >= MOST_LAUNCHES:
            self._refuse(f"it makes more than {MOST_LAUNCHES} launches")
        try:
            self.events.append(tuple(self._calls(path, grid, args, kwargs, is_tuned=False)))
        except Exception as error:  # the body may catch it, where the real launch would have raised nothing
            self._refuse(f"a launch cannot be read: {type(error).__name__}: {error}")
        except Unfollowable as reason:
            self._refuse(str(reason))

    def _calls(self, path: Path, grid: Any, args: Any, kwargs: dict[str, Any], is_tuned: bool) -> Iterator[KernelCall]:
        self._reads.pin(path)
        kernel, inner = self._reads.real[path], (*path, "fn")
        named = dict(zip(kernel.arg_names, args))
        if type(kernel) is Autotuner:
            configs = self._configs(path, kernel, named, kwargs)
            for config in configs:
                yield from self._calls(inner, grid, args, kwargs | config.all_kwargs(), is_tuned or len(configs) > 1)
        elif type(kernel) is Heuristics:
            for name, rule in self.value((*path, "values")).items():
                kwargs = kwargs | {name: rule(named | kwargs)}
            yield from self._calls(inner, grid, args, kwargs, is_tuned)
        elif type(kernel).__module__ in ("triton.runtime.jit", "triton.runtime.interpreter"):
            if kernel.pre_run_hooks:
                raise Unfollowable("its kernel has a hook")
            yield self._call(path, kernel, grid, args, kwargs, is_tuned)
        else:
            raise Unfollowable(f"it launches a {type(kernel).__name__}")

    def _configs(self, path: Path, tuner: Any, named: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
        if tuner.user_defined_pre_hook or tuner.user_defined_post_hook or any(x.pre_hook for x in tuner.configs):
            raise Unfollowable("its autotuner has a hook")
        configs = copy.deepcopy(list(tuner.configs))
        if len(configs) > 1 and tuner.early_config_prune:
            configs = list(self.value((*path, "early_config_prune"))(configs, named, **kwargs))
        if not 0 < len(configs) <= MOST_CONFIGS:
            raise Unfollowable(f"its autotuner has {len(configs)} configs, and the limit is {MOST_CONFIGS}")
        return configs

    def _call(
        self, path: Path, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any], is_tuned: bool
    ) -> KernelCall:
        signature = inspect.signature(kernel.fn)
        parameters = signature.parameters
        for name, value in kwargs.items():
            if name not in (*parameters, *_OPTIONS) and value != _USUAL_OPTIONS.get(name):
                raise Unfollowable(f"it launches a kernel with the option {name}")
        bound = signature.bind(*args, **{name: x for name, x in kwargs.items() if name in parameters})
        bound.apply_defaults()
        given = {name: x.value if isinstance(x, tl.constexpr) else x for name, x in bound.arguments.items()}
        tensors = [x for x in given.values() if isinstance(x, torch.Tensor)]
        sizes = [x for name, x in given.items() if type(x) is int and x > 1 and not is_constexpr(parameters[name])]
        sizes += [size for x in tensors for size in (x.numel(), *x.shape) if size > 1]
        for name, parameter in parameters.items():
            if is_constexpr(parameter) and not is_tuned and name not in _OPTIONS:
                given[name] = self.blocks.offer(name, given[name])
        sized = [x if isinstance(x, Tuned) else x.__index__() for x in (grid(dict(given)) if callable(grid) else grid)]
        baked = {name: line for name, x in given.items() if (line := self._baked(kernel, parameters[name], x))}
        shifts = {n: int(x.storage_offset()) for n, x in given.items() if isinstance(x, torch.Tensor)}
        passed = [x for name, x in given.items() if name not in baked]
        return KernelCall(
            self.source.function(path, baked, {name: shift for name, shift in shifts.items() if shift}),
            self.blocks.tie(tree_of(kernel), given, sizes, sized),
            tuple(self.memories.of(x) if isinstance(x, torch.Tensor) else x for x in passed),
            {name: int(kwargs[name]) for name in _OPTIONS if kwargs.get(name) is not None},
        )

    def _baked(self, kernel: Any, parameter: inspect.Parameter, value: Any) -> str | None:
        """A plan passes only tensors and integers. This gives any other argument the type that Triton's launch does."""
        name, is_integer = parameter.name, isinstance(value, int) and not isinstance(value, bool)
        if isinstance(value, torch.Tensor) or (is_integer and is_constexpr(parameter) and name not in _OPTIONS):
            return None
        text = self.source.named(value.path, name) if isinstance(value, _Kernel) else self.source.literal(value)
        if is_constexpr(parameter) or not isinstance(value, numbers.Number):
            return f"{name}: tl.constexpr = {text}"
        dtype = annotated_dtype(parameter)
        if dtype or not is_integer:
            return f"{name} = tl.full((), {text}, {dtype or ('tl.int1' if isinstance(value, bool) else 'tl.float32')})"
        # Triton compiles a 1 in, which is what lets it vectorise along a stride of 1.
        is_variable = any(x.name == name and x.do_not_specialize for x in getattr(kernel, "params", ()))
        return f"{name}: tl.constexpr = 1" if value == 1 and not is_variable else None


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _is_arithmetic(value: Any) -> bool:
    return value is triton.cdiv or value is triton.next_power_of_2
