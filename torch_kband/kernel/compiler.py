"""Compiling and loading launches. This uses Triton's private compiler and driver API, and loads without torch."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import _allocation
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources

from torch_kband.kernel.assembler import pinned_assembler
from torch_kband.kernel.binding import Binding, Call, bind
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel
from torch_kband.kernel.source import LANGUAGE_LOCK, load_function

if TYPE_CHECKING:
    from torch_kband.region.graph import Region


@dataclass(frozen=True)
class Compiled:
    function: str
    registers: int
    spills: int  # 4-byte words of local memory for each thread
    shared_bytes: int
    threads: int
    ptx: str = ""
    cubin: bytes = b""
    amdgcn: str = ""

    def sass(self) -> str:
        return _read_cubin(self.cubin, triton.knobs.nvidia.nvdisasm.path, "--print-code")


def cuda_target(capability: tuple[int, int]) -> GPUTarget:
    return GPUTarget("cuda", 10 * capability[0] + capability[1], 32)


def named_target(name: str) -> GPUTarget:
    """From a name such as sm_90 or gfx942."""
    if name.startswith("gfx"):
        return GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
    return GPUTarget("cuda", int(name.removeprefix("sm_")), 32)


def compile_call(call: Call, target: GPUTarget, tensor_bytes: Sequence[int] = ()) -> Any:
    """Triton's compiled kernel. Every process comes through here, so they all name the same entry of Triton's cache.

    `tensor_bytes`, from `memory_sizes`, matter only to AMD's compiler.
    """
    signature = {argument.parameter: argument.type for argument in call.arguments}
    constants = {argument.parameter: argument.value for argument in call.arguments if argument.type == "constexpr"}
    hints = {(n,): [["tt.divisibility", 16]] for n, argument in enumerate(call.arguments) if argument.divisible}
    options: dict[str, Any] = {"num_warps": call.warps, "num_stages": call.stages}
    options["enable_fp_fusion"] = True  # the default differs between versions
    if target.backend == "cuda":
        options["maxnreg"] = call.max_registers
    elif tensor_bytes:
        # As Triton's own launcher does: only a tensor under 2 GB can be reached by buffer instructions.
        for n, argument in enumerate(call.arguments):
            if argument.is_pointer and tensor_bytes[argument.value] < 2**31:
                hints.setdefault((n,), []).append(["tt.pointer_range", 32])
    with LANGUAGE_LOCK, pinned_assembler() if target.backend == "cuda" else nullcontext():
        function = load_function(call.source, call.function)
        try:
            return triton.compile(ASTSource(function, signature, constants, hints), target=target, options=options)
        except Exception as error:
            raise KernelError(f"{call.function} does not compile: {_innermost_message(error)}") from error


def compile_kernel(kernel: Kernel, region: "Region", target: GPUTarget) -> list[Compiled]:
    """Compile each launch for a GPU that need not be present."""
    binding, results = bind(kernel, region), []
    for call in binding.calls:
        binary = compile_call(call, target, memory_sizes(region, binding))
        code = {name: binary.asm[name] for name in (("ptx", "cubin") if target.backend == "cuda" else ("amdgcn",))}
        used = _register_use(code["cubin"]) if target.backend == "cuda" else _amd_register_use(code["amdgcn"])
        results.append(Compiled(call.function, *used, binary.metadata.shared, target.warp_size * call.warps, **code))
    return results


def memory_sizes(region: "Region", binding: Binding) -> list[int]:
    """The bytes that each input, output and buffer spans."""
    sizes = [spec.span * spec.dtype.itemsize for spec in (*region.inputs, *region.output_specs)]
    return sizes + [buffer.bytes for buffer in binding.buffers]


def precompile(call: Call, target: GPUTarget) -> None:
    """Put all that `Loaded` will need into Triton's cache, without touching a GPU."""
    from triton.backends.nvidia import driver

    binary = compile_call(call, target)
    # Triton 3.6 builds a C launcher for each signature. If that fails here, loading tries again and reports it.
    if hasattr(driver, "make_launcher"):
        try:
            driver.CudaLauncher(binary.src, binary.metadata)
        except Exception:
            return


