"""Transcript formats: one module for each, with its reader and writer, and a registry."""
