"""Open a file or a folder as trajectories, or say what it holds."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, cast

from cpfast.arrays.lazy import LazyArray
from cpfast.data.choice import Choice, Names, as_names, natural_order
from cpfast.data.errors import DataError, reading, shortened
from cpfast.data.labelling import join, labels_of_part
from cpfast.data.layouts import Variables, recognise
from cpfast.data.limits import check_shape
from cpfast.data.parts import Part, build_part
from cpfast.data.sources import OTHER_SUFFIXES, SUFFIXES, is_zarr, open_source
from cpfast.data.sources.base import LIBRARY_LOCK, is_real
from cpfast.data.trajectories import OpenFiles, Trajectories
from cpfast.data.urls import Url, as_path
from cpfast.errors import public
from cpfast.labels.labels import Labels
from cpfast.storage.files import PathLike


@public
def open_trajectories(
    path: PathLike,
    *,
    variables: str | Sequence[str] | None = None,
    axes: str | Sequence[str] | None = None,
) -> Trajectories:
    """Open a file, or a folder of files, as a lazy array [n, time, channel, *space].

    It reads HDF5 (cpfast, PDEBench, The Well, PDEArena or plain), MATLAB, PyTorch, safetensors,
    NumPy, netCDF, GRIB and zarr. A steady problem has two frames: its input, then its output. Where
    the file does not say what its variables and axes are, a `ValueError` lists what it holds.

    At most eight files of a folder are open at once. Scalar start times label its samples, and
    other scalars that differ are left out.

    Args:
        path: A file, a zarr store, or a folder whose files' samples are joined in order of name.
            Files that hold the same cells in another order are read in the first one's. It may be a
            URL that fsspec knows, such as "s3://bucket/runs.zarr".
        variables: The variables to read, in the order of the channels that they become.
        axes: A name for each stored axis, as in "sample,x,y,time". Any name but "sample", "time"
            and "channel" is a space axis. Those named x, y and z come out in that order.

    Returns:
        The trajectories, which stay on disk until they are indexed.

    Examples:
        >>> np.savez("runs.npz", u=np.zeros((5, 32, 20)), v=np.ones((5, 32, 20)))
        >>> data = cpfast.open_trajectories("runs.npz", variables="u,v", axes="sample,x,time")
        >>> data.shape, data.channels
        ((5, 20, 2, 32), ('u', 'v'))
    """
    names, given_axes = as_names(variables, "variables"), as_names(axes, "axes")
    root = _as_path(path)
    files = _files(root)
    opened = [_read_structure(file, names, given_axes, len(files) > 1) for file in files]
    parts = [part for file_parts, _, _ in opened for part in file_parts]
    labels = None
    if len(parts) > 1:
        parts, labels = join(parts, [own for _, found, _ in opened for own in found])
    first, *others = (metadata for _, _, metadata in opened)
    shared = {
        key: value for key, value in first.items() if all(m.get(key) == value for m in others)
    }
    trajectories = Trajectories(root, parts, shared, labels)
    check_shape(str(root), trajectories.shape)
    return trajectories


@contextmanager
def open_record(
    path: PathLike,
    *,
    variables: str | Sequence[str] | None = None,
    axes: str | Sequence[str] | None = None,
) -> Iterator[list[LazyArray]]:
    """Open a record's files one by one, since they may hold different numbers of times."""
    files = OpenFiles()
    with ExitStack() as stack:
        parts = [
            stack.enter_context(open_trajectories(file, variables=variables, axes=axes))
            for file in data_files(path)
        ]
        for part in parts:
            part._files = files  # So that only a few are open at once.
        yield [part._as_lazy_array() for part in parts]


def describe(path: PathLike) -> dict[str, Any]:
    """Return what a file holds as plain data, even if its axes are unclear.

    A folder is described by its first file; "files" lists them all.
    """
    root = _as_path(path)
    files = _files(root)
    with LIBRARY_LOCK, closing(open_source(files[0])) as source, reading(files[0]):
        variables = _numeric(source.arrays())
        layout = recognise(source, _real(variables))
        attributes = source.attributes()
    return {
        "path": str(root),
        "files": [str(file) for file in files],
        "format": source.format,
        "layout": layout.name,
        "default_variables": list(layout.default),
        "variables": {
            name: {
                "shape": list(variable.shape),
                "dtype": variable.dtype.name,
                "dimensions": list(variable.dimensions) if variable.dimensions else None,
                "axes": list(layout.axes[name]) if name in layout.axes else None,
                "coordinate": variable.is_coordinate,
            }
            for name, variable in variables.items()
        },
        "attributes": attributes,
    }


def data_files(path: PathLike) -> list[Path]:
    """The file itself, or the data files of a folder in order of name."""
    return _files(_as_path(path))


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike | Url):
        raise TypeError(
            f"path is a {type(path).__name__}. Give a file's or folder's name, or a URL."
        )
    # Files are reopened later, perhaps from another directory.
    return as_path(cast(Any, path)).absolute()


def _files(root: Path) -> list[Path]:
    if not root.is_dir() or is_zarr(root):
        return [root]
    entries = [entry for entry in root.iterdir() if not entry.name.startswith(".")]
    entries.sort(key=lambda entry: (natural_order(entry.name), entry.name))
    files = [e for e in entries if (is_zarr(e) if e.is_dir() else e.suffix.lower() in SUFFIXES)]
    files = files or [e for e in entries if e.is_file() and e.suffix.lower() in OTHER_SUFFIXES]
    if not files:
        raise DataError(
            f"{root} has no data files ({', '.join(SUFFIXES + OTHER_SUFFIXES)} or zarr) directly "
            "in it. It holds "
            f"{shortened(repr(entry.name) for entry in entries) or 'nothing'}."
        )
    return files


def _numeric(arrays: Variables) -> Variables:
    """With the complex ones, which are listed so that they can be refused by name."""
    return {name: a for name, a in arrays.items() if is_real(a.dtype) or a.dtype.kind == "c"}


def _real(arrays: Variables) -> Variables:
    return {name: array for name, array in arrays.items() if is_real(array.dtype)}


def _read_structure(
    path: Path, names: Names | None, axes: Names | None, in_folder: bool
) -> tuple[list[Part], list[Labels], dict[str, Any]]:
    with LIBRARY_LOCK, closing(open_source(path)) as source, reading(path, source.stamp):
        numeric = _numeric(source.arrays())
        found = _real(numeric)
        layout = recognise(source, found)
        kind = str(source.attributes().get("format"))
        if kind.startswith("cpfast.") and layout.name != "cpfast" and names is None:
            raise DataError(
                f"{path} holds a {kind}, not trajectories. To read an array from it, choose among "
                f"{shortened(map(repr, found))} with variables= (--variable)."
            )
        if not numeric:
            raise DataError(f"{path} holds no array of real numbers.")
        choice = Choice(path, numeric, layout, names, axes)
        sizes = layout.sizes if axes is None else {}
        parts = [
            build_part(
                source, found, chosen, steady=choice.steady, sizes=sizes, sort_space=bool(axes)
            )
            for chosen in choice.groups()
        ]
        # The coordinates of a lone part are read only when they are asked for.
        joined = in_folder or len(parts) > 1
        labels = [labels_of_part(source, part) for part in parts] if joined else []
    facts = {"format": source.format, "layout": layout.name, "steady": choice.steady}
    return parts, labels, layout.metadata | facts
