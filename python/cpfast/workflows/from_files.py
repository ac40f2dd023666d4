"""From files to a band, and what the commands that use a band share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpfast.arguments import as_share
from cpfast.conformal.bands.band import Band, FieldBands
from cpfast.conformal.calibration.calibration_set import CalibrationSet
from cpfast.progress import progress_bar
from cpfast.samples.budget import Budget
from cpfast.samples.partitioned import Key
from cpfast.samples.predictions import Members, Quantiles
from cpfast.samples.schema import Schema
from cpfast.samples.strata import listed
from cpfast.scoring import WrongScoreError
from cpfast.workflows.files import Files
from cpfast.workflows.inputs import Inputs, open_inputs
from cpfast.workflows.paths import check_output, split_argument


@dataclass(frozen=True)
class Reading:
    """How a command reads its files."""

    memory: int
    quiet: bool

    @contextmanager
    def budget(self, name: str, size: int) -> Iterator[Budget]:
        """With a bar that counts the values that are done, and shows only on a terminal."""
        with progress_bar(
            total=size, desc=name, unit=" values", unit_scale=True, disable=self.quiet or None
        ) as bar:
            yield Budget(self.memory, "--memory", bar.update)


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
    with open_inputs(files) as inputs, reading.budget("calibrate", inputs.size) as budget:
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


def _axis_numbers(over: str | None, inputs: Inputs) -> list[int] | None:
    if over is None:
        return None
    axes, own = inputs.axes, inputs.labels.dims
    numbers = {"lead": 1} | {name: i for dims in (own, axes) for i, name in enumerate(dims) if i}
    names = [name.strip() for name in over.split(",")]
    if not set(names) <= numbers.keys():
        raise ValueError(f"--over is {over!r}. Choose among the axes {','.join(axes[1:])}.")
    return [numbers[name] for name in names]


def check_options(schema: Schema, arguments: dict[str, Any], kind: str) -> None:
    """Refuse, in the command line's words, what a band or a distribution cannot be used on."""
    if schema.history:
        raise ValueError(
            f"the {kind}'s fitted scale needs each forecast's history, and commands read none. Use "
            f"the {kind} in Python, and pass history= to its methods."
        )
    if schema.features and not schema.meshes:
        raise ValueError(
            f"the {kind}'s fitted scale needs features, which commands read only for meshes. Use "
            f"the {kind} in Python, and pass features= to its methods."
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
