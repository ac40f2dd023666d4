"""Whether neighbouring samples are more alike than chance, and what that costs.

The arrays are [n, k], with the samples in time order. NaN is missing, and the columns are pooled.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_LEAST_SAMPLES = 8
_LAGS = (1, 6)  # The longer window finds a slow drift beneath much noise.
_STANDARD_ERRORS = 3.6


def centred_ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Each column's ranks, from −1/2 to 1/2. Ties share theirs."""
    columns = torch.from_numpy(np.ascontiguousarray(values.T, np.float64))
    seen, filled = ~columns.isnan(), columns.nan_to_num(math.inf)
    ordered = filled.sort().values
    twice = torch.searchsorted(ordered, filled) + torch.searchsorted(ordered, filled, right=True)
    return (twice.double() / (2 * seen.sum(1, keepdim=True)) - 0.5).where(seen, math.nan).numpy().T


def are_dependent(values: NDArray[Any]) -> bool:
    """Whether neighbours are far more alike than shuffled pairs.

    Independent samples pass for dependent less than once in a thousand times, or a few times
    that with many ties. The values should have no long tails, as ranks have none.
    """
    rows, count = _centred(values), len(values)
    if count < _LEAST_SAMPLES:
        return False
    # The mean and the variance of the product of two samples that are drawn at random.
    squares, pairs = np.square(rows).sum(1), count * (count - 1)
    mean = -squares.sum() / pairs
    variance = (np.square(rows.T @ rows).sum() - np.square(squares).sum()) / pairs - mean**2
    for lags in (lags for lags in _LAGS if count >= _LEAST_SAMPLES * lags):
        products = sum(np.vdot(rows[lag:], rows[:-lag]) for lag in range(1, lags + 1))
        terms = lags * count - lags * (lags + 1) // 2
        # A sum over more lags has a longer upper tail.
        limit = _STANDARD_ERRORS + 1.5 * math.sqrt((lags - 1) / count) * math.log(count)
        if variance > 0 and products - terms * mean > limit * math.sqrt(terms * variance):
            return True
    return False


def correlation_time(values: NDArray[Any]) -> float:
    """How many neighbouring samples are worth one independent sample, for their mean.

    It is 1 + 2 Σ r(lag), summed while pairs of lags stay positive (Geyer 1992), and at least 1.
    """
    rows, count = _centred(values), len(values)
    power = np.square(np.abs(np.fft.rfft(rows, 2 * count, axis=0))).sum(1)
    products = np.fft.irfft(power)[: count - count % 2]
    if count < 2 or not products[0] > 0:
        return 1.0
    pairs = products.reshape(-1, 2).sum(1) / products[0]
    return max(1.0, float(2 * pairs[np.minimum.accumulate(pairs) > 0].sum() - 1))


def cluster_means(
    values: NDArray[Any], clusters: NDArray[Any], dates: NDArray[Any]
) -> NDArray[np.float64]:
    """A row for each cluster, in the order of their first dates, from samples in any order."""
    order = np.lexsort((dates, clusters))
    starts = np.unique(clusters[order], return_index=True)[1]
    seen = ~np.isnan(values[order])
    sums = np.add.reduceat(np.where(seen, values[order], 0.0), starts)
    with np.errstate(invalid="ignore"):
        means = sums / np.add.reduceat(seen, starts, dtype=np.int64)
    return means[dates[order][starts].argsort(kind="stable")]


def _centred(values: NDArray[Any]) -> NDArray[np.float64]:
    """Less each column's mean, and 0 where a value is missing."""
    seen = ~np.isnan(values)
    means = np.where(seen, values, 0.0).sum(0) / np.maximum(seen.sum(0), 1)
    return np.where(seen, values - means, 0.0)
