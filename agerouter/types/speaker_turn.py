"""A speaker's turn, as a user or an RTTM file specifies it."""

from typing import NamedTuple


class SpeakerTurn(NamedTuple):
    """The interval from `start` to `end`, in seconds, in which `speaker` speaks."""

    start: float
    end: float
    speaker: str
