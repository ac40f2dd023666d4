"""The three ways to take a call's arrays: as meshes, as grids in memory, or by their labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpfast.arrays.convert import as_tensor, for_kernels, is_list_of_arrays, on_host, reads_meshes
from cpfast.arrays.devices import ValueChecks
from cpfast.arrays.lazy import LazyArray, is_dask, is_file, is_on_disk
from cpfast.labels.labels import Part, has_names
from cpfast.labels.matching import Match
from cpfast.labels.tables import is_table
from cpfast.samples.aligning import (
    STACK,
    align_features,
    align_history,
    align_whole,
    as_lazy,
    in_feature_order,
    place_samples,
    stack_last,
    with_truth_labels,
)
from cpfast.samples.batch import Batch
from cpfast.samples.forms import Form, LabelledForm
from cpfast.samples.grids import WHOLE, broadcast, further_tensor, grid_batch
from cpfast.samples.meshes import are_meshes, check_count, is_shared, mesh_batch
from cpfast.samples.moments import centre_and_scale, lazy_centre_and_scale
from cpfast.samples.predictions import Members, came_in_a_list
from cpfast.samples.schema import Schema
from cpfast.samples.stored import Stored
from cpfast.samples.stored_meshes import StoredMeshes


def is_labelled(array: object) -> bool:
    return has_names(array) or is_table(array) or is_file(array) or isinstance(array, LazyArray)


_Gathered = tuple[Form, Batch | Stored | StoredMeshes, dict[str, Tensor], Part]


@dataclass
class Call:
    """The arguments of `gather`, less those that have no cells."""

    arrays: dict[str, Any]
    names: Mapping[str, str]
    ensemble: Members | None
    keep_members: bool
    expect: Schema | None
    sample_dim: str | None
    single: bool
    parts: bool
    checks: ValueChecks

    @property
    def first(self) -> Any:
        return next(iter(self.arrays.values()))

    @property
    def listed(self) -> bool:
        """Whether the samples came in a list."""
        return came_in_a_list(self.ensemble) if self.ensemble else is_list_of_arrays(self.first)

    def are_meshes(self) -> bool:
        expect, arrays = self.expect, self.arrays
        if self.ensemble is not None and self.listed and not reads_meshes(self.first):
            arrays = arrays | {"pred": [np.broadcast_to(0, self._shape_of(x)) for x in self.first]}
        if expect is None or not (expect.meshes or expect.listed):
            return are_meshes(arrays)
        if expect.meshes or are_meshes(arrays) or "weights" in arrays:
            return True
        return self.listed and next(iter(arrays.values()))[0].shape[:1] != expect.field[:1]

    def goes_by_labels(self) -> bool:
        first, truth = self.first, self.arrays.get("truth")
        if is_labelled(first) or (self.ensemble is not None and is_on_disk(first)):
            return True
        if is_dask(first) or (is_dask(truth) and isinstance(first, np.ndarray)):
            return not (self.single and self.expect and first.shape == self.expect.field)
        # Matching is done on the host, so a GPU's arrays go there only for a field with labels.
        on_host = isinstance(first, np.ndarray) or (isinstance(first, Tensor) and first.is_cpu)
        return (is_table(truth) or is_file(truth)) and bool(
            on_host or (self.expect and self.expect.labels)
        )

    def as_meshes(self, stored: bool) -> _Gathered:
        first, arrays, expect = self.first, dict(self.arrays), self.expect
        self._refuse_sample_dim()
        if is_labelled(first):
            raise ValueError(
                "meshes have no labels to match, so they must be lists of plain arrays in Python, "
                "and not files, tables or DataArrays."
            )
        if "history" in arrays:
            raise ValueError(
                "a history's frames lie along axis 1, where meshes have their points. Give each "
                "point's earlier values in features= instead."
            )
        lists = self.listed or reads_meshes(first)
        axis = None if self.ensemble is None else self.ensemble.axis
        if lists and not len(first):
            raise ValueError(f"{self.names.get('pred', 'pred')} holds no meshes.")
        example = first[0] if lists else first
        field = (1, *self._shape_of(example)[1:]) if lists else expect.field if expect else ()
        if not lists and expect is None:
            field = (1, *np.shape(first)[2 + (axis is not None) :])
        ndim = len(field) + (axis is not None)
        single = self.single and not lists and getattr(first, "ndim", None) == ndim

        def is_by_mesh(key: str, value: Any) -> bool:
            if key == "features":
                return single or getattr(value, "ndim", None) != 2
            return key in WHOLE or not is_shared(value, field)

        by_mesh = [key for key, value in arrays.items() if is_by_mesh(key, value)]
        if single:
            arrays |= {key: [arrays[key]] for key in by_mesh}
        elif axis == 0:
            arrays["pred"], axis = as_tensor(first, "the members").movedim(0, 1), 1
        within = None if axis is None else axis - (not single)
        shared = self._take_shared(arrays, lambda value: is_shared(value, field))
        form = Form(example, single, lists)
        if not any(_is_read(arrays[key], stored) for key in by_mesh if key in arrays):
            return form, self._mesh_batch(arrays, within, self.checks), shared, {}
        count, by_mesh = len(next(iter(arrays.values()))), [k for k in by_mesh if k in arrays]
        for key in by_mesh:
            check_count(self.names.get(key, key), len(arrays[key]), count)

        def read(index: int) -> Batch:
            own = arrays | {key: [arrays[key][index]] for key in by_mesh}
            batch = self._mesh_batch(own, within, checks := ValueChecks())
            checks.read()
            return batch

        return form, StoredMeshes.of(read, count), shared, {}

    def _mesh_batch(self, arrays: dict[str, Any], axis: int | None, checks: ValueChecks) -> Batch:
        """`axis` is that of any members, in one mesh's array."""
        if axis is None or (ensemble := self.ensemble) is None:
            return mesh_batch(arrays, self.names, checks)
        stacks = [for_kernels(as_tensor(x, "the members")).movedim(axis, 0) for x in arrays["pred"]]
        if any(len(stack) != ensemble.count or stack.ndim < 2 for stack in stacks):
            raise ValueError(
                f"each mesh needs {ensemble.count} members, as in [members, points, *rest]."
            )
        stacks = [stack[self._used(ensemble)] for stack in stacks]
        if self.keep_members:
            centres, more = [x[0] for x in stacks], {"members": [x.movedim(0, -1) for x in stacks]}
        else:
            centres, scales = map(list, zip(*map(centre_and_scale, stacks), strict=True))
            more = {"scale": scales}
        if not isinstance(arrays["pred"][0], Tensor) and centres[0].is_cpu:
            centres = [*map(on_host, centres)]  # So that they follow the truth's device.
        return mesh_batch(arrays | {"pred": centres} | more, self.names, checks)

    def _shape_of(self, sample: Any) -> tuple[int, ...]:
        """That of one of the listed samples, less the axis of any members."""
        members = None if self.ensemble is None else self.ensemble.axis
        return tuple(size for axis, size in enumerate(np.shape(sample), 1) if axis != members)

    def as_grids(self) -> _Gathered:
        first, arrays, ensemble = self.first, dict(self.arrays), self.ensemble
        self._refuse_sample_dim()
        if ensemble is not None:
            members = further_tensor("members", "the members", first, torch.float32, self.checks)
            members = members.movedim(ensemble.axis, 0)[self._used(ensemble)]
            if self.keep_members:
                arrays |= {"pred": members[0], "members": members.movedim(0, -1)}
            else:
                arrays["pred"], arrays["scale"] = centre_and_scale(members)
            if not isinstance(first, Tensor) and members.is_cpu:
                arrays["pred"] = arrays["pred"].numpy()  # So that it follows the truth's device.
        key, leader = next(iter(arrays.items()))
        single = False
        if self.single and self.expect is not None and not is_list_of_arrays(leader):
            shaped = (
                leader if hasattr(leader, "shape") else as_tensor(leader, self.names.get(key, key))
            )
            single = tuple(shaped.shape) == self.expect.field
        if single:
            for key in arrays.keys() & {*WHOLE, "history", "members"}:
                arrays[key] = as_tensor(arrays[key], self.names.get(key, key))[None]
        weights = arrays.pop("weights", None)
        batch = grid_batch(arrays, self.names, self.checks)
        count, axes = batch.shape[0], len(batch.shape)
        further = {
            k: x for k, x in (("mask", arrays.get("mask")), ("weights", weights)) if x is not None
        }

        def lacks_samples(value: Any) -> bool:
            sizes = (len(value), *value[0].shape) if is_list_of_arrays(value) else np.shape(value)
            return len(sizes) < axes or (sizes[0] == 1 and count > 1)

        shared = self._take_shared(further, lacks_samples)
        if "weights" in further:
            own = further_tensor("weights", "weights", weights, batch.dtype, self.checks)
            batch = replace(batch, weights=broadcast("weights", own.to(batch.device), batch.shape))
        return Form(first[0] if is_list_of_arrays(first) else first, single), batch, shared, {}

    def as_stored(self, stored: bool) -> _Gathered:
        first, expect, names = self.first, self.expect, self.names
        for key in self.arrays.keys() & WHOLE:
            array = self.arrays[key]
            if stored and isinstance(array, Tensor) and not array.is_cpu and not is_labelled(first):
                raise ValueError(
                    "max_memory is for arrays on disk or in the host's memory, and "
                    f"{names.get(key, key)} is on {array.device}. Leave it out: tensors are read "
                    "in place."
                )
        one_row = self.single and expect is not None and len(expect.field) == 1
        whole = {
            key: as_lazy(names.get(key, key), array, one_row=one_row)
            for key, array in self.arrays.items()
            if key in WHOLE
        }
        whole = with_truth_labels(whole, None if self.ensemble is None else self.ensemble.axis)
        leader, example, spread = next(iter(whole)), first, None
        if (ensemble := self.ensemble) is not None:
            members, dim = whole["pred"], whole["pred"].labels.dims[ensemble.axis]
            members = members.select({dim: self._used(ensemble)})
            if self.keep_members:
                others = [name for name in members.labels.dims if name != dim]
                whole["pred"] = members.select({dim: slice(1)}).transposed(others)
            else:
                whole["pred"], spread = lazy_centre_and_scale(members, dim)
            example = first.isel({dim: 0}, drop=True) if has_names(first) else first
            example = None if is_table(first) else example
        plain = whole[leader].is_plain
        if plain:
            self._refuse_sample_dim()
        arrays, given = align_whole(whole, names)
        further = {key: array for key, array in self.arrays.items() if key not in WHOLE}
        numbers = {key: further.pop(key) for key in [*further] if np.isscalar(further[key])}
        lazy = {
            k: as_lazy(names.get(k, k), x, one_row=len(given.dims) > 1) for k, x in further.items()
        }
        with_units = ("scale", "history", "features")
        given = given.stating({k: x.labels for k, x in lazy.items() if k in with_units})
        if "features" in lazy:
            lazy["features"], given = in_feature_order(lazy["features"], given, expect)
        given, target, found, part = place_samples(
            names.get(leader, leader), given, plain, expect, sample_dim=self.sample_dim,
            single=self.single, parts=self.parts,
        )  # fmt: skip
        single = target.dims[0] not in found.names.values()
        form = LabelledForm(example, single, given=given, target=target, found=found, plain=plain)
        arrays = {key: form.on_target(array) for key, array in arrays.items()}
        if ensemble is not None and spread is None:
            same = Match({name: name for name in given.dims}, {})
            arrays["members"] = form.on_target(stack_last(members, dim, given, same), STACK)
        elif spread is not None:
            arrays["scale"] = form.on_target(spread)
        for key, array in lazy.items():
            if key == "features":
                arrays[key] = form.on_target(align_features(array, given, plain), STACK)
            else:
                arrays[key] = _history(form, array) if key == "history" else form.lazily(key, array)
        count = target.sizes[target.dims[0]]
        for key in [key for key in lazy if key != "history"]:
            if arrays[key].axes[0] is None or arrays[key].shape[0] < count:
                numbers[key] = arrays.pop(key).read()[0, ...]
        shared = self._take_shared(numbers, lambda _: True)
        return form, Stored(arrays, numbers, {}, names), shared, part

    def _used(self, ensemble: Members) -> slice:
        return slice(self.expect and self.expect.members_used(ensemble.count))

    def _take_shared(
        self, arrays: dict[str, Any], is_for_all: Callable[[Any], bool]
    ) -> dict[str, Tensor]:
        """The mask and the weights, if all samples share them. Such weights leave `arrays`."""
        keys = (
            ["mask"] if self.expect is not None and self.expect.own_weights else ["mask", "weights"]
        )
        shared = {
            key: further_tensor(key, key, arrays[key], torch.float32, self.checks)
            for key in keys
            if key in arrays and is_for_all(arrays[key])
        }
        if "weights" in shared:
            del arrays["weights"]
        return shared

    def _refuse_sample_dim(self) -> None:
        if self.sample_dim is not None:
            raise ValueError(
                f"sample_dim is {self.sample_dim!r}, but the arrays have no dimension names. Leave "
                "it out, with the samples on axis 0, or pass DataArrays."
            )


