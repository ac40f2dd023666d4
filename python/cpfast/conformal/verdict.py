"""How far chance can move a measured coverage, and whether it agrees with the band's target.

The test samples and the calibration samples each move it. Both are turned into one number of
independent trials, to which the binomial law applies (Korn and Graubard 1998).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cpfast.conformal.guarantees import Guarantee
from cpfast.conformal.tally import UNKNOWN, Tally
from cpfast.samples.dependence import are_dependent, centred_ranks, correlation_time
from cpfast.samples.strata import Label

Verdict = Literal["reached", "within chance", "too low", "too few to tell", "not held out"]

_RISK = 0.025  # That a sound band is called too low.
_MOST_REUSED = 0.1  # A larger share of calibration samples among the tests leaves no verdict.
# Samples are too few if they cannot rule out a miss rate of α plus this, or of this many times α.
_GROSS_GAP, _GROSS_FACTOR = 0.25, 5


class Luck(NamedTuple):
    """What a finite calibration set does to a band's coverage."""

    per_sample: float = 0.0
    """One over the number of its samples, or of its clusters."""
    per_independent: float = 0.0
    """One over the number of independent samples that they are worth."""
    excess: float = 0.0
    """How far above 1 − α the rank is expected to put the coverage."""


@dataclass(frozen=True, eq=False)
class Target:
    """The level that intervals aim at. The tensors are a band's, if the intervals come from one."""

    alpha: Fraction
    samples: Tensor | None = None
    independent: Tensor | None = None
    dates: Tensor | None = None
    strata: tuple[Label, ...] | None = None
    comparisons: int = 1
    """How many coverages are judged side by side. They share the risk of a false alarm."""
    reused: Mapping[Label | None, int] | None = None
    """How many undated test samples are known from the calibration: by stratum, or None for all."""

    def by_stratum(self, comparisons: int) -> dict[Label, "Target"]:
        if self.strata is None or self.samples is None or self.independent is None:
            return {}
        plain = replace(self, strata=None, comparisons=comparisons)
        return {
            label: replace(
                plain,
                samples=samples,
                independent=independent,
                reused=self.reused and {None: self.reused.get(label, 0)},
            )
            for label, samples, independent in zip(
                self.strata, self.samples, self.independent, strict=True
            )
        }

    def luck(self, guarantee: Guarantee, strata: Mapping[Label, Tally]) -> Luck:
        """Each stratum counts by its share of the test samples, which `strata` has."""
        if targets := self.by_stratum(1):
            seen = np.array([float(tally.samples[1].sum()) for tally in strata.values()])
            parts = np.array([targets[label].luck(guarantee, {}) for label in strata])
            shares = seen / seen.sum()
            return Luck._make([*(shares**2 @ parts[:, :2]), shares @ parts[:, 2]])
        if self.samples is None or self.independent is None or not self.samples.any():
            return Luck()
        used = self.samples > 0
        samples, independent = (x[used].cpu().numpy() for x in (self.samples, self.independent))
        sides = 2 if guarantee.tails == "split" else 1
        miss, per_independent = self.alpha / sides, float(np.mean(1 / independent))
        pooled = guarantee.covers_cells and guarantee.over
        if pooled or guarantee.clustered or (independent < samples).any():
            # A weighted rank sets one whole sample aside for the new one.
            excess = min(float(miss), float(1 - miss) * per_independent)
        else:
            sizes, radii = np.unique(samples, return_counts=True)
            levels = [guarantee.rank(miss).among(n) / (n + 1) for n in sizes.tolist()]
            excess = float(np.average(levels, weights=radii) - float(1 - miss))
        return Luck(float(np.mean(1 / samples)), per_independent, sides * excess)


