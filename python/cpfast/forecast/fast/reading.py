"""Reading an FNO or TFNO into a plan. Whatever is not known here is refused by name."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cpfast.forecast.fast.plan import Block, Plan, UnplannedError
from cpfast.forecast.fast.timing import Timer
from cpfast.kernels.fourier import Modes
from cpfast.kernels.operations.dropout import Activation
from cpfast.kernels.operations.pointwise import Norm, Stage
from cpfast.kernels.operations.spectral import Spectral

_ACTIVATIONS = (
    (Activation.GELU, nn.GELU, [functional.gelu]),
    (Activation.RELU, nn.ReLU, [functional.relu, torch.relu]),
    (Activation.SILU, nn.SiLU, [functional.silu]),
    (Activation.TANH, nn.Tanh, [functional.tanh, torch.tanh]),
)
_INSTANCE_EPSILON = 1e-5  # torch's default


def is_fno(model: object) -> bool:
    """Whether `model` is an FNO or a TFNO, and no subclass."""
    return is_layer(model, "models.fno", "FNO", "TFNO")


def has_fno(values: Sequence[object]) -> bool:
    """Whether any of `values` is an FNO or a TFNO, or a subclass."""
    kind = getattr(sys.modules.get("neuralop.models.fno"), "FNO", ())
    return any(issubclass(type(value), kind) for value in values)


def read_fno(model: Any, window: Tensor, rates: Mapping[nn.Module, float], timer: Timer) -> Plan:
    """The plan for inputs like `window`, one row. `rates` has the dropout layers that are on.

    With a `window` of no rows, the model is only read for what has to be refused.
    """
    return Reader(rates).plan(model, window, timer)


def stock_convolution(conv: Any) -> Any:
    """`conv`, if it is neuraloperator's own spectral convolution, in float32 on real data."""
    known_layer(conv, "layers.spectral_convolution", "SpectralConv")
    _refuse_options(conv, fno_block_precision="full", complex_data=False)
    if getattr(conv._contract, "__globals__", {}).get("__name__") != type(conv).__module__:
        raise UnplannedError("a spectral convolution has its own contraction")
    return conv


class Reader:
    """Turns layers into stages, and numbers their uses of dropout."""

    def __init__(self, rates: Mapping[nn.Module, float]) -> None:
        self._rates = rates
        self._draws = count()  # Layers are read in the order that the model calls them.

    def plan(self, model: Any, window: Tensor, timer: Timer) -> Plan:
        blocks = known_layer(model.fno_blocks, "layers.fno_block", "FNOBlocks")
        _refuse_options(blocks, complex_data=False, resolution_scaling_factor=None)
        space = window.shape[2:]
        if len(space) != blocks.n_dim or len(space) > 3:
            raise UnplannedError(f"the model has {blocks.n_dim} space axes, on {len(space)}")
        margins = _margins(model.domain_padding, space)
        padded = [size + 2 * margin for size, margin in zip(space, margins, strict=True)]
        chains = [self.mlp(model.lifting)]
        for index in range(model.n_layers):
            if blocks.preactivation:
                identity = Stage.of(window.new_ones(blocks.in_channels))
                chains[-1].append(replace(identity, activation=_activation(blocks)))
                chains[-1] += _norm(blocks, index, 0, window.device)
            chains.append(self._block(blocks, index))
        projection = self.mlp(model.projection)
        if any(stage.rate for stage in chains[0] + projection):
            raise UnplannedError("the lifting or the projection has dropout")
        layers = [
            Block(_spectral(conv, padded, timer), chain, tanh=blocks.stabilizer == "tanh")
            for conv, chain in zip(blocks.convs, chains[1:], strict=False)
        ]
        grid = _grid(model.positional_embedding, window)
        return Plan(tuple(space), margins, grid, chains[0], layers, projection, timer)

    def _block(self, blocks: Any, index: int) -> list[Stage]:
        conv = stock_convolution(blocks.convs[index])
        zeros = next(conv.parameters()).real.new_zeros(blocks.out_channels)
        bias = zeros if conv.bias is None else conv.bias.flatten()
        second_norm = _norm(blocks, index, 1, zeros.device)
        stages = [] if blocks.preactivation else _norm(blocks, index, 0, zeros.device)
        if stages:
            stages, bias = [replace(stages[0], offset=Stage.of(bias).weight)], zeros
        if blocks.fno_skips is not None:
            stages.append(_skip(blocks.fno_skips[index], bias))
        elif not stages:
            stages.append(Stage.of(zeros + 1, bias))
        between = _activation(blocks) if index < blocks.n_layers - 1 else Activation.NONE
        stages[-1] = replace(stages[-1], activation=between)
        if blocks.preactivation:
            stages += second_norm
        if blocks.use_channel_mlp:
            stages += self.mlp(blocks.channel_mlp[index])
            if blocks.channel_mlp_skips is not None:
                stages.append(_skip(blocks.channel_mlp_skips[index], zeros))
        if blocks.preactivation:
            return stages
        stages += second_norm
        if between:
            # A stage activates once, and before its dropout.
            if stages[-1].activation or stages[-1].rate:
                stages.append(Stage.of(zeros + 1))
            stages[-1] = replace(stages[-1], activation=between)
        return stages

    def mlp(self, mlp: Any) -> list[Stage]:
        """The stages of a channel MLP."""
        stages = []
        for index, layer in enumerate(known_layer(mlp, "layers.channel_mlp", "ChannelMLP").fcs):
            stage = Stage.of(*_linear(layer))
            if index < mlp.n_layers - 1:
                stage = replace(stage, activation=_activation(mlp))
            if mlp.dropout is not None:
                if type(dropout := mlp.dropout[index]) is not nn.Dropout:
                    raise _unknown(dropout)
                if rate := self._rates.get(dropout, 0.0):
                    stage = replace(stage, rate=rate, draw=next(self._draws))
            stages.append(stage)
        return stages


