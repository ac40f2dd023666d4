"""`cpfast inspect`."""

import click

from cpfast.cli.options import json_option, layout_options
from cpfast.cli.reporting import report
from cpfast.storage.text import printable


@click.command()
@click.argument("path")
@layout_options
@json_option
def inspect(path: str, variable: tuple[str, ...], axes: str | None, as_json: bool) -> None:
    """Show what a file, a folder or a URL holds, and how cpfast reads it."""
    from cpfast.workflows.inspecting import inspect_path

    facts, lines = inspect_path(path, variable, axes)
    report(as_json, facts, *map(printable, lines))
