"""TextGrid and ELAN files, and the selection of their speech tiers."""

import pytest
from transcript_factories import make_eaf, make_textgrid, read_error, read_rows, read_transcript

FIRST_INTERVALS = [(0, 2, "hello there")]
SECOND_INTERVALS = [(2, 4, "I am fine")]
CODING_INTERVALS = [(0, 2, "very calm"), (2, 4, "upset")]


@pytest.mark.parametrize("name", ["Morgan", "Moritz", "Mau", "Kan", "Ge", "Gesa", "Notburga"])
def test_select_speech_keeps_a_speaker_whose_name_resembles_an_annotation(tmp_path, name):
    rows = read_rows(
        tmp_path, ".TextGrid", make_textgrid((name, FIRST_INTERVALS), ("Eva", SECOND_INTERVALS))
    )
    assert rows == [(name, "hello there"), ("Eva", "I am fine")]


@pytest.mark.parametrize("name", ["emotion", "mood", "mor", "ge@Eva", "MAU", "phones"])
def test_select_speech_skips_a_tier_that_annotates_the_speech(tmp_path, name):
    content = make_textgrid(
        (name, CODING_INTERVALS), ("transcript", FIRST_INTERVALS + SECOND_INTERVALS)
    )
    assert read_rows(tmp_path, ".TextGrid", content) == [(None, "hello there"), (None, "I am fine")]


def test_select_speech_takes_names_from_a_speaker_tier(tmp_path):
    content = make_textgrid(
        ("speaker", [(0, 2, "Eva"), (2, 4, "Omar")]), ("text", FIRST_INTERVALS + SECOND_INTERVALS)
    )
    rows = read_rows(tmp_path, ".TextGrid", content)
    assert rows == [("Eva", "hello there"), ("Omar", "I am fine")]


def test_select_speech_numbers_tiers_with_the_same_name(tmp_path):
    content = make_textgrid(("words", FIRST_INTERVALS), ("words", SECOND_INTERVALS))
    rows = read_rows(tmp_path, ".TextGrid", content, "speaker")
    assert rows == [("call.wav/speaker 1",), ("call.wav/speaker 2",)]


def test_select_speech_prefers_sentences_to_their_words(tmp_path):
    content = make_textgrid(
        ("words", [(0, 1, "hello"), (1.5, 2, "there")]), ("sentence", FIRST_INTERVALS)
    )
    assert read_rows(tmp_path, ".TextGrid", content, "text") == [("hello there",)]


@pytest.mark.parametrize(
    "tiers",
    [
        [("Eva", FIRST_INTERVALS + SECOND_INTERVALS), ("mood", CODING_INTERVALS)],
        [("Eva", FIRST_INTERVALS + SECOND_INTERVALS), ("mood", [(0, 9, "at play")])],
        [("text", FIRST_INTERVALS + SECOND_INTERVALS), ("mood", [(5, 9, "at play")])],
        [("text", FIRST_INTERVALS + SECOND_INTERVALS), ("sentence", CODING_INTERVALS)],
    ],
)
def test_select_speech_rejects_ambiguous_tiers_until_they_are_named(tmp_path, tiers):
    content = make_textgrid(*tiers)
    assert "--tiers" in read_error(tmp_path, ".TextGrid", content)
    rows = read_rows(tmp_path, ".TextGrid", content, "text", tiers=tiers[0][0].upper())
    assert rows == [("hello there",), ("I am fine",)]


def test_tiers_option_selects_tiers_and_reports_unknown_names(tmp_path, cli):
    read_transcript(
        tmp_path, ".TextGrid", make_textgrid(("MOR", FIRST_INTERVALS), ("Eva", SECOND_INTERVALS))
    )
    assert "the tier 'MOR' could hold speech" in cli("inspect", tmp_path).err
    result = cli("inspect", tmp_path, "--tiers", "mor, Eva, Omra", "--jsonl")
    assert [record["speaker"] for record in result.records] == ["MOR", "Eva"]
    assert "no transcript has the tier 'Omra'" in result.err
    assert "its tiers are 'MOR', 'Eva'" in cli("inspect", tmp_path, "--tiers", "Omar").err


def test_read_textgrid_reads_exponents_negative_times_and_any_text(tmp_path):
    intervals = [(-0.5, "5e-05", "un caf\u00e9"), ("5e-05", "2E0", 'say "item [1]" now!')]
    rows = read_rows(tmp_path, ".TextGrid", make_textgrid(("Eva", intervals)), "start end text")
    assert rows == [(0, 5e-05, "un caf\u00e9"), (0.01, 2, 'say "item " now!')]


@pytest.mark.parametrize("size", [1, 3])
def test_read_textgrid_names_the_line_at_which_its_size_is_wrong(tmp_path, size):
    content = make_textgrid(("Eva", FIRST_INTERVALS + SECOND_INTERVALS)).replace(
        "9\n2\n", f"9\n{size}\n"
    )
    assert "not a valid TextGrid at line 1" in read_error(tmp_path, ".TextGrid", content)


def test_read_elan_adds_the_time_origin_of_the_recording(tmp_path):
    header = (
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///video.mp4" TIME_ORIGIN="9000"/>'
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/data/Call.wav" TIME_ORIGIN="1500"/>'
    )
    content = make_eaf(('TIER_ID="Eva"', [(0, 1000, "hello there")]), header=header)
    assert read_rows(tmp_path, ".eaf", content, "start end") == [(1.5, 2.5)]


def test_read_elan_keeps_annotations_with_unaligned_slots(tmp_path):
    annotations = [
        (0, "x", "one two"),
        ("x", 2000, "six ten"),
        ("y", "z", "a b"),
        (3000, 4000, "c"),
    ]
    rows = read_rows(tmp_path, ".eaf", make_eaf(('TIER_ID="Eva"', annotations)), "start end text")
    assert rows == [(0, 1, "one two"), (1, 2, "six ten"), (2, 3, "a b"), (3, 4, "c")]


def test_read_elan_skips_a_participants_coding_and_dependent_tiers(tmp_path):
    content = make_eaf(
        ('TIER_ID="Eva_mood" PARTICIPANT="Eva"', [(0, 9000, "at play")]),
        ('TIER_ID="ref@Eva" PARTICIPANT="Eva"', [(0, 1000, "001")]),
        ('TIER_ID="tx@Eva" PARENT_REF="ref@Eva"', [("001", "hello there")]),
        ('TIER_ID="German" PARENT_REF="tx@Eva"', [("hello there", "guten Tag")]),
        ('TIER_ID="Omar" PARTICIPANT="Omar"', [(0, 500, "oh yes")]),
    )
    assert read_rows(tmp_path, ".eaf", content) == [("Eva", "hello there"), ("Omar", "oh yes")]
