"""Manifests as tables: their file formats, headings, cells and errors."""

import csv
import gzip
import io
import json
from datetime import time, timedelta

import numpy as np
import openpyxl
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from agerouter.corpus import read_manifest, write_manifest
from agerouter.errors import ManifestError
from agerouter.types.age import AgeLimits, get_completed_years, parse_age

VALID_CSV = 'audio,text,speaker,age\na.wav,"Yes, please.",007,7.5\nb.wav,NA,x,61\n'
EXPECTED_FIELDS = [
    ("a.wav", "Yes, please.", "007", 7.5, "child"),
    ("b.wav", "NA", "x", 61, "elderly"),
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manifests")
    (directory / "clips").mkdir()
    for name in ("a.wav", "b.wav", "c.wav", "clips/d.mp3", "clips/e.mp3"):
        (directory / name).touch()
    return directory


def read_content(directory, content, name="m.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_manifest(directory / name)


def get_fields(manifest):
    return [
        (utterance.audio.name, utterance.text, utterance.speaker, utterance.age, utterance.group)
        for utterance in manifest.utterances
    ]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        "Audio\n\n" + VALID_CSV.replace("\n", "\n,,,\n\n"),
        VALID_CSV.replace("\n", ",,\n"),
        VALID_CSV.replace("audio,text,speaker,age", "File name,Transcript,Participant,Age (years)"),
        VALID_CSV.replace(
            "audio,text,speaker,age", "AudioFile,Text:,SubjectID,Age\uff08years\uff09"
        ),
        'File,Text,Subject,age_months,Age at test\na.wav,"Yes, please.",007,90,2\nb.wav,NA,x,732,3',
        "sep=;\n Audio ;TEXT;Speaker;Age\na.wav;Yes, please.;007;7,5\nb.wav;NA;x;61\n",
        "age\tspeaker\ttext\taudio\n7.5\t007\tYes, please.\ta.wav\n61 years\tx\tNA\tb.wav",
        'audio, text, speaker, age\na.wav, "Yes,\nplease.", 007, 7.5\nb.wav, NA, x, 6.1E+01\n',
        '{"audio": "a.wav", "Text": "Yes, please.", "speaker": "007", "age": 7.5}\n\n'
        '{"audio": "b.wav", "text": "NA", "speaker": "x", "age": "61", "group": null}\n',
    ],
)
def test_read_manifest_any_table_dialect_returns_same_fields(directory, content):
    manifest = read_content(directory, content)
    assert get_fields(manifest) == EXPECTED_FIELDS
    assert manifest.problems == []


@pytest.mark.parametrize(
    ("sex", "spellings"),
    [("female", "F Female woman GIRL"), ("male", "m MALE Man boy"), (None, "other ?")],
)
def test_read_manifest_sex_spellings_are_normalized(directory, sex, spellings):
    for spelling in spellings.split():
        [utterance] = read_content(directory, f"audio,gender\na.wav,{spelling}\n").utterances
        assert utterance.sex == sex


@given(st.text("ab ,;\"'\t|", min_size=1).filter(str.strip), st.sampled_from(",;\t"))
def test_read_manifest_quoted_text_round_trips(directory, text, delimiter):
    rows = [["audio", "text"], ["a.wav", text], ["b.wav", "next"]]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    texts = [utterance.text for utterance in read_content(directory, buffer.getvalue()).utterances]
    assert texts == [" ".join(text.split()), "next"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c.wav,hi,s,old", "cannot read the age 'old'"),
        ("c.wav,hi,s,1987", "cannot read the age '1987'"),
        ("c.wav,hi, there,s,7", "5 cells under 4 headings"),
        ('c.wav,"hi,s,7', "quotation mark"),
        (",hi,s,7", "no audio path"),
        ("gone.wav,hi,s,7", "no audio file"),
    ],
)
def test_read_manifest_invalid_row_is_reported_and_others_are_read(directory, row, message):
    manifest = read_content(directory, VALID_CSV.replace("age\n", f"age\n{row}\n"))
    assert get_fields(manifest) == EXPECTED_FIELDS
    [problem] = manifest.problems
    assert "m.csv:2: " in problem.error
    assert message in problem.error


