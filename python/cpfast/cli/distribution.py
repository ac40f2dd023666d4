"""`cpfast distribution`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.choices import ACCURACY, SCORES
from cpfast.cli.options import (
    dataset_options,
    forecast_options,
    no_fit_option,
    output_options,
    take_inputs,
    truth_options,
)
from cpfast.cli.parsing import Number, StrictGroup, one_of
from cpfast.cli.reporting import report

_FILE = click.argument("path", metavar="DISTRIBUTION", type=click.Path(path_type=Path))


@click.group(cls=StrictGroup)
def distribution() -> None:
    """Give quantiles, and the chance of passing a threshold."""


@distribution.command()
@click.argument("pred")
@click.argument("truth")
@output_options
@click.option(
    "--accuracy", type=Number(), default=ACCURACY, show_default=True,
    help="A cell keeps at most about 1 / accuracy scores.",
)  # fmt: skip
@click.option(
    "--confidence", type=Number(), help="The chance that a quantile holds for these very samples."
)
@click.option("--low", type=Number(), help="The least value that the quantity can take.")
@click.option("--high", type=Number(), help="The largest value that the quantity can take.")
@click.option("--period", type=Number(), help="For a quantity on a circle, such as 360.")
@click.option("--score", type=one_of(SCORES), help="Rank log(truth / pred), not the error.")
@truth_options
@forecast_options
@no_fit_option
def calibrate(out: Path, as_json: bool, **options: Any) -> None:
    """Calibrate a distribution from forecasts and their truths.

    The files are read as by `cpfast calibrate`.
    """
    files, reading = take_inputs(options)
    limits = options.pop("low"), options.pop("high")
    options["limits"] = None if limits == (None, None) else limits
    from cpfast.workflows.distributions import calibrate_files

    made, samples = calibrate_files(files, reading, out, **options)
    report(as_json, {"out": str(out), "samples": samples}, repr(made), f"Saved {out}")


@distribution.command()
@_FILE
@click.argument("pred")
@dataset_options
@click.option(
    "--quantile", "levels", type=Number(), multiple=True, metavar="LEVEL",
    help="Write the quantile at this level, such as 0.9; repeat for more.",
)  # fmt: skip
@click.option(
    "--exceedance", "thresholds", type=Number(), multiple=True, metavar="THRESHOLD",
    help="Write the chance that the truth is above this value; repeat for more.",
)  # fmt: skip
@forecast_options
@no_fit_option
def predict(path: Path, out: str, as_json: bool, **options: Any) -> None:
    """Give quantiles and exceedance probabilities for new forecasts.

    Writes arrays such as `quantile_0.9` and `exceedance_0`, in the formats of `cpfast predict`.
    """
    if not options["levels"] and not options["thresholds"]:
        raise click.UsageError("Say what to write, with --quantile or --exceedance.")
    options["thresholds"] = [*map(float, options["thresholds"])]
    files, reading = take_inputs(options)
    from cpfast.workflows.distributions import predict_files

    names, shape = predict_files(path, files, reading, out, **options)
    facts = {"out": out, "arrays": names, "shape": shape}
    report(as_json, facts, f"Saved {', '.join(names)}, each {list(shape)}, in {out}")


@distribution.command()
@_FILE
@click.argument("pred")
@click.argument("truth")
@click.option(
    "--threshold", type=Number(), help="Also give the Brier score and reliability for this value."
)
@truth_options
@forecast_options
@no_fit_option
def evaluate(path: Path, threshold: float | None, as_json: bool, **options: Any) -> None:
    """Measure a distribution's CRPS and calibration on test samples."""
    value = None if threshold is None else float(threshold)
    files, reading = take_inputs(options)
    from cpfast.workflows.distributions import evaluate_files

    found = evaluate_files(path, files, reading, value)
    names = ["crps", "miscalibration_area", "truths", "failed"]
    names += [] if threshold is None else ["brier_score", "reliability", "base_rate"]
    report(as_json, {name: getattr(found, name) for name in names}, repr(found))
