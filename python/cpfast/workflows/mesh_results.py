"""From a band and mesh files to copies of those meshes with its bounds."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpfast.conformal.bands.core import BandCore
from cpfast.data.meshes.mesh import Mesh
from cpfast.data.meshes.opening import Contents, MeshFiles
from cpfast.data.meshes.vtk_files import SUFFIXES, write_dataset
from cpfast.data.sources import SUFFIXES as GRID_SUFFIXES
from cpfast.data.urls import is_url
from cpfast.errors import naming
from cpfast.progress import progress_bar
from cpfast.storage.files import atomic_write, check_writable
from cpfast.workflows.files import Files
from cpfast.workflows.from_files import Reading
from cpfast.workflows.mesh_bands import BandOnMeshes
from cpfast.workflows.paths import check_folder_output

_RESULTS = ("lower", "upper", "width")


def predict_meshes(
    core: BandCore, files: Files, reading: Reading, out: str, *, overwrite: bool
) -> tuple[list[Path], list[str]]:
    """The files that were written, and their new arrays. None appears unless all can."""
    band = BandOnMeshes.of(core, files)
    pred, period = band.inputs.pred, core.spec.domain and core.spec.domain.period
    targets = _targets(out, pred)
    check_folder_output(Path(out), targets, [*files.read, *band.inputs.read])
    with (
        _folders_of(targets),
        ExitStack() as written,
        progress_bar(
            total=len(pred), desc="predict", unit="mesh", disable=reading.quiet or None
        ) as bar,
    ):
        for target in targets:
            check_writable(target, overwrite=overwrite)
        for row, target in enumerate(targets):
            mesh = pred.mesh(row)
            with naming(mesh.path.name):
                applied = band.applied(slice(row, row + 1))
                counted = band.inputs.counted[row].reshape(mesh.count(pred.contents.location), -1)
                sides = (np.reshape(side[0], (len(counted), -1)) for side in applied.interval())
                lower, upper = (np.where(counted, side, np.nan) for side in sides)
            with np.errstate(invalid="ignore"):
                width = (upper - lower + np.where(upper < lower, period or 0, 0)).clip(0)
            dataset = _with_results(mesh, pred.contents, [lower, upper, width])
            partial = written.enter_context(atomic_write(target, overwrite=overwrite))
            write_dataset(dataset, partial, mesh.path)
            bar.update()
    return targets, [f"{name}_{kind}" for name in pred.contents.variables for kind in _RESULTS]


def _targets(out: str, pred: MeshFiles) -> list[Path]:
    path, files = Path(out), pred.files
    suffix = "" if path.is_dir() else path.suffix.lower()
    if len(files) == 1 and suffix == files[0].suffix.lower() and not is_url(out):
        return [path]
    if is_url(out) or path.is_file() or suffix in (*SUFFIXES, *GRID_SUFFIXES, ".zarr"):
        raise ValueError(
            f"--out is {out}. Each mesh is written in its own format and under its own name, so "
            "give a folder on this machine."
        )
    return [path / f"{name}{file.suffix}" for name, file in zip(pred.names, files, strict=True)]


@contextmanager
def _folders_of(targets: list[Path]) -> Iterator[None]:
    """Those that are made here go again if the block fails."""
    needed = {folder for target in targets for folder in target.parents}
    missing = sorted(folder for folder in needed if not os.path.lexists(folder))
    try:
        for folder in missing:
            folder.mkdir(exist_ok=True)
        yield
    except BaseException:
        for folder in reversed(missing):
            with suppress(OSError):
                folder.rmdir()
        raise


def _with_results(mesh: Mesh, contents: Contents, results: list[NDArray[Any]]) -> Any:
    from vtkmodules.util.numpy_support import numpy_to_vtk

    dataset, at, start = mesh.dataset.copy(deep=False), contents.location, 0
    held = dataset.GetPointData() if at == "point" else dataset.GetCellData()
    for variable, count in zip(contents.variables, contents.components, strict=True):
        for kind, values in zip(_RESULTS, results, strict=True):
            if held.HasArray(name := f"{variable}_{kind}"):
                raise ValueError(
                    f"{mesh.path} already has an array {name!r}, which would be lost. Rename it, "
                    "or give the files that it was worked out from."
                )
            array = numpy_to_vtk(values[:, start : start + count], True)
            array.SetName(name)
            if units := mesh.units(variable, at):
                array.GetInformation().Set(array.UNITS_LABEL(), units)
            held.AddArray(array)
        start += count
    return dataset
