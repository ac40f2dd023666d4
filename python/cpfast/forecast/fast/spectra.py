"""A warning for models whose answer on a GPU is not the one that they give on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cpfast.errors import warn
from cpfast.kernels.fourier import real_inverse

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
        if self._warned or len(x) in self._sizes:
            return call(*arguments, **static)
        self._sizes.add(len(x))
        self._errors.clear()
        with self:
            frame = call(*arguments, **static)
        if self._errors and (error := float(torch.stack(self._errors).amax())) > _TOLERANCE:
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
        if func in _DEFAULT_DIMS and result.dtype in (torch.float32, torch.float64):
            given = dict(zip(("input", "s", "dim", "norm"), args, strict=False)) | (kwargs or {})
            dims = given.get("dim", _DEFAULT_DIMS[func])
            if dims is None:
                dims = range(-len(given.get("s") or result.shape), 0)
            dims = [dims] if isinstance(dims, int) else list(dims)
            sizes = [result.shape[dim] for dim in dims]
            expected = real_inverse(given["input"], sizes, dims, given.get("norm"))
            self._errors.append(((result - expected).norm() / expected.norm()).nan_to_num().float())
        return result


_DEFAULT_DIMS = {torch.fft.irfft: -1, torch.fft.irfft2: (-2, -1), torch.fft.irfftn: None}
