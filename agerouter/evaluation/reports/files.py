"""The report files: Markdown, LaTeX, CSV, a plot, and one HTML page that runs no script."""

import csv
import heapq
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from agerouter.errors import escape_unprintable
from agerouter.escaping import escape_formula
from agerouter.evaluation.reports.blocks import Block, render_markdown
from agerouter.evaluation.reports.latex import render_latex
from agerouter.evaluation.reports.main_table import build_paper_table
from agerouter.evaluation.reports.plots import plot_c_curves, plot_wer_bars
from agerouter.evaluation.reports.sections import build_report_blocks
from agerouter.evaluation.reports.summary import describe_setup, format_setup
from agerouter.evaluation.results import ALL, Results, ScoreComparison, SubsetScores
from agerouter.evaluation.utterances import ScoredUtterance
from agerouter.scoring.counts import align_words

REPORT_FILENAMES = ("results.md", "results.tex", "results.csv", "wer.svg", "report.html")
CSV_COLUMNS = (
    "by", "value", "group", "system", "clips", "speakers", "words", "unit", "wer", "wer_low",
    "wer_high", "substitutions", "deletions", "insertions", "change", "change_low", "change_high",
    "p_value", "left_out", "missing", "base_model", "routes", "decoding", "normaliser",
)  # fmt: skip
CSV_DECIMALS = 4
MAX_EXAMPLE_COUNT = 10
MAX_EXAMPLE_WORDS = 400


class _AlignmentExample(NamedTuple):
    """An utterance of the HTML page, with each system's pairs of reference and hypothesis words."""

    utterance: ScoredUtterance
    alignments: dict[str, list[tuple[str, str]]]


def render_reports(
    results: Results, utterances: Sequence[ScoredUtterance], directory: Path
) -> dict[Path, str | None]:
    """Render REPORT_FILENAMES and the separate LaTeX tables.

    Args:
        results: The aggregate scores.
        utterances: The utterances that have a reference, from which examples are chosen.
        directory: The directory that the files are for. Nothing is written to it.

    Returns:
        The content of each file, or None for an obsolete file.
    """
    blocks = build_report_blocks(results)
    wer_plot = plot_wer_bars(results)
    latex_blocks = blocks
    if results.classifiers and utterances:
        latex_blocks = [build_paper_table(results), *blocks]
    latex_files = render_latex(latex_blocks, directory / "results.tex", format_setup(results))
    return latex_files | {
        directory / "results.md": render_markdown(blocks) + "\n",
        directory / "results.csv": _render_csv(results),
        directory / "wer.svg": wer_plot,
        directory / "report.html": _render_html(results, utterances, blocks, wer_plot),
    }


def _render_html(
    results: Results, utterances: Sequence[ScoredUtterance], blocks: Sequence[Block], wer_plot: str
) -> str:
    curves = {
        name: evaluation.curve
        for name, evaluation in results.classifiers.items()
        if evaluation.curve
    }
    candidates = [*results.classifiers, *list(utterances[0].systems)[1:]] if utterances else []
    system = candidates[0] if candidates else None
    examples_by_verb = {}
    if system:
        examples_by_verb = {
            "helped": _select_examples(utterances, results.baseline, system, sign=-1),
            "hurt": _select_examples(utterances, results.baseline, system, sign=1),
        }
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        blocks=blocks,
        wer_plot=wer_plot,
        c_plot=plot_c_curves(curves) if curves else None,
        subject="routing" if results.classifiers else system,
        examples_by_verb=examples_by_verb,
    )
    return escape_unprintable(page, allowed_characters="\n\t")


def _select_examples(
    utterances: Sequence[ScoredUtterance], baseline: str, system: str, sign: int
) -> list[_AlignmentExample]:
    """Return the utterances in which `system` adds most errors, or for `sign` -1 removes most."""

    def count_extra_errors(utterance: ScoredUtterance) -> int:
        outputs = utterance.systems
        return sign * (outputs[system].errors.errors - outputs[baseline].errors.errors)

    examples = []
    for utterance in heapq.nlargest(MAX_EXAMPLE_COUNT, utterances, key=count_extra_errors):
        if count_extra_errors(utterance) <= 0:
            break
        reference_words = utterance.get_normalised_words()
        alignments = {}
        for name in (baseline, system):
            word_pairs = align_words(reference_words, utterance.get_normalised_words(name))
            alignments[name] = word_pairs[:MAX_EXAMPLE_WORDS]
        examples.append(_AlignmentExample(utterance, alignments))
    return examples


def _render_csv(results: Results) -> str:
    """Render one row for each system on each subset of every breakdown."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, CSV_COLUMNS)
    writer.writeheader()
    setup = {column: escape_formula(text) for column, text in describe_setup(results).items()}
    for labels, scores in _iterate_labelled_subsets(results):
        for row in _iterate_system_rows(scores, results.baseline):
            rounded_row = {
                column: round(value, CSV_DECIMALS) if isinstance(value, float) else value
                for column, value in row.items()
            }
            writer.writerow({**labels, **rounded_row, **setup})
    return buffer.getvalue()


def _iterate_labelled_subsets(results: Results) -> Iterator[tuple[dict[str, str], SubsetScores]]:
    breakdowns = {ALL: {ALL: results.groups}, "corpus": results.corpora, **results.breakdowns}
    for breakdown, partitions in breakdowns.items():
        for partition, scores_by_group in partitions.items():
            for group, scores in scores_by_group.items():
                if scores:
                    labels = {"by": breakdown, "value": escape_formula(partition), "group": group}
                    yield labels, scores


def _iterate_system_rows(scores: SubsetScores, baseline: str) -> Iterator[dict[str, object]]:
    for system, score in scores.get_system_scores(baseline).items():
        row: dict[str, object] = {
            "system": escape_formula(system),
            "clips": scores.clips,
            "speakers": scores.speakers,
            "words": scores.words,
            "unit": scores.unit,
            "wer": score.wer,
            "substitutions": score.substitutions,
            "deletions": score.deletions,
            "insertions": score.insertions,
            "left_out": scores.left_out,
            "missing": scores.missing.get(system, 0),
        }
        if score.interval:
            row["wer_low"], row["wer_high"] = score.interval
        if isinstance(score, ScoreComparison) and system not in scores.unrouted:
            row["change"] = score.change
            row["p_value"] = score.p_value
            if score.change_interval:
                row["change_low"], row["change_high"] = score.change_interval
        yield row
