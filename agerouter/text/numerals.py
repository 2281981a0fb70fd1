"""Numerals written out as words, in any language that Unicode has rules for."""

import functools
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

MAX_SPELLED_NUMERAL_LENGTH = 18
# This matches vowel points, stress marks, the Arabic tatweel and invisible characters.
OPTIONAL_MARK_PATTERN = regex.compile(
    r"(?<=[\p{Arabic}\p{Hebrew}\p{Syriac}])[\p{Mn}\u0640]+|(?<=\p{Cyrillic})\u0301|(?<=i)\u0307"
    r"|\p{Cf}"
)
# Group 1 is the integer part, with any thousands separators, and group 2 the fractional digits.
NUMERAL_PATTERN = re.compile(r"(\d{1,3}(?:[.,]\d{3})+(?!\d)|\d+)(?:[.,](\d+))?")


def spell_numerals(text: str, language: str | None) -> str:
    """Replace each numeral in `text` with its words in `language`, between two spaces."""

    def replace_numeral(match: re.Match[str]) -> str:
        integer_digits = re.sub("[.,]", "", match[1])
        return f" {_spell_number(integer_digits, match[2], language)} "

    return NUMERAL_PATTERN.sub(replace_numeral, text)


def spell_english_ordinal(number: int) -> str:
    """Return the ordinal of `number`, like "twenty-third"."""
    from unicode_rbnf import FormatPurpose

    return _load_number_speller("en").format_number(number, FormatPurpose.ORDINAL).text


@functools.lru_cache(maxsize=1 << 16)
def _spell_number(integer_digits: str, fractional_digits: str | None, language: str | None) -> str:
    """Spell a number by Unicode's rules for `language`, or return its numeral if there are none."""
    from unicode_rbnf.engine import RbnfError

    number = Decimal(integer_digits)
    if fractional_digits:
        number = Decimal(f"{integer_digits}.{fractional_digits}")
    speller = _load_number_speller(language)
    if speller and len(str(number)) <= MAX_SPELLED_NUMERAL_LENGTH:
        with suppress(RbnfError):
            text = speller.format_number(number if fractional_digits else int(number)).text
            return OPTIONAL_MARK_PATTERN.sub("", text).casefold()
    if fractional_digits:
        return str(number)
    return "".join(str(int(digit)) for digit in integer_digits)  # These digits are ASCII.


@functools.cache
def _load_number_speller(language: str | None) -> Any:
    from unicode_rbnf import RbnfEngine

    if not language or language not in RbnfEngine.get_supported_languages():
        return None
    return RbnfEngine.for_language(language)
