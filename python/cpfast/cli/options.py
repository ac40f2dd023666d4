"""Options that several commands take."""

import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from cpfast.arguments import bytes_in
from cpfast.workflows.from_files import Reading
from cpfast.workflows.inputs import Files

Command = Callable[..., None]


class _Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "size"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if (size := bytes_in(value)) is None:
            self.fail(f"{value!r} is not a size with a unit, such as 500MB or 4GiB.", param, ctx)
        return size


class _Span(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "start:stop"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> slice:
        if re.fullmatch(r"(-?\d+)?:(-?\d+)?(:0*[1-9]\d*)?", value) is None:
            self.fail(f"{value!r} is not a slice as in Python, such as 0:100 or 10:.", param, ctx)
        return slice(*(int(part) if part else None for part in value.split(":")))


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
quiet_option = click.option("--quiet", is_flag=True, help="Show no progress.")
output_options = together(
    click.option(
        "--out", required=True, type=click.Path(path_type=Path), help="The file to write."
    ),
    click.option("--overwrite", is_flag=True, help="Replace it if it exists."),
)
layout_options = together(
    click.option("--variable", multiple=True, help="A variable to read; repeat for more."),
    click.option("--axes", help="The names of the stored axes, as in sample,x,y,time."),
)
span_options = together(
    click.option("--samples", type=_Span(), help="Use only these samples, as in 0:500."),
    click.option("--frames", type=_Span(), help="Use only these frames, as in 10:20."),
)
forecast_options = together(
    layout_options,
    click.option("--scale", metavar="FILE", help="A std or other scale, of PRED's shape."),
    click.option("--upper", metavar="FILE", help="Upper quantiles; PRED then has the lower ones."),
    click.option("--members", metavar="DIM", help="PRED is an ensemble along this dimension."),
    click.option(
        "--strata",
        metavar="FILE",
        help="A label a line for PRED's samples; or season, month or a coordinate of the samples.",
    ),
    span_options,
    click.option(
        "--memory", type=_Size(), default="1GiB", show_default=True, help="The budget for arrays."
    ),
    json_option,
    quiet_option,
)
truth_options = together(
    click.option("--truth-axes", help="TRUTH's stored axes, if --axes does not fit it."),
    click.option("--truth-samples", type=_Span(), help="TRUTH's samples, if not --samples."),
    click.option("--truth-frames", type=_Span(), help="TRUTH's frames, if not --frames."),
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
    click.option("--mask", metavar="FILE", help="An array that is true where a cell counts."),
)


def take_inputs(options: dict[str, Any]) -> tuple[Files, Reading]:
    """Remove from a command's `options` those that say what to read, and how."""
    files = Files(
        **{each.name: options.pop(each.name) for each in fields(Files) if each.name in options}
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
    return files, Reading(options.pop("memory"), options.pop("quiet"))
