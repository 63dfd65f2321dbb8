"""Spellings of loops over x and a, both [batch, time, channels], and w, [channels]."""

import math
import random

import torch
from torch import zeros_like

SPELLINGS = {}


def spelling(*lengths, joins=False):
    """For each loop expected, the steps it lacks of the whole length. With `joins`, a cat or stack may stay."""

    def register(fn):
        SPELLINGS[fn.__name__] = (fn, list(lengths), joins)
        return fn

    return register


def scan(step, h, times, dim=1):
    ys = []
    for t in times:
        ys.append(h := step(h, t))
    return torch.stack(ys, dim)


def times(x):
    return range(x.shape[1])


def simple(name, step, first=lambda x, w: zeros_like(x[:, 0]), lengths=(0,), joins=False):
    def fn(x, a, w):
        return scan(lambda h, t: step(h, t, x, a, w), first(x, w), times(x))

    SPELLINGS[name] = (fn, list(lengths), joins)


def affine(h, t, x, a, w):
    return a[:, t] * h + x[:, t]


simple("index", affine)
simple("narrow", lambda h, t, x, a, w: h * a.narrow(1, t, 1).squeeze(1) + x[:, t : t + 1][:, 0])
simple("mirrored", lambda h, t, x, a, w: h * a[:, t] + x[:, t] * x[:, -1 - t])
simple("wraps_round", lambda h, t, x, a, w: h * a[:, t] + x[:, t - 1], joins=True)
simple("padded_past", lambda h, t, x, a, w: h * w + (x[:, t - 1] if t else zeros_like(h)), joins=True)
simple("invariant", lambda h, t, x, a, w: h * w.exp().sigmoid() + x[:, t] * torch.ones(5) + torch.arange(5))
simple("indexed_invariant", lambda h, t, x, a, w: h * (a * w)[:, t] + x[:, t])
simple("constants", lambda h, t, x, a, w: h * torch.tensor(0.5) + x[:, t] * torch.tensor([1.0, 2, 3, 4, 5]))
simple("several_results", lambda h, t, x, a, w: h.max(-1, keepdim=True).values * a[:, t] + x[:, t].sort().values)
simple("vector_product", lambda h, t, x, a, w: (w @ (h.T @ a[:, t])).tanh() + x[:, t])
simple("zero", affine, lambda x, w: 0)
simple("zero_on_the_left", lambda h, t, x, a, w: h * a[:, t] + x[:, t], lambda x, w: 0.0)
simple("zero_folded", lambda h, t, x, a, w: 0.9 * h + 0.1 * x[:, t], lambda x, w: 0)
simple("zero_sum", lambda h, t, x, a, w: h + x[:, t], lambda x, w: 0)
simple("one", lambda h, t, x, a, w: h * a[:, t], lambda x, w: 1.0)
simple("broadcast_start", lambda h, t, x, a, w: w * h + x[:, t], lambda x, w: w)
simple("narrow_start", affine, lambda x, w: x[:, 0].bfloat16())
simple("rounding_start", lambda h, t, x, a, w: h * 0.3 + x[:, t], lambda x, w: x[:, 0].bfloat16(), (1,), True)
simple("strided_start", lambda h, t, x, a, w: h.reshape(-1).sin().view(3, 5) + x[:, t], lambda x, w: x[:, 0])
simple("running_mean", lambda h, t, x, a, w: h + (x[:, t] - h) / (t + 1), lambda x, w: 0)
simple("reciprocal", lambda h, t, x, a, w: h * (1 - 0.01 * t) + x[:, t] * (1 / (t + 2)))
simple("fractions", lambda h, t, x, a, w: h * (t / (t + 1)) + x[:, t] * (1 - 1 / (t + 2)) + (t - 1) / (t + 2))
simple("bias_correction", lambda h, t, x, a, w: h * 0.99**t + x[:, t] / (1 - 0.9 ** (t + 1)))
simple("alternating", lambda h, t, x, a, w: h * a[:, t] + x[:, t] * (-1) ** t)
simple("scaled_by_time", lambda h, t, x, a, w: torch.add(h, x[:, t], alpha=0.1 * t + 2).clamp(-3, 0.5 * t))
simple("masked_by_time", lambda h, t, x, a, w: torch.where(torch.arange(5) * 4 > t, h + x[:, t], h))
simple("filled_by_time", lambda h, t, x, a, w: h * a[:, t] + torch.full_like(h, t / 7) + w.abs() ** (t / 9))
simple("special_first", lambda h, t, x, a, w: h * a[:, t] + x[:, t] if t else x[:, 0].exp(), lengths=(1,), joins=True)
simple("squares", lambda h, t, x, a, w: h * a[:, t] + x[:, t] * (t * t + 0.5) ** 0.5)
simple("forced", lambda h, t, x, a, w: h * (0.0 if t % 7 == 6 else 1.0) + x[:, t] * math.cos(t) * (t % 3 > 0))
simple("whole_numbers", lambda h, t, x, a, w: (h * (t * t % 5) + (9 * x[:, t]).int()) % 101, lambda x, w: x[:, 0].int())


