"""A call's lazy arrays, matched once by their labels and then read in batches."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpfast.arrays.dimensions import meanings, sample_dim_of
from cpfast.arrays.fields import as_mask
from cpfast.arrays.forms import Form, NamedForm, refuse_names, refuse_sample_dim
from cpfast.arrays.labels import Labels, has_names, labels_of, moved
from cpfast.arrays.lazy import LazyArray, is_lazy
from cpfast.arrays.matching import Match, match_field, with_field_labels, with_labels_of
from cpfast.arrays.strata import Strata

Tile = tuple[slice, ...]
Batch = tuple[Tile, slice, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class FileForm(Form):
    """Of arrays that were read in a field's order. Results are NumPy's, in the first's order."""

    given: Labels = dataclass_field()
    dims: tuple[str, ...]
    """Those of the arrays as they are read: the samples', then the field's."""
    found: Match
    """From `given` to `dims`."""

    @property
    def samples(self) -> Labels:
        return self.given.only([k for k, dim in self.found.names.items() if dim == self.dims[0]])

    def restore(self, result: Tensor, without: Collection[int] = ()) -> NDArray[Any]:
        gone = {self.dims[axis] for axis in without}
        back = {new: old for old, new in self.found.names.items() if new not in gone}
        own = [back[dim] for dim in self.dims if dim in back]
        order = [dim for dim in self.given.dims if dim in own]
        sizes = self.given.sizes | {own[0]: len(result)}
        values = result.cpu().numpy().reshape([sizes[dim] for dim in own])
        moves = {dim: move.argsort() for dim, move in self.found.moves.items()}
        values = moved(values.transpose([*map(own.index, order)]), order, moves)
        names = self.found.names
        return values.reshape([n for dim, n in sizes.items() if names.get(dim) not in gone])


