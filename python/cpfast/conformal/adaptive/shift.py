"""Weighted conformal calibration for covariate shift (Tibshirani et al. 2019)."""

from dataclasses import replace
from typing import Any

from cpfast.arguments import Share, as_share
from cpfast.arrays.convert import Data, Result
from cpfast.conformal.adaptive.shifted_radii import ThinnedRadii, WeightedRadii
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band
from cpfast.conformal.bands.evaluation import Evaluation
from cpfast.conformal.bands.thresholds import SplitThresholds
from cpfast.conformal.calibration.calibration_set import CalibrationSet
from cpfast.conformal.guarantees.base import GapRule
from cpfast.conformal.tails import Tails
from cpfast.errors import public
from cpfast.fits.fitted import FittedScale
from cpfast.samples.by_sample import as_ratios
from cpfast.samples.domain import Limits
from cpfast.samples.forms import Axes, Form
from cpfast.samples.partitioned import for_each_field
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import Strata, StrataOption
from cpfast.scoring import ScoreOption


@public
class ShiftedBand:
    """A band whose radius depends on each new sample's likelihood ratio.

    `calibrate_shifted` makes one, and states its guarantee. Its methods are those of `Band`, with
    a `ratio` for each sample.

    Examples:
        >>> scores = np.arange(1.0, 10.0)[:, None]
        >>> shifted = cpfast.calibrate_shifted(0 * scores, scores, 0.25, ratio=np.ones(9))
        >>> shifted.interval(np.zeros((3, 1)), ratio=[1, 3, 4])[1].ravel()
        array([ 8.,  9., inf])
    """

    def __init__(self, radii: WeightedRadii | ThinnedRadii) -> None:
        self._radii = radii

    def at(self, ratio: float) -> Band:
        """Fix the ratio, to get a band that can be saved and needs no ratios.

        Args:
            ratio: The largest likelihood ratio that a new sample can have.

        Returns:
            A plain band, which keeps the guarantee if no ratio can be larger. The guarantee is over
            all new samples, and does not hold for those of small ratio alone.
        """
        core = self._radii.at(largest := float(as_ratios([ratio], 1, Form())))
        return Band(replace(core, spec=core.spec.changed(largest_ratio=largest)))

    def interval(
        self,
        pred: Prediction,
        *,
        ratio: Data,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> tuple[Result, Result]:
        """Give bounds for new predictions.

        Args:
            pred: Predictions, [n, *field], or one field.
            ratio: Each sample's likelihood ratio, [n], with the same common factor as before.
            scale: Their scale, if the band was calibrated with one.
            strata: As for `Band.interval`.
            history: As for `Band.interval`.
            features: As for `Band.interval`.

        Returns:
            The lower and the upper bounds. They are infinite for a sample whose ratio is more than
            α of the total, which counts the calibration samples' ratios and its own.
        """
        return self._applied(
            pred,
            ratio=ratio,
            single=True,
            scale=scale,
            strata=strata,
            history=history,
            features=features,
        ).interval()

    def contains(
        self,
        pred: Prediction,
        truth: Data,
        *,
        ratio: Data,
        scale: Data | None = None,
        mask: Data | None = None,
        weights: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Tell for each new sample whether the guaranteed event held.

        Args:
            pred: Predictions, [n, *field].
            truth: Their truths.
            ratio: Each sample's likelihood ratio, [n].
            scale: Their scale, if the band was calibrated with one.
            mask: True in the cells that count.
            weights: As for `Band.evaluate`.
            strata: As for `Band.evaluate`.
            history: As for `Band.evaluate`.
            features: As for `Band.evaluate`.

        Returns:
            Booleans, in the shape that `Band.contains` gives.
        """
        return self._applied(
            pred, truth, ratio=ratio, scale=scale, mask=mask, weights=weights, strata=strata,
            history=history, features=features,
        ).contains()  # fmt: skip

    def evaluate(
        self,
        pred: Prediction,
        truth: Data,
        *,
        ratio: Data,
        scale: Data | None = None,
        mask: Data | None = None,
        weights: Data | None = None,
        strata: StrataOption = None,
        clusters: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
        max_memory: int | str | None = None,
    ) -> Evaluation:
        """Measure coverage and width on test samples from the shifted distribution.

        Args:
            pred: Predictions, [n, *field].
            truth: Their truths.
            ratio: Each sample's likelihood ratio, [n].
            scale: Their scale, if the band was calibrated with one.
            mask: True in the cells that count.
            weights: As for `Band.evaluate`.
            strata: As for `Band.evaluate`.
            clusters: As for `Band.evaluate`.
            history: As for `Band.evaluate`.
            features: As for `Band.evaluate`.
            max_memory: As for `Band.evaluate`.

        Returns:
            The coverage and the width, with each sample judged by its own radius.
        """
        return self._applied(
            pred, truth, ratio=ratio, scale=scale, mask=mask, weights=weights, strata=strata,
            clusters=clusters, history=history, features=features, max_memory=max_memory,
        ).evaluate(self._radii.worth)  # fmt: skip

    def __repr__(self) -> str:
        return f"Shifted{Band(self._radii.lightest)!r}"

    def _applied(self, *arrays: Any, ratio: Data, **arguments: Any) -> Applied:
        _check_given(ratio)
        thresholds = SplitThresholds(
            lambda batch: Strata.check(batch.ratio, batch.shape[0]),
            lambda own: self._radii.at(own).thresholds,
        )
        return Applied.of(
            self._radii.lightest, *arrays, thresholds=thresholds, ratio=ratio, **arguments
        )


@public
@for_each_field
def calibrate_shifted(
    pred: Prediction,
    truth: Data,
    alpha: Share = 0.05,
    *,
    ratio: Data,
    scale: Data | None = None,
    mask: Data | None = None,
    strata: StrataOption = None,
    clusters: StrataOption = None,
    guarantee: str = "cell",
    over: Axes | None = None,
    fraction: Share | None = None,
    weights: Data | None = None,
    tails: Tails = "symmetric",
    confidence: Share | None = None,
    gaps: GapRule = "whole",
    limits: Limits | None = None,
    period: float | None = None,
    score: ScoreOption = None,
    fit_scale: FittedScale | None = None,
    history: Data | None = None,
    features: Data | None = None,
    meshes: bool = False,
    sample_dim: str | None = None,
    max_memory: int | str | None = None,
) -> ShiftedBand:
    """Calibrate a band for inputs that come from another distribution than these did.

    The band keeps `guarantee` for the new inputs if the ratios are right, and if the truth follows
    from the input in the same way as before. With estimated ratios it is approximate. Under
    "average", each cell's part of a ratio is rounded up, which can raise the radius to the next
    score.

    Args:
        pred: Predictions for the calibration samples, [n, *field].
        truth: Their truths.
        alpha: The probability of a miss. Only one is taken.
        ratio: For each sample, the density of its input under the new distribution divided by that
            under the calibration's, [n]. A factor that is common to all does not matter.
        scale: As for `calibrate`.
        mask: As for `calibrate`.
        strata: As for `calibrate`.
        clusters: As for `calibrate`. The samples of one cluster must have one ratio.
        guarantee: As for `calibrate`.
        over: As for `calibrate`.
        fraction: As for `calibrate`.
        weights: As for `calibrate`. They weigh cells, where `ratio` weighs samples.
        tails: As for `calibrate`.
        confidence: As for `calibrate`. Samples are then kept with a chance in proportion to their
            ratio, and a new sample with a larger ratio than any of these gets infinite bounds.
        gaps: As for `calibrate`.
        limits: As for `calibrate`.
        period: As for `calibrate`.
        score: As for `calibrate`.
        fit_scale: A scale that `fit_scale` has already fitted on other samples.
        history: As for `calibrate`.
        features: As for `calibrate`.
        meshes: As for `calibrate`.
        sample_dim: As for `calibrate`.
        max_memory: As for `calibrate`.

    Returns:
        A band whose methods take each new sample's ratio.

    Examples:
        The new inputs favour the samples with large errors, so the radius grows.

        >>> errors = np.arange(1.0, 100.0)[:, None]
        >>> cpfast.calibrate(0 * errors, errors, 0.2).radius
        array([80.])
        >>> cpfast.calibrate_shifted(0 * errors, errors, 0.2, ratio=errors[:, 0]).at(100).radius
        array([90.])
    """
    share = as_share(alpha, "alpha")
    _check_given(ratio)
    given = CalibrationSet.of(
        pred, truth, max_memory, ratio=ratio, scale=scale, mask=mask, strata=strata,
        guarantee=guarantee, over=over, fraction=fraction, weights=weights, tails=tails,
        confidence=confidence, score=score, fit_scale=fit_scale, history=history, features=features,
        meshes=meshes, sample_dim=sample_dim, clusters=clusters, gaps=gaps, limits=limits,
        period=period,
    )  # fmt: skip
    given.options.refuse_unfitted("samples that are weighted cannot be split for fitting")
    if not bool(given.samples.by_sample("ratio").any()):
        raise ValueError("every ratio is 0, so no sample stands for the new inputs.")
    return ShiftedBand((WeightedRadii if confidence is None else ThinnedRadii)(given, share))


def _check_given(ratio: object) -> None:
    if ratio is None:
        raise TypeError("ratio is None. Give each sample's likelihood ratio.")
