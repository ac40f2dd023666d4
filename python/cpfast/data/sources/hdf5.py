"""HDF5 files, and MATLAB's version 7.3, which is HDF5 with the axes reversed."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.stamps import Stamp
from cpfast.data.errors import DataError
from cpfast.data.sources.base import (
    Selection,
    Source,
    Variable,
    described_name,
    plain,
    stored_dtype,
)
from cpfast.data.sources.matlab import CLASSES
from cpfast.labels.labels import Coordinate
from cpfast.labels.times import with_dates
from cpfast.storage.digests import Digests, Span

_DESCRIPTIONS = {"units", "calendar", "standard_name", "long_name", "axis"}
_FIRST_PLUGIN = 256  # Filters with lower numbers belong to HDF5 itself.


class Hdf5(Source):
    format = "hdf5"
    needs_lock = True

    def __init__(self, stamp: Stamp, cache_bytes: int | None = None) -> None:
        super().__init__(stamp)
        self._file = h5py.File(self.path, "r", rdcc_nbytes=cache_bytes)
        # An open dataset keeps its chunk cache; reopening it would decompress chunks again.
        self._dataset = lru_cache(maxsize=32)(partial(_open_dataset, self._file))

    def chunks(self, name: str) -> tuple[int, ...] | None:
        dataset = self._file.get(name)
        return dataset.chunks if getattr(dataset, "compression", None) else None

    def has_user_block(self) -> bool:
        return self._file.userblock_size > 0

    def attribute_names(self) -> set[str]:
        """Those of the file itself and of all its arrays."""
        names = set(self._file.attrs)

        def collect(name: bytes, item: Any) -> None:
            if item.type == h5py.h5o.TYPE_DATASET and item.num_attrs:
                names.update(self._file[name].attrs)

        h5py.h5o.visit(self._file.id, collect, info=True)
        return names

    def stored_attributes(self, name: str) -> Any:
        return self._file[name].attrs if name in self._file else {}

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return getattr(self._file.get(name), "shape", None)

    def arrays(self) -> dict[str, Variable]:
        found = {}

        def visit(name: str, item: object) -> None:
            if isinstance(item, h5py.Dataset) and item.shape is not None:
                scales = _scales(item)
                usual = tuple(described_name(dim, _described(scale)) for dim, scale in scales)
                dims = tuple(dim for dim, _ in scales)
                found[name] = Variable(
                    item.shape, stored_dtype(item.dtype), dims or None, item.is_scale, usual or None
                )

        self._file.visititems_links(lambda name, _: visit(name, self._file.get(name)))
        return found

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        with self._reading(name, selection) as dataset:
            return dataset[selection]

    def read_into(self, name: str, selection: Selection, out: NDArray[Any]) -> None:
        with self._reading(name, selection) as dataset:
            dataset.read_direct(out, selection)

    @contextmanager
    def _reading(self, name: str, selection: Selection) -> Iterator[h5py.Dataset]:
        dataset, others = self._dataset(name)
        try:
            with self.stamp.unchanged(others) if others else nullcontext():
                yield dataset
        except OSError as error:
            for code in _filters(dataset):
                if not h5py.h5z.filter_avail(code):
                    raise DataError(
                        f"{self.path}: {name!r} is compressed with HDF5 filter {code}, which "
                        "neither h5py nor hdf5plugin has. Set HDF5_PLUGIN_PATH to its folder."
                    ) from error
            if dataset.chunks:
                # A filter that is short of memory fails in the same words as on a damaged chunk.
                # If that is the cause, this raises MemoryError.
                np.empty((4, *dataset.chunks), dataset.dtype)
            raise

    def attributes(self, name: str = "/") -> dict[str, Any]:
        return {key: plain(value) for key, value in self.stored_attributes(name).items()}

    def coordinates(self, name: str) -> dict[str, Coordinate]:
        """The dimension scales of named axes."""
        dataset = self._file[name]
        scales = _scales(dataset) or [
            (a.label, _scale(dataset, i)) for i, a in enumerate(dataset.dims)
        ]
        return {
            dim: with_dates(Coordinate((dim,), scale[()], _described(scale)))
            for dim, scale in scales
            if dim and scale is not None
        }

    def check(self, name: str) -> None:
        # HDF5 reads what was never written as zeros, which would pass for data.
        dataset = self._file[name]
        if dataset.is_virtual:
            for file in _other_files(self._file, dataset):
                if not file.exists():
                    raise DataError(f"{self.path}: {name!r} draws on {file}, which is missing.")
            return
        if dataset.id.get_storage_size() == 0:
            raise DataError(
                f"{self.path}: {name!r} declares shape {dataset.shape}, but the file holds no "
                "values for it. Its writer may have stopped early."
            )
        is_marked = np.isin(dataset.fillvalue, dataset.attrs.get("_FillValue", ()))
        if dataset.chunks and not (is_marked or np.isnan(dataset.fillvalue)):
            needed = math.prod(
                -(-n // c) for n, c in zip(dataset.shape, dataset.chunks, strict=True)
            )
            if (stored := dataset.id.get_num_chunks()) < needed:
                raise DataError(
                    f"{self.path}: {name!r} declares shape {dataset.shape}, but the file holds "
                    f"only {stored:,} of its {needed:,} chunks. Its writer may have stopped early."
                )

    def close(self) -> None:
        self._file.close()


class CheckedHdf5(Hdf5):
    """A file of cpfast's that ends with digests. Values are checked before they are read."""

    def __init__(self, stamp: Stamp, digests: Digests) -> None:
        super().__init__(stamp)
        self._digests = digests

    @contextmanager
    def _reading(self, name: str, selection: Selection) -> Iterator[h5py.Dataset]:
        (dataset, _), digests = self._dataset(name), self._digests
        if (first := dataset.id.get_offset()) in digests.arrays:
            spans = _spans(dataset, selection, digests.chunk_bytes)
            digests.check(self._file.id.get_vfd_handle(), first, spans)
        yield dataset


