"""A raw ensemble as a user passes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cpfast.arrays.convert import Data, as_count, as_tensor, for_kernels, like
from cpfast.arrays.dimensions import MEMBERS, usual_names
from cpfast.arrays.labels import has_names, labels_of
from cpfast.arrays.lazy import LazyArray, is_file, is_lazy
from cpfast.conformal.members.moments import centre_and_scale, lazy_centre_and_scale

_WHERE = "Members"


class Members:
    """A raw ensemble, to pass in place of `pred` or to `ensemble_metrics`.

    A band is centred on the members' mean and scaled by their standard deviation, so it is narrow
    where they agree. Where they coincide, their spread says nothing of the error, and the scale is
    1 in the data's units. A `fit_scale` finds its own floor, whatever the units. A forecast with a
    member that is not finite has failed.

    The guarantee is that of `calibrate`. It counts each forecast as one sample, and assumes nothing
    of the members. The band then needs ensembles of as many members.

    Args:
        array: The predictions [n, *field] with one more axis, of at least two members. It may be a
            tensor, a NumPy array, a DataArray, `Trajectories`, or an HDF5 or zarr array.
        axis: The axis of the members, or its name.

    Attributes:
        array: The array, which is not copied. A list of arrays is stacked.
        axis: The number of the members' axis, from 0.
        count: The number of members.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> members, truth = rng.normal(size=(100, 8, 3)), rng.normal(size=(100, 3))
        >>> band = cpfast.calibrate(cpfast.Members(members, axis=1), truth, 0.1)
        >>> lower, upper = band.interval(cpfast.Members(members[:5]))
        >>> lower.shape
        (5, 3)
    """

    def __init__(self, array: Data, axis: int | str = 1) -> None:
        self.array: Any = _as_array(array)
        shape = tuple(self.array.shape)
        self.axis = _axis_number(self.array, axis)
        self.count = int(shape[self.axis])
        if self.count < 2 or 0 in shape:
            raise ValueError(
                f"{_WHERE}: array has shape {shape}, and axis is {axis!r}. An ensemble needs at "
                "least two members on that axis, and at least one value in each."
            )

    def __repr__(self) -> str:
        return f"Members({self.count} on axis {self.axis} of shape {tuple(self.array.shape)})"

    def _one(self) -> Any:
        """An array of one member's kind, shape and labels, for which nothing is read."""
        if has_names(self.array):
            return self.array.isel({self.array.dims[self.axis]: 0}, drop=True)
        if _is_stored(self.array):
            return _Stored(self._lazy()[0])
        return self.array[(*[slice(None)] * self.axis, 0, ...)]

    def _stack(self, where: str) -> Tensor:
        """[m, ...], with the other axes as they are. A stored array is read whole."""
        values = self.array
        if has_names(values) or _is_stored(values):
            values = LazyArray.of(where, "the members", values).read()
        return for_kernels(as_tensor(values, "the members", where)).movedim(self.axis, 0)

    def _centre_and_scale(self, where: str) -> tuple[Any, Any]:
        """Both as arrays like `_one`."""
        one = self._one()
        if has_names(one):
            centre, scale = (one.copy(deep=False, data=each.read()) for each in self._lazy())
        elif is_file(one):
            centre, scale = (each.read() for each in self._lazy())
        else:
            centre, scale = (like(each, one) for each in centre_and_scale(self._stack(where)))
        return centre, scale

    def _lazy(self) -> tuple[LazyArray, LazyArray]:
        """The centre and the scale, to be read in blocks."""
        if isinstance(self.array, Tensor) and not self.array.is_cpu:
            raise ValueError(
                f"{_WHERE}: max_memory is for arrays on disk or in the host's memory, and the "
                f"members are on {self.array.device}. Leave it out: tensors are read in place."
            )
        members = LazyArray.of(_WHERE, "array", self.array)
        return lazy_centre_and_scale(members, members.labels.dims[self.axis])


def member_count(pred: object) -> int | None:
    """The number of members in `Members`, or behind their lazy centre. Otherwise None."""
    if isinstance(pred, LazyArray):
        return pred.members
    return pred.count if isinstance(pred, Members) else None


@dataclass(frozen=True)
class _Stored:
    """Stands for a member on disk. Like `Trajectories`, it gives NumPy arrays."""

    lazy: LazyArray

    def _as_lazy_array(self) -> LazyArray:
        return self.lazy


def _is_stored(array: object) -> bool:
    return is_lazy(array) and not hasattr(array, "__dlpack__")


def _as_array(array: Any) -> Any:
    if isinstance(array, Mapping):
        raise TypeError(
            f"{_WHERE}: array is a {type(array).__name__} of several fields. Wrap each one, as in "
            "{name: Members(each, 'member') for name, each in fields.items()}."
        )
    if has_names(array):
        labels_of(_WHERE, "array", array)
    if hasattr(array, "shape") and not hasattr(array, "iloc"):
        return array
    if not isinstance(array, list | tuple) or not array:
        return as_tensor(array, "array", _WHERE).numpy()
    if len(shapes := {tuple(getattr(each, "shape", ())) for each in array}) > 1:
        raise ValueError(
            f"{_WHERE}: array is a list of {len(shapes)} different shapes. It must form one array. "
            "For meshes of different sizes, pass each one's mean as pred and its std as scale."
        )
    return like(as_tensor(array, "array", _WHERE), array[0])


def _axis_number(array: Any, axis: int | str) -> int:
    ndim = len(array.shape)
    names = array.dims if has_names(array) else array.axes if is_file(array) else ()
    if isinstance(axis, str):
        if axis not in names:
            advice = f"one of {names}" if names else "a number, since the array has no names"
            raise ValueError(f"{_WHERE}: axis is {axis!r}. It must be {advice}.")
        return names.index(axis)
    number = as_count(axis, "axis", _WHERE, least=-ndim)
    if number >= ndim:
        raise ValueError(f"{_WHERE}: axis is {axis}, but array has shape {tuple(array.shape)}.")
    usual = usual_names(labels_of(_WHERE, "array", array)).values() if has_names(array) else names
    likely = [name for name, meant in zip(names, usual, strict=True) if meant in MEMBERS]
    if likely and names[number] not in likely:
        raise ValueError(
            f"{_WHERE}: axis {axis} of array is {names[number]!r}, though it has {likely[0]!r} "
            f"too. Name the members' dimension, as in axis={likely[0]!r}."
        )
    return number % ndim
