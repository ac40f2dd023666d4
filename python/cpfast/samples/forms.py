"""The form in which a call's arrays came, which its results take too."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.convert import like
from cpfast.arrays.lazy import LazyArray, is_dask
from cpfast.labels.labels import Coordinate, Labels, has_names, is_data_array, moved
from cpfast.labels.matching import Match
from cpfast.labels.tables import as_table, is_table, labels_of_table
from cpfast.samples.aligning import aligned, as_lazy, sample_order

Axes = int | str | Iterable[int | str]


@dataclass(frozen=True, eq=False)
class Form:
    """Of plain arrays, whose axes go by position."""

    example: Any = None
    """An array of the kind, and on the device, that results should be. Or labels to show."""
    single: bool = False
    """Whether one field came, with no axis for the samples."""
    lists: bool = False
    """Whether meshes came as lists, and not stacked."""

    @property
    def labels(self) -> Labels | None:
        """Those of the field, in the order in which it is worked on."""
        return None

    @property
    def samples(self) -> Labels | None:
        """Those of the samples. For a single field they have no dimension, and are scalars."""
        return None

    @property
    def is_labelled(self) -> bool:
        """Whether results carry labels."""
        return has_names(self.example) or is_table(self.example)

    def place(self, name: str, array: Any) -> Any:
        """A further argument, such as a mask, as an array that broadcasts to [n, *field].

        It has a sample axis only if it came with one.
        """
        return array.read() if isinstance(array, LazyArray) and not array.named else array

    def in_sample_order(self, name: str, array: Any) -> Any:
        """An argument with a row for each sample, as a plain one in the order of the samples."""
        return array

    def axes(self, name: str, given: Any) -> Any:
        """One or several axes, with numbers in place of names."""
        return given

    def restore(self, result: Any, without: Collection[int] = ()) -> Any:
        """`result` for the caller. It is [n, *field] less the axes in `without`, or meshes."""
        if self.single and 0 not in without:
            result = result[0]
        if isinstance(result, Tensor):
            return like(result, self.example)
        if self.lists:
            return [like(mesh, self.example) for mesh in result]
        return like(torch.stack(result), self.example)

    def stacked(self, dim: str, labels: Sequence[float]) -> "Form":
        """The form of a result that has this dimension in place of the samples."""
        return self


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelledForm(Form):
    """Of arrays that were matched by their labels, or that are read in parts."""

    given: Labels
    """Those of all the arguments together, in the first one's order."""
    target: Labels
    """Those of [n, *field], as it is worked on."""
    found: Match
    """From `given` to `target`."""
    plain: bool = False
    """Whether the labels only number the axes."""

    @classmethod
    def of_field(cls, field: Labels, given: Labels, sample: str | None = None) -> "LabelledForm":
        """For values in the field's own order. `given` may have a `sample` dimension first."""
        target = given if sample else replace(field, sizes={"the samples": 1} | field.sizes)
        same = Match({dim: dim for dim in given.dims}, {})
        return cls(given, sample is None, given=given, target=target, found=same)

    @property
    def labels(self) -> Labels | None:
        unnamed = self.plain or (self.given.of_file and len(self.target.dims) == 1)
        return None if unnamed else self.target.only(self.target.dims[1:])

    @property
    def samples(self) -> Labels | None:
        return None if self.plain else self.given.only([*filter(None, self._as_given[:1])])

    @property
    def _as_given(self) -> list[str | None]:
        """The arguments' name for each axis of [n, *field], or None where they lack it."""
        back = {new: old for old, new in self.found.names.items()}
        return [*map(back.get, self.target.dims)]

    def on_target(self, array: LazyArray, extra: str | None = None) -> LazyArray:
        """From the order of `given`. A dimension `extra`, which that lacks, stays the last."""
        sizes, names, target = array.labels.sizes, self.found.names, self.target
        moves = {dim: move for dim, move in self.found.moves.items() if sizes[dim] > 1}
        if extra is not None:
            names, target = names | {extra: extra}, target.with_dim(extra, sizes[extra])
        return array.placed(Match(names, moves), target)

    def lazily(self, name: str, array: Any) -> LazyArray:
        """`place`, with nothing read and with every axis."""
        lazy = as_lazy(name, array, one_row=len(self.target.dims) > 1)
        return self.on_target(aligned(name, lazy, self.given, self.plain, broadcast=True))

    def place(self, name: str, array: Any) -> Any:
        if np.isscalar(array) or getattr(array, "shape", None) == ():
            return array.read() if isinstance(array, LazyArray) else getattr(array, "values", array)
        lazy = self.lazily(name, array)
        return lazy.read()[0] if lazy.axes[0] is None else lazy.read()

    def in_sample_order(self, name: str, array: Any) -> Any:
        labelled = is_data_array(array) or is_table(array)
        if not labelled or (samples := self.samples) is None:
            return array
        return np.asarray(array) if self.single else sample_order(name, array, samples)

    def axes(self, name: str, given: Any) -> Any:
        if self.plain or isinstance(given, bool | None):
            return given
        if isinstance(given, Iterable) and not isinstance(given, str):
            return [self.axes(name, axis) for axis in given]
        for dims in (self.target.dims[1:], self._as_given[1:]):
            if given in dims:
                return 1 + dims.index(given)
        in_order = [*filter(None, self._as_given)] == [*self.given.dims]
        if isinstance(given, str) or not (in_order or self.given.of_file):
            raise ValueError(
                f"{name} has {given!r}. It must name one of the field's dimensions, "
                f"{self.target.dims[1:]}."
            )
        return given

    def restore(self, result: Any, without: Collection[int] = ()) -> Any:
        as_given = self._as_given
        gone = {as_given[axis] for axis in without}
        if len(as_given) > 1 and gone >= {*as_given[1:]}:  # The axes that a file added go too.
            gone |= {*self.given.dims} - {as_given[0]}
        own = [dim for dim in as_given if dim is not None and dim not in gone]
        kept = self.given.only([dim for dim in self.given.dims if dim not in gone])
        sizes = kept.sizes | {dim: len(result) for dim in own[:1] if dim == as_given[0]}
        order = [dim for dim in kept.dims if dim in own]
        values = result if is_dask(result) else result.cpu().numpy()
        values = values.reshape([sizes[dim] for dim in own])
        moves = self.found.back
        values = moved(values.transpose([*map(own.index, order)]), order, moves)
        return self._wrapped(values.reshape([*sizes.values()]), kept)

    def stacked(self, dim: str, labels: Sequence[float]) -> Form:
        field = self.target.only(self.target.dims[1:])
        if dim in field.sizes:
            raise ValueError(f"the result needs the dimension name {dim!r}. Rename yours.")
        index = Coordinate((dim,), np.array(labels), {})
        given = Labels({dim: len(labels)} | field.sizes, field.coords | {dim: index})
        same = Match({name: name for name in given.dims}, {})
        return replace(self, given=given, target=given, found=same)

    def _wrapped(self, values: Any, labels: Labels) -> Any:
        """A result keeps the first argument's own indexes."""
        example = self.example
        if is_table(example):
            dims = labels_of_table(example, one_row=self.single).dims
            return as_table(values, labels, example, dims)
        if isinstance(example, Labels):
            return labels.wrap(torch.from_numpy(values))
        if not has_names(example):
            return values if is_dask(values) else like(torch.from_numpy(values), example)
        coords = example.coords.to_dataset()
        coords = coords.drop_vars([name for name in coords.coords if name not in labels.coords])
        new = {dim: labels.coords[dim].values for dim in labels.dims if dim not in example.dims}
        coords = coords.assign_coords(new) if new else coords
        array = type(example)(values, coords.coords, labels.dims)
        array.name = None  # xarray would take that of a dask array.
        return array


def form_of(labels: Labels | None) -> Form:
    """The form of a field alone, for what comes with no samples."""
    return Form() if labels is None else LabelledForm.of_field(labels, labels)
