"""What a file holds, and how cpfast reads it."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from cpfast.conformal.adaptive.online import OnlineBand
from cpfast.conformal.bands.band import Band
from cpfast.conformal.calibration.calibrator import Calibrator
from cpfast.conformal.decisions.region import Region
from cpfast.data import open_trajectories
from cpfast.data.choice import as_names
from cpfast.data.errors import DataError
from cpfast.data.meshes.mesh import KINDS
from cpfast.data.meshes.opening import mesh_files_in
from cpfast.data.opening import describe
from cpfast.distributions.distribution import Distribution
from cpfast.monitoring.monitor import Monitor
from cpfast.scoring import WrongScoreError
from cpfast.storage.entries import open_file
from cpfast.workflows.files import Files
from cpfast.workflows.mesh_inputs import names_meshes, split_meshes

_STORED: dict[str, Any] = {
    "cpfast.band": Band,
    "cpfast.calibrator": Calibrator,
    "cpfast.distribution": Distribution,
    "cpfast.monitor": Monitor,
    "cpfast.online": OnlineBand,
    "cpfast.region": Region,
}
_MOST_LISTED = 24


def inspect_path(
    path: str, variable: tuple[str, ...], axes: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The facts, and the same in lines of text."""
    if names_meshes(Files(path, variable=variable, axes=axes)):
        return _of_meshes(path, variable)
    facts = describe(path)
    kind = str(facts["attributes"].get("format"))
    if kind in _STORED and not variable:
        summary = _summary(kind, facts)
        return facts | {"summary": summary}, [summary]
    facts |= {"trajectories": None, "problem": None}
    try:
        with open_trajectories(path, variables=variable or None, axes=axes) as data:
            names = ("shape", "axes", "channels", "metadata")
            facts["trajectories"] = {name: getattr(data, name) for name in names}
            sizes = ", ".join(f"{a}={n}" for a, n in zip(data.axes, data.shape, strict=True))
            verdict = f"Reads as [{sizes}], with channels {', '.join(data.channels[:_MOST_LISTED])}"
    except DataError as error:
        # A doubt about variables or axes is what this command is for; anything else is a fault.
        if variable or axes or not any(flag in str(error) for flag in ("--variable", "--axes")):
            raise
        verdict = facts["problem"] = str(error)
    return facts, [*_listing(facts), verdict]


def _of_meshes(argument: str, variable: tuple[str, ...]) -> tuple[dict[str, Any], list[str]]:
    path, variables = split_meshes(argument)
    meshes = mesh_files_in(path, variables or as_names(",".join(variable) or None, "--variable"))
    mesh, (at, dimension, chosen, components, _) = meshes.mesh(0), meshes.contents
    shapes = {k: [x.GetNumberOfTuples(), x.GetNumberOfComponents()] for k, x in mesh.arrays.items()}
    facts = {
        "path": str(meshes.path),
        "files": [*map(str, meshes.files)],
        "format": "VTK",
        "kind": KINDS[dimension],
        "points": mesh.count("point"),
        "cells": mesh.count("cell"),
        "size": float(mesh.sizes("point").sum()),
        "variables": {name: {"shape": shape} for name, shape in shapes.items()},
        "meshes": {"location": at, "variables": chosen, "components": components},
    }
    first = f", the first of {len(meshes)} files" if len(meshes) > 1 else ""
    measure = ("count", "length", "area", "volume")[dimension]
    lines = [
        f"{mesh.path}{first}: a {facts['kind']} with {facts['points']:,} points, "
        f"{facts['cells']:,} cells and a total {measure} of {facts['size']:.6g}",
        *(f"  {name}  {shape}" for name, shape in shapes.items()),
        f"Reads as {at} data: {', '.join(chosen)}"
        if chosen
        else "Name an array with --variable, or as FOLDER:VARIABLE.",
    ]
    return facts, lines


def _summary(kind: str, facts: dict[str, Any]) -> str:
    try:
        return repr(_STORED[kind].load(facts["files"][0]))
    except WrongScoreError:
        return _without_score(kind, facts["files"][0])
    except ValueError as error:
        raise DataError(str(error)) from error


def _without_score(kind: str, path: str) -> str:
    """What the settings alone say, for a file that cannot be loaded without a user's code."""
    with open_file(path, kind.removeprefix("cpfast.")) as stored:
        file = stored.get("band", stored)
        settings = dict(file.attrs)
        if "fields" in settings:
            return f"FieldBands of {settings['fields']}. To use them, give Band.load their score=."
        if "header" in file:
            header = json.loads(file["header"][()].tobytes())
            settings = header["settings"] | header["options"]
            extent = f"{header['samples']} of at most {settings['max_samples']} samples"
        else:
            field = tuple(settings["field_shape"].tolist())
            extent = f"field {field}, up to {file['samples'][()].max()} calibration samples"
    alphas = ", ".join(f"{float(Fraction(alpha)):g}" for alpha in np.ravel(settings["alpha"]))
    name = _STORED[kind].__name__
    return (
        f"{name}({settings['guarantee']} at alpha {alphas}; {extent}, "
        f"{settings['score'].removeprefix('class ')} score). To use it, pass that score to "
        f"{name}.load as score=."
    )


def _listing(facts: dict[str, Any]) -> Iterator[str]:
    files, variables = len(facts["files"]), list(facts["variables"].items())
    first = f", the first of {files} files" if files > 1 else ""
    yield f"{facts['files'][0]}{first}: {facts['format']}, {facts['layout']} layout"
    for name, variable in variables[:_MOST_LISTED]:
        names = variable["dimensions"] or variable["axes"]
        yield f"  {name}  {variable['dtype']} {variable['shape']}" + (
            f" ({', '.join(map(str, names))})" if names else ""
        )
    if len(variables) > _MOST_LISTED:
        yield f"  and {len(variables) - _MOST_LISTED:,} more; --json lists them all"
