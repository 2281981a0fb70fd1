"""Warnings about test data that is too small or too confounded to support a conclusion."""

import itertools
from collections.abc import Iterator, Sequence

from agerouter.evaluation.results import ALL, UNKNOWN, Results
from agerouter.evaluation.utterances import ScoredUtterance
from agerouter.scoring.intervals import MIN_SPEAKER_COUNT
from agerouter.types.age import CLASSES

RECOMMENDED_SPEAKER_COUNT = 10
RECOMMENDED_WORD_COUNT = 1000


def list_cautions(results: Results, utterances: Sequence[ScoredUtterance]) -> list[str]:
    """Return a sentence for each weakness of `results`, which were computed from `utterances`."""
    return [
        *_check_sample_sizes(results),
        *_check_confounds(results),
        *_check_empty_references(results, utterances),
        *_check_speaker_ids(utterances),
    ]


def _check_sample_sizes(results: Results) -> Iterator[str]:
    for corpus, scores_by_group in results.corpora.items():
        for group, scores in scores_by_group.items():
            if scores is None or group == ALL:
                continue
            subject = f"The {group} group"
            if len(results.corpora) > 1:
                subject += f" of {corpus}"
            speaker_count = scores.speakers
            if speaker_count < MIN_SPEAKER_COUNT:
                yield f"{subject} has too few speakers ({speaker_count}) for any interval or test."
            elif speaker_count < RECOMMENDED_SPEAKER_COUNT or scores.words < RECOMMENDED_WORD_COUNT:
                yield (
                    f"{subject} has only {speaker_count} speakers and {scores.words} "
                    f"{scores.unit}s, too few to show a small difference."
                )


def _check_confounds(results: Results) -> Iterator[str]:
    corpora_by_group = {}
    for group in CLASSES:
        corpora = {corpus for corpus, scores in results.corpora.items() if scores[group]}
        if corpora:
            corpora_by_group[group] = corpora
    for first, second in itertools.combinations(corpora_by_group, 2):
        if corpora_by_group[first].isdisjoint(corpora_by_group[second]):
            yield (
                f"Corpus and age are confounded: no corpus has both {first} and {second} speakers, "
                "so what separates them may be the recording or the accent."
            )


def _check_empty_references(
    results: Results, utterances: Sequence[ScoredUtterance]
) -> Iterator[str]:
    """Report the insertions in groups that have no reference words, which no table shows."""
    without_wer = [item for item in utterances if not results.groups[item.group or UNKNOWN]]
    if not without_wer:
        return
    for system in utterances[0].systems:
        count = sum(utterance.systems[system].errors.insertions for utterance in without_wer)
        if count:
            yield f"In groups with no reference words, and so no WER, {system} inserted {count}."


def _check_speaker_ids(utterances: Sequence[ScoredUtterance]) -> Iterator[str]:
    without_speaker = [utterance for utterance in utterances if not utterance.speaker]
    if without_speaker:
        yield (
            f"{len(without_speaker)} clips have no speaker, so each recording counts as one. "
            "If they share voices, the intervals are too narrow."
        )
