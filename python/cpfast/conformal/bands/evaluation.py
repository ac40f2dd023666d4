"""How a band did on test samples."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from cpfast.arrays.convert import Result, like
from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.bands.scorecard import (
    Scorecard,
    axes_kept,
    field_axis,
    mixes_units,
    scorecard_of,
)
from cpfast.conformal.guarantees import Guarantee
from cpfast.conformal.tally import Tally
from cpfast.conformal.verdict import Measurement, Target, Verdict
from cpfast.errors import public
from cpfast.samples.forms import Axes
from cpfast.samples.partitioned import Key, Partitioned
from cpfast.samples.strata import Label, in_order


class Recount(NamedTuple):
    """Where an evaluation gets a scorecard's sums from."""

    by: tuple[int, ...] | None = None
    """The axes along which its tally has them already."""
    again: Callable[[tuple[int, ...]], Tally] | None = None
    """Reads the samples again, for other axes."""

    def of_stratum(self, label: Label) -> "Recount":
        again = self.again
        return self if again is None else Recount(self.by, lambda by: again(by).strata[label])

    def __reduce__(self) -> Any:
        return Recount, (self.by,)  # A copy of a few figures must not drag the samples along.


@public
class Evaluation:
    """Coverage and width, from `Band.evaluate`. Missing truths count in none of the figures.

    Attributes:
        coverage: How often the event that the band guarantees held. Clusters weigh equally in it,
            whether they were given or are samples with the same label. The widths, and the figures
            by cell or along an axis, count each sample once. With `weights`, every mean over cells
            or groups is weighted, and a group weighs as much as its observed cells.

    Examples:
        >>> band = cpfast.calibrate(np.zeros((19, 2)), np.ones((19, 2)))  # a radius of 1
        >>> result = band.evaluate(np.zeros((2, 2)), np.array([[0.5, 0.5], [0.5, 3.0]]))
        >>> result.coverage, result.coverage_by_cell
        (0.75, array([1. , 0.5]))
    """

    def __init__(
        self,
        guarantee: Guarantee,
        tally: Tally,
        target: Target,
        example: object,
        labelled: bool,
        checks: ValueChecks | None = None,
        recount: Recount | None = None,
    ) -> None:
        self._recount = recount or Recount()
        self._guarantee, self._tally, self._target = guarantee, tally, target
        self._example = example.new_empty(0) if isinstance(example, Tensor) else None
        self._labels = guarantee.schema.labels if labelled else None
        totals = tally.samples
        if (
            tally.groups is None
            and not totals.is_floating_point()
            and tally.cells.shape[1] < totals.shape[1]
        ):
            totals = tally.cells[:2]  # The same sums, from fewer counts.
        held, seen = (checks or ValueChecks()).read(totals.sum(1))
        if seen == 0:
            raise ValueError(
                "there is no observation: every truth is NaN or masked, or lies where "
                "the band has no radius."
            )
        self.coverage: float = held / seen
        keys = None if tally.identities is None else tally.identities[0]
        if keys is not None and len(keys.unique()) < len(keys):
            self.coverage = self._measured.coverage

    @cached_property
    def samples(self) -> int:
        """The test samples with any observation."""
        return int(self._tally.samples[1].count_nonzero())

    @property
    def independent_samples(self) -> float:
        """How many independent samples the test is worth, given clusters and dependence in time.

        Dated samples are put in time order. Others count as dependent only where neighbours in the
        given order are far more alike than chance.
        """
        return self._measured.independent

    @property
    def reused_samples(self) -> int:
        """How many test samples have a calibration sample's date or file. They flatter a band."""
        return self._measured.reused

    @property
    def standard_error(self) -> float:
        """A sound band's target lies within two of these of `coverage`, in about 95% of runs.

        It counts the luck of the test samples and of the calibration set, and how far the rank
        rounds the level up. It is NaN for a single sample or cluster.
        """
        return self._measured.standard_error

    @property
    def likely_range(self) -> tuple[float, float]:
        """The targets that agree with `coverage`, with about 95% confidence.

        Unlike `standard_error`, it serves few samples, and a coverage near 0 or 1.

        Tied scores or split tails may make a band cover more than this.
        """
        return self._measured.likely_range

    @property
    def verdict(self) -> Verdict:
        """How `coverage` stands to the target 1 − α.

        It is "reached", "within chance", or "too low", which a sound band is in at most about 1 run
        of 40. The strata share that risk. It is "too few to tell" if the samples cannot rule out a
        gross shortfall, and "not held out" if over a tenth of them are `reused_samples`.
        """
        return self._measured.verdict

    @cached_property
    def failed(self) -> int:
        """How many observed truths had a failed forecast. Each counts as a miss."""
        return int(self._tally.cells[2].sum())

    @cached_property
    def mean_width(self) -> float:
        """The mean of upper − lower, or for "l2" the ball's diameter.

        An empty interval has width 0, and failed forecasts have none. It is NaN for a score
        without bounds, and for a file's variables in different units: see `to_dataset`. Where
        the width varies over meshes, each mesh counts once, and its points by their weights.
        """
        if mixes_units(self._guarantee):
            return math.nan
        if (weighted := self._tally.weighted) is not None:
            return float(weighted[2].sum() / weighted[3].sum())
        return float(self._tally.widths.sum() / (int(self._tally.cells[1].sum()) - self.failed))

    @cached_property
    def by_stratum(self) -> dict[Label, "Evaluation"]:
        """An evaluation for each stratum with an observed test sample. Empty without strata."""
        tallies, named = self._tally.strata, self._labels is not None
        seen = [label for label in in_order(tallies) if tallies[label].samples[1].any()]
        targets = self._target.by_stratum(len(seen))
        return {
            label: Evaluation(
                self._guarantee,
                tallies[label],
                targets[label],
                self._example,
                named,
                recount=self._recount.of_stratum(label),
            )
            for label in seen
        }

    @property
    def coverage_by_cell(self) -> Result:
        """Each cell's covered share of the samples under any guarantee; for "l2", each ball's."""
        covered, observed, _ = self._tally.cells
        return self._field(covered.double() / observed)

    @property
    def width_by_cell(self) -> Result:
        """Each cell's mean width over the samples; for "l2", each ball's diameter."""
        _, observed, failed = self._tally.cells
        return self._field(self._tally.widths / (observed - failed))

    def coverage_along(self, axis: int | str) -> Result:
        """Break the coverage down along one axis, such as the lead.

        Args:
            axis: An axis of the input, counted from the samples' 0, or a dimension's name.

        Returns:
            The coverage at each position on that axis. It is that of the guaranteed event, unless
            the axis lies within the groups, where it is the share of cells covered.
        """
        axis, groups = field_axis(self._guarantee, "axis", axis), self._tally.groups
        if groups is None or axis in self._guarantee.over:
            held, seen = self._sums_by_cell()[:2]
        else:
            held, seen = groups.view(2, *self._guarantee.radius_shape)
        return self._along(held, seen, axis)

    def width_along(self, axis: int | str) -> Result:
        """Return the mean width at each position on `axis`, which is as for `coverage_along`."""
        axis, (_, _, widths, counts) = (
            field_axis(self._guarantee, "axis", axis),
            self._sums_by_cell(),
        )
        if mixes_units(self._guarantee, [axis]):
            widths = widths * math.nan
        return self._along(widths, counts, axis)

    def to_dataset(self, by: Axes = ()) -> Any:
        """Give a scorecard, as an xarray Dataset.

        This reads the samples again, so the evaluation refers to its arrays, which must not have
        changed. For a single pass, or for arrays on a GPU, use `Evaluator(band, by=...)`.

        Args:
            by: The field's dimensions to keep, by name or as axes counted from the samples' 0.

        Returns:
            `coverage` as in `coverage_along`, `width`, and `interval_score`, which is the width
            plus 2 / α times the distance by which the truth lies outside. Each has a standard
            error, such as `coverage_error`. Cells count by the test's weights, or else by the
            band's. The last two leave failed forecasts out. They are absent if the band has no
            bounds, or if they would mix units. Each mesh counts once, whatever its size.

        Examples:
            >>> band = cpfast.calibrate(np.zeros((19, 2)), np.ones((19, 2)), 0.1)  # a radius of 1
            >>> result = band.evaluate(np.zeros((2, 2)), np.array([[0.5, 0.5], [0.5, 3.0]]))
            >>> result.to_dataset(by=1).interval_score.values
            array([ 2., 22.])
        """
        return self._dataset(axes_kept(self._guarantee, by))

    def __repr__(self) -> str:
        failures = f", {self.failed} failed forecasts" if self.failed else ""
        strata = ", ".join(f"{label!r} {x.coverage:.2%}" for label, x in self.by_stratum.items())
        width = "" if mixes_units(self._guarantee) else f", mean width {self.mean_width:.4g}"
        return (
            f"Evaluation({self._guarantee.name} coverage {self._measured}"
            f"{width}{failures}{strata and f'; by stratum: {strata}'}; "
            f"{self._measured.conclusion})"
        )

    @cached_property
    def _measured(self) -> Measurement:
        return Measurement(self._guarantee, self._tally, self._target)

    def _dataset(self, by: tuple[int, ...]) -> Any:
        words, alpha = self._guarantee.in_words(self._target.alpha), float(self._target.alpha)
        return self._scorecard(by).dataset({"guarantee": words, "alpha": alpha})

    def _scorecard(self, by: tuple[int, ...]) -> Scorecard:
        tally, again = self._tally, self._recount.again
        if by != self._recount.by:
            if again is None:
                raise ValueError(
                    "this evaluation cannot read its samples again, and has no sums along these "
                    "dimensions. Name them beforehand, as in Evaluator(band, by='lead')."
                )
            tally = again(by)
            same = torch.equal(tally.cells.long(), self._tally.cells.long())
            if not (same and tally.widths.allclose(self._tally.widths, 1e-4, 0, equal_nan=True)):
                raise ValueError(
                    "the arrays have changed since they were evaluated. Evaluate anew."
                )
        widths = self._guarantee.has_bounds and not self._tally.widths.isnan().all()
        return scorecard_of(self._guarantee, tally, self._measured, by, widths=widths)

    def _sums_by_cell(self) -> list[Tensor]:
        """Each cell's covered and observed weight, its summed widths, and the weight of those."""
        if self._tally.weighted is not None:
            return [*self._tally.weighted]
        covered, observed, failed = self._tally.cells
        return [*map(self._by_cell, (covered, observed, self._tally.widths, observed - failed))]

    def _as_given(self, values: Tensor, without: Collection[int]) -> Result:
        if self._labels is None:
            return like(values, self._example)
        return self._labels.wrap(values, without)

    def _field(self, columns: Tensor) -> Result:
        balls = () if self._guarantee.has_bounds else self._guarantee.over
        return self._as_given(self._by_cell(columns), balls)

    def _along(self, parts: Tensor, wholes: Tensor, axis: int) -> Result:
        others = set(range(1, parts.ndim + 1)) - {axis}
        return self._as_given(_sum_along(parts, axis) / _sum_along(wholes, axis), others)

    def _by_cell(self, columns: Tensor) -> Tensor:
        if not self._guarantee.has_bounds:
            return columns.reshape((*columns.shape[:-1], *self._guarantee.radius_shape))
        return self._guarantee.unflatten(columns)


