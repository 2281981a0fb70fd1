"""The package's audio representation, and time intervals within it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16_000  # Hz

# Audio at SAMPLE_RATE in [-1, 1]. It is mono unless a function states another shape.
type Samples = NDArray[np.float32]


class Span(NamedTuple):
    """A time interval, in seconds."""

    start: float
    end: float

    @property
    def duration(self) -> float:
        """The length of the interval in seconds."""
        return self.end - self.start

    def slice_samples(self, samples: Samples) -> Samples:
        """Return a view of the part of `samples` that this interval covers."""
        return samples[round(self.start * SAMPLE_RATE) : round(self.end * SAMPLE_RATE)]


def sum_durations(spans: Iterable[Span]) -> float:
    """Return the total duration of `spans` in seconds, without accumulated rounding error."""
    return math.fsum(span.duration for span in spans)
