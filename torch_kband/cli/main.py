"""The command and its groups."""

import typer

from torch_kband.cli import bench, cache, doctor, precompile, region, skills, techniques, trajectories

# Tracebacks must not show local variables, which can hold the endpoint's key.
app = typer.Typer(
    help="Tools around the kband backend of torch.compile.", no_args_is_help=True, pretty_exceptions_enable=False
)
app.command(epilog=precompile.EXIT_CODES)(precompile.precompile)
app.command(epilog=precompile.EXIT_CODES)(precompile.explain)
app.command(epilog=bench.EXIT_CODES)(bench.bench)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
app.add_typer(region.app, name="region")
app.add_typer(skills.app, name="skills")
app.add_typer(techniques.app, name="techniques")
app.add_typer(trajectories.app, name="trajectories")
