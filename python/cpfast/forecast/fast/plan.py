"""The inference plan: a Fourier operator's rollout as fused layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from cpfast.forecast.fast.timing import Timer
from cpfast.forecast.masks import first_draw
from cpfast.forecast.normalised import Normalised
from cpfast.kernels import backends
from cpfast.kernels.layout import Workspace, resized
from cpfast.kernels.operations.pointwise import Stage, is_fused
from cpfast.kernels.operations.spectral import Spectral

# torch's operations each make a field of their own, where the kernels work in place.
_TORCH_FIELDS = 8
# Beside the kernels' own, cuFFT has a copy of the spectrum, a workspace and two results.
_CUFFT_FIELDS = 5


class UnplannedError(Exception):
    """Says why a model has to run as it is."""


@dataclass(frozen=True)
class Block:
    """A spectral convolution, after a tanh if asked, and the pointwise chain that follows it."""

    spectral: Spectral
    stages: Sequence[Stage]
    tanh: bool


@dataclass(frozen=True)
class Plan:
    """One model's weights, laid out for one grid."""

    space: tuple[int, ...]
    margins: tuple[int, ...]
    """The zeros on both sides of each axis, between the lifting and the projection."""
    grid: Tensor
    """[points, channels] that follow the frames in the lifting's input."""
    lifting: Sequence[Stage]
    blocks: Sequence[Block]
    projection: Sequence[Stage]
    timer: Timer
    normalised: Normalised | None = None
    outputs: int | None = None
    """The channels of a steady operator's output, which need not be those of its input."""
    workspace: Workspace = field(default_factory=Workspace)
    _turned: dict[int, list[Stage]] = field(default_factory=dict)

    @cached_property
    def draws(self) -> int:
        """The uses of dropout in a step."""
        return sum(stage.rate > 0 for block in self.blocks for stage in block.stages)

    def bytes_per_row(self, history: Tensor, steps: int) -> int:
        """The memory that each row of a batch adds to a rollout."""
        device, width = self.grid.device, self.lifting[-1].width
        chains = [(len(self.lifting[0].weight), self.lifting), (width, self.projection)]
        chains += [(width, block.stages) for block in self.blocks]
        if all(is_fused(device, *chain) for chain in chains):
            # Two fields and a spectrum, and the copies that padding and tanh make.
            fields = 3 + 2 * any(self.margins) + self.blocks[0].tanh
            values = (fields + _CUFFT_FIELDS * backends.runs_cuda(device)) * width
        else:
            values = _TORCH_FIELDS * max(s.width for s in [*self.lifting, *self.projection])
        _, time, channels = history.shape[:3]
        values += (time + 2 * steps) * channels + self.projection[-1].width
        return 4 * values * math.prod(self._padded_space)

    def unroll(
        self,
        history: Tensor,
        steps: int,
        keys: Tensor | None = None,
        copies: int = 1,
        draw: int = 0,
    ) -> Tensor:
        """Predict `[copies * rows, steps, channel, *space]`, with one of `keys` for each.

        `draw` numbers the first use of dropout.
        """
        rows, time, channels = history.shape[:3]
        window = self._take("window", copies * rows, len(self.grid), len(self.lifting[0].weight))
        window[..., time * channels :] = self.grid
        slots = window[..., : time * channels].unflatten(2, (time, channels)).permute(0, 2, 3, 1)
        slots.unflatten(0, (copies, rows)).copy_(self._standardised(history).flatten(3))
        frames = history.new_empty(copies * rows, steps, self.outputs or channels, *self.space)
        last = history[:, -1] if copies == 1 else torch.cat([history[:, -1]] * copies)
        for step in range(steps):
            # Copies are equal until their first dropout.
            shared = copies if step == 0 else 1
            lifted = self._lift(window[: len(window) // shared], step % time * channels)
            output = self._after_lifting(lifted, shared, keys, draw + first_draw(step))
            frame = output[..., : frames.shape[2]].mT.unflatten(2, self.space)
            if self.normalised is not None:
                frame = last + self.normalised.change * frame
            frames[:, step] = frame
            if step + 1 < steps:
                last = frames[:, step]
                slots[:, step % time] = self._standardised(last).flatten(2)
        return frames

    def _lift(self, window: Tensor, turn: int) -> Tensor:
        # Each frame replaces the oldest, so the weights turn and the window never moves.
        if turn not in self._turned:
            first, *others = self.lifting
            frames, grid = first.weight.tensor_split([len(first.weight) - self.grid.shape[1]])
            weight = torch.cat([*frames.tensor_split([len(frames) - turn])[::-1], grid])
            self._turned[turn] = [replace(first, weight=weight), *others]
        result = self._take("field 1", *window.shape[:2], self.lifting[-1].width)
        return self._pad(self.timer.pointwise(window, window, self._turned[turn], result), 1)

    def _after_lifting(self, x: Tensor, copies: int, keys: Tensor | None, draw: int) -> Tensor:
        for index, block in enumerate(self.blocks):
            result = self._take(f"field {index % 2}", *x.shape)
            value = block.spectral(x.tanh() if block.tanh else x, result, self.workspace)
            if index == 0 and copies > 1:
                x, value = (
                    self._repeat("field 1", x, copies),
                    self._repeat("field 0", value, copies),
                )
            x = self.timer.pointwise(x, value, block.stages, value, keys, draw)
        x = self._pad(x, -1)
        result = self._take("output", *x.shape[:2], self.projection[-1].width)
        return self.timer.pointwise(x, x, self.projection, result)

    def _repeat(self, name: str, values: Tensor, copies: int) -> Tensor:
        result = self._take(name, copies * len(values), *values.shape[1:])
        by_copy = result.unflatten(0, (copies, -1))
        by_copy[int(result.data_ptr() == values.data_ptr()) :] = values
        return result

    def _pad(self, x: Tensor, sign: int) -> Tensor:
        """Add the margins, or with a `sign` of -1 cut them off."""
        if not any(self.margins):
            return x
        sides = [sign * margin for margin in reversed(self.margins) for _ in range(2)]
        return resized(x, self.space if sign > 0 else self._padded_space, sides)

    @property
    def _padded_space(self) -> list[int]:
        return [size + 2 * margin for size, margin in zip(self.space, self.margins, strict=True)]

    def _standardised(self, frames: Tensor) -> Tensor:
        if self.normalised is None:
            return frames
        return (frames - self.normalised.mean) / self.normalised.std

    def _take(self, name: str, *shape: int) -> Tensor:
        return self.workspace.field(name, self.grid.device, *shape)
