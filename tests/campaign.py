"""Generated programs through `torch.compile`, against float64 eager: `python -m tests.campaign --programs 2000`.

A region gets one of its first guesses without the gate, so that the gate hides no fault of the compiler. A result is
off if its error exceeds both the tests' tolerance and four times eager's. The gate then has to refuse that kernel.
A gradient of few elements is first compared again, by the same rule, over more draws of cotangents.
"""

import argparse
import math
import multiprocessing
import os
import random
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.reference import in_float64
from tests.checks import TOLERANCE
from tests.random_formulas import random_formula
from tests.random_recurrences import random_recurrence
from tests.tiled.generator import Layer
from torch_kband import op
from torch_kband.backend import pipeline
from torch_kband.backend.report import Cause, Kept
from torch_kband.formula.errors import Unsupported
from torch_kband.kernel.allowlist import check_source
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.runner import Runner
from torch_kband.lower.card import card_of
from torch_kband.lower.derive import derive
from torch_kband.measure.client import Gate

KINDS = ("formula", "loop", "layer")
_TOO_LARGE = ("needs too much", "characters, and the limit is")  # a search then takes another guess
FAULTS = ("wrong", "crashed")
_SAMPLE = 64  # elements; among fewer, eager's error or the truth itself can be small by chance


def _moved(x, device):
    """With its strides and its offset."""
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def program(seed, dtype, device):
    """The function, what is compiled of it, its inputs, and whether it needs autocast."""
    kind, own = KINDS[seed % 3], 100_000 + seed // 3
    if kind == "layer":
        layer = Layer(own, dtype)
        return layer.function, layer.function, [_moved(x, device) for x in layer.inputs], False
    if kind == "loop":
        function, inputs, _ = random_recurrence(own, device)
        return function, op(function), [x.to(dtype) for x in inputs], False
    function, inputs = random_formula(own, device)
    return function, function, [*(x.to(dtype) for x in inputs[:3]), *inputs[3:]], dtype != torch.float32


def results(function, inputs, trains, draw):
    leaves = [x.detach().requires_grad_(trains and x.is_floating_point() and x.itemsize > 1) for x in inputs]
    outputs, generator = tree_leaves(function(*leaves)), torch.Generator().manual_seed(draw)
    # Small multiples of a quarter, which every dtype holds.
    seeds = [torch.randint(-8, 9, y.shape, generator=generator).to(y) / 4 for y in outputs]
    pairs = [(y, seed) for y, seed in zip(outputs, seeds) if y.requires_grad]
    wanted = [x for x in leaves if x.requires_grad]
    gradients = ()
    if pairs:
        gradients = torch.autograd.grad([y for y, _ in pairs], wanted, [x for _, x in pairs], materialize_grads=True)
    return [x.detach().double() for x in (*outputs, *gradients)]


def is_off(ours, eager, truth, dtype):
    known = truth.isfinite() & eager.isfinite()
    error, eagers = ((x - truth)[known].norm() for x in (ours, eager))
    return not error <= max(TOLERANCE[dtype] * truth[known].norm(), 4 * eagers)


def is_off_over_draws(compared, number, dtype):
    """`compared(draw)` gives ours, eager's and the truth for each result. Only gradients differ between draws."""
    count = math.ceil(_SAMPLE / compared(0)[number][0].numel())
    return is_off(*map(torch.stack, zip(*(compared(draw)[number] for draw in range(count)))), dtype)


def outcome(seed, dtype, device):
    """Its word, and the lowerings that ran."""
    used, rng = [], random.Random(-seed)

    def any_guess(request, report, note):
        try:
            if request.unlifted:
                raise Unsupported(request.unlifted)
            space = derive(request.region, card_of(request.device))
            kernel = space.build(schedule := rng.choice(space.starts()))
            check_source(kernel.source)
            Runner(kernel, request.region, request.device)
        except (Unsupported, KernelError) as error:
            if isinstance(error, KernelError) and not any(words in str(error) for words in _TOO_LARGE):
                raise
            raise Kept(Cause.NOT_LIFTED, str(error)) from None
        used.append((request.task(), kernel, schedule.lowering + " backward" * bool(request.region.gradient)))
        return kernel

    function, marked, inputs, autocast = program(seed, dtype, device)
    trains, context = rng.random() < 0.4, partial(torch.autocast, device, inputs[0].dtype, enabled=True)
    options = {"interpret": True, "fallback": "eager", "strict": True}
    torch._dynamo.reset()
    variant = torch.compile(marked, backend="kband", dynamic=False, options=options)
    plain, variant = (context()(x) if autocast else x for x in (function, variant))
    try:
        results(plain, inputs, trains, 0)
    except RuntimeError:
        if dtype == torch.float32:
            raise
        return outcome(seed, torch.float32, device)  # its fill does not fit 16 bits
    widened = [x.double() if x.is_floating_point() and x.itemsize > 1 else x for x in inputs]

    @cache
    def compared(draw):
        eager = results(plain, inputs, trains, draw)
        truth = results(lambda *xs: in_float64(function, xs), widened, trains, draw)
        with mock.patch.multiple(pipeline, resolve=any_guess, MIN_ELEMENTS=0, _takes_all_layers=lambda *_: True):
            return list(zip(results(variant, inputs, trains, draw), eager, truth, strict=True))

    first = compared(0)
    lowerings = [lowering for _, _, lowering in used]
    precision = max((task.region.precision for task, _, _ in used), key=TOLERANCE.get, default=torch.float32)
    off = [number for number, three in enumerate(first) if is_off(*three, precision)]
    if not off:
        return "right" if used else "right, without a kernel", lowerings
    if not any(is_off_over_draws(compared, number, precision) for number in off):
        return "right, over more cotangents", lowerings
    for task, kernel, _ in used:
        with Gate(task, workers=1) as gate:
            if gate.verdict(kernel).fault:
                return "off, and refused by the gate", lowerings
    return "wrong", lowerings


def run(seed, device):
    torch.set_num_threads(1)
    dtype = random.Random(seed).choice((torch.float32, torch.float32, torch.bfloat16, torch.float16))
    try:
        word, lowerings = outcome(seed, dtype, device)
    except Exception:
        word, lowerings = "crashed", []
        traceback.print_exc()
    print(f"seed {seed}, a {KINDS[seed % 3]} in {dtype}: {word} {lowerings}", flush=True)
    return word, lowerings


def main(argv=None):
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args(argv)
    seeds = range(options.first, options.first + options.programs)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        found = list(pool.map(partial(run, device=options.device), seeds))
    words = Counter(word for word, _ in found)
    print(dict(words), dict(Counter(x for _, lowerings in found for x in lowerings)), sep="\n")
    return any(words[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
