"""From a model and its data to a band, in one call."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from cpfast.arguments import Share, as_count
from cpfast.arrays.convert import Array, as_tensor
from cpfast.conformal.bands.band import Band
from cpfast.conformal.calibration.calibrator import Calibrator, add_samples
from cpfast.data.opening import open_trajectories
from cpfast.data.trajectories import Trajectories
from cpfast.errors import public
from cpfast.forecast import predict, rollout, wrap
from cpfast.forecast.arguments import as_frames, as_inputs, without_names
from cpfast.forecast.conventions.exported import runnable
from cpfast.forecast.conventions.feedback import Channels, as_feedback, check_fed_back, feedback_of
from cpfast.forecast.model_state import borrowed, device_of
from cpfast.forecast.neuraloperator import check_processor
from cpfast.forecast.runner import Options
from cpfast.forecast.stepping import Model
from cpfast.progress import progress_bar
from cpfast.samples.strata import StrataOption
from cpfast.storage.files import PathLike
from cpfast.streaming.distributed import Group, check_ranks_alike, shard
from cpfast.workflows.mesh_batches import OwnArrays, of_one_size
from cpfast.workflows.sample_inputs import SampleInputs
from cpfast.workflows.strata import BatchStrata
from cpfast.workflows.windows import Windows

Data = PathLike | Trajectories | Iterable[Any]

_BATCH_BYTES = 128 * 2**20


@overload
def calibrate_model(model: Model, data: Data, alpha: Share = ..., **options: Any) -> Band: ...
@overload
def calibrate_model(
    model: Model, data: Data, alpha: Sequence[Share], **options: Any
) -> list[Band]: ...
@public
def calibrate_model(
    model: Model,
    data: Data,
    alpha: Share | Sequence[Share] = 0.05,
    *,
    history: int | None = None,
    steps: int | None = None,
    max_samples: int | None = None,
    batch_size: int | None = None,
    static: Mapping[str, Array] | None = None,
    forcing: Mapping[str, Any] | None = None,
    state: Any = None,
    feedback: Channels | None = None,
    adapt: Model | None = None,
    data_processor: Any = None,
    strata: StrataOption = None,
    clusters: StrataOption = None,
    distributed: bool | None = None,
    group: Group = None,
    progress: bool = False,
    **options: Any,
) -> Band | list[Band]:
    """Roll `model` out on samples that it was not trained on, and calibrate, a batch at a time.

    Args:
        model: A torch module or a function, as for `rollout`.
        data: A trajectory file or folder, `Trajectories`, or a `DataLoader` or other iterable. Its
            batches are trajectories [n, time, channel, *space], or (history, truth) pairs of that
            layout, which may be followed by a dict of the samples' static fields and one of their
            forcing. Dicts of `"x"` and `"y"`, as neuraloperator's loaders give, are a steady
            operator's inputs and truths, and so are pairs with too few axes to be frames. The
            band's field is then the shape of the model's output.
            Outputs [points, *rest] may be meshes of different sizes, in batches of one or in lists.
        alpha: The allowed miss rate, or several.
        history: How many frames of a trajectory the model sees. Pairs do not need it.
        steps: How many of the frames after those to predict; all by default.
        max_samples: The most samples over all ranks, where `data` cannot tell.
        batch_size: Samples read from a file at once; about 128 MiB of them by default.
        static: Fields that all samples share, each with a first axis of 1, as for `rollout`.
        forcing: As for `rollout`, for all samples in the order of `data`, or with a first axis of
            1. For trajectories it may also have an entry for each frame: that of frame t goes to
            the call that predicts it.
        state: As for `rollout`, likewise for all samples or with a first axis of 1.
        feedback: As for `rollout`. The truths hold the diagnostics too.
        adapt: As for `rollout`.
        data_processor: A neuraloperator data processor, to run in eval mode around the model.
        strata: A label for each sample in the order of `data`, as for `calibrate`. For a loader
            that shuffles, it is the key of a dict batch's labels, or a function of the batch.
        clusters: Likewise, the label of each sample's cluster. Without it, samples that share a
            frame are of one cluster, and the windows of a single trajectory are in time order.
        distributed: Whether the ranks of `group` share the work, and all get the band. By default
            they do if `data` has a `DistributedSampler`, whose padding is left out.
        group: A `torch.distributed` process group; the default one if it is left out.
        progress: Whether to show a progress bar.
        options: Those of `Calibrator`. With dict batches, `weights` and `mask` may name the key
            that holds each mesh's own, or be a list of them in the order of `data`.

    Returns:
        The band that `calibrate` would give on all the predictions, or one for each of `alpha`.

    Examples:
        >>> samples = [{"x": x, "y": x[:1] ** 2} for x in torch.rand(30, 2, 8)]
        >>> loader = torch.utils.data.DataLoader(samples, batch_size=8)
        >>> cpfast.calibrate_model(torch.nn.Conv1d(2, 1, 1), loader, alpha=0.1).radius.shape
        torch.Size([1, 8])
    """
    if data_processor is not None:
        check_processor(data_processor)
    sampler = _sampler(data)
    if distributed is None:
        distributed = isinstance(sampler, DistributedSampler) or group is not None
    if distributed and isinstance(sampler, DistributedSampler):
        # Ranks that shuffle differently would have samples in common.
        order = sampler.seed + sampler.epoch if sampler.shuffle else "no shuffle"
        check_ranks_alike("the DistributedSampler's seed + epoch", order, group)
    own: int | None
    in_order = not distributed and isinstance(sampler, SequentialSampler | None)
    is_file = isinstance(data, str | os.PathLike | Trajectories)
    labels = {
        name: BatchStrata(name, given, in_order=in_order or is_file)
        for name, given in (("strata", strata), ("clusters", clusters))
    }
    model = runnable(model)
    inputs = SampleInputs(forcing, state, in_order=in_order or is_file)
    shared: Options = {"static": static, "adapt": adapt, "feedback": feedback_of(model, feedback)}
    with ExitStack() as stack:
        if isinstance(data, str | os.PathLike):
            data = stack.enter_context(open_trajectories(data))
        if isinstance(data, Trajectories):
            mine = shard(len(data), group=group) if distributed else range(len(data))
            total, own = len(data), len(mine)
            for given in labels.values():
                given.keep(mine, total)
            inputs.keep(mine, total, data.shape[1])
            batches = _read(data, mine, _frames(history, steps, data.shape[1]), batch_size)
        else:
            _check_loader(data, batch_size)
            mine = range(0)
            batches, (total, own) = iter(data), _sizes(data, max_samples, distributed)
        windows = Windows(data, mine.start, group=group, shared=distributed)
        first = [*islice(batches, 1)]
        arrays = OwnArrays(options, first and first[0], sampler, distributed)
        options = {name: value for name, value in options.items() if name not in arrays.given}
        batches = chain(iter(first), batches)
        del first
        calibrator: Calibrator[Any] = Calibrator(
            alpha, max_samples=total if max_samples is None else max_samples, **options
        )
        bar = stack.enter_context(
            progress_bar(total=own, desc="calibrate_model", unit="sample", disable=not progress)
        )
        batch: Any
        for whole in batches:
            for given in labels.values():
                given.begin(whole)
            for batch in of_one_size(whole) if isinstance(whole, Mapping) else [whole]:
                if history is None and steps is None and _is_steady_pair(batch):
                    batch = dict(zip("xy", batch, strict=True))
                if steady := isinstance(batch, Mapping):
                    _check_steady(history, steps)
                    seen, pred, truth = _steady(model, batch, data_processor, inputs, shared)
                else:
                    arguments = (history, steps, data_processor, inputs, shared)
                    seen, pred, truth = _rolled(model, batch, *arguments)
                real = len(truth) if own is None else min(len(truth), own - calibrator.samples)
                more: dict[str, Any] = {
                    name: given.take(len(truth), real) for name, given in labels.items()
                }
                if not real:
                    continue
                seen, pred, truth = seen[:real], pred[:real], truth[:real].to(pred.device)
                if clusters is None:
                    frames = [x[:, None] if steady else x for x in (seen, truth)]
                    more["known"] = [*windows.take(frames).items()]
                if steady and pred.ndim > 1:  # In lists, their sizes may differ.
                    more |= arrays.of(batch, calibrator.samples, real)
                    pred, truth = [*pred], [*truth]
                add_samples(calibrator, pred=pred, truth=truth, **more)
                bar.update(real)
    arrays.check_used(calibrator.samples)
    for given in labels.values():
        given.check_used()
    inputs.check_used()
    calibrator = calibrator.merge_ranks(group) if distributed else calibrator
    windows.link(calibrator)
    return calibrator.band()


def _check_loader(data: object, batch_size: int | None) -> None:
    if not isinstance(data, Iterable) or hasattr(data, "shape"):
        raise TypeError(
            f"data is a {type(data).__name__}. Pass a file's name, Trajectories or a "
            "DataLoader; for an array, DataLoader(array, batch_size=32)."
        )
    if batch_size is not None:
        raise ValueError("batch_size is for files, and data makes its own batches.")
    if getattr(_sampler(data), "replacement", False):
        raise ValueError(
            "the loader draws with replacement, and repeated samples break the "
            "guarantee. Use one that gives each sample once."
        )


def _sampler(data: object) -> object:
    batcher = getattr(data, "batch_sampler", None)
    return getattr(data if batcher is None else batcher, "sampler", None)


def _sizes(data: Any, max_samples: int | None, distributed: bool) -> tuple[int, int | None]:
    """The samples of all ranks, and this rank's if its sampler adds padding after them."""
    sampler = _sampler(data)
    if isinstance(sampler, DistributedSampler):
        if type(sampler).__iter__ is not DistributedSampler.__iter__ or not getattr(
            data, "in_order", True
        ):
            raise ValueError(
                "this loader's order hides which samples its DistributedSampler "
                "repeats. Use sampler=cpfast.shard(len(dataset)), with max_samples."
            )
        total = len(sampler.dataset)  # type: ignore[arg-type]
        return total, len(range(sampler.rank, total, sampler.num_replicas))
    if max_samples is not None:
        return max_samples, None
    if distributed or not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        raise ValueError(
            f"data does not tell how many different samples there are"
            f"{' over all ranks' if distributed else ''}. Pass that number as max_samples."
        )
    return len(data.dataset), None  # type: ignore[arg-type]


