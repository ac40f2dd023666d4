"""One epoch of training: the schedule, the windows, the loss and the updates."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast.dropout import dropout_rates
from cpfast.forecast.model_state import copy_to, dtype_of, evaluating
from cpfast.forecast.normalised import Normalised, channel_statistics
from cpfast.forecast.randomness import Draws, Stream, draws_of, seeded
from cpfast.forecast.stepping import Batch, Stepper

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


class Trainer:
    """A model on `device` that nobody else has, and the optimizer that fits it to the data."""

    def __init__(
        self, model: nn.Module, trajectories: Tensor, settings: Settings, device: torch.device
    ) -> None:
        self._trajectories, self._settings = trajectories, settings
        dtype = dtype_of(model) or torch.float32
        mean, self._std, change = (s.to(device, dtype) for s in channel_statistics(trajectories))
        self.model = model
        if settings.normalise:
            self.model = Normalised(self.model, mean, self._std, change)
        self.model.train()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), weight_decay=settings.weight_decay
        )
        self._stepper = Stepper(self.model, device, dtype)
        self._draws = self._find_draws()

    def snapshot(self) -> nn.Module:
        """A copy of the model as it is now, in eval mode."""
        return copy_to(self.model, self._stepper.device).eval()

    def train(self, epoch: int) -> float:
        """Run an epoch, counted from 0, and return its mean loss."""
        settings, n = self._settings, len(self._trajectories)
        # Each epoch has its own stream, so a checkpoint needs no generator state.
        stream, device = Stream(settings.seed, epoch), self._stepper.device
        order: dict[str, Any] = {"generator": stream.generator(), "device": "cpu"}
        samples = torch.randperm(n * settings.windows, **order) % n
        starts = torch.randint(self._starts(self._trajectories), samples.shape, **order)
        # Private draws cost a little on every operator, and the updates make none.
        private = self._draws is Draws.PRIVATE
        with stream.drawing(Draws.NONE if private else self._draws, device), torch.enable_grad():
            batches = torch.stack([samples, starts], dim=1).split(settings.batch_size)
            total = 0.0
            for done, batch in enumerate(batches):
                with stream.drawing(self._draws, device) if private else nullcontext():
                    loss = self._loss(self._trajectories, batch)
                self._update(loss, settings.learning_rate(epoch, done / len(batches)), epoch)
                total += loss.item() * len(batch)
        return total / len(samples)

    def validate(self, trajectories: Tensor) -> float:
        """The mean loss on one fixed window of each trajectory, their starts spread over time."""
        samples = torch.arange(len(trajectories), device="cpu")
        starts = samples * self._starts(trajectories) // len(samples)
        batches = torch.stack([samples, starts], dim=1).split(self._settings.batch_size)
        device, seed = self._stepper.device, self._settings.seed
        with torch.no_grad(), evaluating(self.model), seeded(self._draws, device, seed):
            return sum(self._loss(trajectories, b).item() * len(b) for b in batches) / len(samples)

    def _find_draws(self) -> Draws:
        dropout = any(getattr(layer, name) > 0 for layer, name in dropout_rates(self.model))
        draws = draws_of(self.model, dropout=dropout)
        if draws is Draws.PRIVATE:
            # The trial runs on a copy, because a step in training mode moves running statistics.
            trial = replace(self._stepper, model=copy_to(self.model, self._stepper.device))
            watch, rows = Stream(0), self._settings.batch_size
            frames = self._trajectories[:, : self._settings.history]
            with watch.drawing(draws), torch.enable_grad():
                pred = trial.unroll(Batch(frames[[0, -1][:rows]]), 1)
                forward_draws = watch.served
                pred.sum().backward()
            # Activation checkpointing draws again in the backward pass, from the global generators.
            if watch.served > forward_draws:
                return Draws.GLOBAL
        return draws

    def _starts(self, trajectories: Tensor) -> int:
        return trajectories.shape[1] - self._settings.history - self._settings.steps + 1

    def _loss(self, trajectories: Tensor, batch: Tensor) -> Tensor:
        """Each window's RMS error in units of the channels' std, averaged over (sample, start)."""
        history, steps = self._settings.history, self._settings.steps
        times = batch[:, 1:] + torch.arange(history + steps, device="cpu")
        frames = trajectories[batch[:, :1], times]
        frames = frames.to(self._stepper.device, self._stepper.dtype)
        torch.clear_autocast_cache()  # A caller's autocast would reuse its copies of old weights.
        pred = self._stepper.unroll(Batch(frames[:, :history]), steps)
        error = ((pred - frames[:, history:]) / self._std).flatten(1)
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