class Measurement:
    """A coverage. Its units are the observed samples, or their clusters, which weigh equally."""

    def __init__(self, guarantee: Guarantee, tally: Tally, target: Target) -> None:
        self._guarantee, self._tally, self._target = guarantee, tally, target
        held, seen = tally.samples.cpu().double().numpy()
        observed, dates = seen > 0, None
        held, seen = held[observed], seen[observed]
        self.samples, self.reused = len(seen), target.reused[None] if target.reused else 0
        units = np.arange(len(seen))
        if tally.identities is not None:
            keys, stamps = tally.identities.numpy()[:, observed]
            if target.dates is not None:
                known = stamps[stamps != UNKNOWN].view(float)
                self.reused = int(np.isin(known, target.dates.numpy()).sum())
            dates = stamps.view(float) if (stamps != UNKNOWN).all() else None
            units = _units(keys, dates)
            held, seen = (np.bincount(units, x) / np.bincount(units) for x in (held, seen))
        self._held, self._seen, self._dated = held, seen, dates is not None
        self._observed, self._units = observed, units
        self.units = len(seen)
        self.coverage = float(held.sum() / seen.sum())

    @cached_property
    def independent(self) -> float:
        """How many independent units the test samples are worth."""
        worth = self.units / self._correlation_time
        if self._dated and self._guarantee.correlation_time is not None:
            # A test with few misses hides its dependence, which the calibration's scores showed.
            count = self.units if self._guarantee.clustered else self.samples
            worth = min(worth, count / self._guarantee.correlation_time)
        return max(1.0, worth)

    @cached_property
    def standard_error(self) -> float:
        if self.units == 1:
            return math.nan
        # A test that met few misses also shows too little spread, so the target's is the least.
        variance = max(p * (1 - p) for p in (self.coverage, float(self._target.alpha)))
        return math.sqrt(variance / self._trials(_RISK)) + self._luck.excess / 2

    @cached_property
    def likely_range(self) -> tuple[float, float]:
        low, high = self._limits(_RISK)
        return max(0.0, low - self._luck.excess), high

    @cached_property
    def verdict(self) -> Verdict:
        alpha = float(self._target.alpha)
        if self._limits(_RISK / self._target.comparisons)[1] < 1 - alpha:
            return "too low"
        if self.reused > _MOST_REUSED * self.samples:
            return "not held out"
        if 1 - self._limits(_RISK)[0] > min(alpha + _GROSS_GAP, _GROSS_FACTOR * alpha):
            return "too few to tell"
        return "reached" if self.coverage >= float(1 - self._target.alpha) else "within chance"

    def __str__(self) -> str:
        error = "" if self.units == 1 else f" ± {self.standard_error:.2%}"
        low, high = self.likely_range
        return f"{self.coverage:.2%}{error} on {self.basis}, likely range {low:.1%} to {high:.1%}"

    @property
    def conclusion(self) -> str:
        return f"target {100 * float(1 - self._target.alpha):.4g}%: {self.verdict}"

    @property
    def basis(self) -> str:
        """The samples, and what makes them count for less than their number."""
        words = _counted(self.samples, "sample")
        if self.units < self.samples:
            words += f" in {_counted(self.units, 'cluster')}"
        if self.independent < self.units / 2:
            words += f" (as good as about {self.independent:.0f} independent)"
        if self.reused:
            how = "among the" if self._target.reused else "at the dates of"
            words += f", {self.reused:,} of them {how} calibration samples"
        return words

    # Parts of the field, for a scorecard.

    def spells(self, parts: NDArray[Any], wholes: NDArray[Any]) -> NDArray[np.float64]:
        """For Σ parts / Σ wholes in each column: the samples that are worth one independent one."""
        parts, wholes = parts[self._observed], wholes[self._observed]
        residuals = np.nan_to_num(parts - wholes * (parts.sum(0) / wholes.sum(0)), False, 0, 0, 0)
        by_unit = np.zeros((self.units, residuals.shape[1]))
        np.add.at(by_unit, self._units, residuals)
        squares, size = np.square(residuals).sum(0), self.samples / self.units
        found = np.where(squares > 0, np.square(by_unit).sum(0) / squares, size).clip(1)
        if self._dated or self._correlation_time > 1:
            times = [correlation_time(column[:, None]) for column in by_unit.T]
            found *= np.minimum(times, self._longest_spell)
        # One column with few misses hides a dependence that the whole field shows.
        return np.asarray(np.maximum(found, self.samples / self.independent))

    @staticmethod
    def doubt(worth: Any, risk: float = _RISK) -> Any:
        """The factor on a variance that was estimated from so few independent samples."""
        from scipy.special import ndtri, stdtrit

        return worth / (worth - 1) * (stdtrit(worth - 1, risk) / ndtri(risk)) ** 2

    def unmet(self, coverage: Any) -> Any:
        """Misses gather in a few bad samples, of which a test with few misses has met too few."""
        return np.maximum(1.0, float(self._target.alpha) / (1 - coverage))

    def coverage_errors(
        self, coverage: Any, variance: Any, worst: Any, least: float, worth: Any
    ) -> Any:
        """`standard_error` for arrays of coverages, from the `variance` of one sample's.

        That lies between `least` and `worst` times the variance of a single event.
        """
        alpha, own = float(self._target.alpha), coverage * (1 - coverage)
        share = self.doubt(worth) * self.unmet(coverage) * variance / own
        share = np.where((worth >= 2) & (own > 0), np.clip(share, least, worst), worst)
        trials = 1 / np.maximum(worth, 1) + self._per_calibration_sample
        return (
            np.sqrt(np.maximum(own, alpha * (1 - alpha)) * share * trials) + self._luck.excess / 2
        )

    @property
    def _per_calibration_sample(self) -> float:
        luck = self._luck
        if self._target.dates is None and self._correlation_time < self._longest_spell:
            # Undated calibration samples were not checked, and may have spells as the tests do.
            return max(luck.per_independent, luck.per_sample * self._correlation_time)
        return luck.per_independent

    @cached_property
    def _luck(self) -> Luck:
        return self._target.luck(self._guarantee, self._tally.strata)

    @cached_property
    def _correlation_time(self) -> float:
        """Without dates, the order may mean nothing, so the dependence must be beyond doubt."""
        if not (self._dated or are_dependent(centred_ranks((self._held / self._seen)[:, None]))):
            return 1.0
        return min(correlation_time(self._residuals[:, None]), self._longest_spell)

    @property
    def _longest_spell(self) -> float:
        """Without a limit, a band that broke down midway would pass for one spell of bad luck."""
        return 2 * math.sqrt(self.units)

    @property
    def _residuals(self) -> NDArray[np.float64]:
        return self._held - self.coverage * self._seen

    @property
    def _groups_seen(self) -> Tensor:
        """Each sample's count of groups, which weights would hide."""
        seen = self._tally.samples[1]
        if self._tally.groups is None or not seen.any():
            return seen
        return seen * (self._tally.groups[1].count_nonzero() / seen.amax())

    def _trials(self, risk: float) -> float:
        """How many independent events would give a coverage that varies as much."""
        seen, worth = self._seen, self.independent
        # At worst, all the events of a unit hold or fail together. At best they are independent.
        squares = np.square(seen).sum()
        if worth >= 2 and 0 < self.coverage < 1:
            found = np.square(self._residuals).sum() / (self.coverage * (1 - self.coverage))
            squares = min(squares, self.doubt(worth, risk) * self.unmet(self.coverage) * found)
        events = self._tally.cells[1] if self._guarantee.covers_cells else self._groups_seen
        per_unit = self.units * max(squares / seen.sum() ** 2, 1 / float(events.sum()))
        return float(1 / (per_unit * (1 / worth + self._per_calibration_sample)))

    def _limits(self, risk: float) -> tuple[float, float]:
        """Clopper and Pearson's: the levels at which so extreme a coverage has this risk."""
        from scipy.special import betaincinv

        trials = self._trials(risk)
        held, missed = trials * self.coverage, trials * (1 - self.coverage)
        return (
            float(betaincinv(held, missed + 1, risk)) if held > 0 else 0.0,
            float(betaincinv(held + 1, missed, 1 - risk)) if missed > 0 else 1.0,
        )


def _units(keys: NDArray[Any], dates: NDArray[Any] | None) -> NDArray[np.intp]:
    """Each sample's cluster, numbered in the order of their first dates, or else as they came."""
    order = np.arange(len(keys)) if dates is None else np.lexsort((keys, dates))
    _, first, places = np.unique(keys[order], return_index=True, return_inverse=True)
    leaders = np.where(keys[order] == UNKNOWN, np.arange(len(keys)), first[places])
    return np.unique(leaders, return_inverse=True)[1][order.argsort()]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
