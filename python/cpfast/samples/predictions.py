"""What a model may predict, beside a single array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import torch

from cpfast.arguments import as_count
from cpfast.arrays.convert import (
    Data,
    Result,
    as_tensor,
    is_list_of_arrays,
    like,
    on_host,
    reads_meshes,
)
from cpfast.arrays.lazy import is_file
from cpfast.errors import public
from cpfast.labels.dimensions import MEMBERS, usual_names
from cpfast.labels.labels import has_names, labels_of


@dataclass(frozen=True, eq=False)
class Quantiles:
    """A quantile model's lower and upper predictions, to pass in place of `pred`.

    The score is max(lower − truth, truth − upper), as in conformalised quantile regression
    (Romano et al. 2019). It is negative inside the pair, so a band can also narrow it. An index,
    as in `quantiles[:100]`, is applied to both arrays.

    Args:
        lower: The predicted lower quantiles, [n, *field].
        upper: The predicted upper quantiles, in the same shape.

    Examples:
        >>> too_wide = cpfast.Quantiles(np.full((19, 1), -5.0), np.full((19, 1), 5.0))
        >>> cpfast.calibrate(too_wide, np.ones((19, 1))).radius
        array([-4.])
    """

    lower: Data
    upper: Data

    __iter__ = None  # Else `lower, upper = quantiles` would unpack two samples.

    def __getitem__(self, index: Any) -> Self:
        return type(self)(_indexed(self.lower, index), _indexed(self.upper, index))


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """The mean and spread of several forecasts of each sample, as `ensemble` returns them.

    The std alone guarantees no coverage. For that, pass the forecast in place of `pred`, which
    stands for `forecast.mean` with `scale=forecast.std`. An index, as in `forecast[:100]`, is
    applied to both.

    Attributes:
        mean: `[n, steps, channel, *space]`, or a steady operator's `[n, *output]`. For meshes it
            is a list, with an array for each.
        std: The sample standard deviation, with members − 1 as its divisor, in the same shape.
        members: How many forecasts of each sample there were.

    Examples:
        >>> forecast = cpfast.ensemble([lambda x: x - 1, lambda x: x + 3], torch.zeros(1, 1))
        >>> forecast.mean, forecast.std
        (tensor([[1.]]), tensor([[2.8284]]))
    """

    mean: Result
    std: Result
    members: int

    __iter__ = None

    def __getitem__(self, index: Any) -> Self:
        return type(self)(_indexed(self.mean, index), _indexed(self.std, index), self.members)

    def __repr__(self) -> str:
        return f"Forecast(mean and std of {self.members} members, {_size_of(self.mean)})"


@public
class Members:
    """A raw ensemble, to pass in place of `pred` or to `ensemble_metrics`.

    A band is centred on the members' mean and scaled by their standard deviation, so it is narrow
    where they agree. Where they coincide, the scale is that cell's mean spread in calibration,
    or on a mesh, that mesh's own mean spread.
    With a `score`, the spread is the members' root-mean-square score against their mean. A member
    that is NaN is absent. A forecast with an infinite member, or with none, has failed.

    The guarantee is that of `calibrate`. It counts each forecast as one sample, and assumes nothing
    of the members. The band then uses as many members, the first of any more. An index, as in
    `members[:100]`, chooses along the first axis that is not the members'.

    Args:
        array: The predictions [n, *field] with one more axis, of at least two members. It may be a
            tensor, a NumPy array, a DataArray, `Trajectories`, or an HDF5 or zarr array. For
            several fields, give a dict or a Dataset. For meshes, give a list with an array
            [members, points, *rest] for each; the list counts as axis 0.
        axis: The axis of the members, or its name.

    Attributes:
        array: The array, which is not copied. A list of arrays of one shape is stacked.
        axis: The number of the members' axis, from 0. For several fields it is as it was given.
        count: The number of members.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> members, truth = rng.normal(size=(100, 8, 3)), rng.normal(size=(100, 3))
        >>> band = cpfast.calibrate(cpfast.Members(members, axis=1), truth, 0.1)
        >>> lower, upper = band.interval(cpfast.Members(members[:5]))
        >>> lower.shape
        (5, 3)
    """

    def __init__(
        self, array: Data | Sequence[Any] | Mapping[Any, Any], axis: int | str = 1
    ) -> None:
        self.array: Any = array
        self.axis: Any = axis
        self._listed = _is_by_sample(array)
        if isinstance(array, Mapping):
            self.count: int = max((Members(x, axis).count for x in array.values()), default=0)
            return
        if axis == 0 and isinstance(array, list | tuple) and array and all(map(_is_ragged, array)):
            self.array, axis, self._listed = _by_mesh(array), 1, True
        if reads_meshes(self.array) or _is_ragged(self.array):
            shape = (len(self.array), *self.array[0].shape)
            self.axis = _axis_number(np.broadcast_to(0, shape), axis)
            _check_meshes(self.array, self.axis)
        else:
            self.array = _as_array(array)
            shape, self.axis = tuple(self.array.shape), _axis_number(self.array, axis)
        self.count, self._listed = int(shape[self.axis]), self._listed and self.axis != 0
        if self.count < 2 or 0 in shape:
            raise ValueError(
                f"array has shape {shape}, and axis is {axis!r}. An ensemble needs at least two "
                "members on that axis, and at least one value in each."
            )

    __iter__ = None

    def __getitem__(self, index: Any) -> "Members":
        if isinstance(index, tuple | str) or index is None or index is Ellipsis:
            raise TypeError(
                f"the index is {index!r}. It must choose samples; for more, use .array."
            )
        if isinstance(self.array, Mapping):
            parts = {key: Members(array, self.axis)[index] for key, array in self.array.items()}
            axis = self.axis if isinstance(self.axis, str) else next(iter(parts.values())).axis
            arrays = {key: part.array for key, part in parts.items()}
            arrays |= {key: [*part.array] for key, part in parts.items() if part._listed}
            return Members(_fields_like(self.array, arrays), axis)
        if self.axis == 0:
            return Members(self.array[:, index], 0)
        if not hasattr(self.array, "shape"):
            chosen = _indexed(self.array, index)
            return Members(chosen, self.axis - hasattr(chosen, "shape"))
        chosen = self.array[index]
        members = Members(chosen, self.axis + len(chosen.shape) - len(self.array.shape))
        members._listed = self._listed and members.axis == self.axis
        return members

    def __repr__(self) -> str:
        array = self.array
        held = f"fields {[*array]}" if isinstance(array, Mapping) else _size_of(array)
        return f"Members({self.count} on axis {self.axis} of {held})"


Prediction = Data | Quantiles | Members | Forecast


def _indexed(array: Any, index: Any) -> Any:
    """Several fields are indexed one by one, and a table by its rows."""
    if isinstance(array, Mapping) and not isinstance(index, str):
        return _fields_like(array, {key: _indexed(field, index) for key, field in array.items()})
    if _is_by_sample(array) and np.ndim(index := on_host(index)):
        return [array[int(row)] for row in np.arange(len(array))[index]]
    return getattr(array, "iloc", array)[index]


def came_in_a_list(members: Members) -> bool:
    """Whether its samples did, so that they may be meshes although they were stacked."""
    return members._listed


def _is_by_sample(array: Any) -> bool:
    return is_list_of_arrays(array) or reads_meshes(array)


def _is_ragged(array: Any) -> bool:
    return is_list_of_arrays(array) and len({tuple(mesh.shape) for mesh in array}) > 1


def _size_of(array: Any) -> str:
    return f"{len(array)} meshes" if _is_by_sample(array) else f"shape {tuple(array.shape)}"


def _by_mesh(members: Sequence[Sequence[Any]]) -> list[Any]:
    """From a list of meshes for each member."""
    if len({tuple(tuple(mesh.shape) for mesh in member) for member in members}) > 1:
        raise ValueError("the members' meshes differ in number or in shape. They must be the same.")
    return [
        like(torch.stack([as_tensor(mesh, "array") for mesh in own]), own[0])
        for own in zip(*members, strict=True)
    ]


def _check_meshes(meshes: Any, axis: int) -> None:
    known = meshes if is_list_of_arrays(meshes) else ()
    counts = {tuple(mesh.shape[axis - 1 : axis]) for mesh in known}
    if axis == 0 or len(counts) > 1:
        raise ValueError(
            f"array is a list of different shapes, which differ in their number of members if axis "
            f"is {axis}. For meshes, give each as [members, points, *rest] with axis=1."
        )


def _fields_like(given: Mapping[Any, Any], fields: dict[Any, Any]) -> Any:
    return cast(Any, type(given))(fields) if has_names(given) else fields


def _as_array(array: Any) -> Any:
    if has_names(array):
        labels_of("array", array)
    if hasattr(array, "shape"):
        return array
    if not isinstance(array, list | tuple) or not array:
        return as_tensor(array, "array").numpy()
    if len(shapes := {tuple(getattr(part, "shape", ())) for part in array}) > 1:
        raise ValueError(
            f"array is a list of {len(shapes)} different shapes. It must form one array."
        )
    return like(as_tensor(array, "array"), array[0])


def _axis_number(array: Any, axis: int | str) -> int:
    ndim = len(array.shape)
    names = array.dims if has_names(array) else array.axes if is_file(array) else ()
    if isinstance(axis, str):
        if axis not in names:
            advice = f"one of {names}" if names else "a number, since the array has no names"
            raise ValueError(f"axis is {axis!r}. It must be {advice}.")
        return names.index(axis)
    number = as_count(axis, "axis", least=-ndim)
    if number >= ndim:
        raise ValueError(
            f"axis is {axis}, but array has shape {tuple(array.shape)}. Give the members' axis "
            "by its name or number, which is 0 for one forecast."
        )
    usual = usual_names(labels_of("array", array)).values() if has_names(array) else names
    likely = [name for name, meant in zip(names, usual, strict=True) if meant in MEMBERS]
    if likely and names[number] not in likely:
        raise ValueError(
            f"axis {axis} of array is {names[number]!r}, though it has {likely[0]!r} "
            f"too. Name the members' dimension, as in axis={likely[0]!r}."
        )
    return number % ndim
