"""The main table of an evaluation: each system's WER by corpus and age group."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agerouter.evaluation.reports.blocks import Table, format_value
from agerouter.evaluation.results import (
    ALL,
    FORCED_PREFIX,
    NO_CONTEXT,
    STOCK,
    Results,
    ScoresByGroup,
    SubsetScores,
    WerChange,
)

NOT_ROUTED = "not routed"
LABEL_COLUMNS = ("Corpus", "Group", "System")

WER_EXPLANATION = "WER is the share of words that are wrong, missing or added."
ROUTING_EXPLANATION = (
    "Baseline is the base model alone, Oracle routes by the true age, and Automatic by the age "
    "that the classifier predicts."
)
PAPER_ROUTING_EXPLANATION = (
    "Base is the baseline, Oracle routes by the true age, and Auto by the age that the classifier "
    "predicts."
)
STOCK_EXPLANATION = (
    "The stock system is the base model as its own library runs it, with none of our speech "
    "detection, language detection or chunking."
)
NO_CONTEXT_EXPLANATION = (
    "The no-context system is Automatic with each clip routed and decoded alone, as stock's are. "
    "Our other systems take each speaker's clips together."
)
CHANGE_EXPLANATION = "Change is from the baseline, in points, with its 95% interval over speakers."
DISABLED_ROUTE_EXPLANATION = (
    '"off" marks a route that is switched off, with its WER when it is forced in brackets.'
)


class Subset(NamedTuple):
    """The scores of one row of a table, with its labels."""

    partition: str  # a corpus, the value of a breakdown such as "female", or ALL
    group_label: str  # the age group or ALL, followed by " (CER)" if characters are counted
    scores: SubsetScores

    @property
    def group(self) -> str:
        """The age group, or ALL."""
        return self.group_label.partition(" ")[0]


def get_system_column(system: str) -> str:
    """Return the key of the column for `system`, which cannot equal a fixed column's key."""
    return f"{system} "


EXPLANATIONS_BY_COLUMN = {
    "Oracle": ROUTING_EXPLANATION,
    "Change": CHANGE_EXPLANATION,
    "Kept": (
        "Kept is the share of the oracle's gain that Automatic keeps, where that gain is clear."
    ),
    "Best": (
        "Best gives each speaker their best route in hindsight: a ceiling that nobody can reach."
    ),
    "Left out": "Left out counts the clips that have no text or could not be read.",
    "Missing": "Missing counts the clips without a hypothesis, whose words count as deleted.",
    get_system_column(STOCK): STOCK_EXPLANATION,
    get_system_column(NO_CONTEXT): NO_CONTEXT_EXPLANATION,
}


def list_subsets(results: Results) -> list[Subset]:
    """Return each group overall, their total, and with several corpora each corpus's groups."""
    subsets = flatten_partitions({ALL: results.groups})
    total = results.groups.get(ALL)
    if total and len(subsets) > 1:
        subsets.append(_create_subset(ALL, ALL, total))
    if len(results.corpora) > 1:
        subsets += flatten_partitions(results.corpora)
    return subsets


def flatten_partitions(partitions: Mapping[str, ScoresByGroup]) -> list[Subset]:
    """Return a subset for each group of `partitions` that has scores, without the totals."""
    subsets = []
    for partition, scores_by_group in partitions.items():
        for group, scores in scores_by_group.items():
            if scores and group != ALL:
                subsets.append(_create_subset(partition, group, scores))
    return subsets


def _create_subset(partition: str, group: str, scores: SubsetScores) -> Subset:
    group_label = f"{group} (CER)" if scores.unit == "character" else group
    return Subset(partition, group_label, scores)


def format_change(change: WerChange) -> str:
    """Format the WER difference of `change`, with its interval."""
    if change.change_interval is None:
        return f"{change.change:+z.1f} (no interval)"
    low, high = change.change_interval
    return f"{change.change:+z.1f} ({low:+z.1f} to {high:+z.1f})"


def format_p_value(change: WerChange) -> str | None:
    """Format the p-value of `change`, or return None if it has none."""
    if change.p_value is None:
        return None
    return "<0.001" if change.p_value < 0.001 else f"{change.p_value:.3f}"


