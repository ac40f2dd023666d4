"""`cpfast predict`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.options import dataset_options, forecast_options, take_inputs
from cpfast.cli.reporting import report


@click.command()
@click.argument("band_file", metavar="BAND", type=click.Path(path_type=Path))
@click.argument("pred")
@dataset_options
@forecast_options
def predict(band_file: Path, out: str, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Put a band around new forecasts.

    Writes `lower` and `upper` with PRED's coordinates and units, as zarr or netCDF if --out ends in
    .zarr or .nc. There, several variables get arrays of their own, such as `t_lower`. Any other
    name gives HDF5 arrays [sample, time, channel, *space]. For quantiles and exceedance
    probabilities, see `cpfast distribution`.
    """
    files, reading = take_inputs(options)
    from cpfast.workflows.bounds import predict_files

    shape, axes = predict_files(band_file, files, reading, out, overwrite=overwrite)
    facts = {"out": out, "shape": shape, "axes": axes}
    report(as_json, facts, f"Saved lower and upper, each {list(shape)}, in {out}")
