"""Numbers and disfluencies in words, which both scoring and transcript formats need."""
