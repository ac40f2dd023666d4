"""Files from `torch.save` that hold a tensor or a dict of them, and safetensors."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.stamps import Stamp
from cpfast.data.errors import DataError, damaged
from cpfast.data.sources.base import Selection, Source, Variable


class PyTorch(Source):
    format = "pytorch"

    def __init__(self, stamp: Stamp) -> None:
        super().__init__(stamp)
        self._tensors = dict(_tensors(self._load(), ""))

    def _load(self) -> object:
        try:
            return torch.load(
                self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path)
            )
        except pickle.UnpicklingError as error:
            if re.search(
                r"unsupported (global|class)|only (build|create|append)", str(error), re.I
            ):
                raise DataError(
                    f"{self.path} holds Python objects other than tensors, which could run code "
                    "when loaded. Save a dict of tensors with torch.save."
                ) from error
            raise DataError(
                f"{self.path} is not a pickle that torch.load reads with weights_only=True. Save "
                "a dict of tensors with torch.save and its default pickle_protocol."
            ) from error
        except IndexError as error:  # The unpickler has read past the end.
            raise damaged(self.path, "it ends before its list of tensors does.") from error

    def arrays(self) -> dict[str, Variable]:
        return {
            name: Variable(tuple(tensor.shape), _numpy(tensor.new_empty(0)).dtype)
            for name, tensor in self._tensors.items()
        }

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        return _numpy(self._tensors[name][selection])

    def close(self) -> None:
        self._tensors = {}


class Safetensors(PyTorch):
    format = "safetensors"

    def _load(self) -> object:
        from safetensors.torch import load_file

        return load_file(self.path)  # The tensors are views of the mapped file.


def _tensors(content: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        if content.layout == torch.strided and not content.is_quantized:
            yield name or "array", content.detach()
    elif isinstance(content, dict):
        for key, item in content.items():
            yield from _tensors(item, f"{name}/{key}" if name else str(key))
    elif isinstance(content, list | tuple):
        yield from _tensors(dict(enumerate(content)), name)


def _numpy(tensor: Tensor) -> NDArray[Any]:
    """Narrow floats are widened by NumPy, because torch's threads hang in a forked process."""
    if tensor.is_complex():
        return tensor.to(torch.complex128).numpy(force=True)
    if not tensor.is_floating_point() or tensor.element_size() >= 4:
        return tensor.numpy(force=True)
    if tensor.dtype == torch.float16:
        return tensor.numpy(force=True).astype(np.float32)
    if tensor.dtype == torch.bfloat16:  # The upper half of a float32.
        bits = tensor.view(torch.int16).numpy().astype(np.int32)
        return np.left_shift(bits, 16, out=bits).view(np.float32)
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(tensor.dtype).float().numpy()
    return values[tensor.view(torch.uint8).numpy()]