def test_read_manifest_duplicate_audio_is_reported(directory):
    manifest = read_content(directory, VALID_CSV + "./a.wav,again,s,7\n")
    assert get_fields(manifest) == EXPECTED_FIELDS
    assert "already listed" in manifest.problems[0].error


def test_read_manifest_two_stray_quotes_merge_no_rows(directory):
    manifest = read_content(
        directory, 'audio\ttext\tage\na.wav\t"One\t7\nb.wav\ttwo\t7\nc.wav\tend"\t7\n'
    )
    assert [utterance.text for utterance in manifest.utterances] == ['"One', "two", 'end"']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header row"),
        ("clip,words\na.wav,hi\n", "'audio' column"),
        ("audio,text\n", "no rows"),
        ("audio,age,Age\na.wav,7,70\n", "twice"),
        (VALID_CSV.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_read_manifest_unusable_file_raises_with_cause(directory, content, message):
    with pytest.raises(ManifestError, match=message):
        read_content(directory, content)


def test_read_manifest_misspelled_group_is_reported(directory):
    manifest = read_content(directory, "audio,Age Group\na.wav,Children\nb.wav,adlut\nc.wav,\n")
    assert [utterance.group for utterance in manifest.utterances] == ["child", None]
    assert "'adlut'; choose from child" in manifest.problems[0].error


def test_get_group_boundary_ages_follow_limits():
    ages = [12.9, 13, 17, 18, 59.5, 60, "teens", "fourties", "sixties"]
    assert [AgeLimits().get_group(age) for age in ages] == [
        "child", "teen", "teen", "adult", "adult", "elderly", "teen", "adult", "elderly",
    ]  # fmt: skip
    assert AgeLimits(elderly_min=70).get_group("sixties") == "adult"


def test_read_manifest_common_voice_keeps_literal_quotes(directory):
    read_content(
        directory,
        "client_id\tpath\tsentence\tage\tgender\tlocale\n"
        'c1\td.mp3\t"Stop," she said.\tsixties\tfemale_feminine\ten\n'
        'c2\te.mp3\t"Open\t\t\ten\n'
        'c3\t../a.wav\t"It is ""A""."\t\t\ten\n',
        "validated.tsv",
    )
    first, second, third = read_manifest(directory).utterances
    assert first.audio == directory / "clips/d.mp3"
    assert first.text == '"Stop," she said.'
    assert first.speaker == "c1"
    assert first.group == "elderly"
    assert first.sex == "female"
    assert second.text == '"Open'
    assert second.group is None
    assert second.language == "en"
    assert third.text == 'It is "A".'


def test_read_manifest_common_voice_version_1_has_no_speaker(directory):
    manifest = read_content(
        directory, "filename,text,age,gender\nclips/d.mp3,good day,teens,male\n"
    )
    assert get_fields(manifest) == [("d.mp3", "good day", None, "teens", "teen")]


def test_read_manifest_kaldi_command_is_reported_and_not_run(directory, tmp_path):
    kaldi_directory = directory / "train"
    kaldi_directory.mkdir()
    marker_path = tmp_path / "ran"
    (kaldi_directory / "wav.scp").write_text(f"u1\ta.wav\n\nu2 touch {marker_path} |\n")
    (kaldi_directory / "text").write_text("u1\tWE  CALL IT\n")
    (kaldi_directory / "utt2spk").write_text("u1 0001\n")
    (kaldi_directory / "spk2age").write_text("0001\t6\n")
    manifest = read_manifest(kaldi_directory)
    assert get_fields(manifest) == [("a.wav", "WE CALL IT", "0001", 6, "child")]
    assert "wav.scp:3: commands are never run" in manifest.problems[0].error
    assert not marker_path.exists()


def test_write_manifest_round_trip_keeps_all_columns(directory, tmp_path):
    original = read_content(
        directory, "audio,text,speaker,age,room\na.wav,hi,007,7,kitchen\n"
    ).utterances
    write_manifest(tmp_path / "copy.jsonl", original)
    assert read_manifest(tmp_path / "copy.jsonl").utterances == original
    assert json.loads((tmp_path / "copy.jsonl").read_text())["room"] == "kitchen"


@pytest.mark.parametrize(
    ("age", "spellings"),
    [
        (7.5, "7;6|7;06|7;06.|7:6|7y 6m|7y6m|7 years, 6 months|7 yrs and 6 mos|90 months|7,5"),
        (7.54, "7;06.15"),
        (7, "7 years old|7-year-old|7 y.o.|7;|84m"),
        ("6-8", "6-8|6 \u2013 8|6 to 8 years|72-96 months"),
        ("60+", "60+|60 +|60+ years|over 60|>=60|60 and over|60 years or older"),
        ("0-4", "<5|under 5"),
        ("sixties", "60s|60-69|Sixties"),
    ],
)
def test_parse_age_equivalent_spellings_return_same_age(age, spellings):
    assert {parse_age(spelling) for spelling in spellings.split("|")} == {age}


@pytest.mark.parametrize("age", ["7;12", "8-6", "-7", "2019-03-04", "6/8", "121", "1e+999", "<0"])
def test_parse_age_invalid_value_raises(age):
    with pytest.raises(ManifestError, match="cannot read the age"):
        parse_age(age)


@given(st.integers(0, 119), st.integers(0, 11), st.integers(0, 30))
def test_get_completed_years_months_and_days_add_no_year(years, months, days):
    assert get_completed_years(parse_age(f"{years};{months:02}.{days:02}")) == years


def test_read_manifest_age_range_across_groups_requires_group(directory):
    manifest = read_content(
        directory, "audio,age,age group\na.wav,55-64,\nb.wav,55-64,adult\nc.wav,,65-74\n"
    )
    assert [utterance.group for utterance in manifest.utterances] == ["adult", "elderly"]
    assert "'55-64' spans the groups adult to elderly" in manifest.problems[0].error


@pytest.mark.parametrize("heading", ["group", "Group"])
def test_read_manifest_study_arm_is_kept_as_extra_column(directory, tmp_path, heading):
    manifest = read_content(
        directory, f"audio,age,{heading}\na.wav,6,DLD\nb.wav,,control\nc.wav,,adult\n"
    )
    write_manifest(tmp_path / "copy.jsonl", manifest.utterances)
    for utterances in (manifest.utterances, read_manifest(tmp_path / "copy.jsonl").utterances):
        actual = [(utterance.group, utterance.extra.get(heading)) for utterance in utterances]
        assert actual == [("child", "DLD"), (None, "control"), ("adult", None)]


def test_read_manifest_columns_map_headings_to_fields(directory):
    manifest = read_content(directory, "File name,Group,Speaker,Subject\na.wav,TD,s1,maths\n")
    expected = {"File name": "audio", "Group": None, "Speaker": "speaker", "Subject": None}
    assert manifest.columns == expected


def test_read_manifest_empty_text_differs_from_missing_text(directory, tmp_path):
    assert read_content(directory, "audio,text\na.wav,\n").utterances[0].text is None
    rows = '{"audio":"a.wav","text":""}\n{"audio":"b.wav","text":null}\n{"audio":"c.wav"}'
    write_manifest(tmp_path / "copy.jsonl", read_content(directory, rows, "m.jsonl").utterances)
    assert [utterance.text for utterance in read_manifest(tmp_path / "copy.jsonl").utterances] == [
        "",
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("sheet", "expected_times", "expected_warning"),
    [
        ("start,end|a,00:00:00.000,0:01.5|a,00:00:02.25,3 s", [(0, 1.5), (2.25, 3)], None),
        ("Start (ms),End (ms)|a,0,500|a,500,2500", [(0, 0.5), (0.5, 2.5)], None),
        ("start,duration|a,0,1|a,2,1.5", [(0, 1), (2, 3.5)], None),
        ("start,end|a,1,2|b,0,4", [(1, 2), (0, 4)], "only that part is read"),
        ("start,end|a,0.3,4.3|b,71,75", [(None, None)] * 2, "read whole"),
        ("start,end|a,10:30:00,10:45:00", [(None, None)], "read whole"),
        ("start,end|a,2024-05-01,2024-06-01", [(None, None)], "read whole"),
        ("start,end|a,0,4", [(None, None)], None),
        ("start,end,audio_start|a,71,75,1:00:02", [(3602, None)], None),
    ],
)
def test_read_manifest_ambiguous_times_select_slices_only_if_they_fit(
    tmp_path, caplog, sheet, expected_times, expected_warning
):
    for name in "ab":
        soundfile.write(tmp_path / name, np.zeros(4 * 8000), 8000, format="WAV")
    manifest = read_content(tmp_path, "audio," + sheet.replace("|", "\n"))
    assert [(utterance.start, utterance.end) for utterance in manifest.utterances] == expected_times
    assert manifest.problems == []
    if expected_warning:
        assert expected_warning in caplog.text
    else:
        assert caplog.text == ""


def test_read_manifest_workbook_reads_best_sheet_with_typed_and_merged_cells(directory, caplog):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Visit 1")
    for row in (
        ["A study"],
        ["File name", "Participant", "Age", "Start", "End"],
        ["a.wav", 12, "7;6", time(0, 0, 1, 500_000), timedelta(minutes=1)],
        ["a.wav", None, None, 61, 62.5],
        [],
        ["b.wav", "x", "old"],
    ):
        sheet.append(row)
    sheet.merge_cells("B3:B4")
    workbook.create_sheet("Visit 2").append(["File name"])
    workbook.save(directory / "m.xlsx")
    manifest = read_manifest(directory / "m.xlsx")
    actual = [
        (utterance.speaker, utterance.age, utterance.start, utterance.end)
        for utterance in manifest.utterances
    ]
    assert actual == [("12", 7.5, 1.5, 60), ("12", None, 61, 62.5)]
    assert "m.xlsx:6: cannot read the age" in manifest.problems[0].error
    assert "'Visit 2'" in caplog.text


@pytest.mark.parametrize("name", ["m.xlsx", "m.xls", "m.parquet", "m.csv.gz"])
def test_read_manifest_content_not_matching_suffix_raises(directory, name):
    with pytest.raises(ManifestError, match=name):
        read_content(directory, VALID_CSV, name)


def test_read_manifest_gzip_over_size_limit_raises(directory, monkeypatch):
    monkeypatch.setattr("agerouter.formats.text_files.MAX_UNPACKED_MB", 0)
    with pytest.raises(ManifestError, match="unpacks to more than the limit of 0 MB"):
        read_content(directory, gzip.compress(b"a,"), "m.csv.gz")


def test_read_manifest_workbook_over_size_limit_raises(directory, monkeypatch):
    monkeypatch.setattr("agerouter.corpus.workbooks.MAX_WORKBOOK_MB", 0)
    buffer = io.BytesIO()
    openpyxl.Workbook().save(buffer)
    with pytest.raises(ManifestError, match="unpacks to more than the limit of 0 MB"):
        read_content(directory, buffer.getvalue(), "m.xlsx")


@pytest.mark.parametrize(
    "content",
    [
        'audio,text\na.wav,"Well, yes, I went,\nand came, home"\n',
        'text,audio\n"Well, yes, I went,\nand came, home",a.wav\n',
    ],
)
def test_read_manifest_accepts_a_quoted_cell_with_commas_and_a_line_break(directory, content):
    [row] = read_content(directory, content).entries
    assert row.text == "Well, yes, I went, and came, home"


def test_read_manifest_accepts_the_text_of_a_long_recording(directory):
    [row] = read_content(directory, 'audio,text\na.wav,"' + "word, " * 40_000 + '"\n').entries
    assert len(row.text.split()) == 40_000
