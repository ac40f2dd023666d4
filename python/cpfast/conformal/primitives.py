"""The steps of conformal prediction, for use on their own."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arguments import Share, as_alphas, as_count
from cpfast.arrays.convert import Data, Result
from cpfast.conformal.coinciding import (
    floor_of,
    floored,
    summed_spreads,
    with_mesh_floors,
    with_spread,
)
from cpfast.conformal.ranks import check_counts, rank_rule
from cpfast.conformal.tails import scores_for
from cpfast.conformal.tally import count_within
from cpfast.errors import public
from cpfast.kernels import Rank, ScoreKind
from cpfast.samples.batch import Batch
from cpfast.samples.gather import gather
from cpfast.samples.partitioned import for_each_field
from cpfast.samples.predictions import Prediction
from cpfast.scoring import ScoreOption, as_scorer

_BY_CELL = "which have no cells in common"


@public
@for_each_field
def scores(
    pred: Prediction,
    truth: Data,
    *,
    scale: Data | None = None,
    signed: bool = False,
    score: ScoreOption = None,
) -> Result:
    """Give the scores that `calibrate` ranks: |pred − truth| / scale.

    Args:
        pred: Predictions [n, *field], or a `Quantiles` pair.
        truth: Their truths, in the same shape.
        scale: Divides the scores. Here 0/0 is 0, and x/0 is infinite.
        signed: Whether to give (truth − pred) / scale instead.
        score: Another score, as for `calibrate`.

    Returns:
        The scores, in the shape of `pred`. A score is NaN where the truth is missing, and +inf
        where the prediction or the scale is not finite.

    Examples:
        >>> cpfast.scores(np.array([1.0, 1.0, np.nan]), np.array([3.0, np.nan, 0.0]))
        array([ 2., nan, inf])
    """
    scorer = as_scorer(score)
    samples = gather(pred, truth, scale=scale, keep_members=scorer is not None)
    batch, quantiles = with_spread(samples.whole(), scorer), bool(samples.schema.quantiles)
    if samples.schema.members and batch.meshes:
        batch = with_mesh_floors(batch)
    elif samples.schema.members:
        floor = floor_of(summed_spreads(batch), samples.count, None, ())
        batch = replace(batch, scale=floored(batch.scale, floor))
    (kind,) = scores_for("upper" if signed else "symmetric", quantiles)
    for option, given in (("signed", signed), ("Quantiles", quantiles)):
        if given and scorer is not None:
            scorer.check_takes(option)

    def of_grid(grid: Batch) -> Tensor:
        scored, own = (grid, kind) if scorer is None else scorer.scored(grid, kind)
        return kernels.scores(scored.source(own)).view(grid.shape)

    if batch.meshes:
        return samples.form.restore([of_grid(batch.mesh(i))[0] for i in range(samples.count)])
    return samples.form.restore(of_grid(batch))


@public
@for_each_field
def conformal_quantile(
    scores: Data, alpha: Share | Sequence[Share], *, sample_dim: str | None = None
) -> Result:
    """Select each cell's score of rank ⌈(n + 1)(1 − α)⌉ among the samples.

    A new score that is exchangeable with the n is at most this, with probability at least 1 − α.

    Args:
        scores: [n, *field]. NaN scores are missing, so each cell has its own n.
        alpha: The allowed miss rate. Several give their results along a new first axis, which for
            a DataArray is named "alpha".
        sample_dim: As for `calibrate`.

    Returns:
        An array of the field's shape. It is +inf where n is too small, and NaN where n is 0.

    Examples:
        >>> cpfast.conformal_quantile(np.arange(1.0, 20), [0.1, 0.5])
        array([18., 10.])
    """
    alphas, several = as_alphas(alpha)
    samples = gather(truth=scores, names={"truth": "scores"}, sample_dim=sample_dim)
    batch, form = samples.on_grid(_BY_CELL), samples.form
    values, counts = kernels.select(batch.source(ScoreKind.VALUE), [*map(rank_rule, alphas)])
    check_counts(counts, min(alphas))
    if not several:
        return form.restore(values.view(batch.field), (0,))
    return form.stacked("alpha", [*map(float, alphas)]).restore(
        values.view(len(alphas), *batch.field)
    )


@public
@for_each_field
def kth_smallest(x: Data, k: int, *, sample_dim: str | None = None) -> Result:
    """Select each cell's k-th smallest value among the samples.

    Args:
        x: [n, *field]. NaN sorts last, as in NumPy.
        k: The rank, from 1 to n.
        sample_dim: As for `calibrate`.

    Returns:
        An array of the field's shape.

    Examples:
        >>> cpfast.kth_smallest(np.array([[3.0, 0.0], [1.0, 9.0], [2.0, 8.0]]), 2)
        array([2., 8.])
    """
    samples = gather(truth=x, names={"truth": "x"}, sample_dim=sample_dim)
    batch, rank, count = samples.on_grid(_BY_CELL), as_count(k, "k"), samples.count
    if rank > count:
        raise ValueError(
            f"k is {rank} but x has {count} values down axis 0. It must be from 1 to {count}."
        )
    values, counts = kernels.select(batch.source(ScoreKind.VALUE), [Rank(rank)])
    return samples.form.restore(
        values.masked_fill_(counts < rank, torch.nan).view(batch.field), (0,)
    )


@public
@for_each_field
def coverage(lower: Data, upper: Data, truth: Data, *, sample_dim: str | None = None) -> Result:
    """Measure each cell's share of observed truths with lower ≤ truth ≤ upper.

    Args:
        lower: Lower bounds [n, *field], from any method. A NaN bound is a miss.
        upper: Upper bounds, in the same shape.
        truth: The truths, in the same shape. A NaN is left out.
        sample_dim: As for `calibrate`.

    Returns:
        A float64 array of the field's shape. A cell is NaN if it has no observed truth, or if all
        its bounds are NaN, as they are where a band has no radius.

    Examples:
        >>> truth = np.array([[0.5, 0.5], [0.5, 3.0]])
        >>> cpfast.coverage(np.zeros((2, 2)), np.ones((2, 2)), truth)
        array([1. , 0.5])
    """
    samples = gather(lower, truth, upper=upper, names={"pred": "lower"}, sample_dim=sample_dim)
    batch = samples.on_grid(_BY_CELL)
    covered, observed, failed = count_within(batch, batch.intervals(), batch.field.numel()).cells
    if not bool(observed.any()):
        raise ValueError("there is no observation: every truth is NaN or masked.")
    share = (covered.double() / observed).masked_fill_(failed == observed, torch.nan)
    return samples.form.restore(share.view(batch.field), (0,))
