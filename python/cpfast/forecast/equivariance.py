"""Rollouts of transformed histories: how far they disagree, and their average."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Unpack

import torch
from torch import Tensor

from cpfast.arrays.convert import Data
from cpfast.errors import public
from cpfast.forecast.batch import Batch, then
from cpfast.forecast.conventions.feedback import fed_back_from
from cpfast.forecast.runner import Options, Runner, as_members
from cpfast.forecast.stepping import Model, Stepper
from cpfast.forecast.transforms import Transform, moved_with, transformed
from cpfast.forecast.trees import map_leaves
from cpfast.samples.predictions import Forecast


@public
def symmetry_average(
    model: Model,
    history: Data,
    steps: int,
    *,
    transforms: Iterable[Transform],
    **options: Unpack[Options],
) -> Forecast:
    """Give one deterministic model a spread, by running it on transformed copies of its input.

    Each member transforms the history, rolls it out, and transforms the result back.

    Args:
        model: As for `rollout`.
        history: `[n, time, channel, *space]`.
        steps: How many frames to predict.
        transforms: One for each member, so list the identity if you want the plain rollout among
            them. A transform that is no symmetry of the dynamics biases the mean.
        options: Those of `rollout`, such as `max_memory="2GB"`. A forcing or a state on the
            grid moves with the field. Static fields reach the model as they are, so the transforms
            must leave them unchanged.

    Returns:
        The members' mean and std.

    Examples:
        >>> both = [cpfast.Transform.identity(ndim=1), cpfast.Transform.reflection(0, ndim=1)]
        >>> cpfast.symmetry_average(torch.sin, torch.rand(4, 1, 1, 8), steps=3, transforms=both)
        Forecast(mean and std of 2 members, shape (4, 3, 1, 8))
    """
    transforms = as_members(transforms, "transforms")
    with Runner(history, steps, **options) as runner:
        runner.members = len(transforms)
        stepper = runner.borrow(model)
        for transform in transforms:
            _check(transform, runner, stepper)
        mean, std = runner.moments(
            len(transforms),
            lambda _, batch: (_unroll(stepper, batch, runner.steps, t)[None] for t in transforms),
        )
    return Forecast(mean, std, len(transforms))


@public
def equivariance_error(
    model: Model, history: Data, steps: int, *, transform: Transform, **options: Unpack[Options]
) -> float:
    """Measure how far a model's rollouts are from respecting a symmetry g.

    Args:
        model: As for `rollout`.
        history: `[n, time, channel, *space]`.
        steps: How many frames to predict.
        transform: The symmetry g.
        options: As for `symmetry_average`.

    Returns:
        ‖rollout(g history) − g rollout(history)‖ / ‖rollout(history)‖, with Euclidean norms over
        all samples, leads and cells. It is 0 for a model that commutes with g.

    Examples:
        >>> turn = cpfast.Transform.rotation()
        >>> cpfast.equivariance_error(torch.neg, torch.rand(4, 1, 1, 8, 8), 3, transform=turn)
        0.0
    """
    with Runner(history, steps, **options) as runner:
        stepper = runner.borrow(model)
        _check(transform, runner, stepper)
        error, size = torch.zeros(2, dtype=torch.float64, device="cpu")
        for _, batch in runner.batches(1):
            plain = stepper.unroll(batch, runner.steps).cpu().double()
            error += (_unroll(stepper, batch, runner.steps, transform).cpu() - plain).square().sum()
            size += plain.square().sum()
    return 0.0 if error == 0 else float((error / size).sqrt())


def _unroll(stepper: Stepper, batch: Batch, steps: int, transform: Transform) -> Tensor:
    history, among = fed_back_from(batch.history, stepper.feedback), stepper.feedback
    move = partial(moved_with, transform, history, among)
    moved = replace(
        batch,
        history=transformed(transform, history, among),
        forcing={name: then(read, partial(move, name)) for name, read in batch.forcing.items()},
        state=map_leaves(partial(move, "state"), batch.state),
    )
    return transformed(transform.inverse(), stepper.unroll(moved, steps))


def _check(transform: Transform, runner: Runner, stepper: Stepper) -> None:
    """Refuse a transform that does not fit the history, before any rollout."""
    if not isinstance(transform, Transform):
        raise TypeError(
            f"got a {type(transform).__name__} as a transform. "
            "Pass a Transform, such as Transform.rotation()."
        )
    if transform.ndim != runner.history.ndim - 3:
        raise ValueError(
            f"{transform} has {transform.ndim} space axes, but history of shape "
            f"{tuple(runner.history.shape)} has {runner.history.ndim - 3}. Build it with that ndim."
        )
    frame = fed_back_from(runner.history[:1, :1], stepper.feedback)
    transformed(transform, frame[0, 0], stepper.feedback)
