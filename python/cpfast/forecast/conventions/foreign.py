"""Models that work on the arrays of NumPy or JAX."""

import importlib
import sys
import traceback
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpfast.arrays.convert import as_raw_tensor, on_host
from cpfast.arrays.devices import is_from
from cpfast.forecast.conventions import keywords
from cpfast.forecast.trees import leaves, map_among, map_leaves

_PACKAGES = dict.fromkeys(("jax", "jaxlib", "equinox", "flax"), "jax")
_PACKAGES |= dict.fromkeys(("numpy", "scipy", "sklearn"), "numpy")
# A batch whose size is that of no layer, so that a product with it fits only by design.
_ODD_BATCH = 1009


class _Mapping(Enum):
    """What has to be mapped over the batch for JAX code."""

    NOTHING = auto()
    KEYS = auto()
    """It has been through `vmap`, and so takes a key for each sample."""
    ALL = auto()
    """It takes one sample, as Equinox's layers do."""
    NO_KEY = auto()
    """It takes no keywords, as after Equinox's `filter_vmap`, though its signature shows them."""


class Foreign:
    """Calls a function with another library's arrays, and returns tensors.

    A parameter `key` of JAX code, or `rng` of NumPy's, is seeded from torch's random numbers.
    """

    def __init__(self, function: Callable[..., Any], library: str) -> None:
        if isinstance(function, nn.Module):
            raise TypeError(
                f"arrays is {library!r}, but the model is a torch module. Leave it out."
            )
        self._is_jax, self._is_equinox = library == "jax", is_from("equinox", "Module", function)
        if self._is_equinox:
            function = sys.modules["equinox"].nn.inference_mode(function)
        self.__wrapped__ = function  # Its signature stands for this one's.
        self._takes_noise = ("key" if self._is_jax else "rng") in keywords.parameters(function)
        self._mapping: _Mapping | None = None

    def __call__(self, *args: Any, **fields: Any) -> Any:
        device = next(leaf.device for leaf in leaves((args, fields)) if isinstance(leaf, Tensor))
        stateful = "state" in fields
        args, fields = map_among(Tensor | np.ndarray, self._converted, (args, fields))
        result = (self._by_jax if self._is_jax else self._by_numpy)(args, fields)

        def as_tensors(output: Any) -> Any:
            return map_leaves(lambda leaf: as_raw_tensor(leaf, "the output").to(device), output)

        if stateful:  # It goes back to the function as it is.
            output, state = keywords.output_and_state(result)
            return as_tensors(output), state
        return as_tensors(result)

    def _converted(self, array: Any) -> Any:
        values = on_host(array)
        return importlib.import_module("jax.numpy").array(values) if self._is_jax else values

    def _by_numpy(self, args: Any, fields: dict[str, Any]) -> Any:
        if self._takes_noise and "rng" not in fields:
            fields["rng"] = np.random.default_rng(_seed())
        return self.__wrapped__(*args, **fields)

    def _by_jax(self, args: Any, fields: dict[str, Any]) -> Any:
        keyed = self._takes_noise and "key" not in fields
        key = sys.modules["jax"].random.key(np.uint32(_seed())) if keyed else None
        if self._mapping is None:
            possible = [each for each in _Mapping if self._is_equinox or each is not _Mapping.ALL]
            mappings = possible if keyed or self._is_equinox else []
            fitting = (each for each in mappings if self._fits(each, key, args, fields))
            self._mapping = next(fitting, _Mapping.NOTHING)
        return self._mapped(self._mapping, key, args, fields)

    def _mapped(self, mapping: _Mapping, key: Any, args: Any, fields: dict[str, Any]) -> Any:
        jax, function = sys.modules["jax"], self.__wrapped__
        if key is not None and mapping is not _Mapping.NO_KEY:
            rows = len(leaves((args, fields))[0])
            fields = fields | {
                "key": key if mapping is _Mapping.NOTHING else jax.random.split(key, rows)
            }
        return (jax.vmap(function) if mapping is _Mapping.ALL else function)(*args, **fields)

    def _fits(self, mapping: _Mapping, key: Any, args: Any, fields: dict[str, Any]) -> bool:
        """Whether a batch comes back from such a call, by its shapes. Nothing is computed."""
        jax = sys.modules["jax"]
        shapes = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct((_ODD_BATCH, *array.shape[1:]), array.dtype),
            (args, fields),
        )
        try:
            found = jax.eval_shape(partial(self._mapped, mapping, key), *shapes)
        except (TypeError, ValueError, IndexError, AssertionError, RuntimeError):
            return False
        return jax.tree.leaves(found)[0].shape[:1] == (_ODD_BATCH,)


def _seed() -> int:
    return int(torch.randint(2**32, (), device="cpu"))


def refuse_if_foreign(model: object, error: Exception) -> None:
    """Name `wrap`, if it seems that a function failed because it was given a tensor."""
    if isinstance(model, nn.Module | Foreign) or isinstance(error, MemoryError):
        return
    sources = [
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    library = next(filter(None, map(_PACKAGES.get, sources)), None)
    if isinstance(error, AttributeError) and isinstance(error.obj, Tensor):
        library = "jax" if error.name == "at" else "numpy"
    if library is not None:
        raise TypeError(
            f"the model failed on torch's tensors ({type(error).__name__}: {error}). "
            f"If it takes other arrays, say so, as in wrap(model, arrays={library!r})."
        ) from error


def refuse_foreign_output(output: object) -> None:
    """Name `wrap`, if a model has returned another library's array."""
    if isinstance(output, np.ndarray) or is_from("jax", "Array", output):
        library = "numpy" if isinstance(output, np.ndarray) else "jax"
        raise TypeError(
            f"the model returned an array of {library}, where a tensor belongs. If it works on "
            f"those, say so, as in wrap(model, arrays={library!r}). decode works on tensors."
        )
