"""A model with its calling convention."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, NoReturn, Self

import torch
from einops import EinopsError
from torch import Tensor, nn

from cpfast.errors import public
from cpfast.forecast import neuraloperator
from cpfast.forecast.conventions import keywords
from cpfast.forecast.conventions.exported import runnable
from cpfast.forecast.conventions.feedback import Channels, as_feedback, check_fed_back
from cpfast.forecast.conventions.foreign import Foreign, refuse_foreign_output, refuse_if_foreign
from cpfast.forecast.conventions.patterns import Pattern, space_names, suggest
from cpfast.forecast.float_types import Shell, narrowed_for, widened
from cpfast.torch_private import uncompiled_module

Function = Callable[..., Tensor]

_ONE_FRAME = Pattern("b c ...", ("b", "c", "..."), ("...",))


class Window(NamedTuple):
    """The frames that a rollout gives its model, and the channels fed back, if not all are."""

    time: int
    channels: int
    feedback: tuple[int, ...] | None = None


_window: ContextVar[Window | None] = ContextVar("cpfast_window", default=None)


@public
def wrap(
    model: Callable[..., Any],
    *,
    input: str | None = None,
    output: str | None = None,
    encode: Function | None = None,
    decode: Function | None = None,
    residual: bool = False,
    feedback: Channels | None = None,
    arrays: Literal["torch", "numpy", "jax"] = "torch",
    data_processor: Any = None,
) -> nn.Module:
    """Describe how `model` is called, so that every forecast function can run it.

    A step lays the history out as `input`, and then applies `encode`, the model and `decode`.
    An entry of `static=` or `forcing=` goes by keyword to each of those three that has a parameter
    of its name. All but the model itself works in float32, also if that is in half precision.

    In a pattern of axes, a `t` or `c` of length 1 may be left out.

    Args:
        model: A torch module, which may be scripted, frozen or exported, or a function.
        input: An einops pattern for the model's input. `b` is the batch, `t` time, `c` the channel,
            and other names are the space axes in their order. The default is `"b (t c) ..."`.
        output: The pattern of its output. With a `t` it may hold several frames, which are all fed
            back. The default is one frame, laid out like the input or else as `"b c ..."`.
        encode: Applied to the model's input, in the model's layout.
        decode: Applied to the model's output, in the model's layout.
        residual: Whether the decoded output is a change, to be added to the last input frame.
        feedback: The output channels that the model takes as input, in that order, such as
            `[0, 1]`. The others are diagnostics: they are in the result, and are never a residual.
        arrays: What the model takes and returns. `encode` and `decode` always get tensors. An
            Equinox module that takes one sample is mapped over the batch.
        data_processor: A neuraloperator data processor. It runs directly around the model.

    Returns:
        A module that holds `model` and shares its weights.

    Examples:
        >>> two_frames = torch.nn.Linear(3, 2)
        >>> model = cpfast.wrap(two_frames, input="b x y t", output="b x y t", residual=True)
        >>> cpfast.rollout(model, torch.zeros(4, 3, 1, 8, 6), steps=5).shape
        torch.Size([4, 5, 1, 8, 6])
    """
    model, optional = runnable(model), {"encode": encode, "decode": decode}
    for name, function in {"model": model, **optional}.items():
        if not callable(function) and not (function is None and name in optional):
            raise TypeError(
                f"{name} is a {type(function).__name__}. It must be a function or a torch module."
            )
    if not isinstance(residual, bool):
        raise TypeError(f"residual is {residual!r}. It must be True or False.")
    if data_processor is not None:
        neuraloperator.check_processor(data_processor)
    before = None if input is None else Pattern.parse(input, "input")
    after = None if output is None else Pattern.parse(output, "output")
    if before and after:
        after = after.following(before)
    if arrays not in ("torch", "numpy", "jax"):
        raise ValueError(f"arrays is {arrays!r}. It must be 'torch', 'numpy' or 'jax'.")
    model = model if arrays == "torch" else Foreign(model, arrays)
    wrapped = Wrapped(model, before, after, encode, decode, residual, data_processor)
    wrapped.feedback = as_feedback(feedback)
    return wrapped


@contextmanager
def window_of(window: Window | None) -> Iterator[None]:
    """Tell wrapped models what their input holds; `None` if it is steady."""
    token = _window.set(window)
    try:
        yield
    finally:
        _window.reset(token)


class Wrapped(Shell):
    """Maps `[batch, time * channel, *space]` to the next frame, or to `[batch, t, channel, ...]`.

    Outside a rollout it is a steady operator from `[batch, channel, *space]` to the same layout.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        input: Pattern | None,
        output: Pattern | None,
        encode: Function | None,
        decode: Function | None,
        residual: bool,
        data_processor: Any,
    ) -> None:
        super().__init__()
        # The processor's `train(False)` puts a model that it holds into training mode, so it leads.
        self.data_processor, self.model = data_processor, model
        self.input, self.output, self.residual = input, output, residual
        self.encode, self.decode = encode, decode
        self._for_encode, self._for_decode = (
            keywords.parameters(function)[1:] for function in (encode, decode)
        )
        self.register_state_dict_post_hook(neuraloperator.strip_metadata)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if isinstance(self.data_processor, nn.Module):
            self.data_processor.training = False  # Only then is its output in the data's units.
        return self

    def extra_repr(self) -> str:
        patterns = {"input": self.input, "output": self.output}
        given = [f"{name}={pattern.text!r}" for name, pattern in patterns.items() if pattern]
        options = {"residual": self.residual, "feedback": self.feedback}
        return ", ".join(given + [f"{name}={value}" for name, value in options.items() if value])

    def takes(self, name: str) -> bool:
        """Whether any part has a use for a static field of that name."""
        return self.codes_with(name) or takes(self.model, name)

    def codes_with(self, name: str) -> bool:
        """Whether any part but the model has."""
        return self.data_processor is not None or name in self._for_encode + self._for_decode

    def encoded(self, x: Tensor, static: Mapping[str, Any]) -> Any:
        return _coded(self.encode, x, _among(static, self._for_encode))

    def decoded(self, out: Any, static: Mapping[str, Any]) -> Any:
        return _coded(self.decode, out, _among(static, self._for_decode))

    def forward(self, x: Tensor, /, **static: Any) -> Any:
        window = _window.get()
        time, channels, feedback = window or Window(1, x.shape[1])
        feedback = self.feedback or feedback
        frame = (len(x), channels, *x.shape[2:])
        # A copy, because the model may overwrite its input.
        last = x[:, (time - 1) * channels : time * channels].clone() if self.residual else None
        out, *state = self._call(self.encoded(self._laid_out(x, window), static), static)
        out = self.decoded(out, static)
        if not isinstance(out, Tensor):
            refuse_foreign_output(out)
            raise TypeError(
                f"the wrapped model returned a {type(out).__name__}. Pick the tensor out with "
                "decode=, as in decode=lambda out: out[0], or pass state= if it returns one."
            )
        if window is None and last is None:
            out = self._steady(out, frame)
        else:
            out = _with_residual(self._frames(out, frame, feedback), last, feedback).squeeze(1)
        return (out, *state) if state else out

    def _laid_out(self, x: Tensor, window: Window | None) -> Tensor:
        if self.input is None:
            return x
        time = window[0] if window else 1 if "c" in self.input.names else x.shape[1]
        if window and x.shape[1] != time * window[1]:
            raise ValueError(
                f"wrap's input has {x.shape[1]} channels, but the history has {time} frames of "
                f"{window[1]}. Append other fields with encode=, and not with adapt=."
            )
        frames = x.unflatten(1, (time, -1))
        try:
            return self.input.from_frames(frames).contiguous()
        except EinopsError:
            example = " ".join(["b", *space_names(x.ndim - 2), "(t c)"])
            raise ValueError(
                f"wrap's input={self.input.text!r} does not fit [b, t, c, *space] = "
                f"{tuple(frames.shape)}. It must name each space axis, and t and c unless their "
                f"length is 1, as {example!r} does."
            ) from None

    def _call(self, x: Tensor, static: Mapping[str, Any]) -> tuple[Any, ...]:
        """The output, followed by the next state if there is one."""
        if self.data_processor is not None:
            # Processors expect a truth, which they leave alone in eval mode.
            sample = {"y": torch.zeros_like(x[:, :1]), **static, "x": x}
            sample = self.data_processor.preprocess(sample)
            # The processor may work on another device than the model.
            fields = {
                name: value.to(x.device) if isinstance(value, Tensor) else value
                for name, value in fields_for(self.model, sample).items()
            }
            out, *state = self._model(sample["x"].to(x.device), fields)
            if isinstance(out, Tensor):
                out = out.to(sample["x"].device)
            out = self.data_processor.postprocess(out, sample)[0]
            return out.to(x.device) if isinstance(out, Tensor) else out, *state
        if unused := [name for name in static if not self.takes(name)]:
            _refuse_unused(unused[0], "neither the wrapped model, encode nor decode takes")
        coded = self._for_encode + self._for_decode
        named = keywords.parameters(self.model) if static else []
        return self._model(x, {k: v for k, v in static.items() if k in named or k not in coded})

    def _model(self, x: Tensor, fields: Mapping[str, object]) -> tuple[Any, ...]:
        given = narrowed_for(self.model, (x, fields))
        try:
            out = keywords.call(self.model, given[0], **given[1])
        except Exception as error:
            refuse_if_foreign(self.model, error)
            laid_out = self.input.text if self.input else "b (t c) ..."
            error.add_note(f"with wrap's input={laid_out!r} the model got shape {tuple(x.shape)}.")
            raise
        if "state" in fields and isinstance(out, tuple | list) and len(out) == 2:
            return widened(out[0]), out[1]
        return (widened(out),)

    def _frames(self, out: Tensor, frame: tuple[int, ...], feedback: object) -> Tensor:
        if feedback and self.output and self.output.merges_time_and_channel:
            raise ValueError(
                f"wrap's output={self.output.text!r} merges t and c, and with feedback= the number "
                "of channels is not known. Leave t out, or split that axis with decode=."
            )
        for pattern in [self.output] if self.output else filter(None, [self.input, _ONE_FRAME]):
            frames = pattern.to_next_frames(out, frame, any_channels=bool(feedback))
            if frames is not None and (self.output or frames.shape[1] == 1):
                return frames
        fitting = suggest(out.shape, frame, self.input.space if self.input else ())
        raise ValueError(
            f"the wrapped model returned shape {tuple(out.shape)}, which "
            + (f"output={self.output.text!r}" if self.output else "the default output")
            + f" does not read as frames of [b, c, *space] = {frame}. "
            + (f"Try output={fitting!r}." if fitting else "Reshape or crop it with decode=.")
            + (
                ""
                if feedback
                else " If some channels are not fed back, name the others as feedback=."
            )
        )

    def _steady(self, out: Tensor, frame: tuple[int, ...]) -> Tensor:
        if (pattern := self.output or self.input) is None:
            return out
        try:
            sizes = {"t": 1} if "c" in pattern.names else {}
            return pattern.to_frames(out, sizes, frame[2:]).flatten(1, 2)
        except EinopsError:
            raise ValueError(
                f"the wrapped model returned shape {tuple(out.shape)}, which does not fit "
                f"{pattern.text!r}. Pass output= with a name for each of its {out.ndim} axes."
            ) from None


