"""The batches of `calibrate_model` that are arrays: trajectories, pairs and dicts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arguments import as_count
from cpfast.arrays.convert import as_tensor
from cpfast.data.trajectories import Trajectories
from cpfast.forecast import predict, rollout, wrap
from cpfast.forecast.arguments import as_frames, as_inputs, without_names
from cpfast.forecast.conventions.feedback import as_feedback, check_fed_back
from cpfast.forecast.model_state import borrowed, device_of
from cpfast.forecast.runner import Options
from cpfast.forecast.stepping import Model
from cpfast.workflows.sample_inputs import SampleInputs

_BATCH_BYTES = 128 * 2**20


@dataclass(frozen=True)
class GridModel:
    """A model with the arguments of `calibrate_model` that say how to run it."""

    model: Model
    history: int | None
    steps: int | None
    processor: Any
    inputs: SampleInputs
    options: Options

    def predicted(self, batch: Any) -> tuple[Any, Any, list[Any]]:
        """The predictions and the truths, and the frames of the inputs and of the truths."""
        if self.history is None and self.steps is None and _is_steady_pair(batch):
            batch = dict(zip("xy", batch, strict=True))
        rest = self.processor, self.inputs, self.options
        if not isinstance(batch, Mapping):
            seen, pred, truth = _rolled(self.model, batch, self.history, self.steps, *rest)
            return pred, truth, [seen, truth]
        _check_steady(self.history, self.steps)
        seen, pred, truth = _steady(self.model, batch, *rest)
        frames = [seen[:, None], truth[:, None]]
        # In lists, their sizes may differ from those of other batches.
        return ([*pred], [*truth], frames) if pred.ndim > 1 else (pred, truth, frames)


def read_batches(
    data: Trajectories, samples: range, history: int | None, steps: int | None, size: int | None
) -> Iterator[Tensor]:
    """Those trajectories, `size` at a time, with the frames that are used."""
    frames = frames_used(history, steps, data.shape[1])
    if size is None:
        size = max(1, _BATCH_BYTES // data[0, :frames].nbytes)
    starts = samples[:: as_count(size, "batch_size")]
    return (data[start : min(start + size, samples.stop), :frames] for start in starts)


def frames_used(history: int | None, steps: int | None, available: int) -> int:
    """How many frames of a trajectory are used."""
    if history is None:
        raise ValueError(
            f"data holds trajectories of {available} frames. Say how many the model "
            "sees, as in history=1."
        )
    needed = as_count(history, "history")
    needed += 1 if steps is None else as_count(steps, "steps")
    if needed > available:
        raise ValueError(
            f"history is {history} and steps is {steps}, which takes {needed} frames, "
            f"but the trajectories have {available}."
        )
    return available if steps is None else needed


def _check_steady(history: int | None, steps: int | None) -> None:
    if history is not None or steps is not None:
        raise ValueError(
            "dict batches are a steady operator's, so leave out history and steps. For "
            "rollouts, pass (history, truth) pairs, or on meshes, meshes=True."
        )


def _steady(
    model: Model, batch: Mapping[str, Any], processor: Any, inputs: SampleInputs, options: Options
) -> tuple[Tensor, Any, Any]:
    """Inputs, predictions and truths, as neuraloperator's trainer evaluates them."""
    with ExitStack() as undo, torch.no_grad():
        sample = dict(batch)
        if processor is not None:
            place = device_of(processor) or torch.device("cpu")
            (processor,) = undo.enter_context(borrowed([processor], [place]))
            sample = processor.preprocess(sample)
        if sample.get("x") is None or "y" not in sample:
            raise ValueError(
                f"a batch has the keys {list(sample)}. It needs 'x' and 'y'; rename "
                "others with a generator, such as ({'x': b['a'], 'y': b['u']} for b in loader). "
                "For meshes with no x, pass meshes=True."
            )
        x = as_inputs(sample["x"], "x")
        device = device_of(model) or x.device
        pred: Any = predict(model, sample | {"x": x.to(device)}, **options | inputs.take(len(x), 1))
        if processor is not None:
            pred, sample = processor.postprocess(pred.to(x.device), sample)
    truth = as_tensor(without_names(sample["y"]), "y")
    if len(truth) != len(pred) or truth[0].squeeze().shape != pred[0].squeeze().shape:
        raise ValueError(
            f"the model returned shape {tuple(pred.shape)} but y has "
            f"{tuple(truth.shape)}. They may differ only in axes of length 1; describe another "
            "layout with wrap."
        )
    return x, pred.to(device), truth.reshape(pred.shape).to(device)


