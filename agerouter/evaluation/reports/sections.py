"""The tables and notes of a full report, in order, with the findings first."""

from collections.abc import Iterator, Mapping
from statistics import fmean, stdev

from agerouter.evaluation.reports.blocks import Block, Notes, Table
from agerouter.evaluation.reports.main_table import (
    NOT_ROUTED,
    build_main_table,
    flatten_partitions,
    format_change,
    format_p_value,
    list_subsets,
)
from agerouter.evaluation.reports.summary import describe_findings, describe_setup, list_notes
from agerouter.evaluation.results import ALL, FORCED_PREFIX, Results, WerScore
from agerouter.speakers.metrics import NO_SPEECH, ClassifierReport, ClassReport
from agerouter.types.age import CLASSES

CONTROL_DESCRIPTIONS = {
    "pooled": "one fine-tune on everyone",
    "matched": "a fine-tune on the adults of the children's corpus",
}
UAR_EXPLANATION = (
    "A group's recall is the share of its clips that are recognised as its own. UAR, the "
    "unweighted average recall, is their mean, so a small group counts as much as a large one."
)


def build_report_blocks(results: Results) -> list[Block]:
    """Return every block of the report of `results`, without the empty ones."""
    blocks: list[Block] = [
        Notes("In short", [describe_findings(results)]),
        build_main_table(results, list_subsets(results)),
        Notes("What was compared", list(describe_setup(results).values())),
        Notes("Notes", list_notes(results)),
        *_build_contrast_tables(results),
        _build_seed_table(results),
        _build_system_table(results),
        _build_misrouting_table(results),
    ]
    for breakdown, partitions in results.breakdowns.items():
        blocks.append(build_main_table(results, flatten_partitions(partitions), breakdown))
    blocks.append(_build_error_type_table(results))
    for name, evaluation in results.classifiers.items():
        title = f"The {name} classifier"
        blocks += build_classifier_tables(title, evaluation.utterances, evaluation.speakers)
    for name, report in results.classes.items():
        blocks.append(build_class_table(f"The {name} classifier", report))
    return [*filter(_has_content, blocks), _build_provenance_notes(results)]


def build_classifier_tables(
    title: str, report: ClassifierReport, speaker_report: ClassifierReport | None = None
) -> list[Table]:
    """Build an age classifier's table of recalls by corpus, and its confusion matrix.

    Args:
        title: The start of both titles.
        report: The scores with one prediction for each clip.
        speaker_report: The scores with one prediction for each speaker, for a further column.
    """
    groups = [group for group in CLASSES if report.recall[group] is not None]
    header = ["Corpus", "UAR", *groups, "Women taken for children"]
    corpora = report.corpora if len(report.corpora) > 1 else {}
    recall_rows = [
        [corpus, scores.uar, *map(scores.recall.get, groups), scores.women_taken_for_children]
        for corpus, scores in [(ALL, report), *corpora.items()]
    ]
    if speaker_report:
        header.append("UAR per speaker")
        speaker_scores = [speaker_report, *speaker_report.corpora.values()]
        for row, scores in zip(recall_rows, speaker_scores, strict=False):
            row.append(scores.uar)
    confusion_rows = [[group, *report.confusion[group].values()] for group in groups]
    return [
        Table(f"{title}: UAR and recalls (%)", header, recall_rows, notes=[UAR_EXPLANATION]),
        Table(f"{title}: confusion", ["Clips of, taken for", *CLASSES, NO_SPEECH], confusion_rows),
    ]


def build_class_table(title: str, report: ClassReport) -> Table:
    """Build the table of each class's scores in `report`, with a title that starts with `title`."""
    rows = [
        [name, score.precision, score.recall, score.f1, score.clips]
        for name, score in report.classes.items()
    ]
    return Table(
        f"{title}, by class (%): accuracy {report.accuracy:.1f}, UAR {report.uar:.1f}",
        ["Class", "Precision", "Recall", "F1", "Clips"],
        rows,
        notes=[UAR_EXPLANATION],
    )


def _has_content(block: Block) -> bool:
    return bool(block.rows if isinstance(block, Table) else block.lines)