def _sum_along(field: Tensor, axis: int) -> Tensor:
    return field.movedim(axis - 1, 0).reshape(field.shape[axis - 1], -1).sum(1, dtype=torch.float64)


class FieldEvaluations(dict[Key, Evaluation]):
    """Each field's `Evaluation`, under its key.

    Attributes:
        coverage: How often the guaranteed event held. That is one number if the guarantee is for
            all fields together, and otherwise a dict with each field's.
        standard_error: That of `coverage`, in the same form.
        verdict: That on `coverage`, in the same form.
    """

    def __init__(self, results: Mapping[Key, Evaluation], together: Measurement | None) -> None:
        super().__init__(results)
        self._together = together
        self.coverage: Any = self._figure("coverage")

    @property
    def standard_error(self) -> Any:
        return self._figure("standard_error")

    @property
    def verdict(self) -> Any:
        return self._figure("verdict")

    @public
    def to_dataset(self, by: Axes = ()) -> Any:
        """Put every field's scorecard into one xarray Dataset, each in its own units.

        Args:
            by: As for `Evaluation.to_dataset`. A field need not have them all, such as a level.

        Returns:
            A Dataset in which a field `u` has `u_coverage`, `u_width` and so on.
        """
        import xarray

        guarantees, parts = [result._guarantee for result in self.values()], []
        for key, result in self.items():
            part = result._dataset(axes_kept(result._guarantee, by, guarantees))
            own = [*part, *(part.dims if result._guarantee.schema.cell_labels is None else ())]
            parts.append(part.rename({name: f"{key}_{name}" for name in own}))
        return xarray.merge(parts, join="outer", compat="minimal", combine_attrs="drop_conflicts")

    def __repr__(self) -> str:
        if (together := self._together) is None:
            return listing_of(self, "each field by itself")
        return listing_of(self, f"all fields held in {together}; {together.conclusion}")

    def _figure(self, name: str) -> Any:
        if self._together is None:
            return {key: getattr(result, name) for key, result in self.items()}
        return getattr(self._together, name)


