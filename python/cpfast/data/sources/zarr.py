"""zarr stores of format 2 or 3, in a folder or a zip file, with or without named dimensions."""

import base64
import itertools
import struct
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpfast.arrays.stamps import Stamp
from cpfast.data.sources.labelled import Group, NetCdf, unnamed
from cpfast.data.urls import ZARR_METADATA, is_url


def is_zarr(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ZARR_METADATA)


def root_in_zip(names: Sequence[str]) -> str | None:
    """Where the store starts: people zip its content, or its folder."""
    places = [name.rpartition("/") for name in names]
    return min(
        (folder for folder, _, name in places if name in ZARR_METADATA), key=len, default=None
    )


class Zarr(NetCdf):
    """xarray's own reader refuses arrays without names, and takes zarr's default 0 for missing."""

    format = "zarr"
    description = "zarr data"
    packages = ("zarr",)
    has_default_fills = False

    def _open(self) -> dict[str, Group]:
        import zarr.storage

        store: Any = self.path
        start = None
        if is_url(store):
            store = str(store)
        elif not self.path.is_dir():
            # The arrays keep this store open for as long as `fields` may be read.
            store = zarr.storage.ZipStore(self.path, mode="r")
            with zipfile.ZipFile(self.path) as archive:
                start = root_in_zip(archive.namelist())
        # Consolidated metadata may be older than the arrays, but a web server lists no folders.
        consolidated = None if str(self.path).startswith(("http://", "https://")) else False
        root = zarr.open(store, path=start, mode="r", use_consolidated=consolidated)
        if isinstance(root, zarr.Array):
            return {"/": Group({"array": self._variable(root)}, {})}
        return dict(self._groups_in(root, "/"))

    def _groups_in(self, group: Any, place: str) -> Iterator[tuple[str, Group]]:
        members = dict(sorted(group.members()))
        arrays = {name: self._variable(x) for name, x in members.items() if hasattr(x, "shape")}
        for name in sorted(members.keys() - arrays):
            yield from self._groups_in(members[name], f"{place.rstrip('/')}/{name}")
        yield place, Group(arrays, dict(group.attrs))

    def _variable(self, array: Any) -> Any:
        from cpfast.data.sources.conventions import lazy_variable

        attrs, version = dict(array.attrs), array.metadata.zarr_format
        dims = attrs.pop("_ARRAY_DIMENSIONS", ())
        dims = getattr(array.metadata, "dimension_names", None) or dims
        if len(dims) != array.ndim or not all(dims):
            dims = unnamed(array.ndim)
        if version == 3 and array.dtype.kind == "f" and isinstance(attrs.get("_FillValue"), str):
            attrs["_FillValue"] = _float_from_text(attrs["_FillValue"])
        if array.dtype.kind not in "iuf":
            attrs.pop("_FillValue", None)
        elif version == 2 and _marks_missing(array.fill_value, attrs):
            attrs["_FillValue"] = array.fill_value
        return lazy_variable(dims, array, partial(_read, self.stamp, array), attrs)


def _read(stamp: Stamp, array: Any, index: tuple[Any, ...]) -> Any:
    if is_url(stamp.path):  # The caller compares its stamp, and each look costs a request.
        return array.get_orthogonal_selection(index)
    files = _files(stamp.path / array.path, array, index) if stamp.path.is_dir() else ()
    with stamp.unchanged(files):
        return array.get_orthogonal_selection(index)


def _files(folder: Path, array: Any, index: tuple[Any, ...]) -> Iterator[Path]:
    """An array's folder, and the chunks in it that hold these values."""
    yield folder
    touched = []
    for size, step, chosen in zip(array.shape, array.shards or array.chunks, index, strict=True):
        positions = np.arange(*chosen.indices(size)) if isinstance(chosen, slice) else chosen
        touched.append(np.unique(positions // step).tolist())
    for chunk in itertools.product(*touched):
        yield folder / array.metadata.encode_chunk_key(chunk)


def _marks_missing(fill: Any, attrs: dict[str, Any]) -> bool:
    """In format 2, xarray keeps `_FillValue` as the fill value, which zarr itself sets to 0."""
    return fill is not None and (fill != 0 or bool(attrs.get("add_offset")))


def _float_from_text(text: str) -> float:
    """xarray writes the bytes in base 64, and others write "NaN"."""
    return struct.unpack("<d", base64.b64decode(text))[0] if text.endswith("=") else float(text)
