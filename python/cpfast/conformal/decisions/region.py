"""Where a field may pass a threshold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from cpfast.arguments import Share, as_alphas
from cpfast.arrays.convert import Array, Data, Result
from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band_file import check_load, read_band, write_band
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.calibration_set import CalibrationSet
from cpfast.conformal.decisions.region_evaluation import RegionEvaluation, evaluated, inside
from cpfast.conformal.passing import Side, Threshold
from cpfast.errors import public, warn
from cpfast.fits.fitted import FittedScale
from cpfast.samples.fields import check_sample_dims
from cpfast.samples.grids import broadcasts, further_tensor
from cpfast.samples.partitioned import by_field
from cpfast.samples.predictions import Prediction
from cpfast.samples.strata import StrataOption
from cpfast.storage.entries import create_file, open_file, read_tensor, write_tensor
from cpfast.storage.files import PathLike

_OPTIONS = (
    *("scale", "mask", "strata", "clusters", "over", "weights", "confidence", "gaps", "limits"),
    *("score", "fit_scale", "history", "features", "meshes", "sample_dim", "max_memory"),
)
_CURES = {
    "tails": "A region has one side, which side='above' or 'below' chooses.",
    "period": "A circle has no values above or below a threshold.",
}


@public
class Region:
    """The cells in which the truth may pass a threshold. `calibrate_region` makes one.

    Print it to see its guarantee in words. Threads may share a region.

    Examples:
        >>> pred = np.arange(1.0, 20)[:, None] * [1, 0]
        >>> cpfast.calibrate_region(pred, pred + [10, 0], 10, alpha=0.1).save("region.h5")
        >>> cpfast.Region.load("region.h5").mask(np.array([2.0, 1.0]))
        array([ True, False])
    """

    def __init__(self, core: BandCore) -> None:
        assert core.spec.threshold is not None
        self._core, self._threshold = core, core.spec.threshold

    @property
    def alpha(self) -> float:
        """The allowed miss rate."""
        return float(self._core.alpha)

    @property
    def guarantee(self) -> str:
        """The name of its guarantee, "joint" or "average"."""
        return self._core.guarantee.name

    @property
    def side(self) -> Side:
        """Whether it is for values "above" or "below" the threshold."""
        return self._threshold.side

    @property
    def threshold(self) -> Result:
        """A number, or an array of the field's shape if the cells have their own."""
        number, core = self._threshold.number, next(iter(self._core.strata.values()), self._core)
        return core.shown(self._threshold.values, whole=True) if number is None else number

    @property
    def fitted_scale(self) -> FittedScale | None:
        """The fit that it applies to each prediction by itself, if it has one."""
        return self._core.spec.fitted

    @property
    def radius(self) -> Result:
        """How far a cell's centre may fall short of the threshold, in units of any scale.

        It is −inf if truths pass so seldom that an empty region keeps the guarantee.
        """
        return self._core.shown(self._core.radii[0])

    def mask(
        self,
        pred: Prediction,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give the region for new predictions. The arguments are those of `Band.interval`.

        Returns:
            Booleans in the shape of `pred`, which are true where the truth may pass the threshold.
            That includes the cells of a failed forecast. They are false in cells that calibration
            masked or never observed, of which the guarantee says nothing.
        """
        applied = Applied.of(
            self._core,
            pred,
            single=True,
            scale=scale,
            strata=strata,
            history=history,
            features=features,
        )
        return applied.samples.form.restore(inside(applied.thresholds, applied.whole()))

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
    ) -> RegionEvaluation:
        """Measure coverage and area on test samples. The arguments are those of `Band.evaluate`."""
        applied = Applied.of(
            self._core, pred, truth, scale=scale, mask=mask, weights=weights, strata=strata,
            clusters=clusters, history=history, features=features, max_memory=max_memory,
        )  # fmt: skip
        return evaluated(applied)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the region to one HDF5 file, atomically. The arguments are those of `Band.save`."""
        with create_file(path, "region", overwrite=overwrite) as file:
            write_band(self._core, file)
            file.attrs["side"] = self.side
            write_tensor(file, "threshold", self._threshold.values[None].contiguous())

    @classmethod
    def load(
        cls, path: PathLike, *, device: torch.device | str = "cpu", verify: bool = True
    ) -> "Region":
        """Read a saved region. The arguments are those of `Band.load`."""
        device = check_load(device, None)
        with open_file(path, "region", verify=verify) as file:
            core, side = read_band(file, device, None), file.attrs["side"]
            _check_kind(core.guarantee.name, side)
            if core.guarantee.tails != "upper":
                raise OSError(f"tails is {core.guarantee.tails!r}, where 'upper' belongs")
            values = read_tensor(file, "threshold", (1, *core.guarantee.field), "f")[0]
            return cls(replace(core, spec=core.spec.for_region(Threshold(values.double(), side))))

    def __repr__(self) -> str:
        return f"Region(for {self._threshold.in_words()}: {self._core.summary()})"


@public
def calibrate_region(
    pred: Any,
    truth: Any,
    threshold: Any,
    alpha: Share | Sequence[Share] | Array = 0.05,
    *,
    guarantee: str = "joint",
    side: Side = "above",
    **options: Any,
) -> Any:
    """Calibrate the region in which a new sample's truth may pass a threshold.

    It is far smaller than the region in which a band reaches the threshold, because it answers
    only for the cells that do pass. A sample in which none does counts as covered. The conditions
    are those of `calibrate`, and the threshold must be chosen without these truths.

    Args:
        pred: Predictions, as for `calibrate`.
        truth: Their truths.
        threshold: A number, or an array that broadcasts to the field. A truth that equals it does
            not pass it, and none passes a NaN. For several fields it may be a dict.
        alpha: The allowed miss rate. A sequence gives a list of regions from one pass.
        guarantee: "joint": the region holds every passing cell with probability at least 1 − α.
            "average": the expected share of the passing cells that it misses is at most α.
        side: Whether to look for values "above" or "below" the threshold.
        **options: Those of `calibrate`, but for `tails`, `fraction`, `period` and `together`.
            `score` may be "log".

    Returns:
        A `Region`, or a list of them if `alpha` is a sequence. Several fields give a dict of those.

    Examples:
        The truth passes 10 in the first cell, where the prediction was as low as 1, 2, 3, ...

        >>> pred = np.arange(1.0, 20)[:, None] * [1, 0]
        >>> region = cpfast.calibrate_region(pred, pred + [10, 0], 10, alpha=0.1)
        >>> region.mask(np.array([[2.0, 1.0], [0.0, 12.0]]))
        array([[ True, False],
               [False,  True]])
    """
    alphas, several = as_alphas(alpha)
    if unknown := [name for name in options if name not in _OPTIONS]:
        cure = _CURES.get(unknown[0], f"It takes {', '.join(_OPTIONS)}.")
        raise TypeError(f"a region has no option {unknown[0]!r}. {cure}")
    fields = by_field(
        pred=pred, truth=truth, threshold=threshold, guarantee=guarantee, side=side, **options
    )
    sets = fields.map(lambda own: _calibration_set(**own))
    if fields.is_split and options.get("sample_dim") is None:
        check_sample_dims(sets.map(lambda own: own.samples))

    def regions(own: CalibrationSet) -> Any:
        cores = own.cores(alphas)
        if empty := [core for core in cores if _is_empty(core.radii[0])]:
            warn(
                f"so few samples pass the threshold that at alpha = {float(empty[0].alpha):g} an "
                "empty region keeps the guarantee. To find such rare events, lower alpha to well "
                "below their share of the samples."
            )
        return [*map(Region, cores)] if several else Region(cores[0])

    found = sets.map(regions)
    return dict(found) if found.is_split else found[None]


def core_of_region(region: Region) -> BandCore:
    if not isinstance(region, Region):
        raise TypeError(
            f"region is a {type(region).__name__}. Pass what calibrate_region returned, or for "
            "several fields one of its values."
        )
    return region._core


def _calibration_set(
    threshold: Any = None, guarantee: str = "joint", side: Side = "above", **arguments: Any
) -> CalibrationSet:
    _check_kind(guarantee, side)
    if threshold is None:
        raise ValueError("there is no threshold. Give a number, or an array for the field.")
    if arguments.get("score") not in (None, "log"):
        raise ValueError(
            f"score is {arguments['score']!r}. A region needs a score that tells above from "
            "below, so it must be 'log', or left out."
        )
    found = CalibrationSet.of(guarantee=guarantee, tails="upper", **arguments)
    schema, placed = found.spec.schema, found.samples.form.place("threshold", threshold)
    given = further_tensor("threshold", "threshold", placed, torch.float64, ValueChecks())
    if not broadcasts(given.shape, (1, *schema.field)):
        raise ValueError(
            f"threshold has shape {tuple(given.shape)}, but the samples share it and have "
            f"{schema.samples_in_words()}. If each has its own, subtract it from pred and truth, "
            "and pass 0."
        )
    if not bool(given.isfinite().any()):
        raise ValueError("threshold has no finite value. Give a number, or an array of them.")
    values = given.to("cpu", torch.float64, copy=True).expand(1, *schema.field)[0]
    return replace(found, spec=found.spec.for_region(Threshold(values, side)))


def _check_kind(guarantee: object, side: object) -> None:
    if guarantee not in ("joint", "average"):
        raise ValueError(f"guarantee is {guarantee!r}. A region's must be 'joint' or 'average'.")
    if side not in get_args(Side):
        raise ValueError(f"side is {side!r}. It must be 'above' or 'below'.")


def _is_empty(radius: Tensor) -> bool:
    return bool(((radius == -torch.inf) | radius.isnan()).all())
