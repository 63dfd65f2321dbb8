"""Liger's fused linear cross-entropy, the expert of `linear_cross_entropy`."""

from collections.abc import Callable

from torch import Tensor

NAME, WORKLOAD = "liger_fused_linear_ce", "linear_cross_entropy"


def bind(tokens: Tensor, w_vocabulary: Tensor, targets: Tensor) -> Callable[[], Tensor]:
    # Its wrappers in `liger_kernel.transformers` would tie the benchmark to some versions of transformers.
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Fused

    # An autograd function takes no keywords: bias, class weights, ignored index, z-loss, smoothing, reduction.
    return lambda: Fused.apply(tokens, w_vocabulary, targets, None, None, -100, 0.0, 0.0, "none")[0]
