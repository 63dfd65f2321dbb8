import random
import re

import pytest
import torch

from tests.formulas import FORMULAS, draw_inputs
from torch_kband.kernel.binding import bind
from torch_kband.kernel.compiler import GPUTarget, compile_kernel
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.form import EXAMPLE, FORM
from torch_kband.kernel.plan import Buffer, Launch
from torch_kband.kernel.runner import Runner
from torch_kband.kernel.sizes import Layout, evaluate_size
from torch_kband.kernel.template import as_text, parse_template
from torch_kband.lower.pairwise_space import PairwiseSpace
from torch_kband.region.trace import trace_region

HEAD = """import triton
import triton.language as tl

@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr = 8):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n), mask=i < n)

def plan(x, y):
"""


def sums(x):
    return trace_region(lambda x: x.sum(1), [x])


REGION = sums(torch.zeros(5, 7))


def planned(body, head=HEAD):
    return parse_template(head + "".join(f"    {line}\n" for line in body.split("\n")), REGION)


def test_the_example_in_the_prompt_runs_with_every_knob_and_at_other_sizes(device):
    template = parse_template(re.search("```python\n(.*?)```", FORM, re.DOTALL)[1], REGION)
    assert template.knobs == {"ROWS": (16, 4, 64), "WARPS": (4, 8)}
    for rows, x in zip(template.knobs["ROWS"], (torch.randn(5, 7), torch.randn(33, 70).T, torch.randn(65, 1))):
        x = x.to(device)
        torch.testing.assert_close(Runner(template.kernel({"ROWS": rows}), sums(x), device)(x)[0], x.sum(1))
    with pytest.raises(KernelError, match="no knob ROWS with the choice 5"):
        template.kernel({"ROWS": 5})


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_editors_save_them(newline):
    assert parse_template("\ufeff" + EXAMPLE.replace("\n", newline), REGION) == parse_template(EXAMPLE, REGION)


def test_the_source_keeps_its_lines_and_constants_compile():
    top, function, plan = EXAMPLE.split("\n\n")
    function = function.replace("tile.to(tl.float32)", "tile * HALF * TWO")
    text = f"import torch\n{top}\nHALF: tl.constexpr = 1 / 2\nTWO = 2\n{plan}\n{function}\n"
    kernel, x = parse_template(text, REGION).kernel(), torch.randn(5, 7)
    assert "plan" not in kernel.source and "torch" not in kernel.source
    assert kernel.source.split("\n").index("@triton.jit") == text.split("\n").index("@triton.jit")
    torch.testing.assert_close(Runner(kernel, REGION, "cpu")(x)[0], x.sum(1))
    assert compile_kernel(kernel, REGION, GPUTarget("cuda", 90, 32))[0].threads == 128


@pytest.mark.parametrize(
    "body",
    [
        "copy[cdiv(x.shape[0], 8)](x, y, x.shape[0], 8)",
        '"""Doc."""\npass\nn, _ = x.shape\ngrid = (triton.cdiv(n, 8),)\ncopy[grid](x, y, n)\nreturn',
        "n = x.size(-2)\nassert n > 0\ncopy[lambda meta: (cdiv(n, meta['BLOCK']),)](x, n=n, out=y)\nreturn y",
        "n, *rest = x.size()\nB: int = tune([8, 16])\ncopy[[cdiv(n, B)]](x, y, *x.shape[:1], BLOCK=B, maxnreg=None)",
        "B = 1 << 2\nB *= 2\nif B == 2 ** 3:\n    copy[cdiv(x.shape[0], B),](x, y, x.size(0), num_warps=x.size(1) - 3)",
    ],
)
def test_spellings_of_one_launch(body):
    expected = Launch("copy", ("cdiv(in0.shape[0], 8)",), ("in0", "out0", "in0.shape[0]", "8"))
    assert planned(body).kernel().launches == (expected,)


@pytest.mark.parametrize(
    "call",
    [
        'empty((x.shape[0], 7), "float32")',
        "empty([x.shape[0], 7], tl.float32)",
        "torch.empty(x.shape[0], 7, dtype=torch.float, device=x.device)",
        "empty(x.shape[:-1] + (7,), dtype=x.dtype)",
    ],
)
def test_spellings_of_one_buffer(call):
    kernel = planned(f"in0 = {call}\nfor _ in range(2):\n    copy[1](x, in0, in0.numel(), True)").kernel()
    assert kernel.buffers == (Buffer("in0_", ("in0.shape[0]", "7"), "float32"),)
    assert [launch.arguments for launch in kernel.launches] == [
        ("in0", "in0_", "in0_.shape[0] * in0_.shape[1]", "1")
    ] * 2


