"""The `score` command, with references in transcript files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein
from transcript_factories import make_chat, make_srt, make_textgrid

from agerouter.scoring import count_errors
from agerouter.scoring.segmentation import split_hypothesis

CHAT = make_chat(
    "*CHI:\tthe cat sat down . |0_2000|", "*MOT:\tit is twenty five . |2000_4000|", child_age="5;"
)
HYPOTHESIS = "The hat sat down. It is 25."


@pytest.fixture
def run_score(cli, tmp_path, monkeypatch):
    """Return a function that writes files, runs `score`, and adds the stored `groups`."""
    monkeypatch.chdir(tmp_path)

    def run_command(files, *arguments):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        result = cli("score", *arguments, "-o", "out")
        path = tmp_path / "out/results.json"
        result.groups = json.loads(path.read_text())["groups"] if path.exists() else None
        return result

    return run_command


@pytest.mark.parametrize(
    ("reference", "files"),
    [
        ("study.csv", {"study.csv": "audio,transcript\ncalls/a.wav,calls/a.cha\n"}),
        ("study.csv", {"study.csv": "audio,speaker\ncalls/a.wav,s1\n"}),
        ("study.csv", {"study.csv": "id,transcript\na,calls/a.cha\n"}),
        ("calls", {"calls/a.wav": ""}),
        ("calls", {}),
        ("calls/a.cha", {}),
    ],
)
@pytest.mark.parametrize(
    ("hypotheses", "hypothesis_files"),
    [
        ("drafts", {"drafts/a.txt": HYPOTHESIS}),
        ("drafts/a.srt", {"drafts/a.srt": make_srt("The hat", "sat down. It", "is 25.")}),
        ("drafts.csv", {"drafts.csv": f"id,hypothesis\na,{HYPOTHESIS}\n"}),
    ],
)
def test_score_divides_a_full_hypothesis_among_the_lines_of_a_transcript(
    run_score, reference, files, hypotheses, hypothesis_files
):
    result = run_score({"calls/a.cha": CHAT, **files, **hypothesis_files}, reference, hypotheses)
    assert result.status == 0, result.err
    assert result.groups["all"]["words"] == 8
    assert result.groups["all"]["baseline"]["wer"] == 12.5
    assert result.groups["child"]["baseline"]["wer"] == 25


def test_score_selects_tiers(run_score):
    grid = make_textgrid(("Eva", [(0, 2, "the cat")]), ("mood", [(0, 2, "very calm")]))
    files = {"calls/a.TextGrid": grid, "drafts/a.txt": "the hat"}
    assert "--tiers" in run_score(files, "calls", "drafts").err
    assert run_score({}, "calls", "drafts", "--tiers", "Eva").groups["all"]["baseline"]["wer"] == 50


def test_score_reads_only_the_lines_within_a_slice(run_score):
    manifest = "audio,audio_start,audio_end,text\na.wav,0,2,a.cha\n"
    files = {"a.cha": CHAT, "study.csv": manifest, "h.csv": "id,text\na.wav@0.00,the cat sat\n"}
    assert run_score(files, "study.csv", "h.csv").groups["all"]["baseline"]["wer"] == 25


@pytest.mark.parametrize("cell", ["gone.cha", "my first call.cha", "notes/call one.txt", "a.docx"])
def test_score_never_uses_a_file_name_as_the_reference(run_score, cell):
    files = {"study.csv": f"audio,text\na.wav,{cell}\n", "a.docx": "", "drafts/a.txt": HYPOTHESIS}
    result = run_score(files, "study.csv", "drafts")
    assert result.groups is None
    assert "study.csv:2: " in result.err


@pytest.mark.parametrize("hypotheses", ["calls", "calls/a.srt"])
def test_score_never_uses_the_reference_as_the_hypothesis(run_score, hypotheses):
    result = run_score(
        {"calls/a.wav": "", "calls/a.srt": make_srt(HYPOTHESIS)}, "calls", hypotheses
    )
    assert result.groups is None
    assert "reference" in result.err


def test_score_reports_a_hypothesis_with_speech_outside_the_transcript(run_score):
    files = {
        "calls/a.srt": make_srt("The cat sat."),
        "drafts/a.txt": "The cat sat." + " go on" * 20,
    }
    result = run_score(files, "calls", "drafts")
    assert result.status == 1
    assert "40 words next to 'a@0.00'" in result.err
    result = run_score({"calls/a.srt": make_srt("The cat sat.", "[inaudible]")}, "calls", "drafts")
    assert result.groups["all"]["baseline"]["wer"] == 0


@pytest.mark.parametrize(
    ("references", "language", "expected"),
    [
        (["the cat", None, "the dog"], "en", ["the cat", "look at the big red thing", "the dog"]),
        (["it is", "105 days"], "en", ["it is", "one hundred and five days"]),
        (["a b", "c d", "e f"], "en", ["a b", "", "e f"]),
        (["\u4f60\u597d", "\u4e16\u754c"], "zh", ["\u4f60\u597d", "\u4e16\u754c"]),
    ],
)
def test_split_hypothesis_gives_each_line_its_words(references, language, expected):
    hypothesis = ("" if language == "zh" else " ").join(expected)
    assert split_hypothesis(references, hypothesis, language) == expected


WORD_LISTS = st.lists(st.sampled_from(["cat", "dog", "hat", "sun"]), max_size=8)


@given(st.lists(WORD_LISTS, min_size=1, max_size=6), WORD_LISTS)
def test_split_hypothesis_errors_add_up_to_those_of_the_full_text(lines, hypothesis):
    references = [" ".join(words) for words in lines]
    parts = split_hypothesis(references, " ".join(hypothesis), "en")
    error_count = sum(count_errors(*pair).errors for pair in zip(references, parts, strict=True))
    assert " ".join(parts).split() == hypothesis
    assert error_count == Levenshtein.distance(" ".join(references).split(), hypothesis)


def test_score_rejects_two_formats_of_one_recognisers_output(run_score):
    files = {
        "calls/a.wav": "",
        "calls/a.srt": make_srt("The cat sat."),
        "calls/a.json": json.dumps({"text": " The cat sat."}),
    }
    result = run_score(files, "calls", "calls")
    assert "a.json: the transcript beside it has the same words" in result.err
    result = run_score({"calls/a.srt": make_srt("The hat sat.")}, "calls", "calls")
    assert result.groups["all"]["baseline"]["substitutions"] == 1
