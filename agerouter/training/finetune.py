"""Fine-tune an adapter on transcribed speech, with the engine's own loss."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from agerouter.corpus import InputError, Utterance
from agerouter.engines.base import Engine
from agerouter.errors import ManifestError
from agerouter.runtime.lora import Adapter
from agerouter.runtime.weights import WeightStore
from agerouter.training.examples import TrainingClip, load_training_clips
from agerouter.training.perturbation import Perturbation
from agerouter.training.sampling import batch_packs, sample_packs
from agerouter.training.trainer import get_checkpoint_directory, train_epochs
from agerouter.types.age import AgeGroup
from agerouter.types.lora import LoraConfig

CACHE_VERSION = "fine-tuning 4"  # part of each checkpoint's key: raise it if a step changes


def finetune_adapter(
    engine: Engine,
    train: Sequence[Utterance],
    replay: Sequence[Utterance],
    lora_config: LoraConfig,
    problems: list[InputError],
    target_group: AgeGroup | None = None,
    initial_adapter: Adapter | None = None,
) -> Iterator[Adapter]:
    """Fine-tune an adapter, resuming from any checkpoint in the cache.

    Args:
        engine: The base model.
        train: The utterances to learn, each with a language code.
        replay: Speech that the adapter must not forget. It needs no text, and is sampled evenly
            from its corpora.
        lora_config: The training settings.
        problems: Receives an error for each unusable utterance.
        target_group: The group whose voice most replayed clips are made to imitate.
        initial_adapter: The adapter to continue from, if any.

    Returns:
        An iterator that trains, and yields the adapter after each epoch.

    Raises:
        ManifestError: No utterance of `train` is usable.
    """
    train_set = set(train)
    clips = []
    replay_by_corpus = defaultdict[str, list[TrainingClip]](list)
    perturbation = Perturbation(degraded_fraction=lora_config.degraded)
    replay_perturbation = replace(perturbation, imitated_group=target_group)
    for clip in load_training_clips(engine, [*train, *replay], problems):
        if clip.utterance in train_set:
            clips.append(replace(clip, perturbation=perturbation))
        else:
            replay_clip = replace(clip, is_replayed=True, perturbation=replay_perturbation)
            replay_by_corpus[clip.utterance.corpus].append(replay_clip)
    if not clips:
        raise ManifestError(f"no training clip is usable; the first error: {problems[0].error}")

    loss = engine.create_loss()
    replay_pools = list(replay_by_corpus.values())
    replay_fraction = lora_config.replay if replay_pools else 0
    steps_per_epoch = math.ceil(len(clips) / (loss.examples_per_step * (1 - replay_fraction)))
    packs = sample_packs(clips, replay_pools, replay_fraction, loss.pack_sizes, lora_config.seed)
    step_count = steps_per_epoch * lora_config.epochs
    batches = list(itertools.islice(batch_packs(packs, loss.examples_per_step), step_count))

    def compute_losses(
        weights: WeightStore, step: int, rng: np.random.Generator
    ) -> Iterator[Tensor]:
        return loss.compute_losses(weights, batches[step], rng)

    shapes = loss.get_adapter_shapes()
    if not lora_config.decoder:
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith("decoder")}
    pool_keys = [_get_pool_key(pool) for pool in (clips, *replay_pools)]
    data_key: list[object] = [pool_keys, target_group]
    if initial_adapter:
        data_key.append(initial_adapter.digest)
    directory = get_checkpoint_directory(CACHE_VERSION, engine, lora_config, data_key)
    return train_epochs(
        engine, shapes, lora_config, steps_per_epoch, compute_losses, directory, initial_adapter
    )


def _get_pool_key(clips: Sequence[TrainingClip]) -> object:
    return [(clip.audio_digest, clip.words, clip.language) for clip in clips]
