"""`cpfast predict`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.options import forecast_options, output_options, take_inputs
from cpfast.cli.reporting import report
from cpfast.workflows.from_files import predict_files


@click.command()
@click.argument("band_file", metavar="BAND", type=click.Path(path_type=Path))
@click.argument("pred")
@output_options
@forecast_options
def predict(band_file: Path, out: Path, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Put a band around new forecasts.

    Writes HDF5 arrays `lower` and `upper`, each [sample, time, channel, *space], with PRED's
    coordinates and units. The file also opens as netCDF. For quantiles and exceedance
    probabilities, see `cpfast distribution`.
    """
    files, reading = take_inputs(options)
    shape, axes = predict_files(band_file, files, reading, out, overwrite=overwrite)
    facts = {"out": str(out), "shape": shape, "axes": axes}
    report(as_json, facts, f"Saved lower and upper, each {list(shape)}, in {out}")
