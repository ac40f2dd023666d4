"""`cpfast study`."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cpfast.cli.parsing import Number, one_of
from cpfast.cli.reporting import as_text
from cpfast.study.settings import GENERATOR_SETTINGS, OPERATORS, PRESETS, flag

Command = Callable[..., None]


class _Names(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Some of `choices`, separated by commas."""

    name = "a,b,..."

    def __init__(self, *choices: str) -> None:
        self._choice = one_of(choices)

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, ...]:
        return tuple(self._choice.convert(name.strip(), param, ctx) for name in value.split(","))


_ONE, _TWO, _REAL = click.IntRange(min=1), click.IntRange(min=2), Number(click.FLOAT)
_SETTINGS: dict[str, tuple[Any, str]] = {
    "operators": (_Names(*OPERATORS), "Models to compare, among fno, uno and tfno."),
    "train": (_ONE, "Trajectories to train on."),
    "validation": (_ONE, "Trajectories for the validation loss."),
    "calibration": (_ONE, "Trajectories that set the band."),
    "test": (_TWO, "Trajectories that judge the methods."),
    "resolution": (click.IntRange(8, 4096), "Cells along each side of the generated data."),
    "solve_factor": (_ONE, "Generate on a grid this many times finer, then subsample."),
    "viscosity": (_REAL, "The generated flow's viscosity; a lower one needs a finer grid."),
    "history": (_ONE, "Frames that the model sees."),
    "steps": (_ONE, "Frames that it predicts."),
    "kinds": (
        _Names("scalar", "pseudoscalar", "vector", "pseudovector"),
        "How DATA's channels rotate, in order, as in scalar,vector.",
    ),
    "modes": (_TWO, "Fourier modes along each space axis."),
    "width": (_TWO, "Hidden channels."),
    "cycles": (_TWO, "Cosine cycles; each gives a member of the ensemble."),
    "epochs_per_cycle": (_ONE, "Epochs in each cycle."),
    "unroll": (_ONE, "Steps of the rollout in the training loss, at most --steps."),
    "windows": (_ONE, "Training windows from each trajectory in an epoch."),
    "batch_size": (_ONE, "Windows in each update."),
    "max_learning_rate": (_REAL, "The learning rate at a cycle's start."),
    "min_learning_rate": (_REAL, "The learning rate at a cycle's end."),
    "dropout_rate": (_REAL, "The rate of MC dropout."),
    "dropout_samples": (_TWO, "Rollouts of MC dropout for each trajectory."),
    "alpha": (_REAL, "The share of truths that an interval may miss."),
    "seed": (click.IntRange(0, 2**32 - 1), "Seeds the data, splits, training and dropout."),
}


def _joined(_: object, __: object, lists: tuple[tuple[str, ...], ...]) -> tuple[str, ...] | None:
    return sum(lists, ()) or None


def _setting_options(command: Command) -> Command:
    for name, (kind, text) in reversed(_SETTINGS.items()):
        lists: dict[str, Any] = (
            {"multiple": True, "callback": _joined} if isinstance(kind, _Names) else {}
        )
        command = click.option(flag(name), type=kind, help=text, **lists)(command)
    return command


@click.command()
@click.argument("data", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--preset", type=one_of(PRESETS), default="quick", show_default=True)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The run's folder.  [default: runs/PRESET, or runs/DATA-PRESET]",
)
@click.option("--variable", multiple=True, help="A variable of DATA to read; repeat for more.")
@click.option("--axes", help="The names of DATA's stored axes, as in sample,x,y,time.")
@click.option("--device", help="Where the models run.  [default: cuda if there is one, or cpu]")
@click.option("--quiet", is_flag=True, help="Show no progress.")
@_setting_options
@click.option(
    "--max-score", is_flag=True, default=None, help="Use the largest score as the radius."
)
def study(
    data: Path | None,
    preset: str,
    out: Path | None,
    variable: tuple[str, ...],
    axes: str | None,
    device: str | None,
    quiet: bool,
    **flags: Any,
) -> None:
    """Compare conformal bands, MC dropout and ensembles.

    Trains neural operators on the trajectories in DATA, or on generated Navier-Stokes flow, and
    writes tables, bands and report.html. Run the same command again to resume.

    The preset quick trains one small FNO, cpu all three operators, and paper is full size, for a
    GPU. The flags from --operators on override the preset.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    _check_usage(data, given.keys() | {n for n, v in [("variable", variable), ("axes", axes)] if v})
    import torch
    from rich.console import Console

    from cpfast.data import open_trajectories
    from cpfast.forecast.arguments import as_device
    from cpfast.study.folder import presets_for
    from cpfast.study.run import run_study

    if "operators" in given:
        given["operators"] = tuple(name for name in OPERATORS if name in given["operators"])
    out = out or Path("runs", preset if data is None else f"{data.resolve().stem}-{preset}")
    settings = replace(presets_for(out)[preset], **given)
    target = as_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def say(line: str) -> None:
        if not quiet:
            click.echo(as_text(line), err=True)

    say(f"Study in {out}")
    opened = open_trajectories(data, variables=variable or None, axes=axes) if data else None
    with nullcontext() if opened is None else opened as source:
        bars = not quiet and sys.stderr.isatty()
        outcome = run_study(source, settings, out, device=target, progress=bars, say=say)
    console = Console(markup=False, highlight=False, emoji=False)
    # On a console of the real width, rich would cut figures short to fit a table in.
    unbounded = Console(width=1000, highlight=False)
    for table in outcome.tables:
        console.print(as_text("", table.title), style="bold")
        unbounded.print(table.to_terminal(narrow=console.width < 100))
        console.print(as_text(table.caption), style="dim")
    console.print(as_text("", *outcome.summary, *outcome.results["notes"]))
    for finding in outcome.findings:
        console.print(as_text("", finding.claim), style="bold")
        console.print(as_text(finding.evidence))
    console.print(as_text("", f"Report: {out / 'report.html'}"), soft_wrap=True)


def _check_usage(data: Path | None, given: set[str]) -> None:
    if data is None and (idle := given & {"variable", "axes", "kinds"}):
        raise click.UsageError(f"{flag(min(idle))} describes DATA, and none was given.")
    if data is not None and (idle := given & {*GENERATOR_SETTINGS}):
        raise click.UsageError(f"{flag(min(idle))} is for generated data; DATA is used as it is.")
    if given >= {"alpha", "max_score"}:
        raise click.UsageError("--max-score sets alpha to 1 / (calibration + 1); drop --alpha.")
