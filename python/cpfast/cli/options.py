"""Options that several commands take."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

_UNITS = {
    f"{p}{i}b": (1024 if i else 1000) ** n for n, p in enumerate("kmgt", 1) for i in ("", "i")
}


class _Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "size"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]i?)b?", value.strip().lower())
        if match is None:
            self.fail(f"{value!r} is not a size with a unit, such as 500MB or 4GiB.", param, ctx)
        return int(float(match[1]) * _UNITS[f"{match[2]}b"])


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
forecast_options = together(
    layout_options,
    click.option("--scale", metavar="FILE", help="A std or other scale, of PRED's shape."),
    click.option("--upper", metavar="FILE", help="Upper quantiles; PRED then has the lower ones."),
    click.option("--samples", type=_Span(), help="Use only these samples, as in 0:500."),
    click.option("--frames", type=_Span(), help="Use only these frames of PRED."),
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
        "--climatology",
        nargs=2,
        metavar="FIRST LAST",
        help="With --valid-time, take the record's mean over these times off it.",
    ),
    click.option("--mask", metavar="FILE", help="An array that is true where a cell counts."),
)
