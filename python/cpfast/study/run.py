"""The study from end to end."""

import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cpfast import plots
from cpfast.data import Trajectories
from cpfast.kernels.info import info
from cpfast.reports.page import Finding, Gallery, Picture, to_png
from cpfast.storage.files import atomic_write
from cpfast.study import report, scoring
from cpfast.study.experiment import Experiment
from cpfast.study.findings import findings_of
from cpfast.study.folder import write_json, write_text
from cpfast.study.inputs import Inputs, prepare
from cpfast.study.settings import GENERATOR_SETTINGS, Settings
from cpfast.study.tables import Table, build_tables, summarise

RESULTS_VERSION = 1
PACKAGES = ("cpfast", "torch", "numpy", "neuraloperator", "uncertainty-toolbox")


@dataclass(frozen=True)
class Outcome:
    """The content of results.json, and the same as sentences and tables."""

    results: dict[str, Any]
    findings: list[Finding]
    summary: list[str]
    tables: list[Table]


def run_study(
    data: Trajectories | None,
    settings: Settings,
    out: Path,
    *,
    device: torch.device,
    progress: bool,
    say: Callable[[str], object],
) -> Outcome:
    """Run or resume the study in `out`, on `data` or on generated Navier-Stokes trajectories."""
    with prepare(data, settings, out, device, progress) as inputs:
        settings, splits = inputs.settings, inputs.splits
        cells = inputs.cells
        results = _describe(inputs, device, generated=data is None)
        results["persistence"] = scoring.score_persistence(splits, cells)
        experiments = [
            Experiment(name, settings, splits, inputs.transforms, out / name, device, progress, say)
            for name in settings.operators
        ]
        for note in inputs.notes:
            say(note)
        if waiting := [e for e in experiments if not (e.folder / "band.h5").exists()]:
            minutes = sum(experiment.estimate_seconds() for experiment in waiting) / 60
            saved = ", less what is saved" if waiting[0].folder.exists() else ""
            say(f"Estimate: {minutes:.1f} minutes of training and rollouts on {device}{saved}.")
        results["operators"], galleries = {}, []
        while experiments:  # Dropping each one frees its snapshots.
            experiment = experiments.pop(0)
            results["operators"][experiment.operator], drawn = _run_operator(experiment, cells)
            galleries += drawn
        outcome = Outcome(results, findings_of(results), summarise(results), build_tables(results))
        write_json(out / "results.json", "study-results", RESULTS_VERSION, results)
        for table in outcome.tables:
            write_text(out / f"{table.name}.csv", table.to_csv())
        page = report.page_of(results, outcome.findings, outcome.tables, galleries)
        page.save(out / "report.html", overwrite=True)
    return outcome


def _describe(inputs: Inputs, device: torch.device, *, generated: bool) -> dict[str, Any]:
    settings, splits = inputs.settings, inputs.splits
    unused = () if generated else GENERATOR_SETTINGS
    return {
        "settings": {k: v for k, v in asdict(settings).items() if k not in unused},
        "seeds": settings.seeds,
        "versions": {"python": platform.python_version()} | {p: version(p) for p in PACKAGES},
        "machine": {"device": str(device), **info()},
        "data": {
            "source": inputs.source,
            "frame_shape": splits.frame_shape,
            "sha256": splits.sha256,
            "splits": splits.indices,
        },
        "alpha": float(settings.band_alpha),
        "notes": inputs.notes,
    }


def _run_operator(experiment: Experiment, cells: Tensor) -> tuple[dict[str, Any], list[Gallery]]:
    epochs, alpha = experiment.training.epochs, float(experiment.settings.band_alpha)
    try:
        methods = scoring.score_methods(experiment, cells)
        distribution = scoring.score_distribution(experiment, cells)
        rotation = scoring.score_rotations(experiment, cells)
    except ValueError as error:
        raise ValueError(f"study: cannot score {experiment.operator.upper()}. {error}") from error
    results = {
        "parameters": experiment.parameters,
        "methods": {name: trial.figures for name, trial in methods.items()},
        "distribution": distribution,
        "rotation": {name: trial.figures for name, trial in rotation.items()},
        "resplit_coverage": scoring.resplit_coverage(experiment, cells),
        "widths": scoring.score_widths(experiment, cells),
        "equivariance_error": scoring.equivariance_errors(experiment),
        "epochs": [asdict(epoch) for epoch in epochs],
    }
    experiment.say(f"{experiment.operator.upper()}: drawing figures")
    coverage = report.draw_coverage(methods, alpha)
    with atomic_write(experiment.folder / "coverage.png", overwrite=True) as partial:
        partial.write_bytes(coverage)
    band = scoring.calibrate_band(experiment, cells)
    band.save(experiment.folder / "band.h5", overwrite=True)
    by_lead = Picture(
        "How often each method's intervals held the truth, and their width.", coverage
    )
    training = Picture("Each dashed line marks a snapshot.", to_png(plots.plot_training(epochs)))
    name = experiment.operator.upper()
    return results, [
        Gallery(
            f"{name}, with {experiment.parameters:,} parameters",
            [*report.draw_band(band, methods["conformal"]), by_lead],
        ),
        *report.draw_trials(name, methods, rotation, alpha),
        Gallery(f"{name}: Training", [training], folded=True),
    ]
