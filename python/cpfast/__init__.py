"""Conformal bands for neural-operator rollouts."""
