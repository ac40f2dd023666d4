"""The batches of `calibrate_model` that hold meshes, and the arrays that belong to each sample."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from cpfast.arguments import as_count
from cpfast.arrays.convert import as_tensor, is_list_of_arrays, on_host
from cpfast.forecast.meshes.reading import Mesh, are_meshes, is_graph, items_of, meshes_in
from cpfast.forecast.meshes.runner import MeshRunner
from cpfast.forecast.model_state import borrowed, device_of
from cpfast.forecast.runner import Options, Steady
from cpfast.forecast.stepping import Model
from cpfast.workflows.grid_batches import frames_used

# The sizes of so many samples tell whether a list holds meshes.
_TELLING_SAMPLES = 8


def is_collection(data: object) -> bool:
    """Whether it holds its samples, where a loader makes batches."""
    holds = isinstance(data, Sequence | Dataset | dict) and not isinstance(data, IterableDataset)
    return holds or is_graph(data)


def holds_meshes(data: Any, first: Any, max_samples: int | None, *, steady: bool) -> bool:
    """Whether `data`, which begins with `first`, shows that its samples are meshes."""
    if isinstance(first, Mapping) and is_list_of_arrays(first.get("y")):
        return True
    if are_meshes(first) and not is_list_of_arrays(first):
        return True
    is_pair, is_run = isinstance(first, tuple) and len(first) == 2, getattr(first, "ndim", 0) == 3
    if not (is_collection(data) and (is_pair or is_run or isinstance(first, Mapping))):
        return False
    if isinstance(data, dict) or max_samples not in (None, len(data)):
        return False
    items = [meshes_in(x, data, steady=steady) for x in islice(items_of(data), _TELLING_SAMPLES)]
    if {*map(len, items)} != {1} or items[0][0].example.ndim > (3 if steady else 4):
        return False
    return len({mesh.points for (mesh,) in items}) > 1


def are_by_node(meshes: Sequence[Mesh]) -> bool:
    """Whether they are graphs with a truth for each node, and not one for the whole graph."""
    return all(
        mesh.graph is not None
        and np.shape(mesh.entries.get("y", mesh.example))[:1] == (mesh.points,)
        for mesh in meshes
    )


def labels_of(meshes: Sequence[Mesh], key: str) -> dict[str, list[Any]]:
    """Each mesh's label, as a dict batch would hold them."""
    found = (on_host(mesh[key]) for mesh in meshes)
    return {key: [x.item() if getattr(x, "size", 0) == 1 else x for x in found]}


class MeshModel(ExitStack):
    """A model that is borrowed for all the batches of meshes, until the `with` block ends."""

    def __init__(
        self,
        model: Model,
        history: int | None,
        steps: int | None,
        processor: Any,
        options: Options,
        *,
        in_order: bool,
    ) -> None:
        """`in_order` says that the meshes come as a list of them all would have them."""
        super().__init__()
        self._model, self._steps, self._options, self._in_order = model, steps, options, in_order
        self._history = None if history is None else as_count(history, "history")
        self._processor: Any = None
        self._runner: MeshRunner | None = None
        if processor is not None:
            place = device_of(processor) or torch.device("cpu")
            (self._processor,) = self.enter_context(borrowed([processor], [place]))

    def predicted(self, meshes: Sequence[Mesh]) -> tuple[Any, Any, list[Any]]:
        """The predictions and the truths, and the frames of the inputs and of the truths."""
        processor = self._processor
        if self._history is not None:
            meshes = [self._split(mesh, self._history) for mesh in meshes]
        if processor is not None:
            meshes = [Mesh(processor.preprocess(dict(mesh.entries))) for mesh in meshes]
        outputs = self._run(meshes)
        if processor is not None:
            pairs = zip(outputs, meshes, strict=True)
            done = [processor.postprocess(out[None], mesh.entries) for out, mesh in pairs]
            outputs, meshes = [out[0] for out, _ in done], [Mesh(sample) for _, sample in done]
        pred = [as_tensor(output, "pred") for output in outputs]
        truth = [*map(self._truth, meshes, pred)]
        frames = [y[None] if self._steps is None else y.transpose(0, 1) for y in truth]
        return pred, truth, [[*map(self._frames, meshes, pred)], frames]

    def _split(self, mesh: Mesh, history: int) -> Mesh:
        """A trajectory as an input and a truth."""
        if (frames := mesh["x"]).ndim != 3 or mesh.entries.get("y") is not None:
            raise ValueError(
                "history is for trajectories [points, time, channel] that hold their own truth. "
                f"A mesh has the keys {[*mesh.entries]} and an x of {tuple(frames.shape)}."
            )
        end = frames_used(history, self._steps, frames.shape[1])
        self._steps = end - history
        seen = frames[:, :history] if history > 1 else frames[:, 0]
        return mesh.changed(x=seen, y=frames[:, history:end])

    def _run(self, meshes: Sequence[Mesh]) -> Any:
        if self._runner is None:
            steps = Steady.PASS if self._steps is None else self._steps
            self._runner = self.enter_context(MeshRunner(meshes[0], steps, **self._options))
            if self._runner.inputs.counts and not self._in_order:
                raise ValueError(
                    "static, forcing or state lists the meshes, but they may come in another "
                    "order. Pass the dataset, or a loader that does not shuffle."
                )
            self._stepper = self._runner.borrow(self._model)
        return self._runner.over(meshes).collect(self._stepper)

    def _truth(self, mesh: Mesh, pred: Tensor) -> Tensor:
        truth = as_tensor(mesh["y"], "y")
        if self._steps is not None and truth.ndim > 1 and truth.numel() > pred.numel():
            truth = truth[:, : self._steps]
        if truth.squeeze().shape != pred.squeeze().shape:
            raise ValueError(
                f"a mesh's prediction has shape {tuple(pred.shape)} but its y has "
                f"{tuple(np.shape(mesh['y']))}. They may differ only in axes of length 1. For a "
                "rollout, give steps, and a y of [points, steps, channel]."
            )
        return truth.reshape(pred.shape).to(pred.device)

    def _frames(self, mesh: Mesh, pred: Tensor) -> Tensor:
        if mesh.entries.get("x") is None:
            return pred.new_zeros(1, 1)
        x = as_tensor(mesh["x"], "x")
        if self._steps is None:
            return x[None]
        channels = x.shape[-1] if x.ndim > 1 else 1
        return x.reshape(len(x), -1, channels)[..., : pred.shape[2]].transpose(0, 1)


