"""From one field's samples to its tables."""

import math
from dataclasses import fields, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.calibration_set import CalibrationSet, join_tiles, radii_of_tile
from cpfast.conformal.calibration.radii import Radii
from cpfast.conformal.calibration.selection import select_radii
from cpfast.conformal.ranks import check_counts
from cpfast.conformal.spec import BandSpec
from cpfast.distributions.core import MEDIAN, DistributionCore
from cpfast.distributions.signed import SignedSpec
from cpfast.distributions.tables import EveryLevel
from cpfast.errors import warn
from cpfast.samples.meshes import are_meshes
from cpfast.samples.predictions import Members, Quantiles
from cpfast.samples.strata import Strata, listed
from cpfast.scoring import Score

ACCURACY = 0.001


def samples_for(pred: Any, truth: Any, **options: Any) -> CalibrationSet:
    """The arguments are those of `calibrate` for a "cell" band."""
    if isinstance(pred, Quantiles):
        raise TypeError(
            "pred is Quantiles, which bound one level and have no signed error. Pass their "
            "midpoint as pred, and the distance between them as scale."
        )
    if isinstance(score := options.get("score"), Score):
        raise TypeError(
            f"score is a {type(score).__name__}, which does not say on which side of pred a truth "
            "lies. Use score='log', or transform pred and truth yourself: quantiles carry over "
            "through any increasing function."
        )
    if are_meshes({"pred": pred.array if isinstance(pred, Members) else pred}):
        raise ValueError(
            "these samples are meshes of different sizes, which have no cells in common to keep "
            "scores for. For bands at several levels, call calibrate with guarantee='average' and "
            "a list of alphas."
        )
    given = CalibrationSet.of(pred, truth, **options)
    spec = replace(given.spec, guarantee=EveryLevel.like(given.spec.guarantee))
    return replace(given, spec=SignedSpec.like(spec))


def tabulate(given: CalibrationSet, accuracy: Fraction) -> DistributionCore:
    """The result is the same whatever the budget."""

    def rows_for(count: int, strata: Strata | None) -> list[Fraction]:
        most = count if strata is None else int(np.bincount(strata.codes).max())
        # A selection has an even size, since no middle entry could be rounded both ways.
        return [MEDIAN] * min(most, 2 * math.ceil(1 / (2 * accuracy)))

    if given.budget is None:
        spec, batch = given.whole()
        found, radii = select_radii(spec, batch, rows_for(batch.shape[0], batch.strata))
    else:
        rows = rows_for(given.samples.count, given.samples.by_sample("strata"))
        found, tiles = given.by_tile(partial(radii_of_tile, rows), rows, keep_all=True)
        radii = join_tiles(given.spec, tiles)
    check_counts(radii.samples, MEDIAN, checks=given.checks)
    spec = BandSpec(**{field.name: getattr(found.spec, field.name) for field in fields(BandSpec)})
    scores = radii.sides[0].view(-1, *spec.radius_shape)
    band = BandCore(spec.changed(tails="symmetric"), accuracy, [scores[0]], radii.samples)
    _warn_of_gaps(band, radii)
    return DistributionCore(band, scores, found.tau)


def _warn_of_gaps(band: BandCore, radii: Radii) -> None:
    (scores,), spec = radii.sides, band.spec
    if empty := [label for label, own in band.strata.items() if not own.samples.any()]:
        warn(
            f"the stratum {listed(empty)} has no observed sample to calibrate on, so all its "
            "results are NaN. Add samples, or join it with another."
        )
    # Only a column that ends early can have an infinite score that is not in the outermost rows.
    infinite = scores[0].isinf() | scores[-1].isinf()
    short = scores[-1].isnan() & (radii.samples > 0)
    infinite[short] = scores[:, short].isinf().any(0)
    if count := int(infinite.sum()):
        cause = (
            spec.why_infinite or "So is the score of an infinite truth, or of an error at scale 0."
        )
        warn(
            f"{count} of {infinite.numel()} cells have an infinite score, so their outermost "
            f"quantiles and their CRPS are infinite. {cause}"
        )
