"""Parakeet TDT: a conformer encoder, and a transducer that also predicts durations."""
