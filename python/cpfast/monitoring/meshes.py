"""A mesh as a row of numbers that depend on neither the order nor the number of its points.

The row is a fixed function of that mesh alone, so exchangeable meshes give exchangeable rows.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.samples.batch import Batch
from cpfast.samples.gather import Samples

_EDGES = np.array([0, 0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 1])
"""Shares of the points. The bins are narrow at the ends, where a small change of shape shows."""
_MOST_PAIRS = 36
RESOLUTION = 0.005
"""A difference that is too small to matter in a summary. They have no units."""


def summarised(samples: Samples, mask: Tensor | None) -> Batch:
    """The meshes as a grid [n, summaries]. `mask` chooses among the values at each point."""
    chosen = slice(None) if mask is None else mask.cpu().numpy().ravel()
    rows = []
    if mask is not None and not mask.any():
        raise ValueError("mask is false everywhere. At least one value of a point must count.")
    for mesh in samples.each_mesh():
        columns = mesh.pred[0].cpu().double().numpy().reshape(mesh.shape[1], -1).T
        with np.errstate(invalid="ignore", over="ignore"):
            rows.append(_summary(columns[chosen]))
        device = mesh.device
    values = torch.from_numpy(np.stack(rows)).to(device)
    by_sample = {name: samples.by_sample(name) for name in ("clusters", "covariates")}
    return Batch(values.shape, device, pred=values, **by_sample)


def summary_length(field: Sequence[int], mask: Tensor | None) -> int:
    columns = math.prod(field) if mask is None else int(mask.sum())
    return len(_summary(np.zeros((columns, 1))))


def _summary(columns: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of [k, points]: each column's place, size and shape, and the shapes of pairs of columns."""
    parts, standard = [], []
    for column in columns:
        ordered = _ordered(column)
        middle = ordered[len(ordered) // 2]
        mean = middle + (ordered - middle).mean()  # Exact for a constant column.
        std = math.sqrt(np.square(ordered - mean).mean())
        standard.append((column - mean) / (std or 1.0))
        size, missing = math.hypot(mean, std) or 1.0, 1 - np.isfinite(column).mean()
        overall = [mean / size, np.log(size), np.log(std / size + 1e-6), missing + (missing > 0)]
        parts += [np.array(overall), _bin_means((ordered - mean) / (std or 1.0))]
    # Sums and differences show how columns go together, as a shape's outline does from aslant.
    pairs = sorted(itertools.combinations(range(len(columns)), 2), key=lambda x: x[1] - x[0])
    for (i, j), sign in itertools.product(pairs[: max(_MOST_PAIRS, len(columns))], (1, -1)):
        parts.append(_bin_means(_ordered(standard[i] + sign * standard[j])))
    return np.concatenate(parts)


def _ordered(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The finite ones, or a NaN. Sums in this order are the same for any order of the points."""
    finite = values[np.isfinite(values)]
    return np.sort(finite) if len(finite) else np.full(1, np.nan)


def _bin_means(ordered: NDArray[np.float64]) -> NDArray[np.float64]:
    """A point that lies across an edge is shared between the two bins."""
    places = _EDGES * len(ordered)
    whole = np.minimum(places.astype(int), len(ordered) - 1)
    reached = ordered.cumsum()[whole] - (whole + 1 - places) * ordered[whole]
    return np.diff(reached) / np.diff(places)
