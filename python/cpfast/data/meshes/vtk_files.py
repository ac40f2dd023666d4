"""One VTK file, read or written whole. VTK only logs most faults, so its log is watched."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.data.errors import DataError, damaged
from cpfast.data.sources.base import LIBRARY_LOCK, require_extra

# `pyvista.read` is never called, since it would choose among all formats, pickles included.
_READERS = {
    ".vtu": "XMLUnstructuredGridReader",
    ".vtp": "XMLPolyDataReader",
    ".vtk": "VTKDataSetReader",
}
SUFFIXES = (*_READERS,)
_LEGACY = re.compile(rb"# vtk DataFile Version +(\d+)[^\n]*\n([^\r\n]*)\r?\n\s*(ascii)?", re.I)
_ENDS = 1024


def read_dataset(path: Path) -> Any:
    """A PyVista dataset with points, whose cells and arrays agree with them."""
    require_extra(f"{path} is a mesh", "pyvista", extra="meshes")
    import pyvista

    _check_ends(path)
    with _logged() as faults:
        reader = getattr(pyvista, _READERS[path.suffix.lower()])(path).reader
        reader.Update()
    if faults:
        raise damaged(path, faults[0])
    dataset = reader.GetOutputDataObject(0)
    if dataset is None or not dataset.GetNumberOfPoints():
        raise DataError(f"{path} holds no points.")
    if fault := _disagreement(dataset):
        raise damaged(path, fault)
    return pyvista.wrap(dataset)


def write_dataset(dataset: Any, path: Path, original: Path) -> None:
    """In the format of `original`, but always binary, since VTK rounds numbers in text."""
    from vtkmodules.vtkIOLegacy import vtkDataSetWriter
    from vtkmodules.vtkIOXML import vtkXMLDataSetWriter

    writer: Any = vtkXMLDataSetWriter()
    if legacy := _LEGACY.match(_ends(original)[0]):
        writer = vtkDataSetWriter()
        writer.SetFileTypeToBinary()
        writer.SetFileVersion(51 if int(legacy[1]) >= 5 else 42)
        writer.SetHeader(legacy[2].decode(errors="replace"))
    writer.SetFileName(str(path))
    writer.SetInputData(dataset)
    with _logged() as faults:
        writer.Write()
    try:
        # The legacy writer does not notice every failed write.
        whole = not faults and _contents(read_dataset(path)) == _contents(dataset)
    except DataError:
        whole = False
    if not whole:
        raise OSError(
            f"the results for {original} could not be written whole in {path.parent}: "
            f"{faults[0].rstrip('.') if faults else 'they do not read back'}. Is the disk full?"
        )


def corners_of(cells: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """The points of all cells in a vtkCellArray, and where each cell's start, and the last end."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    return vtk_to_numpy(cells.GetConnectivityArray()), vtk_to_numpy(cells.GetOffsetsArray())


def _contents(dataset: Any) -> list[set[str]]:
    return [{*own.keys()} for own in (dataset.point_data, dataset.cell_data, dataset.field_data)]


@contextmanager
def _logged() -> Iterator[list[str]]:
    """Once the block is left, the list has VTK's errors and warnings. The log is the process's."""
    import pyvista

    faults: list[str] = []
    with LIBRARY_LOCK, pyvista.vtk_verbosity("off"):
        with pyvista.VtkErrorCatcher(send_to_logging=False) as log:
            yield faults
        alerts = [re.sub(r"^.*, line \d+\s+", "", event.alert) for event in log.events]
        # The pipeline's own report holds only addresses.
        faults += ["VTK gave up" if x.startswith("Algorithm vtk") else x for x in alerts]


def _ends(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        start = file.read(_ENDS)
        file.seek(max(0, path.stat().st_size - _ENDS))
        return start, file.read()


def _check_ends(path: Path) -> None:
    start, end = _ends(path)
    legacy, suffix = _LEGACY.match(start), path.suffix.lower()
    if not start:
        raise DataError(f"{path} is empty.")
    if not (legacy if suffix == ".vtk" else b"<VTKFile" in start or b"<?xml" in start):
        raise DataError(f"{path} does not begin as a {suffix} file does, but with {start[:32]!r}.")
    if not legacy and b"</VTKFile>" not in end:
        raise damaged(path, "it does not end with </VTKFile>")
    if legacy and legacy[3] and not end[-1:].isspace():
        raise DataError(
            f"{path} ends in the middle of a line, so its last number may be truncated. If the "
            "file is whole, end it with a line break."
        )


def _disagreement(dataset: Any) -> str | None:
    """VTK's filters would read past the ends of such arrays."""
    points, cells = dataset.GetNumberOfPoints(), dataset.GetNumberOfCells()
    for arrays, count in ((dataset.GetPointData(), points), (dataset.GetCellData(), cells)):
        for array in map(arrays.GetAbstractArray, range(arrays.GetNumberOfArrays())):
            if (length := array.GetNumberOfTuples()) != count:
                return f"{array.GetName()!r} has {length:,} values, where {count:,} belong"
    kinds = ["Verts", "Lines", "Polys", "Strips"] if dataset.IsA("vtkPolyData") else []
    kinds += ["Cells"] if dataset.IsA("vtkUnstructuredGrid") else []
    for own in filter(None, (getattr(dataset, f"Get{kind}")() for kind in kinds)):
        corners, starts = corners_of(own)
        if starts[0] or starts[-1] != len(corners) or (np.diff(starts) < 0).any():
            return "its cells overlap, or leave gaps in their list of points"
        if len(corners) and not 0 <= corners.min() <= corners.max() < points:
            return f"a cell names a point that is not among its {points:,}"
    return None
