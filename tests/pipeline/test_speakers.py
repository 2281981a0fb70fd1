"""Who spoke when, through the Python interface and the command."""

import json

import numpy as np
import pytest
import soundfile
from audio_factories import (
    CORPORA_DIRECTORY,
    SAMPLE_PATH,
    make_conversation,
    make_speech,
    needs_corpora,
)

import agerouter
from agerouter.audio import load_audio
from agerouter.formats.rttm import read_rttm
from agerouter.pipeline.speaker_summary import summarize_speakers
from agerouter.types.decision import Decision
from agerouter.types.span import Span

LESSON_PATH = CORPORA_DIRECTORY.parent / "cases" / "audio" / "lesson.flac"


@pytest.fixture(scope="module")
def conversation():
    samples, _ = make_conversation("adult", "child", "adult", "child", pause=1.0)
    return samples


def list_speakers(transcript):
    return [segment.speaker for segment in transcript.segments]


def test_transcribe_labels_every_word_and_summarizes_speakers(router, conversation):
    transcript = router.transcribe(conversation, language="en", word_timestamps=True)
    assert list_speakers(transcript) == ["SPEAKER_00", "SPEAKER_01"] * 2
    for segment in transcript.segments:
        assert {word.speaker for word in segment.words} == {segment.speaker}
    child = transcript.speakers["SPEAKER_01"]
    assert (child.group, child.route, child.segments) == ("child", "child", 2)
    assert (child.words, child.distinct_words, child.words_per_segment) == (24, 12, 12)
    assert child.words_per_minute == pytest.approx(60 * 24 / child.seconds, abs=0.1)


def test_summarize_speakers_counts_words_without_case_and_punctuation():
    texts = ["No, no - it's NO well-known 你好。", "..."]
    segments = [agerouter.Segment(0, 3, text, route="child", speaker="Ann") for text in texts]
    turn = agerouter.Turn(0, 6, Decision("child", {}, "child", ""), speaker="Ann")
    summary = summarize_speakers(segments, [turn])["Ann"]
    assert summary == agerouter.SpeakerSummary("child", "child", 6, 2, 7, 5, 70, 3.5)


def test_transcribe_num_speakers_one_makes_one_decision(router, conversation):
    transcript = router.transcribe(conversation, language="en", num_speakers=1)
    assert set(list_speakers(transcript)) == {"SPEAKER_00"}
    assert len({segment.group for segment in transcript.segments}) == 1


@pytest.mark.parametrize(
    ("age", "expected_groups"),
    [
        ("7,15", ["teen", "child"]),
        ([15, 7], ["teen", "child"]),
        ({"speaker_00": 70}, ["elderly", "child"]),
        (7, ["child"]),
    ],
)
def test_transcribe_ages_go_to_matching_speakers(router, conversation, age, expected_groups):
    speakers = router.transcribe(conversation, language="en", age=age).speakers
    assert [summary.group for summary in speakers.values()] == expected_groups


def test_transcribe_single_age_applies_to_each_requested_speaker(router, conversation):
    speakers = router.transcribe(conversation, language="en", age=7, num_speakers=2).speakers
    assert [summary.group for summary in speakers.values()] == ["child", "child"]


