"""What kind of work a call is, and how many trips through memory it costs when Inductor compiles it."""

import re
from dataclasses import dataclass
from math import prod

import torch

from torch_kband.backend.meaning import Meaning
from torch_kband.region.graph import PRODUCTS, Region, Step
from torch_kband.region.stored import is_functional

WORTHWHILE = 3.0  # passes in a row, from which one kernel for them all may beat Inductor's
SMALL_MATRIX = 128  # rows or columns; such matrices stay on chip between products

_ORDERING = frozenset(
    {"sort", "topk", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin", "logcumsumexp", "_cdist_forward"}
)
_SCATTERS = frozenset({"scatter", "scatter_add", "scatter_reduce", "index_add", "index_put", "index_reduce", "histc"})
_GATHERS = frozenset({"index", "index_select", "gather", "embedding", "take", "searchsorted", "bucketize"})
_REDUCTIONS = frozenset(
    {"sum", "nansum", "mean", "prod", "amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "any", "all"}
    | {"var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "logsumexp", "count_nonzero"}
    | {"cumsum", "cumprod", "_softmax", "_log_softmax", "native_layer_norm", "_fused_rms_norm", "native_group_norm"}
)
# A vendor's library does these well; or the result is not a function of the operands' values.
_LEFT_ALONE = re.compile(
    r"conv(olution|_|\d)|cudnn|miopen|mkldnn|attention|transformer|rnn|lstm|gru|fft|_mm|addmv|addbmm|trilinear|"
    r"embedding_bag|linalg_(?!vector_norm|cross)|cholesky|triangular_solve|ormqr|geqrf|empty|as_strided"
    # The gate cannot tell which operands these refuse, and on a GPU a refusal ends the process.
    r"|unpool|margin_loss|ctc_loss|binary_cross_entropy$|segment_reduce|repeat_interleave|_backward|masked_index"
)


@dataclass(frozen=True)
class Work:
    passes: float = 0.0
    along: tuple[int, int] | None = None  # a reduction's extent, and the elements that lie between two of its terms
    is_product: bool = False
    is_large_product: bool = False  # cuBLAS is as good as any kernel, unless the result need not be stored

    @property
    def is_fusable(self) -> bool:
        """Whether Inductor can make it part of a kernel with its neighbours."""
        return self.passes <= 1 and not self.is_product


def work_of(meaning: Meaning) -> Work | None:
    """None for a call that no region may hold."""
    if not (meaning.is_exact and meaning.trace):
        return None
    region = meaning.trace.region
    if region.has_empty_tensor or any(spec.dtype.is_complex or spec.dtype == torch.float64 for spec in region.specs):
        return None
    if any(_LEFT_ALONE.search(step.name) or not is_functional(step.name, step.overload) for step in region.steps):
        return None
    if any((step.name, step.overload) == ("view", "dtype") for step in region.steps):
        return None  # the gate's truth is in float64, whose bits are others
    works = [_of_step(step, region) for step in region.steps]
    return max(works, key=lambda work: (work.is_large_product, work.passes), default=Work())


def _of_step(step: Step, region: Region) -> Work:
    operands = [region.specs[ref.number] for ref in step.refs()]
    if step.name in PRODUCTS:
        left, right = operands[-2:]
        if left.shape[-1] == 1:  # nothing is summed
            return Work()
        is_batched = len(left.shape) == 3 and left.shape[0] > 1 and 0 not in (left.strides[0], right.strides[0])
        sizes = (*left.shape[1:], right.shape[-1])
        is_small = is_batched and (max(sizes) <= SMALL_MATRIX or min(sizes) == 1)
        return Work(2 if is_small else 1, is_product=True, is_large_product=not is_small)
    if step.name in _ORDERING:
        return Work(WORTHWHILE)
    if step.name in _SCATTERS:
        return Work(2)
    if step.name in _GATHERS:
        return Work(1 if prod(step.results[0].shape) >= prod(operands[0].shape) else 0)
    if step.name in _REDUCTIONS and step.results[0].shape and operands[0].shape:
        shape, named = operands[0].shape, dict(step.arguments)
        dims = named.get("dim")
        if dims is None or dims == ():
            dims = tuple(range(-len(named.get("normalized_shape", shape)), 0))
        dims = [dim % len(shape) for dim in (dims if isinstance(dims, tuple) else (dims,))]
        extent = prod(shape[dim] for dim in dims)
        return Work(1, (extent, prod(shape[max(dims) + 1 :]))) if extent > 1 else Work()
    return Work()