class Matlab73(Hdf5):
    """Shows each array as MATLAB does, so that both versions of a file read alike."""

    format = "matlab"

    def chunks(self, name: str) -> tuple[int, ...] | None:
        return (stored := super().chunks(name)) and stored[::-1]

    def arrays(self) -> dict[str, Variable]:
        found = {}
        for name, array in super().arrays().items():
            own, around = self._file[name].attrs, self._file[name].parent.attrs
            # Text, dates and sparse matrices are stored as arrays of integers too.
            numeric = plain(own.get("MATLAB_class", "double")) in (*CLASSES, "logical")
            if numeric and not name.startswith("#") and "MATLAB_sparse" not in around:
                # An empty array is stored as its size.
                shape = np.ravel(self._file[name]) if own.get("MATLAB_empty") else array.shape[::-1]
                found[name] = Variable(tuple(map(int, shape)), array.dtype)
        return found

    def read(self, name: str, selection: Selection) -> NDArray[Any]:
        return super().read(name, selection[::-1]).T

    def read_into(self, name: str, selection: Selection, out: NDArray[Any]) -> None:
        out[...] = self.read(name, selection)


def _open_dataset(file: h5py.File, name: str) -> tuple[h5py.Dataset, set[Path]]:
    dataset = file[name]
    if dataset.is_virtual or any(code >= _FIRST_PLUGIN for code in _filters(dataset)):
        importlib.import_module("hdf5plugin")  # It registers zstd, Blosc, LZ4 and others.
    return dataset, _other_files(file, dataset)


def _other_files(file: h5py.File, dataset: h5py.Dataset) -> set[Path]:
    """Those that hold the values of a linked or virtual array."""
    home = Path(dataset.file.filename)
    names = {source.file_name for source in dataset.virtual_sources()} if dataset.is_virtual else ()
    beside = {name: home.parent / name for name in names if name != "."}
    found = {path if path.exists() else Path(name).absolute() for name, path in beside.items()}
    return {home, *found} - {Path(file.filename)}


def _filters(dataset: h5py.Dataset) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]


def _scale(dataset: h5py.Dataset, axis: int) -> h5py.Dataset | None:
    scales = dataset.dims[axis] if "DIMENSION_LIST" in dataset.attrs else []
    if not len(scales) or scales[0].shape != (dataset.shape[axis],):
        return None
    # netCDF stores a dimension that has no coordinate as a scale of zeros, under this name.
    return None if "not a netCDF variable" in str(scales[0].attrs.get("NAME")) else scales[0]


def _scales(dataset: h5py.Dataset) -> list[tuple[str, h5py.Dataset | None]]:
    """Each axis's name and scale, if all have names: their labels, or else their scales' names."""
    if "DIMENSION_LABELS" not in dataset.attrs and "DIMENSION_LIST" not in dataset.attrs:
        return []
    labels = plain(dataset.attrs.get("DIMENSION_LABELS", [""] * dataset.ndim))
    scales = [_scale(dataset, axis) for axis in range(dataset.ndim)]
    names = [
        label or ("" if scale is None else scale.name.rpartition("/")[2])
        for label, scale in zip(labels, scales, strict=False)
    ]
    # One scale may serve two axes, and then names neither.
    distinct = all(labels) or len({*names}) == len(names)
    named = len(labels) == dataset.ndim and all(names) and distinct
    return [*zip(names, scales, strict=True)] if named else []


def _described(scale: h5py.Dataset | None) -> dict[str, Any]:
    attrs = {} if scale is None else scale.attrs
    return {key: plain(attrs[key]) for key in _DESCRIPTIONS & {*attrs}}


def _spans(dataset: h5py.Dataset, selection: Selection, chunk_bytes: int) -> list[Span]:
    """For each selected row of a contiguous array, the bytes from its first value to its last.

    Rows that lie within a chunk of one another are one span.
    """
    box = [range(size)[cut] for size, cut in zip(dataset.shape, selection, strict=True)]
    rows, rest = box[0], box[1:]
    size = dataset.dtype.itemsize
    row, *steps = (size * math.prod(dataset.shape[i + 1 :]) for i in range(dataset.ndim))
    if not all(box):
        return []
    first = sum(span[0] * step for span, step in zip(rest, steps, strict=True))
    stop = sum(span[-1] * step for span, step in zip(rest, steps, strict=True)) + size
    if rows.step * row <= chunk_bytes:
        return [(rows[0] * row + first, rows[-1] * row + stop)]
    return [(i * row + first, i * row + stop) for i in rows]
