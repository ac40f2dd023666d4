"""A command's mesh files, as sequences under the names of `calibrate`'s arguments."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpfast.data import open_trajectories
from cpfast.data.choice import Names, as_names
from cpfast.data.errors import DataError
from cpfast.data.meshes.listing import mesh_files
from cpfast.data.meshes.mesh import GEOMETRY, Location, Mesh, short_name
from cpfast.data.meshes.opening import ByMesh, Contents, MeshFiles, mesh_files_in
from cpfast.data.sources import OTHER_SUFFIXES, SUFFIXES
from cpfast.data.urls import is_url
from cpfast.labels.labels import Labels
from cpfast.samples.identities import keys
from cpfast.samples.mesh_labels import stating
from cpfast.samples.predictions import Quantiles
from cpfast.workflows.files import Files
from cpfast.workflows.spans import positions_of
from cpfast.workflows.strata import read_strata

AREAS, EQUAL, OWN = "areas", "equal", "an array"
_KEY = "mesh files"
_FOR_GRIDS = (
    *("members", "axes", "frames", "truth_axes", "truth_samples", "truth_frames"),
    *("valid_time", "lead_offset", "climatology"),
)


class Provenance(NamedTuple):
    """What a band or a monitor was made from. It keeps this in its labels."""

    pred: Contents
    truth: Names
    features: Names
    weights: str | None
    mask: Names = ()
    extents: tuple[float, ...] = ()
    """The least and the largest mesh's, if the unit of length matters."""
    truths: tuple[int, ...] = ()
    """As `MeshInputs.truth_keys`."""

    def added_to(self, labels: Labels | None, field: Sequence[int]) -> Labels:
        return stating(labels, field, _KEY, self._asdict() | {"pred": self.pred._asdict()})

    @classmethod
    def of(cls, labels: Labels | None) -> "Provenance | None":
        if labels is None or _KEY not in labels.stated:
            return None

        def with_tuples(entries: dict[str, Any]) -> dict[str, Any]:
            return {key: (*x,) if isinstance(x, list) else x for key, x in entries.items()}

        stored = json.loads(str(labels.stated[_KEY].values), object_hook=with_tuples)
        return cls(**stored | {"pred": Contents(**stored["pred"])})


class MeshInputs(NamedTuple):
    meshes: dict[str, MeshFiles]
    """By the names of the command's arguments."""
    by_sample: dict[str, Any]

    @property
    def pred(self) -> MeshFiles:
        return self.meshes["pred"]

    @property
    def read(self) -> list[str]:
        """The folders and the files, which no output may replace."""
        paths = (path for own in self.meshes.values() for path in (own.path, *own.files))
        return [*map(str, dict.fromkeys(paths))]

    @property
    def size(self) -> int:
        """As a batch counts its entries, with one for all of a mesh's points."""
        return len(self.pred) * sum(self.pred.contents.components)

    @property
    def truth_keys(self) -> tuple[int, ...]:
        """A number for each file of truths, from its name, its size and when it was written."""
        stamps = self.meshes["truth"].stamps
        return (*keys((stamp.path.name, *stamp.identity[1:]) for stamp in stamps).tolist(),)

    @property
    def counted(self) -> ByMesh:
        """False outside any mask, and for the points that belong to no cell."""
        if (mask := self.meshes.get("mask")) is None:
            return ByMesh(self.pred, partial(Mesh.used, at=self.pred.contents.location))
        return replace(mask.values, take=partial(_counted, mask.contents))

    def watched(self, watch: Callable[[Mesh], object]) -> "MeshInputs":
        return self._replace(meshes=self.meshes | {"pred": replace(self.pred, watch=watch)})

    def rows(self, rows: slice) -> "MeshInputs":
        return MeshInputs(*({name: own[rows] for name, own in part.items()} for part in self))

    def with_features(self, features: Names) -> "MeshInputs":
        pred, truth = self.pred, self.meshes.get("truth")
        if truth is not None and truth.files[0].samefile(pred.files[0]):
            for name in features:
                if short_name(name, pred.contents.location) in truth.contents.variables:
                    raise ValueError(f"the feature {name!r} is the truth, which new meshes lack.")
        return self._replace(meshes=self.meshes | {"pred": pred.with_features(features)})

    def arguments(self, *, areas: bool, features: bool) -> dict[str, Any]:
        """With `areas`, those are the weights unless the command names others."""
        found: dict[str, Any] = {name: own.values for name, own in self.meshes.items()}
        if "upper" in found:
            found["pred"] = Quantiles(found["pred"], found.pop("upper"))
        if "truth" in found:
            found["mask"] = self.counted
        else:
            found.pop("mask", None)
        if areas:
            found.setdefault("weights", self.pred.areas)
        return found | self.by_sample | ({"features": self.pred.features} if features else {})


