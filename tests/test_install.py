"""The package as a user gets it: built, installed in a new environment, and run far from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.offline.models import saved

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
SERVE = """
import json, runpy, sys, torch

names = runpy.run_path(sys.argv[1])
model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="kband")(*inputs), model(*inputs))
kernels = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("kband::region_")]
print(json.dumps([sys.modules["torch_kband"].__file__, len(kernels)]))
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, less what git ignores. A build writes into its source folder."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "torch_kband", folder / "torch_kband", ignore=shutil.ignore_patterns("__pycache__"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message", "Release"]):
        run("git", *arguments, cwd=folder)
    return folder


def files_in(package):
    return {x.relative_to(package) for x in package.rglob("*") if x.is_file() and "__pycache__" not in x.parts}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_precompiles_exports_and_serves(source, repository, tmp_path):
    pip, home = [sys.executable, "-m", "pip", "--disable-pip-version-check"], tmp_path / "environment"
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", repository, cwd=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    venv.create(home, symlinks=True)
    run(*pip, "--python", home / "bin/python", "install", "--no-deps", requirement, cwd=tmp_path)
    # torch and the other requirements come from this environment, but not its hooks, which lead to the checkout.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "requirements.pth").write_text("\n".join(site.getsitepackages()))
    assert files_in(packages / "torch_kband") == files_in(repository / "torch_kband")

    here = {"cwd": tmp_path, "KBAND_INTERPRET": "1", "KBAND_FALLBACK": "eager", "KBAND_STRICT": "1"}
    run(home / "bin/kband", "precompile", model := saved(tmp_path), **here)
    run(home / "bin/kband", "cache", "export", "kernels.zip", **here)
    production = {"KBAND_CACHE_DIR": "empty", "KBAND_BUNDLES": "kernels.zip", "KBAND_SEARCH": "off"}
    origin, kernels = json.loads(run(home / "bin/python", "-c", SERVE, model, **here, **production).splitlines()[-1])
    assert Path(origin).is_relative_to(packages) and kernels == 1
