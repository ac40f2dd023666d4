"""From a band and files to bounds."""

from pathlib import Path
from typing import cast

from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import core_of
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.datasets import band_attributes, bound_attributes
from cpfast.samples.forms import LabelledForm
from cpfast.storage.files import PathLike
from cpfast.workflows.files import Files
from cpfast.workflows.from_files import Reading, check_options, load_band
from cpfast.workflows.inputs import open_inputs
from cpfast.workflows.results import Attributes, create_results

_BOUNDS = ("lower", "upper")


def band_with_bounds(band_file: Path, files: Files) -> BandCore:
    core = core_of(load_band(band_file, files))
    if not core.guarantee.has_bounds:
        raise ValueError(
            f"{band_file} has guarantee {core.guarantee.name!r}{core.guarantee.aside}, with no "
            "bounds by cell. Use --guarantee joint."
        )
    return core


def predict_files(
    core: BandCore, files: Files, reading: Reading, out: PathLike, *, overwrite: bool
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Save the bounds in the forecasts' own order, and return their shape and axes."""
    with open_inputs(files) as inputs, reading.budget("predict", inputs.size) as budget:
        check_options(core.spec.schema, inputs.arguments, "band")
        applied = Applied.of(core, max_memory=budget, **inputs.arguments)
        labels = cast(LabelledForm, applied.samples.form).given
        attrs, dtype = band_attributes(applied.core), f"f{applied.bounds_dtype.itemsize}"

        def describe(units: str | None) -> dict[str, Attributes]:
            return {name: bound_attributes(applied.core, name, units) for name in _BOUNDS}

        with (
            applied.bounds_in_batches() as batches,
            create_results(
                out, inputs, labels, describe, attrs, dtype, overwrite=overwrite
            ) as write,
        ):
            for span, bounds in batches:
                for name in _BOUNDS:
                    write(name, span, bounds.pop(0))
    return tuple(labels.sizes.values()), inputs.axes
