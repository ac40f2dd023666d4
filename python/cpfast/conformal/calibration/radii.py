"""Radii as they are found, and the bands that they make, with a warning for infinite ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.survey import Findings
from cpfast.conformal.ranks import check_counts
from cpfast.errors import naming, warn
from cpfast.samples.strata import Label, listed

_MOST_WARNINGS = 12


class Radii(NamedTuple):
    """With strata, the groups of one stratum follow those of another."""

    sides: list[Tensor]
    """Each side's radii, [alphas, groups]."""
    samples: Tensor
    """[groups]: the observed samples."""

    @classmethod
    def of(cls, sides: Sequence[tuple[Tensor, Tensor]]) -> "Radii":
        """From each side's radii and samples."""
        return cls([radii for radii, _ in sides], sides[0][1])


def side_by_side(labels: Sequence[Label] | None, strata: Mapping[Any, Radii]) -> Radii:
    """A stratum may have lost all its samples to a fit."""
    if labels is None:
        return strata[None]
    sides, samples = next(iter(strata.values()))
    none = Radii([torch.full_like(side, torch.nan) for side in sides], torch.zeros_like(samples))
    found = [strata.get(label, none) for label in labels]
    sides = [torch.cat(side, 1) for side in zip(*(radii.sides for radii in found), strict=True)]
    return Radii(sides, torch.cat([radii.samples for radii in found]))


def cores_of(
    found: Findings,
    alphas: Sequence[Fraction],
    radii: Radii,
    checks: ValueChecks | None = None,
    check: Callable[..., None] | None = None,
) -> list[BandCore]:
    """A band for each α. `check` takes the place of `check_counts`."""
    spec = found.spec
    found.survey.gaps.check(*radii, min(alphas), found.survey.samples)
    check = check or partial(
        check_counts, alpha=min(alphas), tails=len(radii.sides), checks=checks,
        confidence=spec.guarantee.confidence, why_infinite=spec.why_infinite,
        clustered=spec.guarantee.clustered,
    )  # fmt: skip
    if spec.strata is None:
        check(radii.samples, radii=radii.sides)
    else:
        _check_strata(spec.strata, radii, check, checks or ValueChecks())
    if spec.offset:
        warn(
            "nearly all of this band's width is a constant offset between pred and truth. If pred "
            "holds anomalies, take the climatology off the truth, as with pair(..., climatology=). "
            "For a bias, tails='split' or fit_scale='linear' gives a far narrower band."
        )
    return [
        BandCore(spec, alpha, [side[i] for side in radii.sides], radii.samples)
        for i, alpha in enumerate(alphas)
    ]


def _check_strata(
    labels: Sequence[Label], radii: Radii, check: Callable[..., None], checks: ValueChecks
) -> None:
    """A stratum with no observation gets infinite radii, in place, wherever another has one."""
    counts = radii.samples.view(len(labels), -1)
    sides = [side.unflatten(1, counts.shape) for side in radii.sides]
    infinite = (torch.cat(sides) == math.inf).any(2).any(0)
    flags = checks.read(torch.cat([counts.any(1), infinite]))
    observed, wide = flags[: len(labels)], flags[len(labels) :]
    if not any(observed):
        check(radii.samples, radii=radii.sides)
    if empty := [i for i, seen in enumerate(observed) if not seen]:
        for side in sides:
            for i in empty:
                side[:, i].masked_fill_(counts.any(0), math.inf)
        warn(
            f"the stratum {listed([labels[i] for i in empty])} has no observed sample to calibrate "
            "on, so its radius is infinite. Add samples, or join it with another."
        )
    short = [i for i, is_wide in enumerate(wide) if is_wide]
    for i in short[:_MOST_WARNINGS]:
        with naming(f"stratum {labels[i]!r}"):
            check(counts[i], radii=[side[:, i] for side in sides])
    if others := [labels[i] for i in short[_MOST_WARNINGS:]]:
        warn(
            f"the strata {listed(others)} have infinite radii too. Join strata into fewer; a "
            "quantity that varies smoothly needs bins, as from numpy.digitize."
        )
