"""Arrays in, validated once, and sent to the CPU kernels, the CUDA kernels or plain PyTorch."""

from cpfast.kernels.inputs import Intervals, Rank, Reduction, ScoreKind, Source
from cpfast.kernels.mesh_table import Meshes
from cpfast.kernels.moments import Moments
from cpfast.kernels.operations.bounds import bounds
from cpfast.kernels.operations.coverage import coverage
from cpfast.kernels.operations.ensemble_sums import ensemble_sums
from cpfast.kernels.operations.gaussian_sums import gaussian_sums
from cpfast.kernels.operations.keep_largest import keep_largest
from cpfast.kernels.operations.meshes import reduce_meshes, select_meshes, whole_units
from cpfast.kernels.operations.reduce_groups import reduce_groups
from cpfast.kernels.operations.scores import scores
from cpfast.kernels.operations.select import select
from cpfast.kernels.operations.select_pooled import select_pooled

__all__ = [
    "Intervals",
    "Meshes",
    "Moments",
    "Rank",
    "Reduction",
    "ScoreKind",
    "Source",
    "bounds",
    "coverage",
    "ensemble_sums",
    "gaussian_sums",
    "keep_largest",
    "reduce_groups",
    "reduce_meshes",
    "scores",
    "select",
    "select_meshes",
    "select_pooled",
    "whole_units",
]
