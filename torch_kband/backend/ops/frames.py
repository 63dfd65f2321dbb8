"""The frame that Dynamo is tracing: its variables, its guards and its graph. That private API is used here alone."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardManagerType, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource, GlobalSource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import VariableTracker
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from torch_kband.backend import dynamo
from torch_kband.backend.dynamic.symbols import compiles_so_far
from torch_kband.backend.ops.reads import Path, Unfollowable, is_constant, is_record
from torch_kband.region.graph import TensorSpec

__all__ = ["Frame", "Operand", "RestartAnalysis", "comptime", "guard_compiled_code", "is_tracing_for_kband"]

_BACKENDS = "torch_kband.backend.entry"
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def _guard(source: Any, holds: Callable[[Any], bool], text: str, is_needed: Callable[[], bool] = lambda: True) -> None:
    own_compile = CompileContext.current_compile_id()

    def passes(value: Any) -> bool:
        # Dynamo raises if a new guard fails. What compiling itself changed, say by imports, counts from the next call.
        return holds(value) or (own_compile is not None and CompileContext.current_compile_id() == own_compile)

    def kband_reads(builder: Any, guard: Any) -> None:
        if is_needed():
            # Dynamo skips a module's guards while the dicts that it knows of are untouched, unless they lie behind
            # an accessor that it cannot see through.
            manager = builder.get_guard_manager(guard).lambda_manager(
                python_lambda=lambda value: value,
                source=f"kband({guard.name})",
                example_value=object(),  # no module, or its guards would be skipped in turn
                guard_manager_enum=GuardManagerType.GUARD_MANAGER,
            )
            manager.add_lambda_guard(passes, [text], None)

    install_guard(source.make_guard(kband_reads))


def guard_compiled_code(holds: Callable[[], bool], text: str, is_needed: Callable[[], bool]) -> None:
    """From inside a backend. `is_needed` is asked when the backend has returned."""
    name = InstructionTranslator.current_tx().output.install_global_by_id("__kband", holds)
    _guard(GlobalSource(name), lambda _: holds(), text, is_needed)


def is_tracing_for_kband() -> bool:
    answer = False
    if is_dynamo_compiling():
        comptime(_answer)
    return answer


def _answer(context: Any) -> None:
    frame = Frame(context)
    frame._tx.symbolic_locals["answer"] = variables.ConstantVariable.create(frame.is_for_kband)


class Operand:
    """A tensor of the graph."""

    def __init__(self, variable: Any) -> None:
        self.variable, self.node = variable, variable.as_proxy().node
        self.example = dynamo.example(self.node)
        is_plain = type(variable) is variables.TensorVariable and type(self.example) is FakeTensor
        spec = dynamo.spec_of(self.node) if is_plain and dynamo.is_tensor(self.node) else None
        if spec is None:
            raise Unfollowable("it takes a tensor that is sparse, nested, of a subclass or of a size that data decides")
        self.spec: TensorSpec = spec
        self.device: torch.device = self.example.device
        self.requires_grad: bool = self.example.requires_grad

    @property
    def real(self) -> torch.Tensor | None:
        """Known only for an input of the graph."""
        argument = self.node.meta.get("grapharg")
        return None if argument is None or dynamo.is_fake(argument.example) else argument.example


class Frame:
    """A call of the wrapper in marking.py."""

    def __init__(self, context: Any) -> None:
        self._tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._output = self._tx.output
        self._tensors: dict[Path, Any] = {}
        self._symbols: dict[Path, Any] = {}
        self.argument_tensors: list[Path] = []
        self.anchors: dict[Path, Any] = {}  # the sources of the objects in the root

    def _backends(self) -> Iterator[Any]:
        return dynamo.backends_in(self._output.compiler_fn)

    @property
    def is_for_kband(self) -> bool:
        *_, backend = None, *self._backends()
        return getattr(backend, "__module__", None) == _BACKENDS and not self._output.export

    @property
    def options(self) -> Mapping[str, Any] | None:
        """As given to `torch.compile`."""
        return next(filter(None, (getattr(x, "kwargs", {}).get("options") for x in self._backends())), None)

    @property
    def is_last_chance(self) -> bool:
        """Whether one more compile of this frame would be an error."""
        return bool(self._output.root_tx.one_graph) and compiles_so_far() + 1 >= torch._dynamo.config.recompile_limit

    @property
    def numbers(self) -> dict[Path, Any]:
        """After `root`: the symbolic ones among the arguments."""
        return {path: variable.sym_num for path, variable in self._symbols.items()}

    def function(self) -> Any:
        """The marked function, if it can be had."""
        source = self._tx.symbolic_locals["callee"].source
        return source and self._value_of(source)

    def root(self) -> tuple[Any, ...]:
        """The function, its twin and the arguments as they are at this point of the trace, with fake tensors."""
        if torch._C._functorch.peek_interpreter_stack() or torch.autograd.forward_ad._current_level >= 0:
            raise Unfollowable("it is called under vmap or another transform")
        hooks = (x for name, x in vars(torch.nn.modules.module).items() if name.startswith("_global_"))
        if any(isinstance(x, dict) and x for x in hooks):
            raise Unfollowable("global module hooks are set")
        names = ("callee", "twin", "args", "kwargs")
        return tuple(self._unpack(self._tx.symbolic_locals[name], ((n,),)) for n, name in enumerate(names))

    def may_use_gpu(self) -> bool:
        """After `root`. A function without tensor arguments may find its own anywhere."""
        on_gpu = [Operand(self._tensors[path]).example.is_cuda for path in self.argument_tensors]
        return any(on_gpu) if on_gpu else torch.cuda.is_available()

    def default_device(self) -> torch.device | None:
        modes = [mode.value for mode in self._tx.symbolic_torch_function_state.mode_stack]
        if not all(isinstance(mode, DeviceContext) for mode in modes):
            raise Unfollowable("a torch function mode is active")
        return modes[-1].device if modes else None

    def _value_of(self, source: Any) -> Any:
        root = self._output.root_tx
        return source.get_value({"G": root.f_globals, "L": root.f_locals}, {}, {})

    def _unpack(self, variable: Any, path: Path) -> Any:
        variable = variable.realize()
        if isinstance(variable, variables.TensorVariable):
            self._tensors[path] = variable
            self.argument_tensors.append(path)
            return Operand(variable).example
        if isinstance(variable, variables.SymNodeVariable):
            self._symbols[path] = variable
            if (value := dynamo.concrete(variable.sym_num)) is None:
                raise Unfollowable("it takes a number that data decides")
            return value
        cls = variable.python_type()
        if cls in (list, tuple, torch.Size) or is_record(cls):
            items = self._items(variable)
            return getattr(cls, "_make", cls)([self._unpack(x, (*path, (n,))) for n, x in enumerate(items)])
        if cls is dict:
            keys = [x.as_python_constant() for x in self._items(variable)]
            values = self._items(variable.call_method(self._tx, "values", [], {}))
            return {key: self._unpack(x, (*path, (key,))) for key, x in zip(keys, values)}
        if isinstance(variable, variables.ConstantVariable) or (not variable.source and self._is_constant(variable)):
            return variable.as_python_constant()
        if variable.source is None:
            raise Unfollowable(f"it takes a {cls.__name__} that is made inside the compiled code")
        self.anchors[path] = variable.source
        return self._value_of(variable.source)

    def _items(self, variable: Any) -> list[Any]:
        # Through Dynamo's own `list`, which guards the length and the keys.
        return VariableTracker.build(self._tx, list).call_function(self._tx, [variable], {}).items

    def _is_constant(self, variable: Any) -> bool:
        return variable.is_python_constant() and is_constant(variable.as_python_constant())

    def anchor_of(self, path: Path) -> Path | None:
        return next((anchor for anchor in self.anchors if path[: len(anchor)] == anchor), None)

    def operand(self, path: Path, values: Mapping[Path, Any]) -> Operand:
        """A tensor that the function reaches by itself becomes an input of the graph, with Dynamo's guards."""
        if path not in self._tensors:
            anchor = self.anchor_of(path) or ()
            source = self.anchors[anchor]
            for end in range(len(anchor), len(path)):
                if isinstance(step := path[end], str):
                    source = self._attribute(source, values[path[:end]], step)
                else:
                    item = DictGetItemSource if isinstance(values[path[:end]], dict) else GetItemSource
                    source = item(source, step[0])
            self._tensors[path] = VariableTracker.build(self._tx, values[path], source).realize()
        return Operand(self._tensors[path])

    def _attribute(self, source: Any, owner: Any, name: str) -> Any:
        """A module's member is spelt as Dynamo spells it: a second spelling costs a guard in Python at every call."""
        if isinstance(owner, torch.nn.Module) and any(name in vars(owner)[table] for table in _MODULE_TABLES):
            arguments = [VariableTracker.build(self._tx, owner, source), variables.ConstantVariable.create(name)]
            found = VariableTracker.build(self._tx, getattr).call_function(self._tx, arguments, {}).source
            if found and self._value_of(found) is getattr(owner, name):
                return found
        return TypeSource(source) if name == "__class__" else AttrSource(source, name)

    def check_unchanged(self, values: Mapping[Path, Any]) -> None:
        """Dynamo puts off the side effects of the code it traces, so real objects do not show them yet."""
        effects = self._output.side_effects
        stored = {name for names in effects.store_attr_mutations.values() for name in names}
        tracked = effects.id_to_variable
        for path, value in values.items():
            if not path or self.anchor_of(path) is None:
                continue
            owner, step = values[path[:-1]], path[-1]
            name = step if isinstance(step, str) else step[0]
            if isinstance(step, str) and id(owner) in tracked:
                is_changed = name in effects.store_attr_mutations.get(tracked[id(owner)], ())
            else:
                is_changed = name != "cell_contents" and name in stored
            tables = [value] if isinstance(value, list | dict | set) else []
            if isinstance(own := getattr(value, "__dict__", None), dict):
                tables += [own, *(own[table] for table in _MODULE_TABLES if table in own)]
            if is_changed or any(id(x) in tracked and effects.is_modified(tracked[id(x)]) for x in tables):
                raise Unfollowable(f"it reads {name}, which the compiled code changes before the call")

    def guard(self, anchor: Path, holds: Callable[[Any], bool], text: str) -> None:
        _guard(self.anchors[anchor], holds, text)

    def specialise(self, operands: Sequence[Operand], lengths: Collection[int]) -> None:
        """Fix every size and number at its present value. Dynamo compiles again for others."""
        sizes = [*(size for x in operands for size in x.example.shape), *self.numbers.values()]
        varying = {dynamo.concrete(size) for size in sizes if isinstance(size, dynamo.SYMBOLS)}
        if varying and varying.isdisjoint(lengths) and self.is_last_chance:  # unrolling fixes only the lengths
            raise Unfollowable("its sizes keep changing, and fullgraph=True allows no more compiles")
        if any(dynamo.is_symbolic(x.node) for x in operands):
            inputs = (argument.example for argument in self._output.graphargs)
            if any(map(dynamo.must_stay_dynamic, inputs)):
                raise Unfollowable("a size is marked dynamic")
        for tensor in (x.example for x in operands):
            for size in (*tensor.shape, *tensor.stride()):
                int(size)
        for symbol in self._symbols.values():
            symbol.evaluate_expr(self._output)

    def call(self, operator: Any, operands: Sequence[Operand], assemble: Callable[[list[Any]], Any]) -> None:
        """Add the operator to the graph, and have the wrapper return what `assemble` makes of its results."""
        target = variables.TorchInGraphFunctionVariable(operator)
        results = target.call_function(self._tx, [x.variable for x in operands], {})
        self._tx.symbolic_locals["result"] = VariableTracker.build(self._tx, assemble(self._items(results)))
        self._tx.symbolic_locals["callee"] = variables.ConstantVariable.create(None)

    def method(self, tensor: Any, name: str, *constants: Any) -> Any:
        return tensor.call_method(self._tx, name, [VariableTracker.build(self._tx, x) for x in constants], {})

    def trace_twin(self) -> None:
        self._tx.symbolic_locals["callee"] = self._tx.symbolic_locals["twin"]
