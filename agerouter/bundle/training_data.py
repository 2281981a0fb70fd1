"""What a bundle records of its training data: clip counts, and hashes of speakers and files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import safetensors.numpy

from agerouter.corpus import Utterance
from agerouter.storage import compute_digest

MAX_EMPTY_FILE_BYTES = 1000  # failed recordings are identical, whoever spoke
# An id of this many characters, like Common Voice's, is the same person in any corpus.
MIN_GLOBAL_ID_LENGTH = 32
HASH_HEX_DIGITS = 15  # fits in an int64


def count_clips(utterances: Sequence[Utterance]) -> dict[str, int]:
    """Count `utterances` by corpus and group. The keys hold no speaker, path or transcript."""
    labels = (f"{utterance.corpus}, {utterance.group or 'age unknown'}" for utterance in utterances)
    return dict(sorted(Counter(labels).items()))


@dataclass(frozen=True)
class TrainingDataHashes:
    """Hashes of the speaker ids and the audio in a bundle's train and dev sets."""

    train: frozenset[int] = frozenset()
    dev: frozenset[int] = frozenset()

    @classmethod
    def from_utterances(cls, train: Iterable[Utterance], dev: Iterable[Utterance]) -> Self:
        """Hash the utterances of the `train` and `dev` sets."""
        return cls(_compute_hashes(train), _compute_hashes(dev))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Read the safetensors `content` that `to_bytes` wrote."""
        arrays = safetensors.numpy.load(content)
        return cls(**{split: frozenset(array.tolist()) for split, array in arrays.items()})

    def to_bytes(self) -> bytes:
        """Serialize the hashes as safetensors."""
        arrays = {split: np.array(sorted(hashes), np.int64) for split, hashes in vars(self).items()}
        return safetensors.numpy.save(arrays)

    def __or__(self, other: "TrainingDataHashes") -> "TrainingDataHashes":
        return TrainingDataHashes(self.train | other.train, self.dev | other.dev)


def find_seen_speakers(hashes: frozenset[int], utterances: Sequence[Utterance]) -> list[str]:
    """Find the speakers of `utterances` who also occur in a bundle's data.

    Args:
        hashes: The `train` or `dev` hashes of a `TrainingDataHashes`.
        utterances: The utterances to check.

    Returns:
        The sorted speakers whose id matches, or whose audio matches a file or is a slice of one.
        An utterance without a speaker is listed by its own id.
    """
    if not hashes:
        return []
    speakers = set()
    for utterance in utterances:
        variants = [utterance]
        if utterance.is_slice:
            variants.append(replace(utterance, start=None, end=None))
        if not hashes.isdisjoint(_compute_hashes(variants)):
            speakers.add(utterance.speaker or utterance.id)
    return sorted(speakers)


def _compute_hashes(utterances: Iterable[Utterance]) -> frozenset[int]:
    hashes = set()
    for utterance in utterances:
        for identifier in _list_identifiers(utterance):
            hashes.add(int(compute_digest(identifier)[:HASH_HEX_DIGITS], 16))
    return frozenset(hashes)


def _list_identifiers(utterance: Utterance) -> list[str]:
    """Return the strings that identify the audio and the speaker of `utterance`."""
    identifiers = []
    if utterance.audio.stat().st_size > MAX_EMPTY_FILE_BYTES:
        identifiers.append(utterance.audio_digest)
    if utterance.speaker:
        unqualified_id = utterance.speaker.rpartition("/")[2]
        if len(unqualified_id) >= MIN_GLOBAL_ID_LENGTH:
            identifiers.append(unqualified_id)
        else:
            identifiers += [utterance.speaker, f"{utterance.corpus}/{utterance.speaker}"]
    return identifiers
