"""Split conformal calibration of whole fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from operator import itemgetter
from typing import Any, Unpack, cast, overload

import torch
from torch import Tensor

from cpfast.arguments import Share, as_alphas, as_share
from cpfast.arrays.convert import Array, Data
from cpfast.conformal.bands.band import Band, FieldBands, bands_of
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.calibration_set import CalibrationSet
from cpfast.conformal.calibration.radii import cores_of
from cpfast.conformal.calibration.selection import select_radii
from cpfast.conformal.calibration.survey import Findings
from cpfast.conformal.calibration.together import (
    FieldScores,
    check_options_together,
    check_together,
    cores_together,
)
from cpfast.conformal.guarantees.base import GapRule
from cpfast.conformal.ranks import check_counts, rank_rule
from cpfast.conformal.spec import BandKeywords, BandSpec
from cpfast.conformal.tails import Tails
from cpfast.errors import public
from cpfast.fits.fitted import FittedScale, ScaleMethod
from cpfast.kernels import Rank, ScoreKind
from cpfast.kernels.operations.select import are_plain, select_errors
from cpfast.samples.batch import Batch
from cpfast.samples.domain import Limits
from cpfast.samples.fields import check_sample_dims, in_one_order
from cpfast.samples.forms import Axes
from cpfast.samples.gather import Samples
from cpfast.samples.partitioned import Partitioned, by_field
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import StrataOption
from cpfast.scoring import ScoreOption


@overload
def calibrate(
    pred: Mapping[Any, Any], truth: Mapping[Any, Any], alpha: Share = ..., **options: Any
) -> FieldBands: ...
@overload
def calibrate(
    pred: Mapping[Any, Any],
    truth: Mapping[Any, Any],
    alpha: Sequence[Share] | Array,
    **options: Any,
) -> list[FieldBands]: ...
@overload
def calibrate(
    pred: Prediction,
    truth: Data,
    alpha: Share = ...,
    *,
    scale: Data | None = ...,
    strata: StrataOption = ...,
    clusters: StrataOption = ...,
    history: Data | None = ...,
    features: Data | None = ...,
    max_memory: int | str | None = ...,
    **options: Unpack[BandKeywords],
) -> Band: ...
@overload
def calibrate(
    pred: Prediction,
    truth: Data,
    alpha: Sequence[Share] | Array,
    *,
    scale: Data | None = ...,
    strata: StrataOption = ...,
    clusters: StrataOption = ...,
    history: Data | None = ...,
    features: Data | None = ...,
    max_memory: int | str | None = ...,
    **options: Unpack[BandKeywords],
) -> list[Band]: ...
@public  # type: ignore[misc]  # The overloads for several fields take any option as a dict.
def calibrate(
    pred: Prediction | Mapping[Any, Any],
    truth: Data | Mapping[Any, Any],
    alpha: Share | Sequence[Share] | Array = 0.05,
    *,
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
    fit_scale: ScaleMethod | FittedScale | None = None,
    history: Data | None = None,
    features: Data | None = None,
    meshes: bool = False,
    sample_dim: str | None = None,
    max_memory: int | str | None = None,
    together: bool = False,
) -> Band | list[Band] | FieldBands | list[FieldBands]:
    """Return a band that keeps `guarantee` for a new sample exchangeable with these n.

    The guarantee holds for any model and any n, provided that neither the model nor the scale was
    fitted on these samples. Its probability is over the calibration samples and the new one.
    Samples that share a date or a label are a cluster. If dated samples depend on their neighbours
    in time, the band is widened for it, and says "about" in place of "at least".

    Args:
        pred: Predictions [n, *field], a `Quantiles` pair or `Members`. One that is not finite has
            failed, and scores +inf. For meshes of different sizes, give a list with an array
            [points, *rest] for each, as for `truth`, `scale`, `mask` and `weights`. For several
            fields, give a dict or an xarray Dataset; each option may then be a dict too.
        truth: Of the same shape. A NaN or masked entry is a missing observation.
        alpha: The allowed miss rate. A sequence gives a list of bands from one pass.
        scale: Divides the errors, so that the band is wider where it is larger. It broadcasts to
            `pred`, and the band then needs a scale wherever it is used.
        mask: True where a cell counts. One without a sample axis stays with the band.
        strata: A label for each sample, such as its season, that is known before its truth. Each
            label gets a radius from its own samples, so the guarantee holds within each stratum.
            The band then needs the labels wherever it is used. With DataArrays it may be the name
            of a coordinate of the samples, or "season" or "month" if they have dates.
        clusters: A label for each sample, as for `strata`. Samples of one cluster may depend on
            each other, as windows of one trajectory do. Each cluster then counts as one sample,
            and the guarantee is for a sample of a new cluster.
        guarantee: "cell": each cell is covered with probability at least 1 − α. "joint": a whole
            group is, at once. "fraction": at least `fraction` of a group is. "average": a group's
            expected missed share is at most α. "l2": the error's norm is within the radius.
        over: The axes of `pred` that form a group; all but axis 0 by default. For DataArrays,
            their names.
        fraction: The share for "fraction".
        weights: Cell weights, such as areas, for "fraction", "average" and "l2".
        tails: "symmetric" has one radius. "split" has one for each side, with α/2 each. "lower"
            and "upper" bound that side alone.
        confidence: With this probability over calibration sets, the level 1 − α holds for the very
            set that was used, and not only on average. That is for each cell or group by itself,
            and it needs independent samples. The band is wider for it.
        gaps: For groups of cells. With "whole", a sample counts for a group only if it has a truth
            in every cell of it that any sample has. With "observed" all samples count, and the
            promise is for the observed cells under gaps like these.
        limits: (low, high) for a quantity that cannot pass them, such as (0, None) for rain. Bounds
            stay within them, and a truth outside them is an error.
        period: For a quantity on a circle, such as 360 for a direction. Bounds lie from 0 to the
            period, and a lower bound above the upper one means an arc through 0. A variable whose
            `standard_name` is that of a direction gets its period by itself.
        score: What is ranked in place of |pred − truth|. "log" is |log(truth / pred)|, for positive
            quantities; a `Score` is your own. `scale` divides it.
        fit_scale: A method of `fit_scale`, to fit on a third of the samples, whatever their
            order, and calibrate on the rest; or what `fit_scale` returned for other samples. The
            band keeps the fitted scale and applies it. `scale` is then the std that goes into it.
        history: The frames that the model started from, as a further input of a "corrected" fit.
        features: Values at each point that a "learned" or "corrected" fit may use, such as
            coordinates, normals or the height of the land. For meshes, a list of [points, k]. For
            a grid, an array that broadcasts to [n, *field, k], or a DataArray. The band needs them
            wherever it is used, unless all samples of a grid share them.
        meshes: Whether samples of one size are meshes, so that the band serves any size.
        sample_dim: The dimension of DataArrays that holds the samples. By default it is one with a
            name such as "sample" or "init", or "time" beside a lead, or else the first of `pred`.
        max_memory: A budget in bytes, or as text such as "2GB". `Trajectories`, HDF5 and zarr
            arrays and lazy DataArrays are then read in batches, and in tiles of the field if need
            be, and the band is the same. Without it, they are read whole. Arrays that dask backs
            need none, since dask's workers reduce their own chunks. Meshes are read a few at a
            time from lists of such arrays, or from a sequence that reads one when it is indexed.
        together: Whether several fields keep the guarantee all at once, and not each by itself.
            This needs the guarantee "joint", "fraction" or "l2".

    Returns:
        A `Band`, or `FieldBands` for several fields. It is a list of them if `alpha` is a sequence.

    Examples:
        With 19 samples and α = 0.1, the radius is the 18th smallest error.

        >>> truth = np.arange(1.0, 20).reshape(19, 1)
        >>> band = cpfast.calibrate(np.zeros((19, 1)), truth, alpha=0.1)
        >>> band.radius
        array([18.])
    """
    arguments: dict[str, Any] = {
        "scale": scale, "mask": mask, "strata": strata, "over": over, "fraction": fraction,
        "weights": weights, "confidence": confidence, "score": score, "fit_scale": fit_scale,
        "sample_dim": sample_dim, "max_memory": max_memory, "history": history,
        "features": features, "clusters": clusters, "limits": limits, "period": period,
    }  # fmt: skip
    usual = (
        type(alpha) is float and type(guarantee) is str and (tails, gaps) == ("symmetric", "whole")
    )
    bare = usual and together is meshes is False and all(x is None for x in arguments.values())
    if bare and are_plain(pred, truth):
        return _plain_band(cast(Tensor, pred), cast(Tensor, truth), alpha, guarantee)
    alphas, several = as_alphas(alpha)
    fields = by_field(
        pred=pred,
        truth=truth,
        guarantee=guarantee,
        tails=tails,
        gaps=gaps,
        meshes=meshes,
        **arguments,
    )
    check_together(together, fields.is_split)
    sets = fields.map(lambda own: CalibrationSet.of(**own))
    if fields.is_split and sample_dim is None:
        check_sample_dims(sets.map(lambda own: own.samples))
    cores = _together(sets, alphas) if together else sets.map(lambda own: own.cores(alphas))
    bands = bands_of(cores, together=together)
    return bands if several else bands[0]


def _together(
    sets: Partitioned[CalibrationSet], alphas: Sequence[Fraction]
) -> Partitioned[list[BandCore]]:
    def all_scores(own: CalibrationSet, samples: Samples) -> tuple[Findings, FieldScores]:
        check_options_together(own.options)
        own = replace(own, samples=samples)
        found, ((_, scores),) = own.by_tile(FieldScores.of, alphas, keep_all=True, tiled=False)
        if own.checks is not None:
            own.checks.read()
        return found, scores

    kept = sets.map(all_scores, in_one_order(sets.map(lambda own: own.samples)))
    return cores_together(kept.map(itemgetter(0)), kept.map(itemgetter(1)), alphas)


@lru_cache
def _plain_spec(field: torch.Size, alpha: Any, guarantee: str) -> tuple[BandSpec, Fraction, Rank]:
    share, empty = as_share(alpha, "alpha"), torch.empty(1, device="cpu").expand(1, *field)
    return CalibrationSet.of(empty, empty, guarantee=guarantee).spec, share, rank_rule(share)


def _plain_band(pred: Tensor, truth: Tensor, alpha: Any, guarantee: str) -> Band:
    """The commonest calls, which would otherwise spend longer in Python than a GPU does on them."""
    spec, share, rank = _plain_spec(pred.shape[1:], alpha, guarantee)
    if guarantee == "cell":
        radius, samples = select_errors(pred, truth, rank)
        if not math.isfinite((radius if radius.numel() == 1 else radius.amax()).item()):
            check_counts(samples, share, radii=[radius.view(1, -1)])
        return Band(BandCore(spec, share, [radius], samples))
    batch = Batch(pred.shape, pred.device, truth.detach(), pred.detach())
    side = spec.guarantee.reduced(batch.source(ScoreKind.ABSOLUTE))
    if side.observed is not None:  # One wait shows that the radius is finite, and nothing missing.
        radius, samples = spec.guarantee.find_radii(side.source, [share])
        if math.isfinite(
            radius.where(side.observed.amin() == spec.guarantee.group, math.nan).item()
        ):
            return Band(BandCore(spec, share, [radius], samples))
    found, radii = select_radii(spec, batch, [share], [side])
    return Band(*cores_of(found, [share], radii))
