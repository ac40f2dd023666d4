"""A fitted correction, applied to new forecasts."""

import torch
from torch import Tensor

from cpfast.fits.corrected.frames import Frames
from cpfast.fits.corrected.layout import Layout
from cpfast.fits.corrected.unet import UNet
from cpfast.fits.encoding import count_columns
from cpfast.fits.features import count_magnitudes, moved
from cpfast.fits.space import SMOOTHINGS, batch_cells
from cpfast.fits.tempering import POWERS
from cpfast.kernels.inputs import compute_dtype
from cpfast.samples.batch import Batch

_LEAST_COST = 256  # However small a frame is, it costs as much as this many entries.


def correction_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    space, slices = layout.space, layout.space.slice_shape
    shapes = dict.fromkeys(("pattern", "bias", "usual"), space.field) | {
        "level": slices,
        "average": slices,
        "typical": (count_magnitudes(space, layout.has_std), *slices),
        "smoothing": (SMOOTHINGS,),
        "weights": (UNet(layout).size,),
    }
    if columns := count_columns(space, layout.features):
        shapes["feature_units"] = (2, columns + 1)
    return shapes | ({"history": (2, layout.history, layout.channels)} if layout.history else {})


def frames_at_once(layout: Layout, device: torch.device) -> int:
    return max(1, batch_cells(device) // max(_LEAST_COST, layout.entries))


def smoothed_widths(layout: Layout, widths: Tensor, inputs: Tensor) -> list[Tensor]:
    """Each smoothing of the network's widths. Gaps in the forecast have no weight in them.

    The points of meshes have no neighbours, so there they are the widths' powers.
    """
    if layout.space.meshes:
        return [(widths.log() * power).exp() for power in POWERS]
    known = widths.where(inputs[:, -1] == 0, torch.nan)
    return [smoothed.nan_to_num(1.0) for smoothed in layout.frame_space.smoothings(known)]


def precision_on(device: torch.device) -> torch.dtype:
    """float32, unless that may become TF32 or bfloat16, which would move a band made elsewhere."""
    on_cpu = getattr(torch.backends.mkldnn, "conv", None)  # From torch 2.9.
    rounds = device.type == "cuda" or getattr(on_cpu, "fp32_precision", None) in ("tf32", "bf16")
    return torch.float64 if rounds else torch.float32


def corrected_batch(frames: Frames, smoothing: int) -> Batch:
    """The frames' batch, with the predictions moved and with the fitted scale."""
    layout, batch, fitted = frames.layout, frames.batch, frames.fitted
    network, size = UNet(layout), frames_at_once(layout, batch.device)
    precision = precision_on(batch.device)
    layers = network.layers(fitted["weights"].to(precision))
    dtype = compute_dtype([batch.pred, batch.upper, batch.scale])
    shift, scale = (batch.pred.new_empty(batch.shape, dtype=dtype) for _ in range(2))
    for rows, leads in frames.batches(torch.arange(len(shift), device=batch.device), size):
        # Matrix products round differently by size, so on a CPU a short batch is padded.
        count = len(rows) if rows.is_cuda else size
        padded = torch.arange(count, device=batch.device).clamp(max=len(rows) - 1)
        inputs = frames.inputs(rows[padded], leads[padded])
        shifts, widths = network(layers, inputs.to(precision), leads[padded])
        widths = smoothed_widths(layout, widths, inputs)[smoothing]
        for whole, part in ((shift, shifts), (scale, widths)):
            by_lead = layout.by_lead(whole)
            by_lead[rows, leads] = part[: len(rows)].reshape(-1, *by_lead.shape[2:]).to(dtype)
    shift *= fitted["level"].to(dtype)
    scale *= (fitted["level"] * fitted["pattern"]).to(dtype)
    if frames.mask is not None:
        shift.masked_fill_(~frames.mask, 0.0)
    return moved(batch, shift, scale, frames.logarithmic)
