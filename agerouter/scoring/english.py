"""Normalization of English text, with Whisper's tables of contractions and spellings."""

import functools
import re
import unicodedata
from typing import Any

import regex

from agerouter.text.disfluencies import remove_disfluencies
from agerouter.text.english_numbers import (
    CURRENCY_WORDS,
    POSSIBLE_NUMBER_PATTERN,
    expand_numeral_punctuation,
    normalize_numbers,
)

SYMBOL_WORDS = {"%": "percent", "¢": "cent", "°": "degree", "&": "and", "+": "plus", "=": "equals"}
WHISPER_FILLERS = ("hmm", "mm", "uh", "um")  # These are always removed, as Whisper removes them.
WORD_PATTERN = re.compile(r"[^\W_]+|[%¢°&+=$£€¥₹]")
# This matches every text to which one of Whisper's expansions of contractions and titles applies.
CONTRACTION_PATTERN = re.compile(
    r"['<\[(]|\b(?:wanna|gotta|gonna|imma|[wcs]h?oulda|mrs?|st|dr|prof|capt|gov|ald|gen|sen|rep"
    r"|pres|rev|hon|asst|assoc|lt|col|jr|sr|esq)\b"
)
# An "'s" is a verb or "us" after a word that has no possessive of that form, or before a word that
# cannot follow a possessive. Punctuation is skipped, because only one of two texts may have it.
_CONTRACTED_S = (
    r"\b(?:he|she|it|that|this|there|here|who|what|where|when|why|how|let)'s\b"
    r"|\b\w+'s(?=\W+(?:a|an|the|not|been|got|my|your|his|her|our|their)\b)"
)
# Group 1 is a contraction, and group 2 the noun of a possessive.
APOSTROPHE_S_PATTERN = re.compile(rf"({_CONTRACTED_S})|\b(\w+)'s\b")


def normalize_english(text: str, *, ignore_disfluencies: bool) -> list[str]:
    """Expand contractions, standardize spellings, and spell numbers digit by digit.

    Args:
        text: Case-folded text.
        ignore_disfluencies: Whether to remove all fillers and immediate repetitions.

    Returns:
        The words, without accents or punctuation.
    """
    normalizer = _load_english_normalizer()
    if not text.isascii():
        text = regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFD", text))
    if re.search(r"\d", text):
        text = expand_numeral_punctuation(text)
    if CONTRACTION_PATTERN.search(text):
        text = _expand_contractions(text)
    spellings = normalizer.standardize_spellings.mapping
    words = [spellings.get(word, word) for word in WORD_PATTERN.findall(text)]
    words = [word for word in words if word not in WHISPER_FILLERS]
    text = " ".join(remove_disfluencies(words, "en") if ignore_disfluencies else words)
    text = re.sub(r"\bper cent\b", "percent", text)
    number_parser = normalizer.standardize_numbers
    if not number_parser.words.isdisjoint(words) or POSSIBLE_NUMBER_PATTERN.search(text):
        text = normalize_numbers(text, number_parser.process_words)
    return text.split()


def _expand_contractions(text: str) -> str:
    text = re.sub(r"\s+'(?=(?:s|t|d|m|re|ll|ve)\b)", "'", text)
    # Whisper would expand a possessive to "is". It becomes one word instead, as "dogs'" does.
    text = APOSTROPHE_S_PATTERN.sub(lambda match: match[1] or f"{match[2]}s", text)
    for pattern, expansion in _load_english_normalizer().replacers.items():
        text = re.sub(pattern, expansion, text)
    return text


@functools.cache
def _load_english_normalizer() -> Any:
    from whisper.normalizers import EnglishTextNormalizer

    normalizer = EnglishTextNormalizer()
    # The parser would convert units and signs to symbols, losing some, and every "oh" to zero.
    number_parser = normalizer.standardize_numbers
    number_parser.words -= {*number_parser.preceding_prefixers, *number_parser.following_prefixers}
    number_parser.words -= {*number_parser.suffixers, "o", "oh"}
    spellings = normalizer.standardize_spellings.mapping
    spellings["archaeology"] = "archeology"  # Whisper's entry contains markup.
    spellings["ok"] = "okay"
    spellings |= SYMBOL_WORDS | CURRENCY_WORDS
    return normalizer
