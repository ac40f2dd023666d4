"""A folder of meshes as sequences that read one file at a time."""

import atexit
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from cpfast.arrays.stamps import Stamp
from cpfast.data.choice import Names, as_names
from cpfast.data.errors import DataError, reading, shortened
from cpfast.data.meshes.listing import named_files
from cpfast.data.meshes.mesh import GEOMETRY, KINDS, Location, Mesh, full_name, short_name
from cpfast.data.sources.base import LIBRARY_LOCK
from cpfast.errors import public
from cpfast.labels.comparing import same_unit
from cpfast.samples.mesh_labels import Columns, check_units
from cpfast.storage.files import PathLike

_ROUNDING = 1e-5  # Of the largest coordinate. Text files often have six digits.
_MOST_ROUNDING = 1e-3  # Of the mesh's extent.


@lru_cache(maxsize=4)
def _read(stamp: Stamp) -> Mesh:
    """A sample's values, areas and features are asked for in turn, from a few folders."""
    with reading(stamp.path, stamp):
        return Mesh(stamp.path)


atexit.register(_read.cache_clear)  # PyVista cannot delete a mesh once its modules are gone.


class Contents(NamedTuple):
    """What each of some meshes must have. `components` and `units` are those of each variable."""

    location: Location
    dimension: int
    variables: Names
    components: tuple[int, ...]
    units: Names

    @classmethod
    def of(cls, mesh: Mesh, variables: Names, at: Location) -> "Contents":
        components = (mesh.array(name, at).GetNumberOfComponents() for name in variables)
        units = (mesh.units(name, at) for name in variables)
        names = (short_name(name, at) for name in variables)
        return cls(at, mesh.dimension, (*names,), (*components,), (*units,))

    @property
    def geometry(self) -> Names:
        """The default features."""
        return GEOMETRY[: 2 if self.dimension == 2 else 1]

    def unlike(self, other: "Contents") -> str | None:
        """How its values differ in kind from those of `other`, whatever their names."""
        if self.dimension != other.dimension:
            return f"it is a {KINDS[self.dimension]}, and not a {KINDS[other.dimension]}"
        if self.location != other.location:
            return f"it has {self.location} data, and not {other.location} data"
        if self.components != other.components:
            return f"its variables have {[*self.components]} components, not {[*other.components]}"
        for name, own, wanted in zip(self.variables, self.units, other.units, strict=True):
            if own and wanted and own != wanted and not same_unit(own, wanted):
                return f"{name!r} is in {own!r}, and not in {wanted!r}"
        return None


@dataclass(frozen=True, repr=False)
class ByMesh(Sequence[NDArray[Any]]):
    """An array for each mesh, which is read when it is asked for."""

    meshes: "MeshFiles"
    take: Callable[[Mesh], NDArray[Any]]
    named: Columns = ()
    """What the arrays hold. A band remembers it."""

    def __len__(self) -> int:
        return len(self.meshes)

    @overload
    def __getitem__(self, index: int) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "ByMesh": ...
    def __getitem__(self, index: int | slice) -> "NDArray[Any] | ByMesh":
        if isinstance(index, slice):
            return replace(self, meshes=self.meshes[index])
        with LIBRARY_LOCK:
            return self.take(self.meshes.mesh(operator.index(index)))

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<an array for each of {len(self)} meshes>"


