"""What a model may predict, beside a single array."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

from cpfast.arguments import as_count
from cpfast.arrays.convert import Array, Data, as_tensor, like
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
        mean: `[n, steps, channel, *space]`, or a steady operator's `[n, *output]`.
        std: The sample standard deviation, with members − 1 as its divisor, in the same shape.
        members: How many forecasts of each sample there were.

    Examples:
        >>> forecast = cpfast.ensemble([lambda x: x - 1, lambda x: x + 3], torch.zeros(1, 1))
        >>> forecast.mean, forecast.std
        (tensor([[1.]]), tensor([[2.8284]]))
    """

    mean: Array
    std: Array
    members: int

    __iter__ = None

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.mean[index], self.std[index], self.members)

    def __repr__(self) -> str:
        return f"Forecast(mean and std of {self.members} members, shape {tuple(self.mean.shape)})"


@public
class Members:
    """A raw ensemble, to pass in place of `pred` or to `ensemble_metrics`.

    A band is centred on the members' mean and scaled by their standard deviation, so it is narrow
    where they agree. Where they coincide, the scale is that cell's mean spread in calibration.
    With a `score`, the spread is the members' root-mean-square score against their mean. A member
    that is NaN is absent. A forecast with an infinite member, or with none, has failed.

    The guarantee is that of `calibrate`. It counts each forecast as one sample, and assumes nothing
    of the members. The band then uses as many members, the first of any more. An index, as in
    `members[:100]`, chooses along the first axis that is not the members'.

    Args:
        array: The predictions [n, *field] with one more axis, of at least two members. It may be a
            tensor, a NumPy array, a DataArray, `Trajectories`, or an HDF5 or zarr array. For
            several fields, give a dict or a Dataset.
        axis: The axis of the members, or its name.

    Attributes:
        array: The array, which is not copied. A list of arrays is stacked.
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

    def __init__(self, array: Data | Mapping[Any, Any], axis: int | str = 1) -> None:
        self.array: Any = array if isinstance(array, Mapping) else _as_array(array)
        self.axis: Any = axis
        if isinstance(array, Mapping):
            self.count: int = max((Members(x, axis).count for x in array.values()), default=0)
            return
        shape, self.axis = tuple(cast(Any, self.array).shape), _axis_number(self.array, axis)
        self.count = int(shape[self.axis])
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
            return Members(_fields_like(self.array, {k: v.array for k, v in parts.items()}), axis)
        if self.axis == 0:
            return Members(self.array[:, index], 0)
        chosen = self.array[index]
        return Members(chosen, self.axis + len(chosen.shape) - len(self.array.shape))

    def __repr__(self) -> str:
        array = self.array
        held = f"fields {[*array]}" if isinstance(array, Mapping) else f"shape {tuple(array.shape)}"
        return f"Members({self.count} on axis {self.axis} of {held})"


Prediction = Data | Quantiles | Members | Forecast


def _indexed(array: Any, index: Any) -> Any:
    """Several fields are indexed one by one, and a table by its rows."""
    if isinstance(array, Mapping) and not isinstance(index, str):
        return _fields_like(array, {key: _indexed(field, index) for key, field in array.items()})
    return getattr(array, "iloc", array)[index]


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
            f"array is a list of {len(shapes)} different shapes. It must form one array. "
            "For meshes of different sizes, pass each one's mean as pred and its std as scale."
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
