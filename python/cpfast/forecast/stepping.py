"""The autoregressive loop that every rollout, forecast and training run goes through."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cpfast.arrays.devices import on_huge_pages
from cpfast.forecast.conventions.keywords import geometry
from cpfast.forecast.conventions.patterns import space_names, suggest
from cpfast.forecast.conventions.wrapping import Wrapped, window_of
from cpfast.forecast.fast.capture.lowering import Lowering
from cpfast.forecast.fast.plan import Plan
from cpfast.forecast.masks import Masks

Model = Callable[..., Tensor]


@dataclass(frozen=True)
class Batch:
    """Histories `[rows, time, channel, *space]`, and static fields with one entry a row."""

    history: Tensor
    static: Mapping[str, Tensor] = field(default_factory=dict)
    copies: int = 1
    """How many times the whole batch is rolled out, one copy after another."""
    keys: Tensor | None = None
    """What decides the dropout masks of each row of each copy."""

    def repeated(self) -> "Batch":
        """The same rollouts with a row for each."""
        if self.copies == 1:
            return self
        static = {name: torch.cat([value] * self.copies) for name, value in self.static.items()}
        return replace(
            self, history=torch.cat([self.history] * self.copies), static=static, copies=1
        )


@dataclass(frozen=True)
class Stepper:
    """A model that is ready to run, with the device and float type of its input."""

    model: Model
    device: torch.device
    dtype: torch.dtype
    adapt: Model | None = None
    masks: Masks | None = None
    plan: Plan | None = None
    steady: bool = False
    """Whether the history is one input, and the one frame that follows may have any shape."""
    lowering: Lowering | None = None
    """What gives parts of the model to the kernels, if `adapt` captures it."""
    unroll_fastest: Callable[["Stepper", Batch, int], Tensor] | None = None
    """Unrolls by the stepper that it is given or by the model as it is, whichever is faster."""

    def unroll(self, batch: Batch, steps: int) -> Tensor:
        """Predict `[rows, steps, channel, *space]`, feeding each frame back in."""
        if self.unroll_fastest is not None:
            return self.unroll_fastest(replace(self, unroll_fastest=None), batch, steps)
        keys = None if batch.keys is None else batch.keys.to(self.device)
        if self.plan is not None:
            history = batch.history.to(self.device, self.dtype)
            return self.plan.unroll(history, steps, keys, batch.copies)
        batch = batch.repeated()
        frames = list(batch.history.to(self.device, self.dtype).unbind(1))
        once = geometry(batch.static)
        static = {k: self._place(v[:1] if k in once else v) for k, v in batch.static.items()}
        window, calls, result = len(frames), 0, None
        with window_of(None if self.steady else (window, batch.history.shape[2])):
            while (done := len(frames) - window) < steps:
                if self.masks is not None:
                    self.masks.start(keys, calls)
                # Both copies matter: a model may overwrite its input, or reuse its output's memory.
                output = self._step(torch.cat(frames[-window:], dim=1), static)
                new = self._as_frames(output, frames[-1].shape)[:, : steps - done]
                if torch.is_grad_enabled():  # Writing into one tensor would slow the backward pass.
                    own = frames[0].new_empty(new.shape)
                else:
                    if result is None:
                        result = on_huge_pages(frames[0].new_empty(len(new), steps, *new.shape[2:]))
                    own = result[:, done : done + new.shape[1]]
                frames += own.copy_(new).unbind(1)
                calls += 1
        return torch.stack(frames[window:], dim=1) if result is None else result

    def _step(self, window: Tensor, static: Mapping[str, Tensor]) -> Tensor:
        try:
            with (self.masks and self.masks.calls) or nullcontext():
                if self.adapt is None:
                    return self.model(window, **static)
                return self.adapt(self.model, window, **static)
        except RuntimeError as error:
            if not isinstance(self.model, Wrapped):
                error.add_note(self._describe_input(window))
            raise

    def _describe_input(self, window: Tensor) -> str:
        shape, space = tuple(window.shape), " ".join(space_names(window.ndim - 2))
        if self.steady:
            return f"the model got shape {shape}, in one pass with no steps."
        return (
            f"the model got [batch, time * channel, *space] = {shape}. If it takes "
            f"another layout, say which, as in wrap(model, input='b {space} (t c)')."
        )

    def _place(self, value: Tensor) -> Tensor:
        # Labels and masks keep their types.
        dtype = self.dtype if value.is_floating_point() else value.dtype
        return value.to(self.device, dtype, copy=True)

    def _as_frames(self, output: object, frame: torch.Size) -> Tensor:
        """A step's output as `[rows, frames, channel, *space]`."""
        if not isinstance(output, Tensor) or output.is_complex():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(
                f"the model returned a {found}. It must return one real tensor; "
                "pick that out with wrap(model, decode=...)."
            )
        if output.shape == frame or (self.steady and output.shape[:1] == frame[:1]):
            return output[:, None]
        if output.numel() and output.shape[:1] + output.shape[2:] == frame:
            return output
        returned = f"the model returned shape {tuple(output.shape)} for a batch of {frame[0]}"
        if self.steady:
            raise ValueError(f"{returned}. Its first axis must be the batch.")
        fitting = suggest(output.shape, frame)
        raise ValueError(
            f"{returned}. It must return the next frame, [batch, channel, *space] = "
            f"{tuple(frame)}, or several as [batch, time, channel, *space]. "
            + (f"Try wrap(model, output={fitting!r})." if fitting else "Reshape it with wrap.")
        )
