"""The `score` and `report` commands, with references in a manifest."""

import csv
import io
import json
import random
import re
import shutil
import subprocess
from unittest import mock
from xml.etree import ElementTree

import pytest
from whisper.utils import get_writer

from agerouter.corpus.inputs import expand_inputs
from agerouter.corpus.transcript_writer import TranscriptWriter
from agerouter.formats.base import SubtitleOptions

MANIFEST = "audio,text,speaker,age\na/x.wav,The cat sat.,007,7\nb/x.wav,It was 3 metres.,s2,70\n"
SLICE_MANIFEST = (
    "audio,audio_start,audio_end,text\na/x.wav,0,2,the cat\na/x.wav,2,4,1 dog\nb/x.wav,,,ran\n"
)
SLICE_HYPOTHESES = ["The cat.", "One frog.", "Ran."]


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


@pytest.fixture
def run_score(cli, tmp_path):
    """Return a function that scores against m.csv, and adds the stored results and total WER."""

    def run_command(*arguments):
        result = cli("score", tmp_path / "m.csv", *arguments, "-o", tmp_path / "out")
        path = tmp_path / "out/results.json"
        result.stored = None
        result.wer = None
        if path.exists():
            result.stored = json.loads(path.read_text())
            result.wer = result.stored["groups"]["all"]["baseline"]["wer"]
        return result

    return run_command


@pytest.mark.parametrize(
    "files",
    [
        {"h.txt": "a/x.wav the hat sat\n\nb/x.wav IT WAS THREE METERS\n"},
        {"h.trn": "the hat sat (a/x)\nit was three meters (b/x)\n"},
        {"h.csv": "Run 2\nID;Hypothesis\nb/x.wav;It was 3 meters\na/x.wav;the hat sat\n"},
        {
            "h.json": '{"audio_filepath": "/d/a/x.wav", "text": "", "pred_text": "the hat sat"}\n'
            '{"audio_filepath": "/data/b/x.wav", "pred_text": "it was three meters"}\n'
        },
        {"h/a/x.txt": "The hat\nsat\n", "h/b/x.txt": "It was three meters."},
    ],
)
def test_score_every_hypothesis_format_gives_the_same_wer(run_score, tmp_path, files):
    write_files(tmp_path, files | {"m.csv": MANIFEST})
    top_level_name = next(iter(files)).split("/")[0]
    result = run_score(tmp_path / top_level_name)
    assert result.status == 0
    assert result.stored["groups"]["child"]["baseline"]["wer"] == pytest.approx(100 / 3)
    assert result.stored["groups"]["elderly"]["baseline"]["wer"] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x the cat\n", "none of its names"),
        ("a/x.wav the cat sat\n", "no hypothesis for 1 row"),
        ("a/x.wav one\na/x.wav two\n", "h.txt:2: 'a/x.wav' has two different"),
    ],
)
def test_score_mismatched_hypotheses_are_reported(run_score, tmp_path, content, message):
    write_files(tmp_path, {"m.csv": MANIFEST, "h.txt": content})
    result = run_score(tmp_path / "h.txt")
    assert result.status == 1
    assert message in result.err


def test_score_table_without_hypothesis_column_fails(run_score, tmp_path):
    write_files(tmp_path, {"m.csv": MANIFEST, "h.csv": "id\na/x.wav\nb/x.wav\n"})
    result = run_score(tmp_path / "h.csv")
    assert result.stored is None
    assert "h.csv:2: no 'text'" in result.err


def test_score_unspaced_script_reports_character_errors(run_score, tmp_path):
    write_files(tmp_path, {"m.csv": "id,text,age\nu,你好世界,7\n", "h.txt": "u 你好视界。\n"})
    result = run_score(tmp_path / "h.txt")
    assert result.stored["groups"]["child"]["baseline"]["wer"] == 25
    assert "child (CER)" in result.out


def test_score_escapes_markup_in_every_report(run_score, tmp_path):
    markup = r"=<script>$\input{x}_%|"
    files = {
        "m.csv": f"id,text,age,corpus\nu,the {markup},7,{markup}\nv,and,7,other\n",
        "a.txt": "u nothing at all\nv and\n",
        "b.txt": f"u the {markup}\nv and\n",
    }
    write_files(tmp_path, files)
    run_score(tmp_path / "a.txt", f"../<b>={tmp_path}/b.txt")

    html = (tmp_path / "out/report.html").read_text()
    assert "<script" not in html
    assert html.count("&lt;script&gt;") > 3
    assert not re.search(r"(?:src|href)=\"(?!#)", html)
    latex = (tmp_path / "out/results.tex").read_text()
    assert r"\input" not in latex
    assert r"\$\textbackslash{}input\{x\}\_\%" in latex
    assert r"=\<script>$\\input{x}_%\|" in (tmp_path / "out/results.md").read_text()
    csv_rows = csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    assert f"'{markup}" in {row["value"] for row in csv_rows}
    assert len(list((tmp_path / "out/trn").iterdir())) == 3


