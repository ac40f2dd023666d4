"""From a file of inputs to a monitor, and from a monitor and a file to p-values."""

import math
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
from cpfast.workflows.paths import check_output


class Checked(NamedTuple):
    monitor: Monitor
    p_values: list[float]
    causes: list[str]


def fit_monitor(files: Files, out: Path, *, overwrite: bool, **options: Any) -> Monitor:
    """Save a monitor of the inputs in `files.pred`, which are read whole."""
    check_output(out, files.read, overwrite=overwrite)
    with open_inputs(files) as inputs:
        given = dict(inputs.arguments)
        reference = given.pop("pred")
        size = math.prod(reference.shape) * reference.dtype.itemsize
        check_memory("the reference", size, "Choose a few hundred with --samples.")
        monitor = Monitor(reference, space=range(3, len(reference.shape)), **given, **options)
    with _locked(out):
        monitor.save(out, overwrite=overwrite)
    return monitor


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
    with open_inputs(files) as inputs:
        pred, clusters = inputs.arguments["pred"], inputs.arguments.get("clusters")
        (dim, count), *_ = pred.labels.sizes.items()
        rows = max(1, BATCH_BYTES // (math.prod(pred.shape[1:]) * pred.dtype.itemsize))
        with progress_bar(total=count, desc="monitor", unit="sample", disable=quiet or None) as bar:
            for start in range(0, count, rows):
                some = pred.select({dim: slice(start, start + rows)}).loaded()
                found = monitor.explain(some)
                checked.p_values.extend(found.p_value.tolist())
                checked.causes.extend(found.cause)
                if update:
                    monitor.update(some, clusters=clusters and clusters[start : start + rows])
                bar.update(len(found.cause))
    return checked
