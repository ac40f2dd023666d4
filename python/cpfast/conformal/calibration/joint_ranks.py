"""Radii under which all fields hold at once, whatever their units.

A score's *depth* is how many of its field's scores are at least as large, and a sample's depth is
the least of its fields'. Among n + 1 exchangeable samples, take the largest j for which at most
m = ⌊α (n + 1)⌋ have a depth up to j. The new sample is one of those with probability at most α.

A new sample that exceeds the j-th largest score of a field has a depth up to j, and adds 1 to the
depths that it passes in that field. So it is one of those m if, with these depths, at most m − 1
of the n have a depth up to j. Each field takes the largest such j. That is the usual radius for a
single field, and never wider than dividing α among the fields.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor


def radii_together(
    scores: Sequence[Tensor], sides: Sequence[int], alphas: Sequence[Fraction]
) -> list[Tensor]:
    """Radii [alphas, groups] from the scores [n, groups] of each field, or of each of its `sides`.

    A missing score, NaN, is never a miss. Each radius is also at least its field's own.
    """
    seen = torch.stack([~field.T.isnan() for field in scores])
    count, counts = seen.shape[-1], seen.sum(-1)
    negated = [
        field.T.neg().nan_to_num(math.inf, math.inf, -math.inf).contiguous() for field in scores
    ]
    ordered = [field.sort().values for field in negated]
    pairs = zip(ordered, negated, strict=True)
    depths = torch.stack([torch.searchsorted(*pair, right=True) for pair in pairs])
    depths.masked_fill_(~seen, count + 1)
    least = depths.amin(0)
    alone = (depths == least).sum(0) == 1
    passed = (least + (alone & (depths == least))).sort().values
    radii = []
    for alpha in alphas:
        allowed = counts.new_tensor([math.floor(alpha * (n + 1)) for n in range(count + 1)])
        misses = allowed[seen.any(0).sum(-1)].expand_as(counts)
        depth = passed.gather(-1, (misses - 1).clamp(min=0)[..., None])[..., 0] - 1
        own = allowed[counts] // counts.new_tensor(sides)[:, None]
        radii.append([*map(_at_depth, ordered, depth.minimum(own), counts)])
    return [torch.stack(own) for own in zip(*radii, strict=True)]


def _at_depth(ordered: Tensor, depth: Tensor, count: Tensor) -> Tensor:
    radius = ordered.gather(1, (depth - 1).clamp(min=0)[:, None])[:, 0].neg()
    return radius.masked_fill_(depth < 1, math.inf).masked_fill_(count == 0, math.nan)
