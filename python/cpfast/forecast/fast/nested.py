"""The family of models that hold neuraloperator's: their own code runs, and calls a plan."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import pairwise, starmap
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from cpfast.forecast.fast.job import Job
from cpfast.forecast.fast.known import is_known, planned, refuse_unknown, unwrapped, verified
from cpfast.forecast.fast.phases import during, preparing
from cpfast.forecast.fast.plan import Plan, UnplannedError
from cpfast.forecast.fast.precision import are_equal
from cpfast.forecast.fast.timing import MODEL, Task, Ways, outline
from cpfast.forecast.masks import Masks
from cpfast.forecast.memory import Trial, rows_within
from cpfast.forecast.stepping import Batch, Stepper
from cpfast.forecast.user_code import reached_from
from cpfast.torch_private import (
    REPLICATE,
    current_stream,
    has_global_hooks,
    is_compiled_function,
    is_plain_arithmetic,
    modules_of,
    with_layers,
)

_REPLACED_METHODS = ("forward", "__getstate__", REPLICATE)


def plan_nested(stepper: Stepper, job: Job) -> Stepper | None:
    """Any module with FNOs, TFNOs or UNOs among its layers, and one under `adapt` or `feedback`."""
    inner = [*filter(is_known, modules_of(stepper.model))]
    # With no code around it, `plan_known` has refused it already.
    bare = stepper.adapt is None and stepper.feedback is None
    if not inner or (bare and is_known(unwrapped(stepper.model))):
        return None
    if any(map(is_compiled_function, reached_from(stepper.model, stepper.adapt))):
        return None
    operators = [_Operator(module, stepper, job) for module in inner]

    def call(model: Callable[..., Tensor], /, *args: Any, **static: Any) -> Tensor:
        with ExitStack() as undo:
            for operator in operators:
                undo.enter_context(operator.in_place())
            if stepper.adapt is None:
                return model(*args, **static)
            return stepper.adapt(model, *args, **static)

    job.report(False, "the model has not called its operator on a float32 field alone")
    return replace(stepper, adapt=call)


class _Operator:
    """A forward pass by a plan, for the first grid that it meets and until the operator changes."""

    def __init__(self, model: Any, outer: Stepper, job: Job) -> None:
        self._model, self._job, self._masks = model, job, outer.masks
        self._stepper = Stepper(model, outer.device, outer.dtype, masks=outer.masks, steady=True)
        update_wrapper(self, model.forward)  # `wrap` reads which keywords it takes.
        self._refused, self._queue = False, self._present_queue()
        self._plan: tuple[torch.Size, Callable[[Tensor], Tensor], _Snapshot] | None = None
        self._layers = outline(model) if job.timer.is_on else None
        refuse_unknown(self._stepper)
        # A reading for a tiny grid refuses unknown layers now, while capture can still take them.
        tiny = torch.zeros(0, 1, *[2] * model.n_dim, device=outer.device)
        planned(self._stepper, tiny.float(), job)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Copies, pickles and replicas have weights of their own, so they keep their class's."""
        model = self._model
        model_class: Any = type(model)

        def state() -> dict[str, Any]:
            whole = model_class.__getstate__(model)
            return {name: value for name, value in whole.items() if name not in _REPLACED_METHODS}

        methods = (self, state, lambda: getattr(with_layers(model), REPLICATE)())
        vars(model).update(zip(_REPLACED_METHODS, methods, strict=True))
        try:
            yield
        finally:
            for name in _REPLACED_METHODS:
                del vars(model)[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        x: Any = args[0] if args else kwargs.get("x")
        others = [*args[1:], *(value for name, value in kwargs.items() if name != "x")]
        plain = partial(type(self._model).forward, self._model, *args, **kwargs)
        if any(value is not None for value in others) or not self._fits(x):
            return plain()
        try:
            ways: Ways = {"the plan": partial(self._checked_plan(x), x), MODEL: plain}
            task = Task("the operator", len(x), (x.shape, self._layers, self._masks is None))
            return self._job.timer.run(task, ways, lambda: ways)
        except UnplannedError as reason:
            self._refused, self._plan = True, None
            self._job.report(False, str(reason))
        return plain()

    def _present_queue(self) -> tuple[int, int]:
        """Plans reuse their memory, so all their work must come from one thread and one stream."""
        return threading.get_ident(), current_stream(self._stepper.device)

    def _fits(self, x: Any) -> Any:
        return (
            not self._refused
            and self._present_queue() == self._queue
            and type(x) is Tensor
            and (x.dtype, x.device, x.layout)
            == (torch.float32, self._stepper.device, torch.strided)
            and (x.ndim - 2, *x.shape[1:2]) == (self._model.n_dim, self._model.in_channels)
            and (self._plan is None or x.shape[1:] == self._plan[0])
            and x.numel()
            and is_plain_arithmetic()
        )

    def _checked_plan(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        if self._plan is None:
            row, stock = x[:1, None], replace(self._stepper, model=with_layers(self._model))
            with during(preparing), (self._masks or Masks()).interrupted():
                refuse_unknown(stock)
                fast, error = verified(stock, row.shape[1:], self._job)
                run = fast.model
                if fast.plan is not None:
                    rows = rows_within(None, Trial(fast, Batch(row)), 1)
                    run = partial(self._run, fast.plan, rows)
                self._plan = x.shape[1:], run, _Snapshot(self._model)
            self._job.report(True, f"the plan matched the operator within the model to {error:.1e}")
        elif has_global_hooks() or not self._plan[2].matches(self._model):
            raise UnplannedError("the model changed its operator during the call")
        return self._plan[1]

    def _run(self, plan: Plan, rows: int, x: Tensor) -> Tensor:
        """The plan takes about so many `rows` at once, whatever batch suits the code around it."""
        keys, draw = None, 0
        if plan.draws:
            assert self._masks is not None
            if (reserved := self._masks.reserve(plan.draws, len(x))) is None:
                raise UnplannedError("the operator has dropout, and its batch is not the model's")
            keys, draw = reserved[0].to(x.device), reserved[1]
        # A few rows left over join the last part, since each part reads all the weights.
        edges = [0, *range(rows, len(x) - rows // 2, rows), len(x)]
        parts = [
            plan.unroll(x[at, None], 1, None if keys is None else keys[at], draw=draw)[:, 0]
            for at in starmap(slice, pairwise(edges))
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]


class _Snapshot:
    """All that a model's layers hold, down to the values of its tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._parts = _parts_of(model)
        self._tensors = [part for part in self._parts if isinstance(part, Tensor)]
        self._values = [values.clone() for values in _to_compare(self._tensors)]

    def matches(self, model: nn.Module) -> bool:
        parts = _parts_of(model)
        same = len(parts) == len(self._parts) and all(map(is_, parts, self._parts))
        return same and all(map(are_equal, self._values, _to_compare(self._tensors)))


def _to_compare(tensors: list[Tensor]) -> list[Tensor]:
    """Each comparison waits for a GPU, so there all the values are joined into one tensor."""
    on_gpu = [tensor.resolve_conj() for tensor in tensors if tensor.is_cuda]
    lines = [(torch.view_as_real(t) if t.is_complex() else t).flatten() for t in on_gpu]
    joined = [torch.cat(lines)] if lines else []
    return joined + [tensor for tensor in tensors if not tensor.is_cuda]


def _parts_of(model: nn.Module) -> list[object]:
    """Each layer's forward pass and attributes. Its weights and hooks are in tables among those."""
    parts: list[object] = []
    for module in modules_of(model):
        parts.append(type(module).forward)
        for name, value in vars(module).items():
            if isinstance(value, dict):
                parts += value.values()
            elif module is not model or name not in _REPLACED_METHODS:
                parts += value if type(value) is list else [value]
    return parts
