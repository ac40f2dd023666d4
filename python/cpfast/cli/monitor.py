"""`cpfast monitor`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.options import (
    json_option,
    layout_options,
    output_options,
    quiet_option,
    span_options,
)
from cpfast.cli.parsing import Number, StrictGroup
from cpfast.cli.reporting import report
from cpfast.workflows.files import Files

ALARM = 3
_MOST_LISTED = 20
_SHARE = Number(click.FloatRange(0, 1, min_open=True, max_open=True))
_clusters_option = click.option(
    "--clusters",
    metavar="FILE",
    help="Which samples depend on each other: a label a line, or a coordinate of the samples.",
)


@click.group(cls=StrictGroup)
def monitor() -> None:
    """Tell when a model's inputs are unlike the calibration inputs."""


@monitor.command()
@click.argument("pred", metavar="REFERENCE")
@output_options
@click.option("--mask", metavar="FILE", help="An array that is true where a cell counts.")
@click.option("--periodic", is_flag=True, help="The grid wraps around along every space axis.")
@click.option("--mesh", is_flag=True, help="The cells are a mesh's points, with no spectrum.")
@click.option(
    "--false-alarm", type=_SHARE, default=0.01, show_default=True,
    help="A bound on the chance of ever raising a false alarm.",
)  # fmt: skip
@_clusters_option
@layout_options
@span_options
@json_option
def fit(out: Path, as_json: bool, **options: Any) -> None:
    """Make a monitor from the inputs of the calibration samples.

    Of mesh files it watches the coordinates, the normals and any --variable.
    """
    from cpfast.workflows.monitoring import fit_monitor

    own = {name: options.pop(name) for name in ("overwrite", "periodic", "mesh", "false_alarm")}
    made = fit_monitor(Files(**options), out, **own)
    facts = {"out": str(out), "least_p_value": made.least_p_value}
    report(as_json, facts, repr(made), f"Saved {out}")


@monitor.command()
@click.argument("path", metavar="MONITOR", type=click.Path(path_type=Path))
@click.argument("pred", metavar="INPUTS")
@click.option(
    "--level", type=_SHARE, default=0.05, show_default=True, help="Flag p-values up to this."
)
@click.option(
    "--update",
    is_flag=True,
    help=f"Add INPUTS to the stream in MONITOR, and exit with code {ALARM} if the alarm is on.",
)
@_clusters_option
@layout_options
@span_options
@json_option
@quiet_option
def check(path: Path, level: float, update: bool, as_json: bool, quiet: bool, **files: Any) -> None:
    """Give each new input a p-value, and say why the unusual ones are."""
    from cpfast.workflows.monitoring import check_files

    used, p_values, causes, names = check_files(path, Files(**files), update=update, quiet=quiet)
    if level < used.least_p_value:
        least = f"{used.least_p_value:.3g}"
        click.echo(f"Warning: nothing can be flagged, as no p-value is below {least}.", err=True)
    flagged = [i for i, p_value in enumerate(p_values) if p_value <= level]
    lines = [f"{len(flagged)} of {len(p_values)} inputs have p ≤ {level:g}."]
    if flagged:
        lines.append("input  p-value  cause")
    lines += [
        f"{i:>5}  {p_values[i]:>7.4f}  {causes[i]}" + (f"  ({names[i]})" if names else "")
        for i in flagged[:_MOST_LISTED]
    ]
    if len(flagged) > _MOST_LISTED:
        lines.append(f"and {len(flagged) - _MOST_LISTED:,} more; --json lists them all")
    facts = {"flagged": flagged, "p_values": p_values, "causes": causes} | (
        {"names": names} if names else {}
    )
    facts_of_stream = {"time": used.time, "alarm_time": used.alarm_time}
    report(as_json, facts | facts_of_stream, repr(used), *lines)
    if update and used.alarm_time:
        click.echo(f"The alarm went off at input {used.alarm_time} of the stream.", err=True)
        raise click.exceptions.Exit(ALARM)
