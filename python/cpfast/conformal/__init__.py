"""Ranks, guarantees and bands."""
