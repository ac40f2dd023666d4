"""All that one field's distribution holds, and what it says of checked samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.arrays.devices import to_device
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.thresholds import grid_thresholds
from cpfast.conformal.ranks import least_samples
from cpfast.conformal.spec import BandSpec
from cpfast.distributions.signed import usable
from cpfast.distributions.tables import EveryLevel, Table
from cpfast.errors import warn
from cpfast.kernels import Source
from cpfast.kernels.device_cache import DeviceCache
from cpfast.kernels.inputs import compute_dtype
from cpfast.labels.labels import Labels
from cpfast.samples.batch import Batch
from cpfast.samples.partitioned import by_stratum, in_row_order
from cpfast.samples.strata import Label

MEDIAN = Fraction(1, 2)


@dataclass(eq=False)
class DistributionCore:
    """It is never changed. Batches come with the centre and the scale that `spec` gives them."""

    band: BandCore
    """What matches samples, and is stored, as a band does. Its α is the accuracy that was asked
    for, and its radii are the table's first row."""
    scores: Tensor
    """[rows, *radius_shape]: the tables of all cells and strata."""
    tau: Fraction
    """As in `Dependence`. It moves quantiles outward as they are read."""

    def __post_init__(self) -> None:
        schema = replace(self.spec.schema, origin="this distribution was calibrated")
        guarantee = replace(EveryLevel.like(self.spec.guarantee), schema=schema)
        self.band = replace(self.band, spec=replace(self.spec, guarantee=guarantee))

    @property
    def spec(self) -> BandSpec:
        return self.band.spec

    @property
    def limits(self) -> tuple[float | None, float | None]:
        return (None, None) if (domain := self.spec.domain) is None else (domain.low, domain.high)

    def applied(self, **arguments: Any) -> tuple["DistributionCore", Applied]:
        """Its part for the labels that a call's samples hold, and those samples."""
        applied = Applied.of(self.band, **arguments)
        if not applied.samples.part:
            return self, applied
        scores, dims = self.scores, cast(Labels, self.spec.schema.labels).dims
        for dim, positions in applied.samples.part.items():
            index = torch.tensor(positions, device="cpu").reshape(-1)
            scores = scores.index_select(
                dims.index(dim) - len(dims), to_device(index, scores.device)
            )
        shape = (len(scores), *applied.core.spec.radius_shape)
        return DistributionCore(applied.core, scores.reshape(shape), self.tau), applied

    def table(self, label: Label | None, device: torch.device) -> Table:
        def placed() -> Table:
            place = slice(None) if self.spec.strata is None else self.spec.strata.index(label)
            scores = self.scores if self.spec.strata is None else self.scores[:, place]
            samples = self.band.samples.reshape(len(self.spec.strata or [None]), -1)[place]
            columns = to_device(scores, device).reshape(len(scores), -1).contiguous()
            return Table(
                self.spec.guarantee, self.tau, columns, to_device(samples, device).reshape(-1)
            )

        return self._cache.get(label, device, placed)

    def source(self, batch: Batch) -> Source:
        """The signed scores of its truths."""
        return cast(Source, self._signed.sources(batch)[0])

    def warn_if_beyond(self, levels: Sequence[Fraction]) -> None:
        """Once for a call, if a level lies beyond what some cell's samples can bound."""
        guarantee, samples = self.spec.guarantee, self.band.samples
        unlimited = [level for level in levels if self.limits[level > MEDIAN] is None]
        if (level := max([MEDIAN, *unlimited], key=lambda level: abs(level - MEDIAN))) == MEDIAN:
            return
        needed = least_samples(min(level, 1 - level), 1, guarantee.confidence)
        fewest = int(samples.where(samples > 0, samples.amax()).amin())
        if fewest < needed:
            unit = "clusters" if guarantee.clustered else "samples"
            warn(
                f"the level {float(level):g} needs at least {needed} {unit}, so with {fewest} "
                f"observed its quantile is infinite. Add {unit}, or ask for a level nearer to 0.5."
            )

    def quantiles(self, batch: Batch, levels: Sequence[Fraction]) -> Sequence[Tensor]:
        """[n, *field] for each level."""

        def of_stratum(label: Label | None, own: Batch) -> list[Tensor]:
            table = self.table(label, own.device)
            return [
                self._wrapped(self.values(own, table.typical(level)))
                if level == MEDIAN
                else self._bound(own, table.bound(level), upper=level > MEDIAN)
                for level in levels
            ]

        return in_row_order(batch, by_stratum(batch, batch.strata), of_stratum)

    def members(self, batch: Batch, raw: Tensor) -> Tensor:
        """[n, *field, m], in the rank order of the `raw` ones."""
        count, domain = raw.shape[-1], self.spec.domain

        def of_stratum(label: Label | None, own: Batch) -> list[Tensor]:
            table = self.table(label, own.device)
            scores = [table.typical(Fraction(i + 1, count + 1)) for i in range(count)]
            return [torch.stack([self._wrapped(self.values(own, row)) for row in scores], -1)]

        (ordered,) = in_row_order(batch, by_stratum(batch, batch.strata), of_stratum)
        for rows in batch.pieces():
            members = raw[rows] if domain is None else domain.in_one_turn(raw[rows])
            ordered[rows] = ordered[rows].scatter(-1, members.argsort(stable=True), ordered[rows])
        return ordered

    def exceedance(self, batch: Batch, threshold: Tensor) -> Tensor:
        """[n, *field], as `threshold` is."""
        if self.spec.domain is not None and self.spec.domain.period:
            raise ValueError(
                "on a circle no value is above another, so a threshold has no meaning. Use "
                "quantile."
            )
        (low, high), batch = self.limits, replace(batch, truth=threshold)
        dtype = compute_dtype([batch.pred, batch.scale, self.scores])

        def of_stratum(label: Label | None, own: Batch) -> list[Tensor]:
            table, chances = (
                self.table(label, own.device),
                own.pred.new_empty(own.shape, dtype=dtype),
            )
            # The new score is one more, which lies on either side of those next to the threshold.
            least = (0.5 / (table.worth + 1)).to(dtype)
            step = (table.worth / (table.worth + 1) / table.sizes).to(dtype)
            for rows in own.pieces(times=8, least=32):
                piece = own.rows(rows)
                source = self.source(piece.masked(usable(piece, self.spec)))
                _, through = kernels.look_up(source, table.scores, table.sizes)
                if (flat := self._without_spread(piece)) is not None:
                    # Only an infinite score takes such a truth above its centre.
                    reached = (flat & (piece.truth >= piece.pred)).reshape(through.shape)
                    through = through.where(~reached | (through < 0), table.below_infinity)
                found = (table.sizes.int() - through).to(dtype).mul_(step).add_(least)
                if low is not None:
                    found.masked_fill_(piece.truth.reshape(found.shape) < low, 1.0)
                if high is not None:
                    found.masked_fill_(piece.truth.reshape(found.shape) >= high, 0.0)
                unknown = (through < 0) | (table.sizes == 0)
                chances[rows] = found.masked_fill_(unknown, torch.nan).view(piece.shape)
            return [chances]

        return cast(Tensor, in_row_order(batch, by_stratum(batch, batch.strata), of_stratum)[0])

    def values(self, batch: Batch, scores: Tensor) -> Tensor:
        """The truths that have these scores [cells], within the limits."""
        dtype = compute_dtype([batch.pred, batch.scale, scores])
        errors, pred = scores.view(batch.field).to(dtype), batch.pred.to(dtype)
        if batch.scale is not None:
            errors = (errors * batch.scale).where(errors.isfinite(), errors)
        if self.spec.scorer is None:
            values = pred + errors
        else:
            values = (pred * errors.exp()).where(errors != torch.inf, torch.inf)
        if (sound := usable(batch, self.spec)) is not None:
            values = values.where(sound, torch.nan)
        return values if self.spec.domain is None else self.spec.domain.clamped(values)

    def _without_spread(self, batch: Batch) -> Tensor | None:
        """Where every finite score gives the centre itself, or None if that is nowhere."""
        flat = None if batch.scale is None else batch.scale == 0
        if self.spec.scorer is not None:
            flat = batch.pred == 0 if flat is None else flat | (batch.pred == 0)
        return flat if flat is not None and bool(flat.any()) else None

    def _wrapped(self, values: Tensor) -> Tensor:
        domain = self.spec.domain
        return values.remainder(domain.period) if domain is not None and domain.period else values

    def _bound(self, batch: Batch, scores: Tensor, *, upper: bool) -> Tensor:
        """Rounded outward, as a band's bounds are."""
        radius, domain = (scores if upper else -scores).view(batch.field), self.spec.domain
        bound: Tensor = grid_thresholds(replace(self.spec, domain=None), [radius]).bounds(batch)[
            upper
        ]
        if domain is None or not domain.period:
            return bound if domain is None else domain.clamped(bound)
        # Past the point opposite the centre, a bound would seem to come back towards it.
        reach = bound - batch.pred
        beyond = (reach.abs() >= domain.period / 2) | bound.isinf()
        return domain.shown(bound, bound)[upper].where(~beyond, reach.sign() * torch.inf)

    @cached_property
    def _signed(self) -> BandSpec:
        return self.spec.changed(tails="upper")

    @cached_property
    def _cache(self) -> DeviceCache:
        return DeviceCache()
