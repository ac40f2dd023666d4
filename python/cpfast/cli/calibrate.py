"""`cpfast calibrate`."""

import math
from pathlib import Path
from typing import Any

import click

from cpfast.cli.choices import FITS, GAPS, GUARANTEES, SCORES, TAILS
from cpfast.cli.options import (
    FIT_REASON,
    feature_option,
    forecast_options,
    output_options,
    take_inputs,
    truth_options,
)
from cpfast.cli.parsing import Number, one_of
from cpfast.cli.reporting import report


def _built_in_score(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    if name is not None and name.lower() not in SCORES:
        raise click.UsageError(
            f"--score is {name!r}, and a command has only {', '.join(SCORES)}. A score of your "
            "own is code, so pass it to cpfast.calibrate in Python, as score=."
        )
    return name and name.lower()


@click.command()
@click.argument("pred")
@click.argument("truth")
@output_options
@click.option(
    "--alpha", type=Number(), default=0.05, show_default=True, help="The allowed miss rate."
)
@click.option(
    "--confidence", type=Number(), help="The chance that 1 - alpha holds for these very samples."
)
@click.option("--guarantee", type=one_of(GUARANTEES), help="[default: cell, or average for meshes]")
@click.option(
    "--over", multiple=True, help="The axes that form a group, as in x,y.  [default: all]"
)
@click.option("--fraction", type=Number(), help="The share of a group for --guarantee fraction.")
@click.option("--tails", type=one_of(TAILS), default="symmetric", show_default=True)
@click.option(
    "--gaps",
    type=one_of(GAPS),
    default="whole",
    show_default=True,
    help="Which samples count for a group: those with all its truths, or any.",
)
@click.option("--low", type=Number(), help="The least value that the quantity can take.")
@click.option("--high", type=Number(), help="The largest value that the quantity can take.")
@click.option("--period", type=Number(), help="For a quantity on a circle, such as 360.")
@click.option(
    "--score",
    metavar="|".join(SCORES),
    callback=_built_in_score,
    help="Rank log(truth / pred), not the error.",
)
@click.option(
    "--weights",
    metavar="FILE",
    help="An array of cell weights, such as areas. Meshes use their own, unless it is 'equal'.",
)
@click.option(
    "--fit-scale", type=one_of(FITS), is_flag=False, flag_value="learned",
    help="For meshes: fit the width on a third of them. Alone, it means learned.",
)  # fmt: skip
@feature_option
@truth_options
@forecast_options
def calibrate(out: Path, over: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Calibrate a band from forecasts and their truths.

    PRED and TRUTH are files or folders, or FILE:VARIABLE. They are read once, in batches, and in
    tiles of the field if need be, so they may be far larger than memory.

    A folder or a quoted pattern of .vtu, .vtp or .vtk files holds a mesh for each sample, as in
    `runs:p_pred runs:p`. Files in two folders are paired by name.
    """
    if options["feature"] and options["fit_scale"] is None:
        raise click.UsageError("--feature is an input of a fit, so it needs --fit-scale.")
    files, reading = take_inputs(options)
    import torch

    from cpfast.conformal.bands.band import core_of
    from cpfast.conformal.bands.scorecard import mixes_units
    from cpfast.workflows.from_files import calibrate_files
    from cpfast.workflows.mesh_bands import calibrate_meshes
    from cpfast.workflows.mesh_inputs import names_meshes

    limits = options.pop("low"), options.pop("high")
    options["limits"] = None if limits == (None, None) else limits
    meshes = names_meshes(files)
    if not meshes and options["fit_scale"] is not None:
        raise click.UsageError(f"--fit-scale is only available in Python, because {FIT_REASON}")
    options["guarantee"] = options["guarantee"] or ("average" if meshes else "cell")
    work = calibrate_meshes if meshes else calibrate_files
    band, given = work(files, reading, out, over=",".join(over) or None, **options)
    radii = torch.stack([*core_of(band).radii])
    finite = radii[radii.isfinite()]
    median = float(finite.median()) if len(finite) else math.inf
    spec = core_of(band).spec
    mixed = not (spec.schema.scaled or spec.scorer) and mixes_units(spec.guarantee)
    facts = {
        "out": str(out),
        "guarantee": band.guarantee,
        "alpha": band.alpha,
        "confidence": band.confidence,
        "samples": given.samples.count,
        "field_shape": band.field_shape,
        "median_radius": None if mixed else median,
        "infinite_radii": int(radii.isinf().sum()),
        "unobserved_radii": int(radii.isnan().sum()),
        "tiles": len(given.state_bytes),
        "state_bytes": max(given.state_bytes),
    }
    saved = f"Saved {out}" if mixed else f"Median radius {median:.4g}. Saved {out}"
    report(as_json, facts, repr(band), saved)
