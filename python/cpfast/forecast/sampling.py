"""Members from a model that draws random numbers, independent of each other in any batch."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from cpfast import torch_private
from cpfast.arguments import as_count
from cpfast.arrays.convert import as_tensor
from cpfast.errors import public, warn
from cpfast.forecast.arguments import as_size
from cpfast.forecast.batch import Batch
from cpfast.forecast.conventions.foreign import Foreign
from cpfast.forecast.conventions.wrapping import Wrapped
from cpfast.forecast.masks import member_keys
from cpfast.forecast.memory import uncompiled
from cpfast.forecast.meshes.runner import runner_for
from cpfast.forecast.model_state import is_compiled
from cpfast.forecast.randomness import Draws, Stream, draws_of, seeded
from cpfast.forecast.row_draws import RowAxes, RowStreams
from cpfast.forecast.runner import Inputs, Options, Runner, Steady
from cpfast.forecast.stepping import Model, Stepper
from cpfast.forecast.trees import leaves
from cpfast.forecast.user_code import own_names, reached_from
from cpfast.samples.predictions import Members
from cpfast.torch_private import is_compiled_function, modules_of

_OTHER_SOURCES = (
    Foreign,
    torch.Generator,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
)


@public
def sample(
    model: Model,
    history: Inputs,
    steps: int | None = None,
    *,
    members: int,
    seed: int | None = None,
    **options: Unpack[Options],
) -> Members:
    """Roll out a model that draws random numbers, such as a diffusion model, several times.

    Each member is its own trajectory, with noise that no other rollout has. That also holds if the
    model draws one value for its whole batch, in which case rollouts run one at a time. The model
    runs in eval mode, and the global random state is left as it was.

    A seeded call borrows and restores torch's global generator for code that is compiled, calls
    `torch.manual_seed`, or draws under activation checkpointing.

    Args:
        model: As for `rollout`. It may draw from the global generators of torch, NumPy or Python.
            Under `wrap`, JAX code gets a `key` and NumPy code an `rng`, if it has that parameter.
        history: `[n, time, channel, *space]`; without `steps`, the `x` of `predict`.
        steps: How many frames to predict. Leave it out for a steady operator.
        members: How many rollouts to make of each sample, at least 2.
        seed: Gives the same noise for any batch size, so give the calibration and test sets
            different seeds. Without one, every call differs.
        options: Those of `rollout`, such as `max_memory="2GB"`.

    Returns:
        All the members, `[n, members, steps, channel, *space]`, to pass in place of `pred`.
        Each mesh has its members first.

    Examples:
        >>> walk = lambda x: x + torch.randn_like(x)
        >>> cpfast.sample(walk, torch.zeros(4, 1, 1, 8), steps=3, members=5, seed=0)
        Members(5 on axis 1 of shape (4, 5, 3, 1, 8))
    """
    members = as_size(members, "members", least=2)
    seed = None if seed is None else as_count(seed, "seed", least=0)
    with runner_for(history, Steady.PASS if steps is None else steps, **options) as runner:
        runner.members = members
        stepper, adapt = runner.borrow(model), options.get("adapt")
        reached = reached_from(model, adapt)
        unseen = any(issubclass(type(part), _OTHER_SOURCES) for part in reached)
        unseen |= not own_names(reached).isdisjoint({"random", "rvs"})
        draws = Draws.GLOBAL if unseen else draws_of(model, adapt, dropout=True)
        array = runner.all_members(Sampler(runner, stepper, draws, seed, unseen=unseen).members)
    tensors = (as_tensor(part, "the members") for part in leaves(array))
    axis = 0 if isinstance(array, list) else 1
    if all(x.select(axis, 0).equal(member) for x in tensors for member in x.unbind(axis)[1:]):
        warn(f"all {members} members are equal. Does the model draw noise in eval mode?")
    return Members(array, axis=1)


class Sampler:
    """Makes a runner's members. The key of each rollout decides its masks and its other noise.

    The first rollout runs alone, to show the shape of each draw. If a later batch has a draw that
    does not grow with it, that batch is run again one rollout at a time, and so are all the rest.
    `unseen` says that the model may have sources of noise other than torch's global ones.
    """

    def __init__(
        self, runner: Runner, stepper: Stepper, draws: Draws, seed: int | None, *, unseen: bool
    ) -> None:
        self._runner, self._stepper, self._draws, self._unseen = runner, stepper, draws, unseen
        self._entropy = np.random.SeedSequence(seed)
        with seeded(draws, stepper.device, 0), _other_generators(0) if unseen else nullcontext():
            runner.rows()  # Its trial step must leave the global generators alone too.
        # Stock layers keep the batch on their first axis, unless `wrap` has put it elsewhere.
        laid_out = any(type(part) is Wrapped and part.input for part in modules_of(stepper.model))
        usual = stepper.plan is not None or (draws is Draws.NONE and not laid_out)
        self._axes = RowAxes(
            compares=not (usual or runner.is_one_batch or is_compiled(stepper.model))
        )
        self._has_compared = not self._axes.compares
        # A global generator fills a batch in order, so there a seed needs each rollout on its own.
        self._alone = (
            draws is Draws.GLOBAL
            and not runner.is_one_batch
            and (unseen or seed is not None or self._shares_draws())
        )
        if stepper.masks is not None:
            stepper.masks.axes = self._axes

    def members(self, chosen: slice, batch: Batch) -> Iterator[Tensor]:
        """Those of some samples, in groups `[members, rows, steps, ...]`."""
        # Members share a batch, and with it the work before their first dropout.
        count, together = self._runner.members, self._runner.rows() // len(batch.history)
        for done in range(0, count, together):
            group = range(done, min(count, done + together))
            keys = member_keys(self._entropy, range(chosen.start, chosen.stop), group)
            pred = self._unroll(replace(batch, copies=len(group), keys=keys))
            yield pred.unflatten(0, (len(group), -1))

    def _unroll(self, batch: Batch) -> Tensor:
        rows = batch.copies * len(batch.history)
        if rows == 1 or (self._has_compared and not self._alone):
            pred, self._has_compared = self._at_once(batch), True
            self._alone |= self._axes.shared
            if rows == 1 or not self._alone:
                return pred
        batch = batch.repeated()
        if self._alone:
            return torch.cat([self._at_once(batch.rows(slice(i, i + 1))) for i in range(rows)])
        with self._runner.untimed():
            first = self._unroll(batch.rows(slice(1)))
        return torch.cat([first, self._unroll(batch.rows(slice(1, None)))])

    def _at_once(self, batch: Batch) -> Tensor:
        assert batch.keys is not None
        with ExitStack() as stack:
            if self._draws is Draws.GLOBAL:
                key = int(batch.keys[0])
                stack.enter_context(Stream.of_key(key).drawing(Draws.GLOBAL, self._stepper.device))
                if self._unseen:
                    stack.enter_context(_other_generators(key))
            elif self._draws is Draws.PRIVATE:
                stack.enter_context(RowStreams(batch.keys, self._axes).pushed())
            return self._stepper.unroll(batch, self._runner.steps)

    def _shares_draws(self) -> bool:
        """Whether a step may make one draw for a whole batch, by trials that are not compiled."""
        axes = RowAxes(compares=True)
        with ExitStack() as undo, seeded(Draws.GLOBAL, self._stepper.device, 0):
            eager = uncompiled(self._stepper, undo)
            compiled = any(map(is_compiled_function, reached_from(eager.model, eager.adapt)))
            if compiled or not torch_private.has_thread_modes:
                return True
            for rows in (1, 2):
                keys = torch.zeros(rows, dtype=torch.int64, device="cpu")
                with RowStreams(keys, axes, watches=True).pushed():
                    eager.unroll(replace(self._runner.first(), copies=rows), 1)
        return axes.shared


@contextmanager
def _other_generators(key: int) -> Iterator[None]:
    """Seed NumPy's and Python's global generators for a block that has its turn on torch's."""
    before = np.random.get_state(), random.getstate()  # noqa: NPY002
    np.random.seed(divmod(key % 2**64, 2**32))  # noqa: NPY002
    random.seed(key % 2**64 + 2**64)  # Both use one algorithm, and would else give the same bits.
    try:
        yield
    finally:
        np.random.set_state(before[0])  # noqa: NPY002
        random.setstate(before[1])
