"""Write the split lists in this directory: python data_manifests/make_splits.py CORPORA"""

import sys
from collections import Counter
from pathlib import Path

from agerouter.corpus import Utterance, read_manifest
from agerouter.corpus.splits import split_speakers
from agerouter.scoring import normalize_text
from agerouter.training.corpora import get_split_key, read_corpus

SPEECHOCEAN_PROPORTIONS = {"train": 0.8, "dev": 0.2}
COMMON_VOICE_PROPORTIONS = {"train": 0.4, "dev": 0.25, "test": 0.35}
# Version 1 can only train, so the few English speakers with ids go mostly to dev and test.
ENGLISH_PROPORTIONS = {"train": 0.2, "dev": 0.35, "test": 0.45}
MAX_HELD_OUT_CLIP_COUNT = 20  # a speaker with more clips would dominate a dev or test subset


def split_speechocean(corpora_directory: Path) -> dict[str, str]:
    """Return each speaker's split. The published test set is kept, and dev is taken from train."""
    utterances = read_corpus(corpora_directory, "speechocean762")
    test_manifest = read_manifest(corpora_directory / "speechocean762/test")
    test_speakers = {utterance.speaker for utterance in test_manifest.utterances}
    remaining_utterances = [
        utterance for utterance in utterances if utterance.speaker not in test_speakers
    ]
    splits = split_speakers(remaining_utterances, SPEECHOCEAN_PROPORTIONS)
    return splits | dict.fromkeys(map(str, test_speakers), "test")


def split_common_voice(corpora_directory: Path) -> dict[str, str]:
    """Return the split of each speaker in the releases that have speaker ids."""
    utterances = list(read_corpus(corpora_directory, "commonvoice"))
    english_utterances = [utterance for utterance in utterances if utterance.language == "en"]
    splits = split_speakers(utterances, COMMON_VOICE_PROPORTIONS)
    splits |= split_speakers(english_utterances, ENGLISH_PROPORTIONS)
    for speaker, clip_count in Counter(map(get_split_key, utterances)).items():
        if clip_count > MAX_HELD_OUT_CLIP_COUNT:
            splits[speaker] = "train"
    # A version 1 clip with the same words, age and sex may be of the same person.
    version_1_keys = set(map(_get_duplicate_key, read_corpus(corpora_directory, "commonvoice-v1")))
    for utterance in english_utterances:
        if _get_duplicate_key(utterance) in version_1_keys:
            splits[get_split_key(utterance)] = "train"
    return splits


def _get_duplicate_key(utterance: Utterance) -> tuple[object, ...]:
    return utterance.age, utterance.sex, *normalize_text(utterance.text or "")


def assign_single_split(corpora_directory: Path, corpus: str, split: str) -> dict[str, str]:
    """Return `split` for every speaker of `corpus`, or for every clip if it has no speakers."""
    return dict.fromkeys(map(get_split_key, read_corpus(corpora_directory, corpus)), split)


def read_published_splits(corpus_directory: Path) -> dict[str, str]:
    """Return each speaker's split from dev.csv and test.csv. Any other table is for training."""
    splits = {}
    for path in corpus_directory.glob("*.csv"):
        split = path.stem if path.stem in ("dev", "test") else "train"
        for utterance in read_manifest(path).utterances:
            splits[get_split_key(utterance)] = split
    return splits


def main(corpora_directory: Path) -> None:
    """Write a CSV file of splits for each corpus in `corpora_directory`."""
    splits_by_corpus = {
        "speechocean762": split_speechocean(corpora_directory),
        "commonvoice": split_common_voice(corpora_directory),
        "commonvoice-v1": assign_single_split(corpora_directory, "commonvoice-v1", "train"),
        "accent-archive": assign_single_split(corpora_directory, "accent-archive", "test"),
    }
    for corpus in ("uclass", "librispeech", "aser", "harper-valley"):
        splits_by_corpus[corpus] = read_published_splits(corpora_directory / corpus)
    for corpus, splits in splits_by_corpus.items():
        key_heading = "clip" if corpus == "commonvoice-v1" else "speaker"
        rows = "".join(f"{key},{split}\n" for key, split in sorted(splits.items()))
        Path(__file__).with_name(f"{corpus}.csv").write_text(f"{key_heading},split\n{rows}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
