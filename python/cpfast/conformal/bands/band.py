"""The bands that users hold: for one field, and for several under their keys."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any, cast

import torch

from cpfast.arrays.convert import Data, Result
from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.bands.applying import Applied, apply_by_field, tallies_together
from cpfast.conformal.bands.band_file import read_bands, write_bands
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.datasets import dataset_of, dataset_of_fields
from cpfast.conformal.bands.difficulty import mean_widths
from cpfast.conformal.bands.evaluation import (
    Evaluation,
    FieldEvaluations,
    evaluations_of,
    listing_of,
)
from cpfast.conformal.bands.gaussian import gaussian_std
from cpfast.conformal.bands.module import BandModule
from cpfast.conformal.bands.part import part_of
from cpfast.conformal.bands.regrid import regridded
from cpfast.conformal.bands.thresholds import both_sides
from cpfast.conformal.guarantees.base import percent
from cpfast.errors import public
from cpfast.fits.features import copy_of_centre
from cpfast.fits.fitted import FittedScale
from cpfast.samples.partitioned import Key, Partitioned, by_field
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import Label, StrataOption, listed
from cpfast.scoring import ScoreOption
from cpfast.storage.files import PathLike


@public
class Band:
    """Intervals around a model's predictions that keep a guarantee. `calibrate` makes one.

    The guarantee holds for a new sample that is exchangeable with the calibration samples. Print
    the band to see it in words. Threads may share a band.

    Examples:
        >>> truth = np.arange(1.0, 20).reshape(19, 1)
        >>> band = cpfast.calibrate(np.zeros((19, 1)), truth, alpha=0.1)
        >>> band.interval(np.array([100.0]))
        (array([82.]), array([118.]))
        >>> band.save("band.h5")
        >>> cpfast.Band.load("band.h5").radius
        array([18.])
    """

    def __init__(self, core: BandCore) -> None:
        self._core = core

    @property
    def alpha(self) -> float:
        """The allowed miss rate."""
        return float(self._core.alpha)

    @property
    def guarantee(self) -> str:
        """The name of its guarantee, such as "cell"."""
        return self._core.guarantee.name

    @property
    def confidence(self) -> float | None:
        """The `confidence` that it was calibrated with, or None."""
        confidence = self._core.guarantee.confidence
        return None if confidence is None else float(confidence)

    @property
    def field_shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self._core.guarantee.field

    @property
    def dims(self) -> tuple[str, ...] | None:
        """The names of the field's axes, if the band was calibrated on DataArrays or files."""
        labels = self._core.spec.schema.labels
        return None if labels is None else labels.dims

    @property
    def strata(self) -> dict[Label, "Band"]:
        """Each stratum's own band, by its label. It is empty for a band without strata.

        With strata, `radius`, `radius_below`, `radius_above` and `samples` are such dicts too.
        """
        return {label: Band(core) for label, core in self._core.strata.items()}

    @property
    def climatology(self) -> Result | None:
        """The mean that `pair` took off the calibration truths, as a DataArray, or None.

        Later truths must have it taken off too, as by `pair(..., climatology=band.climatology)`.
        """
        labels = self._core.spec.schema.labels
        if labels is None or (found := labels.climatology()) is None:
            return None
        cells, mean = found
        return cells.data_array(mean.values.copy()).assign_attrs(mean.attrs)

    @property
    def fitted_scale(self) -> FittedScale | None:
        """The scale that the band applies to each prediction by itself, if it has one."""
        return self._core.spec.fitted

    @property
    def score(self) -> ScoreOption:
        """What it was calibrated with: a `Score`, "log", or None for the error itself."""
        return scorer.option if (scorer := self._core.spec.scorer) else None

    @property
    def radius(self) -> Result:
        """The calibrated threshold, which broadcasts against the field.

        It is NaN where nothing was observed, and +inf where the samples were too few or too many
        forecasts failed.
        """
        if len(self._core.radii) > 1:
            raise AttributeError(
                "Band.radius: with tails='split' there are two: use radius_below and radius_above."
            )
        return self._core.shown(self._core.radii[0])

    @property
    def radius_below(self) -> Result:
        """The threshold of the lower bound; +inf if there is none."""
        return self._core.shown(both_sides(self._core.guarantee.tails, self._core.radii)[0])

    @property
    def radius_above(self) -> Result:
        """The threshold of the upper bound; +inf if there is none."""
        return self._core.shown(both_sides(self._core.guarantee.tails, self._core.radii)[1])

    @property
    def samples(self) -> Result:
        """How many observed calibration samples stand behind each radius, or how many clusters."""
        return self._core.shown(self._core.samples)

    def interval(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> tuple[Result, Result]:
        """Give the bounds for new predictions.

        Args:
            pred: Predictions [n, *field], or one field.
            scale: Their scale, if the band was calibrated with one.
            strata: Each one's label, or one for them all, if the band was calibrated with strata.
            history: The frames that they started from, if the band's fit had those.
            features: The values at each point, if the band's fit had those and does not keep them.

        Returns:
            The lower and the upper bounds, in the shape of `pred`. They are closed and rounded
            outward, so a truth whose score is within the radius lies within them. They are NaN
            where the band has no radius or the forecast failed, and (−inf, inf) under an infinite
            radius. Where a negative radius leaves lower above upper, the interval is empty.
        """
        return self._forecast(pred, scale, strata, history, features).interval()

    def corrected(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give the band's centre for new predictions. The arguments are those of `interval`.

        The guarantee is for the band around this centre, which need not contain `pred` itself.

        Returns:
            The predictions, moved by a "linear" or "corrected" fit. Without one, they come back as
            they are. Of `Quantiles` it is the midpoint, and of `Members` the mean.

        Examples:
            >>> truth = torch.randn(300, 2, 1, 8, generator=torch.Generator().manual_seed(0))
            >>> band = cpfast.calibrate(truth - 5, truth, fit_scale="corrected")
            >>> round(band.corrected(torch.full((2, 1, 8), -4.0)).mean().item())
            1
        """
        applied = self._forecast(pred, scale, strata, history, features)
        return applied.samples.form.restore(copy_of_centre(applied.whole()))

    def difficulty(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give each sample's mean width, for `screen`. The arguments are those of `interval`.

        It tells samples apart only if the band has a scale, a fit, `Members` or the like. The
        guarantee does not hold among the samples that are picked for a narrow band.

        Returns:
            One number for each sample, by any weights that the band keeps. It is +inf if the
            forecast failed anywhere. A one-sided band's width is measured from its centre.

        Examples:
            >>> band = cpfast.calibrate(np.zeros((19, 2)), np.ones((19, 2)), scale=1.0)
            >>> band.difficulty(np.zeros((2, 2)), scale=np.array([[1.0, 2.0], [5.0, 5.0]]))
            array([ 3., 10.])
        """
        return mean_widths(self._forecast(pred, scale, strata, history, features))

    def as_module(self) -> torch.nn.Module:
        """Give the band as a PyTorch module, which is differentiable and exports.

        Call it as `module(pred)` with a tensor [n, *field] in the band's own order, since it
        matches no labels. `Members` are [n, members, *field], and `Quantiles` [n, 2, *field].
        If the band needs them, it also takes the tensors `scale`, `history` and `features`;
        `strata`, with each sample's position among the keys of `Band.strata`; and for a fit that
        follows the season, `season`, with each sample's time of year from 0 to 1. Meshes come
        stacked, as [n, points, *rest], with features [n, points, k].

        Returns:
            A module that gives the (lower, upper) of `interval`, to rounding. Gradients flow
            through the centre and the width, and through any fit.

        Examples:
            >>> ones = torch.ones(19, 1)
            >>> module = cpfast.calibrate(ones, 2 * ones, score="log").as_module()
            >>> pred = torch.tensor([[3.0]], requires_grad=True)
            >>> torch.autograd.grad(module(pred)[1].sum(), pred)
            (tensor([[2.0000]]),)
        """
        return BandModule(self._core)

    def to_dataset(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Any:
        """Give the bounds of `interval` as an xarray Dataset.

        Args:
            pred: As for `interval`. A plain array takes the band's names, if it has any.
            scale: As for `interval`.
            strata: As for `interval`.
            history: As for `interval`.
            features: As for `interval`.

        Returns:
            A Dataset of `lower` and `upper`, with the dimensions, coordinates and units of `pred`.
            Its attribute `guarantee` states the guarantee in words. Meshes follow each other along
            the dimension `point`, whose coordinate `sample` tells them apart.
        """
        return dataset_of(self._forecast(pred, scale, strata, history, features))

    def evaluate(
        self,
        pred: Prediction,
        truth: Data,
        *,
        scale: Data | None = None,
        mask: Data | None = None,
        weights: Data | None = None,
        strata: StrataOption = None,
        clusters: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
        max_memory: int | str | None = None,
    ) -> Evaluation:
        """Measure coverage and width on test samples, in one pass and without forming bounds.

        Args:
            pred: Predictions [n, *field] for samples that the band was not calibrated on.
            truth: Their truths. A NaN or masked entry is left out.
            scale: Their scale, if the band was calibrated with one.
            mask: True where a cell counts.
            weights: How much each cell counts in the figures, such as its area. For meshes, each
                one's own weights, if the band was calibrated with those.
            strata: As for `interval`. The result's `by_stratum` then reports each.
            clusters: As for `calibrate`. Each cluster then weighs the same in the coverage.
            history: As for `interval`.
            features: As for `interval`.
            max_memory: A budget within which arrays on disk are read, as for `calibrate`.

        Returns:
            The coverage and the width, in all and by cell or lead.
        """
        checks = ValueChecks() if self._core.spec.scorer is None else None
        return Applied.of(
            self._core, pred, truth, scale=scale, mask=mask, weights=weights, strata=strata,
            clusters=clusters, history=history, features=features, max_memory=max_memory,
            checks=checks,
        ).evaluate()  # fmt: skip

    def contains(
        self,
        pred: Prediction,
        truth: Data,
        *,
        scale: Data | None = None,
        mask: Data | None = None,
        weights: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Tell where the guaranteed event held. The arguments are those of `evaluate`.

        Returns:
            Booleans, which are False where nothing was observed. Under "cell" and "average" there
            is one for each entry of `pred`. Otherwise there is one for each sample and group, so
            the axes in `over` are gone.
        """
        return Applied.of(
            self._core, pred, truth, scale=scale, mask=mask, weights=weights, strata=strata,
            history=history, features=features,
        ).contains()  # fmt: skip

    def std(
        self,
        *,
        scale: Data | None = None,
        pred: Prediction | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give the std of the Gaussian that has the same central interval.

        Its mean is `corrected(pred)`. The guarantee does not carry over to its other quantiles.

        Args:
            scale: The predictions' scale, if the band was calibrated with one.
            pred: The predictions, if the band has a fitted scale or is for `Members`.
            strata: One label, if the band has strata.
            history: As for `interval`.
            features: As for `interval`.

        Returns:
            radius / Φ⁻¹(1 − α/2), times any scale. It has the field's shape, or the scale's if that
            is larger.
        """
        return gaussian_std(self._core, pred, scale, strata, history, features)

    def __getitem__(self, index: Any) -> "Band":
        """Take the band for part of the field. Printing it states the guarantee that it keeps.

        A part of whole groups keeps the guarantee, and so does any part under "joint" and "l2".
        A part of a "fraction" or "average" group has a lower level, or none. A part is refused if
        the band's fitted scale or score reads cells outside it.

        Args:
            index: For the field's axes: integers, slices, and at most one list of positions or
                booleans. A band with `dims` also takes a dict of these by name.

        Returns:
            A band for predictions that are indexed in the same way, after their sample axis.

        Examples:
            >>> truth = np.arange(1.0, 20)[:, None] * [1, 2, 3]
            >>> cpfast.calibrate(0 * truth, truth, alpha=0.1)[:2].radius
            array([18., 36.])
        """
        return Band(part_of(self._core, index))

    __iter__ = None  # Or Python would take it for a sequence of its parts.

    def regrid(self, field_shape: Any) -> "Band":
        """Interpolate the radii to another grid. The result has no guarantee, and says so.

        Both grids are taken as equal cells that fill the same box. Check the result with
        `evaluate`, since a model's errors can be quite different at another resolution.

        A mask takes the nearest cell's value, and an "l2" radius allows for the new number of
        cells.

        Args:
            field_shape: The new length of each of the field's axes. A band with `dims` also takes
                a dict by name, of lengths or of the new coordinates.

        Returns:
            A band for that field, with this one's mask, weights and fitted scale carried over.

        Examples:
            >>> truth = np.arange(1.0, 20)[:, None] * [1, 2]
            >>> cpfast.calibrate(0 * truth, truth, alpha=0.1).regrid((4,)).radius
            array([18. , 22.5, 31.5, 36. ])
        """
        return Band(regridded(self._core, field_shape))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the band to one HDF5 file, atomically.

        Args:
            path: Where to write.
            overwrite: Whether to replace a file that is already there.
        """
        write_bands(path, cores_by_field(self), together=False, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: torch.device | str = "cpu",
        score: ScoreOption = None,
        verify: bool = True,
    ) -> "Band":
        """Read a saved band. A damaged file is a `ValueError`.

        Args:
            path: A file from `save` or from `cpfast calibrate`.
            device: Where to put the radii. The band works on any device, but needs no copy here.
            score: Your own `Score`, if the band was calibrated with one, because a file holds no
                code. Any other score is refused.
            verify: Whether the file must match its digests. Turn it off for a file that you have
                changed yourself, as by adding an attribute. Damage can then go unnoticed.

        Returns:
            The band as it was saved. A file from `FieldBands.save` gives its `FieldBands`.
        """
        cores, together = read_bands(path, device, score, verify=verify)
        return cast(Band, bands_of(cores.map(lambda core: [core]), together=together)[0])

    def __repr__(self) -> str:
        return f"Band({self._core.summary()})"

    def _forecast(self, pred: Any, scale: Any, strata: Any, history: Any, features: Any) -> Applied:
        inputs = {"scale": scale, "strata": strata, "history": history, "features": features}
        return Applied.of(self._core, pred, single=True, **inputs)


@public
class FieldBands(Mapping[Key, Band]):
    """A `Band` for each of several fields. `calibrate` makes one from dicts or xarray Datasets.

    Each field keeps its guarantee by itself. If `together` is true, they also keep it all at once,
    with probability at least 1 − α. The methods take a dict or a Dataset with some or all of the
    keys, and each option of `Band`'s either once for all fields or as a dict. For a part, another
    grid or a std, use one field's band, as in `bands["u"][:3]`.

    Examples:
        >>> truth = {"u": np.arange(1.0, 20)[:, None], "p": np.arange(100.0, 2000, 100)[:, None]}
        >>> pred = {key: np.zeros_like(each) for key, each in truth.items()}
        >>> bands = cpfast.calibrate(pred, truth, alpha=0.1)
        >>> bands["p"].radius
        array([1800.])
        >>> lower, upper = bands.interval({"u": np.ones(1), "p": np.ones(1)})
        >>> upper
        {'u': array([19.]), 'p': array([1801.])}
    """

    def __init__(self, bands: Mapping[Key, Band], *, together: bool) -> None:
        self._bands, self._together = dict(bands), together

    @property
    def together(self) -> bool:
        """Whether the guarantee is for all fields at once, and not only for each by itself."""
        return self._together

    @property
    def alpha(self) -> float:
        """The allowed miss rate."""
        return next(iter(self.values())).alpha

    @property
    def radius(self) -> dict[Key, Any]:
        """Each field's `Band.radius`, in that field's own units."""
        return {key: band.radius for key, band in self.items()}

    @property
    def climatology(self) -> dict[Key, Any]:
        """Each field's `Band.climatology`, as `pair` takes them."""
        return {key: band.climatology for key, band in self.items()}

    def interval(self, pred: Any, **options: Any) -> tuple[Any, Any]:
        """Put bounds around new predictions.

        Args:
            pred: A dict or a Dataset with each field's predictions.
            options: Those of `Band.interval`.

        Returns:
            The lower and the upper bounds, as two dicts or two Datasets.
        """
        bounds = self._applied(pred=pred, single=True, **options).map(Applied.interval)
        lower, upper = (bounds.map(itemgetter(side)).restore(pred) for side in (0, 1))
        return lower, upper

    def corrected(self, pred: Any, **options: Any) -> Any:
        """Give each band's centre for new predictions.

        Args:
            pred: A dict or a Dataset with each field's predictions.
            options: Those of `Band.corrected`.

        Returns:
            A dict or a Dataset with what `Band.corrected` gives for each field.
        """
        return self._each(Band.corrected, pred=pred, **options).restore(pred)

    def difficulty(self, pred: Any, **options: Any) -> Any:
        """Give each sample's mean width in each field.

        Args:
            pred: A dict or a Dataset with each field's predictions.
            options: Those of `Band.difficulty`.

        Returns:
            A dict or a Dataset with what `Band.difficulty` gives for each field.
        """
        return self._each(Band.difficulty, pred=pred, **options).restore(pred)

    def to_dataset(self, pred: Any, **options: Any) -> Any:
        """Put all the bounds into one xarray Dataset, with their units and the guarantee.

        Args:
            pred: A dict or a Dataset with each field's predictions.
            options: Those of `Band.to_dataset`.

        Returns:
            A Dataset in which a field `u` has the variables `u_lower` and `u_upper`.
        """
        applied = self._applied(pred=pred, single=True, **options)
        return dataset_of_fields(applied).assign_attrs(band=repr(self), guarantee=self._in_words())

    def contains(self, pred: Any, truth: Any, **options: Any) -> Any:
        """Tell in which samples each field's guaranteed event held.

        Args:
            pred: A dict or a Dataset with each field's predictions.
            truth: One with the same keys.
            options: Those of `Band.contains`.

        Returns:
            A dict or a Dataset with what `Band.contains` gives for each field.
        """
        return self._each(Band.contains, pred=pred, truth=truth, **options).restore(pred)

    def evaluate(self, pred: Any, truth: Any, **options: Any) -> FieldEvaluations:
        """Measure coverage and width on test samples.

        Args:
            pred: A dict or a Dataset with each field's predictions.
            truth: One with the same keys.
            options: Those of `Band.evaluate`.

        Returns:
            A dict with each field's `Evaluation`. Its attribute `coverage` is how often all fields
            held at once if `together` is true, and otherwise a dict with each field's coverage.
        """
        applied = self._applied(pred=pred, truth=truth, **options)
        tallies = tallies_together(applied) if self.together else applied.map(Applied.tally)
        results = applied.map(Applied.evaluation, tallies)
        return cast(FieldEvaluations, evaluations_of(results, together=self.together))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write all the bands to one HDF5 file, atomically.

        Args:
            path: The file's name.
            overwrite: Whether an existing file may be replaced.
        """
        write_bands(path, cores_by_field(self), together=self.together, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: torch.device | str = "cpu",
        score: Any = None,
        verify: bool = True,
    ) -> "FieldBands":
        """Read what `save` wrote. `Band.load` reads such a file too.

        Args:
            path: The file's name.
            device: Where the radii are kept.
            score: The `Score` that the bands were calibrated with, if any, or a dict of them.
            verify: As for `Band.load`.

        Returns:
            The bands.
        """
        if not isinstance(
            bands := Band.load(path, device=device, score=score, verify=verify), FieldBands
        ):
            raise ValueError(f"{path} holds the band of one field. Read it with Band.load.")
        return bands

    def __getitem__(self, key: Key) -> Band:
        if not isinstance(key, Key) or key not in self._bands:
            raise KeyError(f"there is no field {key!r}. The fields are {listed([*self])}.")
        return self._bands[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._bands)

    def __len__(self) -> int:
        return len(self._bands)

    def __repr__(self) -> str:
        return listing_of(self, self._in_words())

    def _in_words(self) -> str:
        if not self.together:
            return "each field keeps its guarantee by itself, and not all at once"
        cores = [*map(core_of, self.values())]
        bound = "about" if any(core.guarantee.correlation_time for core in cores) else "at least"
        level = percent(1 - cores[0].alpha)
        return f"all fields keep their guarantees at once, with probability {bound} {level}"

    def _applied(self, **arguments: Any) -> Partitioned[Applied]:
        return apply_by_field(cores_by_field(self), **arguments)

    def _each(self, method: Callable[..., Any], **arguments: Any) -> Partitioned[Any]:
        return by_field([*self], **arguments).map(lambda own, band: method(band, **own), self)


def core_of(band: Band) -> BandCore:
    """What the rest of cpfast works with."""
    if isinstance(band, FieldBands):
        raise TypeError("band has several fields, and here there is only one. Pass band[key].")
    if not isinstance(band, Band):
        raise TypeError(f"band is a {type(band).__name__}. Pass what calibrate returned.")
    return band._core


def cores_by_field(band: Band | FieldBands) -> Partitioned[BandCore]:
    return Partitioned(band if isinstance(band, FieldBands) else {None: band}).map(core_of)


def bands_of(cores: Partitioned[list[BandCore]], *, together: bool) -> list[Any]:
    """For each α, from each field's cores for them all."""
    if not cores.is_split:
        return [*map(Band, cores[None])]
    return [
        FieldBands(dict(zip(cores, map(Band, own), strict=True)), together=together)
        for own in zip(*cores.values(), strict=True)
    ]
