"""report.html: the study's findings, every figure and the tables."""

from typing import Any

import torch
from matplotlib.figure import Figure

from cpfast import plots
from cpfast.conformal.bands.band import Band
from cpfast.reports.page import Finding, Gallery, Page, Picture, to_png
from cpfast.study.scoring import Trial
from cpfast.study.tables import METHODS, PROTOCOLS, Table, summarise


def draw_band(band: Band, trial: Trial) -> list[Picture]:
    """The first test trajectory, in each channel that has a band."""
    caption = "The conformal band of the first test trajectory{}. Misses are orange."
    pred, truth, space = trial.mean[:1], trial.truth[:1], range(3, trial.truth.ndim)
    return [
        Picture(
            caption.format(which),
            to_png(plots.plot_band(band, pred, truth, channel=channel, space=space)),
        )
        for channel, which in _channels(trial).items()
    ]


def _channels(trial: Trial) -> dict[int, str]:
    """Those that the first trajectory observes, and what a caption says of each."""
    count = trial.truth.shape[2]
    cut = ", cut at the middle of the last axis" if trial.truth.ndim == 6 else ""
    return {
        channel: f", channel {channel}{cut}" if count > 1 else cut
        for channel in range(count)
        if not bool(trial.truth[0, :, channel].isnan().all())
    }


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
    operator: str, methods: dict[str, Trial], rotation: dict[str, Trial], alpha: float
) -> list[Gallery]:
    """The paper's two figures for each method and rotation, on one error scale a channel."""
    trials = {METHODS[name]: trial for name, trial in reversed(methods.items())}
    for name in ("both", "calibration", "test"):
        if name in rotation:
            trials[f"Conformal, with {PROTOCOLS[name]} turned"] = rotation[name]
    channels = range(methods["conformal"].truth.shape[2])
    limits = [_error_limit(list(trials.values()), channel) for channel in channels]
    calibrations = [_draw_calibration(trial, alpha) for trial in trials.values()]
    _share_value_axis(calibrations)
    galleries = []
    for (title, trial), calibration in zip(trials.items(), calibrations, strict=True):
        pictures = []
        first = (trial.mean[0], trial.std[0], trial.truth[0])
        for channel, which in _channels(trial).items():
            figure = plots.plot_rollout(*first, channel=channel, error_limit=limits[channel])
            caption = (
                f"The first test trajectory{which}. This model's errors share one scale in all "
                "pictures. A band's std is its radius divided by Φ⁻¹(1 − α/2)."
            )
            pictures.append(Picture(caption, to_png(figure)))
        caption = (
            "The intervals of random test cells, and the calibration curve of the test split. A "
            "curve below the diagonal means that the intervals are too narrow."
        )
        pictures.append(Picture(caption, to_png(calibration)))
        galleries.append(Gallery(f"{operator}: {title}", pictures, folded=True))
    return galleries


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


def page_of(
    results: dict[str, Any],
    findings: list[Finding],
    tables: list[Table],
    galleries: list[Gallery],
) -> Page:
    subject, *summary = summarise(results)
    facts = {
        f"{prefix}{name.replace('_', ' ')}": (
            ", ".join(value) or "–" if isinstance(value, tuple) else str(value)
        )
        for group, prefix in (("settings", ""), ("seeds", "seed of "), ("versions", ""))
        for name, value in results[group].items()
    }
    return Page(
        "Uncertainty of neural-operator rollouts",
        subject,
        findings,
        sorted(galleries, key=lambda gallery: gallery.folded),
        [table.to_text() for table in tables],
        facts,
        summary + results["notes"],
    )
