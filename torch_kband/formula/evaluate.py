"""The value of a formula in float64, at chosen points."""

from collections.abc import Mapping

import torch

from torch_kband.formula.functions import DTYPES, MEANING
from torch_kband.formula.nodes import Affine, Const, Expr, Fold, Index, Load, Op, Scan


def evaluate(expr: Expr, at: Mapping[Index, torch.Tensor], tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """`at` gives each free index as an integer tensor. They broadcast, and the result has their common shape."""
    shape = torch.broadcast_shapes(*(position.shape for position in at.values()))
    return _Scope(at, tensors, len(shape))(expr).expand(shape)


class _Scope:
    """Each reduction opens a scope with one more leading dimension."""

    def __init__(self, at: Mapping[Index, torch.Tensor], tensors: Mapping[str, torch.Tensor], rank: int) -> None:
        self.at, self.tensors, self.rank = at, tensors, rank
        self.device = next(iter(tensors.values())).device
        self.done: dict[Expr, torch.Tensor] = {}

    def __call__(self, expr: Expr) -> torch.Tensor:
        if expr not in self.done:
            self.done[expr] = self._compute(expr)
        return self.done[expr]

    def _compute(self, expr: Expr) -> torch.Tensor:
        match expr:
            case Const(value):
                return torch.tensor(value, dtype=DTYPES[expr.kind], device=self.device)
            case Index():
                return self.at[expr]
            case Affine(terms, offset):
                return sum((coefficient * self(term) for term, coefficient in terms), self(Const(offset)))
            case Load(tensor, indices):
                # A position is out of range only in the branch of a choice that is not taken.
                places = tuple(self(index).clamp(0, size - 1) for index, size in zip(indices, tensor.spec.shape))
                return self.tensors[tensor.name][places].to(DTYPES[expr.kind])
            case Op("and" | "or" as name, (first, *others)):
                result = self(first)
                for other in others:
                    result = MEANING[name](result, self(other))
                return result
            case Op(name, args):
                return MEANING[name](*map(self, args))
            case Fold():
                return self._fold(expr)
        raise ValueError(f"{expr} has no value of its own")

    def _fold(self, fold: Fold) -> torch.Tensor:
        extent = fold.index.extent
        positions = torch.arange(extent, device=self.device).view(-1, *[1] * self.rank)
        body = _Scope({**self.at, fold.index: positions}, self.tensors, self.rank + 1)(fold.body)
        body = body.expand(torch.broadcast_shapes(body.shape, positions.shape))
        if not isinstance(fold, Scan):
            return body.sum(0) if fold.op == "sum" else body.amax(0)
        position = self(fold.position).clamp(0, extent - 1)
        if fold.reverse:
            body, position = body.flip(0), extent - 1 - position
        running = body.cumsum(0) if fold.op == "sum" else body.cumprod(0)
        return running.take_along_dim(position[(None,) * (self.rank + 1 - position.dim())], 0)[0]
