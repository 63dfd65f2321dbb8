"""The calls that a model's file and a command's sizes stand for."""

from collections.abc import Sequence
from pathlib import Path

import torch

from torch_kband.backend.report import Report
from torch_kband.offline.calls import Run
from torch_kband.offline.model_files import call_at, in_words, open_model
from torch_kband.offline.sizes import BadInput, points_of
from torch_kband.offline.spread import tell
from torch_kband.settings import read_settings


class FileCalls:
    """Raises `BadInput`. A call that fails adds to `problems`, and the others are still made."""

    def __init__(self, path: Path, sizes: Sequence[str], train: bool, problems: list[str]) -> None:
        self._points = points_of(sizes)
        self._name, self._file, self._train, self._problems = path.name, open_model(path), train, problems
        for point in self._points:
            self._file.check(point.values)
        on_gpu = torch.cuda.is_available() and not read_settings()[0].interpret
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def __call__(self, run: Run) -> Report:
        whole, seen = Report(), set[object]()
        self._problems.clear()  # of an earlier pass
        for number, point in enumerate(self._points, 1):
            name = f"{self._name} at {point}" if point.values else self._name
            tell(f"compiling {name} (call {number} of {len(self._points)})")
            try:
                call = call_at(self._file, point, self.device, self._train)
                with torch.set_grad_enabled(self._train):
                    report = run(call)
            except BadInput:
                raise
            except (Exception, SystemExit) as error:
                self._problems.append(f"{name} failed: {in_words(error)}")
                continue
            # Both ends of a range usually have the same regions.
            known = [(x.line, x.key, x.backward and x.backward.key, x.reason) for x in report.regions]
            whole.regions += [region for region, key in zip(report.regions, known) if key not in seen]
            seen.update(known)
            whole.advice = list(dict.fromkeys(whole.advice + report.advice))
        return whole
