"""One epoch of training: the schedule, the windows, the loss and the updates."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast.batch import Batch, Series, entries, state_of
from cpfast.forecast.conventions import keywords
from cpfast.forecast.dropout import dropout_rates
from cpfast.forecast.float_types import at_least_float32, is_shell
from cpfast.forecast.hidden_state import HiddenState
from cpfast.forecast.model_state import copy_to, dtype_of, evaluating
from cpfast.forecast.normalised import Normalised, channel_statistics
from cpfast.forecast.randomness import Draws, Stream, draws_of, seeded
from cpfast.forecast.stepping import Stepper

_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Settings:
    """The checked arguments of `train_snapshots` that decide its result."""

    history: int
    steps: int
    windows: int
    cycles: int
    epochs_per_cycle: int
    batch_size: int
    max_learning_rate: float
    min_learning_rate: float
    weight_decay: float
    normalise: bool
    seed: int

    def learning_rate(self, epoch: int, share: float = 0.0) -> float:
        """The rate once `share` of an epoch, counted from 0, is done."""
        phase = (epoch % self.epochs_per_cycle + share) / self.epochs_per_cycle
        span = self.max_learning_rate - self.min_learning_rate
        return self.min_learning_rate + span * (1 + math.cos(math.pi * phase)) / 2


@dataclass(frozen=True)
class Examples:
    """Trajectories, with a forcing for each frame after the first history, and a first state."""

    frames: Tensor
    forcing: Mapping[str, Series]
    state: Any

    @property
    def names(self) -> list[str]:
        """The keywords that the model is given."""
        return [*self.forcing, *(() if self.state is None else ["state"])]


class Trainer:
    """A model on `device` that nobody else has, and the optimizer that fits it to the data."""

    def __init__(
        self,
        model: nn.Module,
        examples: Examples,
        settings: Settings,
        device: torch.device,
        feedback: tuple[int, ...] | None,
    ) -> None:
        self._examples, self._settings = examples, settings
        dtype = dtype_of(model) or torch.float32
        statistics = channel_statistics(examples.frames)
        mean, self._std, change = (s.to(device, at_least_float32(dtype)) for s in statistics)
        self.model = model
        if settings.normalise:
            self.model = Normalised(self.model, mean, self._std, change)
            self.model.feedback = feedback
        self.model.train()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), weight_decay=settings.weight_decay
        )
        self._stepper = Stepper(
            self.model,
            device,
            dtype,
            keywords.call if keywords.leads_with(self.model, examples.names) else None,
            feedback=feedback,
            takes_float32=is_shell(self.model),
        )
        self._resets = self._find_resets()
        self._draws = self._find_draws()

    def snapshot(self) -> nn.Module:
        """A copy of the model as it is now, in eval mode."""
        return copy_to(self.model, self._stepper.device).eval()

    def train(self, epoch: int) -> float:
        """Run an epoch, counted from 0, and return its mean loss."""
        settings, n = self._settings, len(self._examples.frames)
        # Each epoch has its own stream, so a checkpoint needs no generator state.
        stream, device = Stream(settings.seed, epoch), self._stepper.device
        order: dict[str, Any] = {"generator": stream.generator(), "device": "cpu"}
        samples = torch.randperm(n * settings.windows, **order) % n
        starts = torch.randint(self._starts(self._examples), samples.shape, **order)
        # Private draws cost a little on every operator, and the updates make none.
        private = self._draws is Draws.PRIVATE
        with stream.drawing(Draws.NONE if private else self._draws, device), torch.enable_grad():
            batches = torch.stack([samples, starts], dim=1).split(settings.batch_size)
            total = 0.0
            for done, batch in enumerate(batches):
                with stream.drawing(self._draws, device) if private else nullcontext():
                    loss = self._loss(self._examples, batch)
                self._update(loss, settings.learning_rate(epoch, done / len(batches)), epoch)
                self._reset()
                total += loss.item() * len(batch)
        return total / len(samples)

    def validate(self, examples: Examples) -> float:
        """The mean loss on one fixed window of each trajectory, their starts spread over time."""
        samples = torch.arange(len(examples.frames), device="cpu")
        starts = samples * self._starts(examples) // len(samples)
        device, seed, total = self._stepper.device, self._settings.seed, 0.0
        with torch.no_grad(), evaluating(self.model), seeded(self._draws, device, seed):
            for batch in torch.stack([samples, starts], dim=1).split(self._settings.batch_size):
                total += self._loss(examples, batch).item() * len(batch)
                self._reset()
        return total / len(samples)

    def _find_resets(self) -> list[Callable[[], object]]:
        """What a step changes even in eval mode is hidden state, and no statistic to be learnt."""
        with torch.no_grad(), evaluating(self.model):
            if (hidden := HiddenState.of(self.model)) is None:
                return []
            with seeded(draws_of(self.model, dropout=False), self._stepper.device, 0):
                self._stepper.unroll(self._trial(), 1)
            changes = [*hidden.changes()]
            resets = [change.undo for change in changes if not isinstance(change.was, nn.Parameter)]
            for reset in resets:
                reset()
        return resets

    def _reset(self) -> None:
        for reset in self._resets:
            reset()

    def _trial(self) -> Batch:
        windows = [[0, 0], [len(self._examples.frames) - 1, 0]][: self._settings.batch_size]
        return self._windows(self._examples, torch.tensor(windows, device="cpu"))[0]

    def _find_draws(self) -> Draws:
        dropout = any(getattr(layer, name) > 0 for layer, name in dropout_rates(self.model))
        draws = draws_of(self.model, dropout=dropout)
        if draws is Draws.PRIVATE:
            # The trial runs on a copy, because a step in training mode moves running statistics.
            trial = replace(self._stepper, model=copy_to(self.model, self._stepper.device))
            watch = Stream(0)
            with watch.drawing(draws), torch.enable_grad():
                pred = trial.unroll(self._trial(), 1)
                forward_draws = watch.served
                pred.sum().backward()
            # Activation checkpointing draws again in the backward pass, from the global generators.
            if watch.served > forward_draws:
                return Draws.GLOBAL
        return draws

    def _starts(self, examples: Examples) -> int:
        return examples.frames.shape[1] - self._settings.history - self._settings.steps + 1

    def _windows(self, examples: Examples, batch: Tensor) -> tuple[Batch, Tensor]:
        """The inputs and the truths of each (sample, start)."""
        history, steps, stepper = self._settings.history, self._settings.steps, self._stepper
        times = batch[:, 1:] + torch.arange(history + steps, device="cpu")
        frames = examples.frames[batch[:, :1], times]
        frames = frames.to(stepper.device, at_least_float32(stepper.dtype))
        inputs = Batch(
            frames[:, :history, stepper.feedback or slice(None)],
            forcing={
                name: partial(_forcing_of, series, batch.tolist())
                for name, series in examples.forcing.items()
            },
            state=state_of(examples.state, batch[:, 0], len(batch)),
        )
        return inputs, frames[:, history:]

    def _loss(self, examples: Examples, batch: Tensor) -> Tensor:
        """Each window's RMS error in units of the channels' std, averaged over (sample, start)."""
        inputs, truth = self._windows(examples, batch)
        torch.clear_autocast_cache()  # A caller's autocast would reuse its copies of old weights.
        pred = self._stepper.unroll(inputs, self._settings.steps)
        if pred.shape != truth.shape:
            raise ValueError(
                f"the model predicts {pred.shape[2]} channels, but the trajectories have "
                f"{truth.shape[2]}. They must hold its diagnostics too."
            )
        error = ((pred - truth) / self._std).flatten(1)
        return torch.linalg.vector_norm(error, dim=1).mean() / math.sqrt(error.shape[1])

    def _update(self, loss: Tensor, rate: float, epoch: int) -> None:
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
        if not (norm + loss).isfinite():
            raise FloatingPointError(
                f"training diverged in epoch {epoch + 1}, with loss "
                f"{loss.item():g} at learning rate {rate:g}. Lower max_learning_rate or steps."
            )
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()


def _forcing_of(series: Series, windows: list[list[int]], step: int) -> Tensor:
    blocks = ((slice(i, i + 1), slice(start + step, start + step + 1)) for i, start in windows)
    return torch.cat([entries(series, *block)[:, 0] for block in blocks])
