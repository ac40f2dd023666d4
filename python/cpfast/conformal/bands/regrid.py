"""A band's radii interpolated to another grid, on which they have no guarantee."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.devices import to_device
from cpfast.conformal.bands.changes import Change, by_axis
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.guarantees import Guarantee
from cpfast.fits.fitted import FittedScale
from cpfast.fits.space import Space
from cpfast.labels.labels import CLIMATOLOGY, Coordinate, Labels


def regridded(core: BandCore, field_shape: object) -> BandCore:
    old = core.guarantee
    if old.schema.meshes:
        raise ValueError("this band is for meshes, and takes one of any size as it is.")
    new = _Grid(old, _targets(field_shape, old)).of_band(core)
    spec, finer = new.spec.changed(caveat="regridded"), new.guarantee.group / old.group
    if spec.guarantee.weights is not None:  # As areas, they keep their sum.
        return replace(new, spec=spec.changed(weights=spec.guarantee.weights / finer))
    return replace(new, spec=spec, radii=[x * old.radius_growth(finer) for x in new.radii])


class _Grid(Change):
    def __init__(self, guarantee: Guarantee, targets: Mapping[int, Any]) -> None:
        self.old, self._indexes = guarantee.field, {}
        self._places: dict[int, NDArray[np.float64]] = {}
        """Where each new cell lies among the old ones, which are at 0, 1, 2 and so on."""
        for axis, target in targets.items():
            size = self.old[axis - 1]
            if np.ndim(target):
                self._indexes[axis] = np.array(target)
                self._places[axis] = _places_of(self._indexes[axis], guarantee.schema.labels, axis)
            elif (count := as_count(target, "an entry of field_shape")) != size:
                centres = (np.arange(count) + 0.5) * size / count - 0.5
                self._places[axis] = centres.clip(0, size - 1)
        self.changed = {*self._places}
        sizes = dict(enumerate(self.old, 1)) | {a: len(x) for a, x in self._places.items()}
        self.new = tuple(sizes.values())
        if single := [axis for axis in self.changed if self.old[axis - 1] == 1]:
            raise ValueError(
                f"axis {single[0]} of the field {self.old} has length 1, so there is "
                "nothing to interpolate between. Keep that length."
            )

    def values(self, values: Tensor) -> Tensor:
        for axis, places in self._places.items():
            if values.shape[dim := axis - len(self.old) - 1] > 1:
                values = _interpolated(values, dim, places)
        return values

    def labels(self, labels: Labels) -> Labels:
        """Coordinates along a changed axis are dropped, unless its new ones were given."""
        changed = {labels.dims[axis - 1]: places for axis, places in self._places.items()}
        coords = {
            k: coordinate
            for k, coordinate in labels.coords.items()
            if not changed.keys() & coordinate.dims
        }
        for axis, values in self._indexes.items():
            dim = labels.dims[axis - 1]
            attrs = labels.coords[dim].attrs if dim in labels.coords else {}
            coords[dim] = Coordinate((dim,), values, attrs)
        if (mean := labels.coords.get(CLIMATOLOGY)) is not None:
            means = torch.from_numpy(np.array(mean.values))
            for dim in (dim for dim in mean.dims if dim in changed):
                means = _interpolated(means, mean.dims.index(dim), changed[dim])
            coords[CLIMATOLOGY] = mean._replace(values=means.numpy())
        return replace(labels, sizes=dict(zip(labels.dims, self.new, strict=True)), coords=coords)

    def _check_fit(self, fitted: FittedScale, space: Space) -> None:
        if fitted.method not in ("lead", "profile", "std", "linear"):
            raise ValueError(
                f"the band's {fitted.method!r} fit_scale reads the differences between "
                "neighbouring cells, which change with the grid. Calibrate with "
                "fit_scale='profile', or on the new grid."
            )


def _targets(given: object, guarantee: Guarantee) -> dict[int, Any]:
    """A length or coordinates, for each axis that is mentioned."""
    if isinstance(given, Mapping):
        return by_axis(dict(given), guarantee.schema.labels)
    sizes: list[Any] = [*given] if isinstance(given, Iterable) else [given]
    if len(sizes) != len(guarantee.field) or any(map(np.ndim, sizes)):
        raise ValueError(
            f"field_shape is {given!r}, and the band's field is {guarantee.field}. Give "
            "a length for each of its axes, and none for the samples."
        )
    return dict(enumerate(sizes, 1))


def _places_of(new: NDArray[Any], labels: Labels | None, axis: int) -> NDArray[np.float64]:
    assert labels is not None
    dim = labels.dims[axis - 1]
    old = np.asarray(index.values) if (index := labels.index(dim)) else np.array([])
    numbers = {old.dtype.kind, new.dtype.kind} <= {*"iuf"}
    if not (numbers and new.ndim == 1 and len(new) and len(np.unique(old)) == len(old) > 1):
        raise ValueError(
            f"to interpolate along {dim!r} by its coordinates, both the band's and the "
            "new ones must be lists of different numbers. Otherwise give a length."
        )
    order = old.argsort()
    known = old[order].astype(float)
    low, high = 2 * known[0] - known[1], 2 * known[-1] - known[-2]
    if not ((new >= low) & (new <= high)).all():
        raise ValueError(
            f"the new {dim!r} runs from {new.min():g} to {new.max():g}, which is more "
            f"than a cell beyond the band's, {known[0]:g} to {known[-1]:g}."
        )
    ranks = np.interp(new, known, np.arange(len(known)))
    # Where the old coordinates wrap around, neighbours in value lie far apart in position.
    apart = np.abs(order[np.ceil(ranks).astype(int)] - order[ranks.astype(int)]) > 1
    return np.interp(np.where(apart, ranks.round(), ranks), np.arange(len(order)), order)


def _interpolated(values: Tensor, dim: int, places: NDArray[np.float64]) -> Tensor:
    """Linearly. Counts and masks take the nearest value, as do numbers beside a NaN."""

    def at(positions: NDArray[np.float64]) -> Tensor:
        index = torch.from_numpy(positions.astype(np.int64))
        return values.index_select(dim, to_device(index, values.device))

    nearest = at(np.floor(places + 0.5))
    if not values.is_floating_point():
        return nearest
    before, after = at(np.floor(places)), at(np.ceil(places))
    shares = to_device(torch.from_numpy(places % 1).to(values.dtype), values.device)
    shares = shares.view(-1, *[1] * (values.ndim - 1 - dim % values.ndim))
    between = before.lerp(after, shares).nan_to_num_(math.inf, math.inf, -math.inf)
    return nearest.where(before.isnan() | after.isnan(), between)
