"""A calibrator's state for each stratum."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpfast.arrays.fields import Fields
from cpfast.arrays.strata import Label, in_order, stored_labels
from cpfast.conformal.specification import Recipe
from cpfast.conformal.strata.radii import side_by_side
from cpfast.conformal.streaming.stream import Stream


class StratifiedStream(Stream):
    """`sides` has those of one stratum after another, in the order in which they first came.

    What `sources` and `split` prepare has, for each stratum, its label, its number of new samples,
    its stream and what goes into that.
    """

    def __init__(self, where: str, recipe: Recipe, *arguments: Any) -> None:
        super().__init__(where, replace(recipe, strata=()), *arguments)
        self.sides = []
        self._new = partial(Stream, where, replace(recipe, strata=None), *arguments)
        self._streams: dict[Label, Stream] = {}
        self._samples: dict[Label, int] = {}

    def sources(self, fields: Fields) -> Sequence[Any]:
        parts = ((label, plain.rows(rows)) for label, plain, rows in fields.by_stratum())
        return [
            (label, part.shape[0], self._stream_of(label), self.recipe.sources(part))
            for label, part in parts
        ]

    def update(self, sources: Sequence[Any]) -> None:
        for *stratum, own in sources:
            self._counted(*stratum).update(own)

    def split(self, where: str, tensors: Mapping[str, Tensor], samples: int) -> list[Any]:
        labels = stored_labels(tensors["strata"].cpu().numpy().tobytes())
        counts = tensors["strata_samples"].tolist()
        if len(counts) != len(labels) or sum(counts) != samples or min(counts) < 1:
            raise ValueError(f"{where}: the strata's samples do not add up to {samples}.")
        prepared, sides = [], len(self.recipe.kinds)
        for place, (label, count) in enumerate(zip(labels, counts, strict=True)):
            own, stream = {}, self._stream_of(label)
            for key, tensor in tensors.items():
                name, _, side = key.partition(".")
                if not side:
                    own[name] = tensor
                elif int(side) // sides == place:
                    own[f"{name}.{int(side) % sides}"] = tensor
            prepared.append((label, count, stream, stream.split(where, own, count)))
        return prepared

    def add(self, states: Sequence[Any]) -> None:
        for *stratum, own in states:
            self._counted(*stratum).add(own)

    def fill_from(self, grids: Stream) -> None:
        assert isinstance(grids, StratifiedStream)
        grids.check_whole()
        for label, stream in grids._streams.items():
            self._counted(label, grids._samples[label], self._new()).fill_from(stream)

    def radii(self, alphas: Sequence[Fraction]) -> tuple[list[Tensor], Tensor]:
        """With the groups of one stratum after another, in the recipe's order."""
        self.check_whole()
        return side_by_side([self._streams[x].radii(alphas) for x in in_order(self._streams)])

    def tensors(self) -> dict[str, Tensor]:
        text = bytearray(json.dumps([*self._samples]).encode())
        return super().tensors() | {
            "strata": torch.frombuffer(text, dtype=torch.uint8),
            "strata_samples": torch.tensor([*self._samples.values()], device="cpu"),
        }

    def _stream_of(self, label: Label) -> Stream:
        return self._streams.get(label) or self._new()

    def _counted(self, label: Label, samples: int, stream: Stream) -> Stream:
        if label not in self._streams:
            self._streams[label], self._samples[label] = stream, 0
            self.sides += stream.sides
            self.recipe = replace(self.recipe, strata=in_order(self._streams))
        self._samples[label] += samples
        return stream
