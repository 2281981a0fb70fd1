"""Whisper's input windows, and the rule for which chunks take a short one. No torch is imported.

The base model pads every chunk to a full window of 30 s. A window that only just holds a short
chunk is many times faster, but needs an adapter that was trained for it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from agerouter.types.decision import BASELINE_ROUTE, GENERAL_ROUTE, Decision
from agerouter.types.decoding import DecodingOptions

FULL_WINDOW_SECONDS = 30
MAX_SHORT_SECONDS = 11.5  # a longer chunk needs the timestamps of the full window
MIN_PADDING_SECONDS = 0.5
WINDOW_STEP_SECONDS = 2  # limits the number of shapes to train for and to compile
# A short window gives only the greedy transcript, so every other option needs the full one.
SHORT_WINDOW_OPTION_NAMES = frozenset({"condition_on_previous_text", "carry_initial_prompt"})


def get_short_window_seconds(duration: float) -> int:
    """Return the length of the shortest window for `duration` seconds of audio."""
    step_count = math.ceil((duration + MIN_PADDING_SECONDS) / WINDOW_STEP_SECONDS)
    return min(FULL_WINDOW_SECONDS, WINDOW_STEP_SECONDS * step_count)


def fits_short_window(duration: float, options: DecodingOptions) -> bool:
    """Return whether a short window can decode `duration` seconds of audio with `options`."""
    if duration > MAX_SHORT_SECONDS:
        return False
    return not options.list_changed_options(SHORT_WINDOW_OPTION_NAMES)


@dataclass(frozen=True)
class ShortWindowPath:
    """Whisper's `FastPath`."""

    max_seconds: float = MAX_SHORT_SECONDS

    def select_route(
        self,
        decision: Decision,
        language: str | None,
        chunk_durations: Sequence[float],
        options: DecodingOptions,
        route_languages: Mapping[str, Sequence[str]],
    ) -> Decision:
        """Move the baseline's chunks to the general route, if all of them fit a short window."""
        # A decision without a group is for a route that the user named, or for no speech.
        if decision.route != BASELINE_ROUTE or not decision.group:
            return decision
        if GENERAL_ROUTE not in route_languages:
            return decision
        if language is not None and language not in route_languages[GENERAL_ROUTE]:
            return decision
        if not all(fits_short_window(duration, options) for duration in chunk_durations):
            return decision
        return replace(decision, route=GENERAL_ROUTE)
