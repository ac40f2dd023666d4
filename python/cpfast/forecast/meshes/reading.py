"""Meshes as users have them: in arrays, dicts, PyTorch Geometric's graphs, datasets and loaders."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from cpfast.arrays.convert import is_list_of_arrays
from cpfast.arrays.devices import is_from
from cpfast.forecast.conventions.keywords import geometry
from cpfast.forecast.trees import leaves, map_leaves
from cpfast.labels.labels import has_names

_GRAPHS = "torch_geometric.data"
# With fewer points in a call, a graph network spends longer in Python than in its arithmetic.
_GROUP_POINTS = 2**14


@dataclass(frozen=True, eq=False)
class Mesh:
    """One sample's arrays by name. `x` is the model's input, if it has one, and `y` the truth."""

    entries: Mapping[str, Any]
    """As the model takes them: a graph's as they are, and others with a first axis of 1."""
    graph: Any = None
    followed: Sequence[str] = ()
    """The `follow_batch` of the graph's loader."""

    def __getitem__(self, name: str) -> Any:
        """An entry, without the axis of the batch."""
        if (value := self.entries.get(name)) is None:
            raise ValueError(f"a mesh has no {name!r}. Its keys are {[*self.entries]}.")
        return value[0] if self.graph is None and _has_axes(value) else value

    def changed(self, **entries: Any) -> "Mesh":
        """With other entries, which have no axis for the batch."""
        if self.graph is None:
            return Mesh({**self.entries, **map_leaves(_with_batch_axis, entries)})
        graph = copy.copy(self.graph).update(entries)
        return Mesh(graph.to_dict(), graph, self.followed)

    @cached_property
    def example(self) -> Any:
        """Its `x`, or else another of its arrays, as the user gave it."""
        arrays = leaves([self.entries.get("x"), self.entries.get("pos"), self.entries])
        if not (arrays := [array for array in arrays if _has_axes(array)]):
            raise ValueError(f"a mesh has no array. Its keys are {[*self.entries]}.")
        return arrays[0]

    @cached_property
    def points(self) -> int:
        """How many its input has."""
        if self.graph is not None:
            return int(self.graph.num_nodes or 0)
        return int(self.example.shape[:2][-1])


def is_graph(value: object) -> bool:
    """Whether it is any of PyTorch Geometric's kinds of graph, or a batch of them."""
    return is_from(f"{_GRAPHS}.data", "BaseData", value)


def collated(meshes: Sequence[Mesh]) -> Any:
    """Graphs as one new `Batch`, as a loader would give them but for their truth."""
    graphs, followed = [mesh.graph for mesh in meshes], meshes[0].followed
    return sys.modules[_GRAPHS].Batch.from_data_list(graphs, followed, exclude_keys=["y"])


def are_meshes(data: Any) -> bool:
    """Whether a forecast function's input can be nothing else."""
    if is_graph(data):
        return True
    if isinstance(data, Mapping):
        x = data.get("x")
        return bool(geometry(data)) if x is None else is_list_of_arrays(x) and are_meshes(x)
    if is_list_of_arrays(data):
        return len({tuple(array.shape) for array in data}) > 1
    if isinstance(data, list | tuple):
        return bool(data) and (_is_dict(data[0]) or any(map(is_graph, leaves(data[0]))))
    return isinstance(data, DataLoader | Dataset | Iterator) and not hasattr(data, "shape")


def items_of(data: Any) -> Iterator[Any]:
    """The batches of a loader, or the samples of a list or a dataset."""
    if is_graph(data) or _is_dict(data):
        return iter([data])
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return map(data.__getitem__, range(len(data)))  # type: ignore[arg-type]
    return iter(data)


