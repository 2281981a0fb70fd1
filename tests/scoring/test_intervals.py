"""Bootstrap confidence intervals over speakers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.experiments.benchmarks.statistics import simulate_interval_coverage
from agerouter.scoring import WordErrors, compute_change_interval
from agerouter.scoring.intervals import SpeakerBootstrap

SPEAKERS = [f"s{index % 8}" for index in range(160)]
ERRORS_BEFORE = [WordErrors(10, 4)] * 160
ERRORS_WITH_ONE_SPEAKER_IMPROVED = [
    WordErrors(10, 0 if speaker == "s0" else 4) for speaker in SPEAKERS
]


def test_compute_change_interval_one_speaker_improves_includes_zero():
    interval = compute_change_interval(SPEAKERS, ERRORS_BEFORE, ERRORS_WITH_ONE_SPEAKER_IMPROVED)
    assert interval[1] == 0


def test_compute_change_interval_all_speakers_improve_excludes_zero():
    assert compute_change_interval(SPEAKERS, ERRORS_BEFORE, [WordErrors(10, 3)] * 160) == (-10, -10)


def test_compute_change_interval_too_few_speakers_returns_none():
    errors_after = ERRORS_WITH_ONE_SPEAKER_IMPROVED[:4]
    assert compute_change_interval(SPEAKERS[:4], ERRORS_BEFORE[:4], errors_after) is None


@pytest.mark.parametrize("speaker_count", [10, 20])
def test_compute_interval_simulation_has_nominal_coverage(speaker_count):
    for coverage_percent in simulate_interval_coverage(speaker_count, 600):
        assert 92 <= coverage_percent <= 98


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=5, max_size=30))
def test_compute_p_value_agrees_with_interval(error_counts):
    speakers = [str(index) for index in range(len(error_counts))]
    bootstrap = SpeakerBootstrap(speakers, [10] * len(error_counts), error_counts)
    lower_bound, upper_bound = bootstrap.compute_interval(1, reference_system=0)
    p_value = bootstrap.compute_p_value(1, reference_system=0)
    if lower_bound <= 0 <= upper_bound:
        assert p_value > 0.04
    else:
        assert p_value < 0.06
