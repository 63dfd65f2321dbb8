import inspect
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.region.loops import SPELLINGS, affine, random_loop, random_writes, scan, times
from torch_kband.lift.recurrence import lift_recurrence
from torch_kband.region.graph import TensorSpec
from torch_kband.region.rolling import recorder, roll, rolled
from torch_kband.region.run import run
from torch_kband.region.trace import Untraceable

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/workloads/recurrence.py"))
WORKLOADS = {name: fn for name, fn in WORKLOADS.items() if inspect.isfunction(fn) and not name.startswith("_")}


def inputs(length, dtype=torch.float32):
    generator = torch.Generator().manual_seed(length)
    x, a, w = (torch.rand(shape, generator=generator) for shape in [(3, length, 5), (3, length, 5), 5])
    return [(x - 0.5).to(dtype), a.to(dtype), w.to(dtype)]


def described(tensors, device="cpu"):
    return [TensorSpec.of(x) for x in tensors], [torch.device(device)] * len(tensors)


def checked(fn, tensors, **tolerances):
    region = rolled(fn, *described(tensors))
    expected = [x for x in tree_leaves(fn(*tensors)) if torch.is_tensor(x)]
    with torch.autocast("cpu", enabled=False):
        results = run(region, tensors)
    torch.testing.assert_close(results, expected, **(tolerances or {"rtol": 2e-6, "atol": 2e-6}))
    for spec, result, x in zip(region.output_specs, results, expected, strict=True):
        assert (spec.shape, spec.dtype) == (x.shape, x.dtype)
        strides = zip(x.shape, spec.strides, result.stride(), x.stride())
        assert all(said == got == wanted or size == 1 for size, said, got, wanted in strides)
    return region


def lengths(region):
    return [loop.length for loop in region.loops]


def plain(x, a, w):
    return scan(lambda h, t: affine(h, t, x, a, w), torch.zeros_like(x[:, 0]), times(x))


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_roll_exactly_and_lift(name):
    shapes = dict.fromkeys(("q", "k", "unit_k", "log_gates"), (2, 3, 11, 4)) | {"v": (2, 3, 11, 5), "bonus": (3, 4)}
    shapes |= {"log_gate": (2, 3, 11), "beta": (2, 3, 11), "x": (2, 11, 6), "step": (2, 11, 6), "log_a": (6, 4)}
    shapes |= {"b": (2, 11, 4), "c": (2, 11, 4), "rate": (6,)}
    names = inspect.signature(WORKLOADS[name]).parameters
    tensors = [(-torch.rand(shapes[x]) / 2).to(torch.bfloat16 if x in "qkvx" else torch.float32) for x in names]
    region = checked(WORKLOADS[name], tensors, rtol=0, atol=0)
    assert lengths(region) == [11] and lift_recurrence(region).time.extent == 11


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    fn, lacking, joins = SPELLINGS[name]
    region = checked(fn, inputs(20))
    assert lengths(region) == [20 - steps for steps in lacking]
    assert joins or not {"cat", "stack"} & {step.name for step in region.steps}


def seeds(quick, count):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, count))]


@pytest.mark.parametrize("seed", seeds(5, 40))
def test_writes_through_views(seed):
    checked(random_writes(seed), inputs(6), rtol=0, atol=0)


def test_a_block_that_was_partly_overwritten_is_read_anew():
    def fn(x, a, w):
        out = x.clone()
        out[:, 1:5] = a[:, :4]
        out[:, 2] = w
        return out[:, 1:5] * 2, out[:, 3:3] * 2

    checked(fn, inputs(9))


@pytest.mark.parametrize("seed", seeds(12, 150))
def test_random_loops_are_never_misread(seed):
    fn, length = random_loop(seed)
    checked(fn, inputs(length), rtol=1e-5, atol=1e-5)


def test_short_loops_stay_unrolled():
    assert [lengths(checked(plain, inputs(length))) for length in (1, 7, 8)] == [[], [], [8]]


def test_a_body_knows_neither_length_nor_strides_nor_spelling():
    def respelled(x, a, w):
        state, out = 0, torch.empty_like(x)
        for t, (u, gate) in enumerate(zip(x.unbind(1), a.unbind(1))):
            out[:, t] = state = gate * state + u
        return out

    strided = [x.mT.contiguous().mT if x.dim() > 1 else x for x in inputs(9)]
    regions = [checked(plain, inputs(9)), checked(respelled, inputs(9)), checked(plain, inputs(50))]
    assert regions[0].key == regions[1].key
    assert len({region.loops[0].body.key for region in (*regions, checked(plain, strided))}) == 1