@dataclass(frozen=True, eq=False)
class LazyFields:
    """Arrays [n, *field] in one order, under the names of the arguments that they are."""

    arrays: dict[str, LazyArray]
    """Those that are read with the samples. A scale or a mask may have length 1 along any axis."""
    shared: dict[str, Any]
    """A mask or weights without a sample axis, already read, and plain numbers."""
    labels: Labels | None
    """Of the field, unless its axes go by position."""
    form: FileForm
    strata: Strata | None = None

    @classmethod
    def check(
        cls,
        where: str,
        arguments: Mapping[str, Any],
        *,
        sample_dim: str | None = None,
        field: Labels | tuple[int, ...] | None = None,
        may_differ: Collection[str] = (),
        chosen: Mapping[str, slice] | None = None,
    ) -> "LazyFields":
        """Match pred, upper, truth, scale, mask, weights and strata; None is an absent one.

        `field` is a band's, which the arrays then follow. `may_differ` is as for `match`, in the
        names of pred. `chosen` takes part of pred's dimensions once the others are in its order.
        """
        given = {name: each for name, each in arguments.items() if each is not None}
        strata = given.pop("strata", None)
        broadcast = ("mask", "weights") if chosen else ("scale", "mask", "weights")
        numbers = {k: each for k, each in given.items() if k in broadcast and np.isscalar(each)}
        lazy = {k: _as_lazy(where, k, each) for k, each in given.items() if k not in numbers}
        pred = lazy["pred"]
        labels, arrays = pred.labels, {"pred": pred}

        def aligned(name: str) -> LazyArray:
            array = lazy[name]
            if _is_plain(pred) or (_is_plain(array) and labels.of_file):
                return _by_position(where, name, array, labels, name in broadcast)
            if _is_plain(array):
                labels_of(where, name, given[name])  # Refuses it.
            return array.aligned(
                where, name, "pred", labels, broadcast=name in broadcast,
                by_position=array.labels.of_file, may_differ=may_differ,
            )  # fmt: skip

        for name in [name for name in lazy if name not in (*broadcast, "pred")]:
            arrays[name] = aligned(name)
            same = Match({dim: dim for dim in labels.dims}, {})
            labels = with_labels_of(labels, arrays[name].labels, same)
        if chosen:
            arrays = {name: each.select(chosen) for name, each in arrays.items()}
            labels = labels.moved({d: np.arange(labels.sizes[d])[s] for d, s in chosen.items()})
        target, found = _target(where, pred, labels, sample_dim, field, may_differ)
        if isinstance(field, Labels):
            labels = with_field_labels(labels, field, found)
        arrays |= {name: aligned(name) for name in lazy if name in broadcast}
        for name, each in arrays.items():
            moves = {dim: move for dim, move in found.moves.items() if each.labels.sizes[dim] > 1}
            arrays[name] = each.placed(Match(found.names, moves), target)
        whole = [name for name in ("mask", "weights") if name in arrays]
        whole = [name for name in whole if name == "weights" or arrays[name].shape[0] == 1]
        shared = {name: arrays.pop(name).read() for name in whole}
        shared = {name: each[0] if len(each) == 1 else each for name, each in shared.items()}
        own = None if _is_plain(pred) else target.only(target.dims[1:])
        form = FileForm(labels, target.dims, found)
        if strata is not None:
            samples = None if own is None else form.samples
            strata = Strata.check(where, strata, arrays["pred"].shape[0], samples)
        return cls(arrays, numbers | shared, own, form, strata)

    @property
    def samples(self) -> int:
        return self.arrays["pred"].shape[0]

    @property
    def field(self) -> tuple[int, ...]:
        return self.arrays["pred"].shape[1:]

    @property
    def whole(self) -> Tile:
        return tuple(slice(0, size) for size in self.field)

    @property
    def itemsize(self) -> int:
        """Of the type that is computed in."""
        numbers = (each for name, each in self.arrays.items() if name != "mask")
        return np.result_type(np.float32, *(each.dtype for each in numbers)).itemsize

    @property
    def entry_bytes(self) -> int:
        """What one sample of one cell takes, in all the arrays."""
        return sum(np.result_type(np.float32, x.dtype).itemsize for x in self.arrays.values())

    @property
    def copy_bytes(self) -> int:
        """What reading takes for each entry, beside the buffers: arrays are read one at a time."""
        return 0 if all(each.fills_buffer for each in self.arrays.values()) else 3 * self.itemsize

    def axes(self, where: str, name: str, given: Any) -> Any:
        """One or several axes, with numbers in place of names."""
        if self.labels is None:
            return given
        names = dict(self.form.found.names)
        sample = next(old for old, new in names.items() if new == self.form.dims[0])
        del names[sample]
        form = NamedForm(self.labels, self.form.given, sample, {}, names=names)
        return form.axes(where, name, given)

    def read(self, span: slice = slice(None)) -> dict[str, Any]:
        """Every argument, for these samples."""
        arrays = {k: x.read([span] if x.shape[0] > 1 else ()) for k, x in self.arrays.items()}
        return arrays | self.shared | self._strata_of(span)

    def batches(self, tiles: Sequence[Tile], rows: int) -> Iterator[Batch]:
        """All samples of each tile in turn. One batch is read while the last is worked on.

        A batch's memory is reused once the next is taken. Close the iterator before the files.
        """
        entries = rows * max(math.prod(cut.stop - cut.start for cut in tile) for tile in tiles)
        buffers = [
            {name: _buffer(entries, each.dtype) for name, each in self.arrays.items()}
            for _ in range(2)
        ]

        def read(tile: Tile, span: slice, into: dict[str, NDArray[Any]]) -> Batch:
            block = (span, *tile)
            arrays = {k: _read_into(x, block, into[k]) for k, x in self.arrays.items()}
            return tile, span, arrays | self._strata_of(span)

        starts = range(0, self.samples, rows)
        jobs = ((tile, slice(i, min(i + rows, self.samples))) for tile in tiles for i in starts)
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, *next(jobs), buffers[0])
            for i, job in enumerate(jobs, 1):
                ready, ahead = ahead.result(), reader.submit(read, *job, buffers[i % 2])
                yield ready
            yield ahead.result()

    def _strata_of(self, span: slice) -> dict[str, Strata]:
        return {} if self.strata is None else {"strata": self.strata.rows(span)}


def _as_lazy(where: str, name: str, array: Any) -> LazyArray:
    if not (has_names(array) or is_lazy(array)):
        if name == "mask":
            array = as_mask(array, where)
        elif not isinstance(array, Tensor | np.ndarray):
            array = np.ma.asanyarray(array)
    elif has_names(array):
        labels_of(where, name, array)
    lazy = LazyArray.of(where, name, array)
    if lazy.dtype.kind not in "biuf":
        raise TypeError(f"{where}: {name} has dtype {lazy.dtype}. It must hold real numbers.")
    return lazy


def _is_plain(array: LazyArray) -> bool:
    return not (array.named or array.labels.of_file)


