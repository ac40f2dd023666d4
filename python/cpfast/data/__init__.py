"""Trajectories and meshes from users' files, truths from a record, and generated flows."""

from cpfast.data.generate import generate_navier_stokes
from cpfast.data.meshes.opening import open_meshes
from cpfast.data.opening import open_trajectories
from cpfast.data.pairing.forecasts import pair
from cpfast.data.trajectories import Trajectories

__all__ = ["Trajectories", "generate_navier_stokes", "open_meshes", "open_trajectories", "pair"]
