"""One mesh: its arrays by name, and what its geometry gives for each point or cell."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cpfast.data.errors import DataError, shortened
from cpfast.data.limits import check_integers
from cpfast.data.meshes.normals import outward_faces
from cpfast.data.meshes.vtk_files import corners_of, read_dataset
from cpfast.data.sources.base import is_real

Location = Literal["point", "cell"]
KINDS = ("cloud of points", "curve", "surface", "volume")
GEOMETRY = ("coordinates", "normals")


class Mesh:
    """Nothing changes it once it is read. Arrays are named as "p", "point/p" or "cell/p"."""

    def __init__(self, path: Path) -> None:
        self.path, self.dataset = path, read_dataset(path)
        self.points: NDArray[Any] = np.array(self.dataset.points, np.float64)
        if not np.isfinite(self.points).all():
            raise DataError(f"{path} has points whose coordinates are NaN or infinite.")

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """VTK's arrays of numbers, by their full names."""
        dataset = self.dataset
        held = {"point": dataset.GetPointData(), "cell": dataset.GetCellData()}
        return {
            f"{at}/{array.GetName()}": array
            for at, own in (held | {"field": dataset.GetFieldData()}).items()
            for array in map(own.GetArray, range(own.GetNumberOfArrays()))
            if array is not None and (at in held or array.GetNumberOfTuples() == 1)
        }

    def locations(self, name: str) -> list[Location]:
        """Where it has a variable of this name."""
        both: list[Location] = ["point", "cell"]
        found = [at for at in both if full_name(name, at) in self.arrays]
        if not found:
            raise DataError(f"{self.path} has no array {name!r}. It holds {self.listing()}.")
        return found

    def listing(self) -> str:
        return shortened(map(repr, self.arrays)) or "no arrays"

    def array(self, name: str, at: Location) -> Any:
        if at not in (found := self.locations(name)):
            raise DataError(
                f"{name!r} in {self.path} is {found[0]} data, where {at} data belongs. Convert it "
                f"first, as PyVista's {found[0]}_data_to_{at}_data does."
            )
        return self.arrays[full_name(name, at)]

    def values(self, name: str, at: Location) -> NDArray[Any]:
        """[points or cells, components]."""
        return self._numbers(self.array(name, at))

    def units(self, name: str, at: Location) -> str:
        return _units(self.array(name, at))

    def feature(self, name: str, at: Location) -> NDArray[Any]:
        """Of the geometry, or an array. One value for the whole mesh is repeated."""
        if name in GEOMETRY:
            return self.places(at) if name == "coordinates" else self.normals(at)
        values = self._numbers(self.arrays[self.feature_column(name, at)[0]])
        return np.broadcast_to(values, (self.count(at), values.shape[1]))

    def feature_column(self, name: str, at: Location) -> tuple[str, str]:
        """A feature's full name and its units."""
        if name in GEOMETRY:
            return name, ""
        whole = f"field/{name.removeprefix('field/')}"
        if whole in self.arrays and full_name(name, at) not in self.arrays:
            return whole, _units(self.arrays[whole])
        return full_name(name, at), self.units(name, at)

    def count(self, at: Location) -> int:
        return int(self.dataset.n_points if at == "point" else self.dataset.n_cells)

    def places(self, at: Location) -> NDArray[Any]:
        """The points, or the mean of each cell's."""
        if at == "point":
            return self.points
        corners, cells, counts = self._corners
        sums = [np.bincount(cells, axis[corners], len(counts)) for axis in self.points.T]
        return np.stack(sums, 1) / np.maximum(counts, 1)[:, None]

    @cached_property
    def dimension(self) -> int:
        """The highest of its cells'."""
        return int(self.dataset.max_cell_dimensionality) if self.dataset.n_cells else 0

    @cached_property
    def extent(self) -> float:
        """The longest side of the box around it."""
        return float(np.ptp(self.points, axis=0).max())

    def sizes(self, at: Location) -> NDArray[Any]:
        """Areas, or volumes or lengths. A cell shares its own equally among its points."""
        if not self.dimension:
            return np.ones(self.count(at))
        if at == "cell":
            return self._cell_sizes.copy()
        corners, cells, counts = self._corners
        return np.bincount(corners, self._cell_sizes[cells] / counts[cells], len(self.points))

    def used(self, at: Location) -> NDArray[Any]:
        """False for the points that no cell has."""
        if at == "cell" or not self.dimension:
            return np.ones(self.count(at), bool)
        return np.bincount(self._corners[0], minlength=len(self.points)) > 0

    def normals(self, at: Location) -> NDArray[Any]:
        """Of length 1, or 0 where there is no area."""
        if self.dimension != 2:
            raise DataError(f"{self.path} is a {KINDS[self.dimension]}, which has no normals.")
        triangles, cells = self.surface
        faces = outward_faces(self.points, triangles)
        owners, faces = (cells, faces) if at == "cell" else (triangles.ravel(), faces.repeat(3, 0))
        sums = np.stack([np.bincount(owners, axis, self.count(at)) for axis in faces.T], 1)
        lengths = np.linalg.norm(sums, axis=1, keepdims=True)
        return sums / np.where(lengths > 0, lengths, 1)

    @cached_property
    def surface(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Its triangles, or those of a volume's boundary, and the cell that each belongs to."""
        import pyvista
        from vtkmodules.vtkFiltersGeometry import vtkDataSetSurfaceFilter

        if self.dimension < 2:
            return np.empty((0, 3), np.int64), np.empty(0, np.int64)
        boundary = vtkDataSetSurfaceFilter()
        boundary.SetInputData(self._bare())
        boundary.PassThroughPointIdsOn()
        boundary.PassThroughCellIdsOn()
        boundary.Update()
        faces: Any = pyvista.wrap(boundary.GetOutput())
        faces = faces.triangulate(pass_verts=False, pass_lines=False)
        ids = np.array(faces.point_data["vtkOriginalPointIds"], np.int64)
        triangles = ids[corners_of(faces.GetPolys())[0].reshape(-1, 3)]
        cells = np.array(faces.cell_data["vtkOriginalCellIds"], np.int64)
        order = cells.argsort(kind="stable")
        return triangles[order], cells[order]

    def _bare(self) -> Any:
        """An unstructured grid of its own, with no arrays."""
        bare = type(self.dataset)()
        bare.CopyStructure(self.dataset)
        return bare.cast_to_unstructured_grid()

    @cached_property
    def _corners(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """For each corner of a cell, its point and that cell; and how many each cell has."""
        corners, starts = map(np.array, corners_of((grid := self._bare()).GetCells()))
        return corners, np.arange(grid.n_cells).repeat(counts := np.diff(starts)), counts

    @cached_property
    def _cell_sizes(self) -> NDArray[Any]:
        """A cell that is wound the other way has a negative one in VTK."""
        name = ("Length", "Area", "Volume")[self.dimension - 1]
        return np.abs(np.array(self._bare().compute_cell_sizes().cell_data[name], np.float64))

    def _numbers(self, array: Any) -> NDArray[Any]:
        import pyvista

        values = np.asarray(pyvista.convert_array(array))
        if not is_real(values.dtype):
            raise DataError(f"{array.GetName()!r} in {self.path} holds no real numbers.")
        check_integers(f"{array.GetName()!r} in {self.path}", values)
        return values.astype(np.float64).reshape(-1, array.GetNumberOfComponents())


def _units(array: Any) -> str:
    return (array.HasInformation() and array.GetInformation().Get(array.UNITS_LABEL())) or ""


def full_name(name: str, at: Location) -> str:
    return name if name.startswith(f"{at}/") else f"{at}/{name}"


def short_name(name: str, at: Location) -> str:
    return name.removeprefix(f"{at}/")
