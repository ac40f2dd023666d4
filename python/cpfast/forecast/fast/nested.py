"""The family of models that hold neuraloperator's: their own code runs, and calls a plan."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import pairwise, starmap
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from cpfast.forecast.fast.job import Job
from cpfast.forecast.fast.known import (
    allows_trials,
    is_known,
    planned,
    refuse_unknown,
    unwrapped,
    verified,
)
from cpfast.forecast.fast.phases import during, preparing
from cpfast.forecast.fast.plan import Plan, UnplannedError
from cpfast.forecast.fast.timing import MODEL, Task, Ways, outline
from cpfast.forecast.masks import Masks
from cpfast.forecast.memory import rows_within
from cpfast.forecast.stepping import Batch, Stepper
from cpfast.forecast.user_code import is_stock, names_in, reached_from
from cpfast.torch_private import (
    REPLICATE,
    current_stream,
    hooks_of,
    is_compiled_function,
    is_plain_arithmetic,
    modules_of,
    tensors_of,
    version_of,
    with_layers,
)

# Writing through these leaves a tensor's version as it was. Capture sees such writes.
_UNCOUNTED_WRITES = {"data", "numpy"}
_REPLACED_METHODS = ("forward", "__getstate__", REPLICATE)
# What a layer assigns to itself, and what `_forward_replaced` assigns.
_PASSING_ATTRIBUTES = {"_grid", "_res", *_REPLACED_METHODS}


def plan_nested(stepper: Stepper, job: Job) -> Stepper | None:
    """Any module with FNOs, TFNOs or UNOs among its layers, and any such model under `adapt`."""
    inner = [*filter(is_known, modules_of(stepper.model))]
    # With no code around it, `plan_known` has refused it already.
    if not inner or (is_known(unwrapped(stepper.model)) and stepper.adapt is None):
        return None
    if any(map(_may_hide_changes, reached_from(stepper.model, stepper.adapt))):
        return None
    if any(weight.is_inference() for weight in tensors_of(modules_of(*inner))):
        return None
    layers = [_Planned(replace(stepper, model=fno, adapt=None, steady=True), job) for fno in inner]

    def call(model: Callable[..., Tensor], /, *args: Any, **static: Any) -> Tensor:
        with ExitStack() as undo:
            for module, layer in zip(inner, layers, strict=True):
                undo.enter_context(_forward_replaced(module, layer))
            if stepper.adapt is None:
                return model(*args, **static)
            return stepper.adapt(model, *args, **static)

    job.report(
        False, "the model has not called its operator on a float32 field alone, in this thread"
    )
    return replace(stepper, adapt=call)


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    """Copies, pickles and DataParallel's replicas keep the forward pass of their class.

    They have weights of their own, which `forward` knows nothing of.
    """

    def state() -> dict[str, Any]:
        whole = type(module).__getstate__(module)
        return {name: value for name, value in whole.items() if name not in _REPLACED_METHODS}

    def replica() -> nn.Module:
        return getattr(with_layers(module), REPLICATE)()

    vars(module).update(zip(_REPLACED_METHODS, (forward, state, replica), strict=True))
    try:
        yield
    finally:
        for name in _REPLACED_METHODS:
            del vars(module)[name]


def _may_hide_changes(code: object) -> bool:
    if not isinstance(code, FunctionType):
        return False
    if is_compiled_function(code):
        return True
    return not is_stock(code) and not _UNCOUNTED_WRITES.isdisjoint(names_in(code.__code__))


class _Planned:
    """An operator's forward pass, with a plan for each grid. What none covers goes to its own."""

    def __init__(self, stepper: Stepper, job: Job) -> None:
        self._stepper, self._job = stepper, job
        self._model = cast(Any, stepper.model)
        update_wrapper(self, self._model.forward)  # `wrap` reads which keywords it takes.
        self._plans: dict[torch.Size, Callable[[Tensor], Tensor]] = {}
        self._refused, self._queue = False, self._present_queue()
        timed = job.timer.is_on and allows_trials(self._model)
        self._layers = outline(self._model) if timed else None
        refuse_unknown(stepper)
        # A reading for a tiny grid refuses unknown layers now, while capture can still take them.
        tiny = torch.zeros(0, 1, *[2] * self._model.n_dim, device=stepper.device)
        planned(stepper, tiny.float(), job)
        self._parts = _parts_of(self._model)
        self._stamps = _stamps_of(self._parts)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        x: Any = args[0] if args else kwargs.get("x")
        others = [*args[1:], *(value for name, value in kwargs.items() if name != "x")]
        if torch.is_grad_enabled():  # A fused optimiser's step leaves the versions as they were.
            self._stamps = []
        if all(value is None for value in others) and self._fits(x):
            try:
                return self._fastest(x)
            except UnplannedError as reason:
                self._refused = True
                self._job.report(False, str(reason))
        return type(self._model).forward(self._model, *args, **kwargs)

    def _fastest(self, x: Tensor) -> Tensor:
        if self._layers is None:
            return self._plan_for(x)(x)
        ways: Ways = {
            "the plan": lambda: self._plan_for(x)(x),
            MODEL: partial(type(self._model).forward, self._model, x),
        }
        task = Task("the operator", len(x), (x.shape, self._layers, self._stepper.masks is None))
        return self._job.timer.run(task, ways, lambda: ways)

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
            and x.numel()
            and is_plain_arithmetic()
        )

    def _plan_for(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        if _stamps_of(_parts_of(self._model)) != self._stamps:
            raise UnplannedError(
                "the model changed its operator during the call, or took gradients"
            )
        if x.shape[1:] not in self._plans:
            masks, row = self._stepper.masks or Masks(), x[:1, None]
            stock = replace(self._stepper, model=with_layers(self._model))
            with during(preparing), masks.interrupted():
                fast, error = verified(stock, row.shape[1:], self._job)
            if fast.plan is None:
                self._plans[x.shape[1:]] = fast.model
            else:
                rows = rows_within(None, fast, Batch(row), 1)
                self._plans[x.shape[1:]] = partial(self._run, fast.plan, rows)
            self._job.report(True, f"the plan matched the operator within the model to {error:.1e}")
        return self._plans[x.shape[1:]]

    def _run(self, plan: Plan, rows: int, x: Tensor) -> Tensor:
        """The plan takes about so many `rows` at once, whatever batch suits the code around it."""
        keys, draw = None, 0
        if plan.draws:
            assert self._stepper.masks is not None
            if (reserved := self._stepper.masks.reserve(plan.draws, len(x))) is None:
                raise UnplannedError("the operator has dropout, and its batch is not the model's")
            keys, draw = reserved[0].to(x.device), reserved[1]
        # A few rows left over join the last part, since each part reads all the weights.
        edges = [0, *range(rows, len(x) - rows // 2, rows), len(x)]
        parts = [
            plan.unroll(x[at, None], 1, None if keys is None else keys[at], draw=draw)[:, 0]
            for at in starmap(slice, pairwise(edges))
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]


def _parts_of(model: nn.Module) -> list[object]:
    """The layers, attributes, hooks and weights."""
    modules = modules_of(model)
    parts: list[object] = [*modules, *tensors_of(modules)]
    for module in modules:
        parts += [value for name, value in vars(module).items() if name not in _PASSING_ATTRIBUTES]
        parts += hooks_of(module)
    return parts


def _stamps_of(parts: list[object]) -> list[object]:
    """They differ after any change to a model, so long as its earlier `parts` are kept."""
    return [
        (id(part), part.data_ptr(), version_of(part)) if type(part) is nn.Parameter else id(part)
        for part in parts
    ]
