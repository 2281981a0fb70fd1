"""Split a user's labelled speech by age group, and into a training set and a held-out test set."""

import enum
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from agerouter.bundle.training_data import TrainingDataHashes, find_seen_speakers
from agerouter.corpus import Utterance
from agerouter.scoring.intervals import MIN_SPEAKER_COUNT
from agerouter.storage import compute_digest
from agerouter.training.alignment import AlignedUtterance
from agerouter.training.recordings import remove_time_range
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.span import sum_durations

# A smaller fraction of the speech that only the classifier assigns to a group may be its error.
MIN_PREDICTED_GROUP_FRACTION = 0.25
# The target size of the test set, which is also at most a third of the speech.
HOLDOUT_FRACTION = 0.2
MIN_HOLDOUT_MINUTES = 3
MAX_HOLDOUT_MINUTES = 8
MAX_UNIT_RATIO = 1.2  # a speaker or recording that exceeds the target size by more only trains
MIN_TIME_BLOCK_COUNT = 6  # in a test set of the target size
MAX_TEST_UTTERANCE_SECONDS = 25.0  # adjacent clips are tested together, as a recording is decoded


class HoldoutUnit(enum.Enum):
    """What the test set shares with no training clip."""

    SPEAKER = enum.auto()
    RECORDING = enum.auto()
    TIME_BLOCK = enum.auto()


class HoldoutSplit(NamedTuple):
    train: list[AlignedUtterance]
    test: list[AlignedUtterance]
    unit: HoldoutUnit


def sum_minutes(utterances: Sequence[AlignedUtterance]) -> float:
    """Return the total duration of `utterances` in minutes."""
    return sum_durations(aligned.span for aligned in utterances) / 60


def identify_recording(utterance: Utterance) -> Utterance:
    """Return `utterance` without time range and speaker, so that only its file is hashed."""
    return replace(remove_time_range(utterance), speaker=None)


def split_by_group(
    utterances: Sequence[AlignedUtterance], forced_group: AgeGroup | None, min_minutes: float
) -> dict[AgeGroup, list[AlignedUtterance]]:
    """Assign each utterance to its declared group, or else to its speaker's commonest prediction.

    Args:
        utterances: The labelled speech.
        forced_group: The group of all speakers, if the user gives it.
        min_minutes: A predicted group with less speech joins the largest predicted group.

    Returns:
        The utterances of each group that has any, in order of recording and time.
    """
    predictions = defaultdict[Hashable, Counter[AgeGroup]](Counter)
    for aligned in utterances:
        predictions[_get_speaker_key(aligned)][aligned.predicted_group or AgeGroup.ADULT] += 1
    by_group = defaultdict[AgeGroup, list[AlignedUtterance]](list)
    by_prediction = defaultdict[AgeGroup, list[AlignedUtterance]](list)
    for aligned in utterances:
        declared_group = forced_group or aligned.utterance.group
        if declared_group in CLASSES:
            by_group[AgeGroup(str(declared_group))].append(aligned)
        else:
            [(predicted_group, _)] = predictions[_get_speaker_key(aligned)].most_common(1)
            by_prediction[predicted_group].append(aligned)
    minutes = {group: sum_minutes(members) for group, members in by_prediction.items()}
    largest_group = max(minutes, key=minutes.__getitem__, default=AgeGroup.ADULT)
    threshold = max(min_minutes, MIN_PREDICTED_GROUP_FRACTION * sum(minutes.values()))
    for group, members in by_prediction.items():
        by_group[group if minutes[group] >= threshold else largest_group] += members
    return {
        group: sorted(by_group[group], key=_get_sort_key) for group in CLASSES if group in by_group
    }


