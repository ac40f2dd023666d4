"""Meshes as a grid, so that the fits for grids serve them.

Each sample of that grid is a row of points from one mesh. Every point carries all that a fit may
know of its mesh, so its scale does not depend on the other points of its row.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.fits.features import forecast_of
from cpfast.fits.relations import Relations
from cpfast.fits.space import Space
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch
from cpfast.scoring import Scorer

_DRAWN_ENTRIES = 2**19
_LEAST_MESHES = 64  # So many are used, however many channels they have.
_FORECAST = ("pred", "upper", "scale")


class Summary(NamedTuple):
    """Of meshes [n, points, *rest]: the centres and the sizes that their values are measured by.

    They are not inputs themselves. A network would tell each mesh by them, and learn it by heart.
    """

    pred: tuple[Tensor, Tensor]
    """Each [n, 1, *rest]: the mean, and the mean distance from it."""
    features: tuple[Tensor, Tensor] | None
    """Each [n, 1, *ones, k]: the middle of the range, and half of the range."""

    @classmethod
    def of(cls, meshes: Batch) -> "Summary":
        centre = forecast_of(meshes, slice(None), None)[0]
        mean = centre.double().nanmean(1, keepdim=True)
        spread = (centre - mean).abs().nanmean(1, keepdim=True)
        pred = mean.to(centre.dtype), spread.to(centre.dtype)
        if meshes.features is None:
            return cls(pred, None)
        features = _by_point(meshes.features)
        low = features.nan_to_num(*[torch.inf] * 3).amin(1, keepdim=True) / 2
        high = features.nan_to_num(*[-torch.inf] * 3).amax(1, keepdim=True) / 2
        return cls(pred, (high + low, high - low))


def columns_of(points: Batch, summary: Summary) -> Tensor:
    """[n, points, *rest, 2 k + 1] for any points of the meshes that `summary` describes.

    They are the features, and then the features and the prediction as measured within their mesh.
    In those terms an edge keeps its place when a shape is stretched or moved.
    """

    def within(values: Tensor, centre: Tensor, size: Tensor) -> Tensor:
        return (values - centre) / size.where(size > 0, 1.0)

    found = [within(forecast_of(points, slice(None), None)[0], *summary.pred)[..., None]]
    if summary.features is not None:
        features = _by_point(points.features)
        found = [features, within(features, *summary.features), *found]
    return torch.cat([part.expand(*points.shape, -1) for part in found], -1)


def drawn_rows(
    batch: Batch, relations: Relations, space: Space, scorer: Scorer | None
) -> tuple[Batch, Relations]:
    """As many points of each mesh as of any other, drawn by their weights, and the rows' relations.

    With a score that reads a whole mesh, the truths are replaced by ones whose errors are the
    scores.
    """
    row, entries = space.field[0], math.prod(space.field)
    chosen = relations.order[: max(_LEAST_MESHES, _DRAWN_ENTRIES // entries)]
    largest = max(len(mesh) for mesh in batch.pred)
    each = max(1, min(-(-largest // row), _DRAWN_ENTRIES // (entries * len(chosen))))
    generator, parts = torch.Generator().manual_seed(0), []
    for mesh in map(batch.mesh, chosen.tolist()):
        centre, *stds = forecast_of(mesh, slice(None), None)
        truth = mesh.truth
        if scorer is not None and not scorer.cellwise:
            truth = centre.double() + scorer.errors(centre, truth)
        weights = torch.ones_like(centre) if mesh.weights is None else mesh.weights
        usable = (truth - centre + sum(stds)).isfinite() & (weights > 0)
        usable = usable if mesh.mask is None else usable & mesh.mask
        places, counted = _draw(weights.where(usable, 0.0)[0], each * row, generator)
        truth = truth[:, places].where(counted, torch.nan)
        parts.append(replace(_described(mesh, Summary.of(mesh), places), truth=truth))
    return _in_rows(parts, space), relations.of_rows(chosen, each)


def by_rows(batch: Batch, space: Space, apply: Callable[[Batch], Batch], moves: bool) -> Batch:
    """The meshes with the scale that `apply` gives their rows, and if it `moves`, the centre."""
    dtype = compute_dtype([x for name in _FORECAST for x in getattr(batch, name) or ()])
    names = ["scale", *(name for name in _FORECAST[:2] if moves and getattr(batch, name))]
    found: dict[str, Any] = {
        name: [x.new_empty(x.shape, dtype=dtype) for x in batch.pred] for name in names
    }
    row, last = space.field[0], -1
    for runs in _runs([len(mesh) for mesh in batch.pred], row, space.batch(batch.device)):
        parts = []
        for i, start, stop in runs:
            if i != last:
                last, summary = i, Summary.of(mesh := batch.mesh(i))
            # The last point fills up the row, so a mesh has the same rows in any batch.
            places = torch.arange(start, stop + (start - stop) % row, device=batch.device)
            parts.append(_described(mesh, summary, places.clamp_(max=stop - 1)))
        applied = apply(_in_rows(parts, space))
        for name, meshes in found.items():
            pieces = getattr(applied, name).flatten(0, 1).split([x.shape[1] for x in parts])
            for (i, start, stop), piece in zip(runs, pieces, strict=True):
                meshes[i][start:stop] = piece[: stop - start]
    return replace(batch, **found)


def as_points(rows: Batch) -> Batch:
    """Samples [n, points, *rest] as [n × points, 1, *rest]."""
    values = rows.by_cell | ({} if rows.features is None else {"features": rows.features})
    values = {name: array.flatten(0, 1)[:, None] for name, array in values.items()}
    return Batch(values["pred"].shape, rows.device, **values)


def _by_point(features: Tensor) -> Tensor:
    """[n, points, *ones, k], since all channels have the same."""
    features = features[(slice(None), slice(None), *[slice(1)] * (features.ndim - 3))]
    return features.to(compute_dtype([features]))


def _draw(weights: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Points in a random order, and which of their entries count, for weights [points, *rest].

    One point comes from each of `count` equal parts of the total weight.
    """
    shares = weights.reshape(len(weights), -1).cpu().double()
    shares = (shares / shares.sum(0)).nan_to_num_(0.0)
    largest = shares.amax(1)
    totals = largest.cumsum(0)
    chances = torch.rand((2, count), generator=generator, dtype=torch.float64, device="cpu")
    parts = torch.randperm(count, generator=generator, device="cpu")
    places = torch.searchsorted(totals, (parts + chances[0]) * (totals[-1] / count), right=True)
    places.clamp_(max=len(totals) - 1)
    # A channel in which a point weighs less keeps it less often.
    counted = shares[places] > (chances[1] * largest[places])[:, None]
    return places.to(weights.device), counted.view(count, *weights.shape[1:]).to(weights.device)


