"""Feature extractors, which map speech without silence to one feature vector."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from agerouter.audio.samples import compute_audio_digest, get_duration
from agerouter.audio.vad import normalize_loudness
from agerouter.cache import get_cache_directory, read_cached, write_cached
from agerouter.errors import AgeRouterError, BundleError
from agerouter.speakers.neural.config import NETWORK_NAMES
from agerouter.storage import compute_digest
from agerouter.types.span import SAMPLE_RATE, Samples

if TYPE_CHECKING:
    from agerouter.engines.base import Engine

type Features = NDArray[np.float32]

ENCODER = "encoder"  # the name of the SVM on the base model's encoder features
OPENSMILE_FEATURE_SETS = {"opensmile": "ComParE_2016", "egemaps": "eGeMAPSv02"}  # by classifier
CLASSIFIER_NAMES = (*OPENSMILE_FEATURE_SETS, ENCODER, *NETWORK_NAMES)
# Many features grow with the duration, so long speech is cut into chunks that are about as long as
# a speech segment.
MAX_FEATURE_CHUNK_SECONDS = 4.0
CACHED_FEATURE_DTYPE = np.dtype("<f4")


@dataclass(frozen=True)
class FeatureExtractor:
    """Computes one feature vector for each speech signal, as the mean over its chunks.

    Attributes:
        cache_key: Identifies everything that the values depend on, other than the audio.
        extract_chunks: Returns a vector for each chunk. Their loudness is already normalised.
        max_chunk_seconds: The maximum duration of a chunk; infinite if speech is never cut.
    """

    cache_key: str
    extract_chunks: Callable[[Sequence[Samples]], Iterable[Features]]
    max_chunk_seconds: float = MAX_FEATURE_CHUNK_SECONDS

    @property
    def is_averaged(self) -> bool:
        """Whether long speech is the mean of its chunks, so that segments can be averaged too."""
        return self.max_chunk_seconds < math.inf

    def extract_features(self, signals: Sequence[Samples]) -> list[Features]:
        """Return a feature vector for each of `signals`."""
        signal_chunks = [
            split_into_feature_chunks(signal, self.max_chunk_seconds) for signal in signals
        ]
        vectors = iter(self.extract_chunks(list(itertools.chain(*signal_chunks))))
        return [np.mean([next(vectors) for _ in chunks], axis=0) for chunks in signal_chunks]

    def extract_cached_features(self, signals: Sequence[Samples]) -> list[Features]:
        """Return a feature vector for each of `signals`, computing only those not in the cache."""
        cache_directory = get_cache_directory("features")
        paths = [
            cache_directory / f"{compute_digest(self.cache_key, compute_audio_digest(signal))}.f32"
            for signal in signals
        ]
        contents = {path: read_cached(path) or b"" for path in paths}
        uncached_signals = {
            path: signal for path, signal in zip(paths, signals, strict=True) if not contents[path]
        }
        new_vectors = self.extract_features(list(uncached_signals.values()))
        for path, vector in zip(uncached_signals, new_vectors, strict=True):
            contents[path] = vector.astype(CACHED_FEATURE_DTYPE).tobytes()
            write_cached(path, contents[path], required=False)
        return [
            np.frombuffer(contents[path], CACHED_FEATURE_DTYPE).astype(np.float32) for path in paths
        ]


def split_into_feature_chunks(signal: Samples, max_seconds: float) -> list[Samples]:
    """Divide `signal` into equal chunks of at most `max_seconds`, and normalise their loudness."""
    chunk_count = max(1, math.ceil(get_duration(signal) / max_seconds))
    return list(map(normalize_loudness, np.array_split(signal, chunk_count)))


def parallelize_extraction(
    extract_chunk: Callable[[Samples], Features],
) -> Callable[[Sequence[Samples]], list[Features]]:
    """Return a function that applies `extract_chunk` to many chunks, on the scheduler's threads."""
    from agerouter.runtime.scheduler import get_scheduler

    return lambda chunks: get_scheduler().map(extract_chunk, chunks)


def require_classifier(classifier: str) -> None:
    """Check that the classifier named `classifier` can be used.

    Raises:
        BundleError: The name is not in `CLASSIFIER_NAMES`.
        AgeRouterError: It needs openSMILE, which is not installed.
    """
    if classifier not in CLASSIFIER_NAMES:
        raise BundleError(
            f"unknown classifier {classifier!r}; choose from {', '.join(CLASSIFIER_NAMES)}"
        )
    if not is_classifier_available(classifier):
        raise AgeRouterError(
            f"the {classifier} classifier needs openSMILE; "
            f"run `pip install opensmile`, or use --classifier {ENCODER}"
        )


def is_classifier_available(classifier: str) -> bool:
    """Return whether the optional library that `classifier` needs, if any, is installed."""
    return classifier not in OPENSMILE_FEATURE_SETS or find_spec("opensmile") is not None


def create_encoder_extractor(engine: Engine, layers: tuple[int, int]) -> FeatureExtractor:
    """Create an extractor of `engine`'s encoder states, from the first to the last of `layers`."""
    settings = engine.settings
    return FeatureExtractor(
        f"layers {layers[0]}-{layers[1]} of {settings['weights']} in {settings['precision']}",
        functools.partial(engine.extract_features, layers=layers),
    )


def create_opensmile_extractor(classifier: str) -> FeatureExtractor:
    """Create an extractor of the openSMILE functionals that `classifier` reads.

    Raises:
        AgeRouterError: openSMILE is not installed, or cannot run from its directory.
    """
    require_classifier(classifier)
    import opensmile

    feature_set = OPENSMILE_FEATURE_SETS[classifier]
    try:
        smile = opensmile.Smile(
            opensmile.FeatureSet[feature_set], opensmile.FeatureLevel.Functionals
        )
    except UnicodeEncodeError:
        raise AgeRouterError(
            f"openSMILE cannot run from {opensmile.__path__[0]}; "
            "install it in a directory whose path has only ASCII characters"
        ) from None

    def extract_chunk(chunk: Samples) -> Features:
        return np.nan_to_num(smile(chunk, SAMPLE_RATE).ravel(), posinf=0, neginf=0)

    return FeatureExtractor(
        f"opensmile {opensmile.__version__} {feature_set}", parallelize_extraction(extract_chunk)
    )
