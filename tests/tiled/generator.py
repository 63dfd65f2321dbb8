"""Seeded random matrix-product layers, written as source so that a failure can be read."""

import math
import random

import torch
import torch.nn.functional as F

SIZES = (1, 2, 5, 16, 17, 24, 32, 32, 40, 48, 64)
ACTIVATIONS = ("F.gelu({})", "F.silu({})", "{}.tanh()", "{}.sigmoid()", "{}.relu()", "{}.square()", "({} * 0.5)")
REDUCTIONS = ("sum", "mean", "amax", "amin", "logsumexp")
LAYOUTS = ("plain", "plain", "plain", "permuted", "sliced", "unaligned", "stepped", "expanded")


def laid_out(values, layout, rng):
    """The gaps hold NaN, or an integer that is no index."""
    shape, order = list(values.shape), list(range(values.dim()))
    if layout == "expanded" and shape:
        return values.narrow(rng.choice(order), 0, 1).clone().expand(shape)
    if layout == "permuted":
        rng.shuffle(order)
    strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
    for dim in reversed(order):
        strides[dim], step = step, step * (shape[dim] + (rng.choice((0, 3, 16)) if layout == "sliced" else 0))
    memory = torch.full((step + 4096,), math.nan if values.is_floating_point() else 127).to(values.dtype)
    return memory.as_strided(shape, strides, int(layout == "unaligned")).copy_(values)


