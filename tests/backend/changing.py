"""Calling a compiled function at changing sizes, with or without kernels."""

from dataclasses import dataclass, field

import torch

from tests.backend.training import assert_trains_like
from tests.checks import assert_matches
from torch_kband.region.run import run


@dataclass
class SizedStandIn:
    """Like a kernel with run-time sizes, it knows the function only through its family."""

    family: object
    served: list = field(default_factory=list)
    source = "stand-in"

    @property
    def kernel(self):
        return self

    @property
    def digest(self):
        return str(id(self))

    def runner(self, fallback):
        def call(*inputs):
            sizes = tuple(inputs[size.input].shape[size.dim] for size in self.family.free)
            if (region := self.family.at(sizes)) is None:
                return fallback(*inputs)
            self.served.append(sizes)
            assert [(x.shape, x.dtype) for x in inputs] == [(spec.shape, spec.dtype) for spec in region.inputs]
            with torch.autocast("cpu", enabled=False):
                return [spec.empty("cpu").copy_(x) for spec, x in zip(region.output_specs, run(region, inputs))]

        return call


def compiles():
    return sum(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())


def drawn(*shapes, trains=False):
    return [torch.rand(shape).requires_grad_(trains) for shape in shapes]


def marked(tensors, *dims):
    for tensor in tensors:
        for dim in dims:
            torch._dynamo.mark_dynamic(tensor, dim)
    return tensors


def assert_same(variant, function, inputs):
    if any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs):
        assert_trains_like(variant, function, inputs)
    else:
        assert_matches(variant(*inputs), function(*inputs))
