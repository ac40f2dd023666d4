"""The laid-out weights and the checks of a graph's pieces, which are kept from step to step."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpfast.forecast.fast.capture.graph import Node
from cpfast.forecast.fast.phases import during, preparing
from cpfast.forecast.fast.precision import TOLERANCE
from cpfast.forecast.fast.timing import Remembered
from cpfast.kernels import backends

Order = tuple[int, ...]
"""The axes from the longest stride to the shortest."""

# Laying out a convolution or checking a piece takes longer than torch needs to compute it. So that
# is done in the first few steps that need it, and from then on in one step of each round.
_FIRST_STEPS, _ROUND = 3, 8
# From so many rows, one thread gives a pointwise convolution to oneDNN, whose 3-D layout differs.
_ONEDNN_ROWS = 16
passed = Remembered[tuple[Order, float]](256)
"""The checks that have passed in this process, by the kind of piece. They hold no weights."""


@dataclass
class _Alike:
    """The pieces that differ only in their weights, which are told apart by their turns."""

    step: int = 0
    turn: int = 0
    layouts: dict[int, tuple[Any, Sequence[Tensor]]] = field(default_factory=dict)
    orders: dict[int, Order | None] = field(default_factory=dict)


class Layouts:
    """Holds what the last round of steps has used. Pieces that keep changing go to torch."""

    def __init__(self) -> None:
        self.declined = False
        """Whether a piece of this step was left to torch for changing too often."""
        self.error, self.refused = 0.0, list[float]()
        """The largest error of the checks that passed, and the errors of those that failed."""
        self._pieces: dict[Hashable, _Alike] = {}
        self._step = self._costly_steps = self._last_costly_step = 0

    def start_step(self) -> None:
        self._step, self.declined = self._step + 1, False
        if self._step % _ROUND == 0:
            oldest = self._step - _ROUND
            self._pieces = {key: old for key, old in self._pieces.items() if old.step >= oldest}

    def kernel(
        self,
        description: Hashable,
        weights: Sequence[Tensor],
        build: Callable[[], Any],
        check: Callable[[Any], tuple[Order, float]],
        *,
        costly: bool,
        rows: int,
    ) -> tuple[Any, Order] | None:
        """A piece's kernel and the order of torch's result, or None if torch has to make it.

        `build` may return None. `check` gives that order and the kernel's error, on so many `rows`.
        """
        if (alike := self._pieces.get(description)) is None:
            if not self._may_spend():
                return None
            alike = self._pieces[description] = _Alike()
        alike.turn, alike.step = alike.turn + 1 if alike.step == self._step else 0, self._step
        if alike.orders.get(rows, ()) is None:
            return None
        kernel, built_from = alike.layouts.get(alike.turn, (None, None))
        if built_from is None or not all(map(_is_unchanged, built_from, weights)):
            if costly and not self._may_spend():
                return None
            with during(preparing):
                kernel = build()
        alike.layouts[alike.turn] = kernel, weights  # The latest copies need no comparison again.
        if kernel is not None and rows not in alike.orders:
            alike.orders[rows] = self._checked((description, rows), partial(check, kernel))
        order = alike.orders.get(rows)
        return None if kernel is None or order is None else (kernel, order)

    def _checked(self, piece: Hashable, check: Callable[[], tuple[Order, float]]) -> Order | None:
        choices = backends.choices.get()
        onednn = torch.backends.mkldnn.enabled
        # torch picks its convolutions, and so its layouts, by the last two.
        key = (piece, choices.isa, choices.emulator, torch.get_num_threads(), onednn)
        with during(preparing):
            order, error = passed.get(key) or check()
        if not error <= TOLERANCE:
            self.refused.append(error)
            return None
        passed.add(key, (order, error))
        self.error = max(self.error, error)
        return order

    def _may_spend(self) -> bool:
        if self._last_costly_step != self._step:
            if self._costly_steps >= _FIRST_STEPS + self._step // _ROUND:
                self.declined = True
                return False
            self._costly_steps, self._last_costly_step = self._costly_steps + 1, self._step
        return True


def rows_to_check(node: Node) -> int:
    """The fewest rows of which torch lays out the result as it does for the whole batch.

    The layout decides whether `contiguous` and `reshape` copy, and so what a later write changes.
    """
    rows, is_volume = node.shape[0], len(node.space) == 3
    if is_volume and rows >= _ONEDNN_ROWS and torch.get_num_threads() == 1:
        return _ONEDNN_ROWS
    return min(rows, 2)


def _is_unchanged(old: Tensor, new: Tensor) -> bool:
    """Both are the graph's own copies, which are never written to."""
    return old is new or old.data_ptr() == new.data_ptr() or torch.equal(old, new)
