"""Samples that lack some truths of a group.

A group's score is smaller for each cell that is left out, so such samples would narrow the band.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.conformal.guarantees import Guarantee
from cpfast.conformal.guarantees.base import Reduced
from cpfast.conformal.ranks import least_samples
from cpfast.errors import warn
from cpfast.kernels import Rank, Reduction, ScoreKind, Source

_CURE = (
    "Mask the cells that are seldom observed, take smaller groups with over=, or pass "
    "gaps='observed' for a promise about the observed cells under gaps like these."
)


class Gaps:
    """The cells that have had a truth. A sample is whole in a group if it has all of those."""

    def __init__(self, guarantee: Guarantee) -> None:
        self._guarantee = guarantee
        self.seen: Tensor | None = None
        """[groups, group], in the guarantee's arrangement."""
        self.dropped: Tensor | bool = False
        """Whether a sample was left out of a group in which it had some truth."""
        self._all_seen = False

    def drop_partial(
        self, source: Source, sides: Sequence[Reduced], *, wait: bool
    ) -> Tensor | None:
        """Leave partial samples out of `sides`, which came from `source`, and return `merge`'s.

        With `wait`, a GPU is asked whether anything is missing, which mostly saves a pass.
        """
        guarantee, truths = self._guarantee, Source(ScoreKind.VALUE, source.truth, mask=source.mask)
        if (observed := sides[0].observed) is None:
            observed = kernels.reduce_groups(truths, guarantee.group, Reduction.MAXIMUM)[1]
        if wait or observed.is_cpu:
            mask = guarantee.mask_on(observed.device)
            counted = observed.new_ones((), dtype=torch.bool) if mask is None else mask
            counted = guarantee.flatten(counted).view(-1, guarantee.group)
            if bool((observed == (guarantee.group if mask is None else counted.sum(1))).all()):
                stale, self._all_seen = None if self._all_seen else self.merge(counted), True
                return stale
        stale = self.merge(kernels.select(truths, [Rank(0, 0, 1)])[1].view(-1, guarantee.group) > 0)
        assert self.seen is not None
        if guarantee.gaps == "whole":
            partial = observed < self.seen.sum(1)
            self.dropped = (partial & (observed > 0)).any() | self.dropped
            for side in sides:
                side.source = _without(side.source, partial, guarantee.parts)
        return stale

    def merge(self, seen: Tensor) -> Tensor | None:
        """Add cells. Return the groups that gained some, whose earlier samples were not whole."""
        before, self.seen = self.seen, seen if self.seen is None else self.seen | seen
        return self.lacking(before)

    def lacking(self, seen: Tensor | None) -> Tensor | None:
        """The groups in which samples with truths in just these cells are not whole."""
        if seen is None or self.seen is None or self._guarantee.gaps != "whole":
            return None
        stale = (self.seen & ~seen).any(1)
        self.dropped = (stale & seen.any(1)).any() | self.dropped
        return stale

    def mask(self) -> Tensor | None:
        """The guarantee's, less the cells that no sample observed."""
        if self.seen is None or self._all_seen or bool(self.seen.all()):
            return self._guarantee.mask
        return self._guarantee.unflatten(self.seen.view(-1)).contiguous()

    def check(self, sides: Sequence[Tensor], counts: Tensor, alpha: Fraction, samples: int) -> None:
        """Refuse to have too few whole samples everywhere. Where a group has none, `sides` become
        infinite in place."""
        if self.seen is None or not bool(self.dropped):
            return
        guarantee, observed = self._guarantee, self.seen.any(1)
        needed = least_samples(alpha, len(sides), guarantee.confidence)
        counts, most = counts.view(-1, len(observed)), int(counts.amax())
        if not most or most < needed <= samples:
            raise ValueError(
                f"of the {samples} samples, only {most} have a truth in every cell of a group, and "
                f"alpha = {float(alpha):g} needs {needed}. Those with gaps do not count for "
                f"guarantee {guarantee.name!r}, since they would narrow the band. {_CURE}"
            )
        for side in sides:
            side.masked_fill_(((counts == 0) & observed).view(-1), math.inf)
        if short := int(((counts < needed) & observed).any(0).sum()):
            warn(
                f"in {short} of {len(observed)} groups, too few samples have a truth in every "
                f"cell, so the radius is infinite. {_CURE}"
            )


def _without(source: Source, partial: Tensor, parts: int) -> Source:
    if parts == 1:
        return source._replace(truth=source.truth.masked_fill(partial, torch.nan))
    if not bool(partial.any()):
        return source
    whole = (~partial).repeat_interleave(parts, 1)
    return source._replace(mask=whole if source.mask is None else whole.logical_and_(source.mask))