@dataclass(frozen=True, repr=False)
class MeshFiles:
    """What `open_meshes` returns. A slice of it, or of one of its sequences, reads nothing."""

    path: Path
    names: Names
    """The files' names, with no suffix."""
    stamps: tuple[Stamp, ...]
    contents: Contents
    feature_columns: Columns
    like: "MeshFiles | None" = None
    watch: Callable[[Mesh], object] | None = None
    """It is shown every mesh that is read."""

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: slice) -> "MeshFiles":
        if not isinstance(rows, slice):
            raise TypeError(f"meshes take a slice, not {rows!r}. For one mesh, index its values.")
        like = None if self.like is None else self.like[rows]
        return replace(self, names=self.names[rows], stamps=self.stamps[rows], like=like)

    def __repr__(self) -> str:
        at, dimension, variables, *_ = self.contents
        return (
            f"MeshFiles({len(self)} in {self.path}; {KINDS[dimension]}, {at} data {[*variables]})"
        )

    @property
    def files(self) -> list[Path]:
        return [stamp.path for stamp in self.stamps]

    @property
    def values(self) -> ByMesh:
        """[points] for one scalar, or else [points, components]. For cell data, read "cells"."""
        if not self.contents.variables:
            raise DataError(
                f"it is not clear which array of {self.path} to read. Choose among "
                f"{self.mesh(0).listing()} with variables= (--variable, or FOLDER:VARIABLE)."
            )
        at, _, variables, _, units = self.contents
        named = [(full_name(name, at), own) for name, own in zip(variables, units, strict=True)]
        return ByMesh(self, partial(_values, self.contents), (*named,))

    @property
    def areas(self) -> ByMesh:
        """One for each value. They are volumes for a volume, and 1 for a cloud of points."""
        return ByMesh(self, partial(Mesh.sizes, at=self.contents.location))

    @property
    def features(self) -> ByMesh:
        """A row for each value."""
        at, named = self.contents.location, self.feature_columns
        return ByMesh(self, partial(_features, named, at), named)

    @property
    def points(self) -> ByMesh:
        """[points, 3], also for cell data."""
        return ByMesh(self, _points)

    @property
    def triangles(self) -> ByMesh:
        """[triangles, 3]: the surface, or a volume's boundary. Polygons are split."""
        return ByMesh(self, _triangles)

    def with_features(self, names: Names) -> "MeshFiles":
        with LIBRARY_LOCK:
            first, at = _read(self.stamps[0]), self.contents.location
            columns = dict(first.feature_column(name, at) for name in names)
        return replace(self, feature_columns=(*columns.items(),))

    def mesh(self, row: int) -> Mesh:
        with LIBRARY_LOCK:
            mesh, contents = _read(self.stamps[row]), self.contents
            if fault := Contents.of(mesh, contents.variables, contents.location).unlike(contents):
                raise DataError(f"{mesh.path} is unlike the first mesh: {fault}.")
            if self.like is not None and self.like.stamps[row] != self.stamps[row]:
                _check_same_places(mesh, self.like.mesh(row), contents.location)
            if self.watch is not None:
                self.watch(mesh)
        return mesh


@public
def open_meshes(
    path: PathLike,
    variables: str | Sequence[str] | None = None,
    *,
    features: str | Sequence[str] | None = None,
    like: MeshFiles | None = None,
) -> MeshFiles:
    """Open .vtu, .vtp and .vtk files, as sequences that go wherever lists of meshes do.

    It needs `pip install 'cpfast[meshes]'`. A damaged file is a `ValueError` when it is read.

    Args:
        path: A folder, a file, or a pattern such as "runs/*/wall.vtp". Files are in order of name.
        variables: The arrays that become `values`, side by side. Write "cell/p" or "point/p" if
            the files have both. It may be left out if they have only one array.
        features: The columns of `features`, among "coordinates", "normals" and the files' arrays.
            By default they are the coordinates and, for a surface, the normals.
        like: Other meshes, to pair these with by file name. They must have the same geometry.

    Returns:
        The meshes. `values`, `areas`, `features`, `points` and `triangles` each have an array for
        every mesh, and `names` has the files' names. Numbers are read as float64.

    Examples:
        >>> import pyvista
        >>> square = pyvista.Plane(i_resolution=1, j_resolution=1)
        >>> square.point_data["p"] = [1.0, 2.0, 3.0, 4.0]
        >>> square.save("square.vtp")
        >>> meshes = cpfast.data.open_meshes("square.vtp", "p")
        >>> meshes.values[0], meshes.areas[0]
        (array([1., 2., 3., 4.]), array([0.25, 0.25, 0.25, 0.25]))
    """
    if not isinstance(like, MeshFiles | None):
        raise TypeError(f"like is a {type(like).__name__}. Pass what open_meshes returned.")
    names, chosen = as_names(variables, "variables"), as_names(features, "features")
    return mesh_files_in(Path(path), names, chosen, like)


