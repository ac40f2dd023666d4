"""The conformal rank, in exact arithmetic."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import torch
from torch import Tensor

from cpfast.arguments import Share, as_count, as_share
from cpfast.arrays.devices import ValueChecks
from cpfast.conformal.confidence import ConfidentRank
from cpfast.errors import public, warn
from cpfast.kernels import Rank

_FOUND_CLUSTERS = (
    " Unless clusters= says otherwise, samples are of one cluster if they share a date or a label, "
    "or if a fit or a model shows that they share a frame."
)


@public
def conformal_rank(n: int, alpha: Share, *, confidence: Share | None = None) -> int:
    """Find the rank of the radius among n scores: k = ⌈(n + 1)(1 − α)⌉.

    A new score that is exchangeable with the n is at most the k-th smallest of them with
    probability at least 1 − α.

    Args:
        n: The number of calibration samples.
        alpha: The allowed miss rate. It is a `Fraction`, or the decimal that it prints as. A float
            such as `1 - 0.9` stands for the short decimal that it misses by rounding.
        confidence: As for `calibrate`. It raises k until a Beta(k, n + 1 − k) variable, which is
            the coverage of one calibration set, is at least 1 − α with this probability.

    Returns:
        The rank, counted from 1. It is n + 1 if the samples are too few for a finite radius.

    Examples:
        >>> cpfast.conformal_rank(90, 0.1), cpfast.conformal_rank(90, 0.1, confidence=0.95)
        (82, 86)
    """
    count, share = as_count(n, "n"), as_share(alpha, "alpha")
    if confidence is None:
        return math.ceil((count + 1) * (1 - share))
    return rank_for(share, as_share(confidence, "confidence")).among(count)


@lru_cache
def rank_rule(alpha: Fraction) -> Rank:
    return Rank.of_share(1 - alpha, extra=1)


def rank_for(alpha: Fraction, confidence: Fraction | None, tails: int = 1) -> Rank | ConfidentRank:
    """For one side with its own α. The sides share the chance that the confidence leaves."""
    if confidence is None:
        return rank_rule(alpha)
    return ConfidentRank(alpha, (1 - confidence) / tails)


def least_samples(alpha: Fraction, tails: int = 1, confidence: Fraction | None = None) -> int:
    """The fewest samples that give a finite radius."""
    if isinstance(rank := rank_for(alpha / tails, confidence, tails), ConfidentRank):
        return rank.least_samples()
    return -(-tails * alpha.denominator // alpha.numerator) - 1


def check_counts(
    counts: Tensor,
    alpha: Fraction,
    *,
    tails: int = 1,
    confidence: Fraction | None = None,
    radii: Sequence[Tensor] = (),
    why_infinite: str | None = None,
    checks: ValueChecks | None = None,
    clustered: bool = False,
) -> None:
    """Refuse to have no observation at all, and warn once if some radii are infinite for lack of
    samples. `counts` has the observed samples behind each radius.

    Those of `radii`, each side's [alphas, groups], that are infinite although they had enough
    samples get a warning too. `why_infinite` says what a score does to cause that.
    """
    if radii and counts.is_cpu and all(math.isfinite(side.amax().item()) for side in radii):
        return  # On a GPU this would be one more wait.
    needed = least_samples(alpha, tails, confidence)
    enough = min(needed, 2**62)
    figures = [counts.where(counts.bool(), enough).amin(), counts.amax()]
    if radii:
        infinite = (torch.cat([*radii]) == torch.inf).any(0).view_as(counts)
        figures.append((infinite & (counts >= enough)).sum())
    fewest, most, *lost = (checks or ValueChecks()).read(torch.stack(figures))
    if not most:
        raise ValueError("there is no observation: every truth is NaN or masked.")
    if fewest < enough:
        short = int(((counts > 0) & (counts < enough)).sum())
        which = "the radius is" if short == counts.numel() else f"{short} radii are"
        asked = f"alpha = {float(alpha):g}{' over two tails' if tails == 2 else ''}"
        asked += "" if confidence is None else f" with confidence = {float(confidence):.10g}"
        unit = "clusters" if clustered else "samples"
        warn(
            f"{asked} needs at least {needed} {unit}, so with {fewest} observed {which} "
            f"infinite. Add {unit} or raise alpha.{_FOUND_CLUSTERS if clustered else ''}"
        )
    if any(lost):
        warn(
            f"{lost[0]} of {counts.numel()} radii are infinite, because too many scores "
            "are. A failed forecast's score is infinite. "
            f"{why_infinite or 'So is that of an infinite truth, or of an error at scale 0.'}"
        )
