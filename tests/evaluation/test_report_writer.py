"""A results directory after a failed write and after a second run, and the paths in it."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
from audio_factories import REPOSITORY_ROOT
from transcript_factories import make_srt

from agerouter.corpus import Utterance
from agerouter.evaluation.report_writer import write_results
from agerouter.evaluation.results import Results
from agerouter.evaluation.utterances import ScoredUtterance, read_scored_utterances
from agerouter.paths import remove_directories


def write_systems(directory, **hypotheses):
    utterance = ScoredUtterance.from_hypotheses(
        Utterance("u", Path(), "a cat", group="child"), "en", hypotheses, {}
    )
    write_results(Results(baseline=next(iter(hypotheses))), [utterance], directory)


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_write_results_keeps_every_old_file_when_the_disk_fills(
    tmp_path, monkeypatch, function_name
):
    write_systems(tmp_path, old="a dog")
    old_files = read_files(tmp_path)
    function = getattr(os, function_name)
    for failing_call in itertools.count(step=3):
        calls = itertools.count()

        def fail_once(*arguments, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        monkeypatch.setattr(os, function_name, fail_once)
        try:
            write_systems(tmp_path, new="a cat")
        except OSError:
            assert read_files(tmp_path) == old_files
        else:
            break
    assert failing_call > 6


def test_write_results_removes_obsolete_files_and_keeps_user_files(tmp_path):
    write_systems(tmp_path, old="a dog", other="a cow")
    (tmp_path / "trn/mine.trn").write_text("a hen (u)\n")
    write_systems(tmp_path, new="a cat")
    assert sorted(os.listdir(tmp_path / "trn")) == ["mine.trn", "new.trn", "reference.trn"]


def test_report_keeps_the_counts_and_words_of_an_old_normaliser(cli, tmp_path):
    source_directory = shutil.copytree(
        REPOSITORY_ROOT / "tests/released/format-4/results", tmp_path / "stored"
    )
    (source_directory / "trn").mkdir()
    (source_directory / "trn/reference.trn").write_text("our neighbor is dog (s1-1)\n")
    assert "agerouter-2" in cli("report", source_directory, "-o", tmp_path / "new").out
    assert read_scored_utterances(tmp_path / "new/utterances.jsonl") == read_scored_utterances(
        source_directory / "utterances.jsonl"
    )
    assert read_files(tmp_path / "new/trn") == read_files(source_directory / "trn")


def test_write_results_writes_no_local_directory(cli, tmp_path):
    directories = [tmp_path / "private, one/calls", tmp_path / "private two/visits"]
    for directory in directories:
        directory.mkdir(parents=True)
        (directory / "a.srt").write_text(make_srt("Speaker 1: a cat", "Speaker 2: a dog"))
    (directories[0] / "bad.srt").write_text("no cue")
    paths = [directories[0] / "a.wav", directories[1] / "a.wav", directories[0] / "bad.wav"]
    manifest = directories[0] / "study.tsv"
    manifest.write_text("audio\tage\n" + "".join(f"{path}\t7\n" for path in paths) + "b.wav\told\n")
    hypotheses = directories[1] / "draft.tsv"
    hypotheses.write_text(f"audio\thypothesis\n{paths[0]}\ta cat a dog\n")
    cli("score", manifest, hypotheses, "-o", tmp_path / "out")
    files = read_files(tmp_path / "out")
    assert [name for name, content in files.items() if b"private" in content] == []
    assert (
        len(
            {row.speaker for row in read_scored_utterances(tmp_path / "out/utterances.jsonl")}
            - {None}
        )
        == 4
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/Lind, Eva/m.csv:3: no file /data/b.wav; fix", "m.csv:3: no file b.wav; fix"),
        ("/a/x.wav is already listed at /a/m.csv:2", "x.wav is already listed at m.csv:2"),
        (r"C:\Users\eva\x.wav, ../../eva/y.wav, ~/z.wav", "x.wav, y.wav, z.wav"),
        ("like '/a/b/x.wav'", "like 'x.wav'"),
        ("openai/whisper-base, 3 / 4 and a/x.wav", "openai/whisper-base, 3 / 4 and a/x.wav"),
    ],
)
def test_remove_directories_keeps_only_file_names(text, expected):
    assert remove_directories(text) == expected
