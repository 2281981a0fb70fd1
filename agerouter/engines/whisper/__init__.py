"""Whisper: an encoder-decoder transformer, run on full 30 s windows and on shorter ones."""
