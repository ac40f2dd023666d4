"""Whether samples without dates came in time order, as against at random or sorted."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpfast.samples.batch import Batch
from cpfast.samples.dependence import are_dependent, centred_ranks, cluster_means

_READ_CELLS, _KEPT_CELLS = 1024, 64
_SORTED = 0.9  # The correlation between the sizes as they came and in their own order.
_ALIKE = 0.1  # The least correlation of neighbours that is worth a gap.
_TREND_TERMS = 4


def probed_errors(batch: Batch) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The errors [n, k] in some well observed cells, and each sample's typical size [n, 1].

    They are NaN where they are unknown or 0, since dry days are alike by nature.
    """
    cells = np.arange(batch.field.numel())
    if batch.mask is not None:
        observed = batch.mask[:1] if batch.mask.stride(0) == 0 else batch.mask
        cells = cells[observed.any(0).reshape(-1).cpu().numpy()]
    cells = np.random.default_rng(0).choice(cells, min(len(cells), _READ_CELLS), replace=False)
    axes = np.unravel_index(cells, (1, *batch.field))
    index = (slice(None), *(torch.from_numpy(axis.copy()).to(batch.device) for axis in axes))
    errors = batch.truth[:, None][index].cpu().double() - batch.pred[:, None][index].cpu().double()
    known = errors.isfinite() & (errors != 0)
    if batch.mask is not None:
        known &= batch.mask[:, None][index].cpu()
    errors = errors.where(known, torch.nan)
    kept = known.sum(0).argsort(descending=True, stable=True)[:_KEPT_CELLS]
    return errors[:, kept].numpy(), errors.abs().nanmean(1, keepdim=True).numpy()


def are_in_time_order(
    errors: NDArray[np.float64],
    sizes: NDArray[np.float64],
    clusters: NDArray[Any],
    strata: NDArray[Any] | None,
) -> bool:
    """Whether neighbours' errors are far more alike than shuffled pairs.

    Sorting makes neighbours alike too. So what a stratum or a smooth trend explains does not
    count, and if the samples are sorted by size, only the patterns of their errors do.
    """
    rows = np.flatnonzero(~np.isnan(errors).all(1))
    if len(np.unique(clusters[rows])) <= 2 * _TREND_TERMS:
        return False
    errors, ranks = errors[rows], centred_ranks(sizes[rows])[:, 0]
    in_order = np.sort(ranks)
    if max(ranks @ in_order, ranks @ in_order[::-1]) > _SORTED * (ranks @ ranks):
        errors = centred_ranks(errors.T).T
    values = np.nan_to_num(centred_ranks(errors))
    if strata is not None:
        codes = np.unique(strata[rows], return_inverse=True)[1]
        values = values - cluster_means(values, codes, codes)[codes]
    values = cluster_means(values, clusters[rows], rows)
    trends = np.linalg.qr(np.vander(np.linspace(-1, 1, len(values)), _TREND_TERMS))[0]
    left = values - trends @ (trends.T @ values)
    alike = np.vdot(left[1:], left[:-1]) > _ALIKE * max(np.vdot(left, left), 1e-9)
    return bool(alike) and are_dependent(left)
