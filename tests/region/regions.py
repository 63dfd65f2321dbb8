"""Many regions with inputs, for tests that must hold for any."""

import torch
import torch.nn.functional as F

from benchmarks import workloads
from tests import formulas, irregular
from torch_kband.region.trace import trace_region


def odd_numbers(x, y):
    filled = torch.where(x > 0, x, -torch.inf).clamp(min=-0.0) + torch.full_like(y, torch.nan).nan_to_num(1e-30)
    return filled * 1.0, x.long() * 1, x.long() * 1.0, 2 - x, (-2) ** x.round(), x.round() ** -2, True & (x > y)


def odd_calls(x, y):
    whole, *_ = x.split(100)
    parts = [x.add(y, alpha=2), x.div(y, rounding_mode="floor"), F.gelu(x, approximate="tanh"), x.roll(1, 0), -whole]
    return torch.stack(parts)[1:, ::2, -3], x.var(0), x.norm(1, dim=0), x.view(torch.int32) >> 3, x.sum().view(())


def odd_views(x, y):
    square = x[:, :1].expand(-1, len(x))
    return square.T.contiguous(), x[:16].T, (x * y).T.clone().as_strided((3, 3), (1, 2)), x[None, :, None].squeeze()


def equal_sizes(x, y):
    return x[:16].T + y[:16], x[0, 0].expand(3, 3).T, x[:, None].transpose(0, 1), x.view(2, 12, 16).mT @ y[:12]


_DRAWS = {name: (function, formulas.draw_inputs, (2, 2, 12, 8)) for name, (function, _) in formulas.FORMULAS.items()}
_DRAWS |= {name: (function, irregular.draw_inputs, ()) for name, function in irregular.IRREGULAR.items()}
_DRAWS |= {f.__name__: (f, irregular.draw_inputs, ()) for f in (odd_numbers, odd_calls, odd_views, equal_sizes)}
_DRAWS |= {
    f"workload {name}": (function, workloads.make_inputs, (1, 4, 8, 16, torch.float32, "cpu"))
    for name, function in (workloads.ATTENTION | workloads.IRREGULAR | workloads.DENSE).items()
}
NAMES = list(_DRAWS)


def region_and_inputs(name):
    function, draw, sizes = _DRAWS[name]
    inputs = draw(function, *sizes)
    return trace_region(function, inputs), inputs
