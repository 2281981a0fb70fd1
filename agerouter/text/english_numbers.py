"""Normalization of English numerals and number words to one spoken form, digit by digit."""

import re
from collections.abc import Callable, Iterable

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SCALE_WORDS = ("thousand", "million", "billion", "trillion")
SCALE_ABBREVIATIONS = {"k": "thousand", "m": "million", "bn": "billion"}
CURRENCY_WORDS = {"$": "dollar", "£": "pound", "€": "euro", "¥": "yen", "₹": "rupee"}
TEMPERATURE_SCALES = {"c": "celsius", "f": "fahrenheit"}
UNIT_WORDS = {
    "km": "kilometer", "m": "meter", "cm": "centimeter", "mm": "millimeter", "ft": "foot",
    "feet": "foot", "kg": "kilogram", "kilo": "kilogram", "g": "gram", "mg": "milligram",
    "lb": "pound", "oz": "ounce", "l": "liter", "ml": "milliliter", "mph": "mile per hour",
    "kph": "kilometer per hour", "mi": "mile", "hr": "hour", "min": "minute", "p": "pence",
    "kb": "kilobyte", "mb": "megabyte", "gb": "gigabyte", "hz": "hertz", "kw": "kilowatt",
}  # fmt: skip

# These are fragments of regular expressions.
_DIGIT = rf"(?:\d|{'|'.join(DIGIT_WORDS)})"
_SCALE = rf"(?:hundred|{'|'.join(SCALE_WORDS)})"
_NUMBER = (
    rf"(?:\d+|{'|'.join(DIGIT_WORDS)}|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    rf"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|{_SCALE})"
)
_CURRENCY_SIGN = f"[{''.join(CURRENCY_WORDS)}]"
_CURRENCY_WORD = "|".join(CURRENCY_WORDS.values())
_UNIT = "|".join(
    sorted({*UNIT_WORDS, *UNIT_WORDS.values(), *CURRENCY_WORDS.values(), "cent", "degree"})
)

NUMBER_PATTERN = re.compile(_NUMBER)
# This also matches the words that mean zero only in a number.
POSSIBLE_NUMBER_PATTERN = re.compile(rf"\b(?:{_NUMBER}|oh?|nought)\b")

type Replacement = str | Callable[[re.Match[str]], str]
type SubstitutionRules = list[tuple[re.Pattern[str], Replacement]]


def expand_numeral_punctuation(text: str) -> str:
    """Convert the signs and punctuation of numerals to words, before punctuation is removed."""
    return _apply_rules(_PUNCTUATION_RULES, text)


def normalize_numbers(text: str, parse_numbers: Callable[[list[str]], Iterable[str]]) -> str:
    """Rewrite each number in `text` as its digits' words.

    Args:
        text: Lower-case words without punctuation.
        parse_numbers: Whisper's converter from number words to numerals.

    Returns:
        The text, with irregular spacing.
    """
    words = _apply_rules(_PREPARSING_RULES, text).split()
    parsed_text = " ".join(parse_numbers(words)).lower()
    return _apply_rules(_SPELLING_RULES, parsed_text)


def _compile_rules(*rules: tuple[str, Replacement]) -> SubstitutionRules:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


