"""One call's rollouts on meshes, whose results are lists."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Self, Unpack

import torch
from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from cpfast.arrays.convert import as_raw_tensor, like
from cpfast.forecast.batch import Batch
from cpfast.forecast.conventions import keywords
from cpfast.forecast.meshes.calling import Convention, MeshStepper
from cpfast.forecast.meshes.inputs import MeshInputs
from cpfast.forecast.meshes.reading import Mesh, are_meshes, in_groups, items_of, meshes_in
from cpfast.forecast.model_state import dtype_of
from cpfast.forecast.randomness import draws_of, seeded
from cpfast.forecast.runner import Options, Runner, Steady, check_once
from cpfast.forecast.stepping import Model, Stepper
from cpfast.progress import progress_bar
from cpfast.samples.meshes import check_meshes_flag

# So many graphs are tried both alone and joined, once a job has shown enough to repay that.
_TRIED_GRAPHS, _LEAST_GRAPHS = 3, 8
_ROUNDING = 1e-5  # Of how far a channel's outputs are from their mean.
_LAST_BITS = 2**-22  # Of the outputs themselves.


def runner_for(data: Any, steps: int | Steady, **options: Unpack[Options]) -> Runner:
    """The runner of a forecast function's arguments."""
    check_meshes_flag(forced := options.pop("meshes", False))
    if not (forced or are_meshes(data)):
        return Runner(data, steps, **options)
    if shuffles(data):
        raise ValueError(
            "the loader shuffles, so the results could not be paired with their truths. Pass "
            "loader.dataset, or a loader with shuffle=False."
        )
    steady = steps is Steady.PASS
    meshes = (mesh for item in items_of(data) for mesh in meshes_in(item, data, steady=steady))
    if (first := next(meshes, None)) is None:
        raise ValueError("there are no meshes.")
    return MeshRunner(first, steps, **options).over(chain([first], meshes))


def shuffles(data: object) -> bool:
    """Whether it is a loader that gives its samples in another order each time."""
    batcher = getattr(data, "batch_sampler", None)
    samplers = [batcher, getattr(batcher or data, "sampler", None)]
    return not getattr(data, "in_order", True) or any(
        isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        or getattr(sampler, "shuffle", False) is True
        for sampler in samplers
    )


def _first_unlike(values: Sequence[Any]) -> int:
    """The place of the first that may differ from `values[0]`, or else 0."""

    def same(one: Any, other: Any) -> bool:
        if type(one) is type(other) is Tensor and one.layout == other.layout == torch.strided:
            return one.device == other.device and torch.equal(one, other)
        return isinstance(one, int | float | str) and type(one) is type(other) and one == other

    return next((i for i in range(1, len(values)) if not same(values[0], values[i])), 0)


