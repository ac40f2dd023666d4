"""Monte Carlo dropout."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import Any, Unpack

from torch import Tensor, nn

from cpfast.arguments import as_count
from cpfast.arrays.devices import is_from
from cpfast.errors import public, warn
from cpfast.forecast import neuraloperator
from cpfast.forecast.arguments import as_number, as_size
from cpfast.forecast.conventions.exported import runnable
from cpfast.forecast.hidden_state import HiddenState
from cpfast.forecast.masks import DropoutCalls, Masks
from cpfast.forecast.meshes.runner import runner_for
from cpfast.forecast.model_state import attribute_set, is_compiled
from cpfast.forecast.randomness import draws_of, seeded
from cpfast.forecast.runner import Inputs, Options, Runner, Steady
from cpfast.forecast.sampling import Sampler
from cpfast.forecast.stepping import Stepper
from cpfast.forecast.trees import leaves
from cpfast.forecast.user_code import has_own_code, is_stock, own_names, reached_from
from cpfast.samples.predictions import Forecast
from cpfast.torch_private import CONVOLUTIONS, DROPOUTS, modules_of


@public
def mc_dropout(
    model: nn.Module,
    history: Inputs,
    steps: int | None = None,
    *,
    samples: int = 100,
    rate: float | None = None,
    seed: int | None = None,
    **options: Unpack[Options],
) -> Forecast:
    """Mean and std of `samples` rollouts, each its own trajectory with new masks at every step.

    Only dropout is switched on, in layers, in calls of `torch.nn.functional.dropout` and in
    attention, so normalisation statistics stay frozen. No two rollouts share a mask. The model and
    torch's random state are left as they were, also after an exception, and memory does not grow
    with `samples`.

    `scaled_dot_product_attention` gets the rate that it has in training.

    Args:
        model: A torch module, as for `rollout`.
        history: `[n, time, channel, *space]`; without `steps`, the `x` of `predict`.
        steps: How many frames to predict. Leave it out for a steady operator.
        samples: The number of members.
        rate: Replaces the model's dropout rates, or adds dropout to a model that has none.
        seed: Gives the same masks for any batch size. Without one, every call differs.
        options: Those of `rollout`, such as `max_memory="2GB"`.

    Returns:
        The members' mean and std.

    Examples:
        >>> cpfast.mc_dropout(torch.nn.Dropout(0.1), torch.ones(4, 2, 8), samples=20, seed=0)
        Forecast(mean and std of 20 members, shape (4, 2, 8))
    """
    if not isinstance(model := runnable(model), nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, which has no layers to switch to dropout "
            "or to give a rate. Pass the torch module, and the code around it as adapt=."
        )
    samples = as_size(samples, "samples", least=2)
    seed = None if seed is None else as_count(seed, "seed", least=0)
    if rate is not None and (rate := as_number(rate, "rate", below=1)) == 0:
        raise ValueError("rate is 0, which gives no spread. The paper uses rate=0.05.")

    with runner_for(history, Steady.PASS if steps is None else steps, **options) as runner:
        runner.members = samples
        stepper = runner.borrow(model, switch_on=lambda own: _switch_on(own, rate, runner))
        assert stepper.masks is not None
        draws = draws_of(stepper.model, options.get("adapt"), dropout=not stepper.masks.complete)
        sampler = Sampler(runner, stepper, draws, seed, unseen=False)
        mean, std = runner.moments(samples, sampler.members, together=samples)
    if not any(part.any() for part in leaves(std)):
        warn(f"all {samples} rollouts were equal. Does the forward pass use the dropout?")
    return Forecast(mean, std, samples)


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each of torch's layers that can drop values, with the attribute that holds its rate."""
    return [
        (module, "p" if isinstance(module, DROPOUTS) else "dropout")
        for module in modules_of(model)
        if isinstance(module, (DROPOUTS, nn.MultiheadAttention))
        or (isinstance(module, nn.RNNBase) and module.num_layers > 1)
    ]