def split_holdout(
    utterances: Sequence[AlignedUtterance], hashes: TrainingDataHashes
) -> HoldoutSplit | None:
    """Hold out whole speakers if there are many, or else whole recordings, or else time blocks.

    Args:
        utterances: The speech of one group.
        hashes: The initial bundle's training data, which is never held out.

    Returns:
        The split, or None if the bundle was trained on every recording.
    """
    total_minutes = sum_minutes(utterances)
    target_minutes = max(HOLDOUT_FRACTION * total_minutes, MIN_HOLDOUT_MINUTES)
    target_minutes = min(target_minutes, MAX_HOLDOUT_MINUTES, total_minutes / 3)
    block_seconds = min(2 * MAX_TEST_UTTERANCE_SECONDS, 60 * target_minutes / MIN_TIME_BLOCK_COUNT)
    by_speaker = defaultdict[Hashable, list[AlignedUtterance]](list)
    by_recording = defaultdict[Hashable, list[AlignedUtterance]](list)
    by_time_block = defaultdict[Hashable, list[AlignedUtterance]](list)
    for aligned in utterances:
        recording = identify_recording(aligned.utterance)
        if not find_seen_speakers(hashes.train, [recording]):
            audio_digest = recording.audio_digest
            by_speaker[aligned.utterance.speaker].append(aligned)
            by_recording[audio_digest].append(aligned)
            by_time_block[audio_digest, aligned.span.start // block_seconds].append(aligned)
    if not by_time_block:
        return None

    unit = HoldoutUnit.SPEAKER
    test_set = _select_holdout_units(by_speaker, target_minutes, MIN_SPEAKER_COUNT)
    if not test_set:
        unit = HoldoutUnit.RECORDING
        test_set = _select_holdout_units(by_recording, target_minutes)
    if not test_set:
        unit = HoldoutUnit.TIME_BLOCK
        test_set = _sample_units(by_time_block, target_minutes)
    test_members = set(test_set)
    training_set = [aligned for aligned in utterances if aligned not in test_members]
    return HoldoutSplit(training_set, sorted(test_set, key=_get_sort_key), unit)


def _select_holdout_units(
    units: Mapping[Hashable, list[AlignedUtterance]], target_minutes: float, min_unit_count: int = 0
) -> list[AlignedUtterance]:
    """Sample speakers or recordings; or return nothing if they are unnamed, few or too short."""
    max_minutes = MAX_UNIT_RATIO * target_minutes
    eligible_units = {
        key: members
        for key, members in units.items()
        if key and sum_minutes(members) <= max_minutes
    }
    if None in units or len(eligible_units) < 2 * MIN_SPEAKER_COUNT:
        return []
    selected = _sample_units(eligible_units, target_minutes, min_unit_count)
    return selected if sum_minutes(selected) >= target_minutes / 2 else []


def _sample_units(
    units: Mapping[Hashable, list[AlignedUtterance]], target_minutes: float, min_unit_count: int = 0
) -> list[AlignedUtterance]:
    """Add whole `units` in the order of their keys' hashes, until both targets are met."""
    selected: list[AlignedUtterance] = []
    for unit_count, key in enumerate(sorted(units, key=compute_digest)):
        if sum_minutes(selected) >= target_minutes and unit_count >= min_unit_count:
            break
        selected += units[key]
    return selected


def merge_test_utterances(utterances: Sequence[AlignedUtterance]) -> list[Utterance]:
    """Merge adjacent `utterances` of a speaker, but leave enough for a confidence interval."""
    total_seconds = 60 * sum_minutes(utterances)
    max_seconds = min(MAX_TEST_UTTERANCE_SECONDS, total_seconds / (2 * MIN_SPEAKER_COUNT))
    runs: list[list[AlignedUtterance]] = []
    for aligned in utterances:
        if runs and _can_extend_run(runs[-1], aligned, max_seconds):
            runs[-1].append(aligned)
        else:
            runs.append([aligned])
    merged_utterances = []
    for run in runs:
        text = " ".join(str(aligned.utterance.text) for aligned in run)
        merged_utterances.append(replace(run[0].utterance, text=text, end=run[-1].utterance.end))
    return merged_utterances


def _can_extend_run(
    run: Sequence[AlignedUtterance], aligned: AlignedUtterance, max_seconds: float
) -> bool:
    previous = run[-1]
    return (
        _get_recording_key(previous) == _get_recording_key(aligned)
        and previous.utterance.speaker == aligned.utterance.speaker
        and aligned.previous_end == previous.span.end
        and aligned.span.end - run[0].span.start <= max_seconds
    )


def describe_test_set(split: HoldoutSplit) -> str:
    """Return a phrase that states the test set's size, and whether its speakers are new."""
    duration = f"{sum_minutes(split.test):.1f} minutes"
    if split.unit is HoldoutUnit.TIME_BLOCK:
        return f"{duration} held out from within the recordings, so of the same speakers"
    test_speakers = {aligned.utterance.speaker for aligned in split.test}
    training_speakers = {aligned.utterance.speaker for aligned in split.train}
    # A label like "call-1/SPEAKER_00" is valid only within its recording.
    if any(not name or "/" in name for name in test_speakers | training_speakers):
        return f"{duration} of other recordings, whose speakers are not named and may be the same"
    if test_speakers & training_speakers:
        return f"{duration} of other recordings of the same speakers"
    return f"{duration} of {len(test_speakers)} new speakers"


def _get_speaker_key(aligned: AlignedUtterance) -> Hashable:
    """Return the speaker's name. An utterance without one counts as a speaker of its own."""
    return aligned.utterance.speaker or aligned


def _get_recording_key(aligned: AlignedUtterance) -> tuple[str, int]:
    return str(aligned.utterance.audio), aligned.utterance.channel or 0


def _get_sort_key(aligned: AlignedUtterance) -> tuple[tuple[str, int], float]:
    return _get_recording_key(aligned), aligned.span.start
