"""The frames that a model started from, as a further input of the "corrected" fit."""

from torch import Tensor

from cpfast.fits.space import Space
from cpfast.samples.batch import Batch


def frames_of(batch: Batch, space: Space) -> Tensor | None:
    """Its history as [n, frames, *frame]. A frame is the field without its lead."""
    if (history := batch.history) is None:
        return None
    has_lead = bool(space.field) and 1 not in space.axes
    count, frame, shape = batch.shape[0], space.field[has_lead:], tuple(history.shape)
    if shape == (count, *frame):
        return history[:, None]
    if len(shape) < 2 or shape != (count, max(1, shape[1]), *frame):
        wanted = ", ".join(map(str, (count, "frames", *frame)))
        raise ValueError(
            f"history has shape {shape}, and pred has {tuple(batch.shape)}. It must be [{wanted}]."
        )
    return history