class OwnArrays:
    """The options `mask`, `weights` and `features`, where they are not the calibrator's own."""

    def __init__(self, options: Mapping[str, Any], *, keyed: bool, in_order: bool) -> None:
        """`keyed` says that the batches are dicts or meshes, whose keys the options may name."""
        self.given = {
            name: value
            for name in ("mask", "weights", "features")
            if (value := options.get(name)) is not None
            and (name == "features" or _keys(value) or (keyed and is_list_of_arrays(value)))
        }
        self._in_order = in_order
        self._listed: dict[str, int] = {}
        for name, value in self.given.items():
            if len(_keys(value)) > 1 and name != "features":
                raise ValueError(f"{name} is {value!r}. It can name only one key.")
            if _keys(value) and not keyed:
                raise ValueError(f"{name} is {value!r}, but the batches are not dicts or graphs.")

    def of(self, batch: Any, start: int, pred: Any) -> dict[str, Any]:
        """Those of the samples that `pred` holds, which are a batch's first and follow `start`."""
        found = {}
        for name, value in self.given.items():
            if keys := _keys(value):
                columns = [_column(name, batch, key)[: len(pred)] for key in keys]
                joined = name == "features"
                found[name] = [*map(_joined, pred, *columns)] if joined else columns[0]
            elif is_list_of_arrays(value) or _has_samples(value, pred):
                if not self._in_order:
                    raise ValueError(
                        f"{name} lists the samples, but they may come in another order. Put "
                        f"each one's in its batch, and give that key, as in {name}='area'."
                    )
                self._listed[name] = len(value)
                found[name] = value[start : start + len(pred)]
                if len(found[name]) < len(pred):
                    self.check_used(None)
            else:
                found[name] = value
        return found

    def check_used(self, samples: int | None) -> None:
        for name, count in self._listed.items():
            if count != samples:
                raise ValueError(
                    f"data has {samples or 'more'} samples but {name} has {count}. Give "
                    "one array for each."
                )


def _keys(option: object) -> Sequence[str]:
    keys: Sequence[Any] = option if isinstance(option, list | tuple) else [option]
    return keys if all(isinstance(key, str) for key in keys) else []


def _has_samples(features: Any, pred: Any) -> bool:
    shape: Sequence[int] = getattr(features, "shape", ())
    return len(shape) == pred[0].ndim + 2 and shape[0] > 1


def _column(name: str, batch: Any, key: str) -> list[Any]:
    if not isinstance(batch, Mapping):
        return [mesh[key] for mesh in batch]
    if key not in batch:
        raise ValueError(f"{name} is {key!r}, but a batch has the keys {list(batch)}.")
    return [*batch[key]]


def _joined(pred: Tensor, *features: Any) -> Tensor:
    """Side by side. What has a single row, such as a Mach number, serves all points."""
    tables = [torch.atleast_1d(as_tensor(x, "features")) for x in features]
    tables = [x[:, None] if x.shape == pred.shape[:1] else torch.atleast_2d(x) for x in tables]
    try:
        shape = torch.broadcast_shapes(*(table.shape[:-1] for table in tables))
    except RuntimeError:
        raise ValueError(
            f"a sample's features have the shapes {[tuple(x.shape) for x in tables]}. To be "
            "joined, each must be [points, k], [points] or one row."
        ) from None
    return torch.cat([table.expand(*shape, -1) for table in tables], -1)
