"""Which reference samples depend on each other, and so how they are split and what they are worth.

A *unit* is a cluster, or a sample where there are no clusters.
"""

import math
from array import array
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.devices import to_device
from cpfast.errors import warn
from cpfast.fits.order import Contents
from cpfast.monitoring.alarm import Alarm
from cpfast.monitoring.stream import Stream
from cpfast.samples.batch import Batch
from cpfast.samples.dependence import are_dependent, centred_ranks, cluster_means, correlation_time
from cpfast.samples.identities import clusters_among

LEAST_FITTED = 5
RANKED_FOR_5_PERCENT = 19
LEAST_FOR_5_PERCENT = LEAST_FITTED + RANKED_FOR_5_PERCENT
_PROBES = 64  # The cells in which dependence is looked for.
_FOLDS = 5
_MOST_BLOCKS = 8
_WORTH_FOR_ALARM = 20
_LEAST_UNDATED = 0.15  # A weaker correlation of neighbours does the alarm no harm.


class Reference(NamedTuple):
    """How a reference is split."""

    fitted: Tensor
    """The rows that fit the scores."""
    folds: Tensor
    """For each of those, with which others the fit leaves it out to see how it scores."""
    ranked: Tensor
    """The rows that new inputs are ranked among."""
    units: NDArray[np.intp]
    """For each ranked row its unit, numbered from 0, and in time order if they are dependent."""
    correlation: float | None
    """If units are dependent, the correlation time of how unusual their cells are."""
    margin: float
    """The factor by which the alarm lengthens that."""
    pace: float
    """The usual time from one unit to the next, or 0 without dates."""

    @classmethod
    def split(cls, batch: Batch, mask: Tensor | None) -> "Reference":
        count, clusters = batch.shape[0], clusters_among(batch.clusters, batch.names)
        if count < 2 * LEAST_FITTED:
            raise ValueError(
                f"reference has {count} samples. It needs at least {2 * LEAST_FITTED}, and "
                "100 or more to notice faint shifts."
            )
        dates = np.zeros(count) if batch.dates is None else batch.dates.numpy()
        units = _in_time_order(np.arange(count) if clusters is None else clusters.numpy(), dates)
        total, starts = int(units.max()) + 1, np.full(units.max() + 1, np.inf)
        np.minimum.at(starts, units, dates)
        pace = float(np.median(np.diff(starts))) if total > 1 else 0.0
        ranks = centred_ranks(cluster_means(_probes(batch, mask), units, dates))
        sizes = abs(ranks)
        views = [sizes, *(np.nansum(x, 1, keepdims=True) for x in (ranks, sizes))]
        if pace:
            dependent = any(map(are_dependent, [ranks, *views])) or _seems_dependent(ranks)
        else:
            dependent = clusters is None and are_dependent(ranks) and _fades(ranks)
        if dependent:
            fitted, ranked = _in_blocks(total, correlation_time(ranks))
        else:
            fitted, ranked = _by_contents(batch, mask, units)
        (rows, places), (ranked_rows, numbers) = _rows(units, fitted), _rows(units, ranked)
        if len(rows) < LEAST_FITTED or len(fitted) < 2:
            raise ValueError(
                f"reference has {count} samples in {total} clusters, which leaves too few to fit "
                f"the scores. It needs more clusters, and {LEAST_FOR_5_PERCENT} for a p-value of "
                "0.05."
            )
        folds = places * _FOLDS // len(fitted) if dependent else places % _FOLDS
        correlation = max(map(correlation_time, [sizes, views[-1]])) if dependent else None
        fitted_rows, own_folds, others = map(torch.from_numpy, (rows, folds, ranked_rows))
        return cls(fitted_rows, own_folds, others, numbers, correlation, _margin(sizes), pace)

    @property
    def shares(self) -> Tensor:
        """Each ranked row's share of its unit."""
        return torch.from_numpy(1 / np.bincount(self.units)[self.units])

    def stream(self, ranked: Tensor, held_out: Tensor, risk: Fraction, seed: int) -> Stream:
        """One that has had no input, given the scores of the ranked and of the fitted rows."""
        scores, sizes, span = ranked.numpy(), np.bincount(self.units), 1.0
        size = math.ceil((sizes**2).sum() / sizes.sum())
        # The alarm takes one sample of each cluster, as it will of the stream's.
        drawn = sizes.cumsum() - sizes + np.random.default_rng(seed).integers(sizes)
        scores = scores[np.lexsort((scores, self.units))][drawn]
        if self.correlation is not None:
            # The bound is approximate by now, and the alarm needs every sample that it can get.
            scores = np.concatenate([scores, held_out.numpy()[::size]])
            own = correlation_time(centred_ranks(scores[:, None]))
            span = self.margin * max(self.correlation, own)
        units = "samples" if size == 1 else "clusters"
        if span > 1 and len(scores) / span < _WORTH_FOR_ALARM:
            warn(
                f"neighbouring {units} of reference depend on each other, and are worth about "
                f"{math.ceil(len(scores) / span)} independent ones. With fewer than "
                f"{_WORTH_FOR_ALARM} the alarm may miss even a gross shift. Give a longer record."
            )
        elif len(sizes) < RANKED_FOR_5_PERCENT:
            warn(
                f"with {len(sizes)} ranked {units} no p-value is below 1/{len(sizes) + 1}. "
                f"Reaching 0.05 takes a reference of {LEAST_FOR_5_PERCENT}."
            )
        return Stream(Alarm(risk, seed, array("d", sorted(scores))), size, span, self.pace)


