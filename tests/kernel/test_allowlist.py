import pytest
import torch

from torch_kband.kernel import vocabulary
from torch_kband.kernel.allowlist import check_source
from torch_kband.kernel.compiler import GPUTarget, compile_kernel
from torch_kband.kernel.errors import KernelError
from torch_kband.kernel.plan import Kernel, Launch
from torch_kband.kernel.runner import Runner
from torch_kband.kernel.source import load_function
from torch_kband.region.trace import trace_region

HEAD = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
ASSEMBLY = 'x = tl.inline_asm_elementwise({!r}, "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1)'


def source(body="pass", top=""):
    lines = ["i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]", "x = tl.load(a + i)"]
    lines += [*body.split("\n"), "tl.store(out + i, x)"]
    return f"{HEAD}{top}\n@triton.jit\ndef f(a, out):\n" + "".join(f"    {line}\n" for line in lines)


def kernel(text):
    return Kernel(text, (Launch("f", ("1",), ("in0", "out0")),))


ADD = "@triton.jit\ndef add(a, b, SCALE: tl.constexpr = 1):\n    return (a + b) * SCALE\n"
ALLOWED = [
    ("x = tl.sort(x, descending=True)", lambda x: x.sort(descending=True).values),
    ("x += tl.sum(tl.topk(x, 4), 1)[:, None]", lambda x: x + x.topk(4).values.sum(1, keepdim=True)),
    ("x = tl.gather(x, 15 - i % 16, 1)", lambda x: x.flip(1)),
    ("p, q = tl.split(x.reshape(16, 8, 2))\nx = tl.join(q, p).reshape(16, 16)", lambda x: x[:, torch.arange(16) ^ 1]),
    ("x = add(x.T, tl.math.exp2(x)).to(out.dtype.element_ty)", lambda x: x.T + x.exp2()),
    ("x = tl.extra.cuda.libdevice.tanh(x) * HALF", lambda x: x.tanh() / 2),
    ("tl.device_assert(x == x)\nx *= x.dtype.itemsize * i.dtype.is_int32()", lambda x: 4 * x),
    ("x += tl.argmax(x, 1)[:, None]", lambda x: x + x.argmax(1, keepdim=True)),
    ("N: tl.constexpr = x.shape[0]\nfor _ in tl.range(0, N, 8, warp_specialize=False):\n    x += x", lambda x: 4 * x),
    ("x = tl.make_tensor_descriptor(a, [16, 16], [16, 1], [16, 16]).load([0, 0]) + x", lambda x: 2 * x),
]


@pytest.mark.parametrize(("body", "expected"), ALLOWED)
def test_tritons_language_is_allowed_and_interpreted(body, expected):
    x = torch.randn(16, 16)
    text = source(body, f"import torch, math\nHALF = tl.constexpr(1 / 2)\n{ADD}")
    torch.testing.assert_close(Runner(kernel(text), trace_region(torch.neg, [x]), "cpu")(x)[0], expected(x))
    assert "torch" not in load_function(text, "f").__globals__


@pytest.mark.parametrize(
    "text",
    [
        "tanh.approx.f32 $0, $1;",
        "{\n.reg .b32 t<2>;\n.reg .pred p;\nmov.b32 t0, $1;\nsetp.gt.f32 p, t0, 0f00000000;\n@!p neg.f32 t0, t0;\n"
        "shfl.sync.bfly.b32 $0, t0, 1, 0x1f, -1;\n}",
    ],
)
def test_register_assembly_compiles(text):
    region = trace_region(torch.neg, [torch.zeros(16, 16)])
    [compiled] = compile_kernel(kernel(source(ASSEMBLY.format(text))), region, GPUTarget("cuda", 90, 32))
    assert "tanh.approx" in compiled.ptx or "shfl.sync.bfly" in compiled.ptx


