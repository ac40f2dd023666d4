"""The scale of members that coincide, for a band with no fit to put a floor under their std.

No rule that reads one cell's members alone can be free of units, since members that are all 0 have
none. A floor from the calibration samples would void the guarantee, unless they are set aside.
"""

from collections.abc import Sequence

from torch import Tensor

from cpfast.arrays.devices import ValueChecks
from cpfast.errors import warn

_FAR = 100


def one_where_zero(std: Tensor) -> None:
    """In place. With a scale of 0, any error would score +inf."""
    std += std == 0


def warn_of_coinciding(
    std: Tensor,
    mask: Tensor | None,
    over: Sequence[int],
    checks: ValueChecks | None = None,
) -> None:
    """Warn if 1 is far from the std [n, *field] beside the places where it is 0."""
    if std.is_cpu and std.amin() > 0:
        return
    axes, spread = (0, *over), std.nan_to_num(0.0, 0.0)
    usual = spread.sum(axes) / spread.count_nonzero(axes)
    coincide = std == 0 if mask is None else (std == 0) & mask
    far = coincide.any(axes) & ((usual > _FAR) | (usual < 1 / _FAR))

    def tell() -> None:
        warn(
            f"the members coincide in places, where the scale is 1 in the data's units. "
            f"That is over {_FAR} times more or less than their std elsewhere, so the band is "
            "valid but needlessly wide. Use fit_scale='std', which does not depend on the units."
        )

    waiting = checks or ValueChecks()
    waiting.add(far.any(), tell)
    if checks is None:
        waiting.read()
