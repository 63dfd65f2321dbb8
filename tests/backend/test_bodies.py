"""The functions behind custom ops and torch's scans."""

import sys
from operator import attrgetter

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op
from torch._higher_order_ops.scan import scan
from torch.fx.node import map_arg

from tests.backend.marked import decayed, sequence, watched_fixture  # noqa: F401
from torch_kband.backend import dynamo
from torch_kband.backend.ops.bodies import body_of
from torch_kband.backend.report import Kept
from torch_kband.region.graph import TensorSpec
from torch_kband.region.rolling import rolled
from torch_kband.region.run import run
from torch_kband.region.trace import Untraceable

RATE, SHIFT, LOG = 0.5, torch.ones(4), []


def roll(module, node):
    body, sources = body_of(node), [x for x in node.all_input_nodes if x.op != "get_attr"]

    def function(*tensors):
        values = dict(zip(sources, tensors))
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: values.get(x, None if x in values else attribute(x)))
        return body.function(*args, **kwargs)

    def attribute(source):
        return attrgetter(source.target)(module)

    examples = [dynamo.example(x) for x in sources]
    return rolled(function, [TensorSpec.of(x) for x in examples], [x.device for x in examples]), sources


@pytest.fixture
def opening(watched):
    """Puts its rolled program in place of each node that has a body."""

    def open_all(module, arguments):
        for node in list(module.graph.nodes):
            try:
                program, sources = roll(module, node) if body_of(node) else (None, None)
            except (Kept, Untraceable) as why:
                watched.reasons.append(str(why))
                continue
            if program:
                watched.programs.append(program)
                is_one = isinstance(dynamo.example(node), torch.Tensor)

                def frozen(*tensors, program=program, is_one=is_one):
                    return run(program, tensors)[0 if is_one else slice(None)]

                with module.graph.inserting_before(node):
                    node.replace_all_uses_with(module.graph.call_function(frozen, tuple(sources)))
                module.graph.erase_node(node)
        module.recompile()

    watched.on_graph, watched.programs = open_all, []
    return watched


def custom(name, function, **options):
    options = {"mutates_args": (), "schema": "(Tensor x, *, float scale=1.0) -> Tensor", **options}
    definition = torch.library.custom_op(f"kband_tests::{name}", function, **options)
    definition.register_fake(lambda x, **_: torch.empty_like(x))
    return definition


def test_a_custom_ops_hidden_reads_are_guarded(opening, monkeypatch):
    definition = custom("reads", lambda x, scale=1.0: decayed(x * scale, RATE))

    def model(x):
        return definition(x, scale=2.0) + torch.ops.kband_tests.reads(x)

    compiled, x = opening.compile(model), sequence()
    for rate in (0.5, 0.5, 0.25):
        monkeypatch.setattr(sys.modules[__name__], "RATE", rate)
        opening.assert_same(compiled, model, x, nodes=0)
    assert [len(program.loops) for program in opening.programs] == [1] * 4
    definition.register_kernel("cpu", lambda x, scale=1.0: decayed(-x))
    opening.assert_same(compiled, model, x, nodes=0)
    with definition.set_kernel_enabled("cpu", False):
        opening.assert_same(compiled, model, x, nodes=0)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda x: decayed(x + SHIFT), {}, "reads a tensor that is no argument"),
        (lambda x: LOG.append(1) or decayed(x), {}, "changes something outside itself"),
        (lambda x: decayed(x.mul_(1)), {"mutates_args": ["x"], "schema": "(Tensor(a!) x) -> Tensor"}, "writes to its"),
    ],
)
def test_a_custom_op_that_stays_closed_is_not_compiled_again(opening, function, options, words):
    definition = custom(words.split()[0], function, **{"schema": "(Tensor x) -> Tensor", **options})
    compiled = opening.compile(lambda x: definition(x))
    for _ in range(2):
        opening.assert_same(compiled, definition, sequence(), nodes=0)
    assert len(opening.graphs) == 1 and words in opening.reasons[0]


@pytest.mark.parametrize(("dim", "reverse"), [(0, False), (1, True)])
def test_scan(opening, dim, reverse):
    def model(x, y, rate):
        def step(carry, row):
            state = carry["state"] * rate + row[0] * row[1]
            return {"state": state, "total": carry["total"] + state.sum()}, state.sin()

        init = {"state": torch.zeros(12, 4), "total": torch.zeros(())}
        return scan(step, init, (x, y), dim=dim, reverse=reverse)

    inputs = torch.randn(12, 12, 4), torch.randn(12, 12, 4), torch.rand(4)
    actual = opening.compile(model)(*inputs)
    assert [[loop.length for loop in program.loops] for program in opening.programs] == [[12]]
    torch.testing.assert_close(actual, torch.compile(model, backend="eager")(*inputs))


def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def test_associative_scan(opening, device):
    def model(a, b):
        if device == "cuda":
            return associative_scan(affine, (a, b), dim=0)
        # Older torch refuses CPU tensors at the front door, but not at the operator.
        return associative_scan_op(lambda *x: list(affine(x[:2], x[2:])), [a, b], ())

    a, b = torch.rand(12, 4, device=device), torch.randn(12, 4, device=device)
    a[0, 0] = torch.inf  # the first gate multiplies nothing
    expected = associative_scan(affine, (a, b), dim=0, combine_mode="generic")
    torch.testing.assert_close(tuple(opening.compile(model)(a, b)), expected)
    assert [[loop.length for loop in program.loops] for program in opening.programs] == [[12]]