def meshes_in(item: Any, source: object, *, steady: bool) -> list[Mesh]:
    """Those in one of the items of `source`, which may be a mesh or a batch of them."""
    if isinstance(item, Mesh):
        return [item]
    if is_graph(item):
        return _graphs_in(item)
    from_loader = isinstance(source, DataLoader) and source.batch_sampler is not None
    if isinstance(item, tuple | list):
        is_pair = isinstance(item, tuple) or getattr(source, "collate_fn", None) is default_collate
        if len({*map(is_graph, item)}) > 1:
            raise TypeError("a graph comes paired with other values. Make them its attributes.")
        if not (is_pair and len(item) == 2) or is_graph(item[0]) or _is_dict(item[0]):
            return [mesh for part in item for mesh in meshes_in(part, item, steady=steady)]
        item = dict(zip("xy", item, strict=True))
    if not isinstance(item, Mapping):
        return _dicts_in({"x": item}, batched=from_loader)
    lead: Any = next(
        (item[key] for key in ("x", "input_geom", *item) if _has_arrays(item.get(key))), ()
    )
    shape: Sequence[int] = getattr(lead, "shape", ())
    # Three axes may be [batch, points, channel], or one mesh's [points, time, channel].
    is_sample = isinstance(source, Dataset | Sequence) or (not steady and len(shape) == 3)
    is_sample &= getattr(item.get("input_geom"), "ndim", 0) != 3
    has_batch = len(shape) > 2 and (shape[0] == 1 or not is_sample)
    return _dicts_in(item, batched=from_loader or has_batch or is_list_of_arrays(lead), lead=lead)


def in_groups(meshes: Iterable[Mesh], size: int | None) -> Iterator[list[Mesh]]:
    """`size` at a time, or by default as many as have few points in all."""
    group: list[Mesh] = []
    points = 0
    for mesh in meshes:
        points += mesh.points
        if group and (len(group) == size if size else points > _GROUP_POINTS):
            yield group
            group, points = [], mesh.points
        group.append(mesh)
    if group:
        yield group


def _is_dict(value: object) -> bool:
    return isinstance(value, Mapping) and not has_names(value)


def _has_axes(value: object) -> bool:
    return bool(getattr(value, "ndim", 0))


def _has_arrays(value: object) -> bool:
    return _has_axes(value) or is_list_of_arrays(value)


def _dicts_in(given: Mapping[str, Any], *, batched: bool, lead: Any = None) -> list[Mesh]:
    if any(map(has_names, leaves(given))):
        raise TypeError(
            "a mesh has a DataArray, and meshes have no labels to match. Put its points first, "
            "and pass its .values."
        )
    if not batched:
        return [Mesh(map_leaves(_with_batch_axis, given))]
    count = len(given["x"] if lead is None else lead)
    return [Mesh(_row(row, count, given)) for row in range(count)]


def _with_batch_axis(value: Any) -> Any:
    return value[None] if hasattr(value, "ndim") else value


def _row(row: int, count: int, value: Any) -> Any:
    """What has no entry for each of a batch's `count` samples is shared by them."""
    if isinstance(value, Mapping):
        return {key: _row(row, count, part) for key, part in value.items()}
    is_row = isinstance(value, list | tuple) or _has_axes(value)
    return _with_batch_axis(value[row]) if is_row and len(value) == count else value


def _graphs_in(data: Any) -> list[Mesh]:
    if not is_from(_GRAPHS, "Data", data):
        raise TypeError(
            f"a graph is a {type(data).__name__}, which does not say which nodes are the mesh's "
            "points. Pass Data, or run the model yourself and give calibrate lists of its outputs."
        )
    if not is_from(_GRAPHS, "Batch", data):
        if data.batch is not None and data.batch.any():
            raise ValueError(
                "a Data has a batch vector, so it holds several graphs. Pass them in a list, or "
                "join them with Batch.from_data_list."
            )
        return [Mesh(data.to_dict(), data)]
    try:
        whole, graphs = data.to_dict(), data.to_data_list()
    except (AttributeError, RuntimeError, ValueError, IndexError) as error:
        raise ValueError(
            f"a Batch cannot be split into its graphs ({error}). Pass them in a list or a dataset."
        ) from error
    followed = [key for key in whole if f"{key}_ptr" in whole]
    meshes = [Mesh(graph.to_dict(), graph, followed) for graph in graphs]
    made = {"batch", "ptr", *(key + end for key in followed for end in ("_batch", "_ptr"))}
    for key in whole.keys() - made:
        if _values([whole[key]]) != _values(mesh.entries.get(key) for mesh in meshes):
            raise ValueError(
                f"a Batch's {key!r} was set after its graphs were joined, so it cannot be shared "
                "out among them. Set it on each graph, as a dataset's transform does."
            )
    return meshes


def _values(parts: Iterable[object]) -> int:
    return sum(x.numel() for x in parts if type(x) is Tensor and x.layout == torch.strided)
