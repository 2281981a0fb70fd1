import pytest

from agerouter.engines.whisper.windows import ShortWindowPath, get_short_window_seconds
from agerouter.types.age import AgeGroup
from agerouter.types.decision import Decision
from agerouter.types.decoding import DecodingOptions

DEFAULT_ARGUMENTS = {
    "decision": Decision(AgeGroup.ADULT, {}, "baseline", "adult"),
    "language": "en",
    "chunk_durations": [2.0, 11.5],
    "options": DecodingOptions(),
    "route_languages": {"general": ["en"]},
}


@pytest.mark.parametrize(("duration", "expected"), [(1.5, 2), (1.6, 4), (11.5, 12), (45, 30)])
def test_get_short_window_seconds_rounds_up_to_even_length(duration, expected):
    assert get_short_window_seconds(duration) == expected


@pytest.mark.parametrize(
    ("changes", "expected_route"),
    [
        ({}, "general"),
        ({"language": None}, "general"),
        ({"options": DecodingOptions(condition_on_previous_text=True)}, "general"),
        ({"language": "de"}, "baseline"),
        ({"chunk_durations": [2.0, 11.6]}, "baseline"),
        ({"options": DecodingOptions(word_timestamps=True)}, "baseline"),
        ({"options": DecodingOptions(beam_size=2)}, "baseline"),
        ({"route_languages": {}}, "baseline"),
        ({"decision": Decision(None, {}, "baseline", "as asked")}, "baseline"),
        ({"decision": Decision(AgeGroup.CHILD, {}, "child", "child")}, "child"),
    ],
)
def test_select_route_moves_only_short_baseline_chunks_to_general(changes, expected_route):
    decision = ShortWindowPath().select_route(**(DEFAULT_ARGUMENTS | changes))
    assert decision.route == expected_route
