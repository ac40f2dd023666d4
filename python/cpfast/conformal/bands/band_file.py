"""A band's HDF5 file. docs/reference/formats.md describes the layout."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import h5py
import numpy as np
import torch

from cpfast.conformal.bands.core import BandCore
from cpfast.conformal.guarantees.base import CAVEATS
from cpfast.conformal.guarantees.groups import check_same_groups
from cpfast.conformal.spec import BandOptions, BandSpec
from cpfast.fits.fit_file import read_fitted_scale, write_fitted_scale
from cpfast.fits.fitted import schema_of
from cpfast.labels.channels import labels_of_cell_order
from cpfast.labels.labels import Labels
from cpfast.samples.forms import Form
from cpfast.samples.partitioned import Partitioned
from cpfast.samples.schema import Schema
from cpfast.samples.strata import Label, in_order, stored_labels
from cpfast.scoring import ScoreOption, as_scorer, stored_scorer
from cpfast.storage.entries import (
    as_flag,
    create_file,
    open_file,
    read_confidence,
    read_flag,
    read_labels,
    read_members,
    read_share,
    read_tensor,
    write_labels,
    write_tensor,
)
from cpfast.storage.files import PathLike

_FLAGS = ("scaled", "quantiles", "tensors")
_NUMBERS = ("correlation_time", "largest_ratio")
_KEYS = {"field": "fields", "stratum": "strata"}


def write_bands(
    path: PathLike, cores: Partitioned[BandCore], *, together: bool, overwrite: bool
) -> None:
    with create_file(path, "band", overwrite=overwrite) as file:
        if cores.is_split:
            file.attrs["together"] = together
        first = _attributes(next(iter(cores.values())))
        for place, (key, group) in enumerate(create_groups(file, cores).items()):
            write_band(cores[key], group, first if place else None)


def read_bands(
    path: PathLike, device: torch.device | str, score: Any, *, verify: bool
) -> tuple[Partitioned[BandCore], bool]:
    """And whether they were calibrated together."""
    device = check_load(device, score)
    with open_file(path, "band", verify=verify) as file:
        groups = read_groups(file)
        first, scores = dict(next(iter(groups.values())).attrs), by_key(groups, score)
        cores = groups.map(lambda group, own: read_band(group, device, own, first), scores)
        if together := cores.is_split and read_flag(file, "together"):
            check_same_groups({key: core.guarantee for key, core in cores.items()})
        return cores, together


def check_load(device: torch.device | str, score: Any) -> torch.device:
    """Refuse a bad argument now, or it would be taken for damage to the file."""
    for own in score.values() if isinstance(score, Mapping) else [score]:
        as_scorer(own)
    return torch.device("cpu" if device is None else device)


def create_groups(file: h5py.Group, parts: Partitioned[Any]) -> dict[Any, h5py.Group]:
    """Where each field or stratum is stored. What is not split lies in the file itself."""
    if not parts.is_split:
        return {None: file}
    file.attrs[_KEYS[parts.kind]] = json.dumps([*parts])
    return {key: file.create_group(f"{parts.kind}_{place}") for place, key in enumerate(parts)}


def read_groups(file: h5py.Group, kind: str = "field") -> Partitioned[h5py.Group]:
    if _KEYS[kind] not in file.attrs:
        return Partitioned({None: file}, kind)
    keys = stored_labels(file.attrs[_KEYS[kind]])
    if len(keys) != (held := sum(name.startswith(f"{kind}_") for name in file)):
        raise OSError(f"it names {len(keys)} {_KEYS[kind]}, and holds {held}")
    return Partitioned({key: file[f"{kind}_{place}"] for place, key in enumerate(keys)}, kind)


def by_key(groups: Mapping[Any, h5py.Group], score: Any) -> Mapping[Any, Any]:
    """Each field's score, from one for all or a dict."""
    return (
        score if isinstance(score, Mapping) and None not in groups else dict.fromkeys(groups, score)
    )