def takes(model: object, name: str) -> bool:
    """Whether a model, wrapped or not, has a use for a keyword."""
    model = uncompiled_module(model) if isinstance(model, nn.Module) else model
    if isinstance(model, Wrapped):
        return model.takes(name)
    return takes(model.model, name) if isinstance(model, Shell) else keywords.takes(model, name)


def check_takes(model: object, names: Iterable[str], called: str = "model") -> None:
    """Refuse inputs that a model would not take, or like neuraloperator's would ignore."""
    if keywords.parameters(model) and (unused := [n for n in names if not takes(model, n)]):
        _refuse_unused(unused[0], f"{called} does not take")


def _refuse_unused(name: str, who: str) -> NoReturn:
    """`who` starts the sentence which says that there is no parameter of that name."""
    if name == "state":
        raise TypeError(f"{who} 'state'. It must be a keyword of the model's forward pass.")
    raise TypeError(
        f"{who} {name!r}. To append it to the channels, use "
        f"wrap(model, encode=lambda x, {name}: torch.cat([x, {name}], dim=1))."
    )


def fields_for(model: object, sample: Mapping[str, Any]) -> dict[str, Any]:
    """What a model takes from one of neuraloperator's dict batches, beside `x`. Never the truth."""
    return {k: v for k, v in sample.items() if k not in ("x", "y") and takes(model, k)}


def _among(static: Mapping[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    return {name: static[name] for name in names if name in static}


def _coded(function: Function | None, values: Any, fields: Mapping[str, Tensor]) -> Any:
    if function is None:
        return values
    # A normaliser's buffers may be in half precision, but only layers need their input to be.
    if isinstance(function, nn.Module) and next(function.parameters(), None) is not None:
        values, fields = narrowed_for(function, (values, fields))
    return widened(function(values, **fields))


def _with_residual(frames: Tensor, last: Tensor | None, feedback: tuple[int, ...] | None) -> Tensor:
    if last is None:
        return frames
    if feedback is None:
        return last[:, None] + frames
    check_fed_back(feedback, frames.shape[2])
    start = last.new_zeros(len(last), frames.shape[2], *last.shape[2:])
    start[:, feedback] = last
    return start[:, None] + frames
