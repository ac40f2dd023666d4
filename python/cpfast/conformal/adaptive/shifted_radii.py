"""The band that a new sample gets, given its likelihood ratio."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from cpfast.conformal.adaptive.weighted import TOO_HEAVY, TOTAL_BITS, WeightedScores
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.calibration_set import CalibrationSet, join_tiles
from cpfast.conformal.calibration.radii import Radii, cores_of, side_by_side
from cpfast.conformal.dependent import Dependence
from cpfast.conformal.ranks import check_counts, rank_rule
from cpfast.samples.batch import Rows
from cpfast.samples.gather import Samples
from cpfast.samples.identities import clusters_among
from cpfast.samples.strata import Strata

_Ratios = TypeVar("_Ratios", float, Tensor)


class WeightedRadii:
    """Each sample weighs as much as its ratio, and the new one's weight lies at +inf."""

    def __init__(self, given: CalibrationSet, alpha: Fraction) -> None:
        self._spec = spec = given.spec
        samples = given.samples
        ratios, strata = samples.by_sample("ratio"), samples.by_sample("strata")
        self._exponent = TOTAL_BITS - len(ratios).bit_length() - math.frexp(float(ratios.amax()))[1]
        rows = {None: slice(None)} if strata is None else dict(strata.split(ratios.device))
        _first_of_clusters(samples)
        # The new sample is counted by its own weight.
        rule = rank_rule(alpha / len(spec.kinds))._replace(extra=0)

        def weighed(
            sides: list[tuple[Tensor, Tensor | None]], dependence: Dependence, own: Rows
        ) -> list[WeightedScores]:
            weights = self._scaled(ratios[own]).round().long()
            if (codes := dependence.codes) is not None:
                weights //= codes.bincount()[codes]
            found = (WeightedScores.of(x, sizes, weights.to(x.device), rule) for x, sizes in sides)
            return [replace(x, samples=dependence.clusters(x.samples)) for x in found]

        found, self._tiles = given.by_tile(
            lambda state, found: state.sized_scores().map(weighed, state.dependence(found), rows),
            [alpha],
            keep_all=True,
        )
        self._tau, shares = found.tau, ratios / ratios.amax()
        self.worth = float(shares.mean().square() / shares.square().mean())  # Kish's.
        # Light new samples can have finite radii even from few samples, so only none is refused.
        why = spec.why_infinite
        check = partial(check_counts, alpha=Fraction(1, 2), why_infinite=why, checks=given.checks)
        radii = self._radii(0)
        for side in radii.sides:
            side.masked_fill_(radii.samples == 0, torch.nan)
        (self.lightest,) = cores_of(found, [alpha], radii, given.checks, check)
        self._observed = self.lightest.samples > 0

    def at(self, ratio: float) -> BandCore:
        weight = round(min(self._scaled(ratio), TOO_HEAVY))
        # Where nothing was observed, the lightest band says whether that is NaN or +inf.
        pairs = zip(self._radii(weight).sides, self.lightest.radii, strict=True)
        radii = [x.view(y.shape).where(self._observed, y) for x, y in pairs]
        return replace(self.lightest, radii=radii)

    def _radii(self, weight: int) -> Radii:
        def of_stratum(sides: list[WeightedScores]) -> Radii:
            return Radii([x.radius(weight, self._tau)[None] for x in sides], sides[0].samples)

        strata = self._spec.strata
        tiles = [(tile, side_by_side(strata, own.map(of_stratum))) for tile, own in self._tiles]
        return tiles[0][1] if len(tiles) == 1 else join_tiles(self._spec, tiles)

    def _scaled(self, ratios: _Ratios) -> _Ratios:
        """Scaling by a power of two rounds nothing. In two steps, it also overflows nothing."""
        half = self._exponent // 2
        return ratios * 2.0**half * 2.0 ** (self._exponent - half)


class ThinnedRadii:
    """For a confidence, by rejection sampling (Park et al. 2022).

    Keeping each sample with a chance of its ratio over the largest leaves samples of the new
    distribution on the inputs whose ratio is at most that. Other inputs get no bounds.

    The largest ratio is known to occur, which adds at most one sample to independent ones. That
    sample may stand for many inputs of the same ratio, so it must stay. The risk is lowered by
    the factor 1 − α instead, which is what one more covered sample can gain.
    """

    worth = 1.0

    def __init__(self, given: CalibrationSet, alpha: Fraction) -> None:
        ratios = given.samples.by_sample("ratio")
        self._largest = float(ratios.amax())
        # The draws go by the samples' contents, so that their order does not matter.
        contents = given.contents()
        order, seed = contents.order(Strata.check(ratios, len(ratios))), int(contents.values.sum())
        generator, chances = torch.Generator().manual_seed(seed), ratios[order] / self._largest
        draws = torch.rand(len(order), generator=generator, dtype=torch.float64, device="cpu")
        draws[order] = draws.clone()
        kept = draws[_first_of_clusters(given.samples, order)][order] < chances
        spec, asked = given.spec, cast(Fraction, given.spec.guarantee.confidence)
        if float(chances.amin()) < 1:
            spec = spec.changed(confidence=1 - (1 - asked) * (1 - alpha))
        thinned = replace(given, spec=spec, samples=given.samples.rows(order[kept].sort().values))
        (core,) = thinned.cores([alpha])
        self.lightest = replace(core, spec=core.spec.changed(confidence=asked))

    def at(self, ratio: float) -> BandCore:
        if ratio <= self._largest:
            return self.lightest
        return replace(
            self.lightest, radii=[x.where(x.isnan(), math.inf) for x in self.lightest.radii]
        )


def _first_of_clusters(samples: Samples, order: Tensor | None = None) -> Tensor:
    """For each sample, the first of its cluster in this order, whose ratio it must share."""
    ratios, rows = samples.by_sample("ratio"), torch.arange(samples.count, device="cpu")
    if (clusters := clusters_among(*map(samples.by_sample, ("clusters", "names")))) is None:
        return rows
    order, codes = rows if order is None else order, clusters.unique(return_inverse=True)[1]
    firsts = order[np.unique(codes[order].numpy(), return_index=True)[1]][codes]
    if not ratios.allclose(ratios[firsts], atol=0):
        raise ValueError(
            "samples of one cluster have different ratios. A cluster is drawn as a whole, so give "
            "all its samples the cluster's ratio."
        )
    return firsts
