"""Word fragments, fillers and immediate repetitions, which scoring removes and CHAT marks."""

import itertools
import re
from collections.abc import Iterator, Sequence

import regex

from agerouter.text.english_numbers import NUMBER_PATTERN, POSSIBLE_NUMBER_PATTERN

FILLER_PATTERNS = {
    "en": "u+[hm]+|e+r+m*|e+h+m*|em+|a+h+|h+m+|m+h*m+|huh",
    "de": "[äö]+h+m*|ehm+|h+m+|m+h*m+",
    "fr": "h?eu+h+|h+u?m+|m+h*m+",
    "zh": "[嗯呃]",
}
# In any other language, "um" and "er" may be words.
DEFAULT_FILLER_PATTERN = "u+h+m*|e+h+m*|h+m+|m+h*m+|э+м*"
MAX_REPETITION_WORDS = 8
FRAGMENT_PATTERN = regex.compile(
    r"(?<!\S)&[+=-]?\p{L}\S*"  # CHAT's notation: &+fr
    r"|(?<![\w'])\p{L}[\w']*-(?![\w-])"  # wen- went
    r"|(?<![\w'])(\p{L}+)-(?=\1)"  # w-w-went
    r"|(?<![\w'])(?<!\d ?)([b-df-hj-np-tv-xz]{1,3})[ ,.]+(?=\2)"  # w went
)


def remove_fragments(text: str) -> str:
    """Replace each word fragment in the lower-case, still punctuated `text` with a space."""
    return FRAGMENT_PATTERN.sub(" ", text)


def remove_disfluencies(words: Sequence[str], language: str | None) -> list[str]:
    """Remove fillers, and reduce an immediately repeated word or phrase to one occurrence.

    Args:
        words: Lower-case words without punctuation.
        language: The standard code that selects the fillers, or None if it is unknown.

    Returns:
        The remaining words.
    """
    words = [word for word in words if not is_filler(word, language)]
    repeated_indices = set(itertools.chain(*find_repetitions(words)))
    return [word for index, word in enumerate(words) if index not in repeated_indices]


def is_filler(word: str, language: str | None) -> bool:
    """Return whether the lower-case `word` is a filled pause in the standard code `language`."""
    return bool(re.fullmatch(FILLER_PATTERNS.get(language or "", DEFAULT_FILLER_PATTERN), word))


def find_repetitions(words: Sequence[str]) -> Iterator[list[int]]:
    """Yield the indices of each phrase of `words` that is repeated immediately.

    A phrase may enclose an earlier result, whose indices it lacks.
    """
    fluent_words: list[str] = []
    fluent_indices: list[int] = []
    for index, word in enumerate(words):
        fluent_words.append(word)
        fluent_indices.append(index)
        length = _find_repetition_length(fluent_words)
        if not length:
            continue
        adjacent_words = [*fluent_words[-3:-2], *words[index + 1 : index + 2]]
        if not _is_part_of_number(fluent_words[-length:], adjacent_words):
            yield fluent_indices[-2 * length : -length]
            del fluent_indices[-2 * length : -length]
            del fluent_words[-length:]


def _find_repetition_length(words: list[str]) -> int:
    """Return the word count of the shortest phrase that `words` ends with twice, or 0."""
    if words[-1] not in words[-MAX_REPETITION_WORDS - 1 : -1]:
        return 0
    for length in range(1, MAX_REPETITION_WORDS + 1):
        if words[-length:] == words[-2 * length : -length]:
            return length
    return 0


def _is_part_of_number(repeated_words: list[str], adjacent_words: list[str]) -> bool:
    """Tell a number ("five five five", "twenty twenty") from a disfluency ("two two cats")."""
    if not all(map(NUMBER_PATTERN.fullmatch, repeated_words)):
        return False
    if len(repeated_words) > 1 or repeated_words == ["twenty"]:
        return True
    return any(map(POSSIBLE_NUMBER_PATTERN.fullmatch, adjacent_words))
