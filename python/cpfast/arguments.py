"""Counts, sizes and shares as users give them, checked."""

import math
import operator
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Share: TypeAlias = float | Fraction | Decimal | np.floating


_EXAMPLES = {"fraction": "0.9 for 90% of the cells", "confidence": "0.95"}
_EXAMPLES |= {"a level": "0.5 for the median", "accuracy": "0.001"}


_UNITS = {f"{p}{i}": (1024 if i else 1000) ** n for n, p in enumerate("kmgt", 1) for i in ("", "i")}


def as_count(value: object, name: str, *, least: int = 1) -> int:
    """Return `value` as an int of at least `least`; booleans and floats are refused."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}. It must be an integer.")
    count = operator.index(value)
    if count < least:
        raise ValueError(f"{name} is {count}. It must be at least {least}.")
    return count


def bytes_in(text: str) -> int | None:
    """Read a size with a unit, such as "500MB" or "4GiB"."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]i?)b?", text.strip().lower())
    return None if found is None else int(float(found[1]) * _UNITS[found[2]])


def as_bytes(value: object, name: str) -> int:
    if isinstance(value, float) and value.is_integer():  # As in 2e9.
        value = int(value)
    if isinstance(value, str) and (size := bytes_in(value)) is not None:
        return as_count(size, name)
    if isinstance(value, str):
        raise ValueError(
            f"{name} is {value!r}. Give bytes, or a size with a unit, such as '500MB'."
        )
    return as_count(value, name)


def as_share(value: object, name: str, *, one: bool = False) -> Fraction:
    """Return a number in (0, 1), or (0, 1] if `one`, as the decimal that it stands for."""
    if type(value) is float and 1e-300 < value < 1:
        return _decimal(value)
    if isinstance(value, Tensor) and value.ndim == 0:
        value = _printed(value.detach().cpu())
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, int | np.integer | Share) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. It must be a number between 0 and 1.")
    # Fraction would spend for ever on the digits of 1e-999999999.
    share = None
    if 1e-300 < float(value) <= 1:
        share = _decimal(value) if isinstance(value, float | np.floating) else Fraction(str(value))
    if share is None or share > 1 or (share == 1 and not one):
        example = _EXAMPLES.get(name, "0.05 for 95% coverage")
        raise ValueError(
            f"{name} is {value}. It must be above 0 and "
            f"{'at most' if one else 'below'} 1, such as {example}."
        )
    return share


def as_confidence(value: object) -> Fraction | None:
    return None if value is None else as_share(value, "confidence")


def as_alphas(alpha: object) -> tuple[list[Fraction], bool]:
    """Return the alphas, and whether they came as a sequence."""
    single = isinstance(alpha, str) or getattr(alpha, "ndim", 1) == 0
    if single or not isinstance(alpha, Iterable):
        return [as_share(alpha, "alpha")], False
    if isinstance(alpha, Mapping):
        raise TypeError("alpha is a dict, and all fields share it. Make a call for each alpha.")
    alphas = [as_share(share, "alpha") for share in alpha]
    if not alphas:
        raise ValueError("alpha is empty. Give a number such as 0.05, or several.")
    return alphas, True


@lru_cache(typed=True)
def _decimal(value: Any) -> Fraction:
    """What a float prints as, unless a short decimal lies within the rounding error of 1 − x."""
    printed, limits = Fraction(str(value)), np.finfo(type(value))
    short = round(printed, limits.precision * 2 // 3)
    near = abs(Fraction(*value.as_integer_ratio()) - short) <= float(limits.epsneg)
    return short if near and 0 < short < 1 else printed


def _printed(scalar: Tensor) -> object:
    """A tensor's value with its own precision. NumPy has no bfloat16 to do that with."""
    if scalar.dtype != torch.bfloat16:
        return scalar.numpy()
    decimals = (float(f"{float(scalar):.{digits}g}") for digits in range(1, 6))
    return next((decimal for decimal in decimals if scalar.new_tensor(decimal) == scalar), math.nan)
