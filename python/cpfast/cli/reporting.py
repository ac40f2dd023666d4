"""What commands print: results on standard output, progress and warnings on standard error."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from cpfast.storage.text import printable


def one_line(message: object) -> str:
    """Messages quote names from files, whose escape codes must not reach the terminal."""
    return printable(" ".join(str(message).split()))


def as_text(*lines: str) -> str:
    """Lines with their control characters spelt out."""
    return "\n".join(map(printable, "\n".join(lines).split("\n")))


@contextmanager
def one_line_warnings() -> Iterator[None]:
    def show(message: object, *_: object) -> None:
        click.echo(f"Warning: {one_line(message)}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines in which the columns are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def report(as_json: bool, facts: dict[str, Any], *lines: str) -> None:
    click.echo(json.dumps(_strict(facts), indent=2) if as_json else as_text(*lines))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null and the texts that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value
