"""What is known about a recording's speakers: their number, ages and voices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agerouter.types.age import AgeGroup

MAX_SPEAKER_COUNT = 100


class SpeakerEmbedding(NamedTuple):
    """A voice: the mean `vector` of its frames' embeddings, and their duration in `seconds`."""

    vector: NDArray[np.float32]
    seconds: float

    def merge_with(self, other: "SpeakerEmbedding") -> "SpeakerEmbedding":
        """Return the embedding of the frames of both."""
        seconds = self.seconds + other.seconds
        vector = (self.seconds * self.vector + other.seconds * other.vector) / seconds
        return SpeakerEmbedding(vector.astype(np.float32), seconds)


class SpeakerCount(NamedTuple):
    """Limits on the number of speakers.

    Attributes:
        minimum: The speech is divided between at least this many, if there is enough of it.
        maximum: The upper limit.
        expected: Up to this number, a further speaker needs less evidence.
    """

    minimum: int = 1
    maximum: int = MAX_SPEAKER_COUNT
    expected: int = 1


class SpecifiedAge(NamedTuple):
    """An age that the user gave.

    Attributes:
        group: Its age group.
        years: Its completed years, or a range's midpoint; None if it is the name of a group.
        exact_years: Its value, unless it is a group or a range.
    """

    group: AgeGroup
    years: int | None = None
    exact_years: float | None = None


@dataclass(frozen=True)
class SpeakerHints:
    """What the user said about the speakers.

    Attributes:
        count: The limits on their number.
        common_age: The age of all of them.
        ages: The ages of those present, in any order.
        ages_by_name: The ages of named speakers.
        enrollments: A sample of the voice of each named speaker.
    """

    count: SpeakerCount = SpeakerCount()  # noqa: RUF009  (it is immutable)
    common_age: SpecifiedAge | None = None
    ages: tuple[SpecifiedAge, ...] = ()
    ages_by_name: Mapping[str, SpecifiedAge] = field(default_factory=dict)
    enrollments: Mapping[str, SpeakerEmbedding] = field(default_factory=dict)


def format_speaker_name(index: int) -> str:
    """Return the name of the speaker with this `index` from 0, if the user gave none."""
    return f"SPEAKER_{index:02d}"
