"""Speech segments with an embedding for each frame, and the mean voice of any frames."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agerouter.audio.vad import VAD_FRAME_SAMPLES, SpeechMask
from agerouter.speakers.acoustics import FRAME_SECONDS
from agerouter.types.span import SAMPLE_RATE, Samples, Span
from agerouter.types.speakers import SpeakerEmbedding

SILENCE_WEIGHT = 0.05  # of a frame in a segment's margin, relative to one with speech
FULL_WEIGHT_SECONDS = 1.3  # shorter segments count less, as they resemble each other whoever speaks


class EmbeddedSegment(NamedTuple):
    """A speech segment, with a row or value for each frame of FRAME_SECONDS.

    Attributes:
        span: Its times in the recording.
        embeddings: Shaped (frames, dimensions).
        seconds: The duration of speech that each frame counts as.
        levels: The RMS around the start of each frame, relative to the segment's.
    """

    span: Span
    embeddings: NDArray[np.float32]
    seconds: NDArray[np.float64]
    levels: NDArray[np.float64]

    def slice_frames(self, start_index: int, end_index: int) -> "EmbeddedSegment":
        """Return the part from the frame `start_index` up to, but without, `end_index`."""
        start = self.span.start + start_index * FRAME_SECONDS
        is_last = end_index >= len(self.seconds)
        end = self.span.end if is_last else self.span.start + end_index * FRAME_SECONDS
        frames = slice(start_index, end_index)
        return EmbeddedSegment(
            Span(start, end), self.embeddings[frames], self.seconds[frames], self.levels[frames]
        )


def create_embedded_segment(
    span: Span, clip: Samples, embeddings: NDArray[np.float32], speech_mask: SpeechMask
) -> EmbeddedSegment:
    """Combine the `embeddings` of the segment `span`, whose audio is `clip`, with its activity."""
    offsets = FRAME_SECONDS * np.arange(len(embeddings))
    vad_indices = (span.start + offsets + FRAME_SECONDS / 2) * SAMPLE_RATE // VAD_FRAME_SAMPLES
    is_speech = speech_mask.frames.take(vad_indices.astype(int), mode="clip")
    frame_length = round(FRAME_SECONDS * SAMPLE_RATE)
    shifted_clip = np.pad(clip, (frame_length // 2, frame_length))
    levels = shifted_clip[: len(embeddings) * frame_length].reshape(-1, frame_length).std(axis=1)
    seconds = FRAME_SECONDS * np.where(is_speech, 1, SILENCE_WEIGHT)
    seconds *= min(1, seconds.sum() / FULL_WEIGHT_SECONDS)
    relative_levels = levels.astype(np.float64) / max(float(clip.std()), 1e-9)
    return EmbeddedSegment(span, embeddings, seconds, relative_levels)


def average_frames(segments: Sequence[EmbeddedSegment]) -> SpeakerEmbedding:
    """Return the voice of all the frames of `segments`, of which there is at least one."""
    seconds = sum(float(segment.seconds.sum()) for segment in segments)
    total = np.sum([segment.seconds @ segment.embeddings for segment in segments], axis=0)
    return SpeakerEmbedding((total / seconds).astype(np.float32), seconds)
