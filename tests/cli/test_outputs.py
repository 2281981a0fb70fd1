"""The files and the terminal output of `agerouter transcribe`, as a replacement for `whisper`."""

import functools
import json
import logging
import re
import shutil

import pytest
import soundfile
from audio_factories import SAMPLE_PATH, SAMPLE_TEXT, make_speech, read_json_output, start_python
from whisper.utils import get_writer

from agerouter.cli.output import print_result


@pytest.fixture
def transcribe(cli, enabled_route_bundle):
    """Return a function that runs `agerouter transcribe` in English with the tiny bundle."""
    options = ["--model", enabled_route_bundle, "--language", "English"]
    return functools.partial(cli, "transcribe", *options)


def test_transcribe_all_formats_match_whisper_writers(transcribe, tmp_path):
    options = ["--word_timestamps", "True", "--max_line_width", 20, "--max_line_count", 2]
    options += ["--beam_size", 2, "--fp16", "False", "--verbose", "False"]
    output_directory = tmp_path / "actual"
    result = transcribe(SAMPLE_PATH, *options, "--output_dir", output_directory)
    assert result.status == 0
    assert result.out == ""
    whisper_result = json.loads((output_directory / "sample.json").read_text())
    assert whisper_result["text"] == f" {SAMPLE_TEXT}"
    assert len(whisper_result["segments"][0]["words"]) == len(SAMPLE_TEXT.split())
    get_writer("all", tmp_path)(whisper_result, "sample.flac", max_line_width=20, max_line_count=2)
    for filename in ("sample.txt", "sample.srt", "sample.vtt", "sample.tsv"):
        assert (output_directory / filename).read_text() == (tmp_path / filename).read_text()
    assert (tmp_path / "sample.srt").read_text().count("-->") == 2


def test_transcribe_skip_existing_repeats_only_changed_inputs(transcribe, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    shutil.copy(SAMPLE_PATH, tmp_path / "in/deep/A.FLAC")
    (tmp_path / "in/._A.FLAC").write_text("not audio")
    (tmp_path / "m.csv").write_text(f"audio,audio_start\n{SAMPLE_PATH},2\ngone.wav,\n")

    def run_batch(*extra_options):
        """Return, for each input, the key that shows its outcome."""
        options = ["-o", tmp_path / "out", "-f", "txt", "--skip-existing", "--jsonl"]
        result = transcribe(tmp_path / "in", tmp_path / "m.csv", *options, *extra_options)
        outcomes = []
        for record in result.records:
            outcomes += [key for key in ("text", "skipped", "error") if key in record]
        return outcomes

    assert run_batch() == ["text", "text", "error"]
    assert (tmp_path / "out/deep/A.txt").read_text() == f"{SAMPLE_TEXT}\n"
    assert (tmp_path / "out/sample@2.00.txt").read_text().endswith("yellow flower.\n")
    assert run_batch() == ["skipped", "skipped", "error"]
    soundfile.write(tmp_path / "in/deep/A.FLAC", make_speech("adult"), 16000)
    assert run_batch() == ["text", "skipped", "error"]
    assert run_batch("--initial_prompt", "Dogs.") == ["text", "text", "error"]


def test_output_control_characters_are_escaped(cli, capsys):
    filename = "a\x1b]0;b\x07\x9b\u202e\n.wav"
    escaped_filename = r"a\x1b]0;b\x07\x9b\u202e\n.wav"
    assert escaped_filename in cli("classify", filename).err
    logging.getLogger("agerouter.any").info("%s", filename)
    print_result("é\x1b\tb\nc")
    output = capsys.readouterr()
    assert output.out == "é\\x1b\tb\nc\n"
    assert output.err == f"{escaped_filename}\n"


def test_transcribe_keeps_corrections_and_user_files_and_finishes_batch(transcribe, tmp_path):
    for name in "abc":
        shutil.copy(SAMPLE_PATH, tmp_path / f"{name}.flac")
    (tmp_path / "a.srt").write_text("typed by the user")
    arguments = [tmp_path, "-o", tmp_path, "-f", "srt", "--route", "baseline"]
    transcribe(*arguments)
    correction = (tmp_path / "b.srt").read_text().replace("dog", "cat")
    (tmp_path / "b.srt").write_text(correction)

    result = transcribe(*arguments, "--max_words_per_line", 6)
    assert result.status == 1
    assert re.findall(r"(\w\.srt): kept.*--overwrite", result.err) == ["a.srt", "b.srt"]
    assert (tmp_path / "a.srt").read_text() == "typed by the user"
    assert (tmp_path / "b.srt").read_text() == correction
    assert (tmp_path / "c.srt").read_text().count("-->") == 2

    result = transcribe(*arguments, "--skip_existing", "--jsonl")
    assert result.status == 0
    assert ["skipped" in record for record in result.records] == [True, True, False]

    assert transcribe(*arguments, "--overwrite").status == 0
    for name in "abc":
        assert SAMPLE_TEXT in (tmp_path / f"{name}.srt").read_text()


def test_set_model_cache_directory_works_in_new_process(tmp_path):
    # In this process, other imports have already bound `huggingface_hub.constants`.
    code = (
        "import json, pathlib; from agerouter.runtime import model_files;"
        f"model_files.set_model_cache_directory(pathlib.Path({str(tmp_path)!r}));"
        "print(json.dumps(model_files.huggingface_hub.constants.HF_HUB_CACHE))"
    )
    assert read_json_output(start_python(code)) == str(tmp_path)
