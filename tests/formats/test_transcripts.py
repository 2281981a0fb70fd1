"""The same dialogue in each transcript format, and the lookup of a recording's transcript."""

import shutil

import pytest
from audio_factories import SAMPLE_PATH, SAMPLE_TEXT
from hypothesis import given
from hypothesis import strategies as st
from praatio.textgrid import IntervalTier, Textgrid

from agerouter.corpus import read_manifest
from agerouter.corpus.inputs import expand_inputs
from agerouter.formats.markup import remove_markup

EXPECTED_LINES = [("Ann", 0.5, 1.5, "Is it warm?"), ("Bo", 2.0, 3.25, "Tea & cake.")]
SRT = """1
00:00:00,500 --> 00:00:01,500
{\\an8}ANN: <i>Is it</i>
[door slams] warm?

2
00:00:01,600 --> 00:00:01,900
♪ music ♪

3
00:00:02,000 --> 00:00:03,250
- BO: Tea & (laughs) cake.
"""
VTT = """WEBVTT

NOTE not spoken

one
00:00.500 --> 00:01.500 align:start
<v Ann>Is <00:00:01.000><c.red>it</c> warm?

NOTE nor this

00:00:02.000 --> 00:00:03.250
<v Bo>Tea &amp; cake.
"""
CHAT = """@UTF8
@Begin
@Languages:\teng
@Participants:\tMOT Ann Mother, CHI Bo Target_Child
@ID:\teng|c|MOT|61;|female|||Mother|||
@ID:\teng|c|CHI|7;06.15|male|||Target_Child|||
*MOT:\t+< Is (.) it &=coughs wa:rm [!] ? [+ bch] \x15500_1500\x15
%com:\tnot spoken
*CHI:\tTea 0is and cake@c +... \x152000_3250\x15
@End
"""


def make_dialogue_eaf():
    def make_tier(name, participant, start, end, text):
        return (
            f'<TIER LINGUISTIC_TYPE_REF="t" TIER_ID="{name}" PARTICIPANT="{participant}">'
            f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="{name}" TIME_SLOT_REF1="t{start}" '
            f'TIME_SLOT_REF2="t{end}"><ANNOTATION_VALUE>{text}</ANNOTATION_VALUE>'
            "</ALIGNABLE_ANNOTATION></ANNOTATION></TIER>"
        )

    slots = "".join(
        f'<TIME_SLOT TIME_SLOT_ID="t{time}" TIME_VALUE="{time}"/>'
        for time in (500, 1500, 2000, 3250)
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?><ANNOTATION_DOCUMENT FORMAT="3.0" VERSION="3.0">'
        f'<HEADER TIME_UNITS="milliseconds"/><TIME_ORDER>{slots}</TIME_ORDER>'
        + make_tier("tx@b", "Bo", 2000, 3250, "Tea &amp; cake.")
        + make_tier("gesture@a", "Ann", 500, 1500, "points")
        + make_tier("tx@a", "Ann", 500, 1500, "Is it warm?")
        + "</ANNOTATION_DOCUMENT>"
    )


def write_textgrid(path, encoding):
    grid = Textgrid()
    for name, entries in {
        "Ann - words": [(0.5, 0.8, "Is"), (0.8, 1.0, "it"), (1.0, 1.1, "sp"), (1.1, 1.5, "warm?")],
        "Ann - phones": [(0.5, 0.6, "IH")],
        "Bo": [(2.0, 3.25, "Tea & cake.")],
    }.items():
        grid.addTier(IntervalTier(name, entries, 0, 4))
    grid.save(str(path), "long_textgrid", True)
    path.write_bytes(path.read_text().encode(encoding))


@pytest.fixture
def directory(tmp_path):
    shutil.copy(SAMPLE_PATH, tmp_path / "call.flac")
    return tmp_path


