"""torch's scans end as kernels, the generic associative one too."""

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan

from torch_kband import explain
from torch_kband.backend import entry


def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def generic(combine, xs, dim=1, **options):
    return associative_scan(combine, xs, dim, combine_mode="generic", **options)


def matrices(a, b):
    pairs = a[..., None] * b[..., None, :] / 4 + torch.eye(4, device=a.device)
    return generic(lambda x, y: y @ x, pairs)


FORMULAS = {
    "affine": lambda a, b: generic(affine, (a, b))[1] * 2,
    "reversed": lambda a, b: generic(affine, (a.transpose(1, 2), b.transpose(1, 2)), -1, reverse=True),
    "one gate a row": lambda a, b: generic(affine, (a[..., :1], b))[1],
    "two in a row": lambda a, b: generic(affine, (a, generic(affine, (a, b))[1].sin()))[1],
    "a closure": lambda a, b: (w := a[:, 0].cos(), generic(lambda x, y: x + y + w, b))[1],
    "matrices": matrices,
}


@pytest.fixture
def reports(request, monkeypatch, device):
    request.getfixturevalue("interpreted" if device == "cpu" else "on_gpu")
    found, replace_regions = [], entry.replace_regions
    monkeypatch.setattr(entry, "replace_regions", lambda job: found.extend(replace_regions(job)) or [])
    return found


def inputs(length, device):
    return torch.rand(2, length, 4, device=device), torch.randn(2, length, 4, device=device)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "length"), [*((name, 13) for name in FORMULAS), ("affine", 8), ("affine", 34)])
def test_a_generic_scan_is_replaced(reports, device, name, length):
    compiled = torch.compile(FORMULAS[name], backend="kband", fullgraph=True)
    for _ in range(2):
        a, b = inputs(length, device)
        torch.testing.assert_close(compiled(a, b), FORMULAS[name](a, b), rtol=1e-4, atol=1e-4)
    assert [x.reason for x in reports] == [None] * (1 + (name == "two in a row"))


@pytest.mark.parametrize("fallback", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_combine_that_is_not_associative_keeps_torchs_order(reports, monkeypatch, device, fallback):
    monkeypatch.setenv("KBAND_FALLBACK", fallback)

    def model(x):
        return generic(lambda left, right: 0.5 * left + right, x) + 1

    x = inputs(9, device)[1]
    torch.testing.assert_close(torch.compile(model, backend="kband")(x), model(x))
    assert ["not associative" in x.reason for x in reports] == [True]


@pytest.mark.slow
def test_a_generic_scan_keeps_its_gradients(reports, device):
    a, b = (x.requires_grad_() for x in inputs(9, device))
    functions = torch.compile(FORMULAS["affine"], backend="kband"), FORMULAS["affine"]
    torch.testing.assert_close(*(torch.autograd.grad(f(a, b).square().sum(), (a, b)) for f in functions))
    assert [x.status for x in reports] == ["replaced"]


@pytest.mark.slow
def test_scan_is_replaced(interpreted):
    def model(x):
        return scan(lambda h, row: (torch.tanh(h + row), h * row), torch.zeros(2, 4), x, dim=1)

    assert [x.status for x in explain(model, torch.randn(2, 12, 4)).regions] == ["replaced"]


@pytest.mark.gpu
def test_a_pointwise_scan_is_replaced(on_gpu):
    a, b = inputs(256, "cuda")
    [region] = explain(lambda a, b: associative_scan(affine, (a, b), 1)[1], a, b).regions
    assert region.status == "replaced" or region.reason.startswith("is not faster")
