"""On a GPU, times the ways to compute a step or a layer, and remembers which was the fastest."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from time import perf_counter
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from cpfast.forecast.fast.phases import during, preparing, watching
from cpfast.forecast.fast.precision import TOLERANCE, difference, rounding_flags
from cpfast.forecast.masks import Masks
from cpfast.forks import locked
from cpfast.kernels.fourier import Modes
from cpfast.kernels.layout import Workspace
from cpfast.kernels.operations.pointwise import Stage, is_fused, pointwise, pointwise_by_torch
from cpfast.kernels.operations.spectral import Spectral, spectral, spectral_ways
from cpfast.torch_private import modules_of, tensors_of

LEAST_STEPS = 128
"""Of one batch size. Timing does the work of about a tenth as many."""
MODEL = "the model"
"""The name of the way that runs the model as it is."""
_RUNS = 3  # Of each way. The first is its warm-up.
_MARGIN = 1.03  # A smaller gain may be noise, so the usual way stays.

T = TypeVar("T")
Way = Callable[[], Tensor]
Ways = Mapping[str, Way]
"""By name. The first is the usual way, which has been checked against the model."""


class Task(NamedTuple):
    """What is timed. It is remembered, so it holds no tensor and no module."""

    name: str
    rows: int
    shape: Hashable
    is_layer: bool = False


class Verdict(NamedTuple):
    """The name of the way to take, and the times that speak for it."""

    winner: str | None
    evidence: str


_UNTIMED = Verdict(None, "")


@dataclass
class Schedule:
    """What the runner tells the timers of all its models."""

    steps: int = 0
    """How many each model takes at the present batch size; 0 until that size has been chosen."""


class Remembered(Generic[T]):
    """What this process has found out, as far as it was used most recently."""

    def __init__(self, most: int = 1024) -> None:
        self._most = most
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    @locked
    def get(self, key: Hashable) -> T | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    @locked
    def add(self, key: Hashable, value: T) -> T:
        """The value that holds, which is another thread's if that came first."""
        value = self._values.setdefault(key, value)
        if len(self._values) > self._most:
            self._values.popitem(last=False)
        return value


_remembered = Remembered[Verdict]()


