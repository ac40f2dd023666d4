"""From a model and its data to a band, in one call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast, overload

from torch.utils.data import (
    Dataset,
)

from cpfast.arguments import Share
from cpfast.conformal.bands.band import Band, core_of
from cpfast.conformal.bands.evaluation import Evaluation
from cpfast.conformal.bands.evaluator import Evaluator
from cpfast.conformal.calibration.calibrator import Calibrator, add_samples
from cpfast.data.trajectories import Trajectories
from cpfast.errors import public
from cpfast.forecast.conventions.feedback import Channels
from cpfast.forecast.stepping import Model
from cpfast.samples.strata import StrataOption
from cpfast.storage.files import PathLike
from cpfast.streaming.distributed import Group
from cpfast.workflows.model_runs import ModelRun

Data = PathLike | Trajectories | Iterable[Any] | Dataset[Any]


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
    static: Mapping[str, Any] | None = None,
    forcing: Mapping[str, Any] | None = None,
    state: Any = None,
    feedback: Channels | None = None,
    adapt: Model | None = None,
    data_processor: Any = None,
    strata: StrataOption = None,
    clusters: StrataOption = None,
    features: Any = None,
    meshes: bool | None = None,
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
            Meshes are dicts or PyTorch Geometric's graphs with their truth as `y`, in a list, a
            dataset or a loader. With `history`, they are trajectories [points, time, channel].
        alpha: The allowed miss rate, or several.
        history: How many frames of a trajectory the model sees. Pairs do not need it.
        steps: How many of the frames after those to predict; all by default. Meshes with a `y`
            are rolled out only if it is given.
        max_samples: The most samples over all ranks, where `data` cannot tell.
        batch_size: Samples read from a file at once; about 128 MiB of them by default. Or meshes
            taken from a list or a dataset.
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
        features: For `fit_scale`, as for `calibrate`, in the order of `data`. Or the key of a dict
            or a graph that holds them, or several keys whose values are joined.
        meshes: Whether the samples are meshes, so that the band serves any size. By default they
            are if their sizes differ, or if they are graphs with a truth for each node.
        distributed: Whether the ranks of `group` share the work, and all get the band. By default
            they do if `data` has a `DistributedSampler`, whose padding is left out.
        group: A `torch.distributed` process group; the default one if it is left out.
        progress: Whether to show a progress bar.
        options: Those of `Calibrator`. With dicts or graphs, `weights` and `mask` may name the
            key that holds each mesh's own, or be a list of them in the order of `data`.

    Returns:
        The band that `calibrate` would give on all the predictions, or one for each of `alpha`.

    Examples:
        >>> samples = [{"x": x, "y": x[:1] ** 2} for x in torch.rand(30, 2, 8)]
        >>> loader = torch.utils.data.DataLoader(samples, batch_size=8)
        >>> cpfast.calibrate_model(torch.nn.Conv1d(2, 1, 1), loader, alpha=0.1).radius.shape
        torch.Size([1, 8])
    """

    with ModelRun(
        model, data, history=history, steps=steps, max_samples=max_samples, batch_size=batch_size,
        static=static, forcing=forcing, state=state, feedback=feedback, adapt=adapt,
        data_processor=data_processor, strata=strata, clusters=clusters, features=features,
        meshes=meshes, distributed=distributed, group=group, progress=progress, **options,
    ) as run:  # fmt: skip
        most = run.total if max_samples is None else max_samples
        calibrator: Calibrator[Any] = Calibrator(
            alpha, max_samples=most, meshes=run.meshes, **run.options
        )
        for arguments, frames in run:
            if clusters is None:
                arguments["known"] = [*run.windows.take(frames).items()]
            add_samples(calibrator, **arguments)
    calibrator = calibrator.merge_ranks(group) if run.distributed else calibrator
    run.windows.link(calibrator)
    return calibrator.band()


@public
def evaluate_model(band: Band, model: Model, data: Data, **options: Any) -> Evaluation:
    """Run `model` on test samples and evaluate `band` on them, a batch at a time.

    Args:
        band: The band to evaluate.
        model: As for `calibrate_model`.
        data: Likewise. A loader may shuffle, since each truth comes with its input.
        options: Those of `calibrate_model` that are about the model and the samples, such as
            `steps`, `weights` and `features`; and the `by` of `Evaluator`.

    Returns:
        What `band.evaluate` would give on all the predictions.

    Examples:
        >>> samples = [{"x": x, "y": x.sin()} for x in torch.rand(30, 8)]
        >>> loader = torch.utils.data.DataLoader(samples, batch_size=8)
        >>> band = cpfast.calibrate_model(torch.sin, loader, alpha=0.1)
        >>> cpfast.evaluate_model(band, torch.sin, loader).coverage
        1.0
    """
    if not isinstance(band, Band):
        raise TypeError(f"band is a {type(band).__name__}. Pass what calibrate_model returned.")
    options = {"meshes": core_of(band).spec.schema.meshes or None} | options
    with ModelRun(model, data, counted=False, **options) as run:
        evaluator = Evaluator(band, **run.options)
        for arguments, _ in run:
            evaluator.update(**arguments)
    merged = evaluator.merge_ranks(run.group) if run.distributed else evaluator
    return cast(Evaluation, merged.result())
