"""Normalization of text to the words that are scored, so that orthography causes no errors."""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import regex

from agerouter.languages import parse_language_code
from agerouter.scoring.english import normalize_english
from agerouter.text.disfluencies import remove_disfluencies, remove_fragments
from agerouter.text.english_numbers import DIGIT_WORDS
from agerouter.text.numerals import OPTIONAL_MARK_PATTERN, spell_numerals

# Results store this version. Increment it with any change to the normalized words.
NORMALIZER_VERSION = "agerouter-3"

COMMON_ENGLISH_WORDS = {
    *DIGIT_WORDS, "the", "and", "you", "that", "it", "with", "this", "are", "she", "they", "not",
}  # fmt: skip
MAX_WORDS_PER_COMMON_WORD = 20  # In English text, over 5% of the words are common words.
MAX_INFERENCE_TEXT_COUNT = 1000

# This matches any bracketed annotation, and a terminal's color codes.
TAG_PATTERN = re.compile(r"\x1b\[[\d;]*m|<(?!\s)[^<>]*>|\[[^\[\]]*\]|\{[^{}]*\}|\([^()]*\)")
# This matches one grapheme of a script that has no spaces between words.
UNSPACED_PATTERN = regex.compile(
    r"((?=[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])\X)"
)
ASCII_PUNCTUATION_TABLE = str.maketrans("\u2018\u2019\u02bc\u2010\u2212\u200b", "'''-- ")


# The same text is normalized for scoring, for alignment and for output.
@functools.lru_cache(maxsize=1 << 19)
def normalize_text(
    text: str, language: str | None = "en", *, ignore_disfluencies: bool = False
) -> tuple[str, ...]:
    """Convert a reference or a hypothesis to the words that are scored.

    Args:
        text: The text, with any case, punctuation and bracketed annotations.
        language: A language code or name, or None to apply no language's rules.
        ignore_disfluencies: Whether to remove fillers, word fragments and immediate repetitions.

    Returns:
        The words. In a script without spaces, each character is a word.
    """
    language_code = parse_language_code(language)
    text = unicodedata.normalize("NFKC", text)
    if language_code in ("tr", "az"):
        text = text.replace("I", "\u0131")  # In these languages, its lower case has no dot.
    text = TAG_PATTERN.sub(" ", text.casefold())
    if not text.isascii():
        text = OPTIONAL_MARK_PATTERN.sub("", text.translate(ASCII_PUNCTUATION_TABLE))
    if ignore_disfluencies:
        text = remove_fragments(text)
    if language_code == "en":
        words = normalize_english(text, ignore_disfluencies=ignore_disfluencies)
    else:
        words = _normalize_other_language(text, language_code)
        if ignore_disfluencies:
            words = remove_disfluencies(words, language_code)
    return tuple(map(sys.intern, words))


def infer_text_language(texts: Iterable[str]) -> str | None:
    """Return "en" if `texts` have enough common English words, and otherwise None."""
    sample_text = " ".join(itertools.islice(texts, MAX_INFERENCE_TEXT_COUNT))
    words = re.findall(r"\w+", sample_text.lower())
    common_word_count = sum(1 for word in words if word in COMMON_ENGLISH_WORDS)
    return "en" if MAX_WORDS_PER_COMMON_WORD * common_word_count > len(words) else None


def is_unspaced(words: Sequence[str]) -> bool:
    """Return whether most normalized `words` are single characters, so that the WER is a CER."""
    character_count = sum(
        1 for word in words if not word.isascii() and UNSPACED_PATTERN.match(word)
    )
    return 2 * character_count > len(words)


def _normalize_other_language(text: str, language: str | None) -> list[str]:
    """Split `text` into words, keeping the combining marks that Whisper's normalizer removes."""
    text = spell_numerals(text, language)
    if language != "ja" and regex.search(r"\p{Han}", text):
        text = _load_chinese_simplifier().convert(text)
        text = text.replace("著", "着")  # Taiwan uses the first character for both.
    if language == "ru":
        text = text.replace("\u0451", "\u0435")  # The diaeresis is optional.
    text = regex.sub(r"[%\p{Sc}]", r" \g<0> ", text)
    text = regex.sub(r"(?![%\p{Sc}])[\p{P}\p{S}\p{Cc}]", " ", text)
    return UNSPACED_PATTERN.sub(r" \1 ", text).split()


@functools.cache
def _load_chinese_simplifier() -> Any:
    from opencc import OpenCC

    return OpenCC("t2s")
