"""Radii applied to checked samples: their bounds, which of them hold, and the counts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.devices import to_device
from cpfast.conformal.spec import BandSpec
from cpfast.conformal.tails import Tails
from cpfast.conformal.tally import Counts, Tally, TallyState, count_within, identities_of
from cpfast.kernels import Meshes, Source
from cpfast.kernels.device_cache import DeviceCache
from cpfast.samples.batch import Batch
from cpfast.samples.partitioned import by_stratum, few_at_a_time, in_row_order
from cpfast.samples.strata import Strata

_COUNTED_AT_ONCE = 8  # Batches of scores. Each count passes over the totals of every cell.


class Thresholds(Protocol):
    """How every kind of band applies its radii. Results by cell are lists for meshes."""

    def bounds(self, batch: Batch) -> Sequence[Any]:
        """The lower and the upper ones."""

    def contains(self, batch: Batch) -> Any:
        """Whether the guaranteed event held: [n, *field] less the guarantee's `event_axes`."""

    def has_radius(self, batch: Batch) -> Any:
        """It broadcasts to the batch's shape."""

    def sides(self, batch: Batch) -> Sequence[Tensor]:
        """For a grid or one mesh: the bounds as compared, and the truths, NaN where none counts."""

    def tally(self, batch: Batch) -> Tally: ...


class GridThresholds:
    """For the error itself, whose bounds the kernels work out as they count.

    `radii` has one for each side that has its own, in the guarantee's `radius_shape`.
    """

    def __init__(self, spec: BandSpec, radii: Sequence[Tensor]) -> None:
        self._spec, self._guarantee, self._radii = spec, spec.guarantee, radii
        self._cache = DeviceCache()

    def by_cell(self, device: torch.device) -> list[Tensor]:
        """The distinct sides in the field's shape, and NaN where the guarantee's mask is false."""

        def spread() -> list[Tensor]:
            guarantee = self._guarantee
            sides = both_sides(guarantee.tails, self._radii)[guarantee.tails == "symmetric" :]
            radii = [to_device(side, device) for side in sides]
            if (mask := guarantee.mask_on(device)) is not None:
                radii = [radius.where(mask, torch.nan) for radius in radii]
            return [radius.expand(guarantee.field).contiguous() for radius in radii]

        return self._cache.get("by cell", device, spread)

    def has_radius(self, batch: Batch) -> Tensor:
        return ~self.by_cell(batch.device)[0].isnan()

    def bounds(self, batch: Batch) -> Sequence[Any]:
        device = batch.device
        radii = self._cache.get("flat", device, lambda: [x.view(-1) for x in self.by_cell(device)])
        return [
            side.view(batch.shape) for side in kernels.bounds(batch.intervals(radii[0], radii[-1]))
        ]

    def sides(self, batch: Batch) -> Sequence[Tensor]:
        batch = batch.masked(self.has_radius(batch))
        return [*self.bounds(batch), batch.truth.where(batch.mask, torch.nan)]

    def tally(self, batch: Batch) -> Tally:
        tally = self._guarantee.tally(self, batch)
        tally.identities = identities_of(batch)
        return tally

    def contains(self, batch: Batch) -> Any:
        spanned = self._guarantee.event_axes
        kept = [size for axis, size in enumerate(batch.shape) if axis not in spanned]
        return self._guarantee.contains(self, batch).reshape(kept)

    # The evidence that a guarantee judges its event from.

    def counts(self, batch: Batch) -> Counts:
        return self.count_compared(self.compared(batch))

    def within(self, batch: Batch) -> Any:
        return self.within_compared(self.compared(batch))

    def scores(self, batch: Batch) -> tuple[Source | Meshes, Tensor]:
        (source,), device = self._spec.sources(batch), batch.device
        radius = self._cache.get(
            "groups", device, lambda: to_device(self._radii[0], device).reshape(-1)
        )
        return source, radius

    # Those in two steps, of which only the first may read a cell's neighbours.

    def compared(self, batch: Batch) -> Batch:
        return batch

    def count_compared(self, batch: Batch) -> Counts:
        device, flatten = batch.device, self._guarantee.flatten
        radii = self._cache.get("arranged", device, lambda: [*map(flatten, self.by_cell(device))])
        return self._count(batch, radii[0], radii[-1])

    def within_compared(self, batch: Batch) -> Tensor:
        return _between(batch, *self.bounds(batch))

    def _count(self, batch: Batch, *radii: Tensor) -> Counts:
        guarantee = self._guarantee
        arranged, weights = guarantee.arrange(batch), guarantee.integer_weights(batch.device)
        return count_within(
            arranged, arranged.intervals(*radii), guarantee.counted_together, weights
        )


