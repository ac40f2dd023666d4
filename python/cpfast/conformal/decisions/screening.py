"""Which forecasts to accept, by conformal selection (Jin and Candès 2023)."""

import math
from numbers import Real

import torch
from torch import Tensor

from cpfast.arguments import Share, as_share
from cpfast.arrays.convert import Data, Result
from cpfast.conformal.ranks import least_samples
from cpfast.errors import public, warn
from cpfast.samples.batch import Batch
from cpfast.samples.gather import Samples, gather
from cpfast.samples.partitioned import for_each_field


@public
@for_each_field
def screen(
    difficulty: Data, error: Data, new_difficulty: Data, tolerance: float, alpha: Share = 0.1
) -> Result:
    """Choose new samples, so that the expected share of bad ones among the chosen is at most α.

    A sample is bad if its error is above `tolerance`. The share counts as 0 when none is accepted.
    The samples must be independent and alike, and whatever gives their difficulty must not have
    been fitted on them. Pass the new samples in one call: the guarantee is for them as a whole,
    and not for a part of them, nor for the results of several calls put together.

    Args:
        difficulty: A number for each of n past samples that is known without its truth, and is
            larger where the error tends to be, such as `Band.difficulty`. A poor one costs
            accepted samples, but not the guarantee.
        error: Each one's error, by any measure. NaN counts as bad.
        new_difficulty: The same number for each new sample. NaN and +inf are never accepted.
        tolerance: The largest error that is good enough.
        alpha: The allowed share of bad samples among the accepted ones.

    Returns:
        A boolean for each new sample, which is true where it is accepted.

    Examples:
        >>> difficulty = np.arange(40.0)
        >>> cpfast.screen(difficulty, difficulty / 10, np.array([3.0, 35.0, 12.0]), tolerance=2)
        array([ True, False,  True])
    """
    share = as_share(alpha, "alpha")
    limit = tolerance.item() if getattr(tolerance, "ndim", None) == 0 else tolerance  # type: ignore[attr-defined]
    if not isinstance(limit, Real) or isinstance(limit, bool) or math.isnan(limit):
        raise ValueError(f"tolerance is {tolerance!r}. It must be a number.")
    past = _numbers(gather(difficulty, error, names={"pred": "difficulty", "truth": "error"}))
    new = gather(new_difficulty, names={"pred": "new_difficulty"})
    rated, count = _hardest_last(_numbers(new, "new_difficulty").pred), past.shape[0]
    if count < (needed := least_samples(share)):
        warn(
            f"alpha = {float(share):g} needs at least {needed} past samples, so with {count} none "
            "can be accepted. Add samples or raise alpha."
        )
    bad = _hardest_last(past.pred[~(past.truth <= limit)]).sort().values
    # A p-value times n + 1: the bad samples that looked as easy, and the new one itself.
    ranks = 1 + torch.searchsorted(bad, rated, right=True)
    ranks.masked_fill_(rated == math.inf, count + 1)
    # Benjamini and Hochberg's rule, in whole numbers.
    step, divisor = share.numerator * (count + 1), share.denominator * len(ranks)
    ordered = enumerate(ranks.sort().values.tolist(), 1)
    last = max((rank for place, rank in ordered if rank * divisor <= place * step), default=0)
    return new.form.restore((ranks <= last).to(new.whole().device))


def _numbers(samples: Samples, name: str = "difficulty") -> Batch:
    if samples.schema.field:
        raise ValueError(
            f"{name} has {samples.schema.samples_in_words()}. It must have one number for each "
            "sample, such as the mean or the largest over its field."
        )
    return samples.whole()


def _hardest_last(difficulty: Tensor) -> Tensor:
    return difficulty.to("cpu", torch.float64).nan_to_num(math.inf, math.inf, -math.inf)