def build_main_table(
    results: Results,
    subsets: Sequence[Subset],
    breakdown: str = "",
    excluded_columns: Sequence[str] = (),
) -> Table:
    """Build the table of WERs. A column without any value is omitted.

    Args:
        results: The evaluation.
        subsets: The rows. Without routing, each has a row for every system.
        breakdown: What partitions the subsets, such as "sex", if it is not the corpus.
        excluded_columns: Further columns to omit.
    """
    rows = []
    for subset in subsets:
        if subset.scores.oracle:
            rows.append(_build_routing_row(results, subset))
        else:
            rows += _build_system_rows(results, subset)

    hidden_columns = set(excluded_columns)
    if breakdown:
        hidden_columns.add("Left out")
    elif all(subset.partition == ALL for subset in subsets):
        hidden_columns.add("Corpus")
    columns = []
    for column in rows[0] if rows else ():
        has_values = any(row[column] is not None for row in rows)
        if has_values and column not in hidden_columns:
            columns.append(column)

    headings = {column: column.strip() for column in columns}
    if breakdown:
        headings["Corpus"] = breakdown.capitalize()
        notes = ["The columns are those of the first table."]
    else:
        notes = [WER_EXPLANATION]
        notes += [text for column, text in EXPLANATIONS_BY_COLUMN.items() if column in columns]
        if any(_has_disabled_route(results, subset) for subset in subsets):
            notes.append(DISABLED_ROUTE_EXPLANATION)
    return Table(
        title=f"WER (%) by {breakdown or 'age group'}",
        header=[headings[column] for column in columns],
        rows=[list(map(row.get, columns)) for row in rows],
        labels=len(set(LABEL_COLUMNS).intersection(columns)),
        name=f"by-{breakdown or 'group'}",
        notes=notes,
    )


def build_paper_table(results: Results) -> Table:
    """Build a table of routing `results` that fits one column of a two-column paper."""
    subsets = list_subsets(results)
    corpus_subsets = [subset for subset in subsets if subset.partition != ALL]
    subsets = corpus_subsets or subsets
    rows: list[list[object]] = []
    for subset in subsets:
        if corpus_subsets and [subset.partition] not in rows:
            rows.append([subset.partition])  # a subheading
        values = _build_routing_row(results, subset)
        oracle = values["Oracle"]
        if _has_disabled_route(results, subset):
            oracle = _format_disabled_route(subset)
        change = str(values["Change"]).replace(" to", ",")
        rows.append([subset.group_label, values["Baseline"], oracle, values["Automatic"], change])

    notes = [PAPER_ROUTING_EXPLANATION, CHANGE_EXPLANATION]
    if any(_has_disabled_route(results, subset) for subset in subsets):
        notes.append(DISABLED_ROUTE_EXPLANATION)
    group_subsets = flatten_partitions({ALL: results.groups})
    excluded_count = sum(subset.scores.left_out for subset in group_subsets)
    if excluded_count:
        notes.append(f"{excluded_count} clips had no text or could not be read.")
    header = ["Group", "Base", "Oracle", "Auto", "Change"]
    return Table("WER (%)", header, rows, name="main", notes=notes)


def _get_size_columns(scores: SubsetScores) -> dict[str, object]:
    return {"Speakers": scores.speakers, "Words": scores.words, "Left out": scores.left_out or None}


def _build_system_rows(results: Results, subset: Subset) -> list[dict[str, object]]:
    """Return a row for each system of a subset that was scored without routing."""
    scores = subset.scores
    rows = []
    for system, score in scores.get_system_scores(results.baseline).items():
        comparison = scores.others.get(system)
        row: dict[str, object] = {
            "Corpus": subset.partition,
            "Group": subset.group_label,
            "System": system,
            **_get_size_columns(scores),
            "Missing": scores.missing.get(system),
            "WER": score.wer,
            "Change": format_change(comparison) if comparison else None,
            "p": format_p_value(comparison) if comparison else None,
        }
        rows.append(row)
    return rows


def _build_routing_row(results: Results, subset: Subset) -> dict[str, object]:
    """Return the one row of a subset that has an oracle, with a column for each system."""
    scores = subset.scores
    assert scores.oracle
    oracle = format_value(scores.oracle.wer)
    if _has_disabled_route(results, subset):
        oracle += f" {_format_disabled_route(subset)}"
    classifier, automatic = next(iter(scores.automatic.items()))
    gain_fraction = None
    if scores.oracle.is_significant and results.routes.get(subset.group):
        gain_fraction = _format_gain_percentage(automatic.oracle_gain_kept)
    row: dict[str, object] = {
        "Corpus": subset.partition,
        "Group": subset.group_label,
        **_get_size_columns(scores),
        "Baseline": scores.baseline.wer,
        "Oracle": oracle,
        "Automatic": automatic.wer,
        "Change": NOT_ROUTED if classifier in scores.unrouted else format_change(automatic),
        "Kept": gain_fraction,
        "Best": scores.best,
    }
    for system, comparison in scores.others.items():
        if system.startswith(FORCED_PREFIX):
            continue
        text = format_value(comparison.wer)
        if scores.missing.get(system):
            text += f" ({scores.missing[system]} missing)"
        row[get_system_column(system)] = text
    return row


def _has_disabled_route(results: Results, subset: Subset) -> bool:
    return subset.scores.oracle is not None and results.routes.get(subset.group) is False


def _format_disabled_route(subset: Subset) -> str:
    forced = subset.scores.others.get(FORCED_PREFIX + subset.group)
    return f"off ({forced.wer:.1f})" if forced else "off"


def _format_gain_percentage(percentage: float | None) -> str | None:
    if percentage is None:
        return None
    if percentage >= 100:
        return "all"
    if percentage <= 0:
        return "none"
    return f"{percentage:.0f}%"
