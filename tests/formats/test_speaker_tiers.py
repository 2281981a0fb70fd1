"""The formats with a tier for each speaker, checked by other programs' readers and by ours."""

import csv
import io
import re
from dataclasses import replace
from pathlib import PurePath

import parselmouth
import pylangacq
import pympi
import pytest
from audio_factories import SAMPLE_PATH
from hypothesis import given, settings
from hypothesis import strategies as st
from parselmouth.praat import call
from transcript_factories import make_transcript, read_rows

from agerouter.corpus import read_manifest
from agerouter.formats.base import RenderOptions
from agerouter.formats.registry import render_transcript
from agerouter.types.decision import NO_SPEECH_DECISION
from agerouter.types.transcript import Turn

FORMAT_NAMES = ["cha", "eaf", "textgrid", "csv"]
OPTIONS = RenderOptions(recording_name="call", media_path=PurePath("call.wav"))
GROUPS_AND_AGES = {"Ann": ("child", 7.5), "Ben": ("child", None), "MOT": ("adult", None)}


def make_dialogue(*lines, languages=None):
    """Return a transcript from pairs of a speaker and a text, which last one second each."""
    transcript = make_transcript(*(text for _, text in lines))
    segments = []
    turns = []
    for index, (segment, (speaker, _)) in enumerate(zip(transcript.segments, lines, strict=True)):
        group, age = GROUPS_AND_AGES.get(speaker, (None, None))
        segments.append(replace(segment, speaker=speaker, group=group))
        language = languages[index] if languages else "en"
        turns.append(Turn(index, index + 1, NO_SPEECH_DECISION, language, speaker, age=age))
    return replace(transcript, segments=segments, turns=turns)


DIALOGUE = make_dialogue(("MOT", "Where is Zoë?"), ("Ann", "In here!"), ("MOT", 'Say "yes".'))


def write_file(directory, format_name, transcript, options=OPTIONS):
    (directory / "call.wav").touch()
    path = directory / f"call.{format_name}"
    path.write_bytes(render_transcript(transcript, format_name, options).encode())
    return path


def read_utterances(path):
    manifest = read_manifest(path if path.suffix == ".csv" else path.parent)
    assert manifest.problems == []
    return manifest.utterances


def list_words(text):
    return re.findall(r"\w+", text.lower())


def format_main_tier(text, language="en"):
    content = render_transcript(make_dialogue(("Ann", text), languages=[language]), "cha", OPTIONS)
    pylangacq.CHAT.from_strs([content], strict=True)
    return re.search(r"\*CHI:\t(.*) \x15", content)[1]


def test_render_chat_is_read_by_pylangacq(tmp_path):
    chat = pylangacq.read_chat(str(write_file(tmp_path, "cha", DIALOGUE)))
    participants = [(item.code, item.name, item.role) for item in chat.participants()]
    assert participants == [("MOT", "", "Mother"), ("CHI", "Ann", "Target_Child")]
    assert chat.ages()[0].in_months() == 90
    assert chat.headers()[0].media["filename"] == "call"
    assert chat.words(by_utterance=True)[0] == ["where", "is", "Zoë", "?"]
    utterance = chat.utterances()[1]
    assert (utterance.participant, utterance.time_marks) == ("CHI", (1000, 2000))
    assert utterance.tiers["%wor"] == "in \x151000_1500\x15 here \x151500_2000\x15 !"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Um, I I want it.", "&-um I [/] I want it ."),
        ("The dog, uh, the dog ran.", "<the dog> [/] &-uh the dog ran ."),
        ("I want want I want more", "<I want [/] want> [/] I want more ."),
        ("He wen- went home...", "he &+wen went home +..."),
        ("Five five five nine.", "five five five nine ."),
        ("Yes, Mr. Fox (of the U.S.) said: [no]", "yes , Mr Fox of the US said no ."),
        ("Max saw Max.", "Max saw Max ."),
        ("It's 007.", "it's <zero zero seven> [= 007] ."),
        ("The 3rd is $21.", "the third [= 3rd] is <twenty-one dollars> [= $21] ."),
        ("Take 50%, now", "take <fifty percent> [= 50%] , now ."),
        ("♪", "0 ."),
    ],
)
def test_render_chat_writes_main_tier_in_chat_notation(text, expected):
    assert format_main_tier(text) == expected


def test_render_chat_marks_other_language():
    assert format_main_tier("Äh, 2 Hunde.", "de") == "[- deu] &-äh zwei [= 2] Hunde ."


def test_render_chat_target_child_speaks_most():
    dialogue = make_dialogue(("Ann", "One."), ("Ben", "Two."), ("Ben", "Three."), ("PAR1", "Go."))
    expected = "@Participants:\tPAR2 Ann Child, CHI Ben Target_Child, PAR1 Unidentified\n"
    assert expected in render_transcript(dialogue, "cha", OPTIONS)


def test_render_elan_is_read_by_pympi(tmp_path):
    options = OPTIONS._replace(media_path=PurePath("../my audio/call.wav"))
    document = pympi.Eaf(write_file(tmp_path, "eaf", DIALOGUE, options))
    assert document.get_annotation_data_for_tier("Ann - utterances") == [(1000, 2000, "In here!")]
    words = document.get_annotation_data_for_tier("Ann - word times")
    assert words == [(1000, 1500, "In"), (1500, 2000, "here!")]
    assert document.get_child_tiers_for("Ann - utterances") == ["Ann - word times"]
    assert document.get_linked_files()[0]["RELATIVE_MEDIA_URL"] == "../my%20audio/call.wav"
    assert {("age of Ann", "7;06."), ("role of MOT", "Mother")} < set(document.get_properties())


