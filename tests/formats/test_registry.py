"""The registry of transcript formats: one entry adds a format to every reader and writer."""

import subprocess
import sys

import pytest
from transcript_factories import make_srt, make_transcript, make_vtt, read_rows

from agerouter.corpus import read_manifest
from agerouter.corpus.hypotheses import read_hypotheses
from agerouter.errors import AgeRouterError
from agerouter.formats import registry
from agerouter.formats.base import TranscriptFormat
from agerouter.formats.lines import TranscriptLine


def render_toy(transcript, options):
    lines = [f"{segment.start}|{segment.end}|{segment.text}\n" for segment in transcript.segments]
    return "".join(lines)


def read_toy(source):
    lines = []
    for line in source.path.read_text().splitlines():
        start, end, text = line.split("|")
        lines.append(TranscriptLine(text, float(start), float(end)))
    return lines


def read_toy_text(path):
    return " ".join(line.split("|")[-1] for line in path.read_text().splitlines())


@pytest.fixture
def toy_content(monkeypatch):
    """Register the format "toy", and return a transcript that was written in it."""
    toy_format = TranscriptFormat(
        "toy", render=render_toy, read_reference=read_toy, read_hypothesis=read_toy_text
    )
    monkeypatch.setattr(registry, "TRANSCRIPT_FORMATS", (*registry.TRANSCRIPT_FORMATS, toy_format))
    return registry.render_transcript(make_transcript("One.", "Two."), "toy")


def test_render_transcript_registered_format_is_written(toy_content):
    assert toy_content == "0|1|One.\n1|2|Two.\n"


@pytest.mark.usefixtures("toy_content")
def test_registered_format_is_an_output_and_response_format():
    assert registry.parse_output_formats("TOY") == ("toy",)
    assert "toy" in registry.parse_output_formats("all")
    assert "toy" in registry.list_response_formats()


def test_read_manifest_registered_format_is_read(tmp_path, toy_content):
    rows = read_rows(tmp_path, ".toy", toy_content, "start end text")
    assert rows == [(0, 1, "One."), (1, 2, "Two.")]


def test_read_hypotheses_registered_format_is_read(tmp_path, toy_content):
    (tmp_path / "call.toy").write_text(toy_content)
    [hypothesis] = read_hypotheses(tmp_path)[""]
    assert hypothesis.text == "One. Two."


def test_parse_output_formats_format_without_writer_raises(monkeypatch):
    toy_format = TranscriptFormat("toy", read_reference=read_toy)
    monkeypatch.setattr(registry, "TRANSCRIPT_FORMATS", (*registry.TRANSCRIPT_FORMATS, toy_format))
    with pytest.raises(AgeRouterError, match=r"'toy'; choose from txt, vtt, .*, csv, all"):
        registry.parse_output_formats("toy")


def test_read_manifest_several_transcripts_prefers_higher_priority(tmp_path):
    (tmp_path / "call.wav").touch()
    (tmp_path / "call.txt").write_text("One.")
    (tmp_path / "call.srt").write_text(make_srt("One."))
    (tmp_path / "call.vtt").write_text(make_vtt("<v Ann>One."))
    [utterance] = read_manifest(tmp_path).utterances
    assert utterance.speaker == "Ann"


def test_registry_import_loads_no_slow_library():
    code = "import sys, agerouter.formats.registry; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"av", "numpy", "rapidfuzz", "regex", "torch"}.intersection(module_names) == set()
