"""How much memory a model takes for one sample, measured on a trial step."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpfast.forecast.stepping import Batch, Stepper

# Operators hold workspaces that Python never sees.
_WORKSPACE_FACTOR = 2


def bytes_per_row(stepper: Stepper, row: Batch, steps: int) -> int:
    """Estimate the peak memory that each row of a batch adds to a rollout."""
    if stepper.plan is not None:
        return stepper.plan.bytes_per_row(row.history, steps)
    # A compiled model would be compiled again for the trial. There is none without dynamo loaded.
    compiling = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if compiling else nullcontext(), _Peak() as peak:
        frame = stepper.unroll(row, 1)
    # The frames, their stack, and the stack in the result's type.
    return _WORKSPACE_FACTOR * peak.most + row.history.nbytes + 4 * steps * frame.nbytes


class _Peak(TorchFunctionMode):
    """Follows the tensors that torch functions create, and notes the most bytes alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.most = 0
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __enter__(self) -> "_Peak":
        return super().__enter__()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(tensor) for tensor in _owners(args)}
        created = {id(tensor): tensor for tensor in _owners(result) if id(tensor) not in given}
        if created:
            self._alive.update(created)
            self.most = max(self.most, sum(tensor.nbytes for tensor in self._alive.values()))
        return result


def _owners(value: object) -> Iterator[Tensor]:
    """The dense tensors that own the memory behind `value`; a view costs nothing."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield value if value._base is None else value._base
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _owners(item)
