"""The order in which an adapter sees its clips: in packs of one speaker, mixed with replay."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from agerouter.training.examples import TrainingClip, TrainingPack


def sample_packs(
    clips: Sequence[TrainingClip],
    replay_pools: Sequence[Sequence[TrainingClip]],
    replay_fraction: float,
    pack_sizes: Sequence[int],
    seed: int,
) -> Iterator[TrainingPack]:
    """Yield shuffled packs endlessly. Each clip of a pool is used once before any is used again.

    Args:
        clips: The clips to learn.
        replay_pools: The other clips, of which each pool contributes equally many.
        replay_fraction: The fraction of all clips that come from `replay_pools`.
        pack_sizes: The numbers of clips from which each pack's is drawn.
        seed: The seed of the order.
    """
    rng = np.random.default_rng(seed)
    streams = [_shuffle_repeatedly(pool, pack_sizes, rng) for pool in (clips, *replay_pools)]
    fractions = [1 - replay_fraction, *(replay_fraction / len(replay_pools) for _ in replay_pools)]
    clip_counts = np.zeros(len(streams))
    while True:
        # The stream that is furthest behind its fraction, as their packs differ in size.
        index = np.argmax(np.multiply(fractions, clip_counts.sum() + 1) - clip_counts)
        pack = next(streams[index])
        clip_counts[index] += len(pack.examples)
        yield pack


def batch_packs(
    packs: Iterator[TrainingPack], mean_clip_count: int
) -> Iterator[list[TrainingPack]]:
    """Yield batches of whole `packs` endlessly, with `mean_clip_count` clips on average."""
    clip_count = 0
    for end_count in itertools.count(mean_clip_count, mean_clip_count):
        batch: list[TrainingPack] = []
        while clip_count < end_count or not batch:
            batch.append(next(packs))
            clip_count += len(batch[-1].examples)
        yield batch


def _shuffle_repeatedly(
    clips: Sequence[TrainingClip], pack_sizes: Sequence[int], rng: np.random.Generator
) -> Iterator[TrainingPack]:
    clips_by_speaker = defaultdict(list)
    for clip in clips:
        clips_by_speaker[clip.utterance.speaker_key, clip.language].append(clip)
    while True:
        packs = []
        for speaker_clips in clips_by_speaker.values():
            shuffled = (speaker_clips[index] for index in rng.permutation(len(speaker_clips)))
            while members := list(itertools.islice(shuffled, int(rng.choice(pack_sizes)))):
                packs.append(TrainingPack(members))
        for index in rng.permutation(len(packs)):
            yield packs[index]
