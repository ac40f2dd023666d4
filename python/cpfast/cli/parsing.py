"""Values as people type them on a command line."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import click

_DATE = r"\d{4}-(?:0[1-9]|1[0-2])(?:-[0-3]\d(?:[T ]\d\d(?::\d\d){0,2})?)?"


class StrictGroup(click.Group):
    """Refuses an option that has one value and is given twice, where click would keep the last."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            trial = click.Context(command, ctx, name, resilient_parsing=True)
            *_, given = command.make_parser(trial).parse_args(rest.copy())
            for option, count in Counter(given).items():
                if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                    message = f"{option.opts[0]} is given {count} times. It takes one value."
                    raise click.UsageError(message, trial)
        return name, command, rest


class Number(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """0.05, 0,05, 5% or 1/20. A ratio stays exact, unless the type `floats` then checks it."""

    name = "number"

    def __init__(self, floats: Any = None) -> None:
        self._floats = floats

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = str(value).strip()
        if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):  # That comma may mark thousands.
            text = text.replace(",", ".")
        number: float | Fraction
        try:
            if "/" in text:
                number = Fraction(*map(int, text.split("/", 1)))
            else:
                number = float(Decimal(text[:-1]) / 100 if text.endswith("%") else text)
            # NaN would pass for a number within any range.
            valid = not (math.isnan(number) and isinstance(self._floats, click.FloatRange))
        except (ValueError, ArithmeticError):
            valid = False
        if not valid:
            self.fail(f"{value!r} is not a number such as 0.05, 5% or 1/20.", param, ctx)
        return number if self._floats is None else self._floats.convert(number, param, ctx)


class Span(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A slice of positions, or of dates as text. With `single`, a lone number is one position."""

    name = "start:stop"

    def __init__(self, *, single: bool = False) -> None:
        self._single = single

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> slice:
        text = re.sub(r"\s*:\s*", ":", value.strip())
        if re.fullmatch(r"(-?\d+)?:(-?\d+)?(:0*[1-9]\d*)?", text):
            return slice(*(int(part) if part else None for part in text.split(":")))
        if re.fullmatch(_DATE, text):
            return slice(text, text)
        if dates := re.fullmatch(f"({_DATE})?:({_DATE})?", text):
            return slice(*dates.groups())
        if not re.fullmatch(r"-?\d+", text):
            self.fail(
                f"{value!r} is neither a slice as in Python, such as 0:100 or 10:, nor dates with "
                "the year first, such as 2019-03-01:2019-11-30.",
                param,
                ctx,
            )
        start, stop = int(text), int(text) + 1 or None
        if not self._single:
            self.fail(
                f"{text} could be a count or a position. Give a slice: :{text} for those before "
                f"that position, or {text}:{stop or ''} for that one alone.",
                param,
                ctx,
            )
        return slice(start, stop)


def one_of(choices: Iterable[str]) -> "click.Choice[str]":
    return click.Choice([*choices], case_sensitive=False)
