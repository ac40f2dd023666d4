"""The distribution that users hold, and the call that makes it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cpfast.arguments import Share, as_share
from cpfast.arrays.convert import Array, Data, Result
from cpfast.conformal.bands.applying import Applied
from cpfast.distributions.arguments import as_levels, as_threshold, by_level, like_members
from cpfast.distributions.calibrating import ACCURACY, samples_for, tabulate
from cpfast.distributions.core import DistributionCore
from cpfast.distributions.distribution_file import read_distribution, write_distribution
from cpfast.distributions.evaluation import evaluate
from cpfast.errors import public
from cpfast.fits.fitted import FittedScale, ScaleMethod
from cpfast.samples.domain import Limits
from cpfast.samples.fields import check_sample_dims
from cpfast.samples.partitioned import Key, Partitioned, by_field
from cpfast.samples.predictions import Members
from cpfast.samples.strata import StrataOption, listed
from cpfast.storage.files import PathLike

Forecasts = Data | Members | Mapping[Any, Any]


@public
def calibrate_distribution(
    pred: Forecasts,
    truth: Data | Mapping[Any, Any],
    *,
    accuracy: Share = ACCURACY,
    scale: Data | None = None,
    mask: Data | None = None,
    strata: StrataOption = None,
    clusters: StrataOption = None,
    confidence: Share | None = None,
    limits: Limits | None = None,
    period: float | None = None,
    score: str | None = None,
    fit_scale: ScaleMethod | FittedScale | None = None,
    history: Data | None = None,
    features: Data | None = None,
    sample_dim: str | None = None,
    max_memory: int | str | None = None,
) -> "Distribution":
    """Give each cell a predictive distribution, from its sorted scores (truth − pred) / scale.

    For a new sample that is exchangeable with these n, the truth is at most the quantile at a level
    p > 1/2 with probability at least p. It is at least the quantile at a level p < 1/2 with
    probability at least 1 − p. That holds for each cell and level by itself, on average over
    calibration sets and forecasts. It says nothing of several cells at once.

    With clusters of different sizes, a level may also move by one over the number of samples.

    Args:
        pred: Predictions [n, *field] or `Members`. For several fields, a dict or a Dataset. One
            that is not finite has failed and is left out, so the guarantee is for the others.
        truth: Of the same shape. A NaN or masked entry is a missing observation.
        accuracy: A cell keeps at most about 1 / accuracy scores. With more samples than that, a
            quantile's level moves away from 1/2 by up to this much, and its guarantee still holds.
        scale: As for `calibrate`.
        mask: As for `calibrate`.
        strata: As for `calibrate`.
        clusters: As for `calibrate`.
        confidence: As for `calibrate`, for each quantile by itself. It changes only quantiles.
        limits: As for `calibrate`. What would lie beyond a limit is the chance of the limit itself.
        period: As for `calibrate`. Quantiles then go round from the point opposite the centre, and
            the CRPS is that of the error. There are no thresholds on a circle.
        score: "log" takes log(truth / pred) as the error.
        fit_scale: As for `calibrate`. Use "linear" for an ensemble that is biased.
        history: As for `calibrate`.
        features: As for `calibrate`.
        sample_dim: As for `calibrate`.
        max_memory: As for `calibrate`. It must also hold the result twice.

    Returns:
        A `Distribution`, for one field or for several.

    Examples:
        With 19 samples, the 90% quantile is the 18th smallest error.

        >>> truth = np.arange(1.0, 20).reshape(19, 1)
        >>> distribution = cpfast.calibrate_distribution(np.zeros((19, 1)), truth)
        >>> distribution.quantile(np.array([100.0]), [0.1, 0.5, 0.9]).ravel()
        array([102., 110., 118.])
    """
    share = as_share(accuracy, "accuracy")
    fields = by_field(
        pred=pred, truth=truth, scale=scale, mask=mask, strata=strata, clusters=clusters,
        confidence=confidence, limits=limits, period=period, score=score, fit_scale=fit_scale,
        history=history, features=features, sample_dim=sample_dim, max_memory=max_memory,
    )  # fmt: skip
    sets = fields.map(lambda own: samples_for(**own))
    if fields.is_split and sample_dim is None:
        check_sample_dims(sets.map(lambda own: own.samples))
    return Distribution(sets.map(lambda own: tabulate(own, share)))


@public
class Distribution:
    """A predictive distribution for each cell. `calibrate_distribution` makes one.

    Its methods take predictions [n, *field], or one field. They also take `scale`, `strata` and
    `history` if it was calibrated with those, as `Band.interval` does. With several fields they
    take and give dicts or Datasets, and `distribution["u"]` is that of one. Results are NaN where
    a forecast has failed or a cell had no calibration sample. Threads may share it.

    Examples:
        >>> truth = np.arange(1.0, 20).reshape(19, 1)
        >>> cpfast.calibrate_distribution(np.zeros((19, 1)), truth).save("distribution.h5")
        >>> cpfast.Distribution.load("distribution.h5").exceedance(np.array([100.0]), 115.5)
        array([0.225])
    """

    def __init__(self, cores: Partitioned[DistributionCore]) -> None:
        self._cores = cores

    @property
    def samples(self) -> Result:
        """How many observed calibration samples stand behind each cell, or how many clusters."""
        found = self._cores.map(lambda core: core.band.shown(core.band.samples))
        return dict(found) if found.is_split else found[None]

    def quantile(
        self,
        pred: Forecasts,
        levels: Share | Sequence[Share] | Array,
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give quantiles, which are rounded away from the median so that each keeps its guarantee.

        A level below 1 / (n + 1) or above n / (n + 1) lies beyond the outermost score, where
        nothing is known. Its quantile is infinite, or the limit on that side.

        Args:
            pred: New predictions.
            levels: One or several, between 0 and 1. The level 0.5 gives the plain median.
            scale: As for `Band.interval`.
            strata: As for `Band.interval`.
            history: As for `Band.interval`.
            features: As for `Band.interval`.

        Returns:
            Values in the shape of `pred`. A sequence of levels adds a first axis, which for
            labelled arrays is called "quantile". On a circle they lie from 0 to the period, and
            one that would reach the point opposite the centre is infinite.
        """
        shares, several = as_levels(levels)

        def work(core: DistributionCore, applied: Applied, _: Any) -> Any:
            core.warn_if_beyond(shares)
            found = applied.by_cell(lambda _, batch: core.quantiles(batch, shares), len(shares))
            return by_level(found, shares) if several else found[0]

        options = {"scale": scale, "strata": strata, "history": history, "features": features}
        return self._each(work, pred=pred, single=True, **options).restore(pred)

    def exceedance(
        self,
        pred: Forecasts,
        threshold: float | Data | Mapping[Any, Any],
        *,
        scale: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Result:
        """Give the chance that the truth is above a threshold. One minus that is "at most".

        If j of the n scores put the truth above it, the chance is (j + 1/2) / (n + 1). So it is
        never 0 or 1, except at a limit. Whether it is right for a given kind of forecast depends on
        the centre and the scale; `evaluate` with the threshold measures that.

        Args:
            pred: New predictions.
            threshold: A number, or an array that broadcasts to `pred`.
            scale: As for `Band.interval`.
            strata: As for `Band.interval`.
            history: As for `Band.interval`.
            features: As for `Band.interval`.

        Returns:
            Probabilities in the shape of `pred`.
        """

        def work(core: DistributionCore, applied: Applied, own: dict[str, Any]) -> Any:
            limit = as_threshold(own["threshold"], applied)
            return applied.by_cell(
                lambda span, batch: [core.exceedance(batch, limit[span].to(batch.device))], 1
            )[0]

        options = {"scale": scale, "strata": strata, "history": history, "features": features}
        if threshold is None:
            raise TypeError("threshold is None. It must be a number, or an array of them.")
        return self._each(work, pred=pred, threshold=threshold, single=True, **options).restore(
            pred
        )

    def members(
        self,
        pred: Members,
        *,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
    ) -> Members:
        """Give a calibrated ensemble, whose members are in the rank order of the raw ones.

        In each cell, the i-th smallest of m members becomes the value at the level i / (m + 1). So
        each member keeps its pattern in space and time, though that has no guarantee. Members that
        tie take their ranks in their own order. None lies beyond the outermost score.

        Args:
            pred: New raw members, for a distribution that was calibrated on `Members`.
            strata: As for `Band.interval`.
            history: As for `Band.interval`.
            features: As for `Band.interval`.

        Returns:
            Members of the same shape, with the same labels.
        """
        if not isinstance(pred, Members):
            raise TypeError(
                f"pred is a {type(pred).__name__}, which has no rank order to give to members. "
                "Pass Members, or use quantile for values in ascending order."
            )

        def work(core: DistributionCore, applied: Applied, own: dict[str, Any]) -> Any:
            raw = applied.samples.whole()
            assert raw.members is not None
            found = core.members(core.spec.scaled(raw), raw.members)
            return like_members([*map(applied.samples.form.restore, found.unbind(-1))], own["pred"])

        options = {
            "strata": strata,
            "history": history,
            "features": features,
            "single": True,
            "keep_members": True,
        }
        found = self._each(work, pred=pred, **options).restore(pred)
        return Members(found, pred.axis)

    def evaluate(
        self,
        pred: Forecasts,
        truth: Data | Mapping[Any, Any],
        *,
        threshold: float | Data | Mapping[Any, Any] | None = None,
        scale: Data | None = None,
        mask: Data | None = None,
        strata: StrataOption = None,
        history: Data | None = None,
        features: Data | None = None,
        max_memory: int | str | None = None,
    ) -> Any:
        """Measure the CRPS and the calibration on test samples. Every truth has the same weight.

        The CRPS is that of a cell's kept scores as equally likely members.

        Args:
            pred: Predictions [n, *field] for samples that it was not calibrated on.
            truth: Their truths. A NaN or masked entry is left out.
            threshold: As for `exceedance`. It adds the Brier score and the reliability.
            scale: As for `Band.evaluate`.
            mask: As for `Band.evaluate`.
            strata: As for `Band.evaluate`.
            history: As for `Band.evaluate`.
            features: As for `Band.evaluate`.
            max_memory: As for `Band.evaluate`.

        Returns:
            A `DistributionEvaluation`, or for several fields a dict of them.
        """

        def work(core: DistributionCore, applied: Applied, own: dict[str, Any]) -> Any:
            limit = own.get("threshold")
            return evaluate(core, applied, None if limit is None else as_threshold(limit, applied))

        return self._each(
            work, pred=pred, truth=truth, threshold=threshold, scale=scale, mask=mask,
            strata=strata, history=history, features=features, max_memory=max_memory,
        ).restore(pred)  # fmt: skip

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write it to one HDF5 file, atomically. The arguments are those of `Band.save`."""
        write_distribution(path, self._cores, overwrite=overwrite)

    @classmethod
    def load(
        cls, path: PathLike, *, device: torch.device | str = "cpu", verify: bool = True
    ) -> "Distribution":
        """Read a saved distribution. The arguments are those of `Band.load`."""
        return cls(read_distribution(path, device, verify=verify))

    def __getitem__(self, key: Key) -> "Distribution":
        if not self._cores.is_split:
            raise TypeError(
                "this distribution is for one field, and has no keys. For a part of the field, "
                "pass labelled predictions that hold only that part."
            )
        if not isinstance(key, Key) or key not in self._cores:
            raise KeyError(f"there is no field {key!r}. The fields are {listed([*self._cores])}.")
        return Distribution(Partitioned({None: self._cores[key]}))

    __iter__ = None  # Or Python would take it for a sequence.

    def __repr__(self) -> str:
        if not self._cores.is_split:
            return f"Distribution({self._cores[None].band.summary()})"
        lines = [f"  {key!r}: {core.band.summary()}" for key, core in self._cores.items()]
        return "\n".join(["Distribution(", *lines, ")"])

    def _each(
        self, work: Callable[[DistributionCore, Applied, dict[str, Any]], Any], **arguments: Any
    ) -> Partitioned[Any]:
        """`work` takes each field's core, its samples and its arguments."""

        def of_field(own: dict[str, Any], core: DistributionCore) -> Any:
            if "threshold" not in own and "threshold" in arguments and "truth" not in own:
                raise ValueError("threshold lacks this field. Give one for each, or one for all.")
            given = {name: value for name, value in own.items() if name != "threshold"}
            return work(*core.applied(**given), own)

        cores = self._cores
        fields = (
            by_field([*cores], **arguments) if cores.is_split else Partitioned({None: arguments})
        )
        return fields.map(of_field, cores)


def cores_of(distribution: object) -> Partitioned[DistributionCore]:
    """What the rest of cpfast works with."""
    if not isinstance(distribution, Distribution):
        raise TypeError(
            f"distribution is a {type(distribution).__name__}. Pass what calibrate_distribution "
            "returned."
        )
    return distribution._cores
