"""When the kernels can stand in for torch, and how closely they must agree with it."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cpfast.forecast.fast.capture.graph import mapped

TOLERANCE = 1e-5
"""The relative error up to which the kernels agree with torch."""
_PRODUCTS = {
    torch.conv1d, torch.conv2d, torch.conv3d, functional.linear, torch.einsum, torch.tensordot,
    torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__,
}  # fmt: skip
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}


def difference(compute: Callable[[], Tensor], expected: Tensor) -> float:
    """The relative error of a result, leaving out failed samples; inf if it cannot be computed."""
    try:
        found, expected = (values.nan_to_num(0, 0, 0) for values in (compute(), expected))
        return float((found.sub_(expected).norm() / expected.norm()).nan_to_num(1, 1))
    except RuntimeError:  # cuFFT, cuBLAS and cuDNN each have their own words for a lack of memory.
        return math.inf


def failed_rows(field: Tensor, space: Sequence[int], channels: int) -> Tensor | None:
    """Which rows of a spectral convolution's result are not finite, if any are.

    A transform spreads such a value along whole lines, so each shows on a face of the grid.
    """
    grid, axes = field[..., :channels].unflatten(1, space), range(1, len(space) + 1)
    faces = [grid.select(axis, 0).sum(tuple(axes)) for axis in axes]
    total = sum(faces[1:], faces[0])
    return None if math.isfinite(total.sum()) else ~total.isfinite()


def rounding_flags() -> Hashable:
    """The settings that decide whether torch rounds products to TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # From torch 2.9, reading the older flags may be an error.
        return cudnn.enabled, cudnn.conv.fp32_precision, matmul.fp32_precision
    return cudnn.enabled, cudnn.allow_tf32, matmul.allow_tf32


class ExactProducts(TorchFunctionMode):
    """Forms the products of a float32 model in float64, so that none is rounded to TF32.

    torch's own flags for that are shared by all threads, but a mode belongs to one.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        args, kwargs = mapped(_widened, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result.to(_NARROWER.get(result.dtype, result.dtype))


def _widened(value: object) -> object:
    return value.to(_WIDER.get(value.dtype, value.dtype)) if isinstance(value, Tensor) else value
