"""How a recogniser needs a recording divided into chunks."""

from typing import NamedTuple


class ChunkingConfig(NamedTuple):
    """The limits by which a long turn is divided into chunks.

    Attributes:
        max_seconds: The maximum duration of a chunk.
        max_pause_seconds: A longer pause ends the chunk.
        overlap_seconds: The audio that a chunk repeats from the previous one. It needs
            `always_times_words`.
        always_times_words: Whether every hypothesis has a `TokenizedWord` for each word, whatever
            the decoding options are. A chunk may then hold several turns.
        max_pack_seconds: The typical maximum duration of a pack of one speaker's chunks, or 0 if
            the recogniser takes no context. It needs `always_times_words`.
    """

    max_seconds: float
    max_pause_seconds: float
    overlap_seconds: float = 0.0
    always_times_words: bool = False
    max_pack_seconds: float = 0.0

    @property
    def takes_context(self) -> bool:
        """Whether the recogniser uses the `packed_spans` and the `context` of an `AudioChunk`."""
        return self.max_pack_seconds > 0
