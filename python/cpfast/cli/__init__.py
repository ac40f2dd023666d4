"""The `cpfast` command. Each subcommand has a module; failures and warnings are worded here.

Help and wrong usage answer at once, so a command imports what needs torch or NumPy only as it runs.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import click

from cpfast.cli import calibrate, evaluate, generate, info, inspect, monitor, online, predict
from cpfast.cli.distribution import distribution
from cpfast.cli.parsing import StrictGroup
from cpfast.cli.reporting import as_text, one_line, one_line_warnings
from cpfast.cli.study import study
from cpfast.errors import without_call

INTERRUPTED = 130  # The shell's code for a process that SIGINT ended.


@contextmanager
def _one_line_failures() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nInterrupted. What was already saved is whole.", err=True)
        raise click.exceptions.Exit(INTERRUPTED) from None
    except click.ClickException as error:
        error.message = as_text(error.message)  # type: ignore[misc]
        raise
    except BrokenPipeError:
        raise  # click ends quietly when the reader of a pipe has gone.
    except (
        ValueError,
        TypeError,
        OSError,
        ImportError,
        FloatingPointError,
        MemoryError,
        getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError),
    ) as error:
        raise click.ClickException(one_line(without_call(error)) or repr(error)) from error


class _Commands(StrictGroup):
    def invoke(self, ctx: click.Context) -> object:
        failures = nullcontext() if ctx.params["traceback"] else _one_line_failures()
        with failures, one_line_warnings():
            return super().invoke(ctx)


@click.group(
    "cpfast",
    cls=_Commands,
    commands=[
        info.info,
        inspect.inspect,
        generate.generate,
        calibrate.calibrate,
        predict.predict,
        evaluate.evaluate,
        distribution,
        online.online,
        monitor.monitor,
        study,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="A share may be 0.05, 0,05, 5% or 1/20.\n\nExit codes: 0 done, 1 failed, 2 wrong usage, "
    "3 coverage too low or alarm on, 130 interrupted.",
)
@click.version_option(package_name="cpfast")
@click.option("--traceback", is_flag=True, help="On a failure, show Python's traceback.")
def main(traceback: bool) -> None:
    """Conformal bands for neural-operator rollouts."""
