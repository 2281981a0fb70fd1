"""Speaker-disjoint splits, and deterministic samples of utterances."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from agerouter.corpus.utterance import Utterance
from agerouter.errors import ManifestError
from agerouter.storage import compute_digest
from agerouter.types.age import AgeGroup

UNDECODED_TEXT_COLUMN = "undecoded"  # keeps a reference text that is excluded from scoring


def require_disjoint(
    training_set: Sequence[Utterance],
    evaluation_set: Sequence[Utterance],
    split_names: tuple[str, str] = ("train", "dev"),
) -> None:
    """Check that no speaker or audio leaks from `training_set` into `evaluation_set`.

    Args:
        training_set: The utterances that a model is fitted or tuned on.
        evaluation_set: The held-out utterances.
        split_names: The names of the two sets, for messages.

    Raises:
        ManifestError: If the sets share a speaker or a clip, or a held-out row has no speaker.
    """
    training_name, evaluation_name = split_names
    for utterance in evaluation_set:
        if utterance.speaker is None:
            raise ManifestError(
                f"{utterance.audio} in the {evaluation_name} set has no speaker, so it may be a "
                f"training speaker's; give every {evaluation_name} row a speaker"
            )
    shared_speakers = {utterance.speaker for utterance in training_set}
    shared_speakers &= {utterance.speaker for utterance in evaluation_set}
    if shared_speakers:
        raise ManifestError(
            f"{training_name} and {evaluation_name} share {len(shared_speakers)} speaker(s), such "
            f"as {min(map(str, shared_speakers))!r}; put each speaker in one split, and give "
            "different people different ids"
        )
    shared_audio_keys = {utterance.audio_key for utterance in training_set}
    shared_audio_keys &= {utterance.audio_key for utterance in evaluation_set}
    if shared_audio_keys:
        example_path = min(path for path, *_ in shared_audio_keys)
        raise ManifestError(
            f"{example_path} is in both {training_name} and {evaluation_name}; keep it in one split"
        )


def compute_data_digest(utterances: Sequence[Utterance]) -> str:
    """Return a digest of the audio, text and labels of `utterances`, independent of their paths."""
    rows = [
        (
            utterance.audio_digest,
            utterance.text,
            utterance.speaker,
            utterance.age,
            utterance.group,
            utterance.sex,
            utterance.language,
            utterance.corpus,
        )
        for utterance in utterances
    ]
    return compute_digest(rows)[:16]


def split_speakers(
    utterances: Sequence[Utterance],
    proportions: Mapping[str, float],
    get_stratum: Callable[[Utterance], object] = lambda utterance: (utterance.group, utterance.sex),
    salt: Sequence[int] = (),
) -> dict[str, str]:
    """Assign each speaker to a split, stratified and deterministically.

    Args:
        utterances: The utterances. Those without a speaker are ignored.
        proportions: The fraction of speakers for each split, by its name. It holds within each
            stratum, and within each sex of a stratum.
        get_stratum: Returns a speaker's stratum from their last utterance.
        salt: Different values give different assignments.

    Returns:
        The name of each speaker's split.
    """
    last_utterances = {
        utterance.speaker: utterance for utterance in utterances if utterance.speaker
    }
    speakers_by_stratum = defaultdict(list)
    for speaker, utterance in last_utterances.items():
        sort_key = (utterance.corpus, utterance.sex or "", compute_digest(*salt, speaker))
        speakers_by_stratum[get_stratum(utterance)].append((sort_key, speaker))
    splits_by_speaker = {}
    for speakers in speakers_by_stratum.values():
        assigned_counts = dict.fromkeys(proportions, 0)
        for speaker_count, (_, speaker) in enumerate(sorted(speakers), 1):
            deficits = {
                split: proportion * speaker_count - assigned_counts[split]
                for split, proportion in proportions.items()
            }
            split = max(deficits, key=deficits.__getitem__)
            splits_by_speaker[speaker] = split
            assigned_counts[split] += 1
    return splits_by_speaker


def sample_evenly(utterances: Sequence[Utterance], max_count: int) -> list[Utterance]:
    """Return up to `max_count` utterances, round-robin over speakers so that none dominates."""
    counts_by_speaker: Counter[str] = Counter()
    ranked_utterances = []
    for utterance in sorted(utterances, key=lambda utterance: compute_digest(utterance.id)):
        counts_by_speaker[utterance.speaker_key] += 1
        ranked_utterances.append((counts_by_speaker[utterance.speaker_key], utterance))
    ranked_utterances.sort(key=lambda pair: pair[0])
    return [utterance for _, utterance in ranked_utterances[:max_count]]


def sample_per_subset(utterances: Sequence[Utterance], max_count: int) -> list[Utterance]:
    """Return an even sample of up to `max_count` utterances for each corpus and age group."""
    utterances_by_subset = defaultdict(list)
    for utterance in utterances:
        utterances_by_subset[utterance.corpus, str(utterance.group)].append(utterance)
    sample = []
    for subset in sorted(utterances_by_subset):
        sample += sample_evenly(utterances_by_subset[subset], max_count)
    return sample


def limit_reference_words(
    utterances: Sequence[Utterance], max_word_counts: Mapping[AgeGroup, int]
) -> list[Utterance]:
    """Limit the reference text of each corpus and age group, to bound the cost of decoding.

    Args:
        utterances: The utterances, all of which are returned in order.
        max_word_counts: The approximate limit for each group. Any other group keeps no text.

    Returns:
        The utterances. Beyond the limit, the text is moved to `extra[UNDECODED_TEXT_COLUMN]`.
    """
    word_counts: Counter[tuple[str, AgeGroup]] = Counter()
    selected_utterances = set()
    transcribed_utterances = [utterance for utterance in utterances if utterance.text]
    for utterance in sample_evenly(transcribed_utterances, len(utterances)):
        if not utterance.group:
            continue
        subset = (utterance.corpus, utterance.group)
        if word_counts[subset] < max_word_counts.get(utterance.group, 0):
            word_counts[subset] += len(str(utterance.text).split())
            selected_utterances.add(utterance)
    limited_utterances = []
    for utterance in utterances:
        if utterance.text and utterance not in selected_utterances:
            extra = utterance.extra | {UNDECODED_TEXT_COLUMN: utterance.text}
            utterance = replace(utterance, text=None, extra=extra)
        limited_utterances.append(utterance)
    return limited_utterances