def _in_time_order(labels: NDArray[Any], dates: NDArray[Any]) -> NDArray[np.intp]:
    """Each row's unit. They are numbered by their first dates, and then as they came."""
    order = dates.argsort(kind="stable")
    _, firsts, units = np.unique(labels[order], return_index=True, return_inverse=True)
    return np.asarray(firsts.argsort().argsort()[units][order.argsort()])


def _probes(batch: Batch, mask: Tensor | None) -> NDArray[np.float64]:
    """[n, k]: some cells from all over the field, and the features."""
    present = batch.pred[0].isfinite().cpu() | batch.pred[-1].isfinite().cpu()
    cells = (present if mask is None else present & mask.cpu())[None].nonzero()
    chosen = np.random.default_rng(0).choice(len(cells), min(len(cells), _PROBES), replace=False)
    places = to_device(cells[chosen].T, batch.device)
    values = batch.pred[:, None][(slice(None), *places)].double().cpu()
    if batch.covariates is not None:
        values = torch.cat([values, batch.covariates], 1)
    return values.where(values.isfinite(), torch.nan).numpy()


def _of_neighbours(ranks: NDArray[np.float64]) -> float:
    """Their correlation."""
    rows = np.nan_to_num(ranks)
    return float(np.vdot(rows[1:], rows[:-1]) / (np.vdot(rows, rows) or 1))


def _seems_dependent(ranks: NDArray[np.float64]) -> bool:
    """A lower bar for a short record. To pass it by chance only slows the alarm a little."""
    return _of_neighbours(ranks) * math.sqrt(len(ranks)) > 2.3


def _fades(ranks: NDArray[np.float64]) -> bool:
    """Sorted samples resemble those a third of the set away. Time's likeness fades sooner."""
    near = _of_neighbours(ranks)
    return near > _LEAST_UNDATED and correlation_time(ranks) - 1 < near * len(ranks) / 4


def _margin(ranks: NDArray[np.float64]) -> float:
    """Estimates of a correlation time run low, and more so from few independent cells."""
    rows = np.nan_to_num(ranks)
    products = rows.T @ rows
    independent = np.trace(products) ** 2 / (np.square(products).sum() or 1)
    return 1.25 + 0.35 / math.sqrt(max(1, independent))


def _in_blocks(total: int, correlation: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The units to fit and to rank. A ranked unit beside a fitted one would look too ordinary."""
    blocks = 2 ** int(math.log2(np.clip(total / (8 * correlation), 2, _MOST_BLOCKS)))
    # The Thue-Morse order shares a trend evenly, and follows no season.
    is_ranked = np.array([(i * blocks // total).bit_count() % 2 for i in range(total)])
    gap = min(math.ceil(correlation), total // (8 * blocks))
    is_near = np.convolve(is_ranked, np.ones(2 * gap + 1), "same") > 0
    return np.flatnonzero(~is_near), np.flatnonzero(is_ranked)


def _by_contents(
    batch: Batch, mask: Tensor | None, units: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The units to fit and to rank, whatever their order."""
    contents, total = Contents.of(batch, mask), int(units.max()) + 1
    if (features := batch.covariates) is not None:
        of_features = Contents.of(Batch(features.shape, features.device, pred=features), None)
        contents = Contents(*map(np.concatenate, zip(contents, of_features, strict=True)))
    sums = np.zeros((len(contents), len(contents.values), total), np.int64)
    np.add.at(sums.T, units, np.stack(contents).T)
    order = Contents(*sums).order().numpy()
    ranked = max(math.ceil(total / 2), min(RANKED_FOR_5_PERCENT, total - LEAST_FITTED))
    return order[ranked:], order[:ranked]


def _rows(
    units: NDArray[np.intp], chosen: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Those of the chosen units in that order, and for each its unit's place among them."""
    places = np.full(units.max() + 1, -1)
    places[chosen] = np.arange(len(chosen))
    rows = np.argsort(places[units], kind="stable")[(places[units] < 0).sum() :]
    return rows, places[units[rows]]
