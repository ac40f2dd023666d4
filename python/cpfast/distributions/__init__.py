"""Predictive distributions for each cell, from its sorted signed scores."""
