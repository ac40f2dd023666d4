"""From files to a band, and from a band and files to bounds or an evaluation."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from cpfast.arguments import as_share
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band, FieldBands, core_of
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.evaluation import Evaluation
from cpfast.conformal.calibration.calibration_set import CalibrationSet
from cpfast.data.layouts import INTERVALS, INTERVALS_VERSION
from cpfast.labels.labels import units_stated
from cpfast.progress import progress_bar
from cpfast.samples.budget import Budget
from cpfast.samples.forms import LabelledForm
from cpfast.samples.partitioned import Key
from cpfast.samples.predictions import Members, Quantiles
from cpfast.samples.schema import Schema
from cpfast.samples.strata import listed
from cpfast.scoring import WrongScoreError
from cpfast.storage.files import create_stored
from cpfast.workflows.examples import Example, read_examples
from cpfast.workflows.inputs import Files, Inputs, open_inputs
from cpfast.workflows.intervals import BOUNDS, create_bounds
from cpfast.workflows.paths import check_output, split_argument


@dataclass(frozen=True)
class Reading:
    """How a command reads its files."""

    memory: int
    quiet: bool

    @contextmanager
    def budget(self, name: str, inputs: Inputs) -> Iterator[Budget]:
        """With a bar that counts the values that are done, and shows only on a terminal."""
        size, hidden = math.prod(inputs.labels.sizes.values()), self.quiet or None
        with progress_bar(
            total=size, desc=name, unit=" values", unit_scale=True, disable=hidden
        ) as bar:
            yield Budget(self.memory, "--memory", bar.update)


class Lead(NamedTuple):
    lead: int
    coverage: float
    mean_width: float


class Evaluated(NamedTuple):
    """An evaluation, and what a report of it takes from the files."""

    result: Evaluation
    leads: list[Lead]
    examples: list[Example]
    channels: tuple[str, ...]
    units: object


def calibrate_files(
    files: Files,
    reading: Reading,
    out: Path,
    *,
    overwrite: bool,
    alpha: float,
    over: str | None,
    **options: Any,
) -> tuple[Band, CalibrationSet]:
    """Save the band, and return it with what it was made of. `options` are `calibrate`'s."""
    check_output(out, files.read, overwrite=overwrite)
    share = as_share(alpha, "--alpha")
    with open_inputs(files) as inputs, reading.budget("calibrate", inputs) as budget:
        axes = _axis_numbers(over, inputs)
        given = CalibrationSet.of(max_memory=budget, over=axes, **inputs.arguments, **options)
        band = Band(*given.cores([share]))
    band.save(out, overwrite=overwrite)
    return band, given


def load_band(path: Path, files: Files) -> Band:
    """From a file with the bands of several fields, the one whose variable is read."""
    try:
        band: Band | FieldBands = Band.load(path)
    except WrongScoreError as error:
        raise ValueError(
            f"{path} was calibrated with a user's own score, which is code that a command cannot "
            "be given. Use the band in Python: Band.load(path, score=...)."
        ) from error
    except ValueError as error:
        if "holds a cpfast.distribution" not in str(error):
            raise
        raise ValueError(
            f"{path} holds a distribution. Use cpfast distribution predict or evaluate."
        ) from error
    return band if isinstance(band, Band) else band[field_read(path, "bands", [*band], files)]


def field_read(path: Path, held: str, keys: Sequence[Key], files: Files) -> str:
    """Of the several that a file holds, the one whose variable is read."""
    variable = split_argument(files.pred)[1]
    names = [variable] if variable else files.variable
    if len(names) != 1 or names[0] not in keys:
        raise ValueError(
            f"{path} holds the {held} of several fields, and a command takes one at a time. Choose "
            f"one of {listed(keys)} with --variable."
        )
    return names[0]


