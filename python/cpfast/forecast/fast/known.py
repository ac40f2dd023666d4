"""The families whose layers are read one by one, and the check of a whole step of their plans."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn

from cpfast.forecast import neuraloperator
from cpfast.forecast.fast.job import Job
from cpfast.forecast.fast.plan import UnplannedError
from cpfast.forecast.fast.precision import TOLERANCE, ExactProducts, noise
from cpfast.forecast.fast.reading import is_fno, read_fno
from cpfast.forecast.fast.spectra import InverseWatch
from cpfast.forecast.fast.timing import MODEL, Task, Timer, Ways, outline
from cpfast.forecast.fast.uno_twin import fuse_uno, is_uno
from cpfast.forecast.model_state import weights
from cpfast.forecast.normalised import Normalised
from cpfast.forecast.stepping import Batch, Model, Stepper
from cpfast.torch_private import has_global_hooks, hooks_of, modules_of, tensors_of, with_layers

_TRUSTED = {"builtins", "collections", "cpfast", "neuralop", "numpy", "tltorch", "torch"}


def plan_known(stepper: Stepper, job: Job) -> Stepper | None:
    """neuraloperator's FNO, TFNO or UNO, with no code around it that could change it."""
    outer, history = stepper.model, job.history
    wrapper = outer if type(outer) is Normalised else None
    model = unwrapped(outer)
    if not is_known(model) or stepper.adapt is not None or job.has_static:
        return None
    if wrapper is not None and wrapper.mean.shape != (history.shape[2], *[1] * (history.ndim - 3)):
        raise UnplannedError("the history's axes are not those that the model was trained on")
    refuse_unknown(stepper)
    fast, error = verified(replace(stepper, model=model), history.shape[1:], job)
    job.report(True, f"the plan matched the model's forward pass to {error:.1e}")
    if job.timer.is_on:
        watched = replace(stepper, adapt=InverseWatch(None))
        fastest = partial(_unroll_fastest, job.timer, outline(outer), watched)
        stepper = replace(stepper, unroll_fastest=fastest)
    if fast.plan is not None:
        return replace(stepper, plan=replace(fast.plan, normalised=wrapper))
    assert isinstance(fast.model, nn.Module)
    twin = fast.model if wrapper is None else with_layers(wrapper, model=fast.model)
    return replace(stepper, model=twin)


def _unroll_fastest(
    timer: Timer, layers: Hashable, plain: Stepper, fast: Stepper, batch: Batch, steps: int
) -> Tensor:
    rows, shape = batch.copies * len(batch.history), batch.history.shape[1:]
    steppers = {"the plan": fast, MODEL: plain}

    def trials() -> Ways:
        probe = _probe(rows, shape, fast.device)
        return {n: partial(replace(s, adapt=None).unroll, probe, 1) for n, s in steppers.items()}

    ways = {name: partial(way.unroll, batch, steps) for name, way in steppers.items()}
    return timer.run(Task("a step", rows, (shape, layers, fast.masks is None)), ways, trials)


def is_known(model: object) -> bool:
    """Whether there is a plan for the model's very class."""
    return is_fno(model) or is_uno(model)


def unwrapped(model: Model) -> Model:
    """The model within a snapshot's normalisation, which a plan makes itself, or else `model`."""
    return model.model if type(model) is Normalised else model


def _rates(stepper: Stepper) -> dict[nn.Module, float]:
    return stepper.masks.rates if stepper.masks else {}


def planned(stepper: Stepper, window: Tensor, job: Job) -> Stepper:
    """The fast stepper of a known model, for inputs like `window`. It has not been checked."""
    try:
        if is_uno(stepper.model):
            twin = fuse_uno(stepper.model, stepper.device, _rates(stepper), job.timer)
            return replace(stepper, model=twin)
        plan = read_fno(stepper.model, window, _rates(stepper), job.timer)
    except AttributeError as gap:
        raise UnplannedError(f"the model is not built as in neuraloperator 2 ({gap})") from gap
    return replace(stepper, plan=replace(plan, workspace=job.workspace))


