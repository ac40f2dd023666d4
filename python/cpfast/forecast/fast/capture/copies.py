"""The graph's own copies of the fields and weights that a deferred call reads."""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from cpfast.forecast.fast.capture.graph import Call, Kind, Node, mapped
from cpfast.forecast.fast.phases import during, preparing
from cpfast.forecast.fast.precision import are_equal


class Copies:
    """Reads each tensor when the model makes the call. A copy serves again while it is equal."""

    def __init__(self) -> None:
        self._fields: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
        self._weights: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        self._earlier: dict[Hashable, list[Tensor]] = {}

    def start_step(self) -> None:
        self._earlier, self._weights = self._weights, defaultdict(list)

    def put_into(self, node: Node) -> None:
        """Let a new node read copies, in place of all the tensors that the model gave it."""
        copies: dict[int, Node | Tensor] = {}

        def copy_of(argument: Any) -> Any:
            if not isinstance(argument, Tensor) or argument.dtype is torch.int64:  # Dropout's keys.
                return argument
            if id(argument) not in copies:
                copies[id(argument)] = self._weight(argument)
            return copies[id(argument)]

        given = [source.tensor for source in node.inputs]  # Their ids must stay theirs.
        for index, (source, field) in enumerate(zip(node.inputs, given, strict=True)):
            if source.kind is Kind.INPUT and field is not None:
                node.inputs[index] = copies[id(field)] = self._field(source, field)
        if node.kind is Kind.TRANSFORM:
            node.source = node.inputs[0]
        assert node.call is not None
        function, args, kwargs = node.call
        weights = [*map(copy_of, node.weights)]
        node.call = Call(function, mapped(copy_of, args), kwargs and mapped(copy_of, kwargs))
        node.weights = weights

    def _field(self, source: Node, field: Tensor) -> Node:
        """Calls that read the same field share one node, and so one change of layout."""
        key = (id(field), source.channel, _form(field))
        old = self._fields.get(key)
        if old is not None and old.tensor is not None and are_equal(old.tensor, field):
            return old
        source.tensor, self._fields[key] = field.clone(), source
        return source

    def _weight(self, weight: Tensor) -> Tensor:
        """A model may form its weights anew at each step, so they are known by their turns."""
        taken, earlier = self._weights[form := _form(weight)], self._earlier.get(form, ())
        if len(taken) < len(earlier) and are_equal(earlier[len(taken)], weight):
            taken.append(earlier[len(taken)])
        else:
            with during(preparing):
                taken.append(weight.clone())
        return taken[-1]


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
