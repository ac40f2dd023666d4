"""What describes an operation, and its registration in `torch.ops.cpfast`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpfast.kernels import backends, native
from cpfast.kernels.trials import Trial

_LIBRARY = torch.library.Library("cpfast", "DEF")  # The operators last as long as this object.


class Operator(NamedTuple):
    """An operation as a torch operator, which `torch.compile` can trace through."""

    schema: str
    by_kernel: Callable[..., Any]
    """Allocates the outputs, and launches the kernel by its first argument, a `native.Run`."""
    by_torch: Callable[..., Any]
    """The reference, which also serves devices without kernels."""
    fits: Callable[..., bool] = lambda *_: True
    """Whether the kernel can take these arguments. The reference serves those that it cannot."""


@dataclass
class Operation:
    """csrc/core states what each one computes. Its operands must already be valid."""

    name: str
    trial: Trial
    exact: bool = True
    """Whether every back end gives the same bits."""
    operator: Operator | None = None
    """None for one that chooses its own back end: a layer, or one that reads lists of tensors."""

    def register(self) -> None:
        if self.operator is None:
            return
        # torch.library.custom_op would cost twice as much a call, and over a second on the first.
        _LIBRARY.define(self.name + self.operator.schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(self.name, self.dispatch, "CompositeExplicitAutograd")
        shapes_only = functools.partial(self.operator.by_kernel, lambda *_: None)
        torch.library.register_fake(f"cpfast::{self.name}", shapes_only, lib=_LIBRARY)
        self.call: Callable[..., Any] = getattr(torch.ops.cpfast, self.name).default

    def dispatch(self, *arguments: Any) -> Any:
        assert self.operator is not None
        first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
        if backends.has_native(first.device) and self.operator.fits(*arguments):
            return self.operator.by_kernel(native.launch, *arguments)
        return self.operator.by_torch(*arguments)