def _spectral(conv: Any, space: Sequence[int], timer: Timer) -> Spectral:
    _refuse_options(conv, resolution_scaling_factor=None)
    # Version 2.0 shifts its spectrum the same way twice, which on an odd axis moves every mode
    # down by one. Its weights were trained so. Later code shifts the spectrum back.
    slips = "ifftshift" not in type(conv).forward.__code__.co_names
    axes, crop = [], []
    for axis, size in enumerate(space):
        stored, real = conv.max_n_modes[axis], axis == len(space) - 1
        kept = min(size // 2 + 1 if real else size, conv.n_modes[axis])
        if kept > stored:
            raise UnplannedError("n_modes is above max_n_modes")
        start = 0 if real else (stored - kept) // 2
        crop.append(slice(start, start + kept))
        read = -(kept // 2) % size
        written = (read - size % 2) % size if slips else read
        axes.append(Modes(size, kept) if real else Modes(size, kept, read, written))
    weight = conv.weight[(slice(None),) * (1 if conv.separable else 2) + tuple(crop)]
    dense = weight if isinstance(weight, Tensor) else weight.to_tensor()
    if conv.separable:
        dense = torch.diag_embed(dense.movedim(0, -1), dim1=0, dim2=1)
    if dense.shape != (conv.in_channels, conv.in_channels, *(axis.kept for axis in axes)):
        raise UnplannedError(f"the kept spectral weights have shape {tuple(dense.shape)}")
    return timer.spectral(axes, dense)


def _skip(layer: Any, bias: Tensor) -> Stage:
    if type(layer) is nn.Identity:
        weight, own = torch.ones_like(bias), None
    elif is_layer(layer, "layers.skip_connections", "SoftGating"):
        weight, own = layer.weight.flatten(), layer.bias
        if weight.shape != bias.shape:
            raise UnplannedError(f"a gate has shape {tuple(layer.weight.shape)}")
    else:
        weight, own = _linear(known_layer(layer, "layers.skip_connections", "Flattened1dConv").conv)
    return Stage.of(weight, bias if own is None else bias + own.flatten(), skip=True)


def _norm(blocks: Any, index: int, which: int, device: torch.device) -> list[Stage]:
    """The first or the second norm of a block, if it has norms."""
    if blocks.norm is None:
        return []
    layer, channels = blocks.norm[blocks.n_norms * index + which], blocks.out_channels
    if type(layer) is nn.GroupNorm:
        norm = Norm(channels, layer.num_groups, layer.eps)
        return [Stage.of_norm(norm, layer.weight, layer.bias, device)]
    _refuse_options(known_layer(layer, "layers.normalization_layers", "InstanceNorm"), kwargs={})
    return [Stage.of_norm(Norm(channels, channels, _INSTANCE_EPSILON), None, None, device)]


def _linear(layer: Any) -> tuple[Tensor, Tensor | None]:
    if type(layer) is not nn.Conv1d:
        raise _unknown(layer)
    _refuse_options(layer, kernel_size=(1,), stride=(1,), padding=(0,), groups=1)
    return layer.weight[:, :, 0].T, layer.bias


def _activation(owner: Any) -> Activation:
    function = owner.non_linearity
    changed = getattr(function, "approximate", "none") != "none" or getattr(function, "inplace", 0)
    for activation, layer, functions in _ACTIVATIONS:
        if (type(function) is layer and not changed) or any(function is f for f in functions):
            return activation
    name = getattr(function, "__name__", function)
    raise UnplannedError(f"the plan has GELU, ReLU, SiLU and tanh, but non_linearity is {name}")


def _margins(padding: Any, space: Sequence[int]) -> tuple[int, ...]:
    if padding is None:
        return (0,) * len(space)
    shares = known_layer(padding, "layers.padding", "DomainPadding").domain_padding
    shares = [shares] * len(space) if isinstance(shares, int | float) else shares
    return tuple(round(share * size) for share, size in zip(shares, space, strict=True))


def _grid(embedding: Any, window: Tensor) -> Tensor:
    """The channels that the model appends to its input, [points, channels]."""
    if embedding is not None:
        known_layer(embedding, "layers.embeddings", "GridEmbeddingND", "GridEmbedding2D")
    if embedding is None or not len(window):
        return window.new_empty(window.shape[2:].numel(), 0)
    return embedding(window)[0, window.shape[1] :].flatten(1).T


def _refuse_options(layer: object, **known: object) -> None:
    for name, value in known.items():
        if getattr(layer, name) != value:
            raise UnplannedError(f"the plan needs {name}={value!r} in {type(layer).__name__}")


def is_layer(layer: object, source: str, *names: str) -> bool:
    """Whether `layer` is exactly one of the named classes of `neuralop.<source>`."""
    # Where neuraloperator was never imported, no model holds its layers: spare the slow import.
    module = sys.modules.get(f"neuralop.{source}")
    return any(type(layer) is getattr(module, name, None) for name in names)


def known_layer(layer: Any, source: str, *names: str) -> Any:
    """`layer`, if `is_layer` holds."""
    if not is_layer(layer, source, *names):
        raise _unknown(layer)
    return layer


def _unknown(layer: object) -> UnplannedError:
    return UnplannedError(f"the plan does not know the layer {type(layer).__name__}")
