"""Files from `torch.save` that hold a tensor or a dict of them."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.data.errors import DataError
from cpfast.data.sources.base import Selection, Source, Variable


class PyTorch(Source):
    format = "pytorch"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            content = torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
        except pickle.UnpicklingError as error:
            raise DataError(
                f"{path} is damaged, or holds Python objects other than tensors, which could run "
                "code when loaded. Save a dict of tensors with torch.save."
            ) from error
        self._tensors = dict(_tensors(content, ""))

    def variables(self) -> dict[str, Variable]:
        return {
            name: Variable(tuple(tensor.shape), _numpy(tensor.new_empty(0)).dtype)
            for name, tensor in self._tensors.items()
        }

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        return _numpy(self._tensors[name][selection])

    def close(self) -> None:
        self._tensors = {}


def _tensors(content: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        if content.layout == torch.strided and not (content.is_complex() or content.is_quantized):
            yield name or "array", content.detach()
    elif isinstance(content, dict):
        for key, item in content.items():
            yield from _tensors(item, f"{name}/{key}" if name else str(key))
    elif isinstance(content, list | tuple):
        yield from _tensors(dict(enumerate(content)), name)


def _numpy(tensor: Tensor) -> NDArray[np.generic]:
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16.
    return (tensor.float() if narrow else tensor).numpy(force=True)
