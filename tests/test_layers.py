import ast
from pathlib import Path

import torch_kband

LAYERS = ["cli", "backend", "search", "cache", "measure", "lower", "lift", "tile", "formula", "kernel", "region"]
LAYERS += ["files", "settings"]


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
