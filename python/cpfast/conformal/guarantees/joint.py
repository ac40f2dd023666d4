"""All of a group at once."""

from dataclasses import fields, replace
from fractions import Fraction
from typing import Self

from torch import Tensor

from cpfast import kernels
from cpfast.conformal.guarantees.base import Guarantee
from cpfast.conformal.guarantees.cell import Cell
from cpfast.kernels import Meshes, Reduction, Source


class Joint(Guarantee):
    name = "joint"
    takes = frozenset({"over", "tails", "Quantiles", "meshes"})

    def reduce(self, source: Source) -> tuple[Tensor, Tensor]:
        return kernels.reduce_groups(source, self.group, Reduction.MAXIMUM)

    def reduce_meshes(self, meshes: Meshes) -> Tensor:
        return kernels.reduce_meshes(meshes, Reduction.MAXIMUM)[0]

    def held(self, covered: Tensor, observed: Tensor) -> Tensor:
        return covered == observed

    def describe(self, group: str, level: str) -> str:
        return f"all of {group} is covered at once with probability {level}"

    def for_part(self, alpha: Fraction, share: Fraction) -> tuple[Self, Fraction]:
        return self, alpha

    def for_single_cells(self) -> Guarantee:
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(Cell(**options), gaps="whole")
