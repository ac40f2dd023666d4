"""Calibrated bands: what they hold, and how they are applied, changed and stored."""
