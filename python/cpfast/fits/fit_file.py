"""A fitted scale within an HDF5 file. docs/reference/formats.md describes the layout."""

from dataclasses import replace

import h5py
import numpy as np
from torch import Tensor

from cpfast.fits.fitted import FittedScale, check_method
from cpfast.fits.fitting import parameter_shapes
from cpfast.fits.linear import follows_season
from cpfast.fits.space import Space
from cpfast.samples.forms import Form
from cpfast.storage.entries import read_flag, read_labels, read_tensor, write_labels, write_tensor


def write_fitted_scale(file: h5py.Group, fitted: FittedScale | None) -> None:
    if fitted is None:
        return
    group, space = file.create_group("fitted_scale"), fitted._space
    group.attrs.update(method=fitted.method, takes_scale=fitted._takes_scale, mesh=space.mesh)
    group.attrs["space"] = np.array(space.axes, dtype=np.int64)
    group.attrs["periodic"] = np.array(space.periodic, dtype=np.int64)
    if fitted._score is not None:
        group.attrs["score"] = fitted._score
    if fitted._history:
        group.attrs["history_frames"] = fitted._history
    if fitted._features:
        group.attrs["feature_count"] = fitted._features
    if space.meshes:
        group.attrs["meshes"] = True
    if fitted._fell_back:
        group.attrs["fell_back"] = True
    if follows_season(fitted._parameters):
        group.attrs["seasonal"] = True
    write_labels(group, space.labels)
    write_tensor(group, "fingerprints", fitted._fingerprints)
    for name, tensor in (
        fitted._parameters | {"mask": fitted._mask, "features": fitted._kept}
    ).items():
        if tensor is not None:
            write_tensor(group, name, tensor[None])


def read_fitted_scale(file: h5py.Group, field: tuple[int, ...]) -> FittedScale | None:
    if "fitted_scale" not in file:
        return None
    group = file["fitted_scale"]
    method, takes_scale = group.attrs["method"], read_flag(group, "takes_scale")
    check_method(method, takes_scale)
    axes, periodic = (group.attrs[name].tolist() for name in ("space", "periodic"))
    space = Space.check(field, axes, periodic, read_flag(group, "mesh"), Form())
    space = replace(space, labels=read_labels(group, field))
    history, features = (_read_count(group, name) for name in ("history_frames", "feature_count"))
    fell_back, seasonal, meshes = (
        name in group.attrs and read_flag(group, name)
        for name in ("fell_back", "seasonal", "meshes")
    )
    space = Space.of_meshes(field) if meshes else space
    shapes = parameter_shapes(method, space, takes_scale, history, seasonal, features)
    parameters = {
        name: read_tensor(group, name, (1, *shape), "f")[0] for name, shape in shapes.items()
    }
    mask = read_tensor(group, "mask", (1, *field), "b")[0] if "mask" in group else None
    prints = read_tensor(group, "fingerprints", (group["fingerprints"].size,), "i")
    score = group.attrs.get("score")
    kept = _read_kept(group, field, features) if "features" in group else None
    return FittedScale(
        method, space, takes_scale, mask, parameters, prints, score, history, fell_back, features,
        kept,
    )  # fmt: skip


def _read_count(group: h5py.Group, name: str) -> int:
    count = group.attrs.get(name, 0)
    if not isinstance(count, int | np.integer) or count < 0:
        raise OSError(f"{name} is {count!r}, where a count belongs")
    return int(count)


def _read_kept(group: h5py.Group, field: tuple[int, ...], features: int) -> Tensor:
    """An axis along which the features do not change may have length 1."""
    stored = zip(group["features"].shape[1:], field, strict=False)
    sizes = [1 if size == 1 else whole for size, whole in stored]
    return read_tensor(group, "features", (1, *sizes, *field[len(sizes) :], features), "f")[0]