@spelling(0)
def while_with_states(x, a, w):
    h, t, ys = x[:, 0], 0, []
    while t < x.shape[1]:
        h, t = h * a[:, t] + x[:, t], t + 1
        ys.append(h * w)
    return {"rows": torch.stack(ys, -1), "state": h, "last": ys[-1], "middle": ys[4]}


@spelling(0)
def iterated(x, a, w):
    h, ys = zeros_like(x[:, 0]), []
    for x_t, a_t in zip(x.transpose(0, 1), a.chunk(a.shape[1], 1)):
        ys.append((h := h * a_t.squeeze(1) + x_t)[None])
    return torch.cat(ys)


@spelling(0)
def reversed_list(x, a, w):
    h, ys = zeros_like(x[:, :1]), []
    for x_t, a_t in reversed(list(zip(x.split(1, 1), a.split([1] * a.shape[1], 1)))):
        ys.insert(0, h := h * a_t + x_t)
    return torch.cat(ys, 1)


@spelling(0)
def state_before(x, a, w):
    h, ys = x[:, 0] * w, []
    for t in times(x):
        ys.append(h.double())
        h = h * a[:, t] + x[:, t]
    return torch.stack(ys, 1), h


@spelling(0)
def growing(x, a, w):
    h, out = zeros_like(x[:, :1]), x.new_zeros(3, 0, 5)
    for t in times(x):
        out = torch.cat([out, h := h * a[:, t : t + 1] + x[:, t : t + 1]], 1)
    return out


@spelling(0)
def growing_backwards(x, a, w):
    h, out = zeros_like(x[:, :1]), None
    for t in reversed(times(x)):
        h = h * a[:, t : t + 1] + x[:, t : t + 1]
        out = h if out is None else torch.cat([h, out], 1)
    return out


@spelling(0, joins=True)
def growing_from_its_end(x, a, w):
    out = x[:, :2]
    for t in times(x):
        out = torch.cat([out, (out[:, -1] * a[:, t] + x[:, t])[:, None]], 1)
    return out


@spelling(0)
def blocks_into_a_buffer(x, a, w):
    h, out = x[:, :18], x.new_ones(3, 18 * x.shape[1], 5)
    for t in times(x):
        out[:, 18 * t : 18 * t + 18] += (h := h * a[:, t, None])
    return out


@spelling(0)
def in_place(x, a, w):
    h, out = x[:, 0].clone(), torch.empty_like(x)
    for t in reversed(times(x)):
        h.mul_(a[:, t])
        h += x[:, t]
        out[:, t : t + 1].copy_(h[:, None])
    return out, h


@spelling(0)
def accumulated(x, a, w):
    h, out = zeros_like(x[:, 0]), x * 2
    for t in times(x):
        torch.addcmul(x[:, t], h, a[:, t], out=h)
        out.transpose(0, 1)[t] += h
    return out


@spelling(0)
def aliased_rows(x, a, w):
    h, ys = zeros_like(x[:, 0]), []
    for t in times(x):
        ys.append(h.add_(x[:, t]))  # all are one tensor
    return sum(ys[:3])


@spelling(1, joins=True)
def read_back(x, a, w):
    out = x.clone()
    for t in times(x)[1:]:
        out[:, t] += a[:, t] * out[:, t - 1]
    return out