def mesh_files_in(
    path: Path,
    variables: Names | None,
    features: Names | None = None,
    like: MeshFiles | None = None,
    at: Location | None = None,
) -> MeshFiles:
    """With `at`, the variables must be data of that kind."""
    path = Path(os.path.expanduser(path)).absolute()
    files = named_files(path) if like is None else _paired(path, like)
    known = {} if like is None else {stamp.path: stamp for stamp in like.stamps}
    stamps = [known.get(file) or Stamp.of(file) for file in files.values()]
    with LIBRARY_LOCK:
        first = _read(stamps[0])
        if variables is None:
            held = [name for name in first.arrays if not name.startswith("field/")]
            variables = (*held,) if len(held) == 1 else ()
        at = at if like is None else like.contents.location
        contents = Contents.of(first, variables, at or _location(first, variables))
    meshes = MeshFiles(path, (*files,), (*stamps,), contents, (), like)
    return meshes.with_features(features or contents.geometry)


def _paired(path: Path, like: MeshFiles) -> dict[str, Path]:
    """Only a pattern or a slice may leave files out, since a missing forecast may have failed."""
    if not len(like):
        raise ValueError("like holds no meshes.")
    if path.is_file() and like.path.is_file():
        return dict.fromkeys(like.names, *named_files(path).values())
    files = named_files(path)
    spare = files.keys() - named_files(like.path).keys() if like.path.is_dir() else set()
    missing = [name for name in like.names if name not in files]
    for lacking, having, names in (
        (path, like.path, missing),
        (like.path, path, [name for name in files if name in spare]),
    ):
        if names:
            raise DataError(
                f"{lacking} has no mesh named {shortened(map(repr, names), 8)}, as {having} has. "
                "Meshes are paired by their file names, whatever the suffix."
            )
    return {name: files[name] for name in like.names}


def _location(mesh: Mesh, variables: Names) -> Location:
    found = [mesh.locations(name) for name in variables]
    if found and all(len(own) > 1 for own in found):
        raise DataError(
            f"{mesh.path} has {variables[0]!r} both as point data and as cell data. Name "
            f"'point/{variables[0]}' or 'cell/{variables[0]}'."
        )
    return min(found, key=len)[0] if found else "point"


def _check_same_places(mesh: Mesh, other: Mesh, at: Location) -> None:
    if (count := mesh.count(at)) != other.count(at):
        raise DataError(
            f"{mesh.path} has {count:,} {at}s, but {other.path} has {other.count(at):,}. They must "
            "be the same mesh."
        )
    apart = abs(mesh.places(at) - other.places(at)).max(1)
    if apart.max() > min(_ROUNDING * abs(other.points).max(), _MOST_ROUNDING * other.extent):
        raise DataError(
            f"{mesh.path} and {other.path} have different coordinates: {at} {apart.argmax()} lies "
            f"{apart.max():.3g} apart. They must be the same mesh, with its {at}s in one order."
        )


def _values(contents: Contents, mesh: Mesh) -> NDArray[Any]:
    values = np.hstack([mesh.values(name, contents.location) for name in contents.variables])
    return values[:, 0] if contents.components == (1,) else values


def _features(columns: Columns, at: Location, mesh: Mesh) -> NDArray[Any]:
    own = [mesh.feature_column(name, at) for name, _ in columns]
    check_units(str(mesh.path), own, "the first mesh", columns)
    return np.hstack([mesh.feature(name, at) for name, _ in own])


def _points(mesh: Mesh) -> NDArray[Any]:
    return mesh.points.copy()


def _triangles(mesh: Mesh) -> NDArray[Any]:
    return mesh.surface[0].copy()
