"""What a fitted scale sees of a forecast. Nothing here looks at a truth or at another sample."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cpfast.fits.encoding import LARGEST_RATIO, count_encoded, encoded
from cpfast.fits.space import SMOOTHINGS, Block, Space
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch

_MOST_KNOTS = 8  # Along an axis of channels.


def centre_of(batch: Batch, rows: slice | Tensor = slice(None)) -> Tensor:
    """The prediction, or the midpoint of a pair. It may be a view."""
    centre = batch.pred[rows].to(compute_dtype([batch.pred, batch.upper, batch.scale]))
    return centre if batch.upper is None else centre / 2 + batch.upper[rows] / 2


def copy_of_centre(batch: Batch) -> Any:
    """For the user to keep. That of meshes is a list."""
    if batch.meshes:
        return [centre_of(batch.mesh(i))[0].clone() for i in range(batch.shape[0])]
    return centre_of(batch).clone()


def moved(batch: Batch, shift: Tensor, scale: Tensor, logarithmic: bool) -> Batch:
    """With this scale, and with the predictions moved by `shift`, which is overwritten."""
    move = torch.mul if logarithmic else torch.add
    shift = shift.exp_() if logarithmic else shift
    upper = None if batch.upper is None else move(batch.upper, shift)
    return replace(batch, pred=move(batch.pred, shift, out=shift), upper=upper, scale=scale)


def forecast_of(batch: Batch, rows: slice | Tensor, mask: Tensor | None) -> Tensor:
    """The prediction and, if there is one, the std, stacked; NaN where failed or masked."""
    centre = centre_of(batch, rows)
    stds = [] if batch.scale is None else [batch.scale[rows].to(centre.dtype)]
    both = torch.stack([centre, *stds]).nan_to_num_(torch.nan, torch.nan, torch.nan)
    return both if mask is None else both.where(mask, torch.nan)


def magnitudes(block: Block, forecast: Tensor, average: Tensor) -> Tensor:
    """Signs of difficulty, stacked: anomaly, slope, curvature, change with lead, and std."""
    space, (wide, inner) = block.space, block.widened()
    centre, average = block.of(forecast[0]), block.of(average)
    found = [(centre - average).abs()]
    if space.grid:
        steps = [_steps(space, centre, axis) for axis in space.grid]
        found.append(torch.stack([step for pair in steps for step in pair]).abs().sum(0))
        found.append(torch.stack([before + after for before, after in steps]).abs().sum(0))
    if space.has_leads:
        found.extend(inner.of(step).abs() for step in _steps(inner.space, wide.of(forecast[0]), 1))
    return torch.cat([torch.stack(found).where(~centre.isnan(), torch.nan), block.of(forecast[1:])])


def count_magnitudes(space: Space, has_std: bool) -> int:
    return 1 + 2 * bool(space.grid) + 2 * space.has_leads + has_std


def count_inputs(space: Space, has_std: bool, features: int) -> int:
    """Of the "learned" fit's network."""
    count = _count_levels(space) * count_magnitudes(space, has_std)
    count += 3 + 2 * (has_std and space.has_leads)
    if given := count_encoded(space, features):
        count += given + 2 * features * bool(space.grid) + len(channel_codes(space))
    return count


def channel_codes(space: Space) -> Tensor:
    """[codes, *slices]: each channel's nearness to a few places along each axis of channels.

    With these, a network can use a feature in one way for one channel and in another for the next.
    """
    slices = space.slice_shape
    codes = [torch.zeros((0, *slices), dtype=torch.float32, device="cpu")]
    for axis, size in enumerate(slices):
        if size > 1 and not (axis == 0 and space.has_leads):
            knots = torch.arange(min(size, _MOST_KNOTS), device="cpu")[:, None]
            places = torch.linspace(0, len(knots) - 1, size, dtype=torch.float32, device="cpu")
            near = (1 - (places - knots).abs()).clamp(min=0)
            codes.append(near.view(-1, *[1] * axis, size, *[1] * (len(slices) - axis - 1)))
    return torch.cat([code.expand(-1, *slices) for code in codes])


def relative(values: Tensor, typical: Tensor) -> Tensor:
    return (values / typical.to(values.dtype)).clamp(max=LARGEST_RATIO).float()


def inputs_of(
    block: Block, forecast: Tensor, columns: Tensor | None, features: int, fitted: dict[str, Tensor]
) -> Tensor:
    """[inputs, batch, *block], all finite, free of units and of order 1.

    `columns` are as from `stacked_features`, and the user gave so many `features`.
    """
    space, (wide, inner) = block.space, block.widened()
    average, typical = fitted["average"].to(forecast.dtype), fitted["typical"][:, None]
    ratios = relative(magnitudes(block, forecast, average), block.of(typical))
    levels = space.smoothings(ratios)[: _count_levels(space)]
    if len(forecast) > 1 and space.has_leads:
        stds = space.smoothings(relative(wide.of(forecast[1:]), wide.of(typical[-1:])))[1]
        levels.extend(map(inner.of, inner.space.neighbours(stds, 1)))
    logs = torch.cat(levels).add_(0.05).log_()
    signed = ratios[0].clamp(max=5) * (block.of(forecast[0]) - block.of(average)).sign().float() / 2
    lead = torch.zeros_like(signed)
    if space.has_leads:
        places = torch.linspace(-1, 1, space.field[0], device=lead.device, dtype=lead.dtype)
        lead = lead + block.of(places.view(-1, *[1] * (len(space.field) - 1)))
    pattern = block.of(fitted["pattern"]).log().float().expand_as(signed)
    found = [logs, torch.stack([signed, lead, pattern])]
    if columns is not None:
        found.append(encoded(space, block.of(columns), features, fitted))
        if space.grid:
            own, near, far, *_ = space.smoothings(found[-1][:features])
            found += [(own - near).abs(), far]
        codes = block.of(fitted["channel_codes"]).float()[:, None]
        found.append(codes.expand(-1, *signed.shape))
    return torch.cat(found).nan_to_num_(0.0)


def _count_levels(space: Space) -> int:
    return 1 if space.meshes else SMOOTHINGS


def _steps(space: Space, centre: Tensor, axis: int) -> list[Tensor]:
    """To each neighbour; 0 if that is missing, as at a coast."""
    return [(neighbour - centre).nan_to_num(0.0) for neighbour in space.neighbours(centre, axis)]
