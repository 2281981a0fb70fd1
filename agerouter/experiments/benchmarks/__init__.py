"""Measurements of speed and memory, each of which returns a Markdown report."""
