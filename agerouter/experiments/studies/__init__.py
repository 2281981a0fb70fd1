"""Replications of published experiments, reported with the published values."""