def read_transcript_lines(path):
    manifest = read_manifest(path)
    assert manifest.problems == []
    return [
        (
            utterance.speaker and utterance.speaker.title(),
            utterance.start,
            utterance.end,
            utterance.text,
        )
        for utterance in manifest.utterances
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("call.srt", SRT),
        ("CALL.EN.SRT", "\ufeff" + SRT.replace("\n", "\r\n")),
        ("call.flac.vtt", VTT),
        ("call.cha", CHAT),
        ("call.eaf", make_dialogue_eaf()),
    ],
)
def test_read_manifest_each_format_returns_same_lines_without_markup(directory, name, content):
    (directory / name).write_bytes(content.encode())
    lines = read_transcript_lines(directory)
    assert [(*fields, text.replace("and", "&")) for *fields, text in lines] == EXPECTED_LINES
    assert read_transcript_lines(directory / "call.flac") == lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_read_textgrid_joins_words_and_ignores_phones(directory, encoding):
    write_textgrid(directory / "call.TextGrid", encoding)
    assert read_transcript_lines(directory) == EXPECTED_LINES


def test_read_manifest_chat_headers_set_group_and_sex(directory):
    (directory / "call.cha").write_text(CHAT)
    utterances = read_manifest(directory).utterances
    assert [utterance.group for utterance in utterances] == ["elderly", "child"]
    assert [utterance.sex for utterance in utterances] == ["female", "male"]


def test_read_manifest_subtitle_label_sets_channel_and_group(directory):
    content = "1\n00:00:00,000 --> 00:00:02,000\n[channel 1, child] Hi.\n"
    (directory / "call.srt").write_text(content)
    [utterance] = read_manifest(directory).utterances
    assert utterance.channel == 1
    assert utterance.group == "child"
    assert utterance.speaker is None
    assert utterance.text == "Hi."


def test_read_plain_text_removes_names_and_times_and_keeps_words(directory):
    text = "[00:01] Ann: Is it warm?\n\nBo (0:03): Note: at 10:30 we eat.\nAnn 0:09\nGood.\nBo: Yes"
    (directory / "call.txt").write_text(text)
    assert read_transcript_lines(directory) == [
        (None, None, None, "Is it warm?\nNote: at 10:30 we eat.\nGood.\nYes")
    ]


def test_read_manifest_inaudible_line_has_no_text(directory):
    (directory / "call.srt").write_text(SRT.replace("(laughs)", "[inaudible]"))
    assert [text for *_, text in read_transcript_lines(directory)] == ["Is it warm?", None]


def test_read_manifest_named_transcript_inherits_labels_and_input_stays_unsliced(directory):
    (directory / "words.vtt").write_text(VTT)
    (directory / "m.csv").write_text("audio,age,transcript\ncall.flac,70,words.vtt\n")
    assert read_transcript_lines(directory / "m.csv") == EXPECTED_LINES
    assert {utterance.group for utterance in read_manifest(directory / "m.csv").utterances} == {
        "elderly"
    }
    assert [item.utterance.is_slice for item in expand_inputs([str(directory / "m.csv")])] == [
        False
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"call.srt": SRT, "call.txt": "Other words"}, "call.srt, call.txt differ"),
        ({"call.srt": "no cue"}, "call.srt: no line of speech"),
        ({"call.vtt": SRT}, "call.vtt: not a valid .vtt file"),
        ({"call.eaf": "<a"}, "call.eaf: "),
        ({"call.TextGrid": "words"}, "call.TextGrid: "),
    ],
)
def test_read_manifest_invalid_or_conflicting_transcript_is_reported(directory, files, message):
    for name, content in files.items():
        (directory / name).write_text(content)
    [problem] = read_manifest(directory).entries
    assert message in problem.error


def test_find_transcript_ignores_transcribe_output_until_edited(
    directory, cli, enabled_route_bundle
):
    options = "--bundle", enabled_route_bundle, "--language", "en", "--highlight_words", True
    cli("transcribe", directory, "-o", directory, *options)
    assert [text for *_, text in read_transcript_lines(directory)] == [None]
    path = directory / "call.srt"
    path.write_text(path.read_text().replace("dog", "cat"))
    assert [text for *_, text in read_transcript_lines(directory)] == [
        SAMPLE_TEXT.replace("dog", "cat")
    ]


@given(st.lists(st.sampled_from(["[a b]", "(c)", "<i>", "{d}", ">>", "♪ e ♪", "*f*", "- ", "go"])))
def test_remove_markup_any_combination_leaves_only_words(parts):
    assert remove_markup(" ".join(parts)).split() == ["go"] * parts.count("go")