def test_sizes_mean_what_python_means():
    generator = random.Random(0)
    forms = ["{} + {}", "{} - {}", "{} * {}", "{} // 3", "{} % 4", "-{}", "min({}, {})", "{} < {}", "{} if {} else {}"]
    forms += ["{} and {}", "{} or {}", "not {}", "{} ** 2"]

    def expression(depth):
        if not depth:
            return generator.choice(["a", "b", "2", "0"])
        return "(" + generator.choice(forms).format(*(expression(depth - 1) for _ in range(3))) + ")"

    for _ in range(100):
        text = expression(3)
        size = planned(f"a, b = x.shape\ncopy[1](x, y, {text})").kernel().launches[0].arguments[2]
        assert evaluate_size(size, {"in0": Layout((11, 3), (3, 1))}) == eval(text, {"a": 11, "b": 3})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "launches nothing"),
        ("n = x.shape[0]\nfor _ in range(400): n = -n", "nested more than 100 deep"),
        (f"for _ in range(900): n = max({'1, ' * 120})", "too much arithmetic"),
        ("copy[1](x, y)", "no argument for n"),
        ("copy[1](x, y, 1, 2, 3)", "5 arguments for the 4 parameters"),
        ("copy[1](x, y, 1, n=1)", "name each parameter of copy once"),
        ("copy[1](x, y, 1, num_ctas=2)", "the options are"),
        ("copy[1](x, y, 0.5)", "inside the jit function"),
        ("copy[1](x, y, x.shape[0] / 2)", "cdiv"),
        ("copy[1](x + 1, y, 1)", "offset pointers"),
        ("copy[1](x.view(-1), y, 1)", "views"),
        ("copy[1](x, y, x.shape[2])", "only 2 dimensions"),
        ("copy[1](x, y, x.shape)", r"write \* before"),
        ("copy[1](x, y, m)", "assign it first"),
        ("copy[1](x, y, 1 // 0)", "divides by zero"),
        ("copy[1](x, y, 9 ** 9 ** 9)", "cdiv"),
        ("copy[1](x, y, 1, num_warps=3)", "power of two"),
        ("copy[1, 70000](x, y, 1)", "a GPU takes at most"),
        ("copy[1](x, y, tune(1, 2))", "NAME = tune"),
        ("other[1](x)", "no @triton.jit function"),
        ("y.zero_()", "zeroing"),
        ("import os", "only assignments and launches"),
        ("z = torch.zeros(3)", "fill the buffer"),
        ("z = empty((3,), 'real')", "float32"),
        ("a, b, c = x.shape", "3 names for 2 values"),
        ("B = tune(x.shape[0])", "literal integers"),
        ("if x.shape[0] > 1:\n    pass", "a if condition else b"),
        ("\n".join(f"K{n} = tune(1, 2)" for n in range(9)), "at most 8 knobs"),
        ("for _ in range(33):\n    copy[1](x, y, 1)", "at most 32 launches"),
        ("for _ in range(33):\n    z = empty(1, 'int8')", "at most 32 buffers"),
        ("for _ in range(10 ** 15):\n    pass", "more than 1000 steps"),
        ("n = x.shape[0]" + "\nn = n + n" * 40, "more than 1000 characters"),
        ("n = 3" + "\nn = n * n" * 40, "63 bits"),
        ("n = x.shape" + "\nn = n + n" * 40, "values in a row"),
        ("n = " + "-" * 200 + "1", "nested more than"),
        ("n = (", "does not parse"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals_name_the_line_and_the_remedy(body, message):
    with pytest.raises(KernelError, match=rf"^line \d+.*{message}"):
        planned(body)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"exactly one `def plan\(in0, out0\):`"),
        (EXAMPLE.replace("plan(in0, out0)", "plan(in0)"), r"write `def plan\(in0, out0\):`"),
        ("import os\n" + EXAMPLE, "the only imports"),
        (EXAMPLE + "#" * 100_000, "the limit is 100000"),
    ],
    ids=["empty", "header", "import", "long"],
)
def test_bad_files(text, message):
    with pytest.raises(KernelError, match=message):
        parse_template(text, REGION)


def test_damaged_files_raise_only_kernel_errors():
    generator, refused = random.Random(0), 0
    words = re.findall(r"\w+|\s+|.", EXAMPLE)
    for _ in range(600):
        damaged = list(words)
        damaged[generator.randrange(len(words) // 2, len(words))] = generator.choice([*words, "None", "()", "'a'"])
        try:
            parse_template("".join(damaged), REGION)
        except KernelError:
            refused += 1
    assert 300 < refused < 600


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.slow
def test_derived_kernels_round_trip(name):
    function, _ = FORMULAS[name]
    region = trace_region(function, draw_inputs(function, dtype=torch.bfloat16))
    space = PairwiseSpace(region)
    for start in {(start.lowering, start.survey): start for start in space.starts()}.values():
        kernel = space.build(start)
        assert bind(parse_template(as_text(kernel, region), region).kernel(), region) == bind(kernel, region)