def _build_contrast_tables(results: Results) -> Iterator[Table]:
    """Yield a table that compares routing with each control or other recogniser."""
    total = results.groups[ALL]
    systems_by_reference: dict[str, list[str]] = {}
    for contrast in total.contrasts if total else ():
        system, reference = contrast.split(" - ", 1)
        systems_by_reference.setdefault(reference, []).append(system)

    for reference, systems in systems_by_reference.items():
        header = ["Corpus", "Group", reference]
        for system in systems:
            heading = "Automatic" if system in results.classifiers else "Oracle"
            header += [f"{heading} minus it", "p"]
        rows = []
        for corpus, group, scores in list_subsets(results):
            row: list[object] = [corpus, group, scores.others[reference].wer]
            for system in systems:
                change = scores.contrasts[f"{system} - {reference}"]
                if system in scores.unrouted and reference in CONTROL_DESCRIPTIONS:
                    row += [NOT_ROUTED, None]
                else:
                    row += [format_change(change), format_p_value(change)]
            rows.append(row)
        yield Table(
            f"WER (%) against {CONTROL_DESCRIPTIONS.get(reference, reference)}",
            header,
            rows,
            labels=2,
            name=f"against-{reference}",
            notes=["Below zero, routing is better. p is that of a paired test over speakers."],
        )


def _build_seed_table(results: Results) -> Table:
    """Build the mean and deviation over a recipe's repeats. It is empty with fewer than two."""
    runs = list(results.repeats.values())
    systems: list[str] = []
    rows = []
    for group in runs[0] if len(runs) > 1 else ():
        if not all(group in run for run in runs):
            continue
        systems = []
        row = [group]
        for system in runs[0][group]:
            wers = [run[group][system] for run in runs if system in run[group]]
            if len(wers) == len(runs):
                systems.append(system)
                row.append(f"{fmean(wers):.1f} ({stdev(wers):.1f})")
        rows.append(row)
    return Table(
        f"WER (%) over the seeds {', '.join(results.repeats)}: mean and standard deviation",
        ["Group", *systems],
        rows,
        name="seeds",
        notes=["Other tables are of the first seed."],
    )


def _list_systems(results: Results) -> list[str]:
    total = results.groups[ALL]
    return list(total.get_system_scores(results.baseline)) if total else []


def _build_system_table(results: Results) -> Table:
    rows = []
    for corpus, group, scores in list_subsets(results):
        system_scores = scores.get_system_scores(results.baseline).values()
        rows.append([corpus, group, *map(_format_wer_with_interval, system_scores)])
    notes = []
    if results.classifiers:
        notes = [
            "Automatic routing stands under its classifier's name.",
            f"{FORCED_PREFIX}NAME sends every clip to that route.",
        ]
    return Table(
        "WER (%) of every system on every group, with 95% intervals",
        ["Corpus", "Group", *_list_systems(results)],
        rows,
        labels=2,
        name="systems",
        notes=notes,
    )


def _format_wer_with_interval(score: WerScore) -> str:
    if score.interval is None:
        return f"{score.wer:.1f}"
    low, high = score.interval
    return f"{score.wer:.1f} ({low:.1f} to {high:.1f})"


def _build_misrouting_table(results: Results) -> Table:
    return Table(
        "What each kind of misrouting costs against the oracle, in points of its group's WER",
        ["Classifier", "Group", "Due", "Taken", "Clips", "Words", "Extra errors", "Points"],
        [list(cost.model_dump().values()) for cost in results.misrouting],
        labels=4,
        name="misrouting",
        notes=["Due is the oracle's route, and Taken the classifier's."],
    )


def _build_error_type_table(results: Results) -> Table:
    systems = [system for system in _list_systems(results) if not system.startswith(FORCED_PREFIX)]
    rows = []
    for corpus, group, scores in list_subsets(results):
        system_scores = scores.get_system_scores(results.baseline)
        row = [corpus, group]
        for system in systems:
            score = system_scores[system]
            row.append(f"{score.substitutions} / {score.deletions} / {score.insertions}")
        rows.append(row)
    header = ["Corpus", "Group", *systems]
    return Table("Substitutions / deletions / insertions", header, rows, labels=2, name="kinds")


def _build_provenance_notes(results: Results) -> Notes:
    records: dict[str, Mapping[str, object]] = {
        "Versions": results.versions,
        "Seeds": results.seeds,
        "Data": results.data,
    }
    lines = []
    for heading, record in records.items():
        if record:
            items = ", ".join(f"{key} {value}" for key, value in record.items())
            lines.append(f"{heading}: {items}.")
    if results.weights:
        lines.append(f"Weights: {', '.join(results.weights)}.")
    return Notes("What produced these figures", lines)