def _attributes(core: BandCore) -> dict[str, Any]:
    spec, guarantee, schema = core.spec, core.guarantee, core.spec.schema
    attributes = {
        "alpha": str(core.alpha),
        "guarantee": guarantee.name,
        "tails": guarantee.tails,
        "field_shape": (*guarantee.field,),
        "over": (*guarantee.over,),
        "fraction": guarantee.fraction and str(guarantee.fraction),
        "confidence": guarantee.confidence and str(guarantee.confidence),
        "members": schema.members or None,
        "score": spec.scorer and spec.scorer.name,
        "caveat": guarantee.caveat,
        "gaps": None if guarantee.gaps == "whole" else guarantee.gaps,
        **({} if spec.domain is None else asdict(spec.domain)),
        "clustered": guarantee.clustered or None,
        "whole_only": guarantee.whole_only or None,
        "offset": spec.offset or None,
        "keeps_members": schema.keeps_members or None,
        **{name: getattr(guarantee, name) for name in _NUMBERS},
        **{name: getattr(schema, name) for name in _FLAGS},
        **({"meshes": True, "own_weights": schema.own_weights} if schema.meshes else {}),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def write_band(core: BandCore, file: h5py.Group, first: dict[str, Any] | None = None) -> None:
    """Attributes take HDF5 longer than small arrays do, so the first field's are not repeated."""
    spec, guarantee = core.spec, core.guarantee
    if (attributes := _attributes(core)) != first:
        for name, value in attributes.items():
            file.attrs[name] = np.array(value, np.int64) if isinstance(value, tuple) else value
    arrays = {"samples": core.samples, "mask": guarantee.mask, "weights": guarantee.weights}
    for name, tensor in (arrays | {"floor": spec.floor, "dates": spec.dates}).items():
        if tensor is not None:
            write_tensor(file, name, tensor[None])
    write_tensor(file, "radius", torch.stack([*core.radii]))
    if (probe := spec.probe(core.radii[0])) is not None:
        write_tensor(file, "score_probe", probe)
    if spec.strata is not None:
        file["strata"] = json.dumps(spec.strata)
    write_labels(file, spec.schema.labels)
    write_fitted_scale(file, spec.fitted)


def read_band(
    file: h5py.Group, device: torch.device | str, score: ScoreOption, first: Mapping[str, Any] = {}
) -> BandCore:
    attrs = dict(file.attrs if len(file.attrs) else first)
    spec = _read_spec(file, attrs, score)
    radii = read_tensor(file, "radius", (len(spec.kinds), *spec.radius_shape), "f").to(device)
    samples = read_tensor(file, "samples", (1, *spec.radius_shape), "i")[0].to(device)
    if int(samples.amin()) < 0 or not (samples.any() or radii.isinf().any()):
        raise OSError("its counts of samples are negative, or all 0")
    if spec.scorer is not None:
        probe = file.get("score_probe")
        known = None if probe is None else read_tensor(file, "score_probe", probe.shape, "f")
        spec.scorer.check_probe(spec.guarantee.example_field, radii, known)
    return BandCore(spec, read_share("alpha", attrs["alpha"]), [*radii], samples)


def _read_spec(file: h5py.Group, attrs: dict[str, Any], score: ScoreOption) -> BandSpec:
    """A file's options pass the same checks as a user's."""
    field, fraction, held = tuple(attrs["field_shape"].tolist()), attrs.get("fraction"), {*file}
    shared = {
        name: read_tensor(file, name, (1, *field), kind)[0]
        for name, kind in (("mask", "b"), ("weights", "f"))
        if name in held
    }
    scorer, fitted = stored_scorer(attrs.get("score"), score), read_fitted_scale(file, field)
    options = BandOptions.check(
        guarantee=attrs["guarantee"],
        over=attrs["over"].tolist() or None,
        fraction=None if fraction is None else read_share("fraction", fraction, one=True),
        tails=attrs["tails"],
        confidence=read_confidence(attrs.get("confidence")),
        gaps=attrs.get("gaps", "whole"),
        limits=None if "period" in attrs else (attrs.get("low"), attrs.get("high")),
        period=attrs.get("period"),
        weights=shared.get("weights"),
        score=scorer.option if scorer else None,
        fit_scale=fitted,
    )
    flags: dict[str, Any] = {name: as_flag(name, attrs[name]) for name in _FLAGS}
    meshes, strata = as_flag("meshes", attrs.get("meshes", False)), _read_strata(file)
    schema = Schema(
        field,
        read_labels(file, field) or _cell_order(file, field),
        meshes,
        members=read_members(attrs.get("members"), scaled=flags["scaled"]),
        history=bool(fitted and schema_of(fitted).history),
        features=False,
        strata=strata is not None,
        own_weights=meshes and as_flag("own_weights", attrs["own_weights"]),
        keeps_members=as_flag("keeps_members", attrs.get("keeps_members", False)),
        **flags,
    )
    arrays: dict[str, Any] = {
        name: read_tensor(file, name, (1, *shape), "f")[0]
        for name, shape in (
            ("floor", field),
            ("dates", getattr(file.get("dates"), "shape", ())[1:]),
        )
        if name in held
    }
    numbers = {name: float(attrs[name]) for name in _NUMBERS if name in attrs}
    if not all(x >= 0 for x in numbers.values()) or numbers.get("correlation_time", 1) < 1:
        raise OSError(f"it has {numbers}, which no band can")
    if (caveat := attrs.get("caveat")) is not None and str(caveat) not in CAVEATS:
        raise OSError(f"caveat is {caveat!r}, where one of {[*CAVEATS]} belongs")
    clustered, whole_only, offset = (
        as_flag(name, attrs.get(name, False)) for name in ("clustered", "whole_only", "offset")
    )
    spec = options.bind(schema, Form(), shared).changed(
        caveat=caveat, clustered=clustered, whole_only=whole_only, **numbers
    )
    return replace(spec, domain=options.domain, strata=strata, offset=offset, **arrays)


def _read_strata(file: h5py.Group) -> tuple[Label, ...] | None:
    if "strata" not in file:
        return None
    labels = stored_labels(file["strata"][()])
    if labels != in_order(labels):
        raise OSError("its strata are not in order")
    return labels


def _cell_order(file: h5py.Group, field: tuple[int, ...]) -> Labels | None:
    """What some bands from the command line have in place of labels."""
    if "cell_order" not in file:
        return None
    try:
        return labels_of_cell_order(json.loads(file["cell_order"][()]), field)
    except (ValueError, TypeError, AttributeError) as error:
        raise OSError(f"cell_order: {error}") from error