@pytest.mark.parametrize("reset", [torch.zeros_like, lambda h: h * 0, lambda h: h.clone().zero_()])
def test_a_reset_every_64_steps_gives_a_loop_for_each_stretch(reset):
    def fn(x, a, w):
        return scan(lambda h, t: affine(h if t % 64 else reset(h), t, x, a, w), x[:, 0], times(x))

    assert lengths(checked(fn, inputs(200))) == [64, 64, 64, 8]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h, t, x: h * 0.5 + x[:, t * t % 53], "differs at step 2: it reads another"),
        (lambda h, t, x: torch.rsub(h, x[:, t], alpha=1 / (t + 1)), "aten.rsub takes the number"),
        (lambda h, t, x: h + x[:, : t + 1].sum(1), "differs at step 2: aten.sum has other shapes"),
    ],
)
def test_a_stretch_that_stays_unrolled_says_where_it_differs(step, reason):
    def fn(x, a, w):
        return scan(lambda h, t: step(h, t, x), x[:, 0], times(x))

    result = roll(fn, *described(inputs(53)))
    [unrolled] = result.unrolled
    assert reason in unrolled.reason and unrolled.mark[0] == __file__ and not checked(fn, inputs(53)).loops


def test_a_loop_knows_its_line():
    assert roll(plain, *described(inputs(9))).marks == (
        (affine.__code__.co_filename, affine.__code__.co_firstlineno + 1),
    )


def swallowing(x, a, w):
    try:
        return x * x.sum().item()
    except Exception:
        return x


OUTSIDE = torch.ones(5)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, a, w: x if x.sum() > 0 else a, "depend on the data"),
        (lambda x, a, w: x[x > 0], "depend on the data"),
        (lambda x, a, w: x * w.tolist()[0], "depend on the data"),
        (lambda x, a, w: x.data_ptr(), "depend on the data"),
        (swallowing, "depend on the data"),
        (lambda x, a, w: x + torch.randn_like(x), "random"),
        (lambda x, a, w: x[:, 0].mul_(2), "writes to one of its inputs"),
        (lambda x, a, w: x.t_() if x.dim() < 3 else w.unsqueeze_(0), "one of its inputs"),
        (lambda x, a, w: x * OUTSIDE, "none of its inputs"),
        (lambda x, a, w: torch.ops.prims.sin(x), "outside ATen"),
        (lambda x, a, w: x.clone().as_strided((2,), (1,)), "how a tensor is stored"),
        (lambda x, a, w: torch.empty_strided((3, 5), (0, 1))[0].copy_(w), "overlap"),
        (lambda x, a, w: setattr(x * 2, "data", a), "assigns"),
        (lambda x, a, w: x[:, 9], "IndexError"),
    ],
)
def test_refusals(fn, reason):
    with pytest.raises(Untraceable, match=reason):
        rolled(fn, *described(inputs(9)))


def test_an_endless_loop_is_refused(monkeypatch):
    def endless(x, a, w):
        while True:
            x = x + a

    monkeypatch.setattr(recorder, "MAX_CALLS", 500)
    with pytest.raises(Untraceable, match="more than 500"):
        rolled(endless, *described(inputs(9)))


def test_results_share_memory_only_where_eager_does():
    def fn(x, a, w):
        y = x * 2
        return x.clone(), y, y.clone(), w.clone().expand(4, 5), (a + 1)[:, ::2]

    tensors = inputs(9)
    results = run(checked(fn, tensors), tensors)
    assert len({x.untyped_storage().data_ptr() for x in (*tensors, *results)}) == 8


def test_changing_numbers_keep_their_precision_beside_16_bits():
    def fn(x, a, w):
        return scan(lambda h, t: h * (1 - 0.9 ** (t + 1)) + x[:, t] / (t + 257), x[:, 0], times(x))

    assert lengths(checked(fn, inputs(600, torch.bfloat16), rtol=0, atol=0)) == [600]


def test_autocast_acts_as_in_eager():
    def fn(x, a, w):
        return scan(lambda h, t: (h @ w.diag() + x[:, t]).tanh(), x[:, 0], times(x))

    with torch.autocast("cpu"):
        assert checked(fn, inputs(9)).precision == torch.bfloat16


def test_the_function_sees_a_gpu_that_need_not_exist():
    def fn(x, a, w):
        assert x.is_cuda and x[:, 0].device == torch.device("cuda:0")
        h = torch.zeros(3, 5, device=x.device) + torch.tensor(2.0, device=x.device)
        return scan(lambda h, t: affine(h, t, x, a, w), h, times(x))

    for function in (fn, SPELLINGS["forced"][0]):
        assert lengths(rolled(function, *described(inputs(9), "cuda"))) == [9]


@pytest.mark.slow
def test_inside_a_backend_on_dynamos_nodes():
    found = []

    def backend(module, examples):
        found.append(rolled(torch.fx.Interpreter(module).run, *described(examples)))
        return lambda *tensors: run(found[0], tensors)

    fn, tensors = SPELLINGS["in_place"][0], inputs(9)
    with torch.inference_mode():
        torch.testing.assert_close(torch.compile(fn, backend=backend)(*tensors), fn(*tensors))
    assert lengths(found[0]) == [9]
