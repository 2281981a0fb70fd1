"""The arguments that describe speakers, and the comparison of their ages."""

import pytest
from scipy.special import expit

from agerouter.errors import AgeRouterError
from agerouter.pipeline.session import MAX_PROFILE_COUNT, SpeakerProfile, SpeakerSession
from agerouter.pipeline.speaker_ages import compare_voices, match_ages
from agerouter.pipeline.speaker_hints import parse_speaker_hints
from agerouter.types.age import AgeLimits
from agerouter.types.decision import SpeakerScores
from agerouter.types.speakers import SpecifiedAge

SEVEN = SpecifiedAge("child", 7, 7)
ADULT = SpecifiedAge("adult")


def make_scores(child_log_odds, elderly_share=0.1):
    child = float(expit(child_log_odds))
    elderly = (1 - child) * elderly_share
    return SpeakerScores({"child": child, "adult": 1 - child - elderly, "elderly": elderly}, 20.0)


@pytest.mark.parametrize(
    ("age", "expected_ages", "expected_ages_by_name"),
    [
        ("7,adult", (SEVEN, ADULT), {}),
        (" 7;6 , Adult, ", (SpecifiedAge("child", 7, 7.5), ADULT), {}),
        ("6-8,adult", (SpecifiedAge("child", 7), ADULT), {}),
        ([7, "adult"], (SEVEN, ADULT), {}),
        ("7,5", (SEVEN, SpecifiedAge("child", 5, 5)), {}),
        ("CHI=7, MOT = adult", (), {"CHI": SEVEN, "MOT": ADULT}),
        ({"CHI": 7}, (), {"CHI": SEVEN}),
    ],
)
def test_parse_speaker_hints_reads_several_ages(age, expected_ages, expected_ages_by_name):
    common_age, hints = parse_speaker_hints(age, None, AgeLimits())
    assert (common_age, hints.ages, hints.ages_by_name) == (
        None,
        expected_ages,
        expected_ages_by_name,
    )


@pytest.mark.parametrize("age", [7, "child", "7 years, 5 months", ">=60", None])
def test_parse_speaker_hints_keeps_single_age(age):
    common_age, hints = parse_speaker_hints(age, None, AgeLimits())
    assert (common_age, hints.ages) == (age, ())


@pytest.mark.parametrize(
    ("age", "num_speakers", "message"),
    [
        ([7, 9, "adult"], 2, "3 ages were given, but num_speakers is 2"),
        ("CHI=7,adult", None, "name all or none"),
        ("CHI=7,CHI=8", None, "a name twice"),
        ("7,old", None, "cannot read the age 'old'"),
        *[(None, count, "a whole number from 1 to 100") for count in (0, 101, 1.5, "2", True)],
    ],
)
def test_parse_speaker_hints_rejects_impossible_request(age, num_speakers, message):
    with pytest.raises(AgeRouterError, match=message):
        parse_speaker_hints(age, num_speakers, AgeLimits())


def test_match_ages_goes_by_order_even_if_both_sound_adult():
    scores = {"mother": make_scores(-5), "son": make_scores(-2), "nurse": make_scores(-5, 0.9)}
    elderly = SpecifiedAge("elderly", 70)
    expected = {"mother": ADULT, "son": SEVEN, "nurse": elderly}
    assert match_ages(scores, [elderly, SEVEN, ADULT]) == expected


def test_match_ages_repeats_age_only_for_divided_speaker():
    scores = {"first": make_scores(3), "second": make_scores(4)}
    assert match_ages(scores, [SEVEN, ADULT]) == {"first": ADULT, "second": SEVEN}
    assert match_ages(scores, [SEVEN, ADULT], may_repeat=True) == dict.fromkeys(scores, SEVEN)


@pytest.mark.parametrize(("other_log_odds", "is_child"), [(6, False), (-6, True)])
def test_compare_voices_resolves_uncertain_voice_by_the_other(other_log_odds, is_child):
    scores = compare_voices({"uncertain": make_scores(0), "other": make_scores(other_log_odds)})
    probability = scores["uncertain"].probabilities["child"]
    assert probability > 0.75 if is_child else probability < 0.25
    assert (scores["other"].probabilities["child"] > 0.5) != is_child


def test_compare_voices_keeps_single_speaker_and_two_clear_adults():
    assert compare_voices({"only": make_scores(1)}) == {"only": make_scores(1)}
    scores = compare_voices({"woman": make_scores(-3.5), "man": make_scores(-12)})
    assert all(item.probabilities["child"] < 0.5 for item in scores.values())


def test_add_profile_bounds_session_and_keeps_all_speech():
    session = SpeakerSession()
    for index in range(3 * MAX_PROFILE_COUNT):
        session.add_profile(SpeakerProfile("abc"[index % 3], None, make_scores(index % 3)))
    assert len(session.profiles) == MAX_PROFILE_COUNT
    assert session.pool_scores()["b"].speech_seconds == 20 * MAX_PROFILE_COUNT
    assert session.pool_scores()["b"].probabilities == pytest.approx(make_scores(1).probabilities)


@pytest.mark.parametrize(("years", "expected_group"), [(12, "child"), (6, "adult")])
def test_match_ages_single_low_voice_may_be_older_child(years, expected_group):
    ages = [SpecifiedAge("child", years), ADULT]
    assert match_ages({"only": make_scores(-4)}, ages, True)["only"].group == expected_group


@pytest.mark.parametrize(("elderly_share", "expected_group"), [(0.6, "adult"), (0.95, "elderly")])
def test_compare_voices_elderly_with_child_needs_more_evidence(elderly_share, expected_group):
    scores = compare_voices({"carer": make_scores(-6, elderly_share), "child": make_scores(6)})
    probabilities = scores["carer"].probabilities
    assert max(probabilities, key=probabilities.get) == expected_group
    assert sum(probabilities.values()) == pytest.approx(1)
