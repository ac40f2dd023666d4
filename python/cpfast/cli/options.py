"""Options that several commands take."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cpfast.cli.parsing import Span
from cpfast.workflows.files import Files

if TYPE_CHECKING:
    from cpfast.workflows.from_files import Reading

Command = Callable[..., None]


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _only_in_python(flag: str, reason: str) -> Callable[[Any], Any]:
    """An option that users of the Python calls will try. It is refused, and `--help` omits it."""

    def refuse(ctx: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            raise click.UsageError(f"{flag} is only available in Python, because {reason}", ctx)

    return click.option(
        flag, is_flag=False, flag_value="", callback=refuse, hidden=True, is_eager=True,
        expose_value=False,
    )  # fmt: skip


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet_option = click.option("--quiet", is_flag=True, help="Show no progress.")
output_options = together(
    click.option(
        "--out", required=True, type=click.Path(path_type=Path), help="The file to write."
    ),
    click.option("--overwrite", is_flag=True, help="Replace it if it exists."),
)
dataset_options = together(
    click.option(
        "--out", required=True, metavar="PATH", help="The .zarr, .nc or .h5 to write, or its URL."
    ),
    click.option("--overwrite", is_flag=True, help="Replace it if it exists."),
)
layout_options = together(
    click.option("--variable", multiple=True, help="A variable to read; repeat for more."),
    click.option("--axes", help="The names of the stored axes, as in sample,x,y,time."),
)
span_options = together(
    click.option(
        "--samples", type=Span(), help="Use only these samples, as in 0:500 or 2019-03:2019-11."
    ),
    click.option(
        "--frames",
        type=Span(single=True),
        help="Use only these frames, as in 10:20, or one, as in 0.",
    ),
)
spread_options = together(
    click.option("--scale", metavar="FILE", help="A std or other scale, of PRED's shape."),
    click.option("--upper", metavar="FILE", help="Upper quantiles; PRED then has the lower ones."),
    click.option("--members", metavar="DIM", help="PRED is an ensemble along this dimension."),
    click.option(
        "--strata",
        metavar="FILE",
        help="A label a line for PRED's samples; or season, month or a coordinate of the samples.",
    ),
)
FIT_REASON = (
    "a fit on a grid needs its samples in memory together, and a command reads them in batches. "
    "Call cpfast.calibrate(..., fit_scale=...) and save the band. It keeps its fit, so predict and "
    "evaluate take it with no option. For mesh files, cpfast calibrate has the option."
)
no_fit_option = _only_in_python("--fit-scale", FIT_REASON)
feature_option = click.option(
    "--feature",
    multiple=True,
    metavar="ARRAY",
    help="For a fit on meshes: an array to use beside coordinates and normals; repeat for more.",
)
forecast_options = together(
    layout_options,
    spread_options,
    span_options,
    click.option(
        "--memory", metavar="SIZE", default="1GiB", show_default=True, help="The budget for arrays."
    ),
    json_option,
    quiet_option,
    _only_in_python(
        "--history",
        "a history is the input of a fitted scale, and commands neither fit one nor read its "
        "frames. Pass history= to cpfast.calibrate, and then to the band's interval or evaluate.",
    ),
)
truth_options = together(
    click.option("--truth-axes", help="TRUTH's stored axes, if --axes does not fit it."),
    click.option("--truth-samples", type=Span(), help="TRUTH's samples, if not --samples."),
    click.option("--truth-frames", type=Span(single=True), help="TRUTH's frames, if not --frames."),
    click.option(
        "--valid-time", is_flag=True, help="TRUTH is one record: look it up at init + lead."
    ),
    click.option(
        "--lead-offset", metavar="DURATION", help="With --valid-time, add this to each lead: -12h."
    ),
    click.option(
        "--climatology",
        nargs=2,
        metavar="FIRST LAST",
        help="With --valid-time, take the record's mean over these times off it.",
    ),
    click.option(
        "--clusters",
        metavar="FILE",
        help="As --strata: labels of samples that depend on each other.",
    ),
    click.option("--mask", metavar="FILE", help="An array that is true where a cell counts."),
)


def take_inputs(options: dict[str, Any]) -> tuple[Files, "Reading"]:
    """Remove from a command's `options` those that say what to read, and how."""
    files, memory = take_files(options), options.pop("memory")

    from cpfast.arguments import bytes_in
    from cpfast.workflows.from_files import Reading

    if (size := bytes_in(memory)) is None:
        message = f"{memory!r} is not a size with a unit, such as 500MB or 4GiB."
        raise click.BadParameter(message, param_hint="'--memory'")
    return files, Reading(size, options.pop("quiet"))


def take_files(options: dict[str, Any]) -> Files:
    files = Files(
        **{field.name: options.pop(field.name) for field in fields(Files) if field.name in options}
    )
    if files.members is not None and (files.scale or files.upper):
        raise click.UsageError(
            "--members gives the centre and the scale; drop --scale and --upper."
        )
    if files.climatology and not files.valid_time:
        raise click.UsageError("--climatology is the mean of a record, so it needs --valid-time.")
    if files.lead_offset is not None and not files.valid_time:
        raise click.UsageError(
            "--lead-offset moves the times in a record, so it needs --valid-time."
        )
    if files.valid_time and (files.truth_samples or files.truth_frames):
        raise click.UsageError("--valid-time picks the truths; drop --truth-samples and -frames.")
    return files
