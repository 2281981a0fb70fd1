"""The layouts of Kaldi, NeMo, Lhotse and Hugging Face."""

import gzip
import json

import pyarrow.parquet
import pytest
from audio_factories import CORPORA_DIRECTORY, needs_corpora

from agerouter.corpus import read_manifest, write_manifest
from agerouter.errors import ManifestError


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "call.wav").touch()
    return tmp_path


def format_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def get_slices(manifest):
    return [
        (utterance.audio.name, utterance.start, utterance.end, utterance.channel, utterance.text)
        for utterance in manifest.utterances
    ]


def test_read_kaldi_invalid_lines_are_all_reported(directory):
    for name, content in {
        "wav.scp": "r1 call.wav\nr2 sph2pipe x.sph |\n",
        "segments": "a r1 0 1.5\nb r1 1,5 -1 1\nc r9 0 1\nd r1 5 4\ne r1 0\nf r2 0 1\ng r1 7 8\n",
        "text": "a NA\nb two\nz lost\n",
        "utt2spk": "a 007\ng old\nb x\nb y\n",
        "spk2age": "007 60s\nold very\n",
    }.items():
        (directory / name).write_text(content)
    manifest = read_manifest(directory)
    assert get_slices(manifest) == [
        ("call.wav", 0, 1.5, None, "NA"),
        ("call.wav", 1.5, None, 1, "two"),
    ]
    assert manifest.utterances[0].speaker == "007"
    assert manifest.utterances[0].group == "elderly"
    locations = [
        problem.error.removeprefix(f"{directory}/").split(": ")[0] for problem in manifest.problems
    ]
    assert locations == [
        "utt2spk:4", "segments:3", "segments:4", "segments:5", "wav.scp:2", "spk2age:2", "text:3",
    ]  # fmt: skip
    write_manifest(directory / "copy.jsonl", manifest.utterances)
    assert read_manifest(directory / "copy.jsonl").utterances == manifest.utterances


def test_read_manifest_row_with_several_errors_reports_all(directory):
    (directory / "m.csv").write_text("audio,age,group\ngone.wav,old,kid\n")
    [problem] = read_manifest(directory / "m.csv").problems
    assert "no audio file" in problem.error
    assert "'old'" in problem.error
    assert "'kid'" in problem.error


def test_convert_nemo_row_offset_and_duration_select_slice(directory):
    (directory / "m.json").write_text(
        format_json_lines(
            {"audio_filepath": "call.wav", "duration": 4.0, "text": "whole", "age": "20-29"},
            {"audio_filepath": "call.wav", "duration": 2.5, "offset": 0, "text": "_"},
            {"audio_filepath": "call.wav", "duration": None, "offset": 3, "text": "rest"},
        )
    )
    manifest = read_manifest(directory / "m.json")
    assert [(utterance.start, utterance.end) for utterance in manifest.utterances] == [
        (None, 4),
        (0, 2.5),
        (3, None),
    ]
    assert [(utterance.text, utterance.age) for utterance in manifest.utterances[:2]] == [
        ("whole", "twenties"),
        (None, None),
    ]
    assert len({utterance.id for utterance in manifest.utterances}) == 3


