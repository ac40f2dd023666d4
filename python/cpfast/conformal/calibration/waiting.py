"""A stream's samples whose members coincide, which wait until the floor of the spread is known."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from cpfast.samples.batch import Batch
from cpfast.samples.strata import Label, Strata

_BY_CELL, _BY_SAMPLE = ("truth", "pred", "scale"), ("clusters", "names", "dates")


class Waiting:
    """Parts of one stratum each, as a batch's tensors by name.

    Beside those, "ahead" has how many samples of the stratum came before each one and did not wait.
    """

    def __init__(self) -> None:
        self._parts: list[tuple[Label | None, dict[str, Tensor]]] = []

    @property
    def samples(self) -> int:
        return sum(len(part["truth"]) for _, part in self._parts)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for _, part in self._parts for x in part.values())

    def add(self, stratum: Label | None, batch: Batch, ahead: Tensor) -> None:
        part = {k: x for k in (*_BY_CELL, *_BY_SAMPLE) if (x := getattr(batch, k)) is not None}
        part = {name: values.clone() for name, values in part.items()}
        if batch.mask is not None:
            part["truth"].masked_fill_(~batch.mask, torch.nan)
        self._parts.append((stratum, part | {"ahead": ahead}))

    def extend(self, other: "Waiting", scored: Mapping[Any, int]) -> None:
        """`scored` has each stratum's samples that came before the other's, and did not wait."""
        self._parts += [
            (stratum, part | {"ahead": part["ahead"] + scored.get(stratum, 0)})
            for stratum, part in other._parts
        ]

    def as_they_came(self, stratum: Label | None, count: int) -> Tensor:
        """The order that undoes the wait, for `count` samples with those that waited last."""
        ahead = [part["ahead"] for own, part in self._parts if own == stratum]
        scored = torch.arange(count - sum(map(len, ahead)), device="cpu")
        return torch.cat([scored + 0.5, *ahead]).argsort(stable=True)

    def batches(self) -> Iterator[Batch]:
        for stratum, part in self._parts:
            truth, values = part["truth"], dict[str, Any](part)
            del values["ahead"]
            strata = None if stratum is None else Strata.check([stratum] * len(truth), len(truth))
            yield Batch(truth.shape, truth.device, strata=strata, **values)

    def tensors(self) -> dict[str, Tensor]:
        def kind(entry: tuple[Label | None, dict[str, Tensor]]) -> str:
            return json.dumps([entry[0], *entry[1]])

        in_order = sorted(self._parts, key=lambda entry: json.dumps(entry[0]))
        groups = [[*own] for _, own in itertools.groupby(in_order, kind)]
        self._parts = [
            (own[0][0], {name: torch.cat([part[name] for _, part in own]) for name in own[0][1]})
            for own in groups
        ]
        text = bytearray(json.dumps([stratum for stratum, _ in self._parts]).encode())
        return {"waiting": torch.frombuffer(text, dtype=torch.uint8)} | {
            f"waiting_{i}_{name}": values
            for i, (_, part) in enumerate(self._parts)
            for name, values in part.items()
        }

    @classmethod
    def of(cls, state: Mapping[str, Tensor], field: tuple[int, ...], device: Any) -> "Waiting":
        """From another's `tensors`, if `state` has any."""
        found = cls()
        strata = json.loads(state["waiting"].cpu().numpy().tobytes()) if "waiting" in state else []
        for i, stratum in enumerate(strata):
            part = {name: state[f"waiting_{i}_{name}"].to(device) for name in _BY_CELL}
            part |= {
                k: x.cpu() for k in _BY_SAMPLE if (x := state.get(f"waiting_{i}_{k}")) is not None
            }
            part["ahead"], count = state[f"waiting_{i}_ahead"].cpu(), len(part["truth"])
            if any(x.shape != (count, *field * (k in _BY_CELL)) for k, x in part.items()):
                raise ValueError("the waiting samples do not match their settings.")
            found._parts.append((stratum, part))
        return found
