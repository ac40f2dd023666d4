"""The laid-out weights and the checks that one call keeps from step to step."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cpfast.forecast.fast.phases import during, preparing

Order = tuple[int, ...]
"""The axes from the longest stride to the shortest."""

# Laying out a convolution or checking a piece takes longer than torch needs to compute it. So that
# is done in the first few steps that need it, and from then on in one step of each round.
_FIRST_STEPS, _ROUND = 3, 8


@dataclass
class _Alike:
    """The pieces that differ only in their weights, which are told apart by their turns."""

    step: int = 0
    turn: int = 0
    layouts: dict[int, tuple[Any, Sequence[Tensor]]] = field(default_factory=dict)
    orders: dict[bool, Order | None] = field(default_factory=dict)


class Layouts:
    """Holds what the last round of steps has used. Pieces that keep changing go to torch."""

    def __init__(self) -> None:
        self.declined = False
        """Whether a piece of this step was left to torch for changing too often."""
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
        check: Callable[[Any], Order | None],
        *,
        costly: bool,
        one_row: bool,
    ) -> tuple[Any, Order] | None:
        """A piece's kernel and the order of torch's result, or None if torch has to make it.

        `build` and `check` return None where they fail. torch may lay out a single row in
        another order than several, so those are checked apart.
        """
        if (alike := self._pieces.get(description)) is None:
            if not self._may_spend():
                return None
            alike = self._pieces[description] = _Alike()
        alike.turn, alike.step = alike.turn + 1 if alike.step == self._step else 0, self._step
        if alike.orders.get(one_row, ()) is None:
            return None
        kernel, built_from = alike.layouts.get(alike.turn, (None, None))
        if built_from is None or not all(map(_are_equal, built_from, weights)):
            if costly and not self._may_spend():
                return None
            with during(preparing):
                alike.layouts[alike.turn] = (kernel := build()), weights
        if kernel is not None and one_row not in alike.orders:
            with during(preparing):
                alike.orders[one_row] = check(kernel)
        order = alike.orders.get(one_row)
        return None if kernel is None or order is None else (kernel, order)

    def _may_spend(self) -> bool:
        if self._last_costly_step != self._step:
            if self._costly_steps >= _FIRST_STEPS + self._step // _ROUND:
                self.declined = True
                return False
            self._costly_steps, self._last_costly_step = self._costly_steps + 1, self._step
        return True


def _are_equal(old: Tensor, new: Tensor) -> bool:
    """Both are the graph's own copies, which are never written to."""
    return old is new or old.data_ptr() == new.data_ptr() or torch.equal(old, new)