@spelling(0)
def read_back_zeros(x, a, w):
    out = zeros_like(x)
    for t in times(x):
        out[:, t] = a[:, t] * out[:, t - 1] + x[:, t]
    return out


@spelling(0, joins=True)
def with_the_start(x, a, w):
    out = x.new_zeros(3, x.shape[1] + 1, 5)
    for t in times(x):
        out[:, t + 1] = a[:, t] * out[:, t] + x[:, t]
    return out[:, 1:]


@spelling(1, joins=True)
def parts_of_rows(x, a, w):
    h, out = zeros_like(x[:, 0]), torch.empty_like(x)
    for t in times(x):
        h[:, 1:] = h[:, :-1].clone()
        h[:, 0] = x[:, t, 0]
        out[:, t, :2], out[:, t, 2:] = h[:, 3:], h[:, :3] * 2
    return out


@spelling(6, joins=True)
def read_back_window(x, a, w):
    out = x.clone()
    for t in times(x)[3:]:
        out[:, t] = (out[:, t - 3 : t] * a[:, :3]).mean(1) + x[:, t]
    return out


@spelling(2)
def window(x, a, w):
    return scan(lambda h, t: h * w + x[:, t - 2 : t + 1].sum(1), zeros_like(x[:, 0]), times(x)[2:])


@spelling(0)
def strides_and_blocks(x, a, w):
    x2 = x.repeat(1, 2, 1)
    return scan(lambda h, t: h * x2[:, 2 * t + 1] + x2[:, 2 * t : 2 * t + 2].sum(1), x[:, 0], times(x))


@spelling(0)
def second_order(x, a, w):
    older, old, ys = 0, 0, []
    for t in times(x):
        older, old = old, 0.5 * old - 0.25 * older + x[:, t]
        ys.append(old)
    return torch.stack(ys, 1), older, old


@spelling(0)
def swapped(x, a, w):
    p, q = x[:, 0], a[:, 0]
    for t in times(x):
        p, q = q * w, p + x[:, t]
    return p, q


@spelling(0)
def inner_loop(x, a, w):
    h, ys = zeros_like(x[:, 0]), []
    for t in times(x):
        for _ in range(9):
            h = h * 0.5 + a[:, t]
        ys.append(h := h.tanh())
    return torch.stack(ys, 1)


@spelling(0, joins=True)
def inner_loop_alone(x, a, w):
    h, ys = zeros_like(x[:, 0, 0]), []
    for t in times(x):
        for i in range(5):
            ys.append(h := h * w[i] + x[:, t, i])
    return torch.stack(ys, 1)


@spelling(0, 0)
def layers_through_lists(x, a, w):
    rows = x.unbind(1)
    for _ in range(2):
        h, below, rows = zeros_like(x[:, 0]), rows, []
        for row in below:
            rows.append(h := (h * w + row).tanh())
    return torch.stack(rows, 1)


@spelling(0, 0, 0)
def layers(x, a, w):
    for _ in range(3):
        x = scan(lambda h, t, x=x: affine(h, t, x, a, w), 0, times(x))
    return x


@spelling(0, 0)
def bidirectional(x, a, w):
    forward, backward = (scan(lambda h, t: affine(h, t, x, a, w), x[:, 0], ts) for ts in (times(x), times(x)[::-1]))
    return forward + backward.flip(1)


@spelling(1, joins=True)
def special_last(x, a, w):
    return scan(lambda h, t: h * a[:, t] + x[:, t] if t < x.shape[1] - 1 else h.exp(), x[:, 0], times(x))


@spelling(0)
def same_calls_around(x, a, w):
    h = x[:, 1] + a[:, 2]
    for t in times(x):
        h = h * a[:, t] + x[:, t]
    return h


@spelling(0, joins=True)
def joined_into_a_buffer(x, a, w):
    h, ys = x[:, 0], []
    for t in times(x):
        ys.append(h := affine(h, t, x, a, w))
    return torch.stack(ys, -2, out=torch.empty_like(x)), torch.cat(ys, -1, out=x.new_empty(3, x[0].numel()))


@spelling(joins=True)
def rows_as_bits(x, a, w):
    return torch.stack([x[:, t].view(torch.int32) for t in times(x)]).float()


