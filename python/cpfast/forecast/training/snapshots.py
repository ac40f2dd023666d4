"""Snapshot training: cosine cycles of the learning rate, and a model from the end of each."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.arguments import as_count
from cpfast.arrays.convert import Data
from cpfast.errors import public
from cpfast.forecast.arguments import (
    Device,
    as_device,
    as_frames,
    as_number,
    as_size,
    check_fits,
    check_same_order,
)
from cpfast.forecast.batch import as_forcing, as_state, entries, for_steps
from cpfast.forecast.conventions.feedback import Channels, check_fed_back, feedback_of
from cpfast.forecast.conventions.wrapping import check_takes
from cpfast.forecast.model_lock import holding
from cpfast.forecast.model_state import copy_to, device_of, weights
from cpfast.forecast.normalised import chunks
from cpfast.forecast.training.checkpoint import Checkpoint, describe_model, digest
from cpfast.forecast.training.epochs import Examples, Settings, Trainer
from cpfast.forecast.trees import leaves
from cpfast.progress import progress_bar
from cpfast.storage.files import PathLike
from cpfast.torch_private import modules_of, tensors_of


@dataclass(frozen=True)
class Epoch:
    """A finished epoch of `train_snapshots`.

    Attributes:
        number: Its place in the run, counted from 1.
        loss: The training loss.
        validation_loss: The same loss on the validation trajectories, or None without any.
        learning_rate: That of its first update.
        snapshot: Whether it ended with a snapshot.

    Examples:
        >>> model, data = torch.nn.Conv1d(1, 1, 1), torch.rand(4, 2, 1, 8)
        >>> training = cpfast.train_snapshots(model, data, history=1, cycles=1, epochs_per_cycle=2)
        >>> [(epoch.number, epoch.snapshot) for epoch in training.epochs]
        [(1, False), (2, True)]
    """

    number: int
    loss: float
    validation_loss: float | None
    learning_rate: float
    snapshot: bool


@dataclass(frozen=True)
class Training:
    """The result of `train_snapshots`.

    Attributes:
        snapshots: The model at the end of each cycle, oldest first and in eval mode. A snapshot
            works in the data's units. With `normalise` it wraps the trained module, which is its
            `.model`, so roll out the snapshot itself.
        epochs: Every epoch of the run.

    Examples:
        >>> model, data = torch.nn.Conv1d(1, 1, 1), torch.rand(4, 2, 1, 8)
        >>> training = cpfast.train_snapshots(model, data, history=1, cycles=2, epochs_per_cycle=1)
        >>> cpfast.ensemble(training.snapshots, data[:, :1], steps=3)
        Forecast(mean and std of 2 members, shape (4, 3, 1, 8))
    """

    snapshots: list[nn.Module] = field(repr=False)
    epochs: list[Epoch] = field(repr=False)

    def __repr__(self) -> str:
        return f"Training({len(self.snapshots)} snapshots from {len(self.epochs)} epochs)"


@public
@torch.inference_mode(False)  # That mode records no gradients, whatever is asked within it.
def train_snapshots(
    model: nn.Module,
    trajectories: Data,
    *,
    history: int,
    validation: Data | None = None,
    forcing: Mapping[str, Any] | None = None,
    state: Any = None,
    feedback: Channels | None = None,
    validation_forcing: Mapping[str, Any] | None = None,
    validation_state: Any = None,
    steps: int | None = None,
    windows: int = 1,
    cycles: int = 6,
    epochs_per_cycle: int = 100,
    batch_size: int = 20,
    max_learning_rate: float = 0.01,
    min_learning_rate: float = 0.0001,
    weight_decay: float = 0.0001,
    normalise: bool = True,
    seed: int = 0,
    device: Device | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = False,
    callback: Callable[[Epoch], object] | None = None,
) -> Training:
    """Train a copy of a model, and keep a snapshot of it at the end of each cycle.

    In a cycle of T updates, update t = 0, ..., T − 1 of AdamW has the learning rate
    min + (max − min) (1 + cos(π t / T)) / 2. The loss is the RMS error of a rollout, in units of
    each channel's std. Gradients flow through every step, and are clipped to norm 1. The caller's
    model and random state are untouched.

    On the same CPU and number of threads, a resumed run equals an unbroken one bit for bit. A run
    may move to another device.

    Args:
        model: A torch module that `rollout` can run.
        trajectories: `[n, time, channel, *space]`, all finite.
        history: How many frames the model sees. It takes `history * channel` input channels.
        validation: Trajectories on which the same loss is reported after each epoch, with one
            fixed window from each.
        forcing: Arrays `[n or 1, time, ...]`, whose entry t goes by keyword to the call that
            predicts frame t. Those of the first `history` frames may be left out. They may be on
            disk, and are not normalised.
        state: The hidden state that each window starts from, as for `rollout`. A model that keeps
            its own starts each batch from the one that it was given with.
        feedback: The channels that the model takes, if the trajectories also hold diagnostics.
        validation_forcing: The forcing of `validation`, unless all samples share `forcing`.
        validation_state: Its first state, unless all samples share `state`.
        steps: How many frames to unroll in the loss; by default all that follow the history. With
            fewer, each window starts at a random time.
        windows: How many windows are drawn from each trajectory in an epoch.
        cycles: The number of snapshots.
        epochs_per_cycle: The epochs from one snapshot to the next.
        batch_size: The windows in one update.
        max_learning_rate: The learning rate at the start of a cycle.
        min_learning_rate: The rate that it falls toward.
        weight_decay: That of AdamW.
        normalise: Whether the model sees standardised frames and predicts the scaled change of
            the last one. The snapshots work in the data's units either way.
        seed: Decides the order, the windows and the dropout masks.
        device: Where to train, and where the snapshots lie; by default the model's. Trajectories
            go there a batch at a time.
        checkpoint: An HDF5 file that is replaced after each epoch, with a file beside it for each
            snapshot. The same call resumes from it; other data, settings or weights are refused.
        progress: Whether to show a progress bar.
        callback: Called with each new `Epoch`, once it is saved.

    Returns:
        The snapshots, and a record of each epoch.

    Raises:
        FloatingPointError: If the loss is not finite.

    Examples:
        >>> model, data = torch.nn.Conv1d(2, 1, 1), torch.rand(4, 3, 1, 8)
        >>> training = cpfast.train_snapshots(model, data, history=2, cycles=2, epochs_per_cycle=3)
        >>> len(training.snapshots), len(training.epochs)
        (2, 6)
    """
    if not any(weight.requires_grad for weight in tensors_of(modules_of(model))):
        raise TypeError(
            f"model is a {type(model).__name__} with no parameters to train. "
            "Pass a torch module, such as one from build_operator."
        )
    if callback is not None and not callable(callback):
        raise TypeError(f"callback is {callback!r}. Pass a function of an Epoch.")
    data = as_frames(trajectories, "trajectories")
    held_out = None if validation is None else as_frames(validation, "validation")
    check_same_order(validation, trajectories, "validation")
    history = as_count(history, "history")
    settings = Settings(
        history=history,
        steps=as_count(max(1, data.shape[1] - history) if steps is None else steps, "steps"),
        windows=as_size(windows, "windows"),
        cycles=as_size(cycles, "cycles"),
        epochs_per_cycle=as_size(epochs_per_cycle, "epochs_per_cycle"),
        batch_size=as_size(batch_size, "batch_size", most=sys.maxsize),
        max_learning_rate=as_number(max_learning_rate, "max_learning_rate"),
        min_learning_rate=as_number(min_learning_rate, "min_learning_rate"),
        weight_decay=as_number(weight_decay, "weight_decay"),
        normalise=bool(normalise),
        seed=as_count(seed, "seed", least=0),
    )
    _check_run(settings, data, held_out)
    examples, others = _examples(data, forcing, state, history, ""), None
    if held_out is not None:
        others = _held_out(examples, held_out, validation_forcing, validation_state, history)
    elif validation_forcing is not None or validation_state is not None:
        raise ValueError("validation_forcing and validation_state need validation trajectories.")
    check_takes(model, examples.names)
    check_fed_back(fed := feedback_of(model, feedback), data.shape[2])
    target = as_device(device or device_of(model) or "cpu")
    # An epoch's order takes four int64 numbers for each window.
    check_fits("an epoch's windows", 32 * len(data) * settings.windows, "Lower windows.")
    with holding(model):
        size = settings.cycles * sum(weight.nbytes for weight in weights(model).values())
        check_fits(f"{settings.cycles:,} snapshots", size, "Lower cycles.", target)
        model = copy_to(model, target)
    store = None
    if checkpoint is not None:
        identity: dict[str, Any] = {
            "trajectories": _describe(data),
            "validation": _describe(held_out),
        }
        identity |= {"forcing or state": _describe_inputs(examples, others), "feedback": fed}
        store = Checkpoint(checkpoint, asdict(settings) | identity | describe_model(model), cycles)
    trainer = Trainer(model, examples, settings, target, fed)
    return _run(trainer, settings, others, store, progress, callback)


def _examples(
    frames: Tensor, forcing: object, state: object, history: int, prefix: str
) -> Examples:
    series = as_forcing(forcing, len(frames), name=f"{prefix}forcing")
    series = for_steps(series, frames.shape[1] - history, history)
    return Examples(frames, series, as_state(state, len(frames), f"{prefix}state"))


def _held_out(
    training: Examples, frames: Tensor, forcing: object, state: object, history: int
) -> Examples:
    """What all the training samples share serves for validation too."""
    if forcing is None and all(series.shape[0] == 1 for series in training.forcing.values()):
        forcing = training.forcing
    if state is None and all(len(leaf) == 1 for leaf in leaves(training.state)):
        state = training.state
    examples = _examples(frames, forcing, state, history, "validation_")
    if sorted(examples.names) != sorted(training.names):
        raise ValueError(
            f"the model takes {training.names} in training, but validation has {examples.names}. "
            "Pass its own as validation_forcing and validation_state."
        )
    return examples


def _run(
    trainer: Trainer,
    settings: Settings,
    validation: Examples | None,
    store: Checkpoint | None,
    progress: bool,
    callback: Callable[[Epoch], object] | None,
) -> Training:
    def record(number: int, row: list[float]) -> Epoch:
        held_out = None if validation is None else row[1]
        return Epoch(number, row[0], held_out, row[2], number % settings.epochs_per_cycle == 0)

    log, snapshots = ([], []) if store is None else _resume(trainer, settings, store)
    total = settings.cycles * settings.epochs_per_cycle
    with progress_bar(
        total=total, initial=len(log), desc="train", unit="epoch", disable=not progress
    ) as bar:
        for index in range(len(log), total):
            loss = trainer.train(index)
            held_out = math.nan if validation is None else trainer.validate(validation)
            log.append([loss, held_out, settings.learning_rate(index)])
            epoch = record(index + 1, log[-1])
            if epoch.snapshot:
                snapshots.append(trainer.snapshot())
            if store is not None:
                if epoch.snapshot:
                    store.save_snapshot(len(snapshots), snapshots[-1])
                store.save(trainer.model, trainer.optimizer, log)
            bar.set_postfix(loss=loss, refresh=False)
            bar.update()
            if callback is not None:
                callback(epoch)
    return Training(snapshots, [record(number, row) for number, row in enumerate(log, 1)])


def _resume(
    trainer: Trainer, settings: Settings, store: Checkpoint
) -> tuple[list[list[float]], list[nn.Module]]:
    log = store.restore(trainer.model, trainer.optimizer)
    snapshots = [trainer.snapshot() for _ in range(len(log) // settings.epochs_per_cycle)]
    for cycle, snapshot in enumerate(snapshots, 1):
        store.restore_snapshot(cycle, snapshot)
    return log, snapshots


def _check_run(settings: Settings, data: Tensor, validation: Tensor | None) -> None:
    if settings.min_learning_rate > settings.max_learning_rate:
        raise ValueError(
            f"min_learning_rate is {settings.min_learning_rate}. It must be at most "
            f"max_learning_rate, {settings.max_learning_rate}."
        )
    _check_trajectories(data, "trajectories", settings)
    if validation is not None:
        if validation.ndim != data.ndim or validation.shape[2] != data.shape[2]:
            raise ValueError(
                f"validation has shape {tuple(validation.shape)} but trajectories has "
                f"{tuple(data.shape)}. Their channels and numbers of space axes must be equal."
            )
        _check_trajectories(validation, "validation", settings)


def _check_trajectories(data: Tensor, name: str, settings: Settings) -> None:
    if data.shape[1] < settings.history + settings.steps:
        raise ValueError(
            f"{name} has {data.shape[1]} frames, but history={settings.history} and "
            f"steps={settings.steps} need {settings.history + settings.steps}. Lower one of them."
        )
    if not all(chunk.isfinite().all() for chunk in chunks(data)):
        raise ValueError(
            f"{name} has NaN, infinite or masked values, which a model cannot take as "
            "input. Fill them, or drop those trajectories."
        )


def _describe(data: Tensor | None) -> str | None:
    return None if data is None else f"{tuple(data.shape)} {digest(chunks(data))}"


def _describe_inputs(*sets: Examples | None) -> str | None:
    def values(examples: Examples) -> Iterator[Tensor]:
        for _, series in sorted(examples.forcing.items()):
            yield from (
                entries(series, slice(i, i + 1), slice(None)) for i in range(series.shape[0])
            )
        yield from leaves(examples.state)

    given = [examples for examples in sets if examples is not None and examples.names]
    return " ".join(f"{sorted(each.names)} {digest(values(each))}" for each in given) or None
