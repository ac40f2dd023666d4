"""The report of `cpfast evaluate`: how a user's own band did on test samples."""

import math
from collections.abc import Iterator
from importlib.metadata import version

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cpfast import plots
from cpfast.conformal.bands.band import Band, core_of
from cpfast.conformal.bands.evaluation import Evaluation, measurement_of, tally_of
from cpfast.conformal.verdict import Verdict
from cpfast.plots.band import draw_band
from cpfast.plots.band_view import place_of, title_of
from cpfast.plots.canvas import BLUE, GREY, figure_and_axes
from cpfast.reports.page import Finding, Gallery, Page, Picture, TextTable, to_png
from cpfast.samples.strata import Label
from cpfast.workflows.from_files import Evaluated

MOST_CHANNELS = 4
MOST_POINTS = 200

_FINDINGS: dict[Verdict, Finding] = {
    "reached": Finding("The band reached its target of {}.", ""),
    "within chance": Finding("The band's coverage is consistent with its target of {}.", ""),
    "too low": Finding(
        "The band fell short of its target of {}.",
        " Check whether the test samples differ from those of the calibration.",
    ),
    "too few to tell": Finding(
        "There are too few samples to tell whether the band keeps its target of {}.", ""
    ),
    "not held out": Finding(
        "These samples cannot show whether the band keeps its target of {}.",
        " A band covers its own calibration samples too well, so test it on other dates.",
    ),
}


def page_of(band: Band, evaluated: Evaluated, sources: dict[str, str]) -> Page:
    """`sources` names the files, by their roles."""
    return Page(
        title="How the band did",
        subject=f"The band in {sources['band']}, on the forecasts in {sources['pred']}.",
        findings=[*_findings(band, evaluated)],
        galleries=[*_examples(band, evaluated), _coverage_gallery(band, evaluated)],
        tables=[*_tables(evaluated)],
        facts=sources | {"description": repr(band), "cpfast": version("cpfast")},
        notes=[
            "Coverage is the share of cases in which what the band promises came true. A missing "
            "truth counts in no figure. The errors and ranges count the luck of the test samples "
            "and of the calibration, and allow for clusters and for dependence in time."
        ],
    )


def _findings(band: Band, evaluated: Evaluated) -> Iterator[Finding]:
    result, leads = evaluated.result, evaluated.leads
    yield _coverage(band, result)
    if result.failed:
        yield Finding(
            f"{result.failed:,} of the forecast values failed.",
            "A forecast fails where it is NaN or infinite. Each such value counts as a miss.",
        )
    if len(strata := result.by_stratum) > 1:
        yield _strata(strata)
    seen = [lead for lead in leads if not math.isnan(lead.coverage)]
    if len(seen) > 1:
        low, high = (pick(seen, key=lambda lead: lead.coverage) for pick in (min, max))
        yield Finding(
            f"Coverage by lead runs from {low.coverage:.1%} to {high.coverage:.1%}.",
            f"It is lowest at lead {low.lead}, counting the leads from 1.{_by_lead_means(band)}",
        )
    if math.isfinite(width := result.mean_width):
        units = f" {evaluated.units}" if evaluated.units else ""
        growth = "A band of the same coverage is more useful the narrower it is."
        if len(seen) > 1:
            first, last = (f"{x.mean_width:.3g} at lead {x.lead}" for x in (seen[0], seen[-1]))
            growth = f"It is {first} and {last}."
        what = "width" if core_of(band).guarantee.has_bounds else "diameter"
        yield Finding(f"The band's mean {what} is {width:.3g}{units}.", growth)
    elif math.isinf(width) and core_of(band).guarantee.tails in ("lower", "upper"):
        side = "an upper" if core_of(band).guarantee.tails == "upper" else "a lower"
        yield Finding(f"The band has {side} bound alone.", "Its width is therefore infinite.")
    elif math.isinf(width):
        yield Finding(
            "Some of the band is infinitely wide.",
            "It covers every truth there, and says nothing. The usual cause is too few calibration "
            "samples for this level.",
        )


def _coverage(band: Band, result: Evaluation) -> Finding:
    (claim, advice), (low, high) = _FINDINGS[result.verdict], result.likely_range
    return Finding(
        claim.format(f"{100 * (1 - band.alpha):.4g}%"),
        f"Its coverage was {result.coverage:.1%}, on {measurement_of(result).basis}. Allowing for "
        f"chance, that agrees with a level from {low:.1%} to {high:.1%}.{advice} What it promises: "
        f"{core_of(band).in_words()}.",
    )


