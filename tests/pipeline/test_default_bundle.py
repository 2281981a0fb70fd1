"""The default bundle, with no options, on real recordings that a release got wrong."""

import itertools

import numpy as np
import pytest
from audio_factories import (
    CORPORA_DIRECTORY,
    SAMPLE_PATH,
    SAMPLE_TEXT,
    needs_corpora,
    needs_parakeet,
)

import agerouter
from agerouter.audio import load_audio
from agerouter.audio.augment import generate_noise
from agerouter.scoring import count_errors

CASES_DIRECTORY = CORPORA_DIRECTORY.parent / "cases" / "speech"

pytestmark = [needs_parakeet, needs_corpora, pytest.mark.slow]


@pytest.fixture(scope="module")
def router():
    return agerouter.load("parakeet")


def transcribe_live(router, samples):
    stream = router.stream(guesses=False)
    segments = []
    for start in range(0, len(samples), 4000):
        segments += stream.feed(samples[start : start + 4000])
    segments += stream.close()
    return " ".join(segment.text for segment in segments)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rumble", "The court was held in a long unfurnished room"),
        ("whispered", "title was awarded upon proposal of the government."),
        ("quick-reply", "five."),
        ("english-between", "Shall I meet you in the concourse"),
        ("english-after-french", "A cold dip restores health and zest."),
        ("wrong-script", "Pozornost je boljša kot kesanje."),
        ("mid-sentence-pause", "soccer, and field hockey."),
        ("simulated-singing", "the Truman Committee."),
    ],
)
def test_transcribe_keeps_every_word(router, name, expected):
    assert expected in router.transcribe(CASES_DIRECTORY / f"{name}.flac").text


def test_transcribe_sample_is_in_sentence_case(router):
    assert router.transcribe(SAMPLE_PATH).text == SAMPLE_TEXT


def test_transcribe_last_word_has_a_duration(router):
    transcript = router.transcribe(CASES_DIRECTORY / "zero-duration-word.flac")
    last_word = transcript.segments[-1].words[-1]
    assert 2.0 < last_word.start < last_word.end < 2.9


def test_transcribe_channels_writes_crosstalk_once(router):
    segments = router.transcribe(CASES_DIRECTORY / "crosstalk.flac", channels=True).segments
    assert [segment.channel for segment in segments] == [0, 1]


def test_transcribe_long_recording_keeps_words_at_chunk_boundaries(router):
    samples = load_audio(CASES_DIRECTORY / "live-full-stop.flac")
    reference = " ".join([router.transcribe(samples).text] * 5)
    assert count_errors(reference, router.transcribe(np.tile(samples, 5)).text).errors <= 1


def test_transcribe_noise_bursts_give_no_text(router):
    envelope = np.repeat(np.tile([0.002, 0.002, 0.2], 4), 8000).astype(np.float32)
    samples = envelope * generate_noise(len(envelope), np.random.default_rng(0))
    assert router.transcribe(samples).text == ""


@pytest.mark.parametrize("name", ["de_19548783", "es_19701383", "nl_18701825", "pt_20438544"])
def test_transcribe_european_language_equals_stock(router, splits, name):
    [clip] = [clip for clip in splits["dev"] if name in clip.id]
    samples = clip.load_audio()
    transcript = router.transcribe(samples)
    stock_text = router.models.engine.transcribe_stock(samples, None)
    assert transcript.language != "en"
    assert count_errors(stock_text, transcript.text).errors == 0


def test_decide_hindi_returns_fallback_route(router, splits):
    clips = [clip for clip in splits["dev"] if clip.corpus == "aser" and clip.language == "hi"]
    routes = [router.decide(clip.load_audio()[:160_000]).route for clip in clips[:3]]
    assert routes == ["whisper"] * 3


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("live-full-stop", "from the sidewalk, watching"),
        ("live-language", "they had two children and one stepchild. Strong passwords"),
        ("mid-sentence-pause", "and field hockey."),
        ("whispered", "proposal of the government."),
    ],
)
def test_stream_keeps_sentences_and_languages(router, name, expected):
    assert expected in transcribe_live(router, load_audio(CASES_DIRECTORY / f"{name}.flac"))


@pytest.mark.parametrize("is_live", [False, True])
def test_transcribe_lesson_has_one_speaker_for_each_person(router, is_live):
    samples = load_audio(CASES_DIRECTORY.parent / "audio" / "lesson.flac")
    if is_live:
        stream = router.stream(guesses=False, language="en")
        segments = stream.feed(samples) + stream.close()
    else:
        segments = router.transcribe(samples).segments
    labels = [(segment.speaker, segment.group == "child") for segment in segments]
    turn_labels = [label for label, _ in itertools.groupby(labels)]
    assert turn_labels == [("SPEAKER_00", False), ("SPEAKER_01", True)] * 4


def test_transcribe_reply_without_pause_changes_speaker_between_words(router):
    first, second, *_ = router.transcribe(CASES_DIRECTORY / "quick-reply.flac").segments
    assert (first.text, first.speaker) == ("Shall I meet you in the concourse then?", "SPEAKER_00")
    assert second.speaker == "SPEAKER_01"


@pytest.mark.xfail(reason="the child is merged with the next speaker, who says one sentence")
def test_transcribe_reply_between_two_other_speakers_keeps_its_group(router):
    segments = router.transcribe(CASES_DIRECTORY / "quick-reply.flac").segments
    [child_segment] = [segment for segment in segments if segment.group == "child"]
    assert count_errors("Four, six, eight, five.", child_segment.text).errors == 0
