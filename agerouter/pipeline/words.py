"""Join the timed words of overlapping chunks, assign them to turns, and group them as segments."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from agerouter.audio.segmentation import MIN_WORD_SECONDS, TIMESTAMP_TOLERANCE_SECONDS
from agerouter.engines.sentences import (
    FIRST_PERSON_PATTERN,
    add_final_mark,
    build_hypothesis,
    capitalize_text,
    fold_word,
    get_words,
    is_sentence_end,
    split_sentences,
)
from agerouter.pipeline.transcript import DecodedChunk
from agerouter.types.hypothesis import TokenizedWord
from agerouter.types.span import Span
from agerouter.types.transcript import Turn

MAX_TIME_DIFFERENCE_SECONDS = 0.5  # between the starts of one word in two chunks
MAX_SEGMENT_PAUSE_SECONDS = 5.0  # a longer pause ends a segment even within a sentence


class RoutedWord(NamedTuple):
    """A word in seconds of the recording, with its turn and the route that decoded it."""

    word: TokenizedWord
    turn: Turn
    route: str


def label_words(
    words: Sequence[TokenizedWord], turns: Sequence[Turn], route_name: str
) -> list[RoutedWord]:
    """Assign each of `words` to the one of `turns` that is nearest to its midpoint."""
    boundaries = [(before.end + after.start) / 2 for before, after in itertools.pairwise(turns)]
    routed_words: list[RoutedWord] = []
    for word in words:
        turn = turns[bisect.bisect(boundaries, (word.start + word.end) / 2)]
        if routed_words and _starts_new_sentence(routed_words[-1], word, turn):
            previous = routed_words[-1]
            routed_words[-1] = _replace_text(previous, add_final_mark(previous.word.word))
        routed_words.append(RoutedWord(word, turn, route_name))
    return routed_words


def _starts_new_sentence(previous: RoutedWord, word: TokenizedWord, turn: Turn) -> bool:
    """Return whether `word` has a capital after a change of turn or a very long pause."""
    has_capital = word.word.strip()[:1].isupper() and not FIRST_PERSON_PATTERN.match(word.word)
    is_after_pause = word.start - previous.word.end > MAX_SEGMENT_PAUSE_SECONDS
    return has_capital and (is_after_pause or turn is not previous.turn)


def splice_words(
    pending_words: Sequence[RoutedWord], new_words: Sequence[RoutedWord]
) -> list[RoutedWord]:
    """Join the `pending_words` at the end of one chunk to the `new_words` of the overlapping one.

    They are joined at a word that both have, near the middle of the overlap, so that each side
    comes from the chunk that has its context.
    """
    if not pending_words:
        return list(new_words)
    matches = [
        (old_index, new_index)
        for old_index, old in enumerate(pending_words)
        for new_index, new in enumerate(new_words[: 2 * len(pending_words) + 4])
        if abs(old.word.start - new.word.start) <= MAX_TIME_DIFFERENCE_SECONDS
        and fold_word(old.word) == fold_word(new.word)
    ]
    if not matches:
        pending_end = pending_words[-1].word.end
        subsequent_words = [
            new for new in new_words if (new.word.start + new.word.end) / 2 > pending_end
        ]
        return [*pending_words, *subsequent_words]

    def measure_distance(match: tuple[int, int]) -> tuple[float, float]:
        old_index, new_index = match
        time_difference = pending_words[old_index].word.start - new_words[new_index].word.start
        return abs(old_index - len(pending_words) // 2), abs(time_difference)

    old_index, new_index = min(matches, key=measure_distance)
    old = pending_words[old_index]
    new = new_words[new_index]
    # The capital depends on what comes before the word, and the mark on what comes after it.
    text = old.word.word[:2] + new.word.word[2:]
    return [*pending_words[:old_index], _replace_text(new, text), *new_words[new_index + 1 :]]


def split_pending_words(
    words: Sequence[RoutedWord], overlap_start: float
) -> tuple[list[RoutedWord], list[RoutedWord]]:
    """Return the `words` that are final, and those that the chunk from `overlap_start` repeats."""
    final_words = list(itertools.takewhile(lambda routed: routed.word.start < overlap_start, words))
    return final_words, list(words[len(final_words) :])


def capitalize_continuation(previous_text: str, words: Sequence[RoutedWord]) -> list[RoutedWord]:
    """Capitalize each of `words` that follows a sentence end. The first follows `previous_text`."""
    result = []
    for routed in words:
        if is_sentence_end(previous_text):
            routed = _replace_text(routed, capitalize_text(routed.word.word))
        result.append(routed)
        previous_text = routed.word.word
    return result


def merge_equal_turns(words: Sequence[RoutedWord]) -> list[RoutedWord]:
    """Assign one turn to consecutive `words` whose turns have the same speaker and language."""

    def get_turn_key(routed: RoutedWord) -> tuple[object, ...]:
        return routed.turn.speaker, routed.turn.language

    result: list[RoutedWord] = []
    for _, run in itertools.groupby(words, get_turn_key):
        run_words = list(run)
        result += [routed._replace(turn=run_words[-1].turn) for routed in run_words]
    return result


def group_words(
    words: Sequence[RoutedWord], speech_segments: Sequence[Span] = ()
) -> Iterator[DecodedChunk]:
    """Yield each run of `words` with one turn and route, as sentences fitted to the speech."""
    previous_end = 0.0
    for (turn, route_name), run in itertools.groupby(words, lambda word: (word.turn, word.route)):
        fitted_words: list[TokenizedWord] = []
        run_words = [routed.word for routed in run]
        for sentence in split_sentences(run_words, MAX_SEGMENT_PAUSE_SECONDS):
            fitted_words += _fit_to_speech(sentence, speech_segments, previous_end)
            previous_end = fitted_words[-1].end
        start = fitted_words[0].start
        relative_words = [word.shift(-start) for word in fitted_words]
        hypothesis = build_hypothesis(relative_words, MAX_SEGMENT_PAUSE_SECONDS)
        yield DecodedChunk(turn, route_name, start, (), hypothesis)


def ungroup_words(chunks: Sequence[DecodedChunk]) -> list[RoutedWord]:
    """Return the words of `chunks`. This is the inverse of `group_words`."""
    return [
        RoutedWord(word.shift(chunk.start), chunk.turn, chunk.route)
        for chunk in chunks
        for word in get_words(chunk.hypothesis)
    ]


def _fit_to_speech(
    sentence: Sequence[TokenizedWord], speech_segments: Sequence[Span], earliest_start: float
) -> list[TokenizedWord]:
    """Move the start of `sentence` to that of its speech segment, and cut its end at a pause."""
    tolerance = TIMESTAMP_TOLERANCE_SECONDS
    words = list(sentence)
    first = words[0]
    index = bisect.bisect(speech_segments, (first.start + first.end) / 2, key=lambda span: span.end)
    if index < len(speech_segments):
        onset = speech_segments[index].start
        earliest_onset = max(earliest_start, first.start - 2 * tolerance)
        second_start = words[1].start if len(words) > 1 else math.inf
        latest_onset = min(first.start + tolerance, second_start - MIN_WORD_SECONDS)
        if earliest_onset <= onset <= latest_onset:
            words[0] = replace(first, start=onset, end=max(first.end, onset + MIN_WORD_SECONDS))
    last = words[-1]
    index = bisect.bisect(speech_segments, last.end, key=lambda span: span.start) - 1
    if index >= 0 and last.start + tolerance / 4 < speech_segments[index].end < last.end:
        words[-1] = replace(last, end=speech_segments[index].end)
    return words


def _replace_text(routed: RoutedWord, text: str) -> RoutedWord:
    return routed._replace(word=replace(routed.word, word=text))
