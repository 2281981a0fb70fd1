"""Speaker embeddings: a linear projection of the features that the age classifier computes anyway.

The projection is linear, so the mean embedding of any frames describes the voice in them. The
package ships one for the encoder of each shipped bundle, and one that needs no encoder.
`scripts/embedders` trains them.
"""

import abc
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from scipy.special import logit
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from agerouter.engines.base import Engine, LayerMeans
from agerouter.runtime.scheduler import get_scheduler
from agerouter.speakers.acoustics import compute_acoustic_features, count_frames
from agerouter.speakers.classifier import AgeClassifier
from agerouter.speakers.features import FeatureExtractor, Features
from agerouter.storage import compute_digest
from agerouter.types.age import AgeGroup
from agerouter.types.decision import Probabilities
from agerouter.types.span import Samples

EMBEDDER_DIRECTORY = Path(__file__).parent.parent / "bundles" / "embedders"
ACOUSTIC_EMBEDDER_NAME = "acoustic"
# The values for a child were chosen on dev. The elderly take the same.
MAX_LOG_ODDS = 6.0
MAX_ACOUSTIC_LOG_ODDS = 4.0
ACOUSTIC_AGE_WEIGHTS = {AgeGroup.CHILD: 1.5, AgeGroup.ELDERLY: 1.5}

type Matrix = NDArray[np.float32]


class SpeakerProjection(NamedTuple):
    """The arrays of an embedder's file.

    Attributes:
        acoustic_weights: Shaped (acoustic features, dimensions).
        encoder_weights: Shaped (layers * width, dimensions), for the last layers that the age
            classifier needs. It has no rows if no encoder is read.
        bias: One value for each dimension.
    """

    acoustic_weights: Matrix
    encoder_weights: Matrix
    bias: Features


@dataclass(frozen=True, eq=False)
class SpeakerEmbedder(abc.ABC):
    """Computes an embedding for each frame of a speech segment.

    Attributes:
        projection: The weights.
        classifier: The age classifier, whose features result from the same computation. Its log
            odds of a child are the last value of each embedding.
    """

    projection: SpeakerProjection
    classifier: AgeClassifier | None

    @functools.cached_property
    def extractor(self) -> FeatureExtractor:
        """Maps a speech segment to the vector that `split_vector` takes, which can be cached."""
        feature_key = self.classifier and self.classifier.feature_extractor.cache_key
        weights_digest = compute_digest(self.projection.bias.tolist())
        cache_key = f"embedder {weights_digest} with {feature_key}"
        return FeatureExtractor(cache_key, self._extract_vectors, math.inf)

    def split_vector(self, vector: Features, clip: Samples) -> tuple[Matrix, Features]:
        """Return the embeddings of the frames of `clip`, and the age classifier's features."""
        frame_count = count_frames(clip)
        embeddings, features = np.split(vector, [frame_count * len(self.projection.bias)])
        probabilities = self.classifier.predict_probabilities(features) if self.classifier else {}
        age_columns = np.tile(self._compute_age_values(probabilities), (frame_count, 1))
        columns = [embeddings.reshape(frame_count, -1), age_columns]
        return np.hstack(columns, dtype=np.float32), features

    def _compute_age_values(self, probabilities: Probabilities) -> list[float]:
        return [_compute_log_odds(probabilities, AgeGroup.CHILD, MAX_LOG_ODDS)]

    @abc.abstractmethod
    def _extract_vectors(self, clips: Sequence[Samples]) -> Iterable[Features]:
        """Return each clip's flattened embeddings, followed by the age classifier's features."""

    def _project_acoustics(self, clip: Samples) -> Features:
        embeddings = compute_acoustic_features(clip) @ self.projection.acoustic_weights
        return (embeddings + self.projection.bias).ravel()


@dataclass(frozen=True, eq=False)
class EncoderEmbedder(SpeakerEmbedder):
    """Shares the pass of the encoder of `engine` with the classifier, which reads `layers`."""

    engine: Engine
    layers: tuple[int, int]

    def _extract_vectors(self, clips: Sequence[Samples]) -> Iterable[Features]:
        return self.engine.reduce_layer_states(clips, self.layers[1], self._reduce_states)

    def _reduce_states(self, states: Tensor, clip: Samples) -> Tensor:
        last_states = states.flatten(1)[:, -len(self._encoder_weights) :]
        projected_states = last_states.float() @ self._encoder_weights
        embeddings = pool_frames(projected_states, count_frames(clip)).flatten()
        embeddings = embeddings + torch.from_numpy(self._project_acoustics(clip)).to(embeddings)
        return torch.cat([embeddings, LayerMeans(self.layers[0])(states, clip)])

    @functools.cached_property
    def _encoder_weights(self) -> Tensor:
        return torch.tensor(self.projection.encoder_weights, device=self.engine.device)


@dataclass(frozen=True, eq=False)
class AcousticEmbedder(SpeakerEmbedder):
    """Runs no encoder. It is far less accurate, so age counts as a part of the voice."""

    def _compute_age_values(self, probabilities: Probabilities) -> list[float]:
        voice_values = [
            weight * _compute_log_odds(probabilities, group, MAX_ACOUSTIC_LOG_ODDS)
            for group, weight in ACOUSTIC_AGE_WEIGHTS.items()
        ]
        return voice_values + super()._compute_age_values(probabilities)

    def _extract_vectors(self, clips: Sequence[Samples]) -> Iterable[Features]:
        vectors = get_scheduler().map(self._project_acoustics, clips)
        if self.classifier is None:
            return vectors
        features = self.classifier.feature_extractor.extract_chunks(clips)
        return map(np.concatenate, zip(vectors, features, strict=True))


def _compute_log_odds(probabilities: Probabilities, group: AgeGroup, limit: float) -> float:
    return float(np.clip(logit(probabilities.get(group, 0.5)), -limit, limit))


def pool_frames(frames: Tensor, frame_count: int) -> Tensor:
    """Return the means of `frame_count` equal runs of the rows of `frames`."""
    return adaptive_avg_pool1d(frames.T, frame_count).T


def describe_encoder(engine: Engine, layers: tuple[int, int]) -> str:
    """Return the value of "encoder" in the metadata of an embedder for these `layers`."""
    return f"layer {layers[1]} of {engine.fingerprint}"


def find_encoder_embedder(
    classifier: AgeClassifier, engine: Engine, layers: tuple[int, int]
) -> EncoderEmbedder | None:
    """Return the shipped embedder for a `classifier` on these `layers` of `engine`, if any."""
    for path in sorted(EMBEDDER_DIRECTORY.glob("*.safetensors")):
        projection, encoder_description = _read_projection(path)
        if encoder_description == describe_encoder(engine, layers):
            return EncoderEmbedder(projection, classifier, engine, layers)
    return None


def load_acoustic_embedder(classifier: AgeClassifier | None) -> AcousticEmbedder:
    """Return the shipped embedder that needs no encoder."""
    projection, _ = _read_projection(EMBEDDER_DIRECTORY / f"{ACOUSTIC_EMBEDDER_NAME}.safetensors")
    return AcousticEmbedder(projection, classifier)


@functools.cache
def _read_projection(path: Path) -> tuple[SpeakerProjection, str]:
    with safetensors.safe_open(path, "numpy") as file:
        arrays = [file.get_tensor(name).astype(np.float32) for name in SpeakerProjection._fields]
        return SpeakerProjection(*arrays), file.metadata()["encoder"]
