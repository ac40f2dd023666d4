"""The graph's own copies of the fields and weights that a deferred call reads."""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from cpfast.forecast.fast.capture.graph import Kind, Node
from cpfast.forecast.fast.phases import during, preparing


class Copies:
    """Reads each tensor when the model makes the call. A copy serves again if the values are equal.

    Only the values can tell. torch does not count writes through `.data` or NumPy, nor those of
    fused optimisers and of running statistics.
    """

    def __init__(self) -> None:
        self._fields: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
        self._weights: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        self._earlier: dict[Hashable, list[Tensor]] = {}

    def start_step(self) -> None:
        self._earlier, self._weights = self._weights, defaultdict(list)

    def of(self, node: Node, argument: Any) -> Any:
        """What the graph keeps of an argument of the call that `node` stands for."""
        if not isinstance(argument, Tensor) or argument.dtype is torch.int64:  # Dropout's keys.
            return argument
        form = (argument.shape, argument.stride(), argument.dtype, argument.device)
        for source in node.inputs:
            if source.kind is Kind.INPUT and source.tensor is argument:
                return self._field(source, argument, (id(argument), source.channel, form))
        return self._weight(argument, form)

    def _field(self, source: Node, field: Tensor, key: Hashable) -> Node:
        """Calls that read the same field share one node, and so one change of layout."""
        old = self._fields.get(key)
        if old is not None and old.tensor is not None and torch.equal(old.tensor, field):
            return old
        known = {"channel": source.channel, "device": source.device, "tensor": field.clone()}
        new = self._fields[key] = Node(Kind.INPUT, (), source.shape, **known)
        return new

    def _weight(self, weight: Tensor, form: Hashable) -> Tensor:
        """A model may form its weights anew at each step, so they are known by their turns."""
        taken, earlier = self._weights[form], self._earlier.get(form, ())
        if len(taken) < len(earlier) and torch.equal(earlier[len(taken)], weight):
            taken.append(earlier[len(taken)])
        else:
            with during(preparing):
                taken.append(weight.clone())
        return taken[-1]
