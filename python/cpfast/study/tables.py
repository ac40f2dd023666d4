"""The study's tables, laid out once for the terminal, CSV and the report."""

import csv
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.table

from cpfast.monitoring.reference import LEAST_FOR_5_PERCENT
from cpfast.reports.page import TextTable
from cpfast.study.symmetry import FLAG_LEVEL

Row = dict[str, Any]

METHODS = {"dropout": "MC dropout", "ensemble": "Ensemble", "conformal": "Conformal"}
PROTOCOLS = {
    "neither": "nothing",
    "both": "both splits",
    "calibration": "calibration only",
    "test": "test only",
    "control": "control",
}

TRANSFORMS = {"rotated": "the quarter turn", "symmetric": "the true symmetry"}

# Each column's heading, and its text as a format of the row.
COLUMNS = {
    "method": ("Method", "{method}"),
    "rotated": ("Rotated", "{rotated}"),
    "operator": ("Model", "{operator}"),
    "lead": ("Lead", "{lead}"),
    "mae": ("MAE", "{mae:#.3g}"),
    "persistence_mae": ("Persistence MAE", "{persistence_mae:#.3g}"),
    "rmse": ("RMSE", "{rmse:#.3g}"),
    "sharpness": ("Sharpness", "{sharpness:#.3g}"),
    "miscalibration_area": ("MA", "{miscalibration_area:.3f}"),
    "recalibrated_area": ("RA", "{recalibrated_area:.4f}"),
    "held_out_area": ("Held-out RA", "{held_out_area:.4f}"),
    "coverage": ("Coverage", "{coverage:.3f} ± {coverage_error:.3f}"),
    "flagged": ("Flagged", "{flagged:.0%}"),
    "mean_width": ("Mean width", "{mean_width:#.3g}"),
    "guarantee": ("Guarantee", "{guarantee}"),
    "predictor": ("Predictor", "{predictor}"),
    "scale": ("Scale", "{scale}"),
    "rollouts": ("Rollouts", "{rollouts}"),
    "mean_coverage": ("Coverage", "{mean_coverage:.3f}"),
    "width": ("Mean width", "{width:#.3g}"),
    "ratio": ("Width ratio", "{ratio:.2f} ± {ratio_std:.2f}"),
}
LABELS = ("method", "rotated", "operator", "guarantee", "predictor", "scale")
WIDTH_COLUMNS = ("predictor", "scale", "rollouts", "mean_coverage", "width", "ratio")
PAPER_COLUMNS = (
    "mae",
    "rmse",
    "sharpness",
    "miscalibration_area",
    "recalibrated_area",
    "held_out_area",
    "coverage",
)


@dataclass(frozen=True)
class Table:
    """`rows` go whole into `name`.csv; the terminal and the report show `columns` of them."""

    name: str
    title: str
    caption: str
    columns: tuple[str, ...]
    rows: list[Row]
    group: tuple[str, ...] = ()
    """A rule is drawn wherever one of these columns changes."""

    @property
    def headings(self) -> list[str]:
        return [COLUMNS[column][0] for column in self.columns]

    @property
    def labels(self) -> int:
        """How many of the leading columns hold words."""
        return sum(column in LABELS for column in self.columns)

    @property
    def cells(self) -> list[list[str]]:
        return [[_text(row, column) for column in self.columns] for row in self.rows]

    @property
    def group_starts(self) -> set[int]:
        keys = [[row[column] for column in self.group] for row in self.rows]
        return {i for i in range(1, len(keys)) if keys[i] != keys[i - 1]}

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.rows[0].keys())
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue()

    def to_text(self) -> TextTable:
        return TextTable(
            self.title, self.caption, self.headings, self.cells, self.labels, self.group_starts
        )

    def to_terminal(self, *, narrow: bool) -> rich.table.Table:
        """`narrow` closes the columns up, so that the usual table fits in 80."""
        padding = (0, 0 if narrow else 1, 0, 0)
        table = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=padding
        )
        for i, heading in enumerate(self.headings):
            table.add_column(
                heading.replace(" ", "\n", 1), justify="left" if i < self.labels else "right"
            )
        for i, cells in enumerate(self.cells, start=1):
            table.add_row(*cells, end_section=i in self.group_starts)
        return table


def _text(row: Row, column: str) -> str:
    """A dash where nothing was observed; one trajectory alone has a standard error of nan."""
    if row[column] is None:
        return "–"
    return COLUMNS[column][1].format_map({k: math.nan if v is None else v for k, v in row.items()})


