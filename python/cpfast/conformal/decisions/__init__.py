"""Decisions with a guarantee: where a threshold may be passed, and which samples to accept."""
