"""The Markdown reports of a trained classifier, a trained route and an adaptation."""

import shlex
import textwrap
from pathlib import Path

from agerouter.bundle.entries import ClassifierEntry, NetworkEntry, SvmEntry
from agerouter.bundle.routes import DevResult, Route, RouteRole
from agerouter.evaluation.reports.blocks import (
    Table,
    describe_change,
    format_value,
    render_markdown,
    render_markdown_table,
)
from agerouter.evaluation.reports.sections import build_class_table, build_classifier_tables
from agerouter.scoring.intervals import MIN_SPEAKER_COUNT
from agerouter.training.adapt import (
    MIN_TRAINING_MINUTES,
    RECOMMENDED_TRAINING_MINUTES,
    AdaptationResult,
)
from agerouter.training.adapt_routes import GroupAdaptationResult
from agerouter.training.validation import MAX_WER_INCREASE

LINE_WIDTH = 100


def format_classifier_report(name: str, entry: ClassifierEntry) -> str:
    """Return the tables of the classifier `name`: its tuning curve and its dev results."""
    title = f"The {name} classifier on dev"
    if isinstance(entry, SvmEntry):
        tables = [_build_c_table(title, entry)]
    else:
        tables = [_build_epoch_table(title, entry), build_class_table(title, entry.dev_classes)]
    if entry.dev:
        tables += build_classifier_tables(title, entry.dev)
    return render_markdown(tables)


def _build_c_table(title: str, entry: SvmEntry) -> Table:
    rows = [[f"{c:.2e}", uar, "kept" if c == entry.c else ""] for c, uar in entry.curve]
    return Table(f"{title}: UAR (%) by C", ["C", "Dev UAR, worst corpus", ""], rows)


def _build_epoch_table(title: str, entry: NetworkEntry) -> Table:
    rows = []
    for name, history in entry.histories.items():
        for epoch, (loss, uar) in enumerate(zip(history.losses, history.dev_uars, strict=True), 1):
            rows.append([name, epoch, f"{loss:.3f}", uar, "kept" if epoch == history.epoch else ""])
    header = ["Network", "Epoch", "Loss", "Dev UAR", ""]
    return Table(f"{title}: UAR (%) by epoch, before calibration", header, rows)


def format_route_report(name: str, route: Route) -> str:
    """Return the dev results of the route `name`, and whether it is enabled."""
    paragraphs = []
    if route.curve:
        epoch_wers = ", ".join(map(format_value, route.curve))
        paragraphs.append(f"Dev WER of the {name} adapter by epoch: {epoch_wers}.")
    target_speakers = "all but children" if route.role is RouteRole.SHORT_CLIP else name
    rows = []
    for language, result in route.dev.items():
        rows.append(_build_dev_row(target_speakers, f"all, in {language}", result))
    for group, results_by_corpus in route.table.items():
        for corpus, result in results_by_corpus.items():
            rows.append(_build_dev_row(group, corpus, result))
    if rows:
        header = ["Group", "Corpus", "Speakers", "Words", "Baseline", "Route", "Change"]
        paragraphs.append(render_markdown_table(header, rows, labels=2))
    paragraphs.append(_format_validation_result(name, route))
    return "\n\n".join(paragraphs)


def _build_dev_row(group: str, corpus: str, result: DevResult) -> list[object]:
    change = describe_change(result.wer_change, result.change_interval)
    return [group, corpus, result.speakers, result.words, result.baseline_wer, result.wer, change]


def _format_validation_result(name: str, route: Route) -> str:
    if route.role is RouteRole.CONTROL:
        return "It is only compared with: `evaluate` gives it a column."
    if route.enabled:
        languages = ", ".join(route.languages) or "every language"
        window_note = ", in short windows" if route.short_windows else ""
        return f"Switched on for {languages}{window_note}."
    criterion = "be clearly better than"
    if route.role is RouteRole.SHORT_CLIP:
        criterion = f"be within {MAX_WER_INCREASE} points of"
    return (
        f"Switched off: it has to {criterion} the baseline, on {MIN_SPEAKER_COUNT} or more dev "
        f"speakers, and lose in no corpus. `--route {name}` still runs it."
    )


def format_adaptation_report(result: AdaptationResult, output_directory: Path) -> str:
    """Return each group's test result, and how to use the bundle in `output_directory`."""
    labels = result.labels
    paragraphs = []
    metric_name = "WER"
    if labels.teacher:
        metric_name = f"Words that differ from {labels.reference_model}'s"
        label_sources = labels.teacher
        if labels.reference_model != labels.teacher:
            label_sources += f", and the test by {labels.reference_model}"
        paragraphs.append(
            f"The recordings were model-labelled by {label_sources}. So the figures below "
            "show agreement with that model, and not how many words are right."
        )
    for group_result in result.group_results:
        paragraphs.append(_format_group_result(group_result, metric_name))
    if labels.excluded:
        paragraphs.append(
            f"Left out, as listed above: {len(labels.excluded)} segment(s) or file(s)."
        )
    paragraphs = [textwrap.fill(paragraph, LINE_WIDTH) for paragraph in paragraphs]
    if any(group_result.is_accepted for group_result in result.group_results):
        bundle_argument = shlex.quote(str(output_directory))
        paragraphs.append(f"To use it: agerouter transcribe AUDIO --bundle {bundle_argument}")
    else:
        paragraphs.append(f"{output_directory} has nothing from this run.")
    return "\n\n".join(paragraphs)


def _format_group_result(result: GroupAdaptationResult, metric_name: str) -> str:
    heading = f"{result.group.capitalize()}, {result.minutes:.1f} minutes of speech."
    test_result = result.test_result
    if not test_result:
        return (
            f"{heading} That is too little: it needs {MIN_TRAINING_MINUTES}, "
            f"and about {RECOMMENDED_TRAINING_MINUTES} do well."
        )
    interval = "too little for an interval"
    if test_result.change_interval:
        interval = "95% interval {:+.1f} to {:+.1f}".format(*test_result.change_interval)
    summary = (
        f"{heading} Tested on {result.test_description} ({test_result.words} words). "
        f"{metric_name}: {test_result.baseline_wer:.1f}% before, {test_result.wer:.1f}% after, "
        f"a change of {test_result.wer_change:+.1f} points ({interval})."
    )
    if not result.is_accepted:
        suggested_minutes = max(RECOMMENDED_TRAINING_MINUTES, round(2 * result.minutes))
        return (
            f"{summary} That is no likely gain, so it is not kept. "
            f"Try {suggested_minutes} minutes or more."
        )
    if not test_result.beats_baseline:
        summary += " That is a likely gain, but no certain one."
    return (
        f"{summary} Kept as the {result.group} route, for voices like these. Of other people's "
        f"voices, up to {result.false_accept_percent:.0f}% would take it. "
        "The rest are transcribed as before."
    )
