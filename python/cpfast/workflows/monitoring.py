"""From a file of inputs to a monitor, and from a monitor and a file to p-values."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from cpfast.data.limits import check_memory
from cpfast.monitoring.monitor import Monitor
from cpfast.progress import progress_bar
from cpfast.samples.budget import BATCH_BYTES
from cpfast.workflows.files import Files
from cpfast.workflows.inputs import open_inputs
from cpfast.workflows.mesh_inputs import names_meshes
from cpfast.workflows.mesh_monitoring import meshes_for, monitor_of_meshes
from cpfast.workflows.paths import check_output


class Checked(NamedTuple):
    monitor: Monitor
    p_values: list[float]
    causes: list[str]
    names: Sequence[str] = ()
    """Those of mesh files."""


def fit_monitor(files: Files, out: Path, *, overwrite: bool, **options: Any) -> Monitor:
    """Save a monitor of the inputs in `files.pred`. Those on a grid are read whole."""
    check_output(out, files.read, overwrite=overwrite)
    if names_meshes(files):
        monitor, meshes = monitor_of_meshes(files, **options)
        check_output(out, meshes.read, overwrite=overwrite)
    else:
        monitor = _monitor_of_grids(files, **options)
    with _locked(out):
        monitor.save(out, overwrite=overwrite)
    return monitor


def _monitor_of_grids(files: Files, **options: Any) -> Monitor:
    with open_inputs(files) as inputs:
        given = dict(inputs.arguments)
        reference = given.pop("pred")
        size = math.prod(reference.shape) * reference.dtype.itemsize
        check_memory("the reference", size, "Choose a few hundred with --samples.")
        return Monitor(reference, space=range(3, len(reference.shape)), **given, **options)


def check_files(path: Path, files: Files, *, update: bool, quiet: bool) -> Checked:
    """With `update`, the inputs join the stream, and the monitor's file is replaced at the end."""
    with _locked(path) if update else nullcontext():
        monitor = Monitor.load(path)
        if "features" in monitor.__getstate__().novelty.parts:
            raise ValueError(f"{path} was made with features=, which can be given only in Python.")
        checked = _check(monitor, files, update=update, quiet=quiet)
        if update:
            monitor.save(path, overwrite=True)
    return checked


def _locked(path: Path) -> AbstractContextManager[object]:
    """Writers of one monitor take turns. A save replaces its file, so the lock lies beside it."""
    target = path.resolve()
    return FileLock(target.with_name(f".{target.name}.lock")) if target.is_file() else nullcontext()


def _check(monitor: Monitor, files: Files, *, update: bool, quiet: bool) -> Checked:
    checked = Checked(monitor, [], [])

    def add(take: Callable[[slice], Any], count: int, rows: int, clusters: Any) -> Checked:
        with progress_bar(total=count, desc="monitor", unit="sample", disable=quiet or None) as bar:
            for span in (slice(start, start + rows) for start in range(0, count, rows)):
                found = monitor.explain(some := take(span))
                checked.p_values.extend(found.p_value.tolist())
                checked.causes.extend(found.cause)
                if update:
                    monitor.update(some, clusters=clusters and clusters[span])
                bar.update(len(found.cause))
        return checked

    if monitor.__getstate__().mesh_field is not None:
        meshes = meshes_for(monitor, files)
        features, clusters = meshes.pred.features, meshes.by_sample.get("clusters")
        add(lambda span: [*features[span]], len(features), 1, clusters)
        return checked._replace(names=meshes.pred.names)
    with open_inputs(files) as inputs:
        pred, clusters = inputs.arguments["pred"], inputs.arguments.get("clusters")
        (dim, count), *_ = pred.labels.sizes.items()
        rows = max(1, BATCH_BYTES // (math.prod(pred.shape[1:]) * pred.dtype.itemsize))
        return add(lambda span: pred.select({dim: span}).loaded(), count, rows, clusters)
