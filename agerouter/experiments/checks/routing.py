"""Measure the classification of children by year of age, and routing on telephone audio."""

from collections import defaultdict
from dataclasses import replace

from agerouter.audio.augment import encode_audio
from agerouter.corpus import Manifest
from agerouter.corpus.splits import limit_reference_words, sample_per_subset
from agerouter.errors import NoDataError
from agerouter.evaluation.harness import evaluate
from agerouter.evaluation.reports.blocks import render_markdown
from agerouter.evaluation.reports.main_table import build_main_table, list_subsets
from agerouter.evaluation.reports.sections import build_classifier_tables
from agerouter.evaluation.utterances import ScoredUtterance, read_scored_utterances
from agerouter.experiments.checks.context import CheckContext, compute_percentage
from agerouter.experiments.clips import load_readable_clips
from agerouter.pipeline.speaker_scores import pool_scores
from agerouter.speakers.classifier import get_top_class
from agerouter.types.age import CLASSES, AgeGroup, get_completed_years
from agerouter.types.decision import SpeakerScores

# Times `--clips`: the words of each subset that are decoded. All its calls are classified.
DECODED_WORDS_FACTOR = 4


def check_child_recall_by_age(context: CheckContext) -> str:
    """Report each classifier's recall of children, by corpus and year of age."""
    utterances_by_age = defaultdict(list)
    for utterance in read_scored_utterances(context.run_directory / "test" / "utterances.jsonl"):
        if utterance.group == AgeGroup.CHILD and utterance.age is not None:
            age = get_completed_years(utterance.age)
            utterances_by_age[utterance.corpus, age].append(utterance)
    if not utterances_by_age:
        raise NoDataError("the test set has no child with an age")
    classifier_names = list(context.router.bundle.settings.classifiers)
    rows = []
    for (corpus, age), utterances in sorted(utterances_by_age.items()):
        speaker_count = len({utterance.speaker_key for utterance in utterances})
        recalls = [_compute_child_recall(utterances, name) for name in classifier_names]
        recalls += [_compute_speaker_recall(utterances, name) for name in classifier_names]
        rows.append([corpus, age, speaker_count, len(utterances), *recalls])
    title = (
        "Children's test clips that each classifier calls a child's (%), by year of age; and the "
        "same for speakers, with their clips' probabilities pooled"
    )
    speaker_columns = [f"{name}, by speaker" for name in classifier_names]
    header = ["Corpus", "Age", "Speakers", "Clips", *classifier_names, *speaker_columns]
    return context.render_table(title, header, rows)


def check_telephone_calls(context: CheckContext) -> str:
    """Encode test clips as 8 kHz mu-law into the run's directory `calls`, and evaluate them."""
    calls_directory = context.run_directory / "calls"
    calls_directory.mkdir(exist_ok=True)
    clips = [
        clip
        for clip in context.test_set
        if clip.group in CLASSES and clip.language in (None, context.language)
    ]
    max_word_counts = dict.fromkeys(CLASSES, DECODED_WORDS_FACTOR * context.clip_count)
    sample = limit_reference_words(sample_per_subset(clips, context.clip_count), max_word_counts)
    calls = []
    for index, (clip, samples) in enumerate(load_readable_clips(sample)):
        path = calls_directory / f"{index}.wav"
        path.write_bytes(encode_audio(samples, "ULAW"))
        calls.append(replace(clip, audio=path, start=None, end=None, channel=None))
    if not calls:
        raise NoDataError("no test clip with an age could be read")
    results = evaluate(
        context.router,
        Manifest(list(calls)),
        calls_directory,
        language="auto",
        every_classifier=False,
        matrix=False,
        stock=False,
    )
    tables = [build_main_table(results, list_subsets(results))]
    for name, evaluation in results.classifiers.items():
        tables += build_classifier_tables(f"The {name} classifier", evaluation.utterances)[:1]
    title = "Test clips as 8 kHz mu-law calls, with no language given"
    return f"{title}. {context.describe_setup()}\n\n{render_markdown(tables)}"


def _compute_child_recall(utterances: list[ScoredUtterance], classifier_name: str) -> float | None:
    return compute_percentage(
        utterance.decisions[classifier_name]["group"] == AgeGroup.CHILD
        for utterance in utterances
        if classifier_name in utterance.decisions
    )


def _compute_speaker_recall(
    utterances: list[ScoredUtterance], classifier_name: str
) -> float | None:
    scores_by_speaker = defaultdict(list)
    for utterance in utterances:
        probabilities = utterance.decisions.get(classifier_name, {}).get("probabilities")
        if probabilities:
            scores = SpeakerScores(probabilities, utterance.seconds or 1.0)
            scores_by_speaker[utterance.speaker_key].append(scores)
    return compute_percentage(
        get_top_class(pool_scores(scores).probabilities) == AgeGroup.CHILD
        for scores in scores_by_speaker.values()
    )
