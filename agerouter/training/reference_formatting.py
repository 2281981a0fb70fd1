"""Format reference transcripts in the base model's style, with word times where it is correct.

A corpus may write "LYNDA IS NINE" where the model writes "Linda is 9." Training on that would
destroy the model's case, punctuation and spelling, so a reference only corrects the hypothesis.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from agerouter.scoring import normalize_text
from agerouter.types.span import Span

SENTENCE_END_PATTERN = re.compile(
    r"[.?!。\N{FULLWIDTH QUESTION MARK}\N{FULLWIDTH EXCLAMATION MARK}।؟]$"
)
MIN_NAME_SIMILARITY = 0.8  # fraction of letters that two spellings of one name share
MIN_NAME_COUNT = 3  # times that the model must write its own spelling of a name


class TimedWord(NamedTuple):
    text: str
    span: Span | None = None  # set only if the base model recognised exactly this word


def format_references(
    references: Sequence[str | None],
    hypotheses: Sequence[Sequence[TimedWord]],
    languages: Sequence[str],
) -> list[list[TimedWord]]:
    """Rewrite each reference in the style of the base model's hypotheses.

    Args:
        references: Each clip's transcript, or None to use its hypothesis unchanged.
        hypotheses: The base model's words for each clip.
        languages: Each clip's language code.

    Returns:
        The target words of each clip.
    """
    spellings = _collect_spellings(references, hypotheses)
    targets = []
    for reference, hypothesis, language in zip(references, hypotheses, languages, strict=True):
        if reference is None:
            targets.append(list(hypothesis))
        elif reference in (reference.lower(), reference.upper()):
            targets.append(_format_uncased_reference(reference, hypothesis, language, spellings))
        else:
            targets.append(_time_cased_reference(reference, hypothesis, language))
    return targets


def _time_cased_reference(
    reference: str, hypothesis: Sequence[TimedWord], language: str
) -> list[TimedWord]:
    """Keep the style of a mixed-case `reference`, and copy only times from `hypothesis`."""
    words: list[TimedWord] = []
    for expected, actual in _align_words(reference.split(), hypothesis):
        if len(expected) == len(actual) and _is_equivalent(expected, actual, language):
            for text, word in zip(expected, actual, strict=True):
                words.append(TimedWord(text, word.span))
        else:
            words += map(TimedWord, expected)
    return words


def _format_uncased_reference(
    reference: str, hypothesis: Sequence[TimedWord], language: str, spellings: Mapping[str, str]
) -> list[TimedWord]:
    """Keep the correct words of `hypothesis`, and replace the others from `reference`."""
    words: list[TimedWord] = []
    for reference_words, actual in _align_words(reference.split(), hypothesis):
        expected = [spellings.get(_get_word_key(word), word.lower()) for word in reference_words]
        if expected and _is_equivalent(expected, actual, language):
            words += actual
            continue
        if any(character.isdigit() for character in _join_words(actual)):
            expected = [_convert_to_digit(text, language) for text in expected]
        words += map(TimedWord, expected)
    if not words:
        return words
    if hypothesis and not SENTENCE_END_PATTERN.search(words[-1].text):
        final_mark = SENTENCE_END_PATTERN.search(hypothesis[-1].text)
        if final_mark:
            words[-1] = words[-1]._replace(text=words[-1].text.rstrip(",;:") + final_mark[0])
    return _capitalize_sentences(words)


def _capitalize_sentences(words: Sequence[TimedWord]) -> list[TimedWord]:
    capitalized_words = []
    starts_sentence = True
    for word in words:
        text = word.text[0].upper() + word.text[1:] if starts_sentence else word.text
        capitalized_words.append(word._replace(text=text))
        starts_sentence = bool(SENTENCE_END_PATTERN.search(word.text))
    return capitalized_words


def _collect_spellings(
    references: Sequence[str | None], hypotheses: Sequence[Sequence[TimedWord]]
) -> dict[str, str]:
    """Map each word key to the model's commonest mid-sentence spelling of it.

    A name that the model never writes is mapped to the similar name that it writes instead.
    """
    spelling_counts = defaultdict[str, Counter[str]](Counter)
    substitution_counts = defaultdict[str, Counter[str]](Counter)
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        for previous_word, word in itertools.pairwise(hypothesis):
            if not SENTENCE_END_PATTERN.search(previous_word.text):
                spelling_counts[_get_word_key(word.text)][_strip_punctuation(word.text)] += 1
        for expected, actual in _align_words((reference or "").split(), hypothesis):
            if len(expected) == len(actual) == 1:
                substitute = _strip_punctuation(actual[0].text)
                substitution_counts[_get_word_key(expected[0])][substitute] += 1
    spellings = {key: counts.most_common(1)[0][0] for key, counts in spelling_counts.items()}
    for key, counts in substitution_counts.items():
        [(spelling, count)] = counts.most_common(1)
        is_name = spelling.istitle() and spellings.get(spelling.lower(), spelling) == spelling
        is_recognized = key in spellings or key in map(_get_word_key, counts)
        if not is_name or is_recognized or count < MIN_NAME_COUNT:
            continue
        if SequenceMatcher(None, key, spelling.lower()).ratio() >= MIN_NAME_SIMILARITY:
            spellings[key] = spelling
    return spellings


def _align_words(
    reference_words: Sequence[str], hypothesis: Sequence[TimedWord]
) -> Iterator[tuple[Sequence[str], Sequence[TimedWord]]]:
    """Yield each matching word as a pair of single words, and each differing run as one pair."""
    reference_keys = [_get_word_key(word) for word in reference_words]
    hypothesis_keys = [_get_word_key(word.text) for word in hypothesis]
    matcher = SequenceMatcher(None, reference_keys, hypothesis_keys, autojunk=False)
    for operation, expected_start, expected_end, actual_start, actual_end in matcher.get_opcodes():
        expected = reference_words[expected_start:expected_end]
        actual = hypothesis[actual_start:actual_end]
        if operation == "equal":
            for expected_word, actual_word in zip(expected, actual, strict=True):
                yield [expected_word], [actual_word]
        else:
            yield expected, actual


def _is_equivalent(expected: Sequence[str], actual: Sequence[TimedWord], language: str) -> bool:
    normalized_expected = normalize_text(" ".join(expected), language)
    return normalized_expected == normalize_text(_join_words(actual), language)


def _join_words(words: Sequence[TimedWord]) -> str:
    return " ".join(word.text for word in words)


def _convert_to_digit(word: str, language: str) -> str:
    """Return the digit that `word` spells, or `word` itself."""
    for digit in "0123456789":
        if normalize_text(digit, language) == normalize_text(word, language):
            return digit
    return word


def _strip_punctuation(word: str) -> str:
    return word.strip('.,;:?!"()')


def _get_word_key(word: str) -> str:
    return _strip_punctuation(word).lower()
