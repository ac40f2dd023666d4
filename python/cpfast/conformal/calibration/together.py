"""One event for all fields: the bands under which they hold at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.joint_ranks import radii_together
from cpfast.conformal.calibration.radii import Radii, cores_of, side_by_side
from cpfast.conformal.calibration.state import RadiusState
from cpfast.conformal.calibration.survey import Findings
from cpfast.conformal.dependent import Dependence
from cpfast.conformal.guarantees import GUARANTEES
from cpfast.conformal.guarantees.groups import check_same_groups
from cpfast.conformal.ranks import check_counts
from cpfast.conformal.spec import BandOptions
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


class FieldScores(NamedTuple):
    """Those of a state that keeps them all, by stratum."""

    scores: Partitioned[list[Tensor]]
    dependence: Partitioned[Dependence]

    @classmethod
    def of(cls, state: RadiusState, found: Findings) -> "FieldScores":
        return cls(state.all_scores(), state.dependence(found))


def cores_together(
    findings: Partitioned[Findings], kept: Mapping[Key, FieldScores], alphas: Sequence[Fraction]
) -> Partitioned[list[BandCore]]:
    """Each field's band for each α."""
    specs = findings.map(lambda found: found.spec)
    check_same_groups({key: spec.guarantee for key, spec in specs.items()})
    if len(levels := {spec.guarantee.confidence for spec in specs.values()}) > 1:
        raise ValueError("together makes one statement, so it takes one confidence for all fields.")
    if len({frozenset(own.scores) for own in kept.values()}) > 1:
        raise ValueError("together needs the same strata in every field.")
    confidence, first = levels.pop(), next(iter(kept.values())).scores
    owners = [key for key, spec in specs.items() for _ in spec.kinds]
    radii: dict[Key, dict[Any, Radii]] = {key: {} for key in specs}
    for label, (example, *_) in first.items():
        scores = [side[..., 0] for own in kept.values() for side in own.scores[label]]
        dependences = [kept[key].dependence[label] for key in owners]
        if confidence is None and all(dependence.is_none for dependence in dependences):
            wide = [side.to(example.device, torch.float64) for side in scores]
            joint = radii_together(wide, [len(specs[key].kinds) for key in owners], alphas)
            found = [(x.to(y), (~y.isnan()).sum(0)) for x, y in zip(joint, scores, strict=True)]
        else:
            # Joint ranks follow no known law here, so the scores share both risks out.
            shares = [alpha / len(owners) for alpha in alphas]
            level = confidence and 1 - (1 - confidence) / len(owners)
            rule = replace(specs[owners[0]].guarantee, confidence=level, tails="symmetric")
            found = [
                rule.find_radii(Source(ScoreKind.VALUE, side), shares, dependence)
                for side, dependence in zip(scores, dependences, strict=True)
            ]
        for key, (radius, samples) in zip(owners, found, strict=True):
            radii[key].setdefault(label, Radii([], samples)).sides.append(radius)
    check = partial(_check_counts, alpha=min(alphas), scores=len(owners))
    return findings.map(
        lambda own, sides: cores_of(own, alphas, side_by_side(own.spec.strata, sides), check=check),
        radii,
    )


def _check_counts(counts: Tensor, *, radii: Sequence[Tensor], alpha: Fraction, scores: int) -> None:
    if not bool(counts.any()):
        check_counts(counts, alpha)
    if bool((torch.cat([*radii]) == math.inf).any()):
        warn(
            f"a radius is infinite. For all fields together, alpha = {float(alpha):g} can need "
            f"{math.ceil(scores / alpha) - 1} samples, and more with a confidence or if forecasts "
            f"failed; {int(counts[counts > 0].amin())} were observed. Add samples or raise alpha."
        )
