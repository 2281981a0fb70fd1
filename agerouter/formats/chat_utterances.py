"""An utterance in CHAT's notation, which has no numerals and reserves most punctuation."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from agerouter.formats.participants import TimedText, TimedUtterance
from agerouter.languages import parse_language_code
from agerouter.text.disfluencies import find_repetitions, is_filler
from agerouter.text.english_numbers import CURRENCY_WORDS
from agerouter.text.numerals import spell_english_ordinal, spell_numerals

WORD_PATTERN = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*(?:['-][\p{L}\p{M}\p{N}]+)*")
SPELLED_PATTERN = regex.compile(r"[\d%&\p{Sc}]")  # the original is kept as an explanation
ORIGINAL_PATTERN = regex.compile(r"[\w%&\p{Sc}](?:[\w%&\p{Sc}.,:/'-]*[\w%&\p{Sc}])?")
FIRST_PERSON_PATTERN = re.compile(r"I(?:'\w+)?")
TERMINATOR_PATTERN = re.compile(
    r"(?:(?P<ellipsis>\.\.\.|…)|(?P<question>[?\uff1f])|(?P<exclamation>[!\uff01]))\W*$"
)
TERMINATORS = {"ellipsis": "+...", "question": "?", "exclamation": "!", None: "."}
ENGLISH_ORDINAL_PATTERN = re.compile(r"\b(\d{1,9})(?:st|nd|rd|th)\b")
ENGLISH_SYMBOL_WORDS = {"%": "percent", "&": "and"}


@dataclass
class _ChatWord:
    """A spoken `word`, and the codes that are written before and after it."""

    word: TimedText
    prefix: str = ""
    suffix: str = ""
    has_comma: bool = False
    is_disfluent: bool = False
    is_spelled: bool = False


class UtteranceFormatter:
    """Formats the `utterances` of one transcript.

    CLAN takes a capitalised word for a proper noun. So an utterance's first word keeps its capital
    only if it also has one elsewhere in an utterance.
    """

    def __init__(self, utterances: Sequence[TimedUtterance]) -> None:
        self._inner_words = {
            word for utterance in utterances for word in WORD_PATTERN.findall(utterance.text)[1:]
        }

    def format_tiers(self, utterance: TimedUtterance) -> tuple[str, str]:
        """Return the content of the main tier, and of the %wor tier if the words have times."""
        language = parse_language_code(utterance.language)
        items = utterance.words or [
            TimedText(utterance.start_ms, utterance.end_ms, text) for text in utterance.text.split()
        ]
        words = [word for item in items for word in _split_item(item, language)]
        if not words:
            return f"0 . {_format_bullet(utterance)}", ""
        first = words[0].word
        words[0].word = TimedText(first.start_ms, first.end_ms, self._decapitalize(first.text))
        _mark_disfluencies(words, language)
        match = TERMINATOR_PATTERN.search(utterance.text)
        terminator = TERMINATORS[match.lastgroup if match else None]
        texts = []
        for word in words:
            texts.append(word.prefix + word.word.text + word.suffix)
            if word.has_comma and not word.is_disfluent and word is not words[-1]:
                texts.append(",")
        main_tier = " ".join([*texts, terminator, _format_bullet(utterance)])
        timed_texts = [f"{word.word.text} {_format_bullet(word.word)}" for word in words]
        return main_tier, " ".join([*timed_texts, terminator]) if utterance.words else ""

    def _decapitalize(self, word: str) -> str:
        has_own_capital = word in self._inner_words or FIRST_PERSON_PATTERN.fullmatch(word)
        return word if has_own_capital or word[1:] != word[1:].lower() else word.lower()


def _split_item(item: TimedText, language: str | None) -> Iterator[_ChatWord]:
    """Yield the spoken words of `item`, which share its time equally."""
    text = item.text.replace("\u2019", "'")
    is_spelled = SPELLED_PATTERN.search(text)
    spoken_text = _spell_symbols(text, language) if is_spelled else text
    texts = WORD_PATTERN.findall(regex.sub(r"(?<=\b\p{L})\.(?=\p{L}\b)", "", spoken_text))
    duration_ms = item.end_ms - item.start_ms
    times = [item.start_ms + duration_ms * index // len(texts) for index in range(len(texts))]
    spans = itertools.pairwise([*times, item.end_ms])
    words = [_ChatWord(TimedText(*span, word)) for span, word in zip(spans, texts, strict=True)]
    if not words:
        return
    words[-1].has_comma = text.endswith(",")
    if is_spelled:
        for word in words:
            word.is_spelled = True
        _add_code(words, f"[= {' '.join(ORIGINAL_PATTERN.findall(text))}]")
    elif len(words) == 1 and text.endswith("-"):
        words[0].prefix = "&+"  # a fragment
        words[0].is_disfluent = True
    yield from words


def _spell_symbols(text: str, language: str | None) -> str:
    """Write out the numerals in `text`, and in English also ordinals and common symbols."""
    text = re.sub(r"(?<![\d.,])0\d+", lambda match: " ".join(match[0]), text)
    if language == "en":
        text = ENGLISH_ORDINAL_PATTERN.sub(lambda match: spell_english_ordinal(int(match[1])), text)
        for symbol, word in CURRENCY_WORDS.items():
            plural = "" if word == "yen" or re.search(r"(?<![\d.,])1(?![.,]?\d)", text) else "s"
            text = re.sub(rf"{re.escape(symbol)}([\d.,]*\d)?", rf"\1 {word}{plural} ", text)
        for symbol, word in ENGLISH_SYMBOL_WORDS.items():
            text = text.replace(symbol, f" {word} ")
    return spell_numerals(text, language)


def _mark_disfluencies(words: Sequence[_ChatWord], language: str | None) -> None:
    """Mark the fillers among `words`, and each phrase that is then repeated."""
    for word in words:
        if not word.is_disfluent and is_filler(word.word.text.lower(), language):
            word.prefix += "&-"
            word.is_disfluent = True
    fluent_words = [word for word in words if not word.is_disfluent]
    # A numeral's words may recur, like "zero zero", so each gets a distinct text.
    texts = [
        f"{index}." if word.is_spelled else word.word.text.lower()
        for index, word in enumerate(fluent_words)
    ]
    for indices in find_repetitions(texts):
        phrase = fluent_words[indices[0] : indices[-1] + 1]
        _add_code(phrase, "[/]")
        phrase[-1].is_disfluent = True


def _add_code(words: Sequence[_ChatWord], code: str) -> None:
    """Write `code` after `words`, with angle brackets around several."""
    if len(words) > 1:
        words[0].prefix = f"<{words[0].prefix}"
        words[-1].suffix += ">"
    words[-1].suffix += f" {code}"


def _format_bullet(item: TimedText) -> str:
    return f"\x15{item.start_ms}_{item.end_ms}\x15"
