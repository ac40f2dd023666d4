"""Where a band covers, and what coverage to expect from n calibration samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import Share, as_confidence, as_count, as_share
from cpfast.arrays.convert import Array, Data, like
from cpfast.arrays.devices import to_device
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band, core_of
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.thresholds import Thresholds
from cpfast.conformal.confidence import ConfidentRank, conformal_depths
from cpfast.conformal.ranks import conformal_rank, least_samples
from cpfast.errors import public
from cpfast.samples.batch import Batch
from cpfast.samples.domain import Domain
from cpfast.samples.identities import clusters_among
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import StrataOption

_MAX_SAMPLES = 10**6
_EDGE_ENTRIES = 2**20


@dataclass(frozen=True, eq=False)
class DifficultyCoverage:
    """Figures for bins of entries, from the easiest to the hardest.

    `coverage_by_difficulty` makes one. An entry is one cell of one sample.

    Attributes:
        edges: Bin i has the difficulties above `edges[i]`, up to `edges[i + 1]`. The first has
            `edges[0]` as well.
        coverage: The share of the bin's truths within their bounds.
        mean_width: The mean of upper − lower.
        entries: How many truths the bin has.

    Examples:
        >>> band = cpfast.calibrate(np.zeros((19, 2)), np.tile([1.0, 3.0], (19, 1)))
        >>> bins = cpfast.coverage_by_difficulty(band, np.zeros((5, 2)), np.full((5, 2), 2.0))
        >>> bins.mean_width, bins.coverage
        (array([2., 6.]), array([0., 1.]))
    """

    edges: Array
    coverage: Array
    mean_width: Array
    entries: Array


@public
def coverage_by_difficulty(
    band: Band,
    pred: Prediction,
    truth: Data,
    *,
    difficulty: Data | None = None,
    bins: int = 10,
    scale: Data | None = None,
    mask: Data | None = None,
    weights: Data | None = None,
    strata: StrataOption = None,
    clusters: StrataOption = None,
    history: Data | None = None,
    features: Data | None = None,
) -> DifficultyCoverage:
    """Measure the covered share of cells, from the easiest to the hardest.

    No guarantee holds for the hard cells by themselves, so this shows how they fare. Missing truths
    are left out, and a failed forecast is a miss.

    Args:
        band: The band to measure.
        pred: Test predictions, [n, *field].
        truth: Their truths.
        difficulty: How hard each cell is, such as a std or a slope. It broadcasts to `pred`, and
            must not come from the truth. NaN ranks as the hardest. The default is the band's width.
        bins: How many bins of about equal size to make. Equal values share a bin, so there may be
            fewer.
        scale: As for `Band.evaluate`.
        mask: As for `Band.evaluate`.
        weights: As for `Band.evaluate`. Every point of some weight counts once.
        strata: As for `Band.evaluate`.
        clusters: As for `Band.evaluate`. Each weighs the same in the coverage and the width.
        history: As for `Band.evaluate`.
        features: As for `Band.evaluate`.

    Returns:
        The coverage and width in each bin.

    Examples:
        >>> band = cpfast.calibrate(np.zeros((19, 4)), np.ones((19, 4)))  # a radius of 1
        >>> pred, truth = np.zeros((1, 4)), np.array([[0.1, 0.2, 0.5, 2.0]])
        >>> hard = np.arange(4.0)
        >>> cpfast.coverage_by_difficulty(band, pred, truth, difficulty=hard, bins=2).coverage
        array([1. , 0.5])
    """
    bins = as_count(bins, "bins")
    core_of(band).spec.check_has_bounds()
    applied = Applied.of(
        core_of(band), pred, truth, scale=scale, mask=mask, weights=weights, strata=strata,
        clusters=clusters, history=history, features=features, difficulty=difficulty,
    )  # fmt: skip
    if applied.is_weighted:
        raise ValueError("weights are for meshes here, since a grid's entries all count the same.")
    batch = applied.whole()
    entries: Any = sum(map(Tensor.numel, batch.truth)) if batch.meshes else batch.shape.numel()
    edges = _edges(_entries(applied.core, batch), entries, bins)
    sums = edges.new_zeros((5, len(edges) - 1))
    for rated, covered, width, weight in _entries(applied.core, batch, _sample_weights(batch)):
        places, sized = torch.bucketize(rated, edges[1:]), ~width.isnan()
        parts = (torch.ones_like(sized), covered, width.where(sized, 0), sized)
        sums[0].index_add_(0, places, parts[0].double())
        for total, values in zip(sums[1:], parts, strict=True):
            total.index_add_(0, places, values.double() * weight)
    entries, seen, covered, widths, sized = sums
    figures = (edges, covered / seen, widths / sized, entries.long())
    return DifficultyCoverage(*(like(figure, applied.samples.form.example) for figure in figures))


def _sample_weights(batch: Batch) -> Tensor | None:
    """One over the size of each sample's cluster, if there are clusters."""
    if (clusters := clusters_among(batch.clusters, batch.names)) is None:
        return None
    _, places, sizes = clusters.unique(return_inverse=True, return_counts=True)
    return to_device(1 / sizes[places].double(), batch.device)


