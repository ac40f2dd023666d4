"""A climatology with a seasonal or a daily cycle, as `groupby` or WeatherBench 2 gives it."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from cpfast.arrays.lazy import LazyArray
from cpfast.data.pairing.records import Pairing

_CYCLES = ("hour", "season", "month", "dayofyear")
_SEASONS = np.array(["DJF", "MAM", "JJA", "SON"])


def cycle_of(pairing: Pairing, mean: Any, lazy: Callable[[Any], LazyArray]) -> Pairing | None:
    """The DataArray `mean` as one more record for the same forecasts, if it has a cycle."""
    dims = [dim for dim in _CYCLES if dim in mean.dims and dim not in pairing.frame.dims]
    if not dims:
        return None
    times = pairing.times
    if not times.line.kind.endswith("dates") or any(dim not in mean.coords for dim in dims):
        raise ValueError(
            f"climatology varies along {dims}, so it needs labels there, and the record needs "
            f"dates. The record has {times.line.description}."
        )
    mean = mean.isel({dim: mean[dim].values.argsort() for dim in dims if _unsorted(mean, dim)})
    used = np.isin(times.places, pairing.places)
    index, entries = times.line.index()[used], np.zeros(used.sum(), np.intp)
    for dim in dims:
        month = np.asarray(index.month)
        wanted = _SEASONS[month % 12 // 3] if dim == "season" else np.asarray(getattr(index, dim))
        if ((found := mean.indexes[dim].get_indexer(wanted)) < 0).any():
            raise ValueError(
                f"climatology has no {dim} {wanted[found < 0][0]}, which a truth needs. Give it "
                "every one, as .reindex(..., method='nearest') does."
            )
        entries = entries * mean.sizes[dim] + found
    # A last entry stands for the place -1, of a missing truth.
    by_place = np.full(times.places.max() + 2, -1)
    by_place[times.places[used]] = entries
    *outer, inner = dims
    rows = itertools.product(*(range(mean.sizes[dim]) for dim in outer))
    parts = [lazy(mean.isel(dict(zip(outer, row, strict=True)), drop=True)) for row in rows]
    return pairing.with_frames(parts, inner, by_place[pairing.places])


def _unsorted(mean: Any, dim: str) -> bool:
    return not mean.indexes[dim].is_monotonic_increasing