def test_score_escapes_control_characters_in_every_report(run_score, tmp_path):
    manifest = "id,text,corpus\nu,a cat,x\x1b[2J\x08\nv,a,y\n"
    write_files(tmp_path, {"m.csv": manifest, "h\x1b": "u a\nv a\n"})
    run_score(tmp_path / "h\x1b")
    ElementTree.parse(tmp_path / "out/wer.svg")
    for path in (tmp_path / "out").glob("*.*"):
        assert "\x1b" not in path.read_text(), path.name


@pytest.mark.skipif(not shutil.which("sctk"), reason="needs Debian's sctk")
def test_score_trn_files_give_the_same_counts_in_sclite(run_score, tmp_path):
    rng = random.Random(0)
    vocabulary = [f"w{first}{second}" for first in "abcdefgh" for second in "abcdefgh"]
    references = [rng.choices(vocabulary, k=8) for _ in range(200)]
    manifest = "id,text,speaker\n"
    hypotheses = ""
    for index, reference in enumerate(references):
        words = []
        for word in reference:
            if rng.random() < 0.9:
                words.append(word if rng.random() < 0.9 else "odd")
        manifest += f"{index},{' '.join(reference)},s {index % 7}\n"
        hypotheses += f"{index} {' '.join(words)}\n"
    write_files(tmp_path, {"m.csv": manifest, "h.txt": hypotheses})
    result = run_score(tmp_path / "h.txt")

    command = "sctk sclite -r reference.trn trn -h h.trn trn -i rm -o rsum stdout"
    output = subprocess.check_output(command.split(), cwd=tmp_path / "out/trn", text=True)
    total_line = re.search(r"\| Sum .*", output)[0]
    _, word_count, *_, error_count, _ = map(int, re.findall(r"\d+", total_line))
    assert result.stored["groups"]["all"]["words"] == word_count
    assert result.wer == pytest.approx(100 * error_count / word_count)


@pytest.mark.parametrize(
    ("table", "expected_wer"),
    [
        ("id,text,Prediction\nu,the cat,a cat\n", 50),
        ("id,sentence,hyp\nu,the cat,a cat\n", 50),
        ("id,reference,text\nu,the cat,a cat\n", 50),
        ("id,text,notes\nu,a cat,second try\n", 50),
        ("id,text\nu,the cat\n", 0),
        ("id,text,my model\nu,The cat.,a cat\n", None),
        ("id,text,transcription\nu,the cat,a cat\n", None),
        ("id,text,age\nu,the cat,7\n", None),
        ("id,reference\nu,the cat\n", None),
    ],
)
def test_score_never_uses_a_reference_column_as_hypotheses(
    run_score, tmp_path, table, expected_wer
):
    write_files(tmp_path, {"m.csv": "id,text\nu,the cat\n", "h.csv": table})
    result = run_score(tmp_path / "h.csv")
    assert result.wer == expected_wer
    assert result.status == (1 if expected_wer is None else 0)


def test_score_manifest_as_hypothesis_file_requires_a_hypothesis_column(run_score, tmp_path):
    write_files(tmp_path, {"m.csv": "id,text\nu,the cat\n"})
    assert "is the reference's" in run_score(tmp_path / "m.csv").err
    write_files(tmp_path, {"m.csv": "id,text,prediction\nu,the cat,a cat\n"})
    assert run_score(tmp_path / "m.csv").wer == 50


@pytest.mark.parametrize(
    ("reference_audio", "hypothesis_audio", "is_match"),
    [
        ("a/1.wav", "b/1.wav", False),
        ("a/wav/1.wav", "b/wav/1.wav", False),
        ("/data/a/1.wav", "/data/b/1.wav", False),
        ("a/1.wav", "a/1.wav@2.00", False),
        ("1.wav", "real/1.wav", False),
        ("a/1.wav", "1", True),
        ("a/1.wav", "C:\\data\\a\\1.flac", True),
        ("/data/set/a/1.wav", "/mnt/set/a/1.wav", True),
        ("1.wav", "copy/1.wav", True),
    ],
)
def test_score_same_file_name_matches_only_the_same_recording(
    run_score, tmp_path, reference_audio, hypothesis_audio, is_match
):
    files = {
        "1.wav": "sound",
        "copy/1.wav": "sound",
        "real/1.wav": "other",
        "m.csv": f"audio,text\n{reference_audio},cat\n",
        "h.csv": f"audio,text\n{hypothesis_audio},dog\n",
    }
    write_files(tmp_path, files)
    assert run_score(tmp_path / "h.csv").wer == (100 if is_match else None)


def write_transcripts(directory, output_format):
    """Write SLICE_HYPOTHESES into `transcripts` as `transcribe` would, and return its inputs."""
    write_files(directory, {"m.csv": SLICE_MANIFEST, "a/x.wav": "a", "b/x.wav": "b"})
    inputs = list(expand_inputs([str(directory / "m.csv")]))
    output_directory = directory / "transcripts"
    writer = TranscriptWriter(output_directory, [output_format], SubtitleOptions(), {}, inputs, [])
    for recording, text in zip(inputs, SLICE_HYPOTHESES, strict=True):
        whisper_result = {"text": text, "segments": [{"start": 0, "end": 1, "text": text}]}
        buffer = io.StringIO()
        get_writer(output_format, "").write_result(whisper_result, buffer, {})
        renderer_name = "agerouter.corpus.transcript_writer.render_transcript"
        with mock.patch(renderer_name, return_value=buffer.getvalue()):
            writer.write_transcript(recording, None)
    return inputs


