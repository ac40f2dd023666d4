"""report.html: one page that holds the tables and every figure."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import jinja2
import torch
from matplotlib.figure import Figure

from cpfast import plots
from cpfast.study.scoring import Trial
from cpfast.study.tables import METHODS, PROTOCOLS, Table

DPI = 100


@dataclass(frozen=True)
class Section:
    """A heading, and PNG images by their captions."""

    title: str
    images: dict[str, bytes]


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI)
    return buffer.getvalue()


def draw_coverage(methods: dict[str, Trial], alpha: float) -> bytes:
    def by_lead(figure: str) -> dict[str, list[float]]:
        return {
            METHODS[name]: [
                torch.nan if lead[figure] is None else lead[figure]
                for lead in trial.figures["by_lead"]
            ]
            for name, trial in reversed(methods.items())
        }

    return to_png(plots.plot_coverage(by_lead("coverage"), by_lead("mean_width"), alpha=alpha))


def draw_trials(
    methods: dict[str, Trial], rotation: dict[str, Trial], alpha: float
) -> list[Section]:
    """The paper's two figures for each method and rotation, on one error scale a channel."""
    trials = {METHODS[name]: trial for name, trial in reversed(methods.items())}
    for name in ("both", "calibration", "test"):
        if name in rotation:
            trials[f"Conformal, rotated: {PROTOCOLS[name]}"] = rotation[name]
    channels = range(methods["conformal"].truth.shape[2])
    limits = [_error_limit(list(trials.values()), channel) for channel in channels]
    calibrations = [_draw_calibration(trial, alpha) for trial in trials.values()]
    _share_value_axis(calibrations)
    sections = []
    for (title, trial), calibration in zip(trials.items(), calibrations, strict=True):
        images = {}
        for channel, limit in zip(channels, limits, strict=True):
            if bool(trial.truth[0, :, channel].isnan().all()):
                continue
            figure = plots.plot_rollout(
                trial.mean[0], trial.std[0], trial.truth[0], channel=channel, error_limit=limit
            )
            which = f", channel {channel}" if len(channels) > 1 else ""
            cut = ", cut at the middle of the last axis" if trial.truth.ndim == 6 else ""
            images[f"The first test trajectory{which}{cut}."] = to_png(figure)
        caption = "Intervals of random test cells, and the calibration curve of the test split."
        images[caption] = to_png(calibration)
        sections.append(Section(title, images))
    return sections


def _error_limit(trials: list[Trial], channel: int) -> float:
    """The largest error or std but for outliers, which would leave the rest of a map black."""
    errors = [
        (t.mean[0, :, channel] - t.truth[0, :, channel]).abs().maximum(t.std[0, :, channel])
        for t in trials
    ]
    finite = [error[error.isfinite()].sort().values for error in errors]
    return max((float(e[int(0.995 * len(e))]) for e in finite if len(e)), default=1.0)


def _draw_calibration(trial: Trial, alpha: float) -> Figure:
    figure = Figure(figsize=(10.4, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    plots.plot_intervals(trial.mean, trial.std, trial.truth, alpha=alpha, ax=left)
    plots.plot_calibration(trial.metrics, ax=right)
    return figure


def _share_value_axis(figures: list[Figure]) -> None:
    """Give the interval plots one scale, so that a wider interval also looks wider."""
    lows, highs = zip(*(figure.axes[0].get_ylim() for figure in figures), strict=True)
    for figure in figures:
        figure.axes[0].set_ylim(min(lows), max(highs))


def render(
    results: dict[str, Any],
    summary: list[str],
    tables: list[Table],
    sections: dict[str, list[Section]],
) -> str:
    """Fill the page; `sections` are each operator's figures."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cpfast.study", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda png: base64.b64encode(png).decode()
    template = environment.get_template("report.html.jinja")
    return template.render(results=results, summary=summary, tables=tables, sections=sections)
