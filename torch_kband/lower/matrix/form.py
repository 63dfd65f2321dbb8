"""A recurrence as states that decay, are written along keys, and are read along keys."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from math import prod

from torch_kband.formula import build, rewrite
from torch_kband.formula.build import ONE, ZERO
from torch_kband.formula.errors import Unsupported
from torch_kband.formula.nodes import Expr, Fold, Index, Load, Named, Op, Output, Reduce
from torch_kband.formula.recurrence import Carry, Recurrence
from torch_kband.lower.matrix.algebra import Algebra, Vector, along_keys
from torch_kband.lower.matrix.alignment import aligned, own_indices
from torch_kband.lower.matrix.separation import MAX_RANK, split
from torch_kband.lower.steps.composition import linear_in_carries

MAX_KEYS = 256
_MAX_REPEATS = 16  # of a state, for readers that share it


@dataclass(frozen=True)
class Read:
    """scale * the sum over keys of query[key] * S[key, value]"""

    scale: Expr
    query: Expr
    decayed: bool  # S has this step's decay
    written: bool = False  # and its writes


@dataclass(frozen=True)
class Write:
    """key[key] * (scale * value[value] + a read)"""

    key: Expr
    scale: Expr
    value: Expr | None
    read: Read | None


@dataclass(frozen=True)
class MatrixState:
    load: Load
    initial: Expr
    decay: Expr
    writes: tuple[Write, ...]
    reads: tuple[tuple[Named, Read], ...]

    @property
    def is_coupled(self) -> bool:
        """Whether what it writes depends on what it holds."""
        return bool(self.own_reads)

    @property
    def own_reads(self) -> dict[int, Read]:
        """By the numbers of the writes that read it."""
        return {number: write.read for number, write in enumerate(self.writes) if write.read}

    @property
    def sources(self) -> int:
        """How many of its writes bring a value."""
        return sum(bool(write.value) for write in self.writes)


@dataclass(frozen=True)
class MatrixForm:
    time: Index
    batch: tuple[Index, ...]
    key: Index
    value: Index | None
    states: tuple[MatrixState, ...]
    row_values: tuple[tuple[Named, Expr], ...]  # reductions that read neither the state nor a value channel
    across: tuple[tuple[Named, str, Expr], ...]  # reductions of what was read along the value channels, inner first
    outputs: tuple[Output, ...]
    finals: tuple[Output, ...]

    def operands(self) -> Iterator[Expr]:
        for state in self.states:
            yield from (read.query for _, read in state.reads)
            for write in state.writes:
                yield from filter(None, (write.key, write.value, write.read and write.read.query))


def largest_carry(form: Recurrence) -> Carry:
    return max(form.carries, key=lambda carry: prod(carry.before.tensor.spec.shape))


def recognise(form: Recurrence) -> MatrixForm:
    """Tries each axis of the state as the key and each other as the value, the innermost first."""
    if not form.carries:
        raise Unsupported("nothing is carried from step to step")
    main, refusal = largest_carry(form), Unsupported("the state is no matrix")
    indices = own_indices(main)
    pairs = sorted(permutations(indices, 2), key=lambda pair: -sum(map(indices.index, pair)))
    for number, (key, value) in enumerate([*pairs, *((index, None) for index in reversed(indices))]):
        others = [index for index in indices if index not in (key, value)]
        names = {index: Index(f"b{position}", index.extent) for position, index in enumerate(others)}
        batch, names[key] = list(names.values()), Index("k", key.extent)
        names |= {value: Index("v", value.extent)} if value else {}
        try:
            return _Recogniser(aligned(form, main, names), names[key], value and names[value]).form(batch)
        except Unsupported as error:
            refusal = refusal if number else error
    raise refusal


class _Recogniser:
    def __init__(self, form: Recurrence, key: Index, value: Index | None) -> None:
        self.recurrence, self.key, self.value = form, key, value
        self.reads: dict[Carry, dict[Read, Named]] = {carry: {} for carry in form.carries}
        self.row_values: dict[Expr, Named] = {}
        self.across: list[tuple[Named, str, Expr]] = []
        if key.extent > MAX_KEYS:
            raise Unsupported(f"its {key.extent} keys are more than the limit of {MAX_KEYS}")
        if not all(key in carry.before.free and carry.before.kind == "float" for carry in form.carries):
            raise Unsupported("it carries more than matrices and vectors along their keys")

    def form(self, batch: list[Index]) -> MatrixForm:
        form, key, value = self.recurrence, self.key, self.value
        updates = {carry: self._update(carry) for carry in form.carries}
        outputs = tuple(Output(x.target, rewrite.transform_opened(x.value, self._name_reads)) for x in form.outputs)
        states = tuple(
            MatrixState(
                carry.before, carry.initial, *updates[carry], tuple((n, x) for x, n in self.reads[carry].items())
            )
            for carry in form.carries
        )
        known = {form.time, value, *batch}
        repeats = sorted({index for x in outputs for index in x.target.free} - known, key=lambda index: index.name)
        if key in repeats or prod(index.extent for index in repeats) > _MAX_REPEATS:
            raise Unsupported("it stores more than reads of the state at each step")
        for final in form.finals:
            loads = [load for load in final.value.loads() if form.carry_of(load)]
            if not final.target.free <= {key, *known} or not {state.load for state in states}.issuperset(loads):
                raise Unsupported("a result rearranges the final state")
        if value is None and not any(state.is_coupled for state in states):
            raise Unsupported("the state is no matrix")
        row_values = tuple((name, expr) for expr, name in self.row_values.items())
        return MatrixForm(
            form.time, (*batch, *repeats), key, value, states, row_values, tuple(self.across), outputs, form.finals
        )

    def _algebra(self, state: Load) -> Algebra:
        return Algebra(state, self.key, self.value if self.value in state.free else None, self.recurrence.reads_state)

    def _update(self, carry: Carry) -> tuple[Expr, tuple[Write, ...]]:
        matrix = self._algebra(carry.before).matrix(self.recurrence.inlined(carry.update))
        if len(matrix.writes) > MAX_RANK:
            raise Unsupported(f"the step's rank is above the limit of {MAX_RANK}")
        writes = []
        for key, vector in matrix.writes.items():
            scale, value = split(vector.constant, self.value)
            read = None if vector.read is ZERO else self._read_before(vector.read, matrix.diagonal)
            writes.append(Write(key, scale, None if vector.constant is ZERO else value, read))
        return matrix.diagonal, tuple(writes)

    def _read_before(self, weights: Expr, decay: Expr) -> Read:
        """A read of the decayed state has the decay among its factors."""
        parts = rewrite.factors(weights)
        for factor in rewrite.factors(decay) if decay is not ONE else ():
            if factor not in parts:
                return Read(*split(weights, self.key), decayed=False)
            parts.remove(factor)
        return Read(*split(rewrite.product(parts), self.key), decayed=True)

    def _name_reads(self, node: Expr, visit: rewrite.Visit) -> Expr | None:
        form = self.recurrence
        if not form.reads_state(node):
            if not isinstance(node, Fold):
                return None
            if self.value in node.free or form.time not in node.free:
                return node
            return self.row_values.setdefault(node, _named("row", len(self.row_values), node))
        if isinstance(node, Load) or (isinstance(node, Fold) and not isinstance(node, Reduce)):
            raise Unsupported("it stores more than reads of the state at each step")
        if term := self._along_keys(node):
            with suppress(Unsupported):  # the two axes may be equally long
                return self._read(term, visit)
        if not isinstance(node, Reduce):
            return None
        if self.value is None or self.value in node.free or node.index.extent != self.value.extent:
            raise Unsupported("a result is not affine in the state")
        body = visit(rewrite.opened(node, self.value)[1])
        self.across.append((_named("across", len(self.across), node), node.op, body))
        return self.across[-1][0]

    def _along_keys(self, node: Expr, in_pieces: bool = False) -> Expr | None:
        """The term of a sum over keys. The pieces that a concatenation cut it into are one read again."""
        form = self.recurrence
        match node:
            case Reduce() if not in_pieces or node.index.extent < self.key.extent:
                for load, carry in self._state_loads(node)[:1]:
                    return along_keys(node, self.key, Load(load.tensor, carry.before.indices, load.precision))
            case Op("add", sides):
                if (left := self._along_keys(sides[0], True)) and (right := self._along_keys(sides[1], True)):
                    return build.add(left, right)
            case Op("mul", sides) if in_pieces:
                rest, factor = sides if form.reads_state(sides[0]) else sides[::-1]
                if not form.reads_state(factor) and factor.free.isdisjoint({self.key, self.value}):
                    return (term := self._along_keys(rest, True)) and build.mul(factor, term)
        return None

    def _state_loads(self, expr: Expr) -> list[tuple[Load, Carry]]:
        return [(load, carry) for load in expr.loads() if (carry := self.recurrence.carry_of(load))]

    def _read(self, body: Expr, visit: rewrite.Visit) -> Expr:
        form, loads = self.recurrence, dict(self._state_loads(body))
        carry, *others = dict.fromkeys(loads.values())
        if others:
            *factors, rest = linear_in_carries(form.reads_state, list(loads).index, len(loads))(body)
            terms = (build.mul(factor, load) for factor, load in zip(factors, loads) if factor is not ZERO)
            reads = [self._read(term, visit) for term in terms]
            return rewrite.total([*reads, visit(rewrite.reduce("sum", self.key, rest))])
        written = all(load.tensor == carry.after for load in loads)
        state = Load(carry.after, carry.before.indices, carry.before.precision) if written else carry.before
        algebra = self._algebra(state)
        vector: Vector = algebra.summed(algebra.matrix(body if written else form.inlined(body)))
        if vector.read is ZERO:
            return visit(vector.constant)
        if self.value in vector.read.free:
            raise Unsupported("a result reads a vector along several queries")
        read = Read(*split(vector.read, self.key), decayed=written, written=written)
        name = _named("read", sum(map(len, self.reads.values())), build.mul(vector.read, state), self.key)
        return build.add(self.reads[carry].setdefault(read, name), visit(vector.constant))


def _named(stem: str, number: int, expr: Expr, without: Index | None = None) -> Named:
    return Named(f"{stem}{number or ''}", tuple(sorted(expr.free - {without}, key=lambda index: index.name)))
