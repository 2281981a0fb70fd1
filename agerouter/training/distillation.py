"""Train an adapter to reproduce the base model's output on the engine's fast path.

The targets are the base model's own, so no transcript is needed and no corpus's style is learnt.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
from torch import Tensor

from agerouter.audio.samples import compute_audio_digest
from agerouter.cache import get_cache_directory, read_cached, require_cached, write_cached
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.engines.base import Engine
from agerouter.errors import ManifestError
from agerouter.runtime.lora import Adapter
from agerouter.runtime.weights import WeightStore
from agerouter.storage import compute_digest
from agerouter.training.trainer import get_checkpoint_directory, train_epochs
from agerouter.types.lora import LoraConfig
from agerouter.types.span import Samples

# Part of the key of each target and checkpoint: raise it if either changes. A target's key also
# seeds its augmentation.
CACHE_VERSION = "distillation 1"


def distill_adapter(
    engine: Engine, train: Sequence[Utterance], lora_config: LoraConfig, problems: list[InputError]
) -> Iterator[Adapter]:
    """Distil the base model into an adapter, resuming from any checkpoint in the cache.

    Args:
        engine: The base model, which is also the teacher.
        train: The utterances, each with a language code. Their texts are not used.
        lora_config: The training settings.
        problems: Receives an error for each unreadable utterance.

    Returns:
        An iterator that trains, and yields the adapter after each epoch.

    Raises:
        NoDataError: `engine` has no fast path.
        ManifestError: No utterance of `train` is usable.
    """

    def cache_target(utterance: Utterance, samples: Samples) -> Path:
        model_key = [engine.settings[name] for name in ("weights", "precision")]
        audio_digest = compute_audio_digest(samples)
        key = compute_digest(CACHE_VERSION, model_key, audio_digest, utterance.language)
        path = get_cache_directory("distillation_targets") / key
        if not read_cached(path):
            rng = np.random.default_rng(int(key, 16))
            target = distiller.create_target(samples, str(utterance.language), rng)
            write_cached(path, safetensors.torch.save(target))
        return path

    distiller = engine.create_distiller()
    paths = [path for _, path in map_recordings(cache_target, train, "teacher", problems)]
    if not paths:
        raise ManifestError(f"no training clip is usable; the first error: {problems[0].error}")
    steps_per_epoch = math.ceil(len(paths) / distiller.examples_per_step)

    def compute_losses(weights: WeightStore, step: int, _: np.random.Generator) -> Iterator[Tensor]:
        epoch_index, batch_index = divmod(step, steps_per_epoch)
        order = np.random.default_rng([lora_config.seed, epoch_index]).permutation(len(paths))
        batch_paths = [paths[index] for index in order[batch_index::steps_per_epoch]]
        targets = [safetensors.torch.load(require_cached(path)) for path in batch_paths]
        return distiller.compute_losses(weights, targets)

    data_key = [path.stem for path in paths]
    directory = get_checkpoint_directory(CACHE_VERSION, engine, lora_config, data_key)
    shapes = distiller.get_adapter_shapes()
    return train_epochs(engine, shapes, lora_config, steps_per_epoch, compute_losses, directory)
