"""Members that are NaN are absent, as in a lagged ensemble. One that is infinite has failed."""

from typing import Any

from torch import Tensor


def pass_over_absent(members: Tensor, mean: Tensor, std: Tensor) -> None:
    """Where members [m, *shape] have made `mean` NaN, put in the figures of those that exist.

    A lone member has a std of 0, as members that coincide have. With none left, both stay NaN.
    """
    gaps = mean.isnan()
    if gaps.is_cpu and not gaps.any():
        return
    chosen: Any = gaps if gaps.is_cpu else ...  # Picking entries would wait for a GPU.
    values = members.detach()[:, chosen].double()
    present = ~values.isnan()
    count = present.sum(0)
    # A running sum has one order, so an entry's result does not depend on its neighbours.
    centre = values.where(present, 0.0).cumsum(0)[-1] / count
    squares = (values - centre).square().where(present, 0.0).cumsum(0)[-1]
    spread = (squares / (count - 1).clamp(min=1)).sqrt() + 0 * centre
    for result, found in ((mean, centre), (std, spread)):
        result[chosen] = found.to(result.dtype).where(gaps[chosen], result[chosen])
