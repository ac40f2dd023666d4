"""From mesh files to a band, and that band together with further files."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from cpfast.arguments import as_share
from cpfast.conformal.bands.applying import Applied
from cpfast.conformal.bands.band import Band
from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.calibration.calibration_set import CalibrationSet
from cpfast.conformal.guarantees import guarantee_named
from cpfast.data.choice import Names
from cpfast.data.meshes.mesh import Mesh
from cpfast.fits.fitted import schema_of
from cpfast.samples.batch import Batch
from cpfast.samples.budget import Budget
from cpfast.samples.stored_meshes import StoredMeshes
from cpfast.samples.strata import Label
from cpfast.workflows.files import Files
from cpfast.workflows.from_files import Reading, check_options
from cpfast.workflows.mesh_inputs import (
    AREAS,
    EQUAL,
    OWN,
    MeshInputs,
    Provenance,
    check_like,
    open_mesh_inputs,
    with_geometry,
)
from cpfast.workflows.paths import check_output

_TAKING_FEATURES = ("linear", "learned", "corrected")
_FIT_COPIES = 2
_OTHER_UNIT = 10  # A mesh this many times beyond the band's in size is in another unit of length.


def calibrate_meshes(
    files: Files,
    reading: Reading,
    out: Path,
    *,
    overwrite: bool,
    alpha: float,
    over: str | None,
    **options: Any,
) -> tuple[Band, CalibrationSet]:
    """As `calibrate_files`. `options` may have a `fit_scale` by name."""
    share, inputs = as_share(alpha, "--alpha"), open_mesh_inputs(files)
    check_output(out, [*files.read, *inputs.read], overwrite=overwrite)
    if over not in (None, "points", "cells"):
        raise ValueError(f"--over is {over!r}. For a radius for each component, give 'points'.")
    features: Names = ()
    if files.feature or options["fit_scale"] in _TAKING_FEATURES:
        features = with_geometry(inputs, files.feature)
        inputs = inputs.with_features(features)
    weights = _weights_named(files)
    areas = weights == AREAS and "weights" in guarantee_named(options["guarantee"]).takes
    extents: set[float] = set()
    if "coordinates" in features or (areas and options["guarantee"] == "l2"):
        inputs = inputs.watched(lambda mesh: extents.add(mesh.extent))
    arguments = inputs.arguments(areas=areas, features=bool(features))
    arguments |= options | {"over": over and 1, "meshes": True}
    with reading.budget("calibrate", inputs.size) as budget:
        given = _calibration_set(arguments, budget)
        (core,) = given.cores([share])
    names = {name: own.contents.variables for name, own in inputs.meshes.items()}
    made = Provenance(
        inputs.pred.contents, names["truth"], features,
        weights if "weights" in arguments else None, names.get("mask", ()),
        (min(extents), max(extents)) if extents else (), inputs.truth_keys,
    )  # fmt: skip
    schema = core.spec.schema
    schema = replace(schema, labels=made.added_to(schema.labels, schema.field))
    band = Band(replace(core, spec=core.spec.changed(schema=schema)))
    band.save(out, overwrite=overwrite)
    return band, given


class BandOnMeshes(NamedTuple):
    core: BandCore
    inputs: MeshInputs
    arguments: dict[str, bool]
    """Those of `MeshInputs.arguments`."""

    @classmethod
    def of(cls, core: BandCore, files: Files) -> "BandOnMeshes":
        schema, fitted = core.spec.schema, core.spec.fitted
        earlier = Provenance.of(schema.labels)
        inputs, features = open_mesh_inputs(files, earlier), files.feature
        needs_features = bool(fitted and schema_of(fitted).features)
        if earlier is not None:
            check_like(inputs, earlier, "band")
            if features and with_geometry(inputs, features) != earlier.features:
                raise ValueError(
                    f"the band remembers its features, {[*earlier.features]}. Leave --feature out."
                )
            features = earlier.features
            if earlier.extents:
                inputs = inputs.watched(partial(_check_extent, earlier.extents))
            if files.truth and (earlier.weights or EQUAL) != _weights_named(files, earlier):
                raise ValueError(
                    f"the band's weights were {earlier.weights or EQUAL}, so "
                    f"{'give --weights' if earlier.weights == OWN else 'leave --weights out'}."
                )
        elif needs_features and not features:
            raise ValueError(
                "the band was fitted in Python, on features that have no names. List them all in "
                "order, as in --feature coordinates --feature normals."
            )
        areas = bool(files.truth and schema.own_weights and files.weights != EQUAL)
        inputs = inputs.with_features(features) if features else inputs
        arguments = {"areas": areas, "features": bool(features)}
        check_options(schema, inputs.arguments(**arguments), "band")
        return cls(core, inputs, arguments)

    def reused(self) -> Counter[Label | None]:
        """How many truths the band was calibrated on, in each stratum and, under None, in all."""
        earlier = Provenance.of(self.core.spec.schema.labels)
        known = {*(() if earlier is None else earlier.truths)}
        rows = [row for row, key in enumerate(self.inputs.truth_keys) if key in known]
        counts = Counter[Label | None]({None: len(rows)})
        if (strata := self.inputs.by_sample.get("strata")) is not None:
            counts.update(strata.labels[strata.codes[row]] for row in rows)
        return counts

    def applied(self, rows: slice = slice(None), budget: Budget | None = None) -> Applied:
        arguments = self.inputs.rows(rows).arguments(**self.arguments)
        return Applied.of(self.core, max_memory=budget, **arguments)


def _weights_named(files: Files, earlier: Provenance | None = None) -> str:
    if files.weights is not None:
        return EQUAL if files.weights == EQUAL else OWN
    return EQUAL if earlier is not None and earlier.weights is None else AREAS


def _check_extent(extents: tuple[float, ...], mesh: Mesh) -> None:
    least, largest = extents
    if not least / _OTHER_UNIT <= mesh.extent <= largest * _OTHER_UNIT:
        raise ValueError(
            f"{mesh.path} is {mesh.extent:.3g} across, and the band's meshes were {least:.3g} to "
            f"{largest:.3g}. The band depends on the coordinates, so give them in the same unit."
        )


def _calibration_set(arguments: dict[str, Any], budget: Budget) -> CalibrationSet:
    """A fit takes a third of the meshes, as in `calibrate`, and only as many points as fit."""
    if arguments["fit_scale"] is None:
        return CalibrationSet.of(max_memory=budget, **arguments)
    every = CalibrationSet.of(**arguments)
    source, count = cast(StoredMeshes, every.samples.source), every.samples.count
    point_bytes = _FIT_COPIES * source.entry_bytes * torch.Size(source.field).numel()
    thinned = partial(_thinned, source, max(1, budget.size // (count * point_bytes)))
    # The numbers travel as ratios, which a fit does not read, and so tell which meshes are left.
    numbers = {"ratio": torch.arange(count, device="cpu")}
    held = replace(source, read=thinned, by_sample={**source.by_sample, **numbers})
    spec, rest = replace(every, samples=replace(every.samples, source=held)).whole()
    given = CalibrationSet.of(max_memory=budget, **arguments | {"fit_scale": spec.fitted})
    left = cast(StoredMeshes, given.samples.source).rows(cast(torch.Tensor, rest.ratio))
    found = {
        name: own for name in ("clusters", "dates") if (own := getattr(rest, name)) is not None
    }
    left = replace(left, by_sample={**left.by_sample, **found})
    return replace(given, samples=replace(given.samples, source=left))


def _thinned(source: StoredMeshes, most: int, index: int) -> Batch:
    mesh = source.read(index)
    if (count := len(mesh.pred[0])) <= most:
        return mesh
    kept = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")[:most]
    lists: dict[str, Any] = {k: [x[0][kept]] for k, x in vars(mesh).items() if isinstance(x, list)}
    return replace(mesh, **lists)
