"""`cpfast generate`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.options import json_option, output_options, quiet_option
from cpfast.cli.parsing import Number
from cpfast.cli.reporting import report


@click.command()
@output_options
@click.option("--samples", required=True, type=click.IntRange(min=1), help="Trajectories to make.")
@click.option("--resolution", default=64, show_default=True, help="Cells along each side.")
@click.option("--frames", default=20, show_default=True, help="Frames, one a unit of time.")
@click.option("--viscosity", type=Number(click.FLOAT), default=1e-4, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option(
    "--solve-resolution",
    type=int,
    help="Solve on this finer grid, then subsample.  [default: one that resolves the flow]",
)
@click.option("--device", help="Where to solve.  [default: cuda if there is one, or cpu]")
@json_option
@quiet_option
def generate(out: Path, as_json: bool, quiet: bool, **settings: Any) -> None:
    """Generate two-dimensional Navier-Stokes trajectories.

    A file that already has the same settings is left as it is.
    """
    from cpfast.data import generate_navier_stokes

    with generate_navier_stokes(out, progress=False if quiet else None, **settings) as data:
        facts = {"out": str(out), "shape": data.shape, "metadata": data.metadata}
        report(as_json, facts, f"{out} holds vorticity {list(data.shape)}")
