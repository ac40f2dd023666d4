"""All that a band holds. `Band` is its face to users, and the rest of cpfast works with this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from operator import attrgetter

from torch import Tensor

from cpfast.arrays.convert import Result
from cpfast.conformal.bands.mesh_thresholds import MeshThresholds
from cpfast.conformal.bands.thresholds import SplitThresholds, Thresholds, grid_thresholds
from cpfast.conformal.guarantees import Guarantee
from cpfast.conformal.spec import BandSpec
from cpfast.fits.fitted import outcome_of
from cpfast.labels.labels import FITTED
from cpfast.samples.strata import Label, Strata, in_order, listed


@dataclass(eq=False)
class BandCore:
    """It is never changed. The tensors have the spec's `radius_shape`."""

    spec: BandSpec
    alpha: Fraction
    radii: Sequence[Tensor]
    """One for each side that has its own."""
    samples: Tensor
    """The observed calibration samples behind each radius, or their clusters if they have any."""

    def __post_init__(self) -> None:
        shape = self.spec.radius_shape
        *self.radii, self.samples = [
            part if part.shape == shape else part.reshape(shape)
            for part in (*self.radii, self.samples)
        ]

    @property
    def guarantee(self) -> Guarantee:
        return self.spec.guarantee

    @property
    def independent(self) -> Tensor:
        """How many independent samples `samples` are worth."""
        return self.samples.double() / (self.guarantee.correlation_time or 1)

    @property
    def dates(self) -> Tensor | None:
        return self.spec.dates

    @cached_property
    def strata(self) -> dict[Label, "BandCore"]:
        if self.spec.strata is None:
            return {}
        plain = replace(
            self.spec.changed(schema=replace(self.spec.schema, strata=False)), strata=None
        )
        return {
            label: BandCore(plain, self.alpha, sides, count)
            for label, count, *sides in zip(
                self.spec.strata, self.samples, *self.radii, strict=True
            )
        }

    @cached_property
    def thresholds(self) -> Thresholds:
        if self.strata:
            return SplitThresholds(attrgetter("strata"), self._thresholds_of)
        if self.spec.schema.meshes:
            return MeshThresholds(self.spec.of_scaled, self.radii)
        return grid_thresholds(self.spec.of_scaled, self.radii)

    def in_words(self) -> str:
        """The guarantee."""
        words = self.guarantee.in_words(self.alpha)
        if self.guarantee.correlation_time is not None and self.guarantee.is_kept:
            worth = max(1, round(float(self.independent.amax())))
            words += f", from samples in time order that are worth about {worth} independent ones"
        labels = self.spec.schema.labels
        if labels and (found := labels.climatology()) and FITTED in found[1].attrs:
            words += ", but only approximately, since the climatology holds some of the same truths"
        if self.spec.strata is None:
            return words
        lead = "within each of" if self.guarantee.is_kept else "with radii for"
        return f"{words}, {lead} the strata {listed(self.spec.strata)}"

    def summary(self) -> str:
        """The guarantee, the field, the samples and every option."""
        schema, fitted, tails = self.spec.schema, self.spec.fitted, self.guarantee.tails
        most = int(self.samples.amax())
        fewest = int(self.samples.where(self.samples > 0, most).amin())
        notes = [
            self.spec.scorer and f"{self.spec.scorer.name.removeprefix('class ')} score",
            schema.members and f"around the mean of {schema.members} members",
            schema.scaled and "scaled",
            fitted and f"{fitted.method} scale{outcome_of(fitted)}",
            self.spec.domain and self.spec.domain.in_words(),
            schema.quantiles and "around quantiles",
            tails == "split" and "split tails",
            tails in ("lower", "upper") and not self.spec.threshold and f"{tails} bound only",
            self.spec.offset and "nearly all of its width is a constant offset",
        ]
        count = most if fewest == most else f"{fewest} to {most}"
        unit = "clusters" if self.guarantee.clustered else "samples"
        parts = [schema.field_in_words(), f"{count} calibration {unit}", *filter(None, notes)]
        return f"{self.in_words()}; {', '.join(map(str, parts))}"

    def shown(self, values: Tensor, *, whole: bool = False) -> Result:
        """For the user. `values` has the radius's shape, or if `whole` the field's."""
        if self.strata:
            pairs = zip(self.strata.items(), values, strict=True)
            return {label: core.shown(own) for (label, core), own in pairs}
        values = values.clone()  # A user may change the result in place.
        if (labels := self.spec.schema.shown_labels) is not None:
            return labels.wrap(values, () if whole else self.guarantee.over)
        return values if self.spec.schema.tensors else values.cpu().numpy()

    def check_strata(self, given: Strata | None) -> None:
        """Refuse samples of a stratum that has no radius."""
        if given and (unknown := in_order(set(given.present().labels) - self.strata.keys())):
            raise ValueError(
                f"the band has no radius for the stratum {listed(unknown)}. It was calibrated on "
                f"{listed([*self.strata])}."
            )

    def _thresholds_of(self, label: Label) -> Thresholds:
        return self.strata[label].thresholds
