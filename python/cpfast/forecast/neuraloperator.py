"""All that cpfast knows of neuraloperator's constructors and internals, from version 0.3."""

import sys
import threading
import warnings
from collections.abc import Iterable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

# Of each UNO layer: its share of the width, the divisor of its modes, and its grid scaling.
_UNO_LAYERS = ((0.5, 1, 1.0), (0.75, 2, 0.5), (1.0, 4, 1.0), (0.75, 2, 2.0), (0.5, 1, 1.0))
_importing = threading.Lock()


def version() -> str:
    """The version of neuraloperator, which must have been imported."""
    return sys.modules["neuralop"].__version__


def fno(modes: tuple[int, ...], channels: tuple[int, int], width: int, dropout: float) -> nn.Module:
    """A four-layer FNO; `channels` are those of its input and output."""
    return load().FNO(modes, **_arguments(channels, width, 2 * width, dropout))


def tfno(
    modes: tuple[int, ...], channels: tuple[int, int], width: int, dropout: float, rank: float
) -> nn.Module:
    """An FNO whose spectral weights are Tucker factors with `rank` of the dense size."""
    return load().TFNO(modes, **_arguments(channels, width, 2 * width, dropout), rank=rank)


def uno(
    modes: tuple[int, ...], channels: tuple[int, int], width: int, dropout: float, lifting: int
) -> nn.Module:
    """A five-layer UNO that halves the grid once; `lifting` is the width of its two ends."""
    kind = load().UNO
    arguments = _arguments(channels, width, lifting, dropout) | {
        "lifting_channels": lifting,
        "projection_channels": lifting,
        "n_layers": len(_UNO_LAYERS),
        "uno_out_channels": [max(2, round(share * width)) for share, _, _ in _UNO_LAYERS],
        "uno_n_modes": [[max(2, m // divisor) for m in modes] for _, divisor, _ in _UNO_LAYERS],
        "uno_scalings": [[scaling] * len(modes) for _, _, scaling in _UNO_LAYERS],
        # Soft gating needs equal widths on both sides.
        "mlp_skip" if _is_before_1() else "channel_mlp_skip": "linear",
    }
    model = kind.__new__(kind)
    _silent(kind.__init__)(model, **arguments)  # The constructor prints two lines a layer.
    return model


def _arguments(
    channels: tuple[int, int], width: int, lifting: int, dropout: float
) -> dict[str, Any]:
    """By keyword, because their order differs between versions."""
    sizes = {"in_channels": channels[0], "out_channels": channels[1], "hidden_channels": width}
    if not _is_before_1():
        return sizes | {"channel_mlp_dropout": dropout}
    ends = {"lifting_channels": lifting, "projection_channels": lifting}
    return sizes | ends | {"use_mlp": True, "mlp_dropout": dropout}


def _is_before_1() -> bool:
    return version().startswith("0.")


def _silent(function: Any) -> Any:
    """`function` with a `print` that does nothing. All threads share `sys.stdout`."""
    names = function.__globals__ | {"print": lambda *_, **__: None}
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def dropout_slots(model: nn.Module, rate: float) -> list[tuple[nn.Module, str, nn.Module]]:
    """The (owner, attribute, value) settings that equal building with `channel_mlp_dropout`."""
    mlps = _kinds("channel_mlp", "ChannelMLP") + _kinds("mlp", "MLP")
    return [
        (mlp, "dropout", nn.ModuleList(nn.Dropout(rate) for _ in range(mlp.n_layers)))
        for blocks in _instances(model.modules(), _kinds("fno_block", "FNOBlocks"))
        for mlp in _instances(blocks.modules(), mlps)
    ]


def forget_grids(modules: list[nn.Module], device: torch.device) -> None:
    """Drop cached coordinate grids that are not on `device`: they stay when their model moves."""
    embeddings = _kinds("embeddings", "GridEmbeddingND", "GridEmbedding2D")
    for embedding in _instances(modules, embeddings):
        if any(axis.device != device for axis in embedding._grid or ()):
            embedding._grid = None


def check_processor(processor: object) -> None:
    """Refuse what is not a data processor."""
    if not all(callable(getattr(processor, name, None)) for name in ("preprocess", "postprocess")):
        raise TypeError(
            f"data_processor is a {type(processor).__name__}. It must have "
            "preprocess(sample) and postprocess(out, sample), as neuraloperator's have."
        )
    # Its test of `self.train`, which is a method, is always true.
    origin = getattr(processor.postprocess, "__module__", None)  # type: ignore[attr-defined]
    stock = origin == "neuralop.datasets.data_transforms" and not hasattr(processor, "patcher")
    if stock and getattr(processor, "out_normalizer", None) is not None:
        raise ValueError(
            f"data_processor is from neuraloperator {version()}, which never undoes its "
            "out_normalizer. Use wrap(model, encode=in_normalizer.transform, "
            "decode=out_normalizer.inverse_transform), or upgrade neuraloperator."
        )


def move_processors(modules: list[nn.Module], device: torch.device) -> None:
    """Tell data processors that they lie on `device`, which moving their parent does not."""
    for module in modules:
        if hasattr(module, "preprocess") and "device" in vars(module):
            module.to(device)


def strip_metadata(_: nn.Module, state: dict[str, Any], *__: object) -> None:
    """A state-dict hook that removes the constructor arguments, which `weights_only` refuses."""
    state.pop("_metadata", None)


def _kinds(layer: str, *names: str) -> tuple[type, ...]:
    # Where neuraloperator was never imported, no model holds its layers: spare the slow import.
    source = sys.modules.get(f"neuralop.layers.{layer}")
    return tuple(getattr(source, name) for name in names if hasattr(source, name))


def _instances(modules: Iterable[nn.Module], kinds: tuple[type, ...]) -> list[Any]:
    return [module for module in modules if isinstance(module, kinds)]


@cache
def load() -> ModuleType:
    """neuraloperator's models. The warning filters that its import adds are taken out again."""
    with _importing:
        before = list(warnings.filters)
        from neuralop import models

        if warnings.filters != before:
            warnings.filters[:] = before  # type: ignore[index]
    return models
