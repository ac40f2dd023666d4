"""Split conformal calibration of whole fields."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import torch

from ..kernels.arrays import Array
from .band import Band
from .guarantees import Guarantee, GuaranteeName
from .predictions import Prediction, Tails, array_of, check_fields, scores_for
from .radii import find_radii
from .ranks import Share, as_alphas, check_counts
from .scales import FittedScale, ScaleMethod, with_fitted_scale


@overload
def calibrate(pred: Prediction, truth: Array, alpha: Share = ..., **options: Any) -> Band: ...
@overload
def calibrate(
    pred: Prediction, truth: Array, alpha: Sequence[Share] | Array, **options: Any
) -> list[Band]: ...
def calibrate(  # type: ignore[misc]
    pred: Prediction,
    truth: Array,
    alpha: Share | Sequence[Share] | Array = 0.05,
    *,
    scale: Array | None = None,
    mask: Array | None = None,
    guarantee: GuaranteeName = "cell",
    over: int | Iterable[int] | None = None,
    fraction: Share | None = None,
    weights: Array | None = None,
    tails: Tails = "symmetric",
    fit_scale: ScaleMethod | FittedScale | None = None,
) -> Band | list[Band]:
    """Return a band that keeps `guarantee` for a new sample exchangeable with these n.

    The promise holds for any model and any n, provided that neither the model nor the scale was
    fitted on these samples. Its probability is over the calibration samples and the new one.

    Args:
        pred: Predictions [n, *field], or a `Quantiles` pair. One that is not finite has failed,
            and scores +inf.
        truth: Of the same shape. A NaN or masked entry is a missing observation.
        alpha: The allowed miss rate. A sequence gives a list of bands from one pass.
        scale: Divides the errors, so that the band is wider where it is larger. It broadcasts to
            `pred`, and the band then needs a scale wherever it is used.
        mask: True where a cell counts. One without a sample axis stays with the band.
        guarantee: "cell": each cell is covered with probability at least 1 − α. "joint": a whole
            group is, at once. "fraction": at least `fraction` of a group is. "average": a group's
            expected missed share is at most α. "l2": the error's norm is within the radius.
        over: The axes of `pred` that form a group; all but axis 0 by default.
        fraction: The share for "fraction".
        weights: Cell weights, such as areas, for "fraction", "average" and "l2".
        tails: "symmetric" has one radius. "split" has one for each side, with α/2 each. "lower"
            and "upper" bound that side alone.
        fit_scale: A method of `fit_scale`, to fit on a random third of the samples and calibrate
            on the rest; or what `fit_scale` returned for other samples. The band keeps the fitted
            scale and applies it. `scale` is then the std that goes into it.
    """
    where = "calibrate"
    alphas, several = as_alphas(alpha, where)
    fields = check_fields(where, pred, truth=truth, scale=scale, mask=mask)
    promise = Guarantee.check(
        where, fields.field, name=guarantee, over=over, fraction=fraction, tails=tails,
        mask=mask, weights=weights,
    )  # fmt: skip
    quantiles = fields.upper is not None
    if quantiles and guarantee == "l2":
        raise ValueError(f"{where}: guarantee 'l2' is a ball around one pred, not Quantiles.")
    fields, fitted = with_fitted_scale(where, fields, fit_scale, mask)
    arranged = promise.arrange(fields)
    sides = scores_for(tails, quantiles)
    each_side = [each / len(sides) for each in alphas]
    found = [find_radii(promise, arranged.source(score), each_side) for score in sides]
    samples = found[0][1]
    check_counts(where, samples, min(alphas), tails=len(sides))
    bands = [
        Band(
            promise,
            each,
            [radii[i] for radii, _ in found],
            samples,
            scaled=scale is not None,
            quantiles=quantiles,
            tensors=torch.is_tensor(array_of(pred)),
            fitted_scale=fitted,
        )
        for i, each in enumerate(alphas)
    ]
    return bands if several else bands[0]
