"""Samples of different sizes, and the table through which the kernels read them in place."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.devices import to_device
from cpfast.kernels import backends, native
from cpfast.kernels.inputs import ScoreKind, Source

# A CPU thread takes a part at a time, and so does a CUDA block, of which a GPU needs hundreds.
_CPU_PART, _CUDA_PART = 2**18, 2**14


class Meshes(NamedTuple):
    """A `Source` for samples of different sizes: each operand is a list of [cells, groups].

    The matrices lie on one device, and have any strides and at least one cell. A cell is observed
    only if its weight is positive. With one group, they may be vectors.
    """

    score: ScoreKind
    truth: Sequence[Tensor]
    pred: Sequence[Tensor] | None = None
    upper: Sequence[Tensor] | None = None
    scale: Sequence[Tensor] | None = None
    mask: Sequence[Tensor] | None = None
    weights: Sequence[Tensor] | None = None

    @property
    def groups(self) -> int:
        return self.truth[0].shape[1:].numel()

    @property
    def operands(self) -> list[Tensor]:
        """One of each dtype, for `compute_dtype`."""
        return [*{matrix.dtype: matrix for meshes in self[1:5] for matrix in meshes or ()}.values()]

    def source(self, sample: int) -> Source:
        """One sample, with a row for each group."""
        truth, *others = (
            None if meshes is None else by_rows(meshes[sample]) for meshes in self[1:6]
        )
        assert truth is not None
        return Source(self.score, truth, *others)


def by_rows(operand: Tensor) -> Tensor:
    """One sample's operand as [groups, cells]."""
    return operand.T if operand.ndim == 2 else operand[None]


class MeshTable:
    """Cuts each group of each sample into parts, as csrc/core/meshes.h describes them."""

    def __init__(self, meshes: Meshes) -> None:
        self.device = meshes.truth[0].device
        self.shape = (len(meshes.truth), meshes.groups)
        self._operands = [
            None if tensor is None else _of_one_dtype(tensor) for tensor in meshes[1:]
        ]
        dtypes = [tensor[0].dtype if tensor else torch.float32 for tensor in self._operands]
        self.compute = torch.float64 if torch.float64 in dtypes[:4] else torch.float32
        sizes = np.array([mesh.shape[0] for mesh in meshes.truth]).repeat(self.shape[1])
        longest = _CUDA_PART if backends.runs_cuda(self.device) else _CPU_PART
        lengths = -(-sizes // longest)
        owners = np.arange(len(sizes)).repeat(lengths)
        self.count, self.cells = len(owners), int(sizes.sum())
        starts = (np.arange(self.count) - (lengths.cumsum() - lengths)[owners]) * longest
        table = np.zeros((self.count, 3 + 2 * len(dtypes)), np.int64)
        table[:, 0], table[:, 1] = np.minimum(longest, sizes[owners] - starts), owners
        table[starts == 0, 2] = lengths
        sample, group = np.divmod(owners, self.shape[1])
        for place, tensors in enumerate(self._operands):
            if tensors is not None:
                for each in {tensor.device: tensor for tensor in tensors}.values():
                    native.address(each, self.device)  # It refuses another device.
                address = np.fromiter(map(Tensor.data_ptr, tensors), np.int64)[sample]
                strides = np.fromiter(chain(*map(Tensor.stride, tensors)), np.int64)
                down, across = strides.reshape(len(tensors), -1)[sample].T[[0, -1]]
                offsets = (starts * down + group * across) * dtypes[place].itemsize
                table[:, 3 + 2 * place], table[:, 4 + 2 * place] = address + offsets, down
        codes = [native.DTYPES[dtype] for dtype in dtypes]
        self._header = (self.count, native.DTYPES[self.compute], int(meshes.score), codes)
        self.parts = to_device(torch.from_numpy(table), self.device)

    def launch(self, operation: str, *arguments: object) -> None:
        native.launch(self.parts, operation, self._header, self.parts, *arguments)


def _of_one_dtype(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return tensors
    return [tensor.to(reduce(torch.promote_types, dtypes)) for tensor in tensors]
