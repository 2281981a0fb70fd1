"""A recipe's train, dev and test sets: from a user's manifests, or from the public corpora."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from agerouter.bundle.training_data import TrainingDataHashes, find_seen_speakers
from agerouter.corpus import InputError, Utterance, read_manifest
from agerouter.corpus.splits import (
    limit_reference_words,
    require_disjoint,
    sample_per_subset,
    split_speakers,
)
from agerouter.errors import ManifestError
from agerouter.formats.text_files import read_lines
from agerouter.scoring.intervals import MIN_SPEAKER_COUNT
from agerouter.training.recipe import Recipe
from agerouter.types.age import AgeLimits

SPLIT_NAMES = ("train", "dev", "test")
FOREIGN_TEXT_COLUMN = "foreign_text"  # holds a text that is not in English
# The manifests of each public corpus, relative to the corpora directory.
MANIFEST_PATTERNS = {
    "speechocean762": "speechocean762/*/wav.scp",
    "commonvoice": "commonvoice/*/validated.tsv",
    "commonvoice-v1": "commonvoice-v1/*.csv",
    "accent-archive": "speech-accent-archive/speakers.csv",
    "uclass": "uclass/*.csv",
    "librispeech": "librispeech/*.csv",
    "aser": "aser/*.csv",
    "harper-valley": "harper-valley/*.csv",
}
MISSING_SPEAKER_MESSAGE = (
    "no speaker, so it cannot be kept apart from the other splits; "
    "give each recording a 'speaker' in a manifest"
)

type Splits = dict[str, list[Utterance]]


def read_corpus(
    corpora_directory: Path, corpus: str, age_limits: AgeLimits | None = None
) -> Iterator[Utterance]:
    """Yield the utterances of a public corpus, which are English unless they declare otherwise.

    Args:
        corpora_directory: The directory that holds all public corpora.
        corpus: A key of MANIFEST_PATTERNS.
        age_limits: The ages that separate the groups.

    Raises:
        ManifestError: The corpus is missing, or one of its rows is unusable.
    """
    manifest_paths = sorted(corpora_directory.glob(MANIFEST_PATTERNS[corpus]))
    if not manifest_paths:
        raise ManifestError(
            f"{corpora_directory}: nothing matches {MANIFEST_PATTERNS[corpus]}; "
            "lay the corpora out as data_manifests/README.md shows"
        )
    for path in manifest_paths:
        manifest = read_manifest(path, age_limits)
        if manifest.problems:
            raise ManifestError(manifest.problems[0].error)
        for clip in manifest.utterances:
            yield replace(clip, corpus=corpus, language=clip.language or "en")


def read_splits(
    corpora_directory: Path,
    split_directory: Path,
    corpus_names: Sequence[str] = (),
    age_limits: AgeLimits | None = None,
) -> Splits:
    """Read the public corpora, and split them as the lists in `split_directory` say.

    Args:
        corpora_directory: The directory that holds all public corpora.
        split_directory: Has a CSV file for each corpus, from `get_split_key` to a split's name.
            Clips that it does not list are not used.
        corpus_names: The corpora to read, or none for all.
        age_limits: The ages that separate the groups.

    Raises:
        ManifestError: A corpus is missing, or one of its rows is unusable.
    """
    splits: Splits = {name: [] for name in SPLIT_NAMES}
    for corpus in MANIFEST_PATTERNS:
        if corpus_names and corpus not in corpus_names:
            continue
        split_by_key = dict(csv.reader(read_lines(split_directory / f"{corpus}.csv")[1:]))
        for clip in read_corpus(corpora_directory, corpus, age_limits):
            split_name = split_by_key.get(get_split_key(clip))
            if split_name:
                splits[split_name].append(_prepare_public_clip(clip))
    return splits


def get_split_key(clip: Utterance) -> str:
    """Return the speaker of `clip`, or else its id without the suffix of its audio format."""
    return clip.speaker or Path(clip.id).with_suffix("").as_posix()


def _prepare_public_clip(clip: Utterance) -> Utterance:
    """Make the id and the speaker unique across corpora, and mark how the text is scored."""
    extra = dict(clip.extra)
    if clip.corpus == "uclass":
        # Its text is model-labelled, and lacks most of the fillers and repeats that were spoken.
        extra["ignore_disfluencies"] = "true"
    text = clip.text
    if text and clip.language != "en":
        # The routes are English, so only the classifier and the checks use other languages.
        extra[FOREIGN_TEXT_COLUMN] = text
        text = None
    return replace(
        clip,
        id=f"{clip.corpus}/{clip.id}",
        speaker=clip.speaker and f"{clip.corpus}/{clip.speaker}",
        text=text,
        extra=extra,
    )


def prepare_splits(recipe: Recipe, problems: list[InputError], fold: int = 0) -> Splits:
    """Read, split and subsample the data of `recipe`.

    Args:
        recipe: Names the data, and says how to split it.
        problems: Receives an error for each unusable row.
        fold: The index of the fold that is the test set, if `recipe` has `folds`.

    Returns:
        The utterances of each of SPLIT_NAMES.

    Raises:
        ManifestError: A split is empty, or shares a speaker or a file with another.
    """
    splits = _read_recipe_data(recipe, problems, fold)
    for name, clips in splits.items():
        if recipe.only:
            clips = [clip for clip in clips if clip.corpus in recipe.only]
        if not clips:
            source = recipe.manifest or recipe.splits or getattr(recipe, name)
            raise ManifestError(
                f"{source}: no speaker is left for the {name} set; each group needs at least 5"
            )
        splits[name] = sample_per_subset(clips, recipe.most_clips) if recipe.most_clips else clips
    require_disjoint(splits["train"], splits["dev"])
    require_disjoint(splits["train"] + splits["dev"], splits["test"], ("train or dev", "test"))
    training_hashes = TrainingDataHashes.from_utterances(splits["train"], []).train
    leaked_speakers = find_seen_speakers(training_hashes, splits["test"])
    if leaked_speakers:
        raise ManifestError(
            f"the test speaker {leaked_speakers[0]!r} has a copy of a training file; "
            "remove one of the two"
        )
    if recipe.decoded_words is not None:
        splits["test"] = limit_reference_words(splits["test"], recipe.decoded_words)
    return splits


def _read_recipe_data(recipe: Recipe, problems: list[InputError], fold: int) -> Splits:
    def read_utterances(path: Path) -> list[Utterance]:
        manifest = read_manifest(path, recipe.age_limits, tiers=recipe.tiers)
        problems.extend(manifest.problems)
        return [
            replace(clip, language=clip.language or recipe.language) for clip in manifest.utterances
        ]

    if recipe.manifest:
        return _split_manifest(read_utterances(recipe.manifest), recipe, problems, fold)
    if recipe.splits and recipe.corpora:
        return read_splits(recipe.corpora, recipe.splits, recipe.only, recipe.age_limits)
    return {name: read_utterances(getattr(recipe, name)) for name in SPLIT_NAMES}


def _split_manifest(
    clips: list[Utterance], recipe: Recipe, problems: list[InputError], fold: int
) -> Splits:
    if not clips:
        raise ManifestError(problems[0].error)
    named_clips = [clip for clip in clips if clip.speaker]
    if not named_clips:
        raise ManifestError(f"{recipe.manifest}: {MISSING_SPEAKER_MESSAGE}")
    for clip in clips:
        if not clip.speaker:
            problems.append(InputError(str(clip.audio), f"{clip.audio}: {MISSING_SPEAKER_MESSAGE}"))
    if recipe.folds:
        split_by_speaker = _assign_fold_splits(named_clips, recipe, recipe.folds, fold)
    else:
        total_share = sum(dict(recipe.shares).values())
        shares = {name: share / total_share for name, share in recipe.shares}
        split_by_speaker = _assign_stratified_splits(clips, shares, [recipe.seed])
    return {
        name: [clip for clip in named_clips if split_by_speaker.get(str(clip.speaker)) == name]
        for name in SPLIT_NAMES
    }


def _assign_fold_splits(
    clips: list[Utterance], recipe: Recipe, fold_count: int, fold: int
) -> dict[str, str]:
    """Return each speaker's split when `fold` is the test set.

    Dev gets enough speakers of each group to enable a route, if as many are left to train on.
    """
    fold_shares = {str(index): 1 / fold_count for index in range(fold_count)}
    fold_by_speaker = _assign_stratified_splits(clips, fold_shares, [recipe.seed])
    split_by_speaker = {
        speaker: "test" for speaker, name in fold_by_speaker.items() if name == str(fold)
    }
    clip_by_speaker = {clip.speaker: clip for clip in clips if clip.speaker not in split_by_speaker}
    default_dev_share = recipe.shares.dev / (recipe.shares.dev + recipe.shares.train)
    for group in dict.fromkeys(clip.group for clip in clip_by_speaker.values()):
        group_clips = [clip for clip in clip_by_speaker.values() if clip.group == group]
        dev_share = max(default_dev_share, min(MIN_SPEAKER_COUNT / len(group_clips), 0.5))
        shares = {"train": 1 - dev_share, "dev": dev_share}
        split_by_speaker |= _assign_stratified_splits(group_clips, shares, [recipe.seed, fold])
    return split_by_speaker


def _assign_stratified_splits(
    clips: Sequence[Utterance], shares: Mapping[str, float], seed: list[int]
) -> dict[str, str]:
    """Assign each speaker to one of `shares`, stratified by age group."""
    return split_speakers(clips, shares, lambda clip: clip.group, seed)
