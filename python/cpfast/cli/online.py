"""`cpfast online`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.options import (
    dataset_options,
    json_option,
    layout_options,
    span_options,
    spread_options,
    take_files,
)
from cpfast.cli.reporting import report


@click.command()
@click.argument("state", type=click.Path(path_type=Path))
@click.argument("pred")
@click.argument("truth", metavar="RECORD")
@click.option(
    "--band", type=click.Path(path_type=Path), help="The band to start from, if there is no STATE."
)
@dataset_options
@layout_options
@click.option("--truth-axes", help="The names of RECORD's stored axes.")
@click.option(
    "--lead-offset", metavar="DURATION", help="Add this to each lead to find its truth: -12h."
)
@click.option("--mask", metavar="FILE", help="An array that is true where a truth counts.")
@spread_options
@span_options
@json_option
def online(
    state: Path, band: Path | None, out: str, overwrite: bool, as_json: bool, **options: Any
) -> None:
    """Take one step of a daily cycle.

    It learns from the truths in RECORD, writes the bounds of the new forecasts in PRED, and then
    replaces STATE. Both files need dates. Running it again, or twice at once, counts nothing twice.
    """
    files = take_files(options | {"valid_time": True})

    from cpfast.workflows.daily import step_files

    stepped = step_files(state, band, files, out, overwrite=overwrite)
    tracked, issued = stepped.online, stepped.issued
    facts = {
        "out": out,
        "state": str(state),
        "issued": issued,
        "new_dates": stepped.observed,
        "time": tracked.time,
        "coverage": tracked.coverage,
    }
    saved = f"Saved the bounds of {issued} forecast{'' if issued == 1 else 's'} in {out}"
    report(
        as_json, facts, repr(tracked), saved if issued else f"No forecast is new; {out} is kept."
    )