def _switch_on(stepper: Stepper, rate: float | None, undo: Runner) -> Masks:
    """Switch on the dropout of a model in eval mode; whoever set that mode restores the flags."""
    model, masks = stepper.model, Masks()
    assert isinstance(model, nn.Module)
    # A compiled graph would be traced again for every draw, or not see the change at all.
    masks.complete = keyed = not is_compiled(model)
    layers = dropout_rates(model)
    active = [(layer, name) for layer, name in layers if getattr(layer, name) > 0]
    may_call = keyed and has_own_code(reached_from(model, stepper.adapt))
    kinds: list[tuple[Any, Any]] = [(module, type(module)) for module in modules_of(model)]
    attending = [module for module, kind in kinds if may_call and _attends(kind)]
    trial = DropoutCalls(Masks())
    if may_call and (attending or not active):
        trial = _calls_of_a_step(stepper, attending, undo)
    called = trial.rates | {*filter(None, trial.attention)}
    has_rates = bool(active) or any(called)
    if rate is None and not has_rates:
        raise ValueError(
            "the model has no dropout with a rate above 0, so every rollout would be "
            "the same. Pass rate=0.05 to add dropout."
        )
    if called or (may_call and active):
        masks.calls = DropoutCalls(masks, rate, from_zero=not has_rates, attention=trial.attention)
    if rate is not None and not layers and not called:
        _add(model, rate, masks.drop if keyed else _torch_dropout, undo)
    # A layer at rate 0 among active ones was turned off on purpose.
    for layer, name in active if has_rates else dropout_rates(model):
        layer.training = True
        if rate is not None:
            undo.enter_context(attribute_set(layer, name, rate))
        if keyed:
            masks.take_over(layer, undo)
    for module in modules_of(model):
        if isinstance(module, nn.TransformerEncoderLayer):
            module.training = True  # Its fused eval path skips the dropout layers.
    return masks


@lru_cache(maxsize=256)
def _attends(kind: type) -> bool:
    """Whether a class may give torch's attention a dropout rate in training mode alone."""
    methods = [
        member for base in kind.__mro__ if not is_stock(base) for member in vars(base).values()
    ]
    names = own_names(reached_from(*methods)) if methods else set()
    return {"training", "scaled_dot_product_attention"} <= names


def _calls_of_a_step(stepper: Stepper, training: list[nn.Module], runner: Runner) -> DropoutCalls:
    """The calls of dropout and attention in a trial step, with some layers in training mode.

    The rollouts then run with those rates in eval mode, so nothing else of training is switched on.
    """
    masks, draws = Masks(), draws_of(stepper.model, stepper.adapt, dropout=False)
    masks.calls = DropoutCalls(masks)
    with ExitStack() as undo, seeded(draws, stepper.device, 0):
        for module in training:
            undo.enter_context(attribute_set(module, "training", True))
        hidden = HiddenState.of(stepper.model, stepper.adapt)
        replace(stepper, masks=masks, hidden=hidden).unroll(runner.first(), 1)
    return masks.calls


def _torch_dropout(values: Tensor, *, rate: float) -> Tensor:
    return nn.functional.dropout(values, rate)


def _add(model: nn.Module, rate: float, drop: Callable[..., Tensor], undo: ExitStack) -> None:
    if slots := neuraloperator.dropout_slots(model, rate):
        for owner, name, value in slots:
            # Assigning None back would leave an empty entry among the owner's submodules.
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
            undo.callback(delattr, owner, name)
        return
    layers = [
        module
        for module in modules_of(model)
        if isinstance(module, (nn.Linear, CONVOLUTIONS))
        or is_from("torch_geometric.nn", "Linear", module)
    ]
    if not layers:
        raise ValueError(
            f"rate={rate} needs a dropout, linear or convolution layer, and this "
            f"{type(model).__name__} has none. Put torch.nn.Dropout layers into it."
        )

    def drop_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (drop(args[0], rate=rate), *args[1:]) if args else args

    # Hidden features are dropped; the history itself only where there is nothing else.
    for layer in layers[1:] or layers:
        undo.enter_context(layer.register_forward_pre_hook(drop_input))
