"""Timed words for the tests of sentences and chunks."""

from agerouter.types.hypothesis import TokenizedWord

WORD_SECONDS = 0.5


def make_words(text, start=0.0):
    """Return the words of `text` without pauses from `start`. A word's token id is its index."""
    return [
        TokenizedWord(
            f" {word}",
            start + index * WORD_SECONDS,
            start + (index + 1) * WORD_SECONDS,
            0.9,
            (index,),
        )
        for index, word in enumerate(text.split())
    ]