def test_render_textgrid_is_read_by_praat(tmp_path):
    grid = parselmouth.read(str(write_file(tmp_path, "textgrid", DIALOGUE)))
    assert call(grid, "Get number of tiers") == 4
    assert call(grid, "Get tier name", 2) == "MOT - word times"
    labels = [call(grid, "Get label of interval", 1, number) for number in (1, 2, 3)]
    assert labels == ["Where is Zoë?", "", 'Say "yes".']
    assert call(grid, "Get start time of interval", 4, 3) == 1.5


def test_render_transcript_without_speech_is_read_by_each_reader(tmp_path):
    paths = [write_file(tmp_path, name, make_transcript()) for name in FORMAT_NAMES[:3]]
    assert pylangacq.read_chat(str(paths[0])).utterances() == []
    assert list(pympi.Eaf(paths[1]).get_tier_names()) == []
    assert call(parselmouth.read(str(paths[2])), "Get number of intervals", 1) == 1


def test_render_csv_keeps_formulas_as_text():
    options = OPTIONS._replace(media_path=PurePath("=call.wav"))
    content = render_transcript(make_dialogue(("@Ann", "=1+1 now")), "csv", options)
    [row] = csv.DictReader(io.StringIO(content.removeprefix("\ufeff")))
    assert (row["audio"], row["speaker"], row["text"]) == ("./=call.wav", "'@Ann", "'=1+1 now")
    assert row["word_times"] == "0.0-0.5 0.5-1.0"


@pytest.mark.parametrize("format_name", ["cha", "eaf", "csv"])
def test_read_manifest_has_given_age_only(tmp_path, format_name):
    utterances = read_utterances(write_file(tmp_path, format_name, DIALOGUE))
    assert [(row.age, row.group) for row in utterances[:2]] == [(None, None), (7.5, "child")]


@pytest.mark.parametrize("format_name", FORMAT_NAMES[:3])
def test_read_manifest_takes_corrected_utterance_despite_word_times(tmp_path, format_name):
    content = render_transcript(make_dialogue(("Tone", "Red fox")), format_name, OPTIONS)
    content = re.sub("(?i)red fox", "bed socks", content)
    [(speaker, text)] = read_rows(tmp_path, f".{format_name}", content)
    assert (speaker, list_words(text)) == ("Tone", ["bed", "socks"])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    lines=st.lists(
        st.tuples(
            st.sampled_from(["Ann", "Ben", "Notes", "Mary Jo", "O'Neil & <Co>", "李"]),
            st.lists(
                st.sampled_from(["the", "The", "dog,", "it's", "um", "Zoë?", '"no"', "well-known"]),
                min_size=2,
                max_size=9,
            ).map(" ".join),
        ),
        min_size=1,
        max_size=6,
    ),
    offset=st.sampled_from([0, 12.5]),
)
@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_read_manifest_returns_written_utterances(tmp_path_factory, format_name, lines, offset):
    directory = tmp_path_factory.mktemp("formats")
    options = OPTIONS._replace(media_offset=offset)
    utterances = read_utterances(write_file(directory, format_name, make_dialogue(*lines), options))
    actual = [(row.start, row.end, row.speaker, list_words(row.text)) for row in utterances]
    expected = [
        (offset + index, offset + index + 1, speaker, list_words(text))
        for index, (speaker, text) in enumerate(lines)
    ]
    assert actual == expected


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_render_transcript_separates_overlapping_segments_of_one_speaker(tmp_path, format_name):
    dialogue = make_dialogue(("Ann", "One two."), ("Ann", "Three four."))
    segments = [dialogue.segments[0], replace(dialogue.segments[1], start=0.5, end=0.5, words=())]
    path = write_file(tmp_path, format_name, replace(dialogue, segments=segments))
    assert [(row.start, row.end) for row in read_utterances(path)] == [(0, 1), (1, 1.001)]


@pytest.fixture
def transcribe_sample(cli, trained_bundle, tmp_path):
    """Return a function that runs `transcribe` on the sample, and returns the written file."""

    def run_command(format_name, age):
        options = ["--bundle", trained_bundle, "--language", "en", "--age", age]
        result = cli("transcribe", SAMPLE_PATH, *options, "-f", format_name, "-o", tmp_path)
        assert result.status == 0, result.err
        return tmp_path / f"sample.{format_name}"

    return run_command


@pytest.mark.parametrize("age", ["7;6", "SPEAKER_00=7.5"])
def test_transcribe_chat_has_age_and_media_name(transcribe_sample, age):
    content = transcribe_sample("cha", age).read_text()
    assert "|CHI|7;06.||||Target_Child|||\n@Media:\tsample, audio\n" in content


def test_transcribe_csv_is_manifest_of_its_recording(transcribe_sample):
    [utterance] = read_manifest(transcribe_sample("csv", "7.5,7.5")).utterances
    assert utterance.audio.samefile(SAMPLE_PATH)
    assert (utterance.age, utterance.speaker) == (7.5, "sample/SPEAKER_00")


def test_transcribe_manifest_row_is_timed_in_its_whole_file(cli, trained_bundle, tmp_path):
    manifest_path = tmp_path / "rows.csv"
    manifest_path.write_text(
        f"audio,audio_start,audio_end,audio_channel\n{SAMPLE_PATH},2.7,4.4,0\n"
    )
    options = ["--bundle", trained_bundle, "--language", "en", "--route", "baseline"]
    cli("transcribe", manifest_path, *options, "-f", "csv", "-o", tmp_path / "output")
    [path] = (tmp_path / "output").glob("sample*.csv")
    [utterance] = read_manifest(path).utterances
    assert 2.7 <= utterance.start < utterance.end <= 4.4
    assert utterance.channel == 0
