"""Sorted columns, and what is looked up in them, in plain PyTorch and NumPy."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from support.baselines import Forms

_TILE = 256  # Columns whose scores stay in the cache.


def sorted_errors(pred: Tensor, truth: Tensor, places: list[int] | None) -> Forms:
    """The signed errors in order, or the absolute ones at these places. Each form sorts once."""
    (rows, cols), chosen = pred.shape, slice(None) if places is None else places

    def by_torch() -> Tensor:
        errors = truth - pred if places is None else (truth - pred).abs_()
        return errors.T.contiguous().sort().values[:, chosen].T

    def by_numpy(width: int, each: Callable[..., Iterable[None]]) -> Tensor:
        result = np.empty((cols, len(places) if places else rows), np.float32)

        def sort(first: int) -> None:
            tile = slice(first, first + width)
            errors = truth.numpy()[:, tile] - pred.numpy()[:, tile]
            if places is None:
                result[tile] = errors.T
                result[tile].sort()
            else:
                errors = np.abs(errors, out=errors).T.copy()
                errors.sort()
                errors.take(places, axis=1, out=result[tile], mode="clip")

        list(each(sort, range(0, cols, width)))
        return torch.from_numpy(result).T

    forms: Forms = {"torch.sort": by_torch}
    if pred.is_cpu:
        threads = ThreadPoolExecutor(torch.get_num_threads())
        forms["np.sort"] = functools.partial(by_numpy, cols, map)
        forms["np.sort, tiled"] = functools.partial(by_numpy, _TILE, map)
        forms["np.sort, tiled, threaded"] = functools.partial(by_numpy, _TILE, threads.map)
    return forms


def entries_below(pred: Tensor, truth: Tensor, table: Tensor) -> Forms:
    """Only one of the kernel's two counts."""
    columns = table.T.contiguous()
    return {
        "searchsorted": lambda: (
            torch.searchsorted(columns, (truth - pred).T.contiguous(), out_int32=True).T
        )
    }


def crps_by_cell(pred: Tensor, truth: Tensor, table: Tensor) -> Forms:
    """By prefix sums, with no limits, infinities or missing truths."""
    columns, size = table.T.contiguous(), len(table)
    weights = (2 * torch.arange(size, device=table.device) + 1 - size) / size**2

    def job() -> Tensor:
        errors, sums = (truth - pred).T.contiguous(), columns.cumsum(1)
        places = torch.searchsorted(columns, errors)
        below = torch.nn.functional.pad(sums, (1, 0)).gather(1, places)
        distances = ((2 * places - size) * errors + sums[:, -1:] - 2 * below) / size
        return distances.sum(1, dtype=torch.float64) - len(pred) * (columns @ weights)

    return {"prefix sums": job}