def _by_position(
    where: str, name: str, array: LazyArray, pred: Labels, broadcast: bool
) -> LazyArray:
    if array.named and not array.labels.of_file:
        raise TypeError(
            f"{where}: {name} has dimension names, and pred has none to match them with. Pass "
            "each array as a DataArray, or none."
        )
    shape, own = tuple(pred.sizes.values()), array.shape
    last = shape[max(0, len(shape) - len(own)) :]
    fits = len(own) == len(last) and all(a in (1, b) for a, b in zip(own, last, strict=True))
    if not (fits if broadcast else own == shape):
        need = "It must broadcast to that" if broadcast else "They must be equal"
        raise ValueError(f"{where}: pred has shape {shape} but {name} has {own}. {need}.")
    names = dict(zip(array.labels.dims, pred.dims[len(shape) - len(own) :], strict=True))
    return array.placed(Match(names, {}), pred)


def _target(
    where: str,
    pred: LazyArray,
    given: Labels,
    sample_dim: str | None,
    field: Labels | tuple[int, ...] | None,
    may_differ: Collection[str],
) -> tuple[Labels, Match]:
    """The labels of [n, *field], and how `given` lies on them."""
    shape, plain = tuple(given.sizes.values()), _is_plain(pred)
    if not shape or 0 in shape:
        raise ValueError(
            f"{where}: pred has shape {shape}. It must be [n, *field], with at least one sample "
            "and one cell."
        )
    if plain:
        refuse_sample_dim(where, sample_dim)
    if field is None:
        sample = sample_dim_of(where, "pred", given, sample_dim)
        dims = [sample, *(dim for dim in given.dims if dim != sample)]
        return given.only(dims), Match({dim: dim for dim in dims}, {})
    if isinstance(field, Labels) and not plain and not _only_shapes_tell(given, field):
        frames = {meanings(given)[dim] for dim in may_differ}
        first, found = match_field(
            where, "pred", given, field, by_position=given.of_file,
            may_differ=[dim for dim, meant in meanings(field).items() if meant in frames],
        )  # fmt: skip
        assert first is not None
        target = replace(field, sizes={"the samples": given.sizes[first]} | field.sizes)
        return target, Match({first: target.dims[0]} | found.names, found.moves)
    if not (plain or given.of_file):
        refuse_names(where, "pred")
    wanted = tuple(field.sizes.values()) if isinstance(field, Labels) else field
    if not isinstance(field, Labels):
        field = Labels({f"axis {axis}": size for axis, size in enumerate(wanted, 1)}, {})
    # A file has a time and a channel axis, whether or not the band has.
    ours, theirs = _long_dims(given.only(given.dims[1:])), _long_dims(field)
    if [*ours.values()] != [*theirs.values()] or (plain and shape[1:] != wanted):
        axes = "" if plain else f", as {', '.join(given.dims[1:])}"
        raise ValueError(
            f"{where}: pred has samples of shape {shape[1:]}{axes}, but the band's field is "
            f"{wanted}."
        )
    target = Labels({"the samples": shape[0]} | field.sizes, {})
    return target, Match({given.dims[0]: target.dims[0]} | dict(zip(ours, theirs, strict=True)), {})


def _long_dims(labels: Labels) -> dict[str, int]:
    return {dim: size for dim, size in labels.sizes.items() if size > 1}


def _only_shapes_tell(given: Labels, field: Labels) -> bool:
    """Whether two files without coordinates were read with other roles for their axes."""
    if not (given.of_file and field.of_file) or (given.coords and field.coords):
        return False
    ours, theirs = [*given.sizes.values()][1:], [*field.sizes.values()]
    return ours[:2] != theirs[:2]


def _buffer(entries: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """PyTorch aligns it for the kernels."""
    memory = torch.empty(entries * dtype.itemsize, dtype=torch.uint8, device="cpu")
    return memory.numpy().view(dtype)


def _read_into(array: LazyArray, block: Tile, buffer: NDArray[Any]) -> NDArray[Any]:
    cuts = [cut if size > 1 else slice(None) for cut, size in zip(block, array.shape, strict=True)]
    values = array.read(cuts, buffer)
    if values.dtype != buffer.dtype or np.may_share_memory(values, buffer):
        return values
    # So that a memory map is read on this thread, and no copy outlives the read.
    out = buffer[: values.size].reshape(values.shape)
    out[...] = values
    return out
