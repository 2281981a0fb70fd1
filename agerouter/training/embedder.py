"""Train a speaker embedder, by linear discriminant analysis of the classifier's training speech."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import safetensors.numpy
import scipy.linalg
import torch

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.engines.base import Engine
from agerouter.parallel import map_threaded
from agerouter.progress import track_progress
from agerouter.speakers.acoustics import ACOUSTIC_FEATURE_COUNT, compute_acoustic_features
from agerouter.speakers.embedder import Matrix, SpeakerProjection, pool_frames
from agerouter.speakers.features import MAX_FEATURE_CHUNK_SECONDS, split_into_feature_chunks
from agerouter.training.classifier_augmentation import (
    AUGMENTATIONS,
    LOW_VOICE_AUGMENTATION,
    SYNTHETIC_CHILD_AGES,
    CachedSpeech,
    cache_augmented_speech,
)
from agerouter.training.classifier_dataset import (
    EXTRACTION_CONCURRENCY,
    load_training_speech,
    select_training_clips,
)
from agerouter.types.span import Samples

# These change the vocal tract, so each gives a further speaker. The others are one's variation.
NEW_VOICE_AUGMENTATIONS = (*SYNTHETIC_CHILD_AGES, LOW_VOICE_AUGMENTATION)
BLOCK_SECONDS = 0.32
BLOCKS_PER_SAMPLE = 4  # a sample is the mean of this many, and has a variance of 1 for one speaker
MIN_SAMPLE_COUNT = 3  # of one speaker
MAX_SPEAKER_WEIGHT = 60  # samples
# The encoder's values were chosen on dev, with Parakeet.
ENCODER_LAYER_COUNT = 3  # the last of those that the age classifier needs
ENCODER_DIMENSION_COUNT = 128
ACOUSTIC_DIMENSION_COUNT = 32
ENCODER_SHRINKAGE = 1.0  # times each feature's variance, added to the diagonal
ACOUSTIC_SHRINKAGE = 0.02
MIN_VARIANCE_FRACTION = 0.05  # of the median, for the shrinkage of a nearly constant feature
# Between speakers. The first dimension has several times more, and would make all women alike.
MAX_DIMENSION_VARIANCE = 12.0


def train_embedder(clips: Sequence[Utterance], engine: Engine | None) -> SpeakerProjection:
    """Fit the projection for the encoder of `engine`, or with None for no encoder, on `clips`."""
    augmentations = list(AUGMENTATIONS)
    entries = cache_augmented_speech(select_training_clips(clips), augmentations, [])
    results = map_threaded(
        lambda entry: extract_blocks(entry, engine), entries, EXTRACTION_CONCURRENCY
    )
    samples_by_speaker = defaultdict(list)
    for entry, chunks in zip(entries, track_progress(results, "voices", len(entries)), strict=True):
        voice = entry.augmentation if entry.augmentation in NEW_VOICE_AUGMENTATIONS else None
        for blocks in chunks:
            for run in np.array_split(blocks, max(1, round(len(blocks) / BLOCKS_PER_SAMPLE))):
                samples_by_speaker[entry.clip.speaker_key, voice].append(run.mean(axis=0))
    speakers = [
        np.array(rows) for rows in samples_by_speaker.values() if len(rows) >= MIN_SAMPLE_COUNT
    ]
    return fit_projection(speakers, ENCODER_DIMENSION_COUNT if engine else ACOUSTIC_DIMENSION_COUNT)


def extract_blocks(entry: CachedSpeech, engine: Engine | None) -> list[Matrix]:
    """Return, for each chunk of `entry`, the acoustic and encoder features of each block."""
    speech = load_training_speech(entry, MAX_FEATURE_CHUNK_SECONDS)
    chunks = split_into_feature_chunks(speech, MAX_FEATURE_CHUNK_SECONDS)
    chunk_blocks = [
        pool_frames(
            torch.from_numpy(compute_acoustic_features(chunk)), _count_blocks(chunk)
        ).numpy()
        for chunk in chunks
    ]
    if engine is None:
        return chunk_blocks
    vectors = engine.reduce_layer_states(chunks, engine.feature_layers[1], _pool_states)
    return [
        np.hstack([blocks, vector.reshape(len(blocks), -1)])
        for blocks, vector in zip(chunk_blocks, vectors, strict=True)
    ]


def _count_blocks(chunk: Samples) -> int:
    return max(1, round(get_duration(chunk) / BLOCK_SECONDS))


def _pool_states(states: torch.Tensor, chunk: Samples) -> torch.Tensor:
    frames = states[:, -ENCODER_LAYER_COUNT:].flatten(1).float()
    return pool_frames(frames, _count_blocks(chunk)).flatten()


def fit_projection(speakers: Sequence[Matrix], dimension_count: int) -> SpeakerProjection:
    """Return the projection that best separates `speakers`, each a matrix of samples."""
    sample_counts = np.array([len(samples) for samples in speakers])
    speaker_weights = np.minimum(sample_counts, MAX_SPEAKER_WEIGHT).astype(np.float32)
    speaker_means = np.array([samples.mean(axis=0) for samples in speakers])
    sample_weights = speaker_weights / sample_counts
    residuals = np.concatenate(
        [
            (samples - mean) * np.float32(np.sqrt(weight))
            for samples, mean, weight in zip(speakers, speaker_means, sample_weights, strict=True)
        ]
    )
    within = residuals.T @ residuals / np.float32(sample_weights @ (sample_counts - 1))
    overall_mean = np.average(speaker_means, axis=0, weights=speaker_weights)
    between = np.cov(speaker_means.T, aweights=speaker_weights, ddof=0)

    variances = np.diag(within)
    shrinkage = np.full(len(variances), ENCODER_SHRINKAGE)
    shrinkage[:ACOUSTIC_FEATURE_COUNT] = ACOUSTIC_SHRINKAGE
    ridge = np.diag(shrinkage * (variances + MIN_VARIANCE_FRACTION * np.median(variances)))
    top_indices = (len(variances) - dimension_count, len(variances) - 1)
    _, weights = scipy.linalg.eigh(between, within + ridge, subset_by_index=top_indices)
    weights /= np.sqrt((within @ weights * weights).sum(axis=0))
    between_variances = (between @ weights * weights).sum(axis=0)
    weights *= np.sqrt(
        MAX_DIMENSION_VARIANCE / np.maximum(between_variances, MAX_DIMENSION_VARIANCE)
    )
    acoustic_weights, encoder_weights = np.split(
        weights.astype(np.float32), [ACOUSTIC_FEATURE_COUNT]
    )
    bias = (-overall_mean @ weights).astype(np.float32)
    return SpeakerProjection(acoustic_weights, encoder_weights, bias)


def serialize_projection(projection: SpeakerProjection, encoder_description: str) -> bytes:
    """Return the content of an embedder's file, for the encoder that `describe_encoder` names."""
    arrays = {name: np.ascontiguousarray(array) for name, array in projection._asdict().items()}
    return safetensors.numpy.save(arrays, {"encoder": encoder_description})
