"""What a part and another grid share: carrying all that a band holds by cell to a new field."""

from abc import ABC, abstractmethod
from dataclasses import replace

from torch import Tensor

from cpfast.conformal.bands.core import BandCore
from cpfast.fits.fitted import FittedScale
from cpfast.fits.space import Space
from cpfast.labels.labels import Labels

_BY_CELL = ("level", "pattern", "typical", "average", "shift", "variance")  # Of a fit.


class Change(ABC):
    """From one field to another. Axes count from the input's axis 0, so the field's first is 1."""

    old: tuple[int, ...]
    new: tuple[int, ...]
    changed: set[int]

    @abstractmethod
    def values(self, values: Tensor) -> Tensor:
        """A new tensor from one whose last axes are the old field's, or have length 1."""

    @abstractmethod
    def labels(self, labels: Labels) -> Labels: ...

    def axes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """The new numbers of those that remain."""
        return axes

    def of_band(self, core: BandCore) -> BandCore:
        """The guarantee's level is carried over as it is, for the caller to correct."""
        old, labels = core.guarantee, core.spec.schema.labels
        spec = core.spec.changed(
            schema=replace(old.schema, field=self.new, labels=labels and self.labels(labels)),
            over=self.axes(old.over),
            mask=self._optional(old.mask),
            weights=self._optional(old.weights),
        )
        samples = self.values(core.samples)
        observed = samples > 0
        if spec.guarantee.mask is not None:
            observed = observed & spec.guarantee.mask.to(samples.device)
        if not bool(observed.any()):
            raise ValueError("the band has no radius there: no such cell was observed.")
        fitted = spec.fitted and self._of_fit(spec.fitted)
        spec = replace(spec, fitted=fitted, floor=self._optional(spec.floor))
        if (threshold := spec.threshold) is not None:
            spec = replace(spec, threshold=replace(threshold, values=self.values(threshold.values)))
        return BandCore(spec, core.alpha, [*map(self.values, core.radii)], samples)

    @abstractmethod
    def _check_fit(self, fitted: FittedScale, space: Space) -> None:
        """Refuse a fit that would not give the same kind of scale in the new `space`."""

    def _of_fit(self, fitted: FittedScale) -> FittedScale:
        old = fitted._space
        space = replace(
            old,
            field=self.new,
            axes=self.axes(old.axes),
            periodic=self.axes(old.periodic),
            labels=old.labels and self.labels(old.labels),
        )
        self._check_fit(fitted, space)
        parameters = {
            name: self.values(parameter) if name in _BY_CELL else parameter
            for name, parameter in fitted._parameters.items()
        }
        mask = self._optional(fitted._mask)
        return replace(fitted, _space=space, _mask=mask, _parameters=parameters)

    def _optional(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else self.values(values)


def axes_read(fitted: FittedScale) -> set[int]:
    """The axes along which a cell's scale depends on the forecasts in other cells."""
    space = fitted._space
    if "channel_codes" in fitted._parameters:  # Its network knows each channel's place among all.
        return {*range(1, len(space.field) + 1)}
    return {
        "lead": set(),
        "profile": set(),
        "linear": set(),
        "std": {*space.axes},
        "learned": {*space.axes, *[1] * space.has_leads},
    }.get(fitted.method, {*range(1, len(space.field) + 1)})


def by_axis(given: dict[str, object], labels: Labels | None) -> dict[int, object]:
    """What was given for some dimensions by name, by the number of each one's axis."""
    dims = () if labels is None else labels.dims
    if unknown := [name for name in given if name not in dims]:
        known = f"The band's are {dims}" if dims else "This band's axes go by position"
        raise ValueError(f"there is no dimension {unknown[0]!r}. {known}.")
    return {dims.index(name) + 1: entry for name, entry in given.items()}
