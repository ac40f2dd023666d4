"""The band for part of the field, and the guarantee that the part keeps."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.convert import on_host
from cpfast.arrays.devices import to_device
from cpfast.conformal.bands.changes import Change, axes_read, by_axis
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.guarantees import Guarantee
from cpfast.fits.fitted import FittedScale
from cpfast.fits.space import Space
from cpfast.labels.labels import Labels
from cpfast.scoring import Scorer


def part_of(core: BandCore, index: object) -> BandCore:
    whole, scorer = core.guarantee, core.spec.scorer
    if whole.schema.meshes:
        _check_points(index, whole)
    cut = _Cut(whole.field, _entries(index, whole))
    if scorer is not None and not scorer.cellwise:
        _check_score(scorer, cut, whole.example_field, core.radii[0])
    part = cut.of_band(core)
    guarantee, alpha = part.guarantee, core.alpha
    splits_groups = whole.is_kept and cut.changed & {*whole.over}
    if splits_groups and (share := _least_share(whole, guarantee, cut)) < 1:
        guarantee, alpha = guarantee.for_part(alpha, share)
    if whole.over and not guarantee.over and guarantee.field:
        guarantee = guarantee.for_single_cells()
    return replace(part, spec=replace(part.spec, guarantee=guarantee), alpha=alpha)


class _Cut(Change):
    def __init__(self, field: tuple[int, ...], entries: Mapping[int, Any]) -> None:
        self.old = field
        taken = {axis: _positions(axis, field[axis - 1], entry) for axis, entry in entries.items()}
        self._dropped = {axis for axis, along_axis in taken.items() if not along_axis.ndim}
        self.positions = {
            axis: along_axis.reshape(-1)
            for axis, along_axis in taken.items()
            if not np.array_equal(along_axis, np.arange(field[axis - 1]))
        }
        self.changed = {*self.positions}
        sizes = dict(enumerate(field, 1)) | {axis: x.size for axis, x in self.positions.items()}
        self.new = tuple(size for axis, size in sizes.items() if axis not in self._dropped)

    def values(self, values: Tensor) -> Tensor:
        dims = {axis: axis - len(self.old) - 1 for axis in self.positions}
        for axis, positions in self.positions.items():
            if values.shape[dims[axis]] > 1:
                index = to_device(torch.from_numpy(positions), values.device)
                values = values.index_select(dims[axis], index)
        return values.squeeze([dims[axis] for axis in self._dropped])

    def labels(self, labels: Labels) -> Labels:
        taken = {axis: x[0] if axis in self._dropped else x for axis, x in self.positions.items()}
        return labels.part({labels.dims[axis - 1]: x for axis, x in taken.items()})

    def axes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        kept = [axis for axis in range(len(self.old) + 1) if axis not in self._dropped]
        return tuple(kept.index(axis) for axis in axes if axis in kept)

    def _check_fit(self, fitted: FittedScale, space: Space) -> None:
        read = axes_read(fitted)
        if fitted.method == "learned" and space.has_leads != fitted._space.has_leads:
            read = read | {1}  # It would take the next axis for the leads.
        if cut := sorted(read & self.changed):
            raise ValueError(
                f"the band's {fitted.method!r} fit_scale reads other cells along axis "
                f"{cut[0]}, so it needs cells outside this part. Take the part of the whole "
                "band's bounds, or calibrate on the part."
            )


def _entries(index: object, guarantee: Guarantee) -> dict[int, Any]:
    """What the index has for each axis that it mentions."""
    if isinstance(index, Mapping):
        return by_axis(dict(index), guarantee.schema.labels)
    entries, count = [*index] if isinstance(index, tuple) else [index], len(guarantee.field)
    dots = [place for place, entry in enumerate(entries) if entry is ...]
    if len(dots) > 1 or len(entries) - len(dots) > count:
        raise IndexError(
            f"the index has {len(entries)} entries, and the field is {guarantee.field}. "
            "Give at most one for each of its axes, and none for the samples."
        )
    for place in dots:
        entries[place : place + 1] = [slice(None)] * (count + 1 - len(entries))
    if sum(np.ndim(on_host(entry)) > 0 for entry in entries) > 1:
        raise IndexError(
            "the index has several lists, which NumPy would pair up. Take one axis at "
            "a time, as in band[[0, 2]][:, [1, 3]]."
        )
    return dict(enumerate(entries, 1))


def _positions(axis: int, size: int, entry: object) -> NDArray[np.intp]:
    """Without an axis of their own for an integer."""
    given = entry if isinstance(entry, slice) else np.asarray(on_host(entry))
    if not isinstance(given, slice) and given.size:
        if given.ndim > 1 or given.dtype.kind not in ("iub" if given.ndim else "iu"):
            advice = " A stratum's band is band.strata[label]." if isinstance(entry, str) else ""
            raise TypeError(
                f"the index has {entry!r}. Each entry must be an integer, a slice, or a "
                f"list of positions or of booleans along one axis.{advice}"
            )
    elif not isinstance(given, slice):
        given = slice(0)
    try:
        positions = np.array(np.arange(size)[given])
    except IndexError:
        raise IndexError(
            f"the index has {entry!r} for axis {axis}, which has length {size}."
        ) from None
    if not 0 < positions.size == len(np.unique(positions)):
        raise IndexError(
            f"the index has {entry!r} for axis {axis}, of length {size}. It must take at "
            "least one position, and none twice."
        )
    return positions


def _check_points(index: object, guarantee: Guarantee) -> None:
    points = _entries(index, guarantee).get(1, slice(None))
    if not (isinstance(points, slice) and points == slice(None)):
        raise IndexError(
            "this band is for meshes, whose points have no positions to take. Leave "
            "that axis whole, as in band[:, 0] for a channel, and choose points with mask=."
        )


def _least_share(whole: Guarantee, part: Guarantee, cut: _Cut) -> Fraction:
    """Of a group's weight that the part keeps, over the groups that keep any."""
    if whole.schema.own_weights:
        return Fraction(0)
    one = torch.ones((), dtype=torch.float64, device="cpu")
    weights = one if whole.weights is None else whole.weights
    weights = (weights if whole.mask is None else weights * whole.mask.cpu()).expand(whole.field)
    totals = cut.values(weights.sum([axis - 1 for axis in whole.over], keepdim=True))
    kept = cut.values(weights)
    if part.over:
        kept = kept.sum([axis - 1 for axis in part.over], keepdim=True)
    return Fraction(float((kept / totals)[kept > 0].amin())).limit_denominator(10**9)


def _check_score(scorer: Scorer, cut: _Cut, field: tuple[int, ...], like: Tensor) -> None:
    """A user's score is tried with far larger and far smaller values outside the part."""
    inside = np.zeros(field, bool)
    inside[np.ix_(*(cut.positions.get(i, np.arange(n)) for i, n in enumerate(field, 1)))] = True
    values = np.random.default_rng(0).uniform(1, 2, (2, 2, *field))
    values *= np.stack([np.where(inside, 1, factor) for factor in (1e3, 1e-3)])
    pred, truth = torch.from_numpy(values).to(like)
    expected, cause = cut.values(scorer.errors(pred, truth)), None
    try:
        if scorer.errors(cut.values(pred), cut.values(truth)).allclose(expected, equal_nan=True):
            return
    except (RuntimeError, ValueError, IndexError) as error:
        cause = error
    raise ValueError(
        f"the score, of {scorer.name}, gives other values on this part than on the "
        "whole field, so it needs cells outside the part. Calibrate on the part."
    ) from cause
