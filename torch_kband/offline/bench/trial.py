"""One file: compile it, check kband against eager on seeded inputs, and time the contenders in turns."""

import copy
import random
import statistics
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config
from torch.utils._pytree import tree_map_only

from torch_kband.measure.session import release_memory
from torch_kband.measure.timing import queued_milliseconds
from torch_kband.measure.tolerance import Fault, Unusable
from torch_kband.offline.bench.agreement import Agreement, agreement, limits_of
from torch_kband.offline.bench.rows import Row
from torch_kband.offline.bench.run import Options
from torch_kband.offline.bench.truth import in_float64
from torch_kband.offline.calls import ModelCall, leaving_no_trace
from torch_kband.offline.model_files import Inputs, in_words, open_model
from torch_kband.offline.sizes import BadInput

ROUNDS = 5
# CUDA graphs save only host time, and their copies of the inputs would count as GPU time.
_WITHOUT_CUDA_GRAPHS = {"max-autotune": "max-autotune-no-cudagraphs", "reduce-overhead": None}
# Both backends count towards Dynamo's limit, past which a function silently runs in eager.
_DYNAMO = {"recompile_limit": 128, "accumulated_recompile_limit": 4096}
_INDUCTOR = {"fallback_random": True}  # so that a seed gives eager's random numbers
_REGION_FIELDS = ("line", "status", "lowering", "reason")


def in_turns(calls: Mapping[str, Callable[[], Any]], clock: Callable[[Any], float]) -> dict[str, float]:
    """The median of each one's rounds. The order rotates, so that drift hits all alike."""
    order, samples = list(calls), dict[str, list[float]]()
    for _ in range(ROUNDS):
        for name in order:
            samples.setdefault(name, []).append(clock(calls[name]))
        order = order[1:] + order[:1]
    return {name: statistics.median(times) for name, times in samples.items()}


def _seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


class Trial:
    """`tell` hears of each stage as it begins, in case the process does not survive it."""

    def __init__(self, path: Path, options: Options, tell: Callable[[str, Row], None] = lambda *_: None) -> None:
        self._path, self._options, self._tell = path, options, tell
        self._row, self._stage, self._device = Row(str(path)), "", torch.device(options.device)
        self._mode = _WITHOUT_CUDA_GRAPHS.get(options.mode or "", options.mode)

    def run(self) -> Row:
        try:
            self._load()
            with torch.no_grad(), torch._dynamo.config.patch(_DYNAMO), torch._inductor.config.patch(_INDUCTOR):
                kband = self._compile()
                self._check(kband)
                if self._device.type == "cuda":
                    self._time(kband)
        except (Exception, SystemExit) as error:
            self._row.correct, self._row.note = False, self._why(error)
        return self._row

    def _begin(self, stage: str) -> None:
        self._stage = stage
        self._tell(stage, self._row)

    def _why(self, error: BaseException) -> str:
        if isinstance(error, BadInput | Fault | Unusable):
            return str(error).removeprefix(f"{self._path} ")
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
        return f"{self._stage}: {'out of memory' if exhausted else in_words(error)}"

    def _load(self) -> None:
        self._begin("loading")
        _seed(0)
        self._file = open_model(self._path)
        model = self._file.model({}, self._device, train=False)
        if self._options.dtype:
            for x in (*model.parameters(), *model.buffers()):
                x.data = self._cast(x.data)
        self._model = model.to(self._device)  # which lets a recurrent layer pack its new weights

    def _cast(self, x: torch.Tensor) -> torch.Tensor:
        """8-bit floats are quantized values, and stay."""
        is_cast = self._options.dtype and x.is_floating_point() and x.itemsize > 1
        return x.to(getattr(torch, str(self._options.dtype))) if is_cast else x

    def _inputs(self, seed: int) -> Inputs:
        self._begin("get_inputs")
        _seed(seed)
        return tree_map_only(torch.Tensor, lambda x: self._cast(x.detach().to(self._device)), self._file.inputs({}))

    def _result(self, stage: str, contender: Callable[..., Any], inputs: Inputs, seed: int) -> Any:
        """Each contender gets the same inputs, buffers and random numbers, whatever the one before it changed."""
        self._begin(stage)
        args, kwargs = copy.deepcopy(inputs)
        with leaving_no_trace(self._model):
            _seed(seed)
            # Cloned, because a result can be a buffer.
            result = tree_map_only(torch.Tensor, torch.clone, contender(*args, **kwargs))
            if self._device.type == "cuda":
                torch.cuda.synchronize()  # so that a fault on the device is laid to this stage
        return result

    def _compile(self) -> Callable[..., Any]:
        inputs = self._inputs(0)
        self._result("eager", self._model, inputs, 0)  # a model that fails by itself must not look like kband's fault
        release_memory()  # the search's workers need the room
        self._begin("kband")
        report = ModelCall(self._model, *inputs).report(self._mode)
        self._row.regions = [{name: getattr(x, name) for name in _REGION_FIELDS} for x in report.regions]
        return torch.compile(self._model, backend="kband", mode=self._mode, dynamic=False)

    def _check(self, kband: Callable[..., Any]) -> None:
        found = [self._agreement(kband, seed) for seed in range(self._options.draws)]
        self._row.correct, self._row.error = True, max(x.error for x in found)
        if not any(x.informative for x in found):
            self._row.note = "eager's result is zero or nearly so, and the check says little"

    def _agreement(self, kband: Callable[..., Any], seed: int) -> Agreement:
        inputs = self._inputs(seed)
        eager, ours = self._result("eager", self._model, inputs, seed), self._result("kband", kband, inputs, seed)
        self._begin("checking")
        limits = limits_of(self._model, inputs)
        with suppress(Fault):
            return agreement(ours, eager, limits)
        try:
            agreement(self._result("eager", self._model, inputs, seed), eager, limits)
        except Fault:
            raise Unusable("eager does not repeat its own result") from None
        truth = None
        with suppress(Exception):  # it may not fit in memory, or may call an operator that has no float64 form
            truth = self._result("checking", partial(in_float64, self._model), inputs, seed)
        try:
            return agreement(ours, eager, limits, truth)
        except Fault as fault:
            raise Fault(f"at seed {seed}, {fault}") from None

    def _time(self, kband: Callable[..., Any]) -> None:
        args, kwargs = inputs = self._inputs(0)
        contenders: dict[str, Callable[..., Any]] = {"eager": self._model, "kband": kband}
        inductor = torch.compile(self._model, mode=self._mode, dynamic=False)
        try:
            self._result("inductor", inductor, inputs, 0)
            contenders["inductor"] = inductor
        except Exception as error:  # kband's result is right all the same
            self._row.note = self._why(error)
        release_memory()
        self._begin("timing")
        calls = {name: partial(contender, *args, **kwargs) for name, contender in contenders.items()}
        self._row.milliseconds = in_turns(calls, queued_milliseconds)
