"""Rollouts of one model, and of an ensemble."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from cpfast.arrays.convert import Result
from cpfast.errors import public
from cpfast.forecast.arguments import Device, Fast
from cpfast.forecast.conventions.feedback import Channels
from cpfast.forecast.meshes.runner import runner_for
from cpfast.forecast.runner import Inputs, Options, Steady, as_members
from cpfast.forecast.stepping import Model
from cpfast.samples.predictions import Forecast


@public
def rollout(
    model: Model,
    history: Inputs,
    steps: int,
    *,
    static: Mapping[str, Any] | None = None,
    forcing: Mapping[str, Any] | None = None,
    state: Any = None,
    feedback: Channels | None = None,
    adapt: Model | None = None,
    batch_size: int | None = None,
    max_memory: int | str | None = None,
    device: Device | None = None,
    progress: bool = False,
    fast: Fast = True,
    meshes: bool = False,
) -> Result:
    """Run a model forward in time, feeding each frame that it predicts back in.

    The model runs in eval mode, in its own float type and without gradients. Each batch starts
    from the module as it was given, with any hidden state that it keeps, and the call leaves it so.
    Threads may share it: their calls take turns.

    A prediction that is not finite stays in the result. A model that draws random numbers advances
    torch's generator. A forked worker runs torch on one thread.

    Args:
        model: A torch module or a function. It maps the last `time` frames, oldest first as
            `[batch, time * channel, *space]`, to the next frame, `[batch, channel, *space]`. `wrap`
            describes any other convention.
        history: The frames to start from, `[n, time, channel, *space]`. Or meshes, as for
            `predict`, each with an `x` of `[points, channel]` or `[points, time, channel]`.
        steps: How many frames to predict.
        static: Arrays that the model takes by keyword at every step. The first axis of each is
            n, or 1 for a field that all samples share.
        forcing: Arrays `[n or 1, steps, ...]` that change with the step, and may be on disk. The
            call that predicts frame k, from 0, takes entry k by keyword.
        state: The first hidden state: an array `[n or 1, ...]`, or tuples, lists and dicts of them.
            The model takes it as `state=`, and returns `(output, state)`.
        feedback: The output channels that are fed back, if others are diagnostics, as for `wrap`.
            The history holds those or all of the channels, and the result holds all. On meshes
            they replace the first channels of `x`, and its others stay.
        adapt: Called as `adapt(model, x, **inputs)` in place of `model(x, **inputs)`.
        batch_size: Rollouts in each call of the model. Give this or `max_memory`.
        max_memory: A batch's working memory, as estimated by one trial step: bytes, or a size with
            a unit, such as `"2GB"` or `"512MiB"`. The default is 2 GiB on a GPU. On the CPU it
            suits the cache: 12 MiB a thread for a planned FNO, 256 MiB for a captured one, and
            otherwise 64 MiB.
        device: Where to run; by default the model's, or else the history's. A model that lies
            elsewhere is copied.
        progress: Whether to show a progress bar.
        fast: Whether a Fourier neural operator may run on cpfast's kernels, which are first checked
            against the model itself. On a GPU, a long job also times them against torch and keeps
            the faster, so its rounding may vary from run to run. `"untimed"` uses the kernels and
            times nothing, which repeats bit for bit. `record_paths` tells which path ran.
        meshes: Whether a list of arrays of one shape holds meshes, as it does if they differ.

    Returns:
        The predictions, `[n, steps, channel, *space]`, of `history`'s kind and on its device.
        For meshes, a list of `[points, steps, channel]`.

    Examples:
        >>> cpfast.rollout(lambda x: 2 * x, torch.ones(1, 1, 1, 1), steps=3).flatten()
        tensor([2., 4., 8.])
    """
    with runner_for(
        history,
        steps,
        static=static,
        forcing=forcing,
        state=state,
        feedback=feedback,
        adapt=adapt,
        batch_size=batch_size,
        max_memory=max_memory,
        device=device,
        progress=progress,
        fast=fast,
        meshes=meshes,
    ) as runner:
        return runner.collect(runner.borrow(model))


@public
def predict(model: Model, x: Inputs, **options: Unpack[Options]) -> Result:
    """Run a steady operator once on each sample, in batches, in eval mode and without gradients.

    Args:
        model: A module or function from `[batch, *field]` to `[batch, *output]`, of any shapes.
        x: The inputs, `[n, *field]`. In a dict, as neuraloperator's batches are, they are under
            `"x"`, and the other entries that the model takes are passed as `static`. Meshes
            come as arrays `[points, *rest]`, dicts or PyTorch Geometric's graphs, in a list, a
            dataset or a loader that does not shuffle. The model gets each as a batch of one.
        options: Those of `rollout`, such as `max_memory="2GB"`.

    Returns:
        `[n, *output]`, of `x`'s kind and on its device. For meshes, a list with an array for each.

    Examples:
        >>> cpfast.predict(torch.nn.Conv2d(3, 1, 1), torch.zeros(10, 3, 8, 6)).shape
        torch.Size([10, 1, 8, 6])
    """
    with runner_for(x, Steady.PASS, **options) as runner:
        return runner.collect(runner.borrow(model))


@public
def ensemble(
    models: Iterable[Model], history: Inputs, steps: int | None = None, **options: Unpack[Options]
) -> Forecast:
    """Mean and std over the models, each rolling out its own trajectory.

    Memory does not grow with the number of members.

    Args:
        models: At least two models, each as for `rollout`.
        history: `[n, time, channel, *space]`; without `steps`, the `x` of `predict`.
        steps: How many frames to predict. Leave it out for steady operators.
        options: Those of `rollout`, such as `max_memory="2GB"`.

    Returns:
        The members' mean and std.

    Examples:
        >>> cpfast.ensemble([torch.sin, torch.cos], torch.zeros(4, 1, 1, 8), steps=3)
        Forecast(mean and std of 2 members, shape (4, 3, 1, 8))
    """
    models = as_members(models, "models")
    with runner_for(history, Steady.PASS if steps is None else steps, **options) as runner:
        steppers = runner.borrow_all({f"models[{i}]": model for i, model in enumerate(models)})
        mean, std = runner.moments(
            len(models), lambda _, batch: (s.unroll(batch, runner.steps)[None] for s in steppers)
        )
    return Forecast(mean, std, len(models))
