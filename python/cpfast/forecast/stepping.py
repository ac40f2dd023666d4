"""The autoregressive loop that every rollout, forecast and training run goes through."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cpfast.arrays.devices import on_huge_pages
from cpfast.forecast.batch import Batch as Batch
from cpfast.forecast.conventions.feedback import check_fed_back, fed_back_from
from cpfast.forecast.conventions.foreign import refuse_foreign_output, refuse_if_foreign
from cpfast.forecast.conventions.keywords import geometry, output_and_state
from cpfast.forecast.conventions.patterns import space_names, suggest
from cpfast.forecast.conventions.wrapping import Window, Wrapped, window_of
from cpfast.forecast.fast.capture.lowering import Lowering
from cpfast.forecast.fast.plan import Plan
from cpfast.forecast.float_types import at_least_float32
from cpfast.forecast.hidden_state import HiddenState
from cpfast.forecast.masks import Masks
from cpfast.forecast.trees import map_leaves

Model = Callable[..., Any]


@dataclass(frozen=True)
class Stepper:
    """A model that is ready to run, with the device and float type of its network."""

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
    feedback: tuple[int, ...] | None = None
    """The channels of a predicted frame that the model takes, if not all."""
    takes_float32: bool = False
    """Whether code around the network casts for it, if that is in half precision."""
    hidden: HiddenState | None = None
    """What is put back after each batch."""

    def unroll(self, batch: Batch, steps: int) -> Tensor:
        """Predict `[rows, steps, channel, *space]`, feeding each frame back in."""
        if self.hidden is not None:
            try:
                return replace(self, hidden=None).unroll(batch, steps)
            finally:
                self.hidden.restore()
        if self.unroll_fastest is not None:
            return self.unroll_fastest(replace(self, unroll_fastest=None), batch, steps)
        keys = None if batch.keys is None else batch.keys.to(self.device)
        if self.plan is not None:
            history = batch.history.to(self.device, self.dtype)
            return self.plan.unroll(history, steps, keys, batch.copies)
        batch = batch.repeated()
        feedback = None if self.steady else self.feedback
        history = fed_back_from(batch.history, feedback)
        frames = list(history.to(self.device, at_least_float32(self.dtype)).unbind(1))
        once = geometry(batch.static)
        static = {k: self._place(v[:1] if k in once else v) for k, v in batch.static.items()}
        state = {} if batch.state is None else {"state": map_leaves(self._place, batch.state)}
        time, calls, done, result = len(frames), 0, 0, None
        parts: list[Tensor] = []
        with window_of(None if self.steady else Window(time, history.shape[2], feedback)):
            while done < steps:
                if self.masks is not None:
                    self.masks.start(keys, calls)
                forcing = {name: self._place(read(done)) for name, read in batch.forcing.items()}
                # Both copies matter: a model may overwrite its input, or reuse its output's memory.
                window = torch.cat(frames, dim=1).to(self._input_dtype)
                output = self._step(window, static | forcing | state)
                if state:
                    output, state["state"] = output_and_state(output)
                new = self._as_frames(output, frames[-1].shape)[:, : steps - done]
                if torch.is_grad_enabled():  # Writing into one tensor would slow the backward pass.
                    parts.append(own := frames[0].new_empty(new.shape))
                else:
                    if result is None:
                        result = on_huge_pages(frames[0].new_empty(len(new), steps, *new.shape[2:]))
                    own = result[:, done : done + new.shape[1]]
                own = own.copy_(new)
                fed = own if feedback is None else own[:, :, feedback]
                frames = [*frames, *fed.unbind(1)][-time:]
                calls, done = calls + 1, done + new.shape[1]
        return torch.cat(parts, dim=1) if result is None else result

    @property
    def _input_dtype(self) -> torch.dtype:
        return at_least_float32(self.dtype) if self.takes_float32 else self.dtype

    def _step(self, window: Tensor, fields: Mapping[str, Any]) -> Any:
        try:
            with (self.masks and self.masks.calls) or nullcontext():
                if self.adapt is None:
                    return self.model(window, **fields)
                return self.adapt(self.model, window, **fields)
        except Exception as error:
            refuse_if_foreign(self.model, error)
            if isinstance(error, RuntimeError) and not isinstance(self.model, Wrapped):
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
        dtype = self._input_dtype if value.is_floating_point() else value.dtype
        return value.to(self.device, dtype, copy=True)

    def _as_frames(self, output: object, frame: torch.Size) -> Tensor:
        """A step's output as `[rows, frames, channel, *space]`."""
        if not isinstance(output, Tensor) or output.is_complex():
            refuse_foreign_output(output)
            kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(
                f"the model returned a {kind}. It must return one real tensor; "
                "pick that out with wrap(model, decode=...), or pass state= if it returns one."
            )
        if self.steady and output.shape[:1] == frame[:1]:
            return output[:, None]
        frames = output[:, None] if output.ndim == len(frame) else output
        found = frames.shape[:1] + frames.shape[2:]
        same_grid = frames.ndim > 2 and (found[0], found[2:]) == (frame[0], frame[2:])
        if same_grid and output.numel() and (self.feedback or found[1] == frame[1]):
            check_fed_back(self.feedback, found[1])
            return frames
        returned = f"the model returned shape {tuple(output.shape)} for a batch of {frame[0]}"
        if self.steady:
            raise ValueError(f"{returned}. Its first axis must be the batch.")
        fitting = suggest(output.shape, frame)
        raise ValueError(
            f"{returned}. It must return the next frame, [batch, channel, *space] = "
            f"{tuple(frame)}, or several as [batch, time, channel, *space]. "
            + (f"Try wrap(model, output={fitting!r})." if fitting else "Reshape it with wrap.")
            + (
                " If some channels are not fed back, name the others as feedback=."
                if same_grid
                else ""
            )
        )
