"""A model with its calling convention."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from einops import EinopsError
from torch import Tensor, nn

from cpfast.errors import public
from cpfast.forecast import neuraloperator
from cpfast.forecast.conventions import keywords
from cpfast.forecast.conventions.patterns import Pattern, space_names, suggest

Function = Callable[..., Tensor]

_ONE_FRAME = Pattern("b c ...", ("b", "c", "..."), ("...",))
_window: ContextVar[tuple[int, int] | None] = ContextVar("cpfast_window", default=None)


@public
def wrap(
    model: Callable[..., Any],
    *,
    input: str | None = None,
    output: str | None = None,
    encode: Function | None = None,
    decode: Function | None = None,
    residual: bool = False,
    data_processor: Any = None,
) -> nn.Module:
    """Describe how `model` is called, so that every forecast function can run it.

    A step lays the history out as `input`, and then applies `encode`, the model and `decode`.
    An entry of `static=` goes by keyword to each of those three that has a parameter of its name.

    Args:
        model: A torch module or a function.
        input: An einops pattern for the model's input. `b` is the batch, `t` time, `c` the channel,
            and other names are the space axes in their order. The default is `"b (t c) ..."`.
        output: The pattern of its output. With a `t` it may hold several frames, which are all fed
            back. The default is one frame, laid out like the input or else as `"b c ..."`.
        encode: Applied to the model's input, in the model's layout.
        decode: Applied to the model's output, in the model's layout.
        residual: Whether the decoded output is a change, to be added to the last input frame.
        data_processor: A neuraloperator data processor. It runs directly around the model.

    Returns:
        A module that holds `model` and shares its weights.

    Examples:
        >>> two_frames = torch.nn.Linear(3, 2)
        >>> model = cpfast.wrap(two_frames, input="b x y t", output="b x y t", residual=True)
        >>> cpfast.rollout(model, torch.zeros(4, 3, 1, 8, 6), steps=5).shape
        torch.Size([4, 5, 1, 8, 6])
    """
    optional = {"encode": encode, "decode": decode}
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
    return Wrapped(model, before, after, encode, decode, residual, data_processor)


@contextmanager
def window_of(sizes: tuple[int, int] | None) -> Iterator[None]:
    """Tell wrapped models how many frames and channels their input has; `None` if it is steady."""
    token = _window.set(sizes)
    try:
        yield
    finally:
        _window.reset(token)


class Wrapped(nn.Module):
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
        return ", ".join([*given, "residual=True"] if self.residual else given)

    def takes(self, name: str) -> bool:
        """Whether any part has a use for a static field of that name."""
        return (
            self.data_processor is not None
            or name in self._for_encode + self._for_decode
            or takes(self.model, name)
        )

    def forward(self, x: Tensor, /, **static: Tensor) -> Tensor:
        window = _window.get()
        time, channels = window or (1, x.shape[1])
        frame = (len(x), channels, *x.shape[2:])
        # A copy, because the model may overwrite its input.
        last = x[:, (time - 1) * channels : time * channels].clone() if self.residual else None
        own = self._laid_out(x, window)
        if self.encode is not None:
            own = self.encode(own, **_among(static, self._for_encode))
        out = self._call(own, static)
        if self.decode is not None:
            out = self.decode(out, **_among(static, self._for_decode))
        if not isinstance(out, Tensor):
            raise TypeError(
                f"the wrapped model returned a {type(out).__name__}. Pick the tensor out with "
                "decode=, as in decode=lambda out: out[0]."
            )
        if window is None and last is None:
            return self._steady(out, frame)
        frames = self._frames(out, frame)
        if last is not None:
            frames = last[:, None] + frames
        return frames.squeeze(1)

    def _laid_out(self, x: Tensor, window: tuple[int, int] | None) -> Tensor:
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

    def _call(self, x: Tensor, static: Mapping[str, Tensor]) -> Any:
        if self.data_processor is not None:
            # Processors expect a truth, which they leave alone in eval mode.
            sample = {"y": torch.zeros_like(x[:, :1]), **static, "x": x}
            sample = self.data_processor.preprocess(sample)
            # The processor may work on another device than the model.
            fields = {
                name: value.to(x.device) if isinstance(value, Tensor) else value
                for name, value in fields_for(self.model, sample).items()
            }
            out = self._model(sample["x"].to(x.device), fields)
            if isinstance(out, Tensor):
                out = out.to(sample["x"].device)
            out = self.data_processor.postprocess(out, sample)[0]
            return out.to(x.device) if isinstance(out, Tensor) else out
        if unused := [name for name in static if not self.takes(name)]:
            raise TypeError(
                f"neither the wrapped model, encode nor decode takes static[{unused[0]!r}]. To "
                f"append it to the channels, pass encode=lambda x, {unused[0]}: "
                f"torch.cat([x, {unused[0]}], dim=1)."
            )
        coded = self._for_encode + self._for_decode
        named = keywords.parameters(self.model) if static else []
        return self._model(x, {k: v for k, v in static.items() if k in named or k not in coded})

    def _model(self, x: Tensor, fields: Mapping[str, object]) -> Any:
        try:
            return keywords.call(self.model, x, **fields)
        except RuntimeError as error:
            laid_out = self.input.text if self.input else "b (t c) ..."
            error.add_note(f"with wrap's input={laid_out!r} the model got shape {tuple(x.shape)}.")
            raise

    def _frames(self, out: Tensor, frame: tuple[int, ...]) -> Tensor:
        for pattern in [self.output] if self.output else filter(None, [self.input, _ONE_FRAME]):
            frames = pattern.to_next_frames(out, frame)
            if frames is not None and (self.output or frames.shape[1] == 1):
                return frames
        fitting = suggest(out.shape, frame, self.input.space if self.input else ())
        raise ValueError(
            f"the wrapped model returned shape {tuple(out.shape)}, which "
            + (f"output={self.output.text!r}" if self.output else "the default output")
            + f" does not read as frames of [b, c, *space] = {frame}. "
            + (f"Try output={fitting!r}." if fitting else "Reshape or crop it with decode=.")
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
    return model.takes(name) if isinstance(model, Wrapped) else keywords.takes(model, name)


def fields_for(model: object, sample: Mapping[str, Any]) -> dict[str, Any]:
    """What a model takes from one of neuraloperator's dict batches, beside `x`. Never the truth."""
    return {k: v for k, v in sample.items() if k not in ("x", "y") and takes(model, k)}


def _among(static: Mapping[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    return {name: static[name] for name in names if name in static}
