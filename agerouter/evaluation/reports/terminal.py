"""A summary of results that fits one terminal screen. The report files have the rest."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from agerouter.errors import escape_unprintable
from agerouter.evaluation.reports.blocks import Table
from agerouter.evaluation.reports.main_table import (
    Subset,
    build_main_table,
    get_system_column,
    list_subsets,
)
from agerouter.evaluation.reports.summary import describe_findings, format_setup, list_notes
from agerouter.evaluation.results import ALL, Results

MAX_LINE_COUNT = 38  # a screen of 40, less the two lines that give the report's path
MAX_LINE_LENGTH = 100
MAX_FINDING_LINES = 6
MAX_SETUP_LINES = 4
MAX_LABEL_LENGTH = 16  # of the name of a corpus or system


def render_terminal_summary(results: Results) -> str:
    """Render the main table, the findings, the setup, and as many notes as fit."""
    prose_lines = [
        *_wrap_text(describe_findings(results))[:MAX_FINDING_LINES],
        "",
        *_wrap_text(format_setup(results))[:MAX_SETUP_LINES],
        *_describe_classifiers(results),
    ]
    max_table_lines = MAX_LINE_COUNT - len(prose_lines) - 2
    subsets = list_subsets(results)
    table_lines = _render_main_table(results, subsets)
    if len(table_lines) >= max_table_lines:
        overall_subsets = [subset for subset in subsets if subset.partition == ALL]
        table_lines = _render_main_table(results, overall_subsets)
    lines = table_lines[:max_table_lines]
    if table_lines:
        lines.append("")
    lines += prose_lines

    notes = list_notes(results)
    for index, note in enumerate(notes):
        note_lines = _wrap_text(f"Note: {note}")
        if len(lines) + len(note_lines) >= MAX_LINE_COUNT:
            lines.append(f"The report has {len(notes) - index} more note(s).")
            break
        lines += note_lines
    return "\n".join(lines)


def _describe_classifiers(results: Results) -> list[str]:
    """Return the lines about the first age classifier, and the first with other classes."""
    lines = []
    if results.classifiers:
        name, evaluation = next(iter(results.classifiers.items()))
        uar = evaluation.utterances.uar
        if uar is not None:
            lines += _wrap_text(
                f"The {name} classifier's UAR, its mean recall of the groups, is {uar:.1f}%."
            )
    if results.classes:
        name, report = next(iter(results.classes.items()))
        scores = f"accuracy {report.accuracy:.1f}% and UAR {report.uar:.1f}%"
        lines += _wrap_text(f"On its own classes, the {name} classifier has {scores}.")
    return lines


def _render_main_table(results: Results, subsets: Sequence[Subset]) -> list[str]:
    """Return the table's lines. Columns are dropped, the least important first, until it fits."""
    if not subsets:
        return []
    system_columns = [get_system_column(system) for system in subsets[0].scores.others]
    optional_columns = ["Kept", "Best", "Speakers", *reversed(system_columns), "p", "Words"]
    for count in range(len(optional_columns) + 1):
        table = build_main_table(results, subsets, excluded_columns=optional_columns[:count])
        lines = _render_plain_table(table)
        if max(map(len, lines)) <= MAX_LINE_LENGTH:
            break
    column_notes = table.notes[1:]  # without the definition of WER
    return [table.title, *lines, "", *_wrap_text(" ".join(column_notes))]


def _render_plain_table(table: Table) -> list[str]:
    rows = [list(map(_truncate_label, table.header))]
    for cells in table.cells:
        labels = [_truncate_label(cell) for cell in cells[: table.labels]]
        values = [cell.replace(" to", ",") for cell in cells[table.labels :]]
        rows.append(labels + values)
    text = tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=table.alignments)
    return text.split("\n")


def _truncate_label(label: str) -> str:
    label = escape_unprintable(label)
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    suffix = f"...{label[-4:]}"
    return label[: MAX_LABEL_LENGTH - len(suffix)] + suffix


def _wrap_text(text: str) -> list[str]:
    return textwrap.wrap(escape_unprintable(text), MAX_LINE_LENGTH)
