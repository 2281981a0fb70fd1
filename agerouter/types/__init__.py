"""Frozen records that several packages share. Nothing here imports torch or does I/O."""
