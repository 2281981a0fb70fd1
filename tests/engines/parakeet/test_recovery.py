import numpy as np
import pytest
from word_factories import make_words

from agerouter.engines.parakeet.recovery import find_missed_spans, insert_words, remove_noise_words
from agerouter.engines.sentences import (
    join_words,
)
from agerouter.types.hypothesis import AudioChunk, TokenizedWord
from agerouter.types.span import Span


def make_chunk(speech, sounds=None, duration=10):
    speech = [Span(*span) for span in speech]
    sounds = speech if sounds is None else [Span(*span) for span in sounds]
    return AudioChunk(np.zeros(duration * 16000, np.float32), "en", speech, sound_spans=sounds)


def test_find_missed_spans_returns_speech_without_words():
    chunk = make_chunk([(0, 2), (3, 5), (6, 8)])
    words = make_words("a b c d") + make_words("e f g h", start=6)
    assert list(find_missed_spans(chunk, words)) == [pytest.approx((2.85, 5.15))]


def test_find_missed_spans_ignores_a_pause():
    words = make_words("a b c d") + make_words("e f g h", start=6)
    assert list(find_missed_spans(make_chunk([(0, 2), (6, 8)]), words)) == []


def test_find_missed_spans_returns_the_speech_of_an_empty_chunk():
    assert list(find_missed_spans(make_chunk([(4, 5)]), [])) == [pytest.approx((3.85, 5.15))]


def test_find_missed_spans_divides_an_empty_chunk_that_is_all_speech():
    spans = list(find_missed_spans(make_chunk([(0, 4), (4, 7), (7, 10)]), []))
    assert spans == [(0, 7), (7, 10)]


def test_remove_noise_words_keeps_only_long_sentences_outside_speech():
    chunk = make_chunk([(0, 1)], sounds=[(0, 10)])
    words = (
        make_words("No.") + make_words("Yeah.", start=3) + make_words("We whisper now.", start=6)
    )
    assert join_words(remove_noise_words(chunk, words)) == "No. We whisper now."


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [("We saw", "today.", "We saw the dog today."), ("We ran.", "Go.", "We ran. The dog. Go.")],
)
def test_insert_words_fits_case_and_marks_to_the_sentence(before, after, expected):
    words = make_words(before) + make_words(after, start=6)
    assert join_words(insert_words(words, make_words("The dog.", start=3))) == expected


def test_insert_words_rejects_improbable_words():
    words = make_words("We ran.")
    assert insert_words(words, [TokenizedWord(" Mm.", 3, 4, 0.3)]) == words
