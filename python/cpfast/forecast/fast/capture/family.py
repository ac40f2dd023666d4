"""The family of all models that make Fourier transforms, and when it pays to capture one."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from cpfast.forecast.fast.capture.chains import STEPS
from cpfast.forecast.fast.capture.graph import Kind
from cpfast.forecast.fast.capture.lowering import Lowering
from cpfast.forecast.fast.capture.mode import Capture
from cpfast.forecast.fast.job import Job
from cpfast.forecast.fast.plan import UnplannedError
from cpfast.forecast.fast.reading import has_fno, is_fno
from cpfast.forecast.fast.timing import MODEL, Task, outline
from cpfast.forecast.stepping import Model, Stepper
from cpfast.forecast.user_code import reached_from
from cpfast.kernels import backends
from cpfast.torch_private import is_compiled_function, modules_of

# With fewer grid points, summed over the rollouts, deferring a step's calls takes longer than the
# kernels save. The checks and the weights' layout are repaid by about eight such steps.
LEAST_STEP_POINTS = 2**13
LEAST_JOB_POINTS = 2**16
# A GPU gets through about this many times as many points while Python defers a step.
_GPU_FACTOR = 2**7


def plan_by_capture(stepper: Stepper, job: Job) -> Stepper:
    """Any model, of which the kernels take the spectral convolutions and the pointwise layers."""
    modules = modules_of(stepper.model)
    if stepper.dtype is not torch.float32:
        raise UnplannedError(f"the kernels are float32, but the model is {stepper.dtype}")
    if not backends.has_native(stepper.device):
        raise UnplannedError(f"cpfast has no kernels for this {stepper.device.type} device")
    if stepper.adapt is None and modules and all(map(_is_torchs_own, modules)):
        raise UnplannedError("the model is made of torch's layers, which make no Fourier transform")
    reached = reached_from(stepper.model, stepper.adapt)
    known = has_fno(reached)
    # On a CPU, neuraloperator's FNO keeps its fast path under any code, however short the job.
    alone = is_fno(stepper.model) and stepper.adapt is None and not job.has_static
    if stepper.device.type != "cpu":
        _refuse_short(job, _GPU_FACTOR)
    elif alone or not known:
        _refuse_short(job, 1)
    if any(map(is_compiled_function, reached)):
        raise UnplannedError("the model calls compiled code")

    def report(capture: Capture) -> None:
        job.report(capture.lowering.enabled, _reason(capture))

    job.report(False, "the model has not run")
    dropout = stepper.masks is not None
    lowering = Lowering(job.workspace, job.timer)
    capture = Capture(stepper.adapt, lowering, report, expected=known, dropout=dropout)
    if not job.timer.is_on:
        return replace(stepper, adapt=capture, lowering=lowering)
    layers = outline(*reached)

    def fastest(model: Model, x: Tensor, /, **static: Tensor) -> Tensor:
        ways = {
            "capture": partial(capture, model, x, **static),
            MODEL: partial(capture.as_it_is, model, x, **static),
        }
        compared = partial(capture.compared, model, x, **static) if lowering.enabled else None
        task = Task("a step", len(x), (x.shape, layers, dropout))
        return job.timer.run_in_turns(task, ways, compared)

    return replace(stepper, adapt=fastest, lowering=lowering)


def _is_torchs_own(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _refuse_short(job: Job, factor: int) -> None:
    points = math.prod(job.history.shape[3:])
    together = min(job.rollouts, job.batch_size or job.rollouts)
    if (
        together * points < factor * LEAST_STEP_POINTS
        or job.rollouts * job.steps * points < factor * LEAST_JOB_POINTS
    ):
        raise UnplannedError(
            f"the job is too short to repay capture (rollouts: {job.rollouts}, in a batch: "
            f"{together}, steps: {job.steps}, grid points: {points})"
        )


def _reason(capture: Capture) -> str:
    lowering, layouts = capture.lowering, capture.lowering.layouts
    refused = [f"a kernel differed from torch by {error:.1e}" for error in layouts.refused[:1]]
    if not lowering.enabled and layouts.declined:
        return "the spectral convolutions change too often to repay laying out their weights"
    if not lowering.enabled:
        return "; ".join(["capture found no spectral convolution that the kernels know", *refused])
    chains = sum(lowering.lowered[kind] for kind in STEPS)
    made = (
        f"captured {lowering.lowered[Kind.CONVOLUTION]} of {capture.inverses} spectral "
        f"convolutions and {chains} pointwise chains, which matched torch to {layouts.error:.1e}"
    )
    return "; ".join([made, *refused])
