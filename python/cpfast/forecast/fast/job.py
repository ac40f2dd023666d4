"""What a model family is told about a call."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from cpfast.forecast.fast.timing import Timer
from cpfast.kernels.layout import Workspace


@dataclass(frozen=True)
class Job:
    history: Tensor
    """[samples, time, channel, *space]"""
    steps: int
    rollouts: int
    """How many each model makes: the samples, times the members that share the model."""
    batch_size: int | None
    has_static: bool
    workspace: Workspace
    report: Callable[[bool, str], None] = lambda fast, reason: None
    """Sets the model's entry in `record_paths`. It may be called again as the model runs."""
    timer: Timer = field(default_factory=Timer)