def _is_read(meshes: Any, stored: bool) -> bool:
    """Whether they are to be read one at a time."""
    first = meshes[0] if is_list_of_arrays(meshes) else meshes
    return (
        reads_meshes(meshes)
        or (stored and is_on_disk(first))
        or (stored and isinstance(first, np.memmap))
    )


def _history(form: LabelledForm, history: LazyArray) -> LazyArray:
    """A plain one keeps its own axes, which the fit then checks."""
    if form.plain or history.is_plain:
        if not (form.plain or form.given.of_file) or not (
            history.is_plain or history.labels.of_file
        ):
            raise TypeError(
                "only one of history and pred is a DataArray. Give names to both, or to neither."
            )
        if history.shape[:1] != (count := next(iter(form.target.sizes.values())),):
            raise ValueError(f"history has shape {history.shape}, and there are {count} samples.")
        order = [form.found.names[dim] for dim in form.given.dims if dim in form.found.names]
        if form.found.moves or order != [dim for dim in form.target.dims if dim in order]:
            raise ValueError(
                "pred has its cells in another order than the band or the fit, and history has no "
                "labels to follow it by. Give history as a file or a DataArray too."
            )
        return history
    leads = (old for old, new in form.found.names.items() if new in form.target.dims[1:2])
    if (frames := align_history(history, form.given, next(leads, None))) is not None:
        return form.on_target(frames, STACK)
    lazy = form.lazily("history", history)
    dims = [dim for i, dim in enumerate(lazy.labels.dims) if i != 1 or lazy.axes[1] is not None]
    return lazy.transposed(dims)


def kept_copy(name: str, array: Any) -> LazyArray | None:
    """Of a mask or weights that later samples will share. `Form.place` takes it."""
    if array is None:
        return None
    if are_meshes({name: array}):
        raise ValueError(f"give each mesh's own {name} to update, with its samples.")
    if not is_labelled(array):
        array = further_tensor(name, name, array, torch.float64, checks := ValueChecks())
        checks.read()
    return as_lazy(name, array, one_row=True).loaded()
