"""One event for all fields: the bands under which they hold at once."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.joint_ranks import radii_together
from cpfast.conformal.calibration.radii import Radii, cores_of, side_by_side
from cpfast.conformal.guarantees import GUARANTEES
from cpfast.conformal.guarantees.groups import check_same_groups
from cpfast.conformal.guarantees.selecting import select
from cpfast.conformal.ranks import check_counts, rank_for
from cpfast.conformal.spec import BandOptions, BandSpec
from cpfast.errors import warn
from cpfast.kernels import ScoreKind, Source
from cpfast.samples.partitioned import Key, Partitioned
from cpfast.samples.strata import listed


def check_together(together: object, several: bool) -> None:
    if not isinstance(together, bool):
        raise TypeError(f"together is {together!r}. It must be True or False.")
    if together and not several:
        raise ValueError(
            "together is for several fields, in a dict or a Dataset. For all of one field at once, "
            "leave it out and choose guarantee='joint'."
        )


def check_options_together(options: BandOptions) -> None:
    """Refuse a field that leaves no score for each sample to be compared."""
    if options.guarantee.covers_cells:
        choices = [name for name, kind in GUARANTEES.items() if not kind.covers_cells]
        raise ValueError(
            f"together has no meaning for guarantee {options.guarantee.name!r}, which is about "
            f"single cells. Leave it out, or choose one of the guarantees {listed(choices)}."
        )
    options.refuse_unfitted("together needs the same samples in all fields, and none set aside")


def cores_together(
    specs: Partitioned[BandSpec],
    kept: Mapping[Key, Partitioned[list[Tensor]]],
    alphas: Sequence[Fraction],
) -> Partitioned[list[BandCore]]:
    """Each field's band for each α. `kept` is each one's `RadiusState.all_scores`."""
    check_same_groups({key: spec.guarantee for key, spec in specs.items()})
    if len(levels := {spec.guarantee.confidence for spec in specs.values()}) > 1:
        raise ValueError("together makes one statement, so it takes one confidence for all fields.")
    if len({(*strata,) for strata in kept.values()}) > 1:
        raise ValueError("together needs the same strata in every field.")
    confidence, first = levels.pop(), next(iter(kept.values()))
    owners = [key for key, spec in specs.items() for _ in spec.kinds]
    sides = [len(specs[key].kinds) for key in owners]
    found: dict[Key, dict[Any, Radii]] = {key: {} for key in specs}
    for label, (example, *_) in first.items():
        scores = [side[..., 0] for strata in kept.values() for side in strata[label]]
        wide = [side.to(example.device, torch.float64) for side in scores]
        radii = _find(wide, sides, alphas, confidence)
        for key, side, radius in zip(owners, scores, radii, strict=True):
            own = found[key].setdefault(label, Radii([], (~side.isnan()).sum(0)))
            own.sides.append(radius.to(side))
    check = partial(_check_counts, alpha=min(alphas), scores=len(owners))
    return specs.map(
        lambda spec, own: cores_of(spec, alphas, side_by_side(spec.strata, own), check=check), found
    )


def _find(
    scores: Sequence[Tensor],
    sides: Sequence[int],
    alphas: Sequence[Fraction],
    confidence: Fraction | None,
) -> list[Tensor]:
    if confidence is None:
        return radii_together(scores, sides, alphas)
    # Joint ranks follow no known law for one calibration set, so the scores share both risks out.
    ranks = [rank_for(alpha / len(scores), confidence, len(scores)) for alpha in alphas]
    return [select(Source(ScoreKind.VALUE, side), ranks)[0] for side in scores]


def _check_counts(counts: Tensor, *, radii: Sequence[Tensor], alpha: Fraction, scores: int) -> None:
    if not bool(counts.any()):
        check_counts(counts, alpha)
    if bool((torch.cat([*radii]) == math.inf).any()):
        warn(
            f"a radius is infinite. For all fields together, alpha = {float(alpha):g} can need "
            f"{math.ceil(scores / alpha) - 1} samples, and more with a confidence or if forecasts "
            f"failed; {int(counts[counts > 0].amin())} were observed. Add samples or raise alpha."
        )