def split_meshes(argument: str) -> tuple[Path, Names | None]:
    """PATH or PATH:VARIABLE, where PATH may be a pattern, and a variable may have colons too."""
    ends = [len(argument), *(i for i in reversed(range(1, len(argument))) if argument[i] == ":")]
    for end in ends:
        path = Path(os.path.expanduser(argument[:end].removeprefix("file://")))
        if path.exists() or mesh_files(path):
            return path, as_names(argument[end + 1 :] or None, "the variable")
    return Path(argument), None


def names_meshes(files: Files) -> bool:
    """A folder that also has other data is that data, unless it has less and does not open."""
    if is_url(files.pred):
        return False
    path, own = split_meshes(files.pred)
    meshes, entries = mesh_files(path), path.iterdir() if path.is_dir() else ()
    others = sum(x.suffix.lower() in (*SUFFIXES, *OTHER_SUFFIXES, ".zarr") for x in entries)
    if not others or others >= len(meshes):
        return len(meshes) > others
    try:
        open_trajectories(path, variables=own or files.variable or None, axes=files.axes).close()
    except DataError:
        return not (files.axes or files.members)
    return False


def open_mesh_inputs(
    files: Files, earlier: Provenance | None = None, *, unnamed: Names | None = None
) -> MeshInputs:
    """Variables that the command leaves out are those used `earlier`, or else `unnamed`."""
    for name in _FOR_GRIDS:
        if getattr(files, name):
            raise ValueError(
                f"--{name.replace('_', '-')} is for the axes of a grid. A mesh file is one sample, "
                "and is paired by its name, so leave it out."
            )

    def opened(name: str, like: MeshFiles | None, at: Location | None = None) -> MeshFiles:
        path, variables = split_meshes(files.arguments[name])
        if variables is None and name not in ("mask", "weights"):
            variables = as_names(",".join(files.variable) or None, "--variable")
        if variables is None and earlier is not None:
            variables = {"pred": earlier.pred.variables, "truth": earlier.truth}.get(name)
        return mesh_files_in(path, unnamed if variables is None else variables, like=like, at=at)

    pred = opened("pred", None, earlier.pred.location if earlier else None)
    names = [name for name in files.arguments if name != "pred"]
    names = [name for name in names if (name, files.weights) != ("weights", EQUAL)]
    meshes = {"pred": pred} | {name: opened(name, pred) for name in names}
    if earlier is not None and earlier.mask and "mask" not in meshes:
        try:
            meshes["mask"] = mesh_files_in(pred.path, earlier.mask, like=pred)
        except DataError as error:
            raise DataError(f"the band holds only within its --mask, but {error}") from error
    _check_together(meshes)
    labels = Labels({"sample": len(pred)}, {})
    by_sample = {
        name: read_strata(name, argument, labels)
        for name in ("strata", "clusters")
        if (argument := getattr(files, name)) is not None
    }
    inputs = MeshInputs(meshes, by_sample).rows(positions_of(files.samples, labels, 0))
    if not len(inputs.pred):
        raise ValueError(f"{pred.path} has {len(pred)} meshes, and --samples leaves none.")
    return inputs._replace(by_sample={name: x.present() for name, x in inputs.by_sample.items()})


def with_geometry(inputs: MeshInputs, further: Names) -> Names:
    """The default features and `further` ones. A list that names any geometry is the whole list."""
    named = {*further} & {*GEOMETRY}
    return (*dict.fromkeys(further if named else (*inputs.pred.contents.geometry, *further)),)


def check_like(inputs: MeshInputs, earlier: Provenance, kind: str) -> None:
    """A later solver's or model's output may have either of the two names."""
    for name in sorted(inputs.meshes.keys() & {"pred", "truth"}):
        own = inputs.meshes[name]
        if own.contents.variables not in (earlier.pred.variables, earlier.truth):
            raise ValueError(
                f"the {kind} was made from the arrays {[*earlier.pred.variables]}, but {name} is "
                f"{[*own.contents.variables]}. If that is the same quantity, rename the array."
            )
        if fault := own.contents.unlike(earlier.pred):
            raise ValueError(f"{own.files[0]} is unlike the {kind}'s meshes: {fault}.")


def _check_together(meshes: dict[str, MeshFiles]) -> None:
    pred = meshes["pred"]
    for name in sorted(meshes.keys() & {"truth", "upper"}):
        own = meshes[name]
        if not (own.contents.variables and pred.contents.variables):
            continue
        if fault := own.contents.unlike(pred.contents):
            raise ValueError(f"{name} in {own.files[0]} is unlike pred: {fault}.")
        if own.contents == pred.contents and own.files[0].samefile(pred.files[0]):
            raise ValueError(
                f"pred and {name} are the same array of the same files. Name each one's, as in "
                f"{pred.path.name}:p_pred {pred.path.name}:p."
            )


def _counted(contents: Contents, mesh: Mesh) -> NDArray[Any]:
    mask = np.hstack([mesh.values(name, contents.location) for name in contents.variables])
    counted = (np.nan_to_num(mask) != 0) & mesh.used(contents.location)[:, None]
    return counted[:, 0] if counted.shape[1] == 1 else counted