def test_transcribe_ages_go_to_channels_and_named_turns(router):
    child_speech = make_speech("child")
    adult_speech = make_speech("adult")
    channels = np.zeros((160_000, 2), np.float32)
    channels[: len(child_speech), 0] = child_speech
    channels[80_000:][: len(adult_speech), 1] = adult_speech
    speakers = router.transcribe(channels, language="en", channels=True, age=[15, 7]).speakers
    assert [(name, item.group) for name, item in speakers.items()] == [
        ("SPEAKER_00", "child"),
        ("SPEAKER_01", "teen"),
    ]
    arguments = {"language": "en", "turns": [(0, 4, "CHI"), (5, 10, "MOT")]}
    speakers = router.transcribe(channels, age={"MOT": 65, "FAT": 60}, **arguments).speakers
    assert (speakers["CHI"].group, speakers["MOT"].group) == ("child", "elderly")
    with pytest.raises(
        agerouter.AgeRouterError, match="age names Ann, but the turns name CHI, MOT"
    ):
        router.transcribe(channels, age={"Ann": 7}, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"age": {"CHI": 7}}, "age names 'CHI', but no speaker has that name"),
        ({"age": [7, 30], "route": "child"}, "the route 'child' and the ages"),
        ({"age": [7, 30], "speaker": agerouter.Speaker()}, "means 1 speaker, but .* means 2"),
        ({"num_speakers": 2, "channels": True}, "omit num_speakers"),
        ({"enroll": {"Ann": np.zeros(32000)}}, "the sample of 'Ann' has 0.0 s of speech"),
        ({"enroll": [SAMPLE_PATH]}, "enroll must map"),
    ],
)
def test_transcribe_rejects_contradictory_speakers(router, arguments, message):
    with pytest.raises(agerouter.AgeRouterError, match=message):
        router.transcribe(SAMPLE_PATH, **arguments)


def test_stream_keeps_names_and_takes_enrollment(router, conversation):
    enroll = {"Ann": make_speech("child", 7)}
    stream = router.stream(language="en", guesses=False, enroll=enroll, num_speakers=2)
    segments = stream.feed(conversation) + stream.close()
    assert [segment.speaker for segment in segments] == ["SPEAKER_00", "Ann"] * 2
    assert [segment.group for segment in segments] == ["adult", "child"] * 2


def test_transcribe_command_writes_rttm_that_it_reads_back(
    cli, enabled_route_bundle, conversation, tmp_path
):
    audio_path = tmp_path / "a lesson.wav"
    soundfile.write(audio_path, conversation, 16000)
    soundfile.write(tmp_path / "ann.wav", make_speech("child", 7), 16000)
    command = ["transcribe", audio_path, "--bundle", enabled_route_bundle, "--language", "en"]
    enrollment = f"Ann Lee={tmp_path / 'ann.wav'}"
    result = cli(*command, "--enroll", enrollment, "-f", "rttm", "-o", tmp_path)
    assert [line.split(":")[0] for line in result.out.splitlines()] == ["SPEAKER_00", "Ann Lee"] * 2
    assert "Ann Lee: child, child route" in result.err
    rttm_path = tmp_path / "a lesson.rttm"
    turns = read_rttm(rttm_path).get_turns(str(audio_path), is_only_input=False)
    assert [turn.speaker for turn in turns] == ["SPEAKER_00", "Ann_Lee"] * 2
    assert cli(*command, "--rttm", rttm_path).out == result.out.replace("Ann Lee", "Ann_Lee")

    assert "SPEAKER" not in cli(*command, "-o", tmp_path / "all").out
    assert not (tmp_path / "all" / "a lesson.rttm").exists()
    assert "SPEAKER" not in (tmp_path / "all" / "a lesson.srt").read_text()
    speakers = json.loads((tmp_path / "all" / "a lesson.json").read_text())["speakers"]
    assert speakers["SPEAKER_01"]["group"] == "child"
    assert "write NAME=AUDIO" in cli(*command, "--enroll", audio_path).err


def test_transcribe_command_same_speaker_with_age_finds_one(cli, conversation, tmp_path):
    soundfile.write(tmp_path / "a.wav", conversation, 16000)
    command = ["transcribe", tmp_path / "a.wav", "--language", "en", "--age", "7", "--jsonl"]
    assert list(cli(*command).records[0]["speakers"]) == ["SPEAKER_00", "SPEAKER_01"]
    assert list(cli(*command, "--same-speaker").records[0]["speakers"]) == ["SPEAKER_00"]


@needs_corpora
def test_transcribe_real_lesson_names_enrolled_pupil(base_router):
    samples = load_audio(LESSON_PATH)
    enroll = {"Pupil": Span(3.5, 6.5).slice_samples(samples)}
    transcript = base_router.transcribe(samples[7 * 16000 :], language="en", enroll=enroll)
    assert [turn.speaker for turn in transcript.turns] == ["SPEAKER_00", "Pupil"] * 3
    assert transcript.speakers["Pupil"].group == "child"
