"""Transcript alignment on synthetic hypotheses, for which the correct result is known."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.corpus import Utterance
from agerouter.training.alignment import DecodedRegion, align_transcript
from agerouter.training.alignment_filter import select_matching_utterances
from agerouter.types.span import Span

SENTENCE_COUNT = 12
WORDS_PER_SENTENCE = 8
SENTENCE_INTERVAL_SECONDS = 7.0


def make_sentences(seed, word_error_rate=0.15):
    """Return random sentences, one more that is not spoken, and a region for each spoken one."""
    rng = np.random.default_rng(seed)

    def make_word():
        return "".join(rng.choice(list("abcdefgiklmnoprstuvy"), rng.integers(4, 8)))

    def misrecognize_word(word):
        return word[:-2] + "zz" if rng.random() < word_error_rate else word

    sentences = []
    for _ in range(SENTENCE_COUNT + 1):
        sentences.append(" ".join(make_word() for _ in range(WORDS_PER_SENTENCE)))
    unspoken_sentence = sentences.pop()
    regions = []
    for index, sentence in enumerate(sentences):
        offset = SENTENCE_INTERVAL_SECONDS * index
        speech_span = Span(offset + 1, offset + 6)
        padded_span = Span(offset + 0.6, offset + 6.4)
        hypothesis = " ".join(map(misrecognize_word, sentence.split()))
        regions.append(DecodedRegion(speech_span, padded_span, hypothesis, None))
    return sentences, unspoken_sentence, regions


def make_untimed_row(text, language="en"):
    return Utterance("a", Path("a.wav"), text, language=language)


def make_timed_rows(texts, shifts_by_index=None):
    rows = []
    for index, text in enumerate(texts):
        start = SENTENCE_INTERVAL_SECONDS * index + 0.8 + (shifts_by_index or {}).get(index, 0)
        rows.append(
            Utterance(str(start), Path("a.wav"), text, language="en", start=start, end=start + 5.4)
        )
    return rows


def align_and_filter(rows, regions):
    """Return the texts of the matching utterances, and the errors for the others."""
    excluded = []
    utterances = select_matching_utterances([(rows, align_transcript(rows, regions))], excluded)
    return [aligned.utterance.text for aligned in utterances], excluded


@given(st.integers(0, 9999), st.sampled_from([" ", "\n"]))
def test_align_transcript_untimed_text_is_cut_between_sentences(seed, separator):
    sentences, _, regions = make_sentences(seed)
    texts, excluded = align_and_filter([make_untimed_row(separator.join(sentences))], regions)
    assert " ".join(texts) == " ".join(sentences)
    assert excluded == []
    assert {len(text.split()) for text in texts} <= {8, 16, 24}


@given(st.integers(0, 9999), st.integers(0, 11), st.integers(0, 11), st.floats(-0.7, 3))
def test_align_transcript_corrects_shifted_row_and_excludes_wrong_row(
    seed, wrong_index, shifted_index, shift_seconds
):
    sentences, unspoken_sentence, regions = make_sentences(seed)
    row_texts = list(sentences)
    row_texts[wrong_index] = unspoken_sentence
    rows = make_timed_rows(row_texts, {shifted_index: shift_seconds})
    texts, [problem] = align_and_filter(rows, regions)
    assert texts == sentences[:wrong_index] + sentences[wrong_index + 1 :]
    assert unspoken_sentence[:30] in problem.error


@pytest.mark.parametrize("seed", range(5))
def test_align_transcript_title_and_untranscribed_speech_keep_other_sentences(seed):
    sentences, title, regions = make_sentences(seed)
    lines = [f"{title} {title}", *sentences[:5], *sentences[7:]]
    texts, _ = align_and_filter([make_untimed_row("\n".join(lines))], regions)
    assert set(texts) >= set(sentences[1:5] + sentences[7:])
    assert set(texts) <= set(sentences)


def test_select_matching_utterances_poorly_recognized_voice_keeps_all_rows():
    sentences, _, regions = make_sentences(0, word_error_rate=1)
    texts, excluded = align_and_filter(make_timed_rows(sentences), regions)
    assert texts == sentences
    assert excluded == []


def test_select_matching_utterances_unrelated_transcript_excludes_recording():
    _, _, regions = make_sentences(0, word_error_rate=1)
    unrelated_sentences, _, _ = make_sentences(1)
    texts, [problem] = align_and_filter(make_timed_rows(unrelated_sentences), regions)
    assert texts == []
    assert "its transcript does not match the audio" in problem.error


def test_align_transcript_unspaced_script_is_cut_between_characters():
    sentences = ["今天天气很好我们去公园", "明天下雨所以留在家里"]
    _, _, regions = make_sentences(0)
    regions = [region._replace(text=text) for region, text in zip(regions, sentences, strict=False)]
    texts, _ = align_and_filter([make_untimed_row("".join(sentences), "zh")], regions)
    assert texts == sentences


@pytest.mark.parametrize("pause_growth", [0, 1e-4])
def test_align_transcript_long_unpunctuated_text_is_cut_into_short_clips(pause_growth):
    region_count = 1100  # above Python's recursion limit
    regions = []
    for index in range(region_count):
        start = 4.0 * index + pause_growth * index * index / 2
        speech_span = Span(start, start + 3.5)
        regions.append(DecodedRegion(speech_span, Span(start, start + 4), "cat dog", None))
    text = " ".join(["cat dog"] * region_count)
    utterances = align_transcript([make_untimed_row(text)], regions)
    assert " ".join(aligned.utterance.text for aligned in utterances) == text
    assert max(aligned.span.duration for aligned in utterances) <= 10