@pytest.mark.parametrize("output_format", ["txt", "json", "tsv", "srt", "vtt"])
def test_score_reads_a_transcript_directory_even_after_a_move(run_score, tmp_path, output_format):
    write_transcripts(tmp_path, output_format)
    assert run_score(tmp_path / "transcripts").wer == 20
    moved_directory = shutil.copytree(tmp_path / "transcripts", tmp_path / "moved/transcripts")
    assert run_score(moved_directory).wer == 20


def test_score_rejects_transcripts_that_the_output_index_assigns_elsewhere(run_score, tmp_path):
    write_transcripts(tmp_path, "txt")
    write_files(tmp_path, {"m.csv": "audio,text\nc/x.wav,ran\n", "c/x.wav": "c"})
    result = run_score(tmp_path / "transcripts")
    assert result.stored is None
    assert "other recordings" in result.err


def test_score_reads_json_lines_of_a_resumed_run(run_score, tmp_path):
    fields = [recording.identifying_fields for recording in write_transcripts(tmp_path, "txt")]
    records = [
        fields[0] | {"text": SLICE_HYPOTHESES[0]},
        {"audio": None, "error": "no row"},
        fields[0] | {"skipped": True},
        fields[1] | {"text": SLICE_HYPOTHESES[1]},
        fields[2] | {"text": SLICE_HYPOTHESES[2]},
    ]
    write_files(tmp_path, {"h.jsonl": "".join(json.dumps(record) + "\n" for record in records)})
    result = run_score(tmp_path / "h.jsonl")
    assert result.status == 0
    assert result.wer == 20


@pytest.fixture
def results_directory(run_score, tmp_path):
    """The stored results of the systems `one` and `two` on three clips, one without a text."""
    files = {
        "m.csv": (
            "audio,text,language\n/d/a/x.wav,It is $1.50.,en\n/d/u.wav,,\n/d/b/x.wav,a cat,en\n"
        ),
        "one": "a/x it is $1.50\nb/x cat\n",
        "two": "a/x\nb/x\n",
    }
    write_files(tmp_path, files)
    result = run_score(tmp_path / "one", tmp_path / "two")
    assert result.status == 0
    assert "1 clips have no text and were left out" in result.out
    return (tmp_path / "out").rename(tmp_path / "stored")


@pytest.mark.parametrize("name", [".", "utterances.jsonl", "trn/one.trn"])
def test_score_reads_stored_results_as_hypotheses(run_score, results_directory, name):
    result = run_score(results_directory / name)
    assert result.status == 0
    assert result.wer == 100 / 8
    if not name.startswith("trn"):
        assert result.stored["groups"]["all"]["others"]["two"]["wer"] == 100


@pytest.mark.parametrize(("line_count", "partial_line"), [(0, ""), (1, ""), (2, ""), (2, "{")])
def test_report_rejects_truncated_utterances(
    cli, tmp_path, results_directory, line_count, partial_line
):
    path = results_directory / "utterances.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:line_count]) + partial_line)
    result = cli("report", results_directory, "-o", tmp_path / "regenerated")
    assert result.status == 1
    assert "utterances.jsonl" in result.err
    assert not (tmp_path / "regenerated").exists()


@pytest.mark.parametrize("name", [".", "results.csv", "utterances.jsonl", "trn/one.trn"])
def test_score_never_overwrites_an_input(cli, tmp_path, results_directory, name):
    result = cli("score", tmp_path / "m.csv", results_directory / name, "-o", results_directory)
    assert result.status == 1
    assert "would overwrite" in result.err


def test_report_into_its_source_keeps_the_results_and_the_old_normaliser(cli, results_directory):
    results_path = results_directory / "results.json"
    trn_path = results_directory / "trn/reference.trn"
    old_content = results_path.read_text().replace("agerouter-3", "agerouter-1") + " "
    results_path.write_text(old_content)
    trn_path.write_text("it is one five zero (s1-1)\n")
    result = cli("report", results_directory, "-o", results_directory)
    assert "agerouter-1" in result.out
    assert results_path.read_text() == old_content
    assert "dollar" not in trn_path.read_text()


def test_score_applies_language_and_disfluency_options(run_score, tmp_path):
    manifest = "id,text,language,corpus,ignore_disfluencies\nu,2 cats,de,x,\nv,cats,de,y,true\n"
    write_files(tmp_path, {"m.csv": manifest, "h": "u two cats cats\nv cats cats\n"})
    result = run_score(tmp_path / "h", "--language", "eng")
    assert result.wer == 100 / 3
    assert "ignored in: y (1 clips)" in result.out

    result = run_score(tmp_path / "h", "--language", "en", "--ignore-disfluencies")
    assert result.wer == 0
    assert result.stored["disfluencies_ignored"] == {"x": 1, "y": 1}
    assert "'elvish'" in run_score(tmp_path / "h", "--language", "elvish").err