class Layer:
    """`function(*inputs)`, from `source`. With `long`, one of its sizes is large enough for splits and slabs."""

    def __init__(self, seed, dtype=None, long=False):
        self.rng = rng = random.Random(seed)
        self.generator, self.inputs, self.lines, self.values = torch.Generator().manual_seed(seed), [], [], {}
        self.dtype = dtype or rng.choice((torch.float32, torch.bfloat16, torch.float16))
        sizes = [rng.choice((4, 16, 32))] * 3 if rng.random() < 0.2 else rng.choices(SIZES, k=3)
        batch = [sizes[0] if sizes[0] < 5 else rng.choice((1, 2, 3)) for _ in range(rng.choice((0, 0, 1, 1, 2)))]
        if long:
            axis = rng.randrange(3)
            sizes[axis] = rng.choice((512, 1024) if axis == 1 else (300, 512, 530))
        rows, terms, columns = sizes
        x = self.prologue(self.tensor(*([] if rng.random() < 0.05 else [*batch, rows]), terms))
        y = self.combined(x, self.product(x, columns))
        for _ in range(rng.choice((0, 1, 1, 2, 3))):
            y = self.epilogue(y)
        results = [self.ending(y) for _ in range(rng.choice((1, 1, 1, 2)))]
        names = ", ".join(f"a{n}" for n in range(len(self.inputs)))
        self.source = "\n    ".join(
            [f"def layer({names}):", *self.lines, f"return {', '.join(dict.fromkeys(results))}"]
        )
        exec(self.source, scope := {"torch": torch, "F": F})
        self.function = scope["layer"]

    def __str__(self):
        inputs = (f"a{n}: {x.dtype} {[*x.shape]} {x.stride()} +{x.storage_offset()}" for n, x in enumerate(self.inputs))
        return "\n".join([self.source, *inputs])

    def shape(self, name):
        return [*self.values[name].shape]

    def given(self, values):
        self.inputs.append(laid_out(values, self.rng.choice(LAYOUTS), self.rng))
        self.values[name := f"a{len(self.inputs) - 1}"] = self.inputs[-1]
        return name

    def tensor(self, *shape, scale=1.0, dtype=None):
        return self.given((torch.randn(shape, generator=self.generator) * scale).to(dtype or self.dtype))

    def integers(self, low, high, shape, dtype=torch.int64):
        return self.given(torch.randint(low, high, shape, generator=self.generator, dtype=dtype))

    def beside(self, y):
        """A tensor that broadcasts to it."""
        shape = [self.rng.choice((1, size, size)) for size in self.shape(y)]
        return self.tensor(*shape[self.rng.randint(0, len(shape)) // 2 :])

    def let(self, *options):
        """One of the expressions. Those that are functions make their inputs only when they are chosen."""
        text = self.rng.choice(options)
        text, name = text() if callable(text) else text, f"v{len(self.lines)}"
        self.values[name] = eval(text, {"torch": torch, "F": F, **self.values})
        self.lines.append(f"{name} = {text}")
        return name

    def prologue(self, x):
        if self.rng.random() < 0.6:
            return x
        return self.let(
            self.rng.choice(ACTIVATIONS).format(x),
            lambda: f"{x} * {self.beside(x)}",
            lambda: f"{x} + {self.beside(x)}",
            f"F.rms_norm({x}, {x}.shape[-1:], eps=1e-3)",
            f"F.normalize({x}, dim=-1)",
            f"{x} - {x}.mean(-1, keepdim=True) / 2",
            f"{x}.flip(-1)",
            f"F.pad({x}, (1, 2))",
            lambda: f"torch.cat([{x}, {self.tensor(*self.shape(x)[:-1], self.rng.choice((3, 16)))}], -1)",
        )

    def weight(self, columns, terms):
        rng = self.rng
        if rng.random() < 0.7:
            return self.tensor(columns, terms, scale=terms**-0.5)
        count = rng.choice([n for n in (1, 2, 4, 8) if terms % n == 0])
        dtype = torch.int32 if count == 8 else rng.choice((torch.uint8, torch.int8))
        limits, bits = torch.iinfo(dtype), 8 * dtype.itemsize // count
        if count == 1 and rng.random() < 0.4:
            w, bits = self.tensor(columns, terms, dtype=rng.choice((torch.float8_e4m3fn, torch.float8_e5m2))), 0
        else:
            w = self.integers(limits.min, limits.max + 1, (columns, terms // count), dtype)
        if count > 1:
            fields = [f"({w} >> {bits * n}) & {2**bits - 1}" for n in range(count)][:: rng.choice((1, -1))]
            w = self.let(f"torch.stack([{', '.join(fields)}], -1).flatten(1)", f"torch.cat([{', '.join(fields)}], 1)")
        w = self.let(f"{w}.to({self.dtype})", f"{w}.to({self.dtype}) - {2**bits // 2}")
        group = rng.choice([n for n in (8, 16, 32, 128, terms) if terms % n == 0])
        scales = self.tensor(columns, terms // group, scale=terms**-0.5 / 2**bits)
        return self.let(
            f"{w} * {scales}.repeat_interleave({group}, 1)",
            f"({w}.unflatten(1, (-1, {group})) * {scales}[..., None]).flatten(1)",
        )

    def product(self, x, columns):
        *outer, terms = self.shape(x)
        options = [
            lambda: f"F.linear({x}, {self.weight(columns, terms)})",
            lambda: f"F.linear({x}, {self.weight(columns, terms)}, {self.tensor(columns)})",
            lambda: f"{x} @ {self.weight(columns, terms)}.T",
            lambda: f"torch.einsum('...k,nk->...n', {x}, {self.weight(columns, terms)})",
            lambda: f"{x} @ {self.tensor(*outer[:-1], terms, columns, scale=terms**-0.5)}",
        ]
        if outer:
            options.append(lambda: f"({self.weight(columns, terms)} @ {x}.mT).mT")
        if outer and outer[-1] <= 64:
            options.append(f"{x} @ {x}.mT / {terms}")
        return self.let(*options)

    def combined(self, x, y):
        rng, columns = self.rng, self.shape(y)[-1]
        match rng.choice(("alone", "alone", "alone", "gated", "adapter", "chain")):
            case "gated":
                other = self.let(lambda: f"F.linear({x}, {self.weight(columns, self.shape(x)[-1])})")
                return self.let(f"F.silu({y}) * {other}", f"{y} - 0.5 * {other}", f"torch.maximum({y}, {other})")
            case "adapter":
                low = self.let(f"F.linear({x}, {self.weight(rank := rng.choice((1, 4, 16)), self.shape(x)[-1])})")
                return self.let(f"{y} + F.linear({low}, {self.weight(columns, rank)}) * 2")
            case "chain":
                return self.product(y, rng.choice(SIZES))
        return y

    def epilogue(self, y):
        shape = self.shape(y)
        options = [
            *(self.rng.choice(ACTIVATIONS).format(y) for _ in range(3)),
            lambda: f"{y} * {self.beside(y)}",
            lambda: f"{y} + {self.beside(y)}",
            lambda: f"{y}.masked_fill({self.integers(0, 4, shape[-1:])} == 0, -2.0)",
            f"{y}.float()",
            f"{y}[..., {shape[-1] // 3}:]",
            f"{y}[..., ::2]",
        ]
        if len(shape) > 1:
            options += [f"{y}.mT", f"{y}.tril()", f"{y}.flatten(0, 1)", f"{y}.transpose(0, -1).contiguous()"]
        if shape[-1] % 2 == 0:
            options += [f"{y}.unflatten(-1, (2, -1))", f"{y}.chunk(2, -1)[0] * {y}.chunk(2, -1)[1].sigmoid()"]
        return self.let(*options)

    def ending(self, y):
        rng, shape = self.rng, self.shape(y)
        if rng.random() < 0.35:
            return self.let(f"{y} * 2")
        dim, reduction = rng.randrange(len(shape)), rng.choice(REDUCTIONS)
        options = [
            f"{y}.{reduction}(-1)",
            f"{y}.{reduction}({dim}, keepdim={rng.random() < 0.5})",
            f"{y}.{reduction}({[*range(dim, len(shape))]})",
            f"{y}.{reduction}({dim}).square().mean()",
            f"{y}.square().sum()",
            f"{y}.softmax({dim})",
            f"F.layer_norm({y}, {shape[-1:]})" if shape[-1] > 2 else f"{y}.norm(dim=-1, keepdim=True)",
            lambda: f"{y}.log_softmax(-1).gather(-1, {self.integers(0, shape[-1], [*shape[:-1], rng.choice((1, 3))])})",
            lambda: (
                f"F.cross_entropy({y}.reshape(-1, {shape[-1]}), {self.integers(0, shape[-1], [math.prod(shape[:-1])])},"
                f" ignore_index={rng.choice((1, -100))}, reduction='{rng.choice(('none', 'sum', 'mean'))}')"
            ),
        ]
        if len(shape) > 1:
            options.append(f"{y}.diagonal(0, -2, -1) * 2")
        return self.let(*options)