def _entries(
    core: BandCore, whole: Batch, weights: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | float]]:
    """For each piece, the counted entries' difficulty, coverage, width and sample's weight."""
    thresholds, domain = core.thresholds, core.spec.domain
    meshes = (slice(i, i + 1) for i in range(whole.shape[0]))
    for rows in meshes if whole.meshes else whole.pieces():
        batch = whole.rows(rows)
        grid = batch.mesh(0) if batch.meshes else batch
        grid = grid.masked(thresholds.has_radius(batch))
        grid = grid if grid.weights is None else grid.masked(grid.weights > 0)
        lower, upper = _bounds(thresholds, batch, domain)
        width = rated = (upper - lower).clamp_(min=0)
        if grid.difficulty is not None:
            rated = grid.difficulty
        elif grid.upper is None and core.spec.scorer is None and (domain is None or domain.period):
            # Around zero, equal widths are not set apart by the rounding of their bounds.
            zero = torch.zeros_like(lower)
            centred = replace(batch, pred=[*zero] if batch.meshes else zero)
            low, high = _bounds(thresholds, centred, domain)
            rated = (high - low).clamp_(min=0).where(~width.isnan(), torch.nan)
        truth = grid.truth if domain is None else domain.clamped(grid.truth)
        if domain is not None and domain.period:
            truth = domain.nearest(truth, (lower + upper) / 2)
        covered = (lower <= truth) & (truth <= upper)
        counted = (grid.mask & ~grid.truth.isnan()).reshape(-1).nonzero()[:, 0]
        rated, covered, width = (tensor.reshape(-1)[counted] for tensor in (rated, covered, width))
        weight = 1.0 if weights is None else weights[rows][counted // grid.field.numel()]
        yield rated.double().nan_to_num_(torch.inf, torch.inf, -torch.inf), covered, width, weight


def _bounds(thresholds: Thresholds, batch: Batch, domain: Domain | None) -> tuple[Tensor, Tensor]:
    """An arc through zero ends in the next turn of its circle."""
    lower, upper = (torch.stack(x) if batch.meshes else x for x in thresholds.bounds(batch))
    if domain is not None and domain.period:
        upper = upper.where(lower <= upper, upper + domain.period)
    return lower, upper


def _edges(batches: Iterator[tuple[Any, ...]], most: int, bins: int) -> Tensor:
    """The extremes, and quantiles of a random part of the entries, of which there are `most`."""
    generator, some, kept = torch.Generator().manual_seed(0), None, 0
    share = min(1.0, _EDGE_ENTRIES / most)
    for rated, *_ in batches:
        if len(rated) == 0:
            continue
        if some is None:
            some, extremes = rated.new_empty(min(most, 2 * _EDGE_ENTRIES)), rated[[0, 0]]
        extremes = torch.stack(torch.cat([extremes, rated]).aminmax())
        if share < 1:
            count = min(math.ceil(share * len(rated)), len(some) - kept)
            rated = rated[torch.randint(len(rated), (count,), generator=generator, device="cpu")]
        some[kept : (kept := kept + len(rated))] = rated
    if some is None:
        raise ValueError("no entry has both a truth and a radius.")
    bins = min(bins, kept)
    inner = some[:kept].sort().values[torch.arange(1, bins, device=some.device) * kept // bins - 1]
    return torch.cat([extremes[:1], torch.cat([inner, extremes[1:]]).unique()])


@public
def coverage_range(
    n: int,
    alpha: Share = 0.05,
    *,
    probability: Share = 0.9,
    test_samples: int | None = None,
    confidence: Share | None = None,
) -> tuple[float, float]:
    """Find the range in which the coverage of one calibrated band is likely to lie.

    Given its n calibration samples, the chance of the guaranteed event follows Beta(k, n + 1 − k),
    where k is `conformal_rank`. That needs independent samples, scores without ties and one radius.
    For "cell" the range is one cell's, and "average" has no such law.

    Args:
        n: The number of independent calibration samples. With clusters, give their number, and the
            range is then only a guide.
        alpha: The allowed miss rate.
        probability: The share of calibration sets whose coverage lies in the range.
        test_samples: If given, the range is of the coverage measured on this many test samples.
        confidence: The band's, if it has one.

    Returns:
        The low and the high end of the central range. Both are 1 if the radius is infinite.

    Examples:
        >>> np.round(cpfast.coverage_range(60, 0.1), 3)
        array([0.833, 0.956])
        >>> np.round(cpfast.coverage_range(60, 0.1, confidence=0.95), 3)
        array([0.923, 0.994])
    """
    from scipy import stats

    count, miss = as_count(n, "n"), as_share(alpha, "alpha")
    rank = conformal_rank(count, miss, confidence=as_confidence(confidence))
    central = float(as_share(probability, "probability"))
    tests = None if test_samples is None else as_count(test_samples, "test_samples")
    if tests is not None and tests > _MAX_SAMPLES:
        raise ValueError(
            f"test_samples is {tests}. The limit is {_MAX_SAMPLES}; leave it out for more."
        )
    if rank > count:
        return 1.0, 1.0
    if tests is None:
        low, high = stats.beta.interval(central, rank, count + 1 - rank)
    else:
        below = stats.betabinom.pmf(np.arange(tests), tests, rank, count + 1 - rank).cumsum()
        low, high = below.searchsorted([(1 - central) / 2, (1 + central) / 2]) / tests
    return float(low), float(high)


@public
def samples_needed(
    alpha: Share = 0.05,
    tolerance: Share | None = None,
    *,
    probability: Share = 0.9,
    confidence: Share | None = None,
) -> int:
    """Find how many independent calibration samples, or clusters, a band with one radius needs.

    Args:
        alpha: The allowed miss rate.
        tolerance: How far the band's coverage may lie from 1 − α, as in `coverage_range`. Without
            it, the radius need only be finite.
        probability: The share of calibration sets whose coverage must be within the tolerance.
        confidence: The band's, if it will have one.

    Returns:
        The smallest n such that it and all larger sizes are enough.

    Examples:
        >>> cpfast.samples_needed(0.1), cpfast.samples_needed(0.1, confidence=0.95)
        (9, 29)
        >>> cpfast.samples_needed(0.1, tolerance=0.02)
        602
    """
    from scipy.special import betainc

    miss, sure = as_share(alpha, "alpha"), as_confidence(confidence)
    chance = float(as_share(probability, "probability"))
    finite = least_samples(miss, confidence=sure)
    if tolerance is None:
        return finite
    slack, level = float(as_share(tolerance, "tolerance")), float(1 - miss)
    # Confidence moves the coverage up, so its tail takes room beside that of the probability.
    tails = [(1 - chance) / 2, *([] if sure is None else [min(float(1 - sure), 0.5)])]
    normal = -sum(map(NormalDist().inv_cdf, tails)) * math.sqrt(level * miss) / slack
    # The rank's rounding makes the probability a sawtooth in n, so search down from well above.
    top = 1.2 * normal * normal + (10 - 2 * sum(math.log(2 * tail) for tail in tails)) / slack
    top += 2 * min(finite, 2**62)
    if top > 2 * _MAX_SAMPLES:
        raise ValueError(
            f"alpha = {alpha} with tolerance = {tolerance} means a search beyond the "
            f"limit of {2 * _MAX_SAMPLES} samples. Raise either."
        )
    for last in range(math.ceil(top), finite - 1, -4096):
        counts = np.arange(last, max(last - 4096, finite - 1), -1)
        above = conformal_depths(counts, miss)
        if sure is not None:
            above = ConfidentRank(miss, 1 - sure).depths(counts)
        ranks = counts + 1 - above
        low, high = (betainc(ranks, above, np.clip(level + s, 0, 1)) for s in (-slack, slack))
        if len(failing := np.flatnonzero(high - low < chance)):
            return int(counts[failing[0]]) + 1
    return finite
