"""`cpfast evaluate`."""

from pathlib import Path
from typing import Any

import click

from cpfast.cli.options import (
    feature_option,
    forecast_options,
    no_fit_option,
    take_inputs,
    truth_options,
)
from cpfast.cli.parsing import Number
from cpfast.cli.reporting import in_columns, report

BELOW_MINIMUM = 3
_FIGURES = (
    *("coverage", "standard_error", "likely_range", "verdict", "mean_width"),
    *("samples", "independent_samples", "reused_samples", "failed"),
)


@click.command()
@click.argument("band_file", metavar="BAND", type=click.Path(path_type=Path))
@click.argument("pred")
@click.argument("truth")
@click.option(
    "--min-coverage",
    type=Number(click.FloatRange(0, 1)),
    help=f"Exit with code {BELOW_MINIMUM} if the coverage is lower.",
)
@click.option(
    "--report",
    "page",
    type=click.Path(path_type=Path),
    help="Also write the findings, pictures and tables to this HTML file.",
)
@click.option("--overwrite", is_flag=True, help="Replace the report if it exists.")
@click.option("--weights", metavar="FILE", help="How much each cell counts, such as its area.")
@truth_options
@feature_option
@forecast_options
@no_fit_option
def evaluate(
    band_file: Path,
    min_coverage: float | None,
    page: Path | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure a band's coverage, width and interval score, for each variable, level and lead."""
    if overwrite and page is None:
        raise click.UsageError("--overwrite replaces a report, so it needs --report.")
    files, reading = take_inputs(options)
    from cpfast.conformal.bands.band import core_of
    from cpfast.workflows.from_files import load_band
    from cpfast.workflows.mesh_bands import BandOnMeshes
    from cpfast.workflows.mesh_scorecards import evaluate_meshes
    from cpfast.workflows.paths import check_output
    from cpfast.workflows.scorecards import evaluate_files

    band = load_band(band_file, files)
    meshes = BandOnMeshes.of(core_of(band), files) if core_of(band).spec.schema.meshes else None
    if page is not None:
        read = [str(band_file), *files.read, *(meshes.inputs.read if meshes else ())]
        check_output(page, read, overwrite=overwrite, option="--report")
    if meshes is None:
        evaluated = evaluate_files(band, files, reading, examples=page is not None)
    else:
        evaluated = evaluate_meshes(meshes, reading, examples=page is not None)
    result, lines = evaluated.result, []
    facts = {"guarantee": band.guarantee, "alpha": band.alpha}
    if core_of(band).guarantee.caveat is not None:
        facts["caveat"] = core_of(band).in_words()
    facts |= {name: getattr(result, name) for name in _FIGURES}
    facts |= {
        "lead_units": evaluated.lead_units,
        "by_lead": [lead._asdict() for lead in evaluated.by_lead],
        "scorecard": evaluated.rows,
    }
    for channel in evaluated.channels:
        headings, rows = evaluated.table(channel)
        table = [row[1:] if meshes else row for row in (headings, *rows)]  # Meshes have no leads.
        lines += ["", channel.name, *in_columns(table)]
    if strata := result.by_stratum:
        facts["by_stratum"] = [
            {"stratum": label} | {name: getattr(own, name) for name in _FIGURES}
            for label, own in strata.items()
        ]
    report(
        as_json,
        facts,
        repr(band),
        repr(result),
        *(f"{label!r}: {own!r}" for label, own in strata.items()),
        *lines,
    )
    if page is not None:
        from cpfast.reports.evaluation import page_of  # Loads matplotlib.

        sources = {"band": str(band_file), **files.arguments}
        page_of(band, evaluated, sources).save(page, overwrite=overwrite)
    if min_coverage is not None and not result.coverage >= min_coverage:
        click.echo(f"Coverage {result.coverage:.4g} is below {min_coverage:g}.", err=True)
        raise click.exceptions.Exit(BELOW_MINIMUM)
