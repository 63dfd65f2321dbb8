import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_kband

LAYERS = ["cli", "page", "offline", "backend", "search", "cache", "measure", "lower", "lift", "tile", "formula"]
LAYERS += ["kernel", "region", "files", "garbage", "settings", "warning"]


def test_imports_point_down_the_layers():
    root, upward = Path(torch_kband.__file__).parent, []
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = LAYERS.index(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            for name in [f"{node.module}.{name}" for name in names] if isinstance(node, ast.ImportFrom) else names:
                if name.startswith("torch_kband.") and LAYERS.index(name.split(".")[1]) < own:
                    upward.append((path.name, name))
    assert upward == []


def test_the_warning_is_exported_without_loading_torch():
    script = "import sys; from torch_kband import *; print(issubclass(KbandWarning, UserWarning), *sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert printed[0] == "True" and "torch_kband" in printed and "torch" not in printed


def test_transformers_is_optional():
    importing = re.compile(r"^\s*(import|from) transformers\b", re.MULTILINE)
    sources = list(Path(torch_kband.__file__).parent.rglob("*.py"))
    assert sources and [path.name for path in sources if importing.search(path.read_text())] == []


@pytest.mark.slow
def test_a_warm_start_loads_neither_the_lowerings_nor_the_gate():
    script = "import sys, torch_kband.backend.entry, torch_kband.backend.ops.capture; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    heavy = ["lower.derive", "lower.pairwise", "measure.reference", "measure.client", "search.run"]
    assert "torch_kband.backend.pipeline" in loaded
    assert [name for name in heavy if f"torch_kband.{name}" in loaded] == []