def build_tables(results: dict[str, Any]) -> list[Table]:
    """Lay out the content of results.json. A table with no rows is left out."""
    operators, target = results["operators"], f"{1 - results['alpha']:.4g}"
    by_lead = [
        {"operator": name.upper(), **lead, "persistence_mae": persistence}
        for name, operator in operators.items()
        for lead, persistence in zip(
            operator["methods"]["conformal"]["by_lead"],
            results["persistence"]["mae_by_lead"],
            strict=True,
        )
    ]
    tables = [
        Table(
            "table1",
            "Table I. Four ways to state uncertainty",
            "MA is the miscalibration area. RA is that area after isotonic recalibration, fitted "
            "on the test split as in the paper or, held out, on the calibration split. Coverage "
            f"aims at {target}; ± is one standard error, which for the band also counts the luck "
            "of the calibration split. The conformal band is scored as a Gaussian, as in the "
            "paper. The distribution keeps each cell's signed errors in its place, and its "
            "errors are those of its median.",
            ("method", "operator", *PAPER_COLUMNS),
            [
                *_rows(operators, "methods", "method", METHODS),
                *(
                    {"method": "Distribution", "operator": name.upper(), **operator["distribution"]}
                    for name, operator in operators.items()
                ),
            ],
        ),
        Table(
            "table2",
            "Table II. Conformal bands under a quarter turn",
            "The model is trained on unrotated data. The guarantee holds when both splits are "
            "treated alike. The control, where the data's symmetries are known, applies one of "
            "them to the test split alone. Flagged is the share of test histories to which a "
            f"monitor of the calibration histories gives p ≤ {FLAG_LEVEL}, without any truth; it "
            f"needs {LEAST_FOR_5_PERCENT} of those.",
            ("rotated", "operator", *(c for c in PAPER_COLUMNS if c != "held_out_area"), "flagged"),
            list(_rows(operators, "rotation", "rotated", PROTOCOLS)),
        ),
        Table(
            "widths",
            "Guarantee against width",
            "Coverage counts cells for cell and average; for fraction 0.9 and joint it counts "
            "trajectories with 90% or all of their cells covered. It is a mean over random "
            f"divisions into calibration and test, and aims at {target}. The predictor is one "
            "rollout or a mean of several, and a scale is learned on the validation split. The "
            "corrected fit also moves the centre, or else falls back to the learned scale. The "
            "ratio is to the group's first row, ± its std between divisions.",
            ("operator", "guarantee", *WIDTH_COLUMNS),
            [
                {"operator": name.upper(), **row}
                for name, operator in operators.items()
                for row in operator["widths"]
            ],
            group=("operator", "guarantee"),
        ),
        Table(
            "leads",
            "Conformal bands by lead",
            "Persistence repeats the last frame of the history.",
            ("operator", "lead", "mae", "persistence_mae", "coverage", "mean_width"),
            by_lead,
            group=("operator",),
        ),
    ]
    return [table for table in tables if table.rows]


def _rows(operators: Row, part: str, label: str, names: dict[str, str]) -> Iterable[Row]:
    for key, title in names.items():
        for name, operator in operators.items():
            if key in operator[part]:
                figures = {k: v for k, v in operator[part][key].items() if k != "by_lead"}
                yield {label: title, "operator": name.upper(), **figures}


def summarise(results: dict[str, Any]) -> list[str]:
    """The data, and each operator's main figures, in a sentence each."""
    settings, baseline = results["settings"], results["persistence"]["mae"]
    channels, *space = results["data"]["frame_shape"]
    lines = [
        f"Data: {results['data']['source']}, {channels} channel{'s' if channels > 1 else ''} on "
        f"{' × '.join(map(str, space))} cells. Frames: {settings['history']} in, "
        f"{settings['steps']} out. Trajectories: {settings['train']} train, "
        f"{settings['validation']} validation, {settings['calibration']} calibration, "
        f"{settings['test']} test."
    ]
    for name, operator in results["operators"].items():
        band, again = operator["methods"]["conformal"], operator["resplit_coverage"]
        verdict = "beats" if band["mae"] < baseline else "does not beat"
        lines.append(
            f"{name.upper()} {verdict} persistence, with MAE {band['mae']:#.3g} against "
            f"{baseline:#.3g}. Its {100 * (1 - results['alpha']):.4g}% band covers "
            f"{band['coverage']:.1%} of the test cells; over {again['count']} random divisions "
            f"into calibration and test it covers {again['mean']:.1%} ± {again['std']:.1%} (std)."
        )
        if errors := operator["equivariance_error"]:
            said = [f"{error:.3f} under {TRANSFORMS[key]}" for key, error in errors.items()]
            lines.append(f"{name.upper()}'s equivariance error is {' and '.join(said)}.")
    return lines