def test_read_lhotse_supervisions_and_cuts_return_same_utterance(directory):
    source = {"type": "file", "channels": [0, 1], "source": "call.wav"}
    recording = {"id": "r", "sources": [source]}
    supervision = {
        "id": "a",
        "recording_id": "r",
        "start": 3,
        "duration": 2,
        "channel": 1,
        "text": "hi",
    }
    supervision |= {"speaker": "007", "gender": "F", "custom": {"speaker_age": 7}}
    (directory / "x_recordings_dev.jsonl.gz").write_bytes(
        gzip.compress(format_json_lines(recording).encode())
    )
    (directory / "x_supervisions_dev.jsonl").write_text(format_json_lines(supervision))
    cut = {
        "id": "c",
        "start": 1,
        "supervisions": [supervision | {"start": 2}],
        "recording": recording,
    }
    piped_recording = recording | {
        "sources": [source | {"type": "command", "source": f"touch {directory}/ran"}]
    }
    transformed_recording = recording | {"transforms": [{"name": "Speed"}]}
    (directory / "cuts.jsonl").write_text(
        format_json_lines(
            cut,
            *(
                cut | {"recording": variant}
                for variant in (piped_recording, transformed_recording, None)
            ),
            {"supervisions": 1},
        )
    )
    for name in ("", "x_recordings_dev.jsonl.gz", "cuts.jsonl"):
        manifest = read_manifest(directory / name)
        [utterance] = manifest.utterances
        assert get_slices(manifest) == [("call.wav", 3, 5, 1, "hi")]
        assert utterance.speaker == "007"
        assert utterance.sex == "female"
        assert utterance.group == "child"
    expected_messages = ["never run", "transformed", "no recording", "not a valid"]
    for expected_message, problem in zip(expected_messages, manifest.problems, strict=True):
        assert expected_message in problem.error
    assert not (directory / "ran").exists()


def test_read_manifest_hugging_face_directory_requires_one_split(tmp_path):
    for split in ("test", "train"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.wav").touch()
        (tmp_path / split / "metadata.csv").write_text("file_name,transcription\na.wav,hi\n")
        assert get_slices(read_manifest(tmp_path / split)) == [("a.wav", None, None, None, "hi")]
    with pytest.raises(ManifestError, match="several manifests"):
        read_manifest(tmp_path)


def test_read_kaldi_text_line_with_only_id_returns_empty_text(directory):
    (directory / "wav.scp").write_text("r call.wav\n")
    (directory / "segments").write_text("a r 0 1\nb r 1 2\n")
    (directory / "text").write_text("a\n")
    assert [utterance.text for utterance in read_manifest(directory).utterances] == ["", None]


@pytest.mark.parametrize("heading", ["file_name", "speech_file_name"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_select_audio_heading_file_name_overrides_path(directory, heading, suffix):
    (directory / "a.png").touch()
    row = {"path": "/old/1.wav", "image_file_name": "a.png", heading: "call.wav", "text": "hi"}
    if suffix == "jsonl":
        (directory / "metadata.jsonl").write_text(format_json_lines(row))
    else:
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([row]), directory / "metadata.parquet"
        )
    assert get_slices(read_manifest(directory)) == [("call.wav", None, None, None, "hi")]


def test_read_manifest_common_voice_spontaneous_speech_finds_audio(tmp_path):
    (tmp_path / "audios").mkdir()
    (tmp_path / "audios" / "1.mp3").touch()
    (tmp_path / "ss-corpus-sco.tsv").write_text(
        "client_id\taudio_id\taudio_file\tprompt\ttranscription\nc\t1\t1.mp3\tWhy?\tOch.\n"
    )
    assert get_slices(read_manifest(tmp_path)) == [("1.mp3", None, None, None, "Och.")]


@needs_corpora
@pytest.mark.parametrize(
    ("name", "row_count"),
    [
        ("commonvoice/11col_en_validated.tsv", 33),
        ("commonvoice/13col_genders_validated.tsv", 32),
        ("commonvoice/13col_ko_validated.tsv", 33),
        ("commonvoice/v6.1_pt_validated.tsv", 30),
        ("kaldi_piped", 38),
        ("kaldi_segments", 30),
        ("lhotse", 30),
        ("nemo/asr_an4_manifest.json", 30),
        ("nemo/vad_offset_manifest.json", 6),
    ],
)
def test_read_manifest_real_samples_return_every_row(name, row_count):
    manifest = read_manifest(CORPORA_DIRECTORY.parent / "manifest-samples" / name, with_audio=False)
    assert len(manifest.utterances) == row_count
    assert manifest.problems == []
