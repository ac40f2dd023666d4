"""The report of `cpfast evaluate`: how a user's own band did on test samples."""

import math
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from cpfast.conformal.bands.band import Band, core_of
from cpfast.conformal.bands.evaluation import Evaluation, measurement_of
from cpfast.conformal.verdict import Verdict
from cpfast.plots.band import draw_band
from cpfast.plots.band_view import place_of, title_of
from cpfast.reports.coverage import draw_leads, draw_over_time, draw_places
from cpfast.reports.page import Finding, Gallery, Page, Picture, TextTable, to_png
from cpfast.samples.forms import Form
from cpfast.samples.strata import Label
from cpfast.workflows.examples import Drawn
from cpfast.workflows.scorecards import Channel, Evaluated

MOST_CHANNELS = 4  # Of an example. The pictures of further channels' coverage are folded away.
MOST_DRAWN = 24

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
        " A band covers its own calibration samples too well, so test it on others.",
    ),
}


def page_of(band: Band, evaluated: Evaluated, sources: dict[str, str]) -> Page:
    """`sources` names the files, by their roles."""
    return Page(
        title="How the band did",
        subject=f"The band in {sources['band']}, on the forecasts in {sources['pred']}.",
        findings=[*_findings(band, evaluated)],
        galleries=[*_examples(band, evaluated), *_coverage_galleries(band, evaluated)],
        tables=[*_tables(evaluated)],
        facts=sources | {"description": repr(band), "cpfast": version("cpfast")},
        notes=[
            "Coverage is the share of cases in which what the band promises came true. A missing "
            "truth counts in no figure. The errors and ranges count the luck of the test samples "
            "and of the calibration, and allow for clusters and for dependence in time."
        ],
    )


def _findings(band: Band, evaluated: Evaluated) -> Iterator[Finding]:
    result, leads = evaluated.result, evaluated.by_lead
    yield _coverage(band, result)
    if result.failed:
        yield Finding(
            f"{result.failed:,} of the forecast values failed.",
            "A forecast fails where it is NaN or infinite. Each such value counts as a miss.",
        )
    if len(strata := result.by_stratum) > 1:
        yield _strata(strata)
    seen = [lead for lead in leads if not math.isnan(lead.coverage)]
    if len(seen) > 1 and len(evaluated.channels) == 1:
        low, high = (pick(seen, key=lambda lead: lead.coverage) for pick in (min, max))
        yield Finding(
            f"Coverage by lead runs from {low.coverage:.1%} to {high.coverage:.1%}.",
            f"It is lowest at lead {evaluated.lead_in_words(low.lead)}.{_by_lead_means(band)}",
        )
    width, channels = result.mean_width, evaluated.channels
    if len(channels) > 1 and not math.isinf(width):
        yield _channels(evaluated)
    elif math.isfinite(width):
        units = f" {channels[0].units}" if channels[0].units else ""
        growth = "A band of the same coverage is more useful the narrower it is."
        if len(seen) > 1:
            first, last = (
                f"{x.mean_width:.3g} at lead {evaluated.lead_in_words(x.lead)}"
                for x in (seen[0], seen[-1])
            )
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


def _channels(evaluated: Evaluated) -> Finding:
    rows = [row for row in evaluated.rows if not math.isnan(row["coverage"])]
    low, high = (pick(rows, key=lambda row: row["coverage"]) for pick in (min, max))
    kinds, lead = "components", ""
    if not evaluated.surfaces:
        kinds = "variables and levels and their leads"
        lead = f" at lead {evaluated.lead_in_words(low['lead'])}"
    return Finding(
        f"Over the {len(evaluated.channels)} {kinds}, coverage runs "
        f"from {low['coverage']:.1%} to {high['coverage']:.1%}.",
        f"It is lowest for {low['channel']}{lead}. The tables give each one's width in its own "
        "units.",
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
    shown: list[tuple[str, str, Drawn, Form, dict[str, Any]]] = [
        (x.role, f"at {place_of(x.samples, 0, x.row, '')}", x.batch, x.form, {})
        for x in evaluated.examples
    ]
    for mesh in evaluated.surfaces:
        choices = {"space": 1, "points": mesh.points, "triangles": mesh.triangles}
        shown.append((mesh.role, f"on {mesh.name}", mesh.drawn, Form(), choices))
    for role, place, drawn, form, choices in shown:
        pictures = []
        for channel, own in enumerate(channels):
            quantity = title_of(own.name, {"units": own.units})
            figure = draw_band(band, drawn, form, quantity, channel=channel, **choices)
            which = (
                f", channel {channel + 1} of {len(evaluated.channels)}" if len(channels) > 1 else ""
            )
            caption = (
                f"The band and the truth {place}{which}. Misses are orange. "
                f"{'Plain grey' if choices else 'A gap or hatching'} marks a missing value."
                f"{' The title counts misses whatever their areas.' if choices else ''}"
            )
            pictures.append(Picture(caption, to_png(figure)))
        yield Gallery(role, pictures)


def _coverage_galleries(band: Band, evaluated: Evaluated) -> Iterator[Gallery]:
    caption = "Coverage from sample to sample. A lasting fall suggests that the data has changed."
    over_time = Picture(caption, to_png(draw_over_time(evaluated, band.alpha)))
    yield Gallery(f"Coverage {'by mesh' if evaluated.surfaces else 'over time'}", [over_time])
    for place, channel in enumerate(evaluated.channels[:MOST_DRAWN]):
        if pictures := [*_channel_pictures(band, evaluated, place, channel)]:
            yield Gallery(f"Coverage of {channel.name}", pictures, folded=place >= MOST_CHANNELS)


def _channel_pictures(
    band: Band, evaluated: Evaluated, place: int, channel: Channel
) -> Iterator[Picture]:
    if len(evaluated.leads) > 1:
        caption = "By lead. The bars span two standard errors on each side."
        yield Picture(caption, to_png(draw_leads(evaluated, channel, band.alpha)))
    if core_of(band).guarantee.has_bounds and (figure := draw_places(evaluated, place, band.alpha)):
        caption = (
            "The share of values covered at each place, over all samples and leads. Single places "
            "vary much by chance, so look for whole regions."
        )
        yield Picture(caption, to_png(figure))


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
    caption = (
        "Each figure has its standard error. The interval score adds 2/α times the size of any "
        "miss to the width, so lower is better. A dash stands where nothing was observed."
    )
    for channel in evaluated.channels:
        headings, rows = evaluated.table(channel)
        headings = [heading[0].upper() + heading[1:] for heading in headings]
        last = channel is evaluated.channels[-1]
        title = channel.name if evaluated.leads == ["all"] else f"{channel.name} by lead"
        yield TextTable(title, caption if last else "", headings, rows)


def _text(value: float, form: str) -> str:
    return "–" if math.isnan(value) else format(value, form)
