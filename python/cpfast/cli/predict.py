"""`cpfast predict`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.options import (
    dataset_options,
    feature_option,
    forecast_options,
    no_fit_option,
    take_inputs,
)
from cpfast.cli.reporting import report


@click.command()
@click.argument("band_file", metavar="BAND", type=click.Path(path_type=Path))
@click.argument("pred")
@dataset_options
@feature_option
@forecast_options
@no_fit_option
def predict(band_file: Path, out: str, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Put a band around new forecasts.

    Writes `lower` and `upper` with PRED's coordinates and units, as zarr or netCDF if --out ends in
    .zarr or .nc. There, several variables get arrays of their own, such as `t_lower`. Any other
    name gives HDF5 arrays [sample, time, channel, *space]. For quantiles and exceedance
    probabilities, see `cpfast distribution`.

    For meshes, --out is a folder. It gets a copy of each file, with further arrays such as
    `p_lower`, `p_upper` and `p_width`.
    """
    files, reading = take_inputs(options)
    from cpfast.workflows.bounds import band_with_bounds, predict_files
    from cpfast.workflows.mesh_results import predict_meshes
    from cpfast.workflows.paths import check_dataset_output

    core = band_with_bounds(band_file, files)
    if core.spec.schema.meshes:
        written, arrays = predict_meshes(core, files, reading, out, overwrite=overwrite)
        saved = f"{len(written)} mesh{'' if len(written) == 1 else 'es'} with {', '.join(arrays)}"
        results = {"out": out, "files": [*map(str, written)], "arrays": arrays}
        report(as_json, results, f"Saved {saved} in {out}")
        return
    check_dataset_output(out, [str(band_file), *files.read], overwrite=overwrite)
    shape, axes = predict_files(core, files, reading, out, overwrite=overwrite)
    facts = {"out": out, "shape": shape, "axes": axes}
    report(as_json, facts, f"Saved lower and upper, each {list(shape)}, in {out}")