class MeshRunner(Runner):
    """Runs one mesh at a time, so that none depends on another. Small graphs may be joined.

    `static`, `forcing` and `state` have a row for each mesh or one for all, or are lists.
    """

    is_one_batch = False

    def __init__(self, first: Mesh, steps: int | Steady, **options: Unpack[Options]) -> None:
        own = options.pop("static", None), options.pop("forcing", None), options.pop("state", None)
        # It stands for the histories, of which only the device and the float type are needed.
        example = as_raw_tensor(first.example, "x").new_ones(1, 1, 1, 1)
        super().__init__(
            example if example.is_floating_point() else example.float(), steps, **options
        )
        self.inputs = MeshInputs(*own, self.steps)
        check_once(self.inputs.names)
        self._first, self._seen = first, 0
        self._meshes: Iterable[Mesh] = ()
        self._running: Sequence[Mesh] = ()
        unhindered = self._fast and self._memory is None and not self.inputs.names
        self._may_join = first.graph is not None and unhindered
        self._by_nodes: bool | None = None
        """Once joined graphs have been tried, whether the output has a row for each node."""
        self._varied: set[str] = set()
        """The attributes in which tried graphs differed. Mixing the others would not have shown."""
        self.push(lambda error, *_: None if error else self.inputs.check_used(self._seen))

    def over(self, meshes: Iterable[Mesh]) -> Self:
        """Take the meshes that come next."""
        self._meshes = meshes
        return self

    def rows(self) -> int:
        return 1

    def first(self) -> Batch:
        return self._batch_of([self._first], 0)

    def batches(self, members: int, together: int = 1) -> Iterator[tuple[slice, Batch]]:
        if self._progress and self._bar is None:
            self._bar = self.enter_context(progress_bar(desc="forecast", unit="rollout"))
        may_join = self._may_join and self.members == 1
        for group in in_groups(self._meshes, self._rows if may_join else 1):
            for mesh in group:
                self._check_layout(mesh)
            for meshes in [group] if self._joins(group) else ([mesh] for mesh in group):
                start, self._running = self._seen, meshes
                self._seen += len(meshes)
                yield slice(start, self._seen), self._batch_of(meshes, start)
                if self._bar is not None:
                    self._bar.update(members * self._seen - self._bar.n)

    def _stepper(self, model: Model, device: torch.device) -> Stepper:
        usual, convention = super()._stepper(model, device), Convention.of(model, self._adapt)
        dtype = dtype_of(convention.shell.model) or usual.dtype
        own: dict[str, Any] = {"adapt": self._adapt or keywords.call, "dtype": dtype}
        return MeshStepper(**vars(usual) | own, convention=convention)

    def _gather(
        self, count: int, parts: Iterable[tuple[slice, list[Tensor]]], members: tuple[int, ...] = ()
    ) -> list[Any]:
        results: list[list[Any]] = [[] for _ in range(count)]
        axis = len(members)
        for _, values in parts:
            meshes = self._running
            sizes = [mesh.points if self._by_nodes else 1 for mesh in meshes]
            for result, (value,) in zip(results, values, strict=True):
                own = value.squeeze(axis) if self._steady else value.transpose(axis, axis + 1)
                own = own.to(self.history.device, self._dtype()).contiguous()
                pieces = own.split(sizes) if len(meshes) > 1 else [own]
                result += [like(x, mesh.example) for x, mesh in zip(pieces, meshes, strict=True)]
        return results

    def _joins(self, group: Sequence[Mesh]) -> bool:
        """Whether the graphs can go through the models at once, and each get its own result."""
        first = group[0].entries
        if len(group) < 2 or any(mesh.entries.keys() != first.keys() for mesh in group):
            return False
        if not self._may_join or self._seen + len(group) < _LEAST_GRAPHS:
            return False
        unlike = {
            key: row
            for key in first.keys() - self._varied - {"y"}
            if (row := _first_unlike([mesh.entries[key] for mesh in group]))
        }
        if unlike or self._by_nodes is None:
            self._varied |= unlike.keys()
            rows = {*range(min(_TRIED_GRAPHS, len(group))), *unlike.values()}
            tried = [group[row] for row in sorted(rows)]
            found = {self._tried(stepper, tried) for stepper in self._steppers}
            self._by_nodes = found.pop() if len(found) == 1 else None
            self._may_join = self._by_nodes is not None
        return self._by_nodes is not None

    def _tried(self, stepper: Stepper, meshes: Sequence[Mesh]) -> bool | None:
        """Whether a joined output is split by nodes or by graphs. None if it is not theirs."""
        with seeded(draws_of(stepper.model, self._adapt, dropout=False), stepper.device, 0):
            alone = [stepper.unroll(self._batch_of([mesh], 0), 1)[0, 0] for mesh in meshes]
            try:
                joined, expected = stepper.unroll(self._batch_of(meshes, 0), 1), torch.cat(alone)
            except (RuntimeError, ValueError, IndexError, AssertionError, TypeError):
                return None
        rows = [*map(len, alone)]
        by_nodes = rows == [mesh.points for mesh in meshes]
        if joined.shape[2:] != expected.shape or by_nodes == ({*rows} == {1}):
            return None
        # By channel, since a pressure of 100,000 Pa would hide any change in itself or in another.
        expected, error = expected.double(), joined[0, 0].double() - expected
        allowed = _ROUNDING * (expected - expected.mean(0)).norm(dim=0)
        allowed += _LAST_BITS * expected.norm(dim=0)
        return by_nodes if (error.norm(dim=0) <= allowed).all() else None

    def _batch_of(self, meshes: Sequence[Mesh], index: int) -> Batch:
        return self.inputs.added_to(Batch(self.history, meshes=meshes), index)

    def _check_layout(self, mesh: Mesh) -> None:
        if mesh.entries.get("x") is None or self._first.entries.get("x") is None:
            return
        first, own = (tuple(x["x"].shape) for x in (self._first, mesh))
        if not own or 0 in own or (first[1:] != own[1:] and not self._steady):
            raise ValueError(
                f"the meshes' inputs have shapes {first} and {own}. Each must be [points, *rest] "
                "with at least one point, and only the number of points may differ."
            )