def _read(data: Trajectories, samples: range, frames: int, size: int | None) -> Iterator[Tensor]:
    if size is None:
        size = max(1, _BATCH_BYTES // data[0, :frames].nbytes)
    for start in samples[:: as_count(size, "batch_size")]:
        yield data[start : min(start + size, samples.stop), :frames]


def _frames(history: int | None, steps: int | None, available: int) -> int:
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
            "rollouts, pass (history, truth) pairs."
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
        if not {"x", "y"} <= sample.keys():
            raise ValueError(
                f"a batch has the keys {list(sample)}. It needs 'x' and 'y'; rename "
                "others with a generator, such as ({'x': b['a'], 'y': b['u']} for b in loader)."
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
    return x, pred.to(device), truth.reshape(pred.shape)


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
    return seen, pred, truth


def _split(items: Sequence[Any], history: int | None, steps: int | None) -> tuple[Tensor, Tensor]:
    if not 1 <= len(items) <= 4 or not all(isinstance(x, Mapping | None) for x in items[2:]):
        raise TypeError(
            f"a batch is a {type(items).__name__} of {len(items)}. It must be trajectories, "
            "(history, truth), (history, truth, static), (history, truth, static, forcing) or a "
            "dict of 'x' and 'y'; convert others with a generator."
        )
    if len(items) == 1:
        frames = as_frames(items[0], "batch")
        end = _frames(history, steps, frames.shape[1])
        return frames[:, :history], frames[:, history:end]
    seen, truth = as_frames(items[0], "history"), as_frames(items[1], "truth")
    if history not in (None, seen.shape[1]):
        raise ValueError(
            f"history is {history}, but the pairs' histories have {seen.shape[1]} "
            "frames. Leave it out."
        )
    end = _frames(seen.shape[1], steps, seen.shape[1] + truth.shape[1]) - seen.shape[1]
    return seen, truth[:, :end]
