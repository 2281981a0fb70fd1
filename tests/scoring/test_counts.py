"""Counts of word errors."""

from pathlib import Path

import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.corpus import Utterance
from agerouter.errors import ManifestError
from agerouter.scoring import WordErrors, count_errors, count_utterance_errors
from agerouter.scoring.counts import align_words

SENTENCE_STRATEGY = st.lists(st.sampled_from(["cat", "dog", "sat", "ran"]), max_size=8)


def count_repetition_errors(disfluency_cell):
    utterance = Utterance("u", Path(), "the cat", extra={"Ignore disfluencies": disfluency_cell})
    return count_utterance_errors(utterance, "the the cat", "en").errors


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("the cat sat", "The cat sat.", WordErrors(3, 0, 0, 0)),
        ("the cat sat", "the hat sat down", WordErrors(3, 1, 0, 1)),
        ("the cat sat", "", WordErrors(3, 0, 3, 0)),
        ("", "the cat", WordErrors(0, 0, 0, 2)),
        ("zero three five", "036", WordErrors(3, 1, 0, 0)),
    ],
)
def test_count_errors_known_example_returns_counts(reference, hypothesis, expected):
    assert count_errors(reference, hypothesis) == expected


def test_count_errors_round_number_counts_spoken_words():
    assert count_errors("two million", "2,000,000,000") == WordErrors(2, 1, 0, 0)


def test_count_errors_chinese_counts_characters():
    assert count_errors("你好世界", "你好视界。", "zh") == WordErrors(4, 1, 0, 0)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "word_count", "error_count"),
    [
        ("LOOK AT BOB'S JEANS", "Look at Bob is jeans.", 4, 2),
        ("LOOK AT BOB'S JEANS", "Look at Bob\u2019s jeans.", 4, 0),
        ("LOOK AT BOB'S JEANS", "Look at Bob jeans.", 4, 1),
        ("my neighbour's dogs' bowl", "My neighbor's dog's bowl", 4, 0),
        ("IT IS BOB'S THE END", "It's Bob's. The end.", 6, 0),
        ("he's here let's go", "He is here. Let us go.", 6, 0),
        ("the dog's not in", "The dog is not in.", 5, 0),
        ("mum's got it", "Mum has got it.", 4, 0),
    ],
)
def test_count_errors_expands_contraction_but_not_possessive(
    reference, hypothesis, word_count, error_count
):
    counts = count_errors(reference, hypothesis)
    assert counts.words == word_count
    assert counts.errors == error_count


@given(SENTENCE_STRATEGY, SENTENCE_STRATEGY)
def test_count_errors_and_align_words_agree_with_jiwer(reference_words, hypothesis_words):
    reference = " ".join(reference_words)
    hypothesis = " ".join(hypothesis_words)
    jiwer_result = jiwer.process_words(reference, hypothesis)
    expected_count = jiwer_result.substitutions + jiwer_result.deletions + jiwer_result.insertions
    assert count_errors(reference, hypothesis).errors == expected_count
    word_pairs = align_words(reference_words, hypothesis_words)
    mismatches = [pair for pair in word_pairs if pair[0] != pair[1]]
    assert len(mismatches) == expected_count


@pytest.mark.parametrize(("cell", "expected_count"), [("TRUE", 0), ("false", 1), ("", 1)])
def test_count_utterance_errors_obeys_disfluency_column(cell, expected_count):
    assert count_repetition_errors(cell) == expected_count


def test_count_utterance_errors_invalid_disfluency_cell_raises():
    with pytest.raises(ManifestError, match="'u' has ignore_disfluencies = 'maybe'"):
        count_repetition_errors("maybe")


def test_wer_sum_of_counts_uses_totals():
    assert (WordErrors(1, 1) + WordErrors(9)).wer == 10


def test_wer_no_reference_words_is_none():
    assert WordErrors().wer is None
