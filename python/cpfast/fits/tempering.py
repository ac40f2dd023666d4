"""How closely a scale on meshes follows the errors.

The errors at a few sharp edges can be a hundred times those elsewhere. A band that may miss some
points is narrower on average if its width grows more slowly than that, as a power below 1.
"""

from collections.abc import Sequence

from torch import Tensor

POWERS = (1.0, 0.85, 0.7, 0.55, 0.4)
# Of all points. The best power for it is nearly so for fractions from 0.9 to 0.99.
_COVERAGE = 0.97
# Errors count in full in this share of the samples, and in all within this factor of the median.
_ORDINARY, _MILD = 0.8, 1.5


def tamed(errors: Tensor, samples: Tensor) -> Tensor:
    """Scale down the worst samples' errors, or one wild mesh would decide what a fit learns."""
    counts = samples.bincount()
    means = samples.bincount(errors) / counts
    seen = means[counts > 0]
    most = seen.quantile(_ORDINARY).maximum(_MILD * seen.median())
    return errors / (means / most).clamp(min=1)[samples] if most > 0 else errors


def narrowest(errors: Tensor, scales: Sequence[Tensor]) -> int:
    """Which of the scales needs the least mean width to cover most of the known `errors`."""
    known = ~errors.isnan()
    if not (count := int(known.sum())):
        return 0
    sizes, rank = errors[known].abs(), max(1, round(_COVERAGE * count))
    widths = [float(x[known].mean() * (sizes / x[known]).kthvalue(rank).values) for x in scales]
    return widths.index(min(widths))
