"""From files to a distribution, and from one and files to quantiles, chances or an evaluation."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from cpfast.arguments import Share, as_share
from cpfast.distributions.arguments import as_threshold
from cpfast.distributions.calibrating import samples_for, tabulate
from cpfast.distributions.core import DistributionCore
from cpfast.distributions.distribution import Distribution, cores_of
from cpfast.distributions.evaluation import DistributionEvaluation, evaluate
from cpfast.samples.forms import LabelledForm
from cpfast.samples.partitioned import Partitioned
from cpfast.storage.files import PathLike
from cpfast.workflows.files import Files
from cpfast.workflows.from_files import Reading, check_options, field_read
from cpfast.workflows.inputs import open_inputs
from cpfast.workflows.paths import check_dataset_output, check_output
from cpfast.workflows.results import Attributes, create_results

_WORKING_COPIES = 8  # Of a batch, while one result is worked out and put in the file's order.


def calibrate_files(
    files: Files, reading: Reading, out: Path, *, overwrite: bool, accuracy: Share, **options: Any
) -> tuple[Distribution, int]:
    """Save the distribution, and return it with the number of its samples."""
    check_output(out, files.read, overwrite=overwrite)
    share = as_share(accuracy, "accuracy")
    with open_inputs(files) as inputs, reading.budget("calibrate", inputs.size) as budget:
        given = samples_for(max_memory=budget, **inputs.arguments, **options)
        distribution = Distribution(Partitioned({None: tabulate(given, share)}))
    distribution.save(out, overwrite=overwrite)
    return distribution, given.samples.count


def evaluate_files(
    path: Path, files: Files, reading: Reading, threshold: float | None
) -> DistributionEvaluation:
    core = _load(path, files)
    with (
        open_inputs(files, core.spec.schema.labels) as inputs,
        reading.budget("evaluate", inputs.size) as budget,
    ):
        check_options(core.spec.schema, inputs.arguments, "distribution")
        core, applied = core.applied(max_memory=budget, **inputs.arguments)
        return evaluate(
            core, applied, None if threshold is None else as_threshold(threshold, applied)
        )


def predict_files(
    path: Path,
    files: Files,
    reading: Reading,
    out: PathLike,
    *,
    levels: Sequence[Share],
    thresholds: Sequence[float],
    overwrite: bool,
) -> tuple[list[str], tuple[int, ...]]:
    """Save an array for each level and each threshold, and return their names and their shape."""
    check_dataset_output(out, [str(path), *files.read], overwrite=overwrite)
    core, shares = _load(path, files), [as_share(level, "a level") for level in levels]
    by_level = {f"quantile_{float(share):.15g}": share for share in shares}
    by_threshold = {f"exceedance_{value:.15g}": value for value in thresholds}
    with open_inputs(files) as inputs, reading.budget("predict", inputs.size) as budget:
        check_options(core.spec.schema, inputs.arguments, "distribution")
        core, applied = core.applied(max_memory=budget, **inputs.arguments)
        core.warn_if_beyond(shares)
        form = cast(LabelledForm, applied.samples.form)
        limits = [as_threshold(value, applied) for value in by_threshold.values()]

        def describe(units: str | None) -> dict[str, Attributes]:
            return {
                name: {"long_name": f"conformal quantile at the level {float(share):g}"}
                | ({} if units is None else {"units": units})
                for name, share in by_level.items()
            } | {
                name: {
                    "long_name": f"probability of exceeding {value:g} {units or ''}".strip(),
                    "units": "1",
                }
                for name, value in by_threshold.items()
            }

        size = applied.bounds_dtype.itemsize
        fixed = core.scores.nbytes + 64 * math.prod(core.spec.schema.field)
        summary = f"Distribution({core.band.summary()})"
        attrs = {"distribution": summary, "guarantee": core.band.in_words()}
        with (
            applied.batches(fixed, 2 * size, _WORKING_COPIES * size) as batches,
            create_results(
                out, inputs, form.given, describe, attrs, f"f{size}", overwrite=overwrite
            ) as write,
        ):
            for span, batch in batches:
                for name, share in by_level.items():
                    write(name, span, form.restore(*core.quantiles(batch, [share])))
                for name, limit in zip(by_threshold, limits, strict=True):
                    write(name, span, form.restore(core.exceedance(batch, limit[span])))
    return [*by_level, *by_threshold], tuple(form.given.sizes.values())


def _load(path: Path, files: Files) -> DistributionCore:
    cores = cores_of(Distribution.load(path))
    return cores[field_read(path, "distributions", [*cores], files) if cores.is_split else None]
