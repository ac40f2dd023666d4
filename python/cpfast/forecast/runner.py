"""What all rollouts share: checked inputs, borrowed models, batches and progress."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from functools import reduce
from itertools import islice
from typing import Any, Self, TypedDict, TypeVar, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from cpfast.arguments import as_bytes, as_count
from cpfast.arrays.convert import Array, Data, as_raw_tensor, as_tensor, like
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
    check_same_order,
    without_names,
)
from cpfast.forecast.conventions import keywords
from cpfast.forecast.conventions.wrapping import fields_for
from cpfast.forecast.fast.job import Job
from cpfast.forecast.fast.paths import choose_path
from cpfast.forecast.fast.timing import Schedule
from cpfast.forecast.masks import Masks
from cpfast.forecast.memory import rows_within
from cpfast.forecast.model_state import borrowed, device_of, dtype_of
from cpfast.forecast.stepping import Batch, Model, Stepper
from cpfast.kernels import Moments
from cpfast.kernels.layout import Workspace
from cpfast.labels.labels import has_names
from cpfast.progress import progress_bar

T = TypeVar("T")
Inputs = Data | Mapping[str, Data]


class Steady(Enum):
    """In place of a number of steps: one pass of a steady operator."""

    PASS = auto()


class Options(TypedDict, total=False):
    """The keyword arguments of `rollout`, which every forecast function takes."""

    static: Mapping[str, Data] | None
    adapt: Model | None
    batch_size: int | None
    max_memory: int | str | None
    device: Device | None
    progress: bool
    fast: Fast


class Runner(ExitStack):
    """One call's rollouts. Leaving the `with` block hands back every model that it borrowed."""

    def __init__(self, history: Inputs, steps: int | Steady, **options: Unpack[Options]) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"there is no option {unknown[0]!r}. Rollouts take {known}.")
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
        self._static = self._as_static(options.get("static"))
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
        for name, model in models.items():
            if not callable(model):
                raise TypeError(
                    f"{name} is a {type(model).__name__}. It must be a torch module "
                    "or a function from [batch, time * channel, *space] to the next frame."
                )
        devices = [self._device or device_of(m) or self.history.device for m in models.values()]
        for model in [self._adapt] if self._adapt else models.values():
            self._static = self._as_static(fields_for(model, self._sample)) | self._static
        for name in keywords.geometry(self._static):
            shapes = self._static[name]
            if shapes.stride(0) and not shapes.equal(shapes[:1].expand_as(shapes)):
                self.one_at_a_time()
        steppers = []
        lent = self.enter_context(borrowed(list(models.values()), devices, self._adapt))
        for model, device in zip(lent, devices, strict=True):
            dtype = dtype_of(model) or torch.promote_types(self.history.dtype, torch.float32)
            by_name = keywords.call if keywords.leads_with(model, self._static) else None
            adapt = self._adapt or by_name
            stepper = Stepper(model, device, dtype, adapt, steady=self._steady)
            steppers.append(replace(stepper, masks=switch_on(stepper)) if switch_on else stepper)
        rollouts = len(self.history) * self.members
        job = Job(self.history, self.steps, rollouts, self._rows, bool(self._static), Workspace())
        self._steppers = [choose_path(s, job, bool(self._fast), self._schedule) for s in steppers]
        return self._steppers

    def rows(self) -> int:
        """How many rollouts go through a model at once."""
        if self._rows is None:
            row = self.first()
            self._rows = min(rows_within(self._memory, s, row, self.steps) for s in self._steppers)
        return self._rows

    def first(self) -> Batch:
        """The first sample, for a trial."""
        return self._batch(slice(0, 1))

    def one_at_a_time(self) -> None:
        """Give the model a single rollout in each call, whatever the options say."""
        self._rows = 1

    def batches(self, members: int, together: int = 1) -> Iterator[tuple[slice, Batch]]:
        """Each batch with its samples, leaving room for `together` of each one's `members`."""
        n, rows = len(self.history), max(1, self.rows() // together)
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

    def collect(self, stepper: Stepper) -> Array:
        """The rollouts of all samples."""
        parts = (
            (samples, [stepper.unroll(batch, self.steps)]) for samples, batch in self.batches(1)
        )
        return self._gather(1, parts)[0]

    def moments(
        self, count: int, members: Callable[[slice, Batch], Iterable[Tensor]], together: int = 1
    ) -> tuple[Array, Array]:
        """Mean and std over `count` members, which come in groups `[members, rows, steps, ...]`."""

        def parts() -> Iterator[tuple[slice, list[Tensor]]]:
            for samples, batch in self.batches(count, together):
                moments, shapes = Moments(), set()
                for group in members(samples, batch):
                    shapes.add(group.shape[2:])
                    self._check_alike(shapes)
                    moments.update(group.to(self._steppers[0].device, self._dtype()))
                    if self._bar is not None:
                        self._bar.update(group.shape[0] * group.shape[1])
                yield samples, [moments.mean, moments.std]

        mean, std = self._gather(2, parts())
        return mean, std

    def _gather(self, count: int, parts: Iterable[tuple[slice, list[Tensor]]]) -> list[Array]:
        """Join `count` results. A steady operator's shape is known only from its first part."""
        results = [] if self._steady else self._empty(count, self.history.shape[2:])
        for samples, values in parts:
            results = results or self._empty(count, values[0].shape[2:])
            self._check_alike({results[0].shape[1:], values[0].shape[1:]})
            for index, value in enumerate(values):
                if len(value) == len(self.history):  # A single batch needs no copy.
                    results[index] = value.to(results[index]).contiguous()
                else:
                    results[index][samples] = value
        return [like(part[:, 0] if self._steady else part, self._original) for part in results]

    def _check_alike(self, shapes: set[torch.Size]) -> None:
        if len(shapes) > 1:
            first, second = sorted(tuple(shape[1:]) for shape in shapes)
            raise ValueError(
                f"one output has shape {first} and another {second}. They must be "
                "equal for all samples and members."
            )

    def _as_static(self, static: Mapping[str, Data] | None) -> dict[str, Tensor]:
        fields = _as_static(static, len(self.history))
        for name, field in (static or {}).items():
            check_same_order(field, self._original, f"static[{name!r}]")
        return fields

    def _batch(self, samples: slice) -> Batch:
        static = {name: value[samples] for name, value in self._static.items()}
        return Batch(self.history[samples], static)

    def _dtype(self) -> torch.dtype:
        dtypes = [self.history.dtype, *(stepper.dtype for stepper in self._steppers)]
        return reduce(torch.promote_types, dtypes, torch.float)

    def _empty(self, count: int, frame: torch.Size) -> list[Tensor]:
        shape, dtype = (len(self.history), self.steps, *frame), self._dtype()
        check_fits(
            f"the result, of shape {shape},",
            count * math.prod(shape) * dtype.itemsize,
            "Lower steps, or pass fewer samples at a time.",
            self.history.device,
        )
        return [on_huge_pages(self.history.new_empty(shape, dtype=dtype)) for _ in range(count)]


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


def _as_static(static: Mapping[str, Data] | None, n: int) -> dict[str, Tensor]:
    if static is None:
        return {}
    if not isinstance(static, Mapping) or not all(isinstance(name, str) for name in static):
        raise TypeError(
            f"static is a {type(static).__name__}. Pass a dict from the model's keyword "
            "names to arrays, such as {'force': force}."
        )
    fields = {}
    for name, array in static.items():
        convert = as_tensor if isinstance(array, np.ma.MaskedArray) else as_raw_tensor
        value = convert(without_names(array), f"static[{name!r}]")
        if value.ndim == 0 or len(value) not in (1, n):
            raise ValueError(
                f"static[{name!r}] has shape {tuple(value.shape)}. Its first axis must "
                f"be {n}, one entry a sample, or 1 to share it; add that axis with [None]."
            )
        fields[name] = value.expand(n, *value.shape[1:])
    return fields
