"""Decode once, score, compare and report."""
