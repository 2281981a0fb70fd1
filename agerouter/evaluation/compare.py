"""Aggregate and compare the systems' word errors, by age group, corpus, age, sex and duration."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from agerouter.evaluation.results import (
    ALL,
    FORCED_PREFIX,
    ORACLE,
    UNKNOWN,
    MisroutingCost,
    RoutingScore,
    ScoreComparison,
    ScoresByGroup,
    SubsetScores,
    WerChange,
    WerScore,
)
from agerouter.evaluation.utterances import ScoredUtterance
from agerouter.scoring import WordErrors
from agerouter.scoring.intervals import SpeakerBootstrap
from agerouter.scoring.normalization import is_unspaced
from agerouter.types.age import AgeGroup, get_completed_years
from agerouter.types.decision import CONTROL_ROUTES, get_serving_route

AGE_BAND_STARTS = (0, 6, 8, 10, 13, 18, 30, 40, 50, 60, 70, 80)  # in years
DURATION_BAND_STARTS = (0, 2, 4, 8, 15, 30)  # in seconds
UNIT_SAMPLE_SIZE = 200  # the utterances whose script decides between word and character errors

type Partition = tuple[float, str]  # a sort key and a label
type Partitioner = Callable[[ScoredUtterance], Partition | None]  # None excludes the utterance


def score_by_group(
    utterances: Sequence[ScoredUtterance], *, include_total: bool = True
) -> ScoresByGroup:
    """Score `utterances` by age group, and under the key ALL together if `include_total`."""
    subsets: dict[str, list[ScoredUtterance]] = {str(group): [] for group in AgeGroup}
    for utterance in utterances:
        subsets.setdefault(utterance.group or UNKNOWN, []).append(utterance)
    scores = {group: _score_subset(subset) for group, subset in subsets.items()}
    if include_total:
        scores[ALL] = _score_subset(utterances)
    return scores


def score_by_corpus(utterances: Sequence[ScoredUtterance]) -> dict[str, ScoresByGroup]:
    """Score `utterances` by corpus, and within each corpus by age group."""
    return _score_partitions(
        utterances, lambda utterance: (0, utterance.corpus), include_total=True
    )


def score_breakdowns(utterances: Sequence[ScoredUtterance]) -> dict[str, dict[str, ScoresByGroup]]:
    """Score `utterances` by age, sex and length. A label that none of them has is omitted."""
    partitioners: dict[str, Partitioner] = {
        "age": _get_age_band,
        "sex": lambda utterance: (0, utterance.sex) if utterance.sex else None,
        "length": _get_duration_band,
    }
    breakdowns = {}
    for name, partitioner in partitioners.items():
        scores = _score_partitions(utterances, partitioner, include_total=False)
        if scores:
            breakdowns[name] = scores
    return breakdowns


def compute_misrouting_costs(utterances: Sequence[ScoredUtterance]) -> list[MisroutingCost]:
    """Return a cost for each classifier, group, oracle route and differing actual route."""
    group_word_counts: Counter[str] = Counter()
    misrouted = defaultdict(list)
    for utterance in utterances:
        if not utterance.group or ORACLE not in utterance.systems:
            continue
        group = str(utterance.group)
        oracle_output = utterance.systems[ORACLE]
        group_word_counts[group] += oracle_output.errors.words
        expected_route = get_serving_route(str(oracle_output.route))
        for classifier in utterance.decisions:
            actual_route = get_serving_route(str(utterance.systems[classifier].route))
            if actual_route != expected_route:
                misrouted[classifier, group, expected_route, actual_route].append(utterance)

    costs = []
    for key in sorted(misrouted):
        classifier, group, expected_route, actual_route = key
        oracle_errors = _sum_system_errors(misrouted[key], ORACLE)
        actual_errors = _sum_system_errors(misrouted[key], classifier)
        extra_error_count = actual_errors.errors - oracle_errors.errors
        cost = MisroutingCost(
            classifier=classifier,
            group=group,
            due=expected_route,
            taken=actual_route,
            clips=len(misrouted[key]),
            words=oracle_errors.words,
            extra_errors=extra_error_count,
            points=100 * extra_error_count / max(1, group_word_counts[group]),
        )
        costs.append(cost)
    return costs


def _score_partitions(
    utterances: Sequence[ScoredUtterance], partitioner: Partitioner, *, include_total: bool
) -> dict[str, ScoresByGroup]:
    subsets = defaultdict(list)
    for utterance in utterances:
        partition = partitioner(utterance)
        if partition is not None:
            subsets[partition].append(utterance)
    return {
        label: score_by_group(subsets[sort_key, label], include_total=include_total)
        for sort_key, label in sorted(subsets)
    }


def _get_age_band(utterance: ScoredUtterance) -> Partition | None:
    if utterance.age is None:
        return None
    start, end = _find_band(get_completed_years(utterance.age), AGE_BAND_STARTS)
    label = f"{start} to {end - 1}" if end else f"{start} and over"
    return start, label


def _get_duration_band(utterance: ScoredUtterance) -> Partition | None:
    if utterance.seconds is None:
        return None
    start, end = _find_band(utterance.seconds, DURATION_BAND_STARTS)
    label = f"{start} to {end} s" if end else f"{start} s and over"
    return start, label


def _find_band(value: float, starts: Sequence[int]) -> tuple[int, int | None]:
    """Return the start and exclusive end of the band of `value`. The last band has no end."""
    next_index = bisect.bisect(starts, value)
    end = starts[next_index] if next_index < len(starts) else None
    return starts[next_index - 1], end


def _sum_system_errors(utterances: Sequence[ScoredUtterance], system: str) -> WordErrors:
    return sum((utterance.systems[system].errors for utterance in utterances), WordErrors())


class _SystemStatistics:
    """The WERs of `systems` on `utterances`, and their differences, from one paired bootstrap."""

    def __init__(self, utterances: Sequence[ScoredUtterance], systems: Sequence[str]) -> None:
        self._systems = systems
        self._totals = {system: _sum_system_errors(utterances, system) for system in systems}
        self._word_count = self._totals[systems[0]].words
        speaker_keys = []
        word_counts = []
        error_counts = []
        for utterance in utterances:
            speaker_keys.append(utterance.speaker_key)
            word_counts.append(utterance.systems[systems[0]].errors.words)
            error_counts.append([utterance.systems[system].errors.errors for system in systems])
        self._bootstrap = SpeakerBootstrap(speaker_keys, word_counts, error_counts)

    def compute_score(self, system: str) -> WerScore:
        total = self._totals[system]
        return WerScore(
            wer=100 * total.errors / self._word_count,
            interval=self._bootstrap.compute_interval(self._systems.index(system)),
            substitutions=total.substitutions,
            deletions=total.deletions,
            insertions=total.insertions,
        )

    def compute_change(self, system: str, reference_system: str) -> WerChange:
        error_difference = self._totals[system].errors - self._totals[reference_system].errors
        index = self._systems.index(system)
        reference_index = self._systems.index(reference_system)
        return WerChange(
            change=100 * error_difference / self._word_count,
            change_interval=self._bootstrap.compute_interval(index, reference_index),
            p_value=self._bootstrap.compute_p_value(index, reference_index),
        )

    def compare_with_baseline(self, system: str) -> ScoreComparison:
        score = self.compute_score(system)
        change = self.compute_change(system, self._systems[0])
        return ScoreComparison(**dict(score), **dict(change))


def _score_subset(utterances: Sequence[ScoredUtterance]) -> SubsetScores | None:
    """Return every system's scores, or None if `utterances` have no reference words."""
    if not utterances:
        return None
    systems = list(utterances[0].systems)
    classifiers = list(utterances[0].decisions)
    baseline = systems[0]
    word_count = _sum_system_errors(utterances, baseline).words
    if not word_count:
        return None

    statistics = _SystemStatistics(utterances, systems)
    others = {system: statistics.compare_with_baseline(system) for system in systems[1:]}
    oracle = None
    automatic = {}
    contrasts = {}
    unrouted = []
    if classifiers:
        oracle = others.pop(ORACLE)
        for classifier in classifiers:
            comparison = others.pop(classifier)
            automatic[classifier] = _score_routing(utterances, classifier, comparison, oracle)
        contrasts = _compute_contrasts(statistics, classifiers[0], others)
        for system in (ORACLE, *classifiers):
            if all(item.systems[system] == item.systems[baseline] for item in utterances):
                unrouted.append(system)

    sample_words: list[str] = []
    for utterance in utterances[:UNIT_SAMPLE_SIZE]:
        sample_words += utterance.get_normalised_words()
    return SubsetScores(
        clips=len(utterances),
        speakers=len({utterance.speaker_key for utterance in utterances}),
        words=word_count,
        unit="character" if is_unspaced(sample_words) else "word",
        baseline=statistics.compute_score(baseline),
        oracle=oracle,
        automatic=automatic,
        others=others,
        contrasts=contrasts,
        best=_compute_best_route_wer(utterances, word_count),
        unrouted=unrouted,
        missing=Counter(itertools.chain.from_iterable(item.missing for item in utterances)),
    )


