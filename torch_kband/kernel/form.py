"""The kernel file's form, as a model is told it."""

from torch_kband.kernel.plan_values import MOST_BUFFERS
from torch_kband.kernel.planning import MOST_LAUNCHES
from torch_kband.kernel.template import MOST_CHOICES, MOST_KNOBS, MOST_TEXT_CHARACTERS
from torch_kband.kernel.vocabulary import BUILTINS, INSTRUCTIONS

EXAMPLE = """\
import triton
import triton.language as tl

@triton.jit
def row_sums(x, out, n, width, x_row, x_column, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    j = tl.arange(0, WIDTH)
    inside = (i[:, None] < n) & (j[None, :] < width)
    tile = tl.load(x + i[:, None] * x_row + j[None, :] * x_column, mask=inside, other=0.0)
    tl.store(out + i, tl.sum(tile.to(tl.float32), 1), mask=i < n)

def plan(in0, out0):
    ROWS = tune(16, 4, 64)
    WARPS = tune(4, 8)
    n, width = in0.shape
    row_sums[cdiv(n, ROWS)](in0, out0, n, width, *in0.stride(), ROWS, next_power_of_2(width), num_warps=WARPS)
"""

FORM = f"""\
A kernel is one Python file: imports, @triton.jit functions, and one `plan` function. For `in0.sum(1)`:

```python
{EXAMPLE}```

`plan` takes the inputs, then the outputs, which are already allocated. It is parsed, never run, and holds only:
- Knobs, `NAME = tune(default, other, ...)`: at most {MOST_KNOBS}, each with at most {MOST_CHOICES} literal integers. \
The search tries the other choices, so make knobs of tile sizes, warps and stages.
- Integer sizes: x.shape, x.stride(i), x.numel(), + - * // %, comparisons, `a if c else b`, cdiv, min, max, \
next_power_of_2. Read lengths and strides from the tensors: other lengths may be checked too.
- Scratch, `name = empty((rows, columns), "float32")`: contiguous, at most {MOST_BUFFERS}.
- Launches, `function[grid](arguments, num_warps=4, num_stages=3, maxnreg=168)`: at most {MOST_LAUNCHES}, run in \
order. The options may be left out. A grid has 1 to 3 sizes, the last two at most 65535. Arguments are whole tensors, \
integers and booleans: write floats, strings and dtypes inside the jit function. Sizes may be passed as tl.constexpr.
There are no torch calls, views, host code, autotune or heuristics. Outputs and scratch start as garbage, so zero them \
in a launch of their own before atomics. Write every output element, never write an input, and stay in bounds.

Outside `plan`, in at most {MOST_TEXT_CHARACTERS} characters:
- The only imports are triton, triton.language as tl, and `from triton.language.extra import libdevice`. The only \
globals are `NAME = tl.constexpr(literal)`.
- Jit functions may call each other and use tl's public functions and dtypes (also dot_scaled, atomics, sort, topk, \
gather, join, split, associative_scan, tl.range and make_tensor_descriptor), tl.math, libdevice, tensor methods, and \
the builtins {", ".join(sorted(BUILTINS))}. No math, torch, printing, random numbers, lambda, nested def, break, \
continue, or attribute that starts with an underscore.
- tl.inline_asm_elementwise takes a literal string without comments, of .reg and these register instructions: \
{" ".join(sorted(INSTRUCTIONS))}.
"""
