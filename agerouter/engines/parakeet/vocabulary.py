"""Parakeet's languages, and the subwords in which each may be written."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # the prefix of a word's first subword
ENGLISH_SUBWORD_PATTERN = re.compile(rf"[ -;=?-~é£€{SPACE}]+")
CONTROL_SUBWORD_PATTERN = re.compile(r"<.*>")
LATIN_LANGUAGES = (
    "cs", "da", "de", "es", "et", "fi", "fr", "hr", "hu", "it",
    "lt", "lv", "mt", "nl", "pl", "pt", "ro", "sk", "sl", "sv",
)  # fmt: skip
# The model takes no language, so the search suppresses the subwords of other scripts.
# English counts as a separate script, which also excludes the other Latin letters.
LANGUAGE_SCRIPTS = (
    {"en": "ENGLISH", "el": "GREEK"}
    | dict.fromkeys(("bg", "ru", "uk"), "CYRILLIC")
    | dict.fromkeys(LATIN_LANGUAGES, "LATIN")
)


def is_in_script(subword: str, script: str) -> bool:
    """Return whether every letter of `subword` belongs to `script`, a value of LANGUAGE_SCRIPTS."""
    if script == "ENGLISH":
        return bool(ENGLISH_SUBWORD_PATTERN.fullmatch(subword))
    if not subword or CONTROL_SUBWORD_PATTERN.fullmatch(subword):
        return False
    letters = filter(str.isalpha, subword)
    return all(unicodedata.name(letter, "").startswith(script) for letter in letters)


class SubwordVocabulary:
    """The subwords of a model.

    Attributes:
        tokenizer: The model's tokenizer.
        subwords: The subword of each token id below the blank's.
    """

    def __init__(self, tokenizer: Tokenizer, blank_id: int) -> None:
        self.tokenizer = tokenizer
        self.subwords = [tokenizer.id_to_token(token_id) or "" for token_id in range(blank_id)]

    def encode_text(self, text: str, language: str = "en") -> list[int]:
        """Return the token ids of `text`, without subwords outside the script of `language`."""
        text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        script = LANGUAGE_SCRIPTS[language]
        return [
            token_id
            for token_id in self.tokenizer.encode(text).ids
            if token_id < len(self.subwords) and is_in_script(self.subwords[token_id], script)
        ]

    def join_subwords(self, token_ids: Iterable[int]) -> str:
        """Return the text of `token_ids`, with a space before each word."""
        return "".join(self.subwords[token_id] for token_id in token_ids).replace(SPACE, " ")

    def find_token_ids(self, subwords: Iterable[str]) -> list[int]:
        """Return the ids of those `subwords` that the vocabulary has."""
        return [self.subwords.index(subword) for subword in subwords if subword in self.subwords]
