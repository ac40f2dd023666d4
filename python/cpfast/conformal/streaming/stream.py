"""A calibrator's state from its first batch on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from fractions import Fraction
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from cpfast.arrays.fields import Fields
from cpfast.arrays.meshes import MeshFields
from cpfast.conformal.guarantees import Guarantee
from cpfast.conformal.specification import Recipe
from cpfast.conformal.streaming.accumulator import fingerprint, labels_fingerprint
from cpfast.kernels import Meshes, Source
from cpfast.kernels.inputs import compute_dtype


@dataclass(frozen=True)
class Batches:
    """What the first batch shows, and the others must repeat."""

    field: list[int]
    precision: str
    scaled: bool
    quantiles: bool
    meshes: bool = False
    own_weights: bool = False
    strata: bool = False
    members: int | None = None

    @property
    def points(self) -> list[int]:
        """The length of the field's first axis, if it has a fixed one."""
        return [] if self.meshes else self.field[:1]

    @classmethod
    def like(cls, fields: Fields) -> "Batches":
        given = fields.given
        values = (given.get(name, []) for name in ("truth", "pred", "upper", "scale"))
        precision = str(compute_dtype([*chain(*values)])).removeprefix("torch.")
        flags = "scale" in given, "upper" in given, isinstance(fields, MeshFields)
        return cls([*fields.field], precision, *flags, "weights" in given, bool(fields.strata))

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> "Batches":
        return cls(**{name: settings[name] for name in cls.__annotations__ if name in settings})


class Stream:
    """The kept scores of each side, and what they are scores of."""

    listed = False
    """Whether every batch was a list, so that its samples may prove to be meshes."""

    @torch.inference_mode(False)  # Or the state could be changed only within that mode.
    def __init__(
        self,
        where: str,
        recipe: Recipe,
        batches: Batches,
        alpha: Fraction,
        max_samples: int,
        device: torch.device,
    ) -> None:
        guarantee, count = recipe.guarantee, len(recipe.kinds)
        dtype = {"float32": torch.float32, "float64": torch.float64}[batches.precision]
        like = torch.empty(0, dtype=dtype, device=device)
        try:
            self.sides = [
                guarantee.new_state(alpha / count, max_samples, like) for _ in range(count)
            ]
        except RuntimeError as error:
            raise ValueError(
                f"{where}: the state for max_samples = {max_samples} and field {guarantee.field} "
                f"does not fit in the memory of {device}. Lower max_samples, or calibrate a part "
                "of the field at a time."
            ) from error
        self.recipe, self.batches, self.device = recipe, batches, like.device
        self._like, self._half_changed = like, False

    def sources(self, fields: Fields) -> Sequence[Source | Meshes]:
        """What `update` takes. Whatever can refuse a batch happens here."""
        return self.recipe.sources(fields)

    def update(self, sources: Sequence[Source | Meshes]) -> None:
        for side, source in zip(self.sides, sources, strict=True):
            side.update(source)

    def split(
        self, where: str, tensors: Mapping[str, Tensor], samples: int
    ) -> list[dict[str, Tensor]]:
        """Each side's part of another stream's `tensors`, checked."""
        if (scorer := self.recipe.scorer) is not None:
            field = self.recipe.guarantee.example_field
            scorer.check_probe(where, field, self._like, tensors.get("score_probe"))
        states = [
            {
                name.removesuffix(f".{i}"): tensor.to(self.device)
                for name, tensor in tensors.items()
                if name.endswith(f".{i}")
            }
            for i in range(len(self.sides))
        ]
        if not all(side.fits(each, samples) for side, each in zip(self.sides, states, strict=True)):
            raise ValueError(f"{where}: the kept scores do not match their settings.")
        return states

    def add(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        for side, state in zip(self.sides, states, strict=True):
            side.add(state)

    def fill_from(self, grids: "Stream") -> None:
        """Take over the state of samples that were of one size, as meshes."""
        grids.check_whole()
        cells = math.prod(self.recipe.guarantee.field)
        self.add([side.as_meshes(cells) for side in grids.sides])

    def radii(self, alphas: Sequence[Fraction]) -> tuple[list[Tensor], Tensor]:
        """Each side's radii [alphas, groups], and the observed samples [groups]."""
        self.check_whole()
        found = [side.radii([alpha / len(self.sides) for alpha in alphas]) for side in self.sides]
        return [radii for radii, _ in found], found[0][1]

    def settings(self) -> dict[str, Any]:
        return asdict(self.batches) | field_settings(self.recipe.guarantee)

    def tensors(self) -> dict[str, Tensor]:
        self.check_whole()
        guarantee = self.recipe.guarantee
        state = {
            f"{name}.{i}": tensor
            for i, side in enumerate(self.sides)
            for name, tensor in side.tensors().items()
        }
        state["gives_tensors"] = torch.tensor([self.recipe.tensors], device="cpu")
        if self.listed:
            state["listed"] = torch.tensor([True], device="cpu")
        if (probe := self.recipe.probe(self._like)) is not None:
            state["score_probe"] = probe
        if guarantee.labels is not None:
            state["labels"] = guarantee.labels.pack()
        return state if guarantee.mask is None else state | {"mask": guarantee.mask}

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Ctrl-C or a lack of memory can stop a change halfway, and must not give a wrong band."""
        self._half_changed = True
        yield
        self._half_changed = False

    def check_whole(self) -> None:
        if self._half_changed:
            raise ValueError(
                "Calibrator: an update or merge was interrupted halfway, so this state is not "
                "that of any set of samples. Load a saved one, or start again."
            )


def field_settings(guarantee: Guarantee) -> dict[str, Any]:
    return {
        "the labelling": labels_fingerprint(guarantee.labels),
        "over": list(guarantee.over),
        "weights": fingerprint(guarantee.weights),
        **mask_setting(guarantee),
    }


def mask_setting(guarantee: Guarantee) -> dict[str, Any]:
    return {"the mask without a sample axis": fingerprint(guarantee.mask)}
