"""A warning for models whose answer on a GPU is not the one that they give on a CPU."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpfast.errors import warn
from cpfast.forecast.fast.capture.fourier import INVERSE
from cpfast.forecast.fast.phases import during, watching
from cpfast.kernels.fourier import real_inverse
from cpfast.torch_private import is_under_transform

_TOLERANCE = 1e-3


class InverseWatch(TorchFunctionMode):
    """Calls a model, and compares its inverse real FFTs with a CPU's. It changes no result.

    cuFFT picks its algorithm by the batch's size, so the first call of each size is watched.
    """

    def __init__(self, adapt: Callable[..., Tensor] | None) -> None:
        super().__init__()
        self._adapt = adapt
        self._sizes: set[int] = set()
        self._errors: list[Tensor] = []
        self._warned = False

    def __call__(self, model: Callable[..., Tensor], x: Tensor, /, **static: Tensor) -> Tensor:
        call, arguments = (model, (x,)) if self._adapt is None else (self._adapt, (model, x))
        rows = len(x) if isinstance(x, Tensor) else 1  # A graph is one.
        if self._warned or rows in self._sizes:
            return call(*arguments, **static)
        self._sizes.add(rows)
        self._errors.clear()
        with self, during(watching):
            frame = call(*arguments, **static)
        if (error := max(map(float, self._errors), default=0)) > _TOLERANCE:
            self._warned = True
            warn(
                f"the model inverts a spectrum that is not Hermitian, and this "
                f"GPU's answer differs from a CPU's by {error:.1%}. A band holds only on the "
                "device and at the batch size that it was calibrated with. To cure the model, "
                "invert its other axes first, zero the imaginary parts at frequency 0 and "
                "Nyquist's, and then call irfft."
            )
        return frame

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # The compiler traces this method, so it must meet nothing else in it.
        if not torch.compiler.is_compiling() and func in INVERSE and _has_values(result):
            given = dict(zip(("input", "s", "dim", "norm"), args, strict=False)) | (kwargs or {})
            given.setdefault("dim", INVERSE[func])
            with torch.no_grad(), suppress(torch.cuda.OutOfMemoryError):
                self._errors.append(_error(result, **given))
        return result


def _has_values(result: Tensor) -> bool:
    """Whether a GPU has computed it, and it can still be read once the model has returned."""
    return (
        type(result) is Tensor
        and result.is_cuda
        and result.dtype in (torch.float32, torch.float64)
        and not is_under_transform()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined]
        and not torch.cuda.is_current_stream_capturing()
    )


def _error(
    result: Tensor, input: Tensor, dim: Any, s: Any = None, norm: str | None = None, **_: Any
) -> Tensor:
    if dim is None:
        dim = range(-(result.ndim if s is None else len(s)), 0)
    dims = list(dim) if isinstance(dim, Iterable) else [dim]
    expected = real_inverse(input, [result.shape[axis] for axis in dims], dims, norm)
    return ((result - expected).norm() / expected.norm()).nan_to_num()
