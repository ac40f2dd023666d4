"""Which transforms the rotation test can apply to this data, and whether a monitor notices."""

import torch
from torch import Tensor

from cpfast.forecast import Transform, navier_stokes_symmetries
from cpfast.monitoring.monitor import Monitor
from cpfast.monitoring.reference import LEAST_FOR_5_PERCENT
from cpfast.study.splits import Splits

# Each protocol's transform of the calibration split and of the test split.
PROTOCOL_TRANSFORMS = {
    "neither": ("plain", "plain"),
    "both": ("rotated", "rotated"),
    "calibration": ("rotated", "plain"),
    "test": ("plain", "rotated"),
    "control": ("plain", "symmetric"),
}
FLAG_LEVEL = 0.05


def choose_transforms(
    splits: Splits, kinds: tuple[str, ...], *, navier_stokes: bool
) -> tuple[dict[str, Transform], list[str]]:
    """Return the transforms that apply, by name, and the reason for each that does not."""
    channels, *space = splits.frame_shape
    skipped = "The rotation test is skipped: "
    if len(space) == 1:
        return {}, [skipped + "a quarter turn needs two space axes."]
    if space[0] != space[1]:
        return {}, [
            skipped + f"a quarter turn changes the shape of a {space[0]} × {space[1]} grid."
        ]
    if splits.filler is not None:
        return {}, [skipped + "a quarter turn would move the missing cells."]
    turn = Transform.rotation(ndim=len(space)).acting_on(*kinds or ("scalar",))
    turn(torch.zeros(splits.frame_shape))  # Refuses kinds that do not fit, before any training.
    transforms, notes = {"rotated": turn}, []
    if channels > 1 and not kinds:
        notes.append("The rotation turns each channel as a scalar; name vectors with --kinds.")
    if not navier_stokes:
        notes.append("Table II has no control: no true symmetry of this data is known.")
    elif space[0] % 4:
        notes.append("Table II has no control: its symmetry needs a grid that is a multiple of 4.")
    else:
        transforms["symmetric"] = navier_stokes_symmetries()[1]
        notes.append(
            "A quarter turn changes this data's forcing, so it is no symmetry. The control is "
            "one: a half turn, then a shift of a quarter of the domain."
        )
    return transforms, notes


def flagged_share(reference: Tensor, histories: Tensor, *, periodic: bool) -> float | None:
    """The share of `histories` that a monitor flags, or None if it has too few to flag any."""
    if len(reference) < LEAST_FOR_5_PERCENT:
        return None
    monitor = Monitor(reference, space=range(3, reference.ndim), periodic=periodic)
    return float((monitor.p_value(histories) <= FLAG_LEVEL).double().mean())
