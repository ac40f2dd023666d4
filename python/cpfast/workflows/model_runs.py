"""A model's predictions for a file, a loader or a dataset, with all that belongs to them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from cpfast.arguments import as_count
from cpfast.data.opening import open_trajectories
from cpfast.data.trajectories import Trajectories
from cpfast.forecast.conventions.exported import runnable
from cpfast.forecast.conventions.feedback import feedback_of
from cpfast.forecast.meshes.reading import Mesh, in_groups, items_of, meshes_in
from cpfast.forecast.meshes.runner import shuffles
from cpfast.forecast.neuraloperator import check_processor
from cpfast.forecast.stepping import Model
from cpfast.progress import progress_bar
from cpfast.streaming.distributed import Group, check_ranks_alike, shard
from cpfast.workflows.grid_batches import GridModel, read_batches
from cpfast.workflows.mesh_batches import (
    MeshModel,
    OwnArrays,
    are_by_node,
    holds_meshes,
    is_collection,
    labels_of,
)
from cpfast.workflows.sample_inputs import SampleInputs
from cpfast.workflows.strata import BatchStrata
from cpfast.workflows.windows import Windows

_OF_THE_MODEL = ("static", "forcing", "state", "feedback", "adapt")


class ModelRun(ExitStack):
    """It takes the arguments of `calibrate_model`, and keeps those that it has no use for.

    Unless the samples are `counted`, their number need not be known beforehand.
    """

    def __init__(
        self,
        model: Model,
        data: Any,
        *,
        counted: bool = True,
        history: int | None = None,
        steps: int | None = None,
        max_samples: int | None = None,
        batch_size: int | None = None,
        data_processor: Any = None,
        meshes: bool | None = None,
        distributed: bool | None = None,
        group: Group = None,
        progress: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if data_processor is not None:
            check_processor(data_processor)
        self.group, self.distributed = group, _is_shared(data, distributed, group)
        self._is_file = isinstance(data, str | os.PathLike | Trajectories)
        in_order = self._is_file or not (self.distributed or shuffles(data))
        in_order &= isinstance(_sampler(data), SequentialSampler | None)
        self._named = {name: options.pop(name, None) for name in ("strata", "clusters")}
        self._labels = {k: BatchStrata(k, x, in_order=in_order) for k, x in self._named.items()}
        model, self._steady = runnable(model), history is None and steps is None
        shared: Any = {name: options.pop(name, None) for name in _OF_THE_MODEL}
        shared["feedback"] = feedback_of(model, shared["feedback"])
        self._model: GridModel | MeshModel
        with ExitStack() as stack:
            if isinstance(data, str | os.PathLike):
                data = stack.enter_context(open_trajectories(data))
            self._data, self._mine, first = data, range(0), None
            if not self._is_file:
                first, self._batches = _peeked(data)
            on_meshes = first is not None and (
                meshes or holds_meshes(data, first, max_samples, steady=self._steady)
            )
            if on_meshes:
                own = MeshModel(model, history, steps, data_processor, shared, in_order=in_order)
                self._model = stack.enter_context(own)
                meshes = are_by_node(self._meshes_in(first)) if meshes is None else meshes
            else:
                inputs = SampleInputs(shared.pop("forcing"), shared.pop("state"), in_order=in_order)
                self._model = GridModel(model, history, steps, data_processor, inputs, shared)
            if self._is_file:
                self._share_file(inputs)
                self._batches = read_batches(data, self._mine, history, steps, batch_size)
            else:
                self._size_up(batch_size, max_samples, counted=counted)
            keyed = on_meshes or isinstance(first, Mapping)
            self._arrays = OwnArrays(options, keyed=keyed, in_order=in_order)
            self._bar = stack.enter_context(
                progress_bar(total=self._own, desc="model", unit="sample", disable=not progress)
            )
            self.windows = Windows(data, self._mine.start, group=group, shared=self.distributed)
            self.push(stack.pop_all())
        self.meshes = False if meshes is None else meshes
        taken = [*self._arrays.given, "features"]
        self.options = {name: value for name, value in options.items() if name not in taken}

    def __iter__(self) -> Iterator[tuple[dict[str, Any], list[Any]]]:
        """For each batch, the arguments of `update`, and the frames that `Windows` takes."""
        done, on_meshes = 0, isinstance(self._model, MeshModel)
        for whole in self._batches:
            batch = self._meshes_in(whole) if on_meshes else whole
            for name, key in self._named.items():
                by_key = on_meshes and isinstance(key, str)
                self._labels[name].begin(labels_of(batch, key) if by_key else whole)
            pred, truth, frames = self._model.predicted(batch)
            real = len(truth) if self._own is None else min(len(truth), self._own - done)
            own = {name: given.take(len(truth), real) for name, given in self._labels.items()}
            if real:
                own |= self._arrays.of(batch, self._mine.start + done, pred[:real])
                yield own | {"pred": pred[:real], "truth": truth[:real]}, [x[:real] for x in frames]
                done += real
                self._bar.update(real)
        self._arrays.check_used(self.total if self._is_file else done)
        for given in self._labels.values():
            given.check_used()
        if isinstance(self._model, GridModel):
            self._model.inputs.check_used()

    def _meshes_in(self, item: Any) -> list[Mesh]:
        return meshes_in(item, self._data, steady=self._steady)

    def _share_file(self, inputs: SampleInputs) -> None:
        self.total = len(self._data)
        self._mine = shard(self.total, group=self.group) if self.distributed else range(self.total)
        self._own: int | None = len(self._mine)
        for given in self._labels.values():
            given.keep(self._mine, self.total)
        inputs.keep(self._mine, self.total, self._data.shape[1])

    def _size_up(self, batch_size: int | None, most: int | None, *, counted: bool) -> None:
        """Find how many samples there are, and put a list's or a dataset's meshes in batches."""
        data = self._data
        if isinstance(self._model, MeshModel) and is_collection(data):
            meshes: Any = chain.from_iterable(map(self._meshes_in, self._batches))
            meshes = meshes if isinstance(data, Dataset) else [*meshes]
            size = None if batch_size is None else as_count(batch_size, "batch_size")
            self._batches = in_groups(meshes, size)
            if most is None and not self.distributed:
                most = len(self._data if isinstance(data, Dataset) else meshes)
        else:
            _check_loader(data, batch_size)
        self.total, self._own = _sizes(data, most if counted else 0, self.distributed)


def _is_shared(data: object, distributed: bool | None, group: Group) -> bool:
    """Whether several ranks share the samples."""
    sampler = _sampler(data)
    if distributed is None:
        distributed = isinstance(sampler, DistributedSampler) or group is not None
    if distributed and isinstance(sampler, DistributedSampler):
        # Ranks that shuffle differently would have samples in common.
        order = sampler.seed + sampler.epoch if sampler.shuffle else "no shuffle"
        check_ranks_alike("the DistributedSampler's seed + epoch", order, group)
    return distributed


def _peeked(data: Any) -> tuple[Any, Iterator[Any]]:
    """The first of its items, if there is one, and all of them."""
    if not isinstance(data, Iterable | Dataset) or hasattr(data, "shape"):
        _check_loader(data, None)
    items = items_of(data)
    first = [*islice(items, 1)]
    return next(iter(first), None), chain(iter(first), items)


def _check_loader(data: object, batch_size: int | None) -> None:
    if not isinstance(data, Iterable) or hasattr(data, "shape"):
        raise TypeError(
            f"data is a {type(data).__name__}. Pass a file's name, Trajectories or a "
            "DataLoader; for an array, DataLoader(array, batch_size=32). For a dataset of meshes "
            "of one size, pass meshes=True."
        )
    if batch_size is not None:
        raise ValueError("batch_size is for files, and data makes its own batches.")
    if getattr(_sampler(data), "replacement", False):
        raise ValueError(
            "the loader draws with replacement, and repeated samples break the "
            "guarantee. Use one that gives each sample once."
        )


def _sampler(data: object) -> object:
    batcher = getattr(data, "batch_sampler", None)
    return getattr(data if batcher is None else batcher, "sampler", None)


def _sizes(data: Any, max_samples: int | None, distributed: bool) -> tuple[int, int | None]:
    """The samples of all ranks, and this rank's if its sampler adds padding after them."""
    sampler = _sampler(data)
    if isinstance(sampler, DistributedSampler):
        if type(sampler).__iter__ is not DistributedSampler.__iter__ or not getattr(
            data, "in_order", True
        ):
            raise ValueError(
                "this loader's order hides which samples its DistributedSampler "
                "repeats. Use sampler=cpfast.shard(len(dataset)), with max_samples."
            )
        total = len(sampler.dataset)  # type: ignore[arg-type]
        return total, len(range(sampler.rank, total, sampler.num_replicas))
    if max_samples is not None:
        return max_samples, None
    if distributed or not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        raise ValueError(
            f"data does not tell how many different samples there are"
            f"{' over all ranks' if distributed else ''}. Pass that number as max_samples, or "
            "for a list of meshes, meshes=True."
        )
    return len(data.dataset), None  # type: ignore[arg-type]