def test_every_listed_member_exists():
    import triton

    # Newer versions of Triton have no block pointers.
    for name in vocabulary.MEMBERS - {"triton.language.advance", "triton.language.make_block_ptr"}:
        value = triton
        for part in name.split(".")[1:]:
            value = getattr(value, part)
        assert not isinstance(value, type(triton))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (source(top="import os"), "the only imports"),
        (source(top="from triton.language import core"), "the only imports"),
        (source(top="from triton.language import *"), "the only imports"),
        (source(top="print(1)"), "top level"),
        (source(top="class A: pass"), "top level"),
        (source(top="A = tl.constexpr(len('a'))"), "literal"),
        (source(top="A = tl.constexpr('a' * 99)"), "literal"),
        (source(top="tl = tl.constexpr(1)"), "reserved"),
        (source(top="def g(): pass"), "@triton.jit"),
        (source(top="@triton.autotune([], [])\n@triton.jit\ndef g(): pass"), "tune"),
        (source(top="@triton.jit(repr=print)\ndef g(): pass"), "one decorator"),
        (source(top="@triton.jit\ndef g(a=print(1)): pass"), "literal"),
        (source(top="@triton.jit\ndef g(a: print(1)): pass"), "annotate"),
        (source(top="@triton.jit\ndef g() -> print(1): pass"), "annotate"),
        (source(top="@triton.jit\ndef float(a): pass"), "taken"),
        (source(top="@triton.jit\ndef \\\n g(): pass"), "on one line"),
        (source(top="# page\x0cbreak"), "control character"),
        (source("import os"), "Import is not allowed"),
        (source("y = lambda: 1"), "Lambda"),
        (source("def g(): pass"), "FunctionDef"),
        (source("(y := 1)"), "NamedExpr"),
        (source("y = tl"), "module is no value"),
        (source("y = tl.math"), "not in the allowed part"),
        (source("y = tl.core.builtins"), "not in the allowed part"),
        (source("y = libdevice.core()"), "not in the allowed part"),
        (source("y = tl.load.__globals__"), "not in the allowed part"),
        (source("y = x.__class__"), "attribute __class__"),
        (source("y = x.handle"), "attribute handle"),
        (source("y = '{}'.format(x)"), "attribute format"),
        (source("x.dtype = 1"), "only variables"),
        (source("y = open('notes.txt')"), "only builtins"),
        (source("y = [np for np in (1, 2)]\nz = np"), "only builtins"),
        (source("if False:\n    getattr = 1"), "reserved"),
        (source("for tl in range(2): pass"), "reserved"),
        (source("y = tl.exp(x, _semantic=x)"), "public parameters"),
        (source("y = math.pi", "import math"), "write the number"),
        (source("y = tl.math.tanh(x)"), "libdevice.tanh"),
        (source("y = tl.inline_asm_elementwise"), "called directly"),
        (source("y = tl.inline_asm_elementwise('mov' + 'x', '=r')"), "literal strings"),
        (source(ASSEMBLY.format("ld.global.f32 $0, [$1];")), "assembly"),
        (source(ASSEMBLY.format("mov.b32 $0, $1; exit;")), "assembly"),
        (source(ASSEMBLY.format("mov.b32 $0, %clock;")), "assembly"),
        (source(ASSEMBLY.format("again: bra again;")), "assembly"),
        (source(ASSEMBLY.format("a" * 150_000)), "assembly"),  # minutes for a pattern that backtracks
        (source("y = " + "+".join("x" * 200)), "nested more than"),
    ],
    ids=lambda text: text[-20:] if len(text) < 40 else "",
)
def test_refusals_come_before_anything_runs(text, message, capsys):
    with pytest.raises(KernelError, match=rf"^line \d+.*{message}"):
        load_function(text, "f")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("text", ["#" * 300_000, "(" * 5000, "x = " + "-" * 50_000 + "1", "\0"], ids=range(4))
def test_absurd_texts(text):
    with pytest.raises(KernelError):
        check_source(text)
