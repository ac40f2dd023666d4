"""How a region did on test samples."""

import math
from dataclasses import replace
from typing import Any

import torch

from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.evaluation import Evaluation, measurement_of
from cpfast.conformal.bands.thresholds import Thresholds
from cpfast.conformal.tally import Tally
from cpfast.errors import public
from cpfast.samples.batch import Batch


@public
class RegionEvaluation:
    """Coverage and area, from `Region.evaluate`. Missing truths count in none of the figures.

    Attributes:
        coverage: Under "joint", how often the region held every passing cell. Under "average", the
            mean share of them that it held. A sample in which none passes counts as covered.
        standard_error: As in `Evaluation`.
        likely_range: As in `Evaluation`.
        verdict: As in `Evaluation`.
        coverage_by_stratum: A dict, which is empty without strata.
        area: The share of the observed cells that lay in the region, by any weights.
        true_area: The share that passed the threshold.
        area_ratio: `area` over `true_area`, or NaN if no cell passed.

    Examples:
        >>> pred = np.arange(1.0, 20)[:, None] * [1, 0]
        >>> region = cpfast.calibrate_region(pred, pred + [10, 0], 10, alpha=0.1)
        >>> result = region.evaluate(np.array([[5.0, 5.0]]), np.array([[11.0, 9.0]]))
        >>> result.coverage, result.area, result.true_area
        (1.0, 1.0, 0.5)
    """

    def __init__(self, result: Evaluation, area: float, true_area: float) -> None:
        self.coverage, self.standard_error = result.coverage, result.standard_error
        self.likely_range, self.verdict = result.likely_range, result.verdict
        self.coverage_by_stratum = {label: x.coverage for label, x in result.by_stratum.items()}
        self.area, self.true_area = area, true_area
        self.area_ratio = area / true_area if true_area else math.nan
        self._words = str(measured := measurement_of(result)), measured.conclusion

    def __repr__(self) -> str:
        return (
            f"RegionEvaluation(coverage {self._words[0]}, area {self.area:.2%} against a true "
            f"{self.true_area:.2%}; {self._words[1]})"
        )


def inside(thresholds: Thresholds, batch: Batch) -> Any:
    """Which cells lie in the region, for a batch of margins."""
    upper = thresholds.bounds(batch)[1]
    return [mesh >= 0 for mesh in upper] if batch.meshes else upper >= 0


def evaluated(applied: Applied) -> RegionEvaluation:
    thresholds, guarantee = applied.thresholds, applied.core.guarantee
    sums = []

    def count(batch: Batch) -> Tally:
        for piece in map(batch.rows, batch.pieces(times=8)):
            cells = replace(piece, pred=thresholds.bounds(piece)[1])
            for grid in map(cells.mesh, range(cells.shape[0])) if cells.meshes else [cells]:
                seen = ~(grid.truth.isnan() | grid.pred.isnan())
                seen = seen if grid.mask is None else seen & grid.mask
                flags = torch.stack([seen, seen & (grid.pred >= 0), seen & (grid.truth == 0)])
                for weights in (guarantee.weights, grid.weights):
                    flags = flags if weights is None else flags * weights.to(grid.device)
                sums.append(flags.flatten(1).sum(1, dtype=torch.float64))
        return thresholds.tally(batch)

    result = applied.evaluation(applied.total(count))
    observed, area, true_area = torch.stack(sums).sum(0).tolist()
    return RegionEvaluation(result, area / observed, true_area / observed)
