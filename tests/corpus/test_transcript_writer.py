"""The names of transcript files, and the files that are never replaced."""

import pytest

from agerouter.corpus.inputs import expand_inputs
from agerouter.corpus.transcript_writer import TranscriptWriter
from agerouter.formats.base import SubtitleOptions
from agerouter.types.decision import NO_SPEECH_DECISION
from agerouter.types.transcript import Transcript

EMPTY_TRANSCRIPT = Transcript("", [], None, NO_SPEECH_DECISION, [])


def prepare_batch(output_directory, *input_paths, format_names=("tsv", "json")):
    """Create a writer now, and return a function that writes an empty transcript for each input."""
    recordings = list(expand_inputs(input_paths))
    writer = TranscriptWriter(
        output_directory, format_names, SubtitleOptions(), None, recordings, input_paths
    )

    def write_transcripts():
        return [writer.write_transcript(recording, EMPTY_TRANSCRIPT) for recording in recordings]

    return write_transcripts


def write_batch(output_directory, *input_paths, **options):
    """Write a batch, and return the conflicting paths of each input."""
    return prepare_batch(output_directory, *input_paths, **options)()


@pytest.mark.parametrize(
    ("batches", "expected_names"),
    [
        ([["a/x.wav", "b/x.wav", "y.wav"]], ["a/x", "b/x", "y"]),
        ([["a/x.wav"], ["b/X.wav"], ["a/x.wav"]], ["b/X", "x"]),
        ([["x.wav", "x.mp3"]], ["x.mp3", "x.wav"]),
        ([["x.wav", "./x.wav"]], ["x"]),
        ([["m.tsv"]], ["m", "a/m"]),
    ],
)
def test_write_transcript_colliding_names_use_separate_files(
    tmp_path, monkeypatch, batches, expected_names
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/m.wav").touch()
    for input_paths in batches:
        if input_paths == ["m.tsv"]:
            (tmp_path / "m.tsv").write_text("audio\na/m.wav\n")
        write_batch(tmp_path, *input_paths, format_names=["tsv"])
    filenames = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.tsv")}
    assert filenames == {f"{name}.tsv" for name in expected_names}


def test_write_transcript_concurrent_batches_keep_both_results(tmp_path):
    write_first_batch = prepare_batch(tmp_path, "a/x.wav")
    write_second_batch = prepare_batch(tmp_path, "b/x.wav")
    write_first_batch()
    write_second_batch()
    assert (tmp_path / "x.tsv").exists()
    assert (tmp_path / "b/x.tsv").exists()


def test_write_transcript_input_with_previous_output_name_is_not_replaced(tmp_path):
    (tmp_path / "m.wav").touch()
    write_batch(tmp_path, str(tmp_path / "m.wav"))
    (tmp_path / "m.tsv").write_text("audio\nm.wav\n")
    write_batch(tmp_path, str(tmp_path / "m.tsv"))
    assert (tmp_path / "m.tsv").read_text() == "audio\nm.wav\n"
    assert len(list(tmp_path.rglob("*.tsv"))) == 2


def test_write_transcript_longest_names_are_written(tmp_path):
    stems = ("a" * 250, "é" * 126, "é" * 125 + "b")
    write_batch(tmp_path, *(f"{stem}.au" for stem in stems))
    assert (tmp_path / f"{stems[0]}.json").exists()
    assert len(list(tmp_path.glob("*.json"))) == 3


def test_write_transcript_deleted_index_keeps_correction(tmp_path):
    write_batch(tmp_path, "x.wav")
    (tmp_path / "x.tsv").write_text("corrected")
    (tmp_path / ".agerouter.jsonl").unlink()
    assert write_batch(tmp_path, "x.wav") == [[tmp_path / "x.tsv"]]
    assert (tmp_path / "x.tsv").read_text() == "corrected"
