"""Group timed words into sentences, and give each sentence its capital and its final mark."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from agerouter.types.hypothesis import Hypothesis, HypothesisSegment, TokenizedWord

SENTENCE_END_PATTERN = re.compile(r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\b[A-Z])[.?!]$")
FINAL_MARKS = ".?!"
FIRST_PERSON_PATTERN = re.compile(r"\s*i(?=('[a-z]+)?\W*$)", re.IGNORECASE)
MIN_PROBABILITY = 1e-30  # keeps a logarithm finite


def is_sentence_end(text: str) -> bool:
    """Return whether `text` ends with a final mark that is not part of an abbreviation."""
    return bool(SENTENCE_END_PATTERN.search(text))


def omits_repeat(words: Sequence[TokenizedWord], revised_words: Sequence[TokenizedWord]) -> bool:
    """Return whether `revised_words` says a word twice in succession less often than `words`.

    A model finds a repeat improbable, so a higher score is no evidence that it was not spoken.
    """
    return _count_repeats(revised_words) < _count_repeats(words)


def _count_repeats(words: Sequence[TokenizedWord]) -> int:
    return sum(first == second for first, second in itertools.pairwise(map(fold_word, words)))


def fold_word(word: TokenizedWord) -> str:
    """Return the letters and digits of `word`, in lower case."""
    return re.sub(r"\W", "", word.word).lower()


def capitalize_text(text: str) -> str:
    """Capitalise the first letter of `text`, unless its word has a capital, like "iPad"."""
    match = re.match(r"\W*(\w)(\w*)", text)
    if not match or match[2] != match[2].lower():
        return text
    return text[: match.start(1)] + match[1].title() + text[match.end(1) :]


def decapitalize_text(text: str) -> str:
    """Undo the capital that `text` got at the start of a clip, except in "I" and acronyms."""
    word = re.match(r"\s*\S*", text)
    if not word or not word[0].istitle() or FIRST_PERSON_PATTERN.match(word[0]):
        return text
    return word[0].lower() + text[word.end() :]


def add_final_mark(text: str) -> str:
    """End `text` with a full stop if it has no final mark and its script uses one."""
    stem = text.rstrip(",;: ")
    if not stem or not stem[-1].isalnum():
        return text
    if unicodedata.name(stem[-1], "").startswith(("CJK", "HIRAGANA", "KATAKANA")):
        return stem + "\N{IDEOGRAPHIC FULL STOP}"
    if stem[-1].isdigit() or stem[-1].lower() != stem[-1].upper():
        return stem + "."
    return text


def remove_full_stop(text: str) -> str:
    """Return `text` without its trailing full stops."""
    return text.rstrip(".\N{IDEOGRAPHIC FULL STOP}")


def edit_first_word(hypothesis: Hypothesis, edit: Callable[[str], str]) -> Hypothesis:
    """Apply `edit` to the text of `hypothesis`, of its first segment and of its first word."""
    return _edit_word(hypothesis, 0, edit)


def edit_last_word(hypothesis: Hypothesis, edit: Callable[[str], str]) -> Hypothesis:
    """Apply `edit` to the text of `hypothesis`, of its last segment and of its last word."""
    return _edit_word(hypothesis, -1, edit)


def _edit_word(hypothesis: Hypothesis, index: int, edit: Callable[[str], str]) -> Hypothesis:
    segments = list(hypothesis.segments)
    if segments:
        words = list(segments[index].words)
        if words:
            words[index] = replace(words[index], word=edit(words[index].word))
        segments[index] = replace(
            segments[index], text=edit(segments[index].text), words=tuple(words)
        )
    return hypothesis._replace(text=edit(hypothesis.text), segments=segments)


def capitalize_sentences(words: Iterable[TokenizedWord], language: str) -> list[TokenizedWord]:
    """Capitalise the first word, each word after a sentence end, and the English "i"."""
    capitalized_words: list[TokenizedWord] = []
    for word in words:
        starts_sentence = not capitalized_words or is_sentence_end(capitalized_words[-1].word)
        if starts_sentence or (language == "en" and FIRST_PERSON_PATTERN.match(word.word)):
            word = replace(word, word=capitalize_text(word.word))
        capitalized_words.append(word)
    return capitalized_words


def split_sentences(
    words: Sequence[TokenizedWord], max_pause: float = math.inf
) -> list[list[TokenizedWord]]:
    """Split `words` after each final mark, and at each pause of more than `max_pause` seconds."""
    sentences: list[list[TokenizedWord]] = []
    previous = None
    for word in words:
        if not previous or is_sentence_end(previous.word) or word.start - previous.end > max_pause:
            sentences.append([])
        sentences[-1].append(word)
        previous = word
    return sentences


def build_hypothesis(words: Sequence[TokenizedWord], max_pause: float = math.inf) -> Hypothesis:
    """Make one segment of each part that `split_sentences` gives."""
    segments = [_build_segment(sentence) for sentence in split_sentences(words, max_pause)]
    return Hypothesis(join_words(words), segments)


def get_words(hypothesis: Hypothesis) -> list[TokenizedWord]:
    """Return the words of a result of `build_hypothesis`, or none for any other hypothesis."""
    words = (word for segment in hypothesis.segments for word in segment.words)
    return [word for word in words if isinstance(word, TokenizedWord)]


def join_words(words: Iterable[TokenizedWord]) -> str:
    """Return the text of `words`, separated by single spaces."""
    return " ".join(word.word.strip() for word in words)


def _build_segment(words: Sequence[TokenizedWord]) -> HypothesisSegment:
    return HypothesisSegment(
        words[0].start,
        words[-1].end,
        join_words(words),
        words=tuple(words),
        tokens=tuple(token for word in words for token in word.tokens),
        avg_logprob=fmean(math.log(max(word.probability, MIN_PROBABILITY)) for word in words),
    )
