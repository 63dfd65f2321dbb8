"""The ends of a backward pass, which the tape differentiates: from results to reads, and from operands to inputs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from torch_kband.formula import derivatives, rewrite
from torch_kband.formula.nodes import Expr, Fold, Load, Output, Reduce
from torch_kband.lower.backward.collector import COTANGENT, Apart, Collector
from torch_kband.lower.backward.tape import Tape, Taping
from torch_kband.lower.backward.wiring import Wiring
from torch_kband.lower.frame import Frame
from torch_kband.lower.matrix.advance import store_outputs
from torch_kband.lower.matrix.form import MatrixForm
from torch_kband.tile.builder import named
from torch_kband.tile.program import Value


def tensors_in(exprs: Iterable[Expr]) -> set[str]:
    return {load.tensor.name for expr in exprs for load in expr.loads()}


def slopes_need(results: Iterable[Output], held: Collection[Expr], is_source: Callable[[Expr], bool]) -> bool:
    """Whether the results' derivatives, by what is held or by a source, depend on what is held."""
    is_active = derivatives.activity(lambda expr: expr in held or is_source(expr))
    slopes = derivatives.pulled([(result.value, COTANGENT) for result in results], is_active)
    needed = [*slopes.values(), *(leaf for leaf in slopes if isinstance(leaf, Fold))]
    return any(node in held for expr in needed for node in expr.walk())


class _Frame(Taping):
    form: MatrixForm
    apart: Apart

    def store(self, output: Output, only_if: Value | None = None) -> None:
        """Of the programs that would all store one result, the first takes its cotangent."""
        if output.value is not COTANGENT:
            own = {self.form.key, *output.target.free}  # each block of keys needs the reads' cotangents
            others = (number for index, (number, _) in self.apart.items() if index not in own)
            only_if = self.tiles.all_of(only_if, *(self.tiles("eq", number, 0) for number in others))
        super().store(output, only_if)

    def _reduce(self, fold: Reduce) -> Value:
        """Along the keys if it can be: its loads are then those of the keys, and their cotangents add up on chip."""
        key = self.form.key
        is_like_keys = fold.index.extent == key.extent and fold.free.isdisjoint({key, self.form.value})
        if fold.op != "sum" or not is_like_keys or key in self.apart:
            return super()._reduce(fold)
        return self.tiles.reduce("sum", self.padded(rewrite.opened(fold, key)[1], key, 0.0), self.axis(key))


class Seeds:
    """Of one function. What its `frame` emits can be given a cotangent, which `settle` hands on to the inputs."""

    def __init__(
        self, frame: Frame, form: MatrixForm, apart: Apart, wiring: Wiring, collector: Collector, function: str
    ) -> None:
        self._form, self._apart, self._function = form, apart, function
        self._tape, own = Tape(frame.tiles, wiring, collector), _Frame(frame.writer, frame.places)
        own.form, own.apart = form, apart
        self.frame: Frame = own.taped(self._tape)
        self._operands: list[tuple[Value, Value, tuple[Value, ...]]] = []
        self._settled, self._count = set[Value](), Counter[Load]()
        self.takes_from_results: Callable[[str], bool] = lambda _: True  # by an input's name

    def is_active(self, expr: Expr) -> bool:
        return derivatives.activity(lambda x: isinstance(x, Load) and self._tape.collector.wants(x.tensor))(expr)

    def add(self, value: Value, cotangent: Value) -> None:
        self._operands.append((value, cotangent, ()))

    def of_reads(self, frame: Frame, reads: Mapping[Expr, Value]) -> dict[Expr, Value]:
        """The cotangents of the reads, from those of the outputs. The frame stands at a chunk."""
        form, leaves = self._form, self._leaves(reads)
        rows: dict[Expr, Value] = {name: frame.padded(expr, form.time, 0.0) for name, expr in form.row_values}
        store_outputs(frame.knowing(leaves | rows), form)
        return self._pulled(leaves)

    def of_last_states(self, states: Mapping[Expr, Value]) -> dict[Expr, Value]:
        leaves = self._leaves(states)
        for final in self._form.finals:
            self.frame.knowing(leaves).store(final)
        return self._pulled(leaves)

    def _leaves(self, held: Mapping[Expr, Value]) -> dict[Expr, Value]:
        """Each a value of its own, even where their tiles are equal."""
        make = self.frame.tiles.make
        return {expr: make("stop", (x,), x.axes, x.dtype, number) for number, (expr, x) in enumerate(held.items())}

    def _pulled(self, leaves: Mapping[Expr, Value]) -> dict[Expr, Value]:
        found = self._tape.pull(leaves.values())
        return {expr: found[leaf] for expr, leaf in leaves.items() if leaf in found}

    def settle(self, awaited: Collection[str] = (), only_if: Value | None = None) -> None:
        """Stores the gradients of all inputs but the `awaited` ones, so that they leave the registers."""
        tape = self._tape
        for _, cotangent in tape.adjoint.pull(self._operands, [load for load in tape.loads if len(load.axes) < 2]):
            _pin_sums(cotangent)
        for with_results in (True, False):
            names = {x: load.tensor.name for x, (_, load) in tape.loads.items() if x not in self._settled}
            ready = [x for x, name in names.items() if name not in awaited]
            leaves = dict.fromkeys(x for x in ready if self.takes_from_results(names[x]) == with_results)
            self._settled.update(leaves)
            for value, cotangent in tape.adjoint.pull([*self._operands, *(tape.seeds * with_results)], leaves):
                frame, load = tape.loads[value]
                self._count[load] += 1
                tape.collector.store(frame, load, cotangent, self._apart, (self._function, self._count[load]), only_if)


def _pin_sums(value: Value) -> None:
    """A value with a name is computed where it was made, so the tile that it sums need not wait for a later use."""
    if value.op == "reduce":
        named(value, "d_factor")
    elif "float" in value.dtype and not value.hint:
        for arg in value.args:
            _pin_sums(arg)