def _apply_rules(rules: SubstitutionRules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _spell_digits(numeral: str) -> str:
    return "".join(f" {DIGIT_WORDS[int(digit)]} " for digit in numeral if digit.isdecimal())


def _expand_currency_amount(match: re.Match[str]) -> str:
    """Order an amount as it is spoken: '$2.50' is '2 dollar 50', and '$0.50' is '50 cent'."""
    sign, amount, scale = match.groups()
    currency_word = CURRENCY_WORDS[sign]
    integer_part, _, cents = amount.partition(".")
    if scale or len(cents) != 2:
        scale_word = SCALE_ABBREVIATIONS.get(scale, scale or "")
        return f" {amount} {scale_word} {currency_word} "
    if not integer_part.strip("0"):
        subunit_word = "pence" if sign == "£" else "cent"
        return f" {int(cents)} {subunit_word} "
    return f" {integer_part} {currency_word} {int(cents) or ''} "


def _spell_numeral(match: re.Match[str]) -> str:
    """Spell each digit, except for a round number's zeros: a million is not seven words."""
    numeral = match[0].replace(" ", "")
    if numeral.startswith("."):
        return " point " + _spell_digits(numeral)
    trailing_zero_count = len(numeral) - len(numeral.rstrip("0"))
    zero_group_count = min(trailing_zero_count // 3, len(SCALE_WORDS))
    if not zero_group_count or numeral.startswith("0"):
        return _spell_digits(numeral)
    leading_digits = numeral[: -3 * zero_group_count]
    return f"{_spell_digits(leading_digits)}{SCALE_WORDS[zero_group_count - 1]} "


def _replace_oh_with_zero(match: re.Match[str]) -> str:
    return re.sub(r"\boh?\b", "zero", match[0])


def _replace_oh_among_digits(match: re.Match[str]) -> str:
    return _replace_oh_with_zero(match) if re.search(_DIGIT, match[0]) else match[0]


_PUNCTUATION_RULES = _compile_rules(
    (r"(?<=\d),(?=\d{3}(?!\d))", ""),  # Any other comma only separates digits.
    (r"(?<![\w.])\d+(?:\.\d+){2,}", lambda match: match[0].replace(".", " ")),
    (r"\b(\d\d?)\.(\d\d)(?= ?[ap]\.? ?m\b)", r"\1:\2"),
    (r"\b(\d\d?):00(?![\d:])", r"\1"),
    (r"\b0(?=\d:\d\d)", ""),
    (rf"(?<![^\s])-(?={_CURRENCY_SIGN}?\.?\d)", "minus "),
    (rf"(?<![\d.])(\d+(?:\.\d+)?) ?({_CURRENCY_SIGN})(?! ?\d)", r"\2\1"),
    (rf"({_CURRENCY_SIGN}) ?(\d+(?:\.\d+)?)(?: ?({_SCALE}|k|m|bn)\b)?", _expand_currency_amount),
    (r"(?:(?<=\d)|(?<!\S))\.(\d+)", lambda match: f" point {_spell_digits(match[1])}"),
    (r"° ?([cf])\b", lambda match: f" degree {TEMPERATURE_SCALES[match[1]]}"),
    (r"km/h\b", "kph"),
    (r"(?<=\d) ?mm\b", " millimeter"),  # Without a numeral, "mm" is a filler.
    (r"(?<=[a-z])(?=\d)|(?<=\d)(?!(?:st|nd|rd|th|s)\b)(?=[a-z])", " "),
    (r"(?<=\d0)'s\b", "s"),
)
# These rules prepare the text for Whisper's number parser. It leaves upper-case words unchanged,
# and ends a number at "|".
_PREPARSING_RULES = _compile_rules(
    (r"\bnought\b", "zero"),
    (
        rf"\b({_NUMBER}|point|double|triple)((?: oh?)+)(?= {_NUMBER}\b)|\b(point|double)( oh?)\b",
        _replace_oh_with_zero,
    ),
    (rf"\b(?:(?:{_DIGIT}|oh?|point)\b ?){{3,}}", _replace_oh_among_digits),
    (rf"\b({_NUMBER}) (?:o ?clock)\b", r"\1"),
    (rf"\b({_NUMBER}) ([ap]) m\b", r"\1 \2m"),
    (rf"\ba (?={_SCALE}\b)", "one "),
    (rf"\b({_NUMBER}) and a half\b", r"\1 point five"),
    (rf"\bnegative (?={_NUMBER}\b)", "minus "),
    (rf"\b({_SCALE}) and (?=(?:{_NUMBER} ){{1,2}}\1\b)", r"\1 AND "),  # This is a range.
    (rf"\bpoint\b(?! (?!{_SCALE}){_NUMBER}\b)", "POINT"),
    (rf"\b({_NUMBER})(?<!ty)(?<!hundred) second\b", r"\1 | second"),
    # An integer would not preserve these digits.
    (r"\b0\d+\b|\d{19,}", lambda match: " ".join(match[0])),
    (rf"(?<=\d) (?!{_SCALE}\b|point\b|\|)", " | "),  # "at 10, one left" must not become 11.
)
_SPELLING_RULES = _compile_rules(
    (r" \|", ""),
    (r"\b([2-9])0 2nd\b", r"\g<1>2nd"),  # The parser reads "thirty second" as an ordinal.
    (rf"(?<=\d) ({_UNIT}|mile)s?\b", lambda match: f" {UNIT_WORDS.get(match[1], match[1])}"),
    (rf"(?<=\d) ({_CURRENCY_WORD}) (?:and )?(\d\d?) (?:cent|pence)\b", r" \1 \2"),
    (r"(?<![\d.])0 ?\.(?=\d)", "."),
    (r"\.?\b\d+(?: \d+)*\b", _spell_numeral),
    (r"\.", " point "),
)