def evaluate_files(band: Band, files: Files, reading: Reading, *, examples: bool) -> Evaluated:
    core = core_of(band)
    with (
        open_inputs(files, core.spec.schema.labels) as inputs,
        reading.budget("evaluate", inputs) as budget,
    ):
        applied = _applied(core, inputs, budget)
        result = applied.evaluate()
        shown = [*read_examples(applied, result)] if examples else []
        units = units_stated(inputs.labels)
        return Evaluated(result, _by_lead(applied, result), shown, inputs.pred.channels, units)


def predict_files(
    band_file: Path, files: Files, reading: Reading, out: Path, *, overwrite: bool
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Save the bounds in the forecasts' own order, and return their shape and axes."""
    check_output(out, [str(band_file), *files.read], overwrite=overwrite)
    core = core_of(load_band(band_file, files))
    if not core.guarantee.has_bounds:
        raise ValueError(
            f"{band_file} has guarantee {core.guarantee.name!r}{core.guarantee.aside}, with no "
            "bounds by cell. Use --guarantee joint."
        )
    with open_inputs(files) as inputs, reading.budget("predict", inputs) as budget:
        applied = _applied(core, inputs, budget)
        labels, dtype = (
            cast(LabelledForm, applied.samples.form).given,
            f"f{applied.bounds_dtype.itemsize}",
        )
        with (
            applied.bounds_in_batches() as batches,
            create_stored(
                out, INTERVALS, INTERVALS_VERSION, overwrite=overwrite, lazy=BOUNDS
            ) as file,
        ):
            datasets = create_bounds(
                file, applied.core, labels, inputs.axes, dtype, units_stated(inputs.labels)
            )
            for span, bounds in batches:
                for dataset in datasets:
                    dataset[span] = bounds.pop(0)
                file.check()
    return tuple(labels.sizes.values()), inputs.axes


def _axis_numbers(over: str | None, inputs: Inputs) -> list[int] | None:
    if over is None:
        return None
    axes, own = inputs.axes, inputs.labels.dims
    numbers = {"lead": 1} | {name: i for dims in (own, axes) for i, name in enumerate(dims) if i}
    names = [name.strip() for name in over.split(",")]
    if not set(names) <= numbers.keys():
        raise ValueError(f"--over is {over!r}. Choose among the axes {','.join(axes[1:])}.")
    return [numbers[name] for name in names]


def _applied(core: BandCore, inputs: Inputs, budget: Budget) -> Applied:
    check_options(core.spec.schema, inputs, "band")
    return Applied.of(core, max_memory=budget, **inputs.arguments)


def check_options(schema: Schema, inputs: Inputs, kind: str) -> None:
    """Refuse, in the command line's words, what a band or a distribution cannot be used on."""
    arguments = inputs.arguments
    if schema.history:
        raise ValueError(
            f"the {kind}'s fitted scale needs each forecast's history, and commands read none. Use "
            f"the {kind} in Python, and pass history= to its methods."
        )
    members = isinstance(arguments["pred"], Members)
    for option, needed, given in (
        ("members", bool(schema.members), members),
        ("scale", schema.scaled, members or "scale" in arguments),
        ("upper", schema.quantiles, isinstance(arguments["pred"], Quantiles)),
        ("strata", schema.strata, "strata" in arguments),
    ):
        if needed != given:
            raise ValueError(
                f"the {kind} was calibrated {'with' if needed else 'without'} --{option}, so "
                f"{'give it here too' if needed else 'leave it out'}."
            )


def _by_lead(applied: Applied, result: Evaluation) -> list[Lead]:
    """In the band's order."""
    form, guarantee = cast(LabelledForm, applied.samples.form), applied.core.guarantee
    frames = form.given.dims[1]
    if form.given.sizes[frames] == 1 or not (
        axis := form.target.dims.index(form.found.names[frames])
    ):
        return []
    if not guarantee.has_bounds and axis in guarantee.over:
        return []
    pairs = zip(
        result.coverage_along(axis).tolist(), result.width_along(axis).tolist(), strict=True
    )
    return [Lead(lead, *pair) for lead, pair in enumerate(pairs, 1)]