def _strata(strata: dict[Label, Evaluation]) -> Finding:
    short, unsure = (
        [str(label) for label, own in strata.items() if own.verdict == verdict]
        for verdict in ("too low", "too few to tell")
    )
    shares = [own.coverage for own in strata.values()]
    evidence = f"Their coverage runs from {min(shares):.1%} to {max(shares):.1%}."
    if short:
        claim = f"Coverage fell short in {len(short)} of the {len(strata)} strata: "
        claim += f"{', '.join(short)}."
    elif len(unsure) == len(strata):
        return Finding(f"Each of the {len(strata)} strata has too few samples to tell.", evidence)
    else:
        claim = f"None of the {len(strata)} strata fell short by more than chance would explain."
    if unsure:
        evidence += f" There are too few samples to tell for {len(unsure)} of them."
    return Finding(claim, evidence)


def _by_lead_means(band: Band) -> str:
    if core_of(band).guarantee.covers_cells:
        return ""
    return " At a lead within what the promise spans, it is the share of single values covered."


def _examples(band: Band, evaluated: Evaluated) -> Iterator[Gallery]:
    channels = evaluated.channels[:MOST_CHANNELS]
    for example in evaluated.examples:
        place = place_of(example.samples, 0, example.row, "")
        pictures = []
        for channel, name in enumerate(channels):
            quantity = title_of(name, {"units": evaluated.units})
            figure = draw_band(band, example.batch, example.form, quantity, channel=channel)
            which = (
                f", channel {channel + 1} of {len(evaluated.channels)}" if len(channels) > 1 else ""
            )
            caption = (
                f"The band and the truth at {place}{which}. Misses are orange. A gap or hatching "
                "marks a missing value."
            )
            pictures.append(Picture(caption, to_png(figure)))
        yield Gallery(example.role, pictures)


def _coverage_gallery(band: Band, evaluated: Evaluated) -> Gallery:
    pictures = []
    if evaluated.leads:
        _, coverage, width = zip(*evaluated.leads, strict=True)
        figure = plots.plot_coverage({"band": coverage}, {"band": width}, alpha=band.alpha)
        pictures.append(Picture("Coverage and mean width by lead.", to_png(figure)))
    caption = (
        "Coverage from sample to sample, in the order of the file. A lasting fall suggests that "
        "the data has changed."
    )
    pictures.append(Picture(caption, to_png(_draw_samples(evaluated.result, band.alpha))))
    return Gallery("Coverage", pictures)


def _draw_samples(result: Evaluation, alpha: float) -> Figure:
    counts = tally_of(result).samples.double().numpy()
    run = math.ceil(counts.shape[1] / MOST_POINTS)
    starts = np.arange(0, counts.shape[1], run)
    held, seen = np.add.reduceat(counts, starts, axis=1)
    figure, ax = figure_and_axes(None, width=10)
    label = "each sample" if run == 1 else f"each run of {run:,} samples"
    ax.plot(starts[seen > 0], held[seen > 0] / seen[seen > 0], "o", color=BLUE, ms=4, label=label)
    ax.axhline(1 - alpha, color=GREY, linestyle="--", linewidth=1, label="target")
    ax.set(xlabel="test sample", ylabel="coverage", ylim=(-0.03, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def _tables(evaluated: Evaluated) -> Iterator[TextTable]:
    result = evaluated.result
    parts = [("all", result), *((f"stratum {k}", x) for k, x in result.by_stratum.items())]
    yield TextTable(
        "Overall",
        "A sound band's target lies in the likely range in about 95% of runs or more.",
        ("Samples", "Verdict", "Count", "Coverage", "Likely range", "Mean width", "Failed values"),
        [
            (
                name,
                own.verdict,
                f"{own.samples:,}",
                _text(own.coverage, ".2%"),
                "{:.1%} to {:.1%}".format(*own.likely_range),
                _text(own.mean_width, ".4g"),
                f"{own.failed:,}",
            )
            for name, own in parts
        ],
        labels=2,
    )
    if evaluated.leads:
        rows = [(str(i), _text(a, ".2%"), _text(b, ".4g")) for i, a, b in evaluated.leads]
        caption = "A dash stands where nothing was observed."
        yield TextTable("By lead", caption, ("Lead", "Coverage", "Mean width"), rows, labels=0)


def _text(value: float, form: str) -> str:
    return "–" if math.isnan(value) else format(value, form)