@spelling(0)
@torch.inference_mode()
def copies_in_inference_mode(x, a, w):
    h, ys = x[:, 0] * 1, []
    for t in times(x):
        ys.append(h.T.contiguous())
        h.mul_(a[:, t]).add_(x[:, t])
    return torch.stack(ys)


def random_loop(seed):
    """A function, and its length. About half have one or two steps that differ in a small way."""
    rng = random.Random(seed)
    length = rng.choice([7, 8, 9, 16, 23, 40, 70])
    order = range(length)[:: rng.choice([1, 1, -1])]
    read = rng.choice([lambda x, t: x[:, t], lambda x, t: x[:, t : t + 1].squeeze(1), lambda x, t: x.movedim(1, 0)[t]])
    start = rng.choice([lambda x, w: 0.0, lambda x, w: w * 1, lambda x, w: x[:, 0] * 1, lambda x, w: x[:, 1].half()])
    number = rng.choice([lambda t: 0.5, lambda t: 1 / (t + 2), lambda t: 0.9**t, lambda t: (t % 3) / 4, lambda t: 0.5])
    steps = [
        lambda h, g, u, v, c: (h * v + u * c, g),
        lambda h, g, u, v, c: (c * g + u, h),
        lambda h, g, u, v, c: ((u + h).tanh(), g * c + h * v),
        lambda h, g, u, v, c: (g + u, h * v),
        lambda h, g, u, v, c: (h + u, u),
        lambda h, g, u, v, c: (g, h),
    ]
    chosen = [rng.choice(steps[:5]), *rng.sample(steps, rng.randrange(3))]
    kinds = ["reset", "index", "source", "number", "swap", "skip", "extra", "stale", "cast", "unwritten"]
    odd = {rng.choice([0, 1, length - 1, rng.randrange(length)]): rng.choice(kinds) for _ in range(rng.randrange(3))}
    odd |= dict.fromkeys(range(0, length, rng.choice([2, 5, 16])), rng.choice(kinds)) if rng.random() < 0.15 else {}
    sink, before, in_place = rng.choice(["list", "buffer", "add", "none"]), rng.random() < 0.2, rng.random() < 0.3

    def fn(x, a, w):
        h, g, rows, out = start(x, w), start(a, w), [], a.clone()
        for t in order:
            fault, old = odd.get(t), h
            u = read(a if fault == "source" else x, (t + 3) % length if fault == "index" else t)
            h, g = {"reset": (zeros_like(u), g), "swap": (g, h), "stale": (rows[-2] if rows[1:] else h, g)}.get(
                fault, (h, g)
            )
            for step in chosen if fault != "skip" else ():
                h, g = step(
                    h, g, u.half().float() if fault == "cast" else u, read(a, t), number(t) + (fault == "number")
                )
            if in_place:
                h = h + u
                h *= 0.75
            h = h * 2 if fault == "extra" else h
            y = old if before else h
            y = y if torch.is_tensor(y) and y.shape == u.shape else y + zeros_like(u)
            rows += [y] if fault != "unwritten" or not rows else []
            if sink in ("buffer", "add") and fault != "unwritten":
                out[:, t] = y + out[:, t] if sink == "add" else y
        return (torch.stack(rows[:: order.step], 1) if sink == "list" else out), h, g

    return fn, length


def random_writes(seed):
    """A function that writes and reads through overlapping views of one buffer."""

    def fn(x, a, w):
        rng, results = random.Random(seed), []
        views = [x.clone()]
        for number in range(30):
            view = views[0] if rng.random() < 0.5 else rng.choice(views)
            if view.dim():
                dim = rng.choice([min(1, view.dim() - 1), rng.randrange(view.dim())])
                start = rng.randrange(view.shape[dim])
                part = (*[slice(None)] * dim, slice(start, start + rng.randrange(1, 5), rng.choice([1, 1, 1, 2])))
                flat = view.view(-1) if view.is_contiguous() else view[None]
                view = rng.choice([view.select(dim, start), view[part], view[part], view.transpose(0, dim), flat])
            views.append(view)
            if rng.random() < 0.4:
                results.append(rng.choice(views) * 2)
            else:
                rng.choice([view.add_, view.fill_, view.mul_])(rng.choice([number / 8, w[number % 5]]))
        return views[0], results

    return fn
