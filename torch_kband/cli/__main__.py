"""`python -m torch_kband.cli` is `kband`."""

from torch_kband.cli.main import app

app(prog_name="kband")