def _score_routing(
    utterances: Sequence[ScoredUtterance],
    classifier: str,
    comparison: ScoreComparison,
    oracle: ScoreComparison,
) -> RoutingScore:
    gain_percentage = 100 * comparison.change / oracle.change if oracle.change < 0 else None
    route_counts = Counter(str(utterance.systems[classifier].route) for utterance in utterances)
    return RoutingScore(**dict(comparison), oracle_gain_kept=gain_percentage, routes=route_counts)


def _compute_contrasts(
    statistics: _SystemStatistics, classifier: str, others: Mapping[str, ScoreComparison]
) -> dict[str, WerChange]:
    """Compare the oracle with the controls, and `classifier` with all `others` but forced ones."""
    pairs = [(ORACLE, control) for control in CONTROL_ROUTES if control in others]
    pairs += [(classifier, other) for other in others if not other.startswith(FORCED_PREFIX)]
    return {
        f"{system} - {reference}": statistics.compute_change(system, reference)
        for system, reference in pairs
    }


def _compute_best_route_wer(utterances: Sequence[ScoredUtterance], word_count: int) -> float | None:
    """Return the WER with each speaker's best system, or None if no route was forced."""
    baseline, *other_systems = utterances[0].systems
    forced_systems = [system for system in other_systems if system.startswith(FORCED_PREFIX)]
    if not forced_systems:
        return None
    # Automatic routing is a candidate too, because it may change route between a speaker's clips.
    candidates = [baseline, *forced_systems, ORACLE, *list(utterances[0].decisions)[:1]]
    errors_by_speaker = defaultdict[str, Counter[str]](Counter)
    for utterance in utterances:
        error_counts = {system: utterance.systems[system].errors.errors for system in candidates}
        errors_by_speaker[utterance.speaker_key].update(error_counts)
    return 100 * sum(min(counts.values()) for counts in errors_by_speaker.values()) / word_count
