"""`cpfast calibrate`."""

import math
from pathlib import Path
from typing import Any, get_args

import click
import torch

from cpfast.cli.options import forecast_options, output_options, take_inputs, truth_options
from cpfast.cli.reporting import one_line_warnings, report
from cpfast.conformal.bands.band import core_of
from cpfast.conformal.guarantees import GUARANTEES
from cpfast.conformal.tails import Tails
from cpfast.scoring.names import BUILT_IN
from cpfast.workflows.from_files import calibrate_files


@click.command()
@click.argument("pred")
@click.argument("truth")
@output_options
@click.option("--alpha", default=0.05, show_default=True, help="The allowed miss rate.")
@click.option(
    "--confidence", type=float, help="The chance that 1 - alpha holds for these very samples."
)
@click.option("--guarantee", type=click.Choice([*GUARANTEES]), default="cell", show_default=True)
@click.option("--over", help="The axes that form a group, as in x,y.  [default: all]")
@click.option("--fraction", type=float, help="The share of a group for --guarantee fraction.")
@click.option("--tails", type=click.Choice(get_args(Tails)), default="symmetric", show_default=True)
@click.option(
    "--score", type=click.Choice([*BUILT_IN]), help="Rank log(truth / pred), not the error."
)
@click.option("--weights", metavar="FILE", help="An array of cell weights, such as areas.")
@truth_options
@forecast_options
def calibrate(out: Path, as_json: bool, **options: Any) -> None:
    """Calibrate a band from forecasts and their truths.

    PRED and TRUTH are files or folders, or FILE:VARIABLE. They are read once, in batches, and in
    tiles of the field if need be, so they may be far larger than memory.
    """
    files, reading = take_inputs(options)
    with one_line_warnings():
        band, given = calibrate_files(files, reading, out, **options)
    radii = torch.stack([*core_of(band).radii])
    finite = radii[radii.isfinite()]
    facts = {
        "out": str(out),
        "guarantee": band.guarantee,
        "alpha": band.alpha,
        "confidence": band.confidence,
        "samples": given.samples.count,
        "field_shape": band.field_shape,
        "median_radius": float(finite.median()) if len(finite) else math.inf,
        "infinite_radii": int(radii.isinf().sum()),
        "unobserved_radii": int(radii.isnan().sum()),
        "tiles": len(given.state_bytes),
        "state_bytes": max(given.state_bytes),
    }
    report(as_json, facts, repr(band), f"Median radius {facts['median_radius']:.4g}. Saved {out}")