class FormedThresholds(GridThresholds):
    """For another score, or a domain. Bounds have to be formed, so samples are counted a few at a
    time."""

    def bounds(self, batch: Batch) -> Sequence[Any]:
        sides, domain = self._unwrapped(batch), self._spec.domain
        return sides if domain is None else domain.shown(*sides)

    def _unwrapped(self, batch: Batch) -> Sequence[Any]:
        radii, scorer, domain = self.by_cell(batch.device), self._spec.scorer, self._spec.domain
        sides = scorer.bounds(batch, radii[0], radii[-1]) if scorer else super().bounds(batch)
        return sides if domain is None else domain.within(batch, *sides)

    def sides(self, batch: Batch) -> Sequence[Tensor]:
        batch = self.compared(batch)
        return [batch.pred, batch.upper, batch.truth.where(batch.mask, torch.nan)]

    def tally(self, batch: Batch) -> Tally:
        return Tally.total(map(super().tally, _pieces(batch)))

    def contains(self, batch: Batch) -> Any:
        return torch.cat([*map(super().contains, _pieces(batch))])

    def compared(self, batch: Batch) -> Batch:
        """Truths between `pred` and `upper`, or without bounds, scores up to the radius."""
        radius, scorer, domain = self.by_cell(batch.device)[0], self._spec.scorer, self._spec.domain
        if scorer is None or scorer.has_bounds:
            lower, upper = self._unwrapped(batch)
            if domain is not None:
                batch = replace(batch, truth=domain.clamped(batch.truth))
        else:
            scored, kind = scorer.scored(batch, *self._spec.kinds)
            usable = batch.pred.isfinite()
            if batch.scale is not None:
                usable &= batch.scale.isfinite()
            upper = radius.where(usable | (radius == torch.inf), torch.nan)
            lower = torch.full_like(radius, -torch.inf).expand(batch.shape)
            batch = replace(batch, truth=kernels.scores(scored.source(kind)).view(batch.shape))
        return replace(batch, pred=lower, upper=upper, scale=None).masked(~radius.isnan())

    def count_compared(self, batch: Batch) -> Counts:
        counts = self._count(batch)
        if self._spec.has_bounds:
            return counts
        return counts._replace(widths=torch.full_like(counts.widths, torch.nan))

    def within_compared(self, batch: Batch) -> Tensor:
        return _between(batch, batch.pred, batch.upper)


class SplitThresholds:
    """Samples of each label get that label's radii. The labels are strata or likelihood ratios."""

    def __init__(
        self,
        labels_of: Callable[[Batch], Strata | None],
        thresholds_of: Callable[[Any], Thresholds],
    ) -> None:
        self._labels_of, self._of = labels_of, thresholds_of

    def bounds(self, batch: Batch) -> Sequence[Any]:
        return self._in_order(batch, lambda own, part: own.bounds(part))

    def contains(self, batch: Batch) -> Any:
        return self._in_order(batch, lambda own, part: [own.contains(part)])[0]

    def has_radius(self, batch: Batch) -> Any:
        return self._in_order(batch, lambda own, part: [own.has_radius(part).expand(part.shape)])[0]

    def sides(self, batch: Batch) -> Sequence[Tensor]:
        return [*self._in_order(batch, lambda own, part: own.sides(part))]

    def tally(self, batch: Batch) -> Tally:
        labels, state, strata = self._labels_of(batch), TallyState(), {}
        assert labels is not None
        for label, rows in by_stratum(batch, labels).items():
            thresholds = self._of(label)
            own = Tally.total(
                thresholds.tally(batch.rows(few)) for few in few_at_a_time(batch, rows)
            )
            state.add(own)
            if labels is batch.strata:
                strata[label] = own
        total = state.finish()
        order = torch.from_numpy(labels.codes.argsort(kind="stable").argsort())
        samples = total.samples[:, to_device(order, batch.device)]
        return replace(
            total, samples=samples, identities=identities_of(batch), strata=strata or total.strata
        )

    def _in_order(self, batch: Batch, work: Callable[[Thresholds, Batch], Sequence[Any]]) -> Any:
        parts = by_stratum(batch, self._labels_of(batch))
        return in_row_order(batch, parts, lambda label, part: work(self._of(label), part))


def grid_thresholds(spec: BandSpec, radii: Sequence[Tensor]) -> GridThresholds:
    plain = spec.scorer is None and spec.domain is None
    return (GridThresholds if plain else FormedThresholds)(spec, radii)


def both_sides(tails: Tails, radii: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Below and above; +inf for a side with no bound."""
    if tails in ("symmetric", "split"):
        return radii[0], radii[-1]
    unbounded = radii[0].where(radii[0].isnan(), torch.inf)
    return (radii[0], unbounded) if tails == "lower" else (unbounded, radii[0])


def _pieces(batch: Batch) -> Iterator[Batch]:
    return map(batch.rows, batch.pieces(times=_COUNTED_AT_ONCE))


def _between(batch: Batch, lower: Tensor, upper: Tensor) -> Tensor:
    within = (lower <= batch.truth) & (batch.truth <= upper)
    return within if batch.mask is None else within & batch.mask
