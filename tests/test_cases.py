"""Regression tests on real recordings and transcripts, from cases/ next to the corpora."""

import re
import shutil

import pytest
from audio_factories import CORPORA_DIRECTORY

from agerouter.corpus import read_manifest

CASES_DIRECTORY = CORPORA_DIRECTORY.parent / "cases"
AUDIO_DIRECTORY = CASES_DIRECTORY / "audio"

pytestmark = pytest.mark.skipif(
    not AUDIO_DIRECTORY.is_dir(), reason="needs cases/ beside the corpora"
)


@pytest.mark.parametrize(
    ("name", "expected_starts"),
    [
        ("late-sound.mkv", [5.1]),
        ("clock-gap.mkv", [12.5]),
        ("pauses.flac", [6.0, 14.4, 24.1, 33.6, 44.0, 52.5]),  # a faint noise is at 43.4
    ],
)
def test_transcribe_last_segments_start_with_speech(base_router, name, expected_starts):
    segments = base_router.transcribe(AUDIO_DIRECTORY / name, language="en").segments
    assert [segment.start for segment in segments[-len(expected_starts) :]] == pytest.approx(
        expected_starts, abs=0.5
    )


def test_transcribe_quiet_sentence_is_kept(base_router):
    transcript = base_router.transcribe(AUDIO_DIRECTORY / "quiet-sentence.flac")
    assert "whole studio" in transcript.text.lower()


def test_transcribe_language_change_is_detected(base_router):
    transcript = base_router.transcribe(AUDIO_DIRECTORY / "english-then-german.flac")
    languages = [turn.language for turn in transcript.turns]
    assert languages[0] == "en"
    assert languages[-1] == "de"
    assert languages == sorted(languages, key=["en", "de"].index)


@pytest.mark.parametrize(
    ("name", "expected_starts"),
    [("question-and-answer.flac", [3.6]), ("lesson.flac", [3.6, 8.7, 14.5, 19.4])],
)
def test_transcribe_conversation_detects_each_child_turn(base_router, name, expected_starts):
    turns = base_router.transcribe(AUDIO_DIRECTORY / name, language="en").turns
    actual_starts = [turn.start for turn in turns if turn.decision.group == "child"]
    assert actual_starts == pytest.approx(expected_starts, abs=0.6)


@pytest.mark.parametrize(
    ("name", "speaker_count", "texts"),
    [
        ("audacity.txt", 0, ["Hello there", "I am fine"]),
        ("clock.txt", 0, ["Good morning everyone.\nWe meet at 10:30\nPlease be there."]),
        ("coding-tier.TextGrid", 0, ["hello there", "I am fine"]),
        ("coding.eaf", 1, ["hello there", "how are you", "I am fine"]),
        ("comma.vtt", 0, ["Hello.", "There you go.", "End."]),
        ("he-said.txt", 0, ["He said: come here.\nThe dog ran off.\nHe said: sit down.\nIt sat."]),
        ("long-names.vtt", 3, ["Hello there.", "Hi.", "How are you?", "Fine."]),
        ("meeting.vtt", 2, ["Hello there.", "Hi.", "How are you?", "Fine."]),
        ("names.TextGrid", 2, ["hello there", "I am fine"]),
        ("newline.csv", 1, ["Well, yes, I went, and came home"]),
        ("no-milliseconds.srt", 0, ["Hello", "there you", "end"]),
        ("number.srt", 0, ["How old are you?", "7", "And your sister?", "She is 12"]),
        ("plain-timestamps.cha", 1, ["Mark is going to see elephant.", "Kate loves China."]),
        ("rolling.vtt", 0, ["hello there", "how are you"]),
        ("shortened.cha", 2, ["I want want um cookie.", "you're gonna get it?"]),
        ("some-untimed.cha", 2, ["I want cookie.", "no you cannot have one.", "why not?"]),
        ("speaker-tier.TextGrid", 2, ["hello there", "I am fine"]),
        ("two-bullets.cha", 2, ["first part second part.", "yes."]),
        ("two-voices.vtt", 2, ["Hello.", "Hi.", "It is two.", "See www.example.com now."]),
        ("unintelligible.cha", 1, [None]),
        ("word-export.txt", 0, ["Hello there.\nI am fine."]),
    ],
)
def test_read_manifest_returns_the_speech_of_each_transcript(tmp_path, name, speaker_count, texts):
    rows = read_case(tmp_path, name)
    assert [row.text for row in rows] == texts
    assert len({row.speaker for row in rows} - {None}) == speaker_count


def test_read_manifest_leaves_no_chat_code_in_the_text(tmp_path):
    texts = [row.text for row in read_case(tmp_path, "codes.cha") if row.text]
    assert len(texts) == 17
    assert [text for text in texts if re.search(r"[^A-Za-z' .]|MOT|laughs", text)] == []


def read_case(directory, name):
    (directory / "a.flac").touch()
    path = directory / f"a.{name.rpartition('.')[2]}"
    shutil.copyfile(CASES_DIRECTORY / "transcripts" / name, path)
    return read_manifest(path if path.suffix == ".csv" else directory).entries
