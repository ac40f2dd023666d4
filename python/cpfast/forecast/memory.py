"""How many rollouts fit in a batch, from the memory that one takes on a trial step."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpfast import torch_private
from cpfast.forecast.conventions.exported import Exported
from cpfast.forecast.conventions.foreign import Foreign
from cpfast.forecast.fast.capture.placeholders import deferred_of
from cpfast.forecast.fast.phases import preparing
from cpfast.forecast.model_state import attribute_set
from cpfast.forecast.randomness import Draws, Stream
from cpfast.forecast.stepping import Batch, Stepper
from cpfast.forecast.trees import leaves
from cpfast.torch_private import (
    modules_of,
    uncompiled_attributes,
    uncompiled_function,
)

# Operators hold workspaces that Python never sees.
_WORKSPACE_FACTOR = 2
# A plan reuses its memory, so its batch should stay in the cache and give every thread work.
_PLAN_MEMORY_PER_THREAD = 12 * 2**20
# A model frees its activations at each step. glibc keeps at most this much for the next one,
# however many threads there are, and faulting the rest in again costs as much as the arithmetic.
_MODEL_MEMORY = 64 * 2**20
# Capture's work in Python is the same for any batch, and the kernels need no workspace.
_CAPTURED_MEMORY = 4 * _MODEL_MEMORY
_ACCELERATOR_MEMORY = 2 * 2**30
# So few values fit in one batch whatever the model, with a row counted as at least the second.
_FEW_VALUES, _LEAST_ROW = 2**14, 2**9
# What NumPy and JAX allocate cannot be seen, so it is taken to be this many times their input.
_FOREIGN_FACTOR = 64
_RANDOM = re.compile(
    r"rand(n|int|perm)?(_like)?$|random_|normal_?$|uniform_|bernoulli|multinomial|poisson$|"
    r"exponential_|cauchy_|geometric_|standard_gamma|dirichlet|gumbel|dropout"
)


def is_small(row: Batch, rollouts: int) -> bool:
    """Whether so many rollouts like `row` need no trial to go in one batch."""
    values = sum(tensor.numel() for tensor in leaves([row.history, row.static, row.state]))
    return rollouts * max(values, _LEAST_ROW) <= _FEW_VALUES


@dataclass(frozen=True)
class Trial:
    """A step on one row, which is taken at most once, and only if a question needs it."""

    stepper: Stepper
    row: Batch

    @cached_property
    def outcome(self) -> tuple[int, Tensor]:
        """Its peak memory and its frame. The stepper puts the model's state back afterwards."""
        with ExitStack() as undo:
            eager = uncompiled(self.stepper, undo)
            with _Peak() as peak:
                frame = eager.unroll(self.row, 1)
        return peak.most, frame


def holds_state_for(samples: int, trial: Trial) -> bool:
    """Whether the model's own state has a row for each sample, as after a run on all of them."""

    def has_rows(values: object) -> bool:
        shapes = (getattr(leaf, "shape", ()) for leaf in leaves(values))
        return any(len(shape) > 1 and samples in shape[:2] for shape in shapes)

    if (hidden := trial.stepper.hidden) is None or not has_rows(hidden.arrays):
        return False
    try:
        _ = trial.outcome
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return True  # Any other fault shows again in the rollout itself.
    return has_rows(hidden.replaced)


def rows_within(memory: int | None, trial: Trial, steps: int) -> int:
    """How many rollouts like the trial's fit in `memory` bytes, or by default suit the device."""
    stepper = trial.stepper
    for module in modules_of(stepper.model):
        if isinstance(module, Exported) and module.rows:
            return module.rows  # A smaller batch would be filled up to this.
    size = _bytes_per_row(trial, steps)
    if memory or stepper.device.type != "cpu":
        return max(1, (memory or _ACCELERATOR_MEMORY) // size)
    threads = torch.get_num_threads()
    if stepper.plan is not None:
        return max(1, _PLAN_MEMORY_PER_THREAD // size * threads)
    # glibc keeps twice the largest block below 32 MiB that it has freed. No page of it is touched.
    torch.empty(_MODEL_MEMORY // 2 - 2**16, dtype=torch.uint8, device="cpu")
    captured = stepper.lowering is not None and stepper.lowering.enabled
    rows = max(1, (_CAPTURED_MEMORY if captured else _MODEL_MEMORY) // size)
    # Many operators deal whole rows out to the threads.
    return rows - rows % threads or rows


def _bytes_per_row(trial: Trial, steps: int) -> int:
    """Estimate the peak memory that each row of a batch adds to a rollout."""
    stepper, row = trial.stepper, trial.row
    if stepper.plan is not None:
        return stepper.plan.bytes_per_row(row.history, steps)
    if any(type(vars(module).get("model")) is Foreign for module in modules_of(stepper.model)):
        return (_FOREIGN_FACTOR + 4 * steps) * row.history.nbytes
    most, frame = trial.outcome
    # The frames, and their copies by a transform and in the result's type.
    return _WORKSPACE_FACTOR * most + row.history.nbytes + 4 * steps * frame.nbytes


def uncompiled(stepper: Stepper, undo: ExitStack) -> Stepper:
    """A compiled model would be compiled again for the trial, and hide its tensors from it.

    torch's own switch for this, `set_stance`, acts on all threads.
    """
    for module in modules_of(stepper.model):
        for name, value in uncompiled_attributes(module):
            undo.enter_context(attribute_set(module, name, value))
    model, adapt = map(uncompiled_function, (stepper.model, stepper.adapt))
    return replace(stepper, model=model, adapt=adapt)


class _Peak(TorchFunctionMode):
    """Follows the tensors that torch functions create, and notes the most bytes alive at once.

    Their random numbers come from elsewhere, so the rollouts get those of a plain loop.
    """

    def __init__(self) -> None:
        super().__init__()
        self.most = 0
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __enter__(self) -> "_Peak":
        return super().__enter__()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or preparing.get():
            return func(*args, **kwargs)
        if _is_random(getattr(func, "__name__", "")) and kwargs.get("training") is not False:
            with Stream(0).drawing(Draws.PRIVATE):
                result = func(*args, **{k: v for k, v in kwargs.items() if k != "generator"})
        else:
            result = func(*args, **kwargs)
        if not (found := [*_owners(result)]):
            return result
        given = {id(tensor) for tensor in _owners(args)}
        if created := {id(tensor): tensor for tensor in found if id(tensor) not in given}:
            self._alive.update(created)
            self.most = max(self.most, sum(tensor.nbytes for tensor in self._alive.values()))
        return result


@lru_cache(maxsize=1024)
def _is_random(name: str) -> bool:
    return _RANDOM.search(name) is not None


def _owners(value: object) -> Iterator[Tensor]:
    """The dense tensors that own the memory behind `value`; a view costs nothing."""
    if isinstance(value, Tensor) and not deferred_of(value) and value.layout == torch.strided:
        yield value if (base := torch_private.base_of(value)) is None else base
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _owners(item)
