"""Stage 2: find the speech segments of a recording. Later stages cache their results with it."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from agerouter.audio import segmentation
from agerouter.audio.activity import find_sounds
from agerouter.audio.samples import get_duration
from agerouter.audio.vad import find_speech
from agerouter.speakers.embedder import SpeakerEmbedder
from agerouter.speakers.features import FeatureExtractor, Features
from agerouter.speakers.frames import EmbeddedSegment, create_embedded_segment
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.hypothesis import AudioChunk
from agerouter.types.span import Samples, Span

FEATURE_BATCH_SIZE = 200  # speech segments, each of which needs a loudness-normalized copy
MAX_EXCERPT_SECONDS = 60  # for an extractor whose features cannot be averaged over segments


class AnalyzedRecording:
    """A recording, or one channel of it, with its speech segments.

    Args:
        samples: Mono audio at `SAMPLE_RATE`.
        channel: The channel index from 0, if channels are routed separately.
        cache_features: Whether to also cache features on disk, which suits only experiments.

    Attributes:
        span: The span of the full recording.
        speech_mask: The output of the VAD.
        speech_segments: The speech, split at pauses into segments of a few seconds.
    """

    def __init__(
        self, samples: Samples, channel: int | None = None, *, cache_features: bool = False
    ) -> None:
        self.samples = samples
        self.channel = channel
        self.span = Span(0.0, get_duration(samples))
        self.speech_mask = find_speech(samples)
        self.speech_segments = segmentation.find_speech_segments(samples, self.speech_mask)
        self._uses_disk_cache = cache_features
        self._results: dict[Hashable, Any] = {}
        self._feature_cache: dict[tuple[str, Span], Features] = {}

    @property
    def sound_spans(self) -> list[Span]:
        """The speech segments, and between them all but silence and stationary noise."""

        def find_sound_spans() -> list[Span]:
            sounds = find_sounds(self.samples)
            return segmentation.add_sounds(self.samples, self.speech_segments, sounds)

        return self.get_or_compute("sounds", find_sound_spans)

    def get_or_compute[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return the result cached under `key`, or call `compute` and cache its result.

        Evaluation routes one recording in several ways, which must not repeat the analysis.
        """
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def compute_features(
        self, extractor: FeatureExtractor, speech_segments: Sequence[Span]
    ) -> list[Features]:
        """Return the features of each segment. The age and language classifiers share them."""
        missing_segments = [
            segment
            for segment in speech_segments
            if (extractor.cache_key, segment) not in self._feature_cache
        ]
        for batch in itertools.batched(missing_segments, FEATURE_BATCH_SIZE):
            clips = [segment.slice_samples(self.samples) for segment in batch]
            rows = self._extract_features(extractor, clips)
            for segment, features in zip(batch, rows, strict=True):
                self._feature_cache[extractor.cache_key, segment] = features
        return [self._feature_cache[extractor.cache_key, segment] for segment in speech_segments]

    def embed_speech(self, embedder: SpeakerEmbedder) -> list[EmbeddedSegment]:
        """Return the speech segments with their embeddings, and cache the classifier's features."""

        def embed_segments() -> Iterator[EmbeddedSegment]:
            vectors = self.compute_features(embedder.extractor, self.speech_segments)
            for segment, vector in zip(self.speech_segments, vectors, strict=True):
                clip = segment.slice_samples(self.samples)
                embeddings, features = embedder.split_vector(vector, clip)
                if embedder.classifier:
                    cache_key = embedder.classifier.feature_extractor.cache_key
                    self._feature_cache[cache_key, segment] = features
                yield create_embedded_segment(segment, clip, embeddings, self.speech_mask)

        return self.get_or_compute(("embeddings", embedder), lambda: list(embed_segments()))

    def compute_mean_features(
        self, extractor: FeatureExtractor, speech_segments: Sequence[Span]
    ) -> Features:
        """Return one feature vector for all of `speech_segments`."""
        if not extractor.is_averaged:
            excerpt = self.extract_excerpt(speech_segments, MAX_EXCERPT_SECONDS)
            return self._extract_features(extractor, [excerpt])[0]
        durations = np.array([segment.duration for segment in speech_segments], np.float32)
        rows = self.compute_features(extractor, speech_segments)
        return np.average(rows, axis=0, weights=durations)

    def extract_excerpt(self, speech_segments: Sequence[Span], max_seconds: float) -> Samples:
        """Concatenate `speech_segments`, or an evenly spaced subset of about `max_seconds`."""
        total_seconds = sum(segment.duration for segment in speech_segments)
        step = int(np.ceil(total_seconds / max_seconds))
        selected_segments = speech_segments[::step]
        return np.concatenate([span.slice_samples(self.samples) for span in selected_segments])

    def build_chunks(
        self, speech_segments: Sequence[Span], bounds: Span, config: ChunkingConfig, language: str
    ) -> Iterator[tuple[float, AudioChunk]]:
        """Group speech segments into chunks that do not overlap, and amplify the quiet segments.

        Args:
            speech_segments: The segments to decode, in order.
            bounds: The span that the chunks' margins must stay within.
            config: The recognizer's limits.
            language: The language code of the speech.

        Yields:
            The start time of each chunk in seconds of the recording, and the chunk.
        """
        chunk_spans = segmentation.group_into_chunks(
            speech_segments, bounds, config.max_seconds, config.max_pause_seconds
        )
        for span, segments in chunk_spans:
            speech_spans = [Span(start - span.start, end - span.start) for start, end in segments]
            samples = span.slice_samples(self.samples)
            samples = segmentation.amplify_quiet_segments(samples, speech_spans)
            yield span.start, AudioChunk(samples, language, speech_spans)

    def _extract_features(
        self, extractor: FeatureExtractor, clips: Sequence[Samples]
    ) -> list[Features]:
        if self._uses_disk_cache:
            return extractor.extract_cached_features(clips)
        return extractor.extract_features(clips)