def target_of(core: BandCore) -> Target:
    return Target(core.alpha, core.samples, core.independent, core.dates, core.spec.strata)


def evaluations_of(results: Partitioned[Evaluation], *, together: bool) -> Any:
    """The one evaluation, or those of several fields."""
    if not results.is_split:
        return results[None]
    if not together:
        return FieldEvaluations(results, None)
    # How often no field missed, among the samples and groups in which any was observed.
    events = [cast(Tensor, tally_of(result).events).cpu() for result in results.values()]
    held, seen = torch.stack(events, 1)
    observed, first = seen.any(0), next(iter(results.values()))
    counts = torch.stack([observed & ~(seen & ~held).any(0), observed]).sum(2)
    tally = replace(first._tally, samples=counts)
    return FieldEvaluations(results, Measurement(first._guarantee, tally, first._target))


def measurement_of(evaluation: Evaluation) -> Measurement:
    return evaluation._measured


def scorecard_along(evaluation: Evaluation, by: tuple[int, ...]) -> Scorecard:
    return evaluation._scorecard(by)


def counts_by_cell(evaluation: Evaluation) -> list[Tensor]:
    """The covered and the observed weight."""
    return evaluation._sums_by_cell()[:2]


def tally_of(evaluation: Evaluation) -> Tally:
    return evaluation._tally


def listing_of(results: Mapping[Key, object], head: str) -> str:
    lines = "".join(f"\n  {key!r}: {result!r}" for key, result in results.items())
    return f"{type(results).__name__}({head}:{lines})"
