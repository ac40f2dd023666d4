"""Models from `torch.export`, which have no modes and are strict about their arguments."""

import inspect
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from cpfast.forecast.trees import leaves, map_among, map_leaves
from cpfast.torch_private import exported_inputs


def runnable(model: Any) -> Any:
    """A module in place of an exported program or its module, and any other model as it is."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    exported = isinstance(model, nn.Module) and exported_inputs(model) is not None
    return Exported(model) if exported else model


class Exported(nn.Module):
    """Passes each argument as it was exported, and any batch in parts of the exported size."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.signature = inspect.signature(model.forward)
        self._by_keyword = [*(exported_inputs(model) or ((), {}))[1]]
        example = next(node for node in model.graph.nodes if node.op == "placeholder")
        sizes = getattr(example.meta.get("val"), "shape", ())
        self.rows: int | None = sizes[0] if sizes and isinstance(sizes[0], int) else None
        """The one batch size that it takes, unless that was exported as dynamic."""

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, *args: Any, **fields: Any) -> Any:
        given = self.signature.bind(*args, **fields).arguments
        count = len(leaves(given)[0])
        if self.rows is None or self.rows == count:
            return self._call(given)
        outputs = []
        for start in range(0, count, self.rows):
            # The last sample fills the last part.
            rows = [min(row, count - 1) for row in range(start, start + self.rows)]
            outputs.append(self._call(map_among(Tensor, partial(_taken, rows, count), given)))
        return map_leaves(lambda *parts: torch.cat(parts)[:count], *outputs)

    def _call(self, given: dict[str, Any]) -> Any:
        args = [value for name, value in given.items() if name not in self._by_keyword]
        return self.model(*args, **{name: given[name] for name in self._by_keyword})


def _taken(rows: list[int], count: int, values: Tensor) -> Tensor:
    return values[rows] if values.shape[:1] == (count,) else values
