"""The choice between a fast path and the model as it is, and the record of that choice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch

from cpfast import torch_private
from cpfast.forecast.fast.capture.family import plan_by_capture
from cpfast.forecast.fast.job import Job
from cpfast.forecast.fast.known import plan_known
from cpfast.forecast.fast.nested import plan_nested
from cpfast.forecast.fast.plan import UnplannedError
from cpfast.forecast.fast.spectra import InverseWatch
from cpfast.forecast.fast.timing import MODEL, Schedule, Task, Timer, Verdict
from cpfast.forecast.meshes.calling import MeshStepper
from cpfast.forecast.model_state import is_compiled
from cpfast.forecast.stepping import Stepper
from cpfast.forecast.user_code import reached_from
from cpfast.torch_private import is_compiled_function

FAMILIES: list[Callable[[Stepper, Job], Stepper | None]] = [
    plan_known,
    plan_nested,
    plan_by_capture,
]
"""Tried in turn. Each gives a stepper that checks itself against the model and reports to the job,
or None for a model of another family, or raises `UnplannedError` with its reason."""


@dataclass(frozen=True)
class RolloutPath:
    """How one model ran, as `record_paths` reports it.

    Attributes:
        fast: Whether cpfast's kernels ran any of its layers.
        reason: What they ran and how closely they matched the model, or why they were not used.
            On a GPU it has the times of the steps and the layers that were timed.
            It is written for people, and its wording may change.

    Examples:
        >>> with cpfast.record_paths() as paths:
        ...     pred = cpfast.predict(torch.sin, torch.zeros(2, 3), fast=False)
        >>> paths
        [RolloutPath(fast=False, reason='fast=False was passed')]
    """

    fast: bool
    reason: str


_records: ContextVar[tuple[list[RolloutPath], ...]] = ContextVar("cpfast_paths", default=())


@contextmanager
def record_paths() -> Iterator[list[RolloutPath]]:
    """Record whether each model ran on cpfast's kernels, and why, within a `with` block.

    Only this thread's calls are recorded. Read an entry after its call has returned, because some
    are settled as the model runs.

    Yields:
        A list that gains a `RolloutPath` for each model of each forecast call.

    Examples:
        >>> model = cpfast.build_operator("fno", modes=(4,), width=4, in_channels=1, out_channels=1)
        >>> with cpfast.record_paths() as paths:
        ...     pred = cpfast.rollout(model, torch.zeros(2, 1, 1, 16), steps=3)
        >>> paths[0].fast
        True
    """
    paths: list[RolloutPath] = []
    token = _records.set((*_records.get(), paths))
    try:
        yield paths
    finally:
        _records.reset(token)


class _Entry:
    """One model's place in the lists that are recording, with the reasons of earlier families."""

    def __init__(self) -> None:
        self._refusals: list[str] = []
        self._fast, self._reason = False, ""
        self._verdicts: dict[Task, Verdict] = {}
        self._lists, self._path = _records.get(), RolloutPath(False, "")
        for paths in self._lists:
            paths.append(self._path)

    def report(self, fast: bool, reason: str) -> None:
        self._fast, self._reason = fast, reason
        self._publish()

    def refuse(self, reason: str) -> None:
        self.report(False, reason)
        self._refusals.append(reason)

    def note(self, task: Task, verdict: Verdict) -> None:
        self._verdicts[task] = verdict
        self._publish()

    def _publish(self) -> None:
        timed = [
            f"{task.name} of {task.rows} rows runs by {verdict.winner} ({verdict.evidence})"
            for task, verdict in self._verdicts.items()
            if verdict.winner
        ]
        winners = {found.winner for task, found in self._verdicts.items() if not task.is_layer}
        lost = winners == {MODEL}
        reasons = [*self._refusals, "the model is faster as it is" if lost else self._reason]
        old = self._path
        self._path = RolloutPath(self._fast and not lost, "; ".join([*reasons, *timed]))
        for paths in self._lists:
            for index in reversed(range(len(paths))):
                if paths[index] is old:
                    paths[index] = self._path
                    break


def choose_path(stepper: Stepper, job: Job, fast: bool, schedule: Schedule | None) -> Stepper:
    """`stepper` as the first family that takes it makes it. With a `schedule`, a GPU is timed."""
    entry, compiled, given = _Entry(), is_compiled(stepper.model), stepper
    if obstacle := _obstacle(stepper, fast, compiled):
        entry.refuse(obstacle)
    else:
        if schedule is not None and stepper.device.type == "cuda":
            job = replace(job, timer=Timer(schedule, stepper.device, stepper.masks, entry.note))
        stepper = _by_family(stepper, replace(job, report=entry.report), entry)
    if stepper.device.type != "cuda" or stepper.plan or torch_private.missing_for_fast_paths:
        return stepper
    if compiled or any(map(is_compiled_function, reached_from(given.model, given.adapt))):
        return stepper  # It would be compiled again under the watch.
    return replace(stepper, adapt=InverseWatch(stepper.adapt))


def _by_family(stepper: Stepper, job: Job, entry: _Entry) -> Stepper:
    for family in FAMILIES:
        try:
            if (planned := family(stepper, job)) is not None:
                return planned
        except UnplannedError as reason:
            entry.refuse(str(reason))
    return stepper


def _obstacle(stepper: Stepper, fast: bool, compiled: bool) -> str | None:
    """Why no family can take the call, if none can."""
    device = stepper.device
    if not fast:
        return "fast=False was passed"
    if isinstance(stepper, MeshStepper):
        return "the samples are meshes, and the kernels are for grids"
    if torch_private.missing_for_fast_paths:
        return f"torch {torch.__version__} lacks {', '.join(torch_private.missing_for_fast_paths)}"
    if compiled:
        return "the model is compiled"
    if device.type == "meta":
        return "the meta device has no values to check a plan against"
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return "autocast is on"
    return None