def warm_up() -> None:
    """Triton hashes its own binary before its first compile, which takes up to a second."""
    triton_key()


def stream_getter() -> Callable[[int], int]:
    """The quickest way from a device index to the handle of torch's current stream."""
    return triton.runtime.driver.active.get_current_stream


class Loaded:
    """One launch, on the device that was current when it was made."""

    def __init__(self, call: Call, target: GPUTarget, tensor_bytes: Sequence[int]) -> None:
        self._binary = binary = compile_call(call, target, tensor_bytes)
        tensor_count = len(tensor_bytes)
        try:
            binary._init_handles()
        except OutOfResources as error:
            raise KernelError(
                f"{call.function} needs too much {error.name}: {error.required}, and the card allows {error.limit}"
            ) from None
        self.registers: int = binary.n_regs
        self.spills: int = binary.n_spills
        self.shared_bytes: int = binary.metadata.shared
        self.threads: int = target.warp_size * binary.metadata.num_warps
        self._handles = (binary.function, binary.packed_metadata, None)
        # The launcher takes: grid, stream, function, metadata, three profiler hooks, then the arguments. One
        # itemgetter picks them all from [*pointers, stream, *fixed].
        self._fixed = [*call.grid, *self._handles, *(a.value for a in call.arguments)]
        fixed = tensor_count + 1
        order = [fixed, fixed + 1, fixed + 2, tensor_count, fixed + 3, fixed + 4, fixed + 5, fixed + 5, fixed + 5]
        order += [a.value if a.is_pointer else fixed + 6 + n for n, a in enumerate(call.arguments)]
        self._pick = itemgetter(*order)
        needs_scratch = getattr(binary.metadata, "global_scratch_size", 0) > 0  # for tensor descriptors
        self._run = partial(_run_with_scratch, binary.run) if needs_scratch else binary.run

    def __call__(self, pointers: Sequence[int], stream: int) -> None:
        self._run(*self._pick([*pointers, stream, *self._fixed]))

    def resized(self, grid: Sequence[int], values: Sequence[int]) -> Callable[[Sequence[int], int], None]:
        """The same binary with another grid and other values, one for each argument. Those of pointers are unused."""
        run, pick, fixed = self._run, self._pick, [*grid, *self._handles, *values]
        return lambda pointers, stream: run(*pick([*pointers, stream, *fixed]))


def _run_with_scratch(run: Callable[..., None], *arguments: Any) -> None:
    """The launcher asks a context variable for its allocator. The user's own is back in it afterwards."""
    token = _allocation._allocator.set(_scratch)
    try:
        run(*arguments)
    finally:
        _allocation._allocator.reset(token)


def _scratch(size: int, alignment: int, stream: int | None) -> Any:
    """Launches go to torch's current stream, so its allocator keeps the memory theirs, also in a CUDA graph."""
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda")  # aligned to 512 bytes


def _read_cubin(cubin: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([*command, file.name], text=True, stderr=subprocess.PIPE)


def _amd_register_use(amdgcn: str) -> tuple[int, int]:
    used = {name: int(n) for name, n in re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s*(\d+)", amdgcn)}
    return used["vgpr_count"], used["private_segment_fixed_size"] // 4


def _register_use(cubin: bytes) -> tuple[int, int]:
    report = _read_cubin(cubin, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    used = {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    return used["REG"], (used["STACK"] + used["LOCAL"]) // 4


def _innermost_message(error: BaseException) -> str:
    """Triton wraps an error once for each jit function on the way: the outermost has the line, the innermost why."""
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    outer, inner = str(error).strip(), str(cause).strip()
    return (outer if inner in outer else f"{outer}\n{inner}")[-2000:]