def _described(mesh: Batch, summary: Summary, places: Tensor) -> Batch:
    """The forecast at these points of one mesh, with their columns as its features."""
    values = {name: x[:, places] for name, x in mesh.by_cell.items() if name in _FORECAST}
    if mesh.features is not None:
        values["features"] = _by_point(mesh.features[:, places])
    points = Batch(values["pred"].shape, mesh.device, **values)
    return replace(points, features=columns_of(points, summary))


def _in_rows(parts: Sequence[Batch], space: Space) -> Batch:
    values = {
        name: torch.cat([getattr(part, name)[0] for part in parts]).unflatten(
            0, (-1, space.field[0])
        )
        for name in (*parts[0].by_cell, "features")
    }
    return Batch(values["pred"].shape, parts[0].device, **values)


def _runs(sizes: Sequence[int], row: int, rows: int) -> Iterator[list[tuple[int, int, int]]]:
    """For each batch of so many `rows`, its meshes and where it starts and stops in each."""
    runs, room = [], rows
    for i, size in enumerate(sizes):
        start = 0
        while start < size:
            stop = min(size, start + room * row)
            runs.append((i, start, stop))
            start, room = stop, room + (start - stop) // row
            if not room:
                yield runs
                runs, room = [], rows
    if runs:
        yield runs
