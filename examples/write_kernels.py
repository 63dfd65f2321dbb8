"""Rewrite examples/kernels with the compiler's first guess for three workloads: python -m examples.write_kernels"""

from pathlib import Path

from benchmarks import workloads
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.region.trace import trace_region

FOLDER = Path(__file__).with_name("kernels")
NAMES = ("scalar_gated", "forgetting", "stick_breaking")


def example_source(name: str) -> str:
    function = workloads.ATTENTION[name]
    space = PairwiseSpace(trace_region(function, workloads.make_inputs(function, device="meta")))
    source = space.build(space.starts()[0]).source
    return f"# Generated from `{name}` in benchmarks/workloads/attention.py.\n{source}"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in NAMES:
        (FOLDER / f"{name}.py").write_text(example_source(name))
