"""Arrays in, validated once, and sent to the CPU kernels, the CUDA kernels or plain PyTorch."""

from cpfast.kernels.inputs import Intervals, Rank, Reduction, ScoreKind, Source
from cpfast.kernels.mesh_table import Meshes
from cpfast.kernels.moments import Moments
from cpfast.kernels.operations.bounds import bounds
from cpfast.kernels.operations.coverage import coverage
from cpfast.kernels.operations.crps import crps
from cpfast.kernels.operations.ensemble_sums import ensemble_sums
from cpfast.kernels.operations.gaussian_sums import gaussian_sums
from cpfast.kernels.operations.keep_largest import keep_largest
from cpfast.kernels.operations.look_up import look_up
from cpfast.kernels.operations.meshes import reduce_meshes, select_meshes, whole_units
from cpfast.kernels.operations.reduce_groups import reduce_groups
from cpfast.kernels.operations.scores import scores
from cpfast.kernels.operations.select import select
from cpfast.kernels.operations.select_pooled import select_pooled
from cpfast.kernels.operations.sort import sort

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
    "crps",
    "ensemble_sums",
    "gaussian_sums",
    "keep_largest",
    "look_up",
    "reduce_groups",
    "reduce_meshes",
    "scores",
    "select",
    "select_meshes",
    "select_pooled",
    "sort",
    "whole_units",
]