def _is_steady_pair(batch: object) -> bool:
    """Whether it is an input and a truth, of which one has too few axes to be frames."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        return False
    return any(0 < getattr(item, "ndim", 0) < 4 for item in batch)


def _rolled(
    model: Model,
    batch: Any,
    history: int | None,
    steps: int | None,
    processor: Any,
    inputs: SampleInputs,
    options: Options,
) -> tuple[Tensor, Any, Any]:
    items = batch if isinstance(batch, tuple | list) else [batch]
    seen, truth = _split(items, history, steps)
    before = seen.shape[1] if len(items) == 1 else 0
    if before and (feedback := as_feedback(options["feedback"])):
        check_fed_back(feedback, seen.shape[2])
        seen = seen[:, :, feedback]
    static, forcing = [*items[2:], None, None][:2]
    following = np.shape(items[0 if before else 1])[1] - before
    own = inputs.take(len(seen), truth.shape[1], following, before, forcing or {})
    own["static"] = {**(options["static"] or {}), **(static or {})}
    wrapped = model if processor is None else wrap(model, data_processor=processor)
    try:
        pred = rollout(
            wrapped, seen.to(device_of(model) or seen.device), truth.shape[1], **options | own
        )
        if pred.shape != truth.shape:
            raise ValueError(
                f"the rollouts have shape {tuple(pred.shape)} but their truths have "
                f"{tuple(truth.shape)}. They must be equal, with any diagnostics in both."
            )
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        # A steady operator's (x, y) on a grid looks like (history, truth) on a line.
        said_nothing = len(items) == 2 and history is None and steps is None
        if (
            not said_nothing
            or inputs.taken > len(seen)
            or isinstance(error, torch.OutOfMemoryError)
        ):
            raise
        raise ValueError(
            f"a pair of shapes {tuple(seen.shape)} and {tuple(truth.shape)} was read as (history, "
            f"truth), each [n, time, channel, *space], and failed with {error!r}. "
            "For a steady operator, pass dicts of 'x' and 'y', as in "
            "({'x': x, 'y': y} for x, y in loader), with max_samples."
        ) from error
    return seen, pred, truth.to(pred.device)


def _split(items: Sequence[Any], history: int | None, steps: int | None) -> tuple[Tensor, Tensor]:
    if not 1 <= len(items) <= 4 or not all(isinstance(x, Mapping | None) for x in items[2:]):
        raise TypeError(
            f"a batch is a {type(items).__name__} of {len(items)}. It must be trajectories, "
            "(history, truth), (history, truth, static), (history, truth, static, forcing) or a "
            "dict of 'x' and 'y'; convert others with a generator."
        )
    if len(items) == 1:
        frames = as_frames(items[0], "batch")
        end = frames_used(history, steps, frames.shape[1])
        return frames[:, :history], frames[:, history:end]
    seen, truth = as_frames(items[0], "history"), as_frames(items[1], "truth")
    if history not in (None, seen.shape[1]):
        raise ValueError(
            f"history is {history}, but the pairs' histories have {seen.shape[1]} "
            "frames. Leave it out."
        )
    end = frames_used(seen.shape[1], steps, seen.shape[1] + truth.shape[1]) - seen.shape[1]
    return seen, truth[:, :end]
