"""The wrapper that lets a model see and predict values of order one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast import neuraloperator
from cpfast.forecast.conventions import keywords
from cpfast.forecast.float_types import Shell, narrowed_for, widened

_CHUNK_VALUES = 2**22


class Normalised(Shell):
    """A model in the data's units, around one that maps standardised frames to a scaled change.

    The next frame is the last frame plus `change` times the inner model's output, so an untrained
    model starts near persistence. `mean`, `std` and `change` have one entry a channel. One that
    is not fed back has no last frame, and is predicted in standard deviations from its mean.
    """

    mean: Tensor
    std: Tensor
    change: Tensor

    def __init__(self, model: nn.Module, mean: Tensor, std: Tensor, change: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)
        self.register_buffer("change", change)
        self.register_state_dict_post_hook(neuraloperator.strip_metadata)

    def forward(self, window: Tensor, **fields: Any) -> Any:
        fed: Any = slice(None) if self.feedback is None else [*self.feedback]
        frames = window.unflatten(1, (-1, len(self.mean[fed])))
        standard = ((frames - self.mean[fed]) / self.std[fed]).flatten(1, 2)
        standard, fields = narrowed_for(self.model, (standard, fields))
        output = keywords.call(self.model, standard, **fields)
        if "state" not in fields:
            return self._next(frames, widened(output))
        output, state = keywords.output_and_state(output)
        return self._next(frames, widened(output)), state

    def _next(self, frames: Tensor, output: Any) -> Any:
        start, scale = frames[:, -1], self.change
        if self.feedback is not None:
            fed = [*self.feedback]
            start, scale = (
                self.mean.expand(len(start), -1, *start.shape[2:]).clone(),
                self.std.clone(),
            )
            start[:, fed], scale[fed] = frames[:, -1], self.change[fed]
        if isinstance(output, Tensor) and output.ndim == frames.ndim:
            start = start[:, None].expand(-1, output.shape[1], *start.shape[1:])  # Several frames.
        if not isinstance(output, Tensor) or output.shape != start.shape:
            return output  # The sum would broadcast, and hide the fault from the rollout's check.
        return start + scale * output


def channel_statistics(trajectories: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, std and RMS change a frame, as float64 `[channel, 1, ...]`."""

    def average(quantity: Callable[[Tensor], Tensor]) -> Tensor:
        axes = [0, 1, *range(3, trajectories.ndim)]
        parts = [quantity(c.cpu().double()).mean(axes) * len(c) for c in chunks(trajectories)]
        return (torch.stack(parts).sum(0) / len(trajectories)).view(-1, *[1] * (len(axes) - 2))

    mean = average(lambda values: values)
    std = average(lambda values: (values - mean).square()).sqrt()
    change = average(lambda values: values.diff(dim=1).square()).sqrt()
    # A constant channel has nothing to divide by; its std is 0 but for the rounding of its mean.
    constant = std <= 1e-12 * mean.abs()
    return mean, std.masked_fill(constant, 1.0), change


def chunks(trajectories: Tensor) -> Iterator[Tensor]:
    """The trajectories a few at a time, so that a converted copy stays small."""
    return iter(trajectories.split(max(1, _CHUNK_VALUES // trajectories[0].numel())))
