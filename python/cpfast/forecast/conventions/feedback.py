"""Models that predict more channels than they take: the others are diagnostics."""

from collections.abc import Iterable

from torch import Tensor

from cpfast.arguments import as_count
from cpfast.forecast.float_types import Shell
from cpfast.torch_private import modules_of

Channels = Iterable[int] | slice


def as_feedback(channels: Channels | None) -> tuple[int, ...] | None:
    """Return the option `feedback` as different channels, counted from 0."""
    if channels is None:
        return None
    listed: object = channels
    if isinstance(channels, slice) and channels.stop is not None and channels.stop > 0:
        listed = range(channels.start or 0, channels.stop, channels.step or 1)
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    if not isinstance(listed, Iterable) or isinstance(listed, str):
        raise TypeError(
            f"feedback is {channels!r}. List the output channels that are fed back, as in [0, 1]."
        )
    found = tuple(as_count(channel, "a channel of feedback", least=0) for channel in listed)
    if not found or len(set(found)) < len(found):
        raise ValueError(f"feedback is {list(found)}. It must name a channel or more, each once.")
    return found


def feedback_of(model: object, given: Channels | None = None) -> tuple[int, ...] | None:
    """The channels that are fed back, as a call has `given` them or as the model says."""
    shells = (module for module in modules_of(model) if isinstance(module, Shell))
    own = next((shell.feedback for shell in shells if shell.feedback), None)
    feedback = as_feedback(given)
    if own and feedback and own != feedback:
        raise ValueError(
            f"feedback is {list(feedback)}, but the model feeds back {list(own)}. Leave it out."
        )
    return own or feedback


def fed_back_from(history: Tensor, feedback: tuple[int, ...] | None) -> Tensor:
    """The model's input, from a history that holds just that or all of the output's channels."""
    if feedback is None or history.shape[2] == len(feedback):
        return history
    if history.shape[2] <= max(feedback):
        raise ValueError(
            f"the history has {history.shape[2]} channels, but feedback is {list(feedback)}. It "
            f"must have those {len(feedback)}, or all that the model predicts."
        )
    return history[:, :, feedback]


def check_fed_back(feedback: tuple[int, ...] | None, channels: int) -> None:
    """Refuse an output of so many channels, if `feedback` does not suit it."""
    if feedback is not None and max(feedback) >= channels:
        raise ValueError(
            f"feedback is {list(feedback)}, but there are only {channels} channels to predict. "
            "They count from 0."
        )
    if feedback is not None and len(feedback) == channels and [*feedback] != sorted(feedback):
        raise ValueError(
            f"feedback is {list(feedback)}, which is every channel in another order, so a history "
            "could be in either order. Leave it out, and reorder them with wrap(model, decode=...)."
        )
