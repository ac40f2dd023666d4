"""Keyed masks in a model's own dropout layers and calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from cpfast.forecast.row_draws import RowAxes
from cpfast.kernels.operations.dropout import dropout, split

# The number of space axes that each kind of layer drops together.
_WHOLE_AXES: dict[type, int] = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}
_FUNCTIONS: dict[object, int] = {
    functional.dropout: 0, functional.dropout1d: 1, functional.dropout2d: 2,
    functional.dropout3d: 3, torch.dropout: 0, torch.dropout_: 0,
    torch.ops.aten.dropout.default: 0,
}  # fmt: skip
_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def first_draw(step: int) -> int:
    """The number of a step's first use of dropout. The others follow in the order of the calls."""
    return step << 32


def member_keys(seed: np.random.SeedSequence, samples: range, members: range) -> Tensor:
    """A key for each rollout, [members * samples], that depends on nothing else."""
    root = torch.from_numpy(seed.generate_state(1, np.uint64).view(np.int64))
    of_samples = split(root, torch.arange(samples.start, samples.stop, device="cpu"))
    numbers = torch.arange(members.start, members.stop, device="cpu")
    return split(of_samples, numbers[:, None]).flatten()


class Masks:
    """Draws the masks of the layers that it takes over from each row's key."""

    def __init__(self) -> None:
        self.rates: dict[nn.Module, float] = {}
        self.complete = True
        """Whether no layer is left that draws from torch's generator."""
        self.calls: DropoutCalls | None = None
        """Serves the model's own calls of `functional.dropout`, while it takes a step."""
        self.axes = RowAxes()
        self._keys: Tensor | None = None
        self._draw = 0

    def take_over(self, layer: nn.Module, undo: ExitStack) -> None:
        """Replace the forward pass of a layer that is switched on, if it is of a known kind."""
        if type(layer) not in _WHOLE_AXES or "forward" in vars(layer):
            self.complete = False
            return
        assert isinstance(layer.p, float | int)
        self.rates[layer] = float(layer.p)
        layer.forward = partial(self.drop, rate=float(layer.p), whole=_WHOLE_AXES[type(layer)])
        undo.callback(delattr, layer, "forward")

    def start(self, keys: Tensor | None, step: int) -> None:
        """Announce a call of the model, with a key for each of its rows."""
        self._keys, self._draw = keys, first_draw(step)
        if self.calls is not None:
            self.calls.attentions = 0

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """Let the block make calls of its own, after which the model's call goes on."""
        state = self._keys, self._draw, self.axes
        self.axes = RowAxes()
        try:
            yield
        finally:
            self._keys, self._draw, self.axes = state

    def reserve(self, draws: int, rows: int) -> tuple[Tensor, int] | None:
        """The keys and the first of `draws` uses of dropout, if there is a key for each row."""
        if self._keys is None:  # A trial step, whose values do not matter.
            return torch.zeros(rows, dtype=torch.int64, device="cpu"), 0
        if len(self._keys) != rows:
            return None
        self._draw += draws
        return self._keys, self._draw - draws

    def drop(self, input: Tensor, *, rate: float, whole: int = 0) -> Tensor:
        """Dropout, whose mask is shared along the last `whole` axes."""
        if self._keys is None or input.numel() == 0:
            return input
        if whole:
            # Like torch, Dropout2d takes the first two axes of any input as batch and channel.
            leading = 2 if whole == 2 or input.ndim == whole + 2 else 1
            shape = input.shape[:leading] + (1,) * (input.ndim - leading)
            return input * self.drop(input.real.new_ones(shape), rate=rate)
        keys, draw = self._keys.to(input.device), self._draw
        self._draw += 1
        axis = self.axes.axis_of(draw, input.shape, len(keys))
        if not axis:
            return keyed_dropout(input, keys if axis == 0 else keys[:1], draw, rate)
        by_row = input.unflatten(axis, (len(keys), -1)).movedim(axis, 0)
        return (
            keyed_dropout(by_row, keys, draw, rate)
            .movedim(0, axis)
            .reshape(input.shape)
            .contiguous()
        )


def keyed_dropout(values: Tensor, keys: Tensor, draw: int, rate: float) -> Tensor:
    """Dropout with a key for each row. A torch function mode sees it as one call."""
    if has_torch_function((values,)):
        return handle_torch_function(keyed_dropout, (values,), values, keys, draw, rate)
    return dropout(values.reshape(len(keys), -1, 1), keys, draw, rate).view(values.shape)


class DropoutCalls(TorchFunctionMode):
    """Gives calls of torch's dropout functions keyed masks, whatever their `training` says.

    `rates` has each rate that a call has asked for. `rate` replaces those above 0, and with
    `from_zero` the others too. Attention is given the rates in `attention`, call after call.
    """

    def __init__(
        self,
        masks: Masks,
        rate: float | None = None,
        *,
        from_zero: bool = False,
        attention: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.rates: set[float] = set()
        self.attention = [*(attention or ())]
        """Unless it was given, the rate of each call of attention so far."""
        self.attentions = 0
        """The calls of attention in this step."""
        self._masks, self._rate, self._from_zero = masks, rate, from_zero
        self._notes_attention = attention is None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return func(
                **self._with_dropout(dict(zip(_ATTENTION, args, strict=False)) | (kwargs or {}))
            )
        if func not in _FUNCTIONS:
            return func(*args, **(kwargs or {}))
        given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | (
            kwargs or {}
        )
        values, rate = given["input"], float(given["p"])
        self.rates.add(rate)
        if not (rate or self._from_zero):
            return values
        dropped = self._masks.drop(values, rate=self._rate or rate, whole=_FUNCTIONS[func])
        return values.copy_(dropped) if given.get("inplace") or func is torch.dropout_ else dropped

    def _with_dropout(self, given: dict[str, Any]) -> dict[str, Any]:
        rate = float(given.get("dropout_p", 0))
        if self._notes_attention:
            self.attention.append(rate)
        elif self.attention:
            rate = rate or self.attention[self.attentions % len(self.attention)]
        self.attentions += 1
        return given | {"dropout_p": rate and (self._rate or rate)}
