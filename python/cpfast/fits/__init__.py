"""Scales that are fitted to a model's errors."""
