"""Arrays in nested tuples, lists and dicts, as a model's state and its outputs may be."""

import copy
from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree` with `function` applied to each leaf, and to that leaf of any `others`. None stays."""
    if tree is None:
        return None
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, dict) else {}  # A subclass stays one.
        for key, branch in tree.items():
            mapped[key] = map_leaves(function, branch, *(other[key] for other in others))
        return mapped
    if not isinstance(tree, tuple | list):
        return function(tree, *others)
    parts = [map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)]
    return getattr(type(tree), "_make", type(tree))(parts)  # A named tuple has the first.


def map_among(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Like `map_leaves`, for the leaves of one class."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def leaves(tree: Any) -> list[Any]:
    """All that lies in the tree, but for None."""
    found: list[Any] = []
    waiting = [tree]
    while waiting:
        if isinstance(part := waiting.pop(), Mapping | tuple | list):
            waiting += [*(part.values() if isinstance(part, Mapping) else part)][::-1]
        elif part is not None:
            found.append(part)
    return found