class Timer:
    """Picks the ways of one model in one call. Without a schedule it takes the usual ones.

    `report` is given each task's verdict.
    """

    def __init__(
        self,
        schedule: Schedule | None = None,
        device: torch.device | None = None,
        masks: Masks | None = None,
        report: Callable[[Task, Verdict], None] = lambda task, verdict: None,
    ) -> None:
        self.is_on = schedule is not None
        self._schedule, self._device = schedule or Schedule(), device
        self._masks, self._report = masks or Masks(), report
        self._verdicts: dict[Task, Verdict] = {}
        self._turns: dict[Task, dict[str, list[float]]] = {}

    def pointwise(
        self,
        field: Tensor,
        value: Tensor,
        stages: Sequence[Stage],
        result: Tensor,
        keys: Tensor | None = None,
        first_draw: int = 0,
    ) -> Tensor:
        """`pointwise`, by the kernel or by torch."""
        if not self.is_on:
            return pointwise(field, value, stages, result, keys, first_draw)

        def ways(room: Tensor) -> Ways:
            arguments = (field, value, stages, room, keys, first_draw)
            return {
                "the kernel": partial(pointwise, *arguments),
                "torch": partial(pointwise_by_torch, *arguments),
            }

        def trials() -> Ways:  # `result` may be `value`, which a trial must leave as it is.
            fused = is_fused(field.device, field.shape[2], stages)
            return ways(torch.empty_like(result)) if fused else {}

        chain = [(s.weight.shape, s.skip, s.activation, s.rate > 0, s.norm) for s in stages]
        task = Task("a pointwise chain", len(field), (field.shape, *chain), is_layer=True)
        return self.run(task, ways(result), trials)

    def spectral(self, axes: Sequence[Modes], weight: Tensor) -> Spectral:
        """`spectral`, by any of its ways. Each lays out its weights when it is first used."""
        if not self.is_on:
            return spectral(axes, weight)
        makers = spectral_ways(axes, weight)
        shape = (len(weight), *axes, *makers)

        def make(name: str) -> Spectral:
            with during(preparing):
                return makers[name]()

        def ways(made: Callable[[str], Spectral], *arguments: Any) -> Ways:
            return {name: partial(lambda name: made(name)(*arguments), name) for name in makers}

        def convolve(field: Tensor, result: Tensor, workspace: Workspace) -> Tensor:
            def trials() -> Ways:  # What the losers lay out and reserve is freed with these.
                return ways(cache(make), field, torch.empty_like(result), Workspace())

            task = Task("a spectral convolution", len(field), shape, is_layer=True)
            return self.run(task, ways(kept, field, result, workspace), trials)

        kept = cache(make)
        return convolve

    def run(self, task: Task, ways: Ways, trials: Callable[[], Ways]) -> Tensor:
        """Take the fastest way. `trials` gives the same ways, as calls that nothing can notice."""
        if self._is_to_time(task):
            self._settle(task, _UNTIMED)
            with suppress(RuntimeError):  # With no room for a trial, the job itself may still fit.
                self._time_trials(task, trials())
        return self._take(task, ways, self._winner(task))

    def run_in_turns(
        self, task: Task, ways: Ways, compared: Callable[[], tuple[Tensor, float]] | None
    ) -> Tensor:
        """Take the faster of two ways, timed on the job's own steps, since trials might be noticed.

        `compared` takes the usual way, and tells how far the other's answer would be from it. It is
        None while that cannot be told.
        """
        if not self._is_to_time(task) or compared is None:
            return self._take(task, ways, self._winner(task))
        usual, rival = ways
        if task not in self._turns:
            result, error = compared()
            self._turns[task] = {usual: [], rival: []}
            if not error <= TOLERANCE:
                self._decide(task, {usual: []}, {rival: error})
            return result
        times = self._turns[task]
        name = usual if len(times[usual]) < _RUNS else rival
        result = self._timed(partial(self._take, task, ways, name), times[name])
        if task not in self._verdicts and len(times[rival]) == _RUNS:
            self._decide(task, times, {})
        return result

    def _is_to_time(self, task: Task) -> bool:
        """Whether there is no verdict, even of an earlier job, and this job would repay one."""
        if not self._has_begun() or task in self._verdicts:
            return False
        if verdict := _remembered.get((self._card, task)):
            self._settle(task, Verdict(verdict.winner, f"earlier, {verdict.evidence}"))
        elif self._schedule.steps < LEAST_STEPS:
            self._settle(task, _UNTIMED)
        return task not in self._verdicts and not watching.get()

    def _has_begun(self) -> bool:
        """The checks and the search for a batch size always meet the usual ways."""
        return self._schedule.steps > 0 and not preparing.get()

    @cached_property
    def _card(self) -> Hashable:
        return torch.cuda.get_device_name(self._device), rounding_flags()

    def _winner(self, task: Task) -> str | None:
        return self._verdicts.get(task, _UNTIMED).winner if self._has_begun() else None

    def _settle(self, task: Task, verdict: Verdict) -> None:
        self._verdicts[task] = verdict
        self._report(task, verdict)

    def _take(self, task: Task, ways: Ways, name: str | None) -> Tensor:
        """Take the way `name`, or the usual one from here on if that runs out of memory."""
        usual = next(iter(ways))
        if name and name != usual:
            draws = dict(vars(self._masks))
            with suppress(torch.cuda.OutOfMemoryError):
                return ways[name]()
            vars(self._masks).update(draws)
            self._settle(task, Verdict(usual, f"{name} ran out of memory"))
        return ways[usual]()

    def _time_trials(self, task: Task, trials: Ways) -> None:
        times: dict[str, list[float]] = {}
        errors: dict[str, float] = {}
        expected = None
        for name, trial in trials.items():
            seconds: list[float] = []
            run = partial(self._timed, partial(self._unnoticed, trial), seconds)
            if expected is None:
                expected = run().clone()  # The next way may be given the same memory.
            elif not (error := difference(run, expected)) <= TOLERANCE:
                errors[name] = error
            if errors.get(name) != math.inf:
                for _ in range(_RUNS - 1):
                    run()
                times[name] = seconds
        if times:
            self._decide(task, times, errors)

    def _unnoticed(self, trial: Way) -> Tensor:
        with self._masks.interrupted():
            return trial()

    def _timed(self, way: Way, seconds: list[float]) -> Tensor:
        """Add to `seconds` how long the host and the device take together."""
        torch.cuda.synchronize(self._device)
        start = perf_counter()
        result = way()
        torch.cuda.synchronize(self._device)
        seconds.append(perf_counter() - start)
        return result

    def _decide(
        self, task: Task, times: Mapping[str, list[float]], errors: Mapping[str, float]
    ) -> None:
        """`errors` has the ways whose answers were too far off, with inf for those that failed."""
        usual, best = next(iter(times)), {n: min(each[1:]) for n, each in times.items() if each}
        costs = {n: best[n] * (1 if n == usual else _MARGIN) for n in best if n not in errors}
        evidence = [f"{name} took {1e3 * seconds:.3f} ms" for name, seconds in best.items()]
        evidence += [
            f"{name} could not run" if error == math.inf else f"{name} differed by {error:.1e}"
            for name, error in errors.items()
        ]
        verdict = Verdict(min(costs, key=costs.__getitem__, default=usual), ", ".join(evidence))
        if math.inf not in errors.values():  # A later job may have more memory.
            verdict = _remembered.add((self._card, task), verdict)
        self._settle(task, verdict)


def outline(*parts: object) -> Hashable:
    """The classes, functions and shapes of weights among a model's `parts`, for its `Task`."""
    modules = modules_of(*parts)
    code: list[Any] = [
        *map(type, modules),
        *(part for part in parts if isinstance(part, FunctionType)),
    ]
    names = [(part.__module__, part.__qualname__) for part in code]
    shapes = [weight.shape for weight in tensors_of(modules) if not nn.parameter.is_lazy(weight)]
    return frozenset(Counter([*names, *shapes]).items())