def refuse_unknown(stepper: Stepper) -> None:
    """Refuse a model that is not neuraloperator 2's as it came, with plain float32 weights."""
    if not (version := neuraloperator.version()).startswith("2."):
        raise UnplannedError(f"the plan knows neuraloperator 2, but this is version {version}")
    modules = modules_of(stepper.model)
    _refuse_changes(modules, set(_rates(stepper)))
    _refuse_types(modules, stepper.device)
    if any(map(is_uno, modules)):  # Its twin keeps the layers that it does not know.
        _refuse_users_code(modules)


def verified(stepper: Stepper, shape: torch.Size, job: Job) -> tuple[Stepper, float]:
    """The planned stepper and its error, if a step from one history of `shape` is the model's."""
    probe = _probe(1, shape, stepper.device)
    with ExactProducts() if stepper.device.type == "cuda" else nullcontext():
        expected = stepper.unroll(probe, 1)  # A model that cannot run raises here.
        fast = planned(stepper, probe.history.flatten(1, 2), job)
        if fast.plan is not None and stepper.steady:
            fast = replace(fast, plan=replace(fast.plan, outputs=expected.shape[2]))
        error = float((fast.unroll(probe, 1) - expected).norm() / expected.norm())
    if not error <= TOLERANCE:
        raise UnplannedError(f"the plan differed from the model's forward pass by {error:.1e}")
    return fast, error


def _probe(rows: int, shape: torch.Size, device: torch.device) -> Batch:
    keys = torch.zeros(rows, dtype=torch.int64, device="cpu")
    return Batch(noise(shape, device).expand(rows, *shape), keys=keys.to(device))


def _refuse_changes(modules: list[nn.Module], keyed: set[nn.Module]) -> None:
    """Refuse what a check on one input could miss: code that the plan would never call."""
    if has_global_hooks():
        raise UnplannedError("a global forward hook is registered")
    names: dict[type, set[str]] = {}
    for module in modules:
        if hooks_of(module):
            raise UnplannedError(f"{_name(module, modules[0])} has a forward hook")
        if (kind := type(module)) not in names:
            if _is_patched(kind):
                raise UnplannedError(f"the class {kind.__name__} has a replaced forward")
            names[kind] = set().union(*map(vars, kind.__mro__))
        for attribute in sorted(names[kind].intersection(vars(module))):
            if callable(getattr(kind, attribute, None)) and module not in keyed:
                raise UnplannedError(f"{_name(module, modules[0])} has its own {attribute}")


def _refuse_users_code(modules: list[nn.Module]) -> None:
    for module in modules:
        for part in (module, *(value for name, value in vars(module).items() if name != "forward")):
            code = part if isinstance(part, FunctionType | MethodType | type) else type(part)
            if str(code.__module__).partition(".")[0] not in _TRUSTED:
                raise UnplannedError(f"{_name(module, modules[0])} runs {code.__name__}")


def _name(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, part in model.named_modules() if part is module) or "the model"


def _is_patched(kind: type[nn.Module]) -> bool:
    """Whether `forward` was written outside the packages of the class and its bases."""
    # functools.wraps copies a function's __module__, but not its globals.
    source = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return all(base.__module__.split()[0] != source.split()[0] for base in kind.__mro__)


def _refuse_types(modules: list[nn.Module], device: torch.device) -> None:
    for value in tensors_of(modules):
        single = value.dtype in (torch.float32, torch.complex64)
        if not single or type(value) not in (Tensor, nn.Parameter) or value.device != device:
            name = next(name for name, part in weights(modules[0]).items() if part is value)
            raise UnplannedError(
                f"{name} is not a plain tensor on {device}"
                if single
                else f"the plan is float32, but {name} is {value.dtype}"
            )
