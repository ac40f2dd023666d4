"""The user's `features=` as inputs of a fit. Here they are stacked, [columns, batch, *field]."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from cpfast.fits.space import Space
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch

# Ratios to a typical value are cut off here, so that a rollout that blew up overflows nothing.
LARGEST_RATIO = 1e4
_KNEE = 6.0  # Anomalies of more than this many typical ones grow only as their logarithm.
# A network is slow to learn narrow stripes, such as edges, from coordinates alone. So it also gets
# their sines and cosines, at fewer of these frequencies if there are many features.
_FREQUENCIES, _MOST_WAVES = (1.5, 3.0, 6.0), 18
_OUTLIERS = 0.01  # At either end. They do not set a feature's unit.


def count_columns(space: Space, features: int) -> int:
    """The features, and for meshes what `meshes.columns_of` adds to them."""
    return 2 * features + 1 if space.meshes else features


def count_encoded(space: Space, features: int) -> int:
    columns = count_columns(space, features)
    return columns + bool(columns) + 2 * len(_frequencies(features)) * features


def stacked_features(batch: Batch, rows: slice | Tensor, mask: Tensor | None) -> Tensor | None:
    """They are NaN where they are masked or not finite."""
    if batch.features is None:
        return None
    given = batch.features[rows].movedim(-1, 0).to(compute_dtype([batch.features]))
    return given.where(given.isfinite() if mask is None else given.isfinite() & mask, torch.nan)


def units_of(tables: Iterable[Tensor]) -> Tensor:
    """[2, columns + 1] from tables [columns, entries]: the medians, and the spreads around them.

    The last is for the share of missing values. A constant's spread is infinite, which silences it.
    """
    units = []
    for column in _with_gaps(torch.cat([table.cpu() for table in tables], 1)).double().numpy():
        known = column[~np.isnan(column)]
        if not len(known) or known.min() == known.max():
            units.append([0.0, np.inf])
            continue
        low, centre, high = np.quantile(known, [_OUTLIERS, 0.5, 1 - _OUTLIERS])
        apart = np.abs((known.clip(low, high) if low < high else known[known != low]) - centre)
        units.append([centre, apart.max() * np.sqrt(np.mean((apart / apart.max()) ** 2))])
    return torch.tensor(units, dtype=torch.float64, device="cpu").T.contiguous()


def standardised(columns: Tensor, units: Tensor) -> Tensor:
    """Free of units and of order 1. A missing value becomes the median, 0."""
    centre, spread = units.reshape(2, -1, *[1] * (columns.ndim - 1))
    return softened(columns, centre, spread).nan_to_num(0.0)


def encoded(space: Space, columns: Tensor, features: int, fitted: dict[str, Tensor]) -> Tensor:
    """[inputs, batch, *field] in float32, and all finite."""
    values = standardised(_with_gaps(columns), fitted["feature_units"])
    # On a mesh the waves follow each feature's place within that mesh's own range.
    waved = values[features : 2 * features] if space.meshes else values[:features]
    angles = [waved * frequency for frequency in _frequencies(features)]
    return torch.cat([values, *(x.sin() for x in angles), *(x.cos() - 1 for x in angles)])


def softened(values: Tensor, average: Tensor, typical: Tensor) -> Tensor:
    ratios = (values - average.to(values.dtype)) / (_KNEE * typical).to(values.dtype)
    ratios = ratios.clamp(-LARGEST_RATIO, LARGEST_RATIO).float()
    # asinh, which torch does not vectorise.
    return (ratios.abs() + (ratios.square() + 1).sqrt_()).log_().mul_(_KNEE) * ratios.sign()


def _frequencies(features: int) -> tuple[float, ...]:
    return _FREQUENCIES[: _MOST_WAVES // max(1, features)]


def _with_gaps(columns: Tensor) -> Tensor:
    return torch.cat([columns, columns.isnan().to(columns.dtype).mean(0, keepdim=True)])
