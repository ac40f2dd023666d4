"""What all rollouts share: checked inputs, borrowed models, batches and progress."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, reduce
from itertools import islice
from typing import Any, Self, TypedDict, TypeVar, Unpack

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from cpfast.arguments import as_bytes, as_count
from cpfast.arrays.convert import Data, Result, like
from cpfast.arrays.devices import on_huge_pages
from cpfast.forecast.arguments import (
    MOST_REPEATS,
    Device,
    Fast,
    as_device,
    as_fast,
    as_frames,
    as_inputs,
    as_size,
    check_fits,
)
from cpfast.forecast.batch import (
    Batch,
    as_forcing,
    as_state,
    as_static,
    by_step,
    for_steps,
    state_of,
)
from cpfast.forecast.conventions import keywords
from cpfast.forecast.conventions.exported import runnable
from cpfast.forecast.conventions.feedback import Channels, as_feedback, feedback_of
from cpfast.forecast.conventions.wrapping import check_takes, fields_for
from cpfast.forecast.fast.job import Job
from cpfast.forecast.fast.paths import choose_path
from cpfast.forecast.fast.timing import Schedule
from cpfast.forecast.float_types import HALF, at_least_float32, is_shell, taking_float32
from cpfast.forecast.hidden_state import HiddenState
from cpfast.forecast.masks import Masks
from cpfast.forecast.memory import Trial, holds_state_for, is_small, rows_within
from cpfast.forecast.meshes.reading import are_meshes
from cpfast.forecast.model_state import attribute_set, borrowed, device_of, dtype_of
from cpfast.forecast.stepping import Model, Stepper
from cpfast.kernels import Moments
from cpfast.kernels.layout import Workspace
from cpfast.labels.labels import has_names
from cpfast.progress import progress_bar

T = TypeVar("T")
Inputs = Data | Mapping[str, Any] | Iterable[Any] | Dataset[Any]
Groups = Callable[[slice, Batch], Iterable[Tensor]]
"""Gives the members of some samples, in groups `[members, rows, steps, ...]`."""


class Steady(Enum):
    """In place of a number of steps: one pass of a steady operator."""

    PASS = auto()


class Options(TypedDict, total=False):
    """The keyword arguments of `rollout`, which every forecast function takes."""

    static: Mapping[str, Any] | None
    forcing: Mapping[str, Any] | None
    state: Any
    feedback: Channels | None
    adapt: Model | None
    batch_size: int | None
    max_memory: int | str | None
    device: Device | None
    progress: bool
    fast: Fast
    meshes: bool


class Runner(ExitStack):
    """One call's rollouts. Leaving the `with` block hands back every model that it borrowed."""

    def __init__(self, history: Inputs, steps: int | Steady, **options: Unpack[Options]) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"there is no option {unknown[0]!r}. Rollouts take {known}.")
        if options.get("meshes") or are_meshes(history):
            raise TypeError(
                "symmetries move the cells of a grid, so the samples must form one array. Meshes "
                "and loaders do not."
            )
        self._steady = steps is Steady.PASS
        self._sample: Mapping[str, Data] = {}
        if self._steady and isinstance(history, Mapping) and not has_names(history):
            if "x" not in history:
                raise ValueError(
                    f"the dict has the keys {list(history)}. The input must be under 'x'."
                )
            self._sample = {k: v for k, v in history.items() if hasattr(v, "shape")}
            history = history["x"]
        if self._steady:
            self.history, self.steps = as_inputs(history, "x")[:, None], 1
        else:
            self.history = as_frames(history, "history")
            self.steps = as_size(steps, "steps")
        self._original = history
        n = len(self.history)
        self._static = as_static(options.get("static"), n, history)
        self._forcing = for_steps(as_forcing(options.get("forcing"), n, history), self.steps)
        self._state = as_state(options.get("state"), n, frames=history)
        self._feedback = as_feedback(options.get("feedback"))
        self._changing = [*self._forcing, *(() if self._state is None else ["state"])]
        check_once([*self._static, *self._changing])
        self._adapt = options.get("adapt")
        if self._adapt is not None and not callable(self._adapt):
            raise TypeError(f"adapt is {self._adapt!r}. Pass a function of (model, x).")
        size, memory = options.get("batch_size"), options.get("max_memory")
        if size is not None and memory is not None:
            raise ValueError("both batch_size and max_memory were given. Choose one.")
        self._rows = None if size is None else as_count(size, "batch_size")
        self._memory = None if memory is None else as_bytes(memory, "max_memory")
        device = options.get("device")
        self._device = None if device is None else as_device(device)
        self._progress = options.get("progress", False)
        self._fast = as_fast(options.get("fast", True))
        # torch's ways need more memory than the kernels, by whose needs a batch is sized.
        pinned = memory is not None or torch.are_deterministic_algorithms_enabled()
        self._schedule = Schedule() if self._fast is True and not pinned else None
        self._steppers: list[Stepper] = []
        self._bar: Any = None
        self.members = 1
        """How often each model will roll out each sample. Set it before borrowing."""

    def __enter__(self) -> Self:
        self.enter_context(torch.no_grad())
        return self

    def borrow(self, model: Model, switch_on: Callable[[Stepper], Masks] | None = None) -> Stepper:
        """Make `model` ready to run until the `with` block ends: in eval mode, then `switch_on`."""
        return self.borrow_all({"model": model}, switch_on)[0]

    def borrow_all(
        self, models: Mapping[str, Model], switch_on: Callable[[Stepper], Masks] | None = None
    ) -> list[Stepper]:
        """Like `borrow`, for all the models of the call, by their names in messages."""
        models = {name: runnable(model) for name, model in models.items()}
        for name, model in models.items():
            if not callable(model):
                raise TypeError(
                    f"{name} is a {type(model).__name__}. It must be a torch module "
                    "or a function from [batch, time * channel, *space] to the next frame."
                )
            if self._adapt is None:
                check_takes(model, self._changing, name)
        devices = [self._device or device_of(m) or self.history.device for m in models.values()]
        for model in [self._adapt] if self._adapt else models.values():
            fields = as_static(fields_for(model, self._sample), len(self.history), self._original)
            self._static = fields | self._static
        for name in keywords.geometry(self._static):
            shapes = self._static[name]
            if shapes.stride(0) and not shapes.equal(shapes[:1].expand_as(shapes)):
                self._rows = 1
        steppers = []
        lent = self.enter_context(borrowed(list(models.values()), devices, self._adapt))
        for model, device in zip(lent, devices, strict=True):
            stepper = self._stepper(model, device)
            steppers.append(replace(stepper, masks=switch_on(stepper)) if switch_on else stepper)
        rollouts = len(self.history) * self.members
        extras = bool(self._static or self._changing) or any(s.feedback for s in steppers)
        job = Job(self.history, self.steps, rollouts, self._rows, extras, Workspace())
        self._steppers = [
            replace(
                choose_path(stepper, job, bool(self._fast), self._schedule),
                hidden=HiddenState.of(stepper.model, self._adapt),
            )
            for stepper in steppers
        ]
        return self._steppers

    def _stepper(self, model: Model, device: torch.device) -> Stepper:
        dtype = dtype_of(model) or at_least_float32(self.history.dtype)
        by_name = keywords.leads_with(model, [*self._static, *self._changing])
        casts = is_shell(model)
        if self._adapt and dtype in HALF and not casts and isinstance(model, nn.Module):
            casts = not any(isinstance(part, torch.jit.ScriptModule) for part in model.modules())
            if casts:  # A scripted module takes no hooks.
                self.enter_context(taking_float32(model))
        return Stepper(
            model,
            device,
            dtype,
            self._adapt or (keywords.call if by_name else None),
            steady=self._steady,
            feedback=feedback_of(model, self._feedback),
            takes_float32=casts,
        )

    @cached_property
    def _trials(self) -> list[Trial]:
        return [Trial(stepper, self.first()) for stepper in self._steppers]

    @cached_property
    def is_one_batch(self) -> bool:
        """Whether a model's own state is for all the samples, so that they must stay together."""
        n = len(self.history)
        may_be = 1 < n <= (self._rows or n) and self._memory is None
        return may_be and any(holds_state_for(n, trial) for trial in self._trials)

    def rows(self) -> int:
        """How many rollouts go through a model at once."""
        if self.is_one_batch:
            return len(self.history)
        if self._rows is None:
            self._rows = self._fitting_rows(len(self.history) * self.members)
        return self._rows

    def _fitting_rows(self, rollouts: int) -> int:
        row = self.first()
        if rollouts == 1 or (self._memory is None and is_small(row, rollouts)):
            return rollouts
        rows = min(rows_within(self._memory, trial, self.steps) for trial in self._trials)
        # A CPU's default only suits its cache, so a few rollouts more beat a batch of their own.
        is_soft = self._memory is None and all(s.device.type == "cpu" for s in self._steppers)
        return max(rows, rollouts) if is_soft and 4 * rollouts <= 5 * rows else rows

    def first(self) -> Batch:
        """The first sample, for a trial."""
        return self._batch(slice(0, 1))

    def untimed(self) -> AbstractContextManager[None]:
        """A block for rollouts of a batch size that is not worth timing on a GPU."""
        return attribute_set(self._schedule or Schedule(), "steps", 0)

    def batches(self, members: int, together: int = 1) -> Iterator[tuple[slice, Batch]]:
        """Each batch with its samples, leaving room for `together` of each one's `members`."""
        n = len(self.history)
        rows = n if self.is_one_batch else max(1, self.rows() // together)
        if self._progress:
            self._bar = self.enter_context(
                progress_bar(total=members * n, desc="forecast", unit="rollout")
            )
        for start in range(0, n, rows):
            samples = slice(start, min(n, start + rows))
            if self._schedule is not None:
                size = samples.stop - start
                alike = n // rows if size == rows else 1
                groups = math.ceil(self.members / min(together, self.rows() // size))
                self._schedule.steps = alike * groups * self.steps
            yield samples, self._batch(samples)
            if self._bar is not None:
                self._bar.update(members * samples.stop - self._bar.n)

    def collect(self, stepper: Stepper) -> Result:
        """The rollouts of all samples."""
        parts = (
            (samples, [stepper.unroll(batch, self.steps)]) for samples, batch in self.batches(1)
        )
        return self._gather(1, parts)[0]

    def moments(self, count: int, members: Groups, together: int = 1) -> tuple[Result, Result]:
        """Mean and std over `count` members."""

        def parts() -> Iterator[tuple[slice, list[Tensor]]]:
            for samples, batch in self.batches(count, together):
                moments = Moments()
                for group in self._checked(members(samples, batch)):
                    moments.update(group.to(self._steppers[0].device, self._dtype()))
                yield samples, [moments.mean, moments.std]

        mean, std = self._gather(2, parts())
        return mean, std

    def all_members(self, members: Groups) -> Result:
        """`[n, members, steps, ...]`."""
        parts = (
            (samples, [torch.cat([*self._checked(members(samples, batch))]).transpose(0, 1)])
            for samples, batch in self.batches(self.members, self.members)
        )
        return self._gather(1, parts, (self.members,))[0]

    def _checked(self, groups: Iterable[Tensor]) -> Iterator[Tensor]:
        shapes = set()
        for group in groups:
            shapes.add(group.shape[3:])
            self._check_alike(shapes)
            yield group
            if self._bar is not None:
                self._bar.update(group.shape[0] * group.shape[1])

    def _gather(
        self, count: int, parts: Iterable[tuple[slice, list[Tensor]]], members: tuple[int, ...] = ()
    ) -> list[Result]:
        """Join `count` results. The shape of a frame is known only from the first part."""
        n, dtype, device = len(self.history), self._dtype(), self.history.device
        axis, results = 1 + len(members), list[Tensor]()
        if not self._steady:  # The history tells about how large they are, before any work.
            self._check_fits(count, (n, *members, self.steps, *self.history.shape[2:]))
        for samples, values in parts:
            if len(values[0]) == n:  # A single batch needs no copy.
                results = [value.to(device, dtype).contiguous() for value in values]
                continue
            if not results:
                self._check_fits(count, shape := (n, *values[0].shape[1:]))
                results = [
                    on_huge_pages(self.history.new_empty(shape, dtype=dtype)) for _ in values
                ]
            self._check_alike({results[0].shape[axis + 1 :], values[0].shape[axis + 1 :]})
            for result, value in zip(results, values, strict=True):
                result[samples] = value
        return [like(x.squeeze(axis) if self._steady else x, self._original) for x in results]

    def _check_alike(self, shapes: set[torch.Size]) -> None:
        if len(shapes) > 1:
            first, second = sorted(map(tuple, shapes))
            raise ValueError(
                f"one output has shape {first} and another {second}. They must be "
                "equal for all samples and members."
            )

    def _batch(self, samples: slice) -> Batch:
        history = self.history[samples]
        return Batch(
            history,
            {name: value[samples] for name, value in self._static.items()},
            forcing=by_step(self._forcing, samples, len(history)),
            state=state_of(self._state, samples, len(history)),
        )

    def _dtype(self) -> torch.dtype:
        dtypes = [self.history.dtype, *(stepper.dtype for stepper in self._steppers)]
        return reduce(torch.promote_types, dtypes, torch.float)

    def _check_fits(self, count: int, shape: tuple[int, ...]) -> None:
        check_fits(
            f"the result, of shape {shape},",
            count * math.prod(shape) * self._dtype().itemsize,
            "Lower steps, or pass fewer samples at a time.",
            self.history.device,
        )


def check_once(names: list[str]) -> None:
    """Refuse a keyword that the model would get more than once."""
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"static, forcing and state give the model {twice[0]!r} twice. Give it once."
        )


def as_members(members: Iterable[T], name: str) -> list[T]:
    """Return `members` as a list of at least two, which a standard deviation needs."""
    # A Sequential iterates, but over the layers of one model.
    if not isinstance(members, Iterable) or isinstance(members, nn.Sequential | Mapping):
        raise TypeError(f"{name} is one {type(members).__name__}. Pass a list of {name}.")
    listed = list(islice(members, MOST_REPEATS + 1))
    if len(listed) > MOST_REPEATS:
        raise ValueError(f"{name} has more entries than the limit of {MOST_REPEATS:,}.")
    if len(listed) < 2:
        raise ValueError(f"{name} has {len(listed)} entries. A std needs at least 2.")
    return listed
