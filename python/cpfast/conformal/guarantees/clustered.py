"""Selection among samples that share their cluster's weight, where no one rank will do."""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from cpfast import kernels
from cpfast.conformal.dependent import Dependence
from cpfast.conformal.guarantees.pool import allowed_misses, common_whole
from cpfast.conformal.guarantees.top_scores import Ranking
from cpfast.kernels import Source

_CPU_ENTRIES, _GPU_ENTRIES = 2**19, 2**26  # Scores that are formed at once.


def clustered_radii(
    guarantee: Ranking, source: Source, alphas: Sequence[Fraction], dependence: Dependence
) -> tuple[Tensor, Tensor]:
    """As `Guarantee.find_radii`, for one score in each sample and group."""
    assert dependence.codes is not None
    (count, columns), reached = source.truth.shape, dependence.reached
    codes, clusters = dependence.codes.to(source.truth.device), len(reached) - 1
    # The radius lies deepest if the scores above it are those of the largest clusters.
    above = min(clusters, math.ceil(max(alphas) * (clusters + 1)))
    depth = min(count, count - reached[clusters - above] + 1)
    width, found = max(1, (_CPU_ENTRIES if codes.is_cpu else _GPU_ENTRIES) // count), []
    for start in range(0, columns, width):
        tile = (None if x is None else x[:, start : start + width] for x in source.operands)
        scores = kernels.scores(Source._make([source.score, *tile]))
        seen = ~scores.isnan()
        sizes = dependence.sizes(seen[:, :1] if bool(seen.all()) else seen)
        samples, (whole, _) = sizes.count_nonzero(0), common_whole(sizes)
        top, rows = scores.nan_to_num_(-math.inf, math.inf, -math.inf).T.contiguous().topk(depth)
        weights = (-(-whole // sizes.clamp(min=1))).T.expand(len(top), -1).gather(1, codes[rows])
        weights = weights.mul_(seen.T.gather(1, rows)).cumsum_(1)
        allowed = torch.stack([*allowed_misses(guarantee, whole, samples, alphas, dependence)], 1)
        places = torch.searchsorted(weights, allowed.expand(len(top), -1).contiguous(), right=True)
        radii = top.gather(1, places.clamp_(max=depth - 1)).masked_fill_(allowed < 0, math.inf).T
        found.append((radii.masked_fill_(samples == 0, math.nan), samples.expand(len(top))))
    return torch.cat([radii for radii, _ in found], 1), torch.cat([own for _, own in found])
