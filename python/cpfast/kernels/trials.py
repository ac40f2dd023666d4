"""Awkward inputs on which the self-check tries the operations."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from cpfast.kernels.inputs import Intervals, ScoreKind, Source
from cpfast.kernels.layout import laid_out, padded_width

Trial = Callable[[torch.device], Iterator[Tensor]]
"""Runs an operation on a device, and yields its results."""

# Shapes that are ragged, long, wide and aligned, with a dtype and a score each.
_PROBLEMS = (
    ((61, 1030), torch.float32, ScoreKind.ABSOLUTE),
    ((300, 128), torch.float32, ScoreKind.ABSOLUTE),
    ((1100, 34), torch.float64, ScoreKind.INTERVAL),
    ((20001, 2), torch.bfloat16, ScoreKind.ABOVE),
    ((3, 9000), torch.float16, ScoreKind.BELOW),
)


def on_sources(job: Callable[[Source], tuple[Tensor, ...]]) -> Trial:
    def trial(device: torch.device) -> Iterator[Tensor]:
        for problem in _PROBLEMS:
            yield from job(_source(*problem, device))

    return trial


def noise(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator, device="cpu")


def noise_field(points: int, channels: int, device: torch.device) -> Tensor:
    padding = padded_width(channels, device) - channels
    return laid_out(functional.pad(noise(2, points, channels), (0, padding)).to(device))


def ramp(source: Source) -> Tensor:
    return torch.arange(source.truth.shape[1], device=source.truth.device) % 7 + 1


def half(source: Source) -> int:
    return source.truth.shape[1] // 2


def table_for(source: Source) -> tuple[Tensor, Tensor]:
    """A table with ties, and counts from none of its rows to all."""
    table = (8 * noise(36, source.truth.shape[1])).round().sort(0).values / 8
    return table.to(source.truth.device), (7 - ramp(source)) * 6


def intervals_around(source: Source) -> Intervals:
    assert source.pred is not None
    return Intervals(source.pred, source.upper, source.scale, ramp(source) / 4, ramp(source) / 2)


def _source(
    shape: tuple[int, int], dtype: torch.dtype, score: ScoreKind, device: torch.device
) -> Source:
    generator = torch.Generator().manual_seed(shape[0])
    values = torch.randn(5, *shape, generator=generator, device="cpu")
    truth, pred, upper, scale, luck = values.to(device, dtype)
    truth[luck > 2] = torch.nan
    pred[luck < -3] = torch.inf
    if shape[1] == 128:
        return Source(score, truth, pred)
    return Source(
        score, truth, pred, upper if score == ScoreKind.INTERVAL else None, scale.abs(), luck < 2.5
    )
