"""Measurements of a finished recipe beyond its main table, each with a Markdown report."""
