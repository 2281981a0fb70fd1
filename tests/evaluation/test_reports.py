"""The rendered reports of synthetic results that have every type of table cell."""

import csv
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from agerouter.corpus import InputError, Utterance
from agerouter.evaluation.report_writer import write_results
from agerouter.evaluation.reports.blocks import Table
from agerouter.evaluation.reports.latex import render_latex
from agerouter.evaluation.reports.sections import build_report_blocks
from agerouter.evaluation.results import ClassifierEvaluation, Results
from agerouter.evaluation.utterances import ScoredUtterance
from agerouter.speakers.metrics import score_classifier
from agerouter.storage import replace_files
from agerouter.types.age import AgeGroup

REFERENCE_WORDS = ["one", "cat", "sat", "on", "the", "big", "red", "mat", "by", "a", "wall"]
SPEAKER_COUNTS = {AgeGroup.CHILD: 12, AgeGroup.ELDERLY: 3}


def make_text(error_count):
    return " ".join(["no"] * error_count + REFERENCE_WORDS[error_count:])


def make_utterance(clip, baseline_error_count, *, has_turbo_hypothesis):
    """Score systems of which the child route helps children, and the elderly route harms all."""
    is_child = clip.group == AgeGroup.CHILD
    gain = 1 if is_child else 0
    texts = {
        "baseline": make_text(baseline_error_count),
        "oracle": make_text(baseline_error_count - gain),
        "encoder": make_text(baseline_error_count - 3 * gain),
        "forced-child": make_text(baseline_error_count - gain),
        "forced-elderly": make_text(baseline_error_count + 2),
        "turbo": make_text(4) if has_turbo_hypothesis else None,
    }
    route = "child" if is_child else "baseline"
    routes = {"baseline": "baseline", "oracle": route, "encoder": route}
    utterance = ScoredUtterance.from_hypotheses(clip, "en", texts, routes)
    utterance.decisions = {"encoder": {}}
    return utterance


def write_synthetic_results(output_directory, corpora):
    rng = np.random.default_rng(0)
    predictions = []
    utterances = []
    for corpus in corpora:
        for group, speaker_count in SPEAKER_COUNTS.items():
            for index in range(speaker_count):
                speaker = f"{group}{index}"
                clip = Utterance(
                    corpus + speaker, Path(), make_text(0), speaker, 7, group, corpus=corpus
                )
                predictions.append((clip, group))
                error_count = int(rng.integers(5, 8))
                utterances.append(make_utterance(clip, error_count, has_turbo_hypothesis=index > 0))
    report = score_classifier(predictions)
    metadata = Results(
        routes={"child": True, "elderly": False},
        decoding={"base_model": "openai/whisper-base", "beam_size": 3, "language": "auto"},
        classifiers={"encoder": ClassifierEvaluation(utterances=report, speakers=report)},
        problems=[InputError("x.wav", "x.wav: damaged", (corpora[0], "child"))],
    )
    return write_results(metadata, utterances, output_directory)


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture(scope="module", autouse=True)
def results(results_directory):
    return write_synthetic_results(results_directory, ["school"])


@pytest.fixture(scope="module")
def main_rows(results):
    """The main table's cells, by group and then by column."""
    table = build_report_blocks(results)[1]
    return {row[0]: dict(zip(table.header, row, strict=True)) for row in table.cells}


def test_main_table_omits_groups_without_clips(results, main_rows):
    assert list(main_rows) == ["child", "elderly", "all"]
    assert "adult" not in str(results)


def test_main_table_disabled_route_shows_forced_wer_and_no_change(results, main_rows):
    scores = results.groups["elderly"]
    forced_wer = scores.others["forced-elderly"].wer
    row = main_rows["elderly"]
    assert row["Oracle"] == f"{scores.baseline.wer:.1f} off ({forced_wer:.1f})"
    assert row["Change"] == "not routed"
    assert row["Kept"] == "-"
    assert row["Best"] == row["Baseline"]


def test_main_table_routing_better_than_oracle_keeps_all_and_is_best(main_rows):
    row = main_rows["child"]
    assert row["Kept"] == "all"
    assert row["Best"] == row["Automatic"]


def test_main_table_counts_unreadable_clips_and_missing_hypotheses(main_rows):
    assert main_rows["child"]["Left out"] == "1"
    assert main_rows["child"]["turbo"].endswith("(1 missing)")


def test_write_results_tests_routing_against_another_recognizer(results):
    assert results.groups["child"].contrasts["encoder - turbo"].p_value is not None


def test_terminal_summary_states_findings_and_decoding_options(results):
    summary = " ".join(str(results).split())
    assert "lowers the WER of children from" in summary
    assert "leaves the elderly to the baseline" in summary
    assert "beam_size 3" in summary


def test_csv_unrouted_system_has_no_change(results_directory):
    rows = csv.DictReader((results_directory / "results.csv").read_text().splitlines())
    unrouted_rows = [
        row for row in rows if row["group"] == "elderly" and row["system"] == "encoder"
    ]
    assert {row["change"] for row in unrouted_rows} == {""}


def test_plot_marks_bars_without_an_interval(results_directory):
    assert "too few speakers for an interval" in (results_directory / "wer.svg").read_text()


@pytest.mark.parametrize(
    "filename", ["results.md", "results.csv", "report.html", "wer.svg", "tables/main.tex"]
)
def test_report_file_states_model_routes_and_normaliser(results_directory, filename):
    text = " ".join((results_directory / filename).read_text().split())
    assert "whisper-base" in text
    assert "elderly off" in text
    assert "agerouter-3" in text


@pytest.mark.parametrize("corpus_count", [1, 4, 30])
def test_terminal_summary_fits_one_screen(tmp_path, corpus_count):
    corpora = [f"a corpus with a very long name, number {index}" for index in range(corpus_count)]
    lines = str(write_synthetic_results(tmp_path, corpora)).splitlines()
    assert len(lines) <= 38
    assert max(map(len, lines)) <= 100
    assert set(lines[1].split()) >= {"Baseline", "Oracle", "Automatic", "Change"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX with booktabs")
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_render_latex_tables_compile_and_fit_the_page(tmp_path, layout):
    write_synthetic_results(tmp_path / "a", ["50% of #1_WAVE {x} & more, in a long name", "b"])
    write_synthetic_results(tmp_path / "b", [f"speechocean{index}" for index in range(760, 764)])
    header = [f"Heading number {index}" for index in range(14)]
    large_table = Table("Wide and long", header, [[123.456] * 14] * 70)
    replace_files(render_latex([large_table], tmp_path / "b/paper.tex"))
    if layout == "twocolumn":
        paths = sorted(tmp_path.glob("*/tables/main.tex"))
    else:
        paths = [*sorted(tmp_path.glob("*/tables/*.tex")), tmp_path / "a/results.tex"]
    body = "".join(rf"\input{{{path.relative_to(tmp_path)}}}\clearpage" for path in paths)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[{layout}]{{article}}\usepackage{{booktabs}}"
        rf"\begin{{document}}\ref{{tab:main}}{body}\end{{document}}"
    )

    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0
    assert "Overfull" not in result.stdout
    assert "too large" not in result.stdout
    assert r"\newlabel{tab:main}" in (tmp_path / "paper.aux").read_text()
