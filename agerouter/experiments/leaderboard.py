"""Rank a recipe's classifiers by UAR, with the WER and the cost of routing by each."""

import statistics
from collections.abc import Sequence

from agerouter.audio.samples import get_duration
from agerouter.audio.vad import find_speech
from agerouter.corpus import Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.corpus.splits import sample_evenly
from agerouter.evaluation.reports.blocks import Block, Notes, Table, describe_change
from agerouter.evaluation.reports.sections import UAR_EXPLANATION
from agerouter.evaluation.reports.summary import describe_setup
from agerouter.evaluation.results import ALL, Results
from agerouter.experiments.measurement import time_call
from agerouter.pipeline.router import Router
from agerouter.types.age import CLASSES
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.span import Samples

TIMED_CLIP_COUNT = 101
WER_GROUPS = (*CLASSES, ALL)


def build_leaderboard(
    router: Router, results: Results, test_set: Sequence[Utterance]
) -> list[Block]:
    """Build the tables that compare all the classifiers of an evaluation.

    Args:
        router: Holds the classifiers, whose latency is measured.
        results: The evaluation of that router.
        test_set: The clips from which the timed ones are drawn.

    Returns:
        The ranking, the table of each classifier's worst subset, and notes on the method.
    """
    classifier_names = sorted(
        results.classifiers, key=lambda name: -(results.classifiers[name].utterances.uar or 0)
    )
    timed_clips = _load_timed_clips(test_set)
    ranking = _build_ranking_table(router, results, classifier_names, timed_clips)
    median_seconds = statistics.median(map(get_duration, timed_clips))
    method_notes = [
        "All but the first column are on the test speakers, in per cent. WER is with each "
        "classifier routing to the same models.",
        f"Time is the median over {len(timed_clips)} clips, one at a time, from speech "
        f"({median_seconds:.1f} s) to probabilities. Size is that of its file; `encoder` also "
        "uses the bundle's model.",
        *describe_setup(results).values(),
    ]
    return [ranking, _build_harm_table(results, classifier_names), Notes("Method", method_notes)]


def _load_timed_clips(test_set: Sequence[Utterance]) -> list[Samples]:
    """Return the speech of up to TIMED_CLIP_COUNT clips, without its silence."""

    def remove_silence(_: Utterance, samples: Samples) -> Samples:
        return find_speech(samples).remove_silence(samples)

    clips = sample_evenly(test_set, TIMED_CLIP_COUNT)
    trimmed_clips = map_recordings(remove_silence, clips, "timing", [])
    return [samples for _, samples in trimmed_clips if len(samples)]


def _build_ranking_table(
    router: Router, results: Results, classifier_names: list[str], timed_clips: list[Samples]
) -> Table:
    best_report = results.classifiers[classifier_names[0]].utterances
    corpora = [name for name, scores in best_report.corpora.items() if scores.uar is not None]
    rows = []
    for name in classifier_names:
        report = results.classifiers[name].utterances
        entry = router.bundle.settings.classifiers[name]
        dev_uar = entry.dev.uar if entry.dev else None
        corpus_uars = [report.corpora[corpus].uar for corpus in corpora]
        wers = _list_group_wers(results, name)
        latency_ms = _measure_classifier_latency(router, name, timed_clips)
        kilobytes = round(len(router.bundle.file_contents[entry.weights.file]) / 1000)
        rows.append([name, dev_uar, report.uar, *corpus_uars, *wers, latency_ms, kilobytes])
    empty_uars = [None] * (2 + len(corpora))
    for system in (results.baseline, "oracle"):
        rows.append([system, *empty_uars, *_list_group_wers(results, system), None, None])
    header = ["Classifier", "Dev UAR", "UAR"]
    header += [f"UAR, {corpus}" for corpus in corpora]
    header += [f"WER, {group}" for group in WER_GROUPS]
    header += ["ms per clip", "Size (kB)"]
    title = "Classifiers by UAR over child, adult and elderly"
    return Table(title, header, rows, notes=[UAR_EXPLANATION])


def _list_group_wers(results: Results, system: str) -> list[float | None]:
    """Return the WER of `system` for each of WER_GROUPS, or None for a group without text."""
    subsets = [results.groups.get(group) for group in WER_GROUPS]
    return [
        subset.get_system_scores(BASELINE_ROUTE)[system].wer if subset else None
        for subset in subsets
    ]


def _build_harm_table(results: Results, classifier_names: Sequence[str]) -> Table:
    """Build the table of the subset whose WER each classifier raises most."""
    subsets = {}
    for corpus, subsets_by_group in results.corpora.items():
        for group in CLASSES:
            subset = subsets_by_group.get(group)
            if subset:
                subsets[f"{corpus}, {group}"] = subset
    rows = []
    for name in classifier_names:
        worst_subset = None
        worst_change = None
        if subsets:
            worst_subset = max(subsets, key=lambda key: subsets[key].automatic[name].change)
            routing_score = subsets[worst_subset].automatic[name]
            worst_change = describe_change(routing_score.change, routing_score.change_interval)
        corpus_scores = results.classifiers[name].utterances.corpora.values()
        women_error_rate = max(scores.women_taken_for_children or 0.0 for scores in corpus_scores)
        rows.append([name, worst_subset, worst_change, women_error_rate])
    header = ["Classifier", "Who loses most", "Their change in WER", "Women taken for children"]
    return Table("Harm: points against the baseline, and % in the worst corpus", header, rows, 2)


def _measure_classifier_latency(router: Router, name: str, clips: Sequence[Samples]) -> float:
    """Return the median milliseconds per clip, which the slow first call does not affect."""
    classifier = router.models.get_classifier(name)

    def classify_clip(samples: Samples) -> None:
        [features] = classifier.feature_extractor.extract_features([samples])
        classifier.predict_probabilities(features)

    return 1000 * statistics.median(time_call(classify_clip, clip).seconds for clip in clips)
