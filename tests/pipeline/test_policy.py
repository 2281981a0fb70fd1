"""The routing policy and the pooling of speaker scores, which need no model."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.bundle.routes import DevResult, Route
from agerouter.bundle.schema import BundleSettings, Thresholds
from agerouter.pipeline.policy import RoutingPolicy, parse_expected_groups
from agerouter.pipeline.speaker_scores import (
    Speaker,
    pool_scores,
    sharpen_probabilities,
)
from agerouter.types.age import CLASSES
from agerouter.types.decision import SpeakerScores


def make_dev_result(wer_change):
    interval = (wer_change, wer_change)
    return DevResult(
        speakers=9, words=99, baseline_wer=40, wer=40 + wer_change, change_interval=interval
    )


def build_policy(wer_changes, **route_fields):
    """Return a policy whose child route has these `wer_changes`, by group and then by corpus."""
    table = {}
    for group, changes in wer_changes.items():
        table[group] = {str(index): make_dev_result(change) for index, change in enumerate(changes)}
    route = Route.create("child", languages=["en"], table=table).model_copy(update=route_fields)
    return RoutingPolicy(BundleSettings(routes=[route]))


def make_scores(*probabilities, seconds=2):
    return SpeakerScores(dict(zip(CLASSES, probabilities, strict=True)), seconds)


@pytest.fixture
def policy():
    return build_policy({"child": [-20], "adult": [-12, 5]})


@pytest.mark.parametrize(
    ("scores", "expected_group", "expected_route", "expected_reason"),
    [
        (make_scores(0.9, 0.1, 0), "child", "child", "child (90%)"),
        (make_scores(0.9, 0.1, 0, seconds=0.3), "child", "baseline", "too short"),
        (make_scores(0.36, 0.32, 0.32), "child", "baseline", "uncertain"),
        (make_scores(0.1, 0.9, 0), "adult", "baseline", "adult (90%)"),
        (make_scores(0.25, 0.75, 0), "adult", "child", "but perhaps child (25%)"),
    ],
)
def test_select_route_follows_scores(
    policy, scores, expected_group, expected_route, expected_reason
):
    decision = policy.select_route(scores)
    assert decision.group == expected_group
    assert decision.route == expected_route
    assert expected_reason in decision.reason


@given(st.lists(st.floats(0, 1), min_size=3, max_size=3), st.floats(0.1, 99))
def test_select_route_disabled_route_runs_only_by_name(probabilities, seconds):
    policy = build_policy({"child": [-20]}, enabled=False)
    assert policy.select_route(make_scores(*probabilities, seconds=seconds)).route == "baseline"
    assert "switched off" in policy.select_route_for_group("child").reason
    assert policy.select_named_route("Child").route == "child"


def test_select_route_reads_groups_and_not_name():
    policy = build_policy({"child": [-20]}, name="clinic", groups=["child", "elderly"])
    assert policy.select_route(make_scores(0.9, 0.1, 0)).route == "clinic"
    assert policy.select_route(make_scores(0, 0.1, 0.9)).route == "clinic"
    assert policy.select_route(make_scores(0, 0.9, 0.1)).route == "baseline"


@pytest.mark.parametrize(
    ("wer_changes", "break_even_probability"),
    [
        ({"child": [-20], "adult": [-12, 5]}, 5 / 25),  # another group's worst corpus counts
        ({"child": [-30, -10], "adult": [5]}, 5 / 25),  # the route's own group's mean counts
        ({"child": [-19.5], "adult": [-12, 0.5]}, 0.5 / 20),
        ({"child": [-20]}, 1 / 2),  # dev has no adults
    ],
)
def test_select_route_minimizes_expected_errors(wer_changes, break_even_probability):
    policy = build_policy(wer_changes)
    for offset, expected_route in ((-0.01, "baseline"), (0.01, "child")):
        probability = break_even_probability + offset
        decision = policy.select_route(make_scores(probability, 1 - probability, 0))
        assert decision.route == expected_route


def test_select_route_takes_group_that_gains_in_every_corpus():
    policy = build_policy({"child": [-20], "adult": [-12, 1], "elderly": [-3, -1]})
    decision = policy.select_route(make_scores(0, 0.2, 0.8))
    assert (decision.group, decision.route) == ("elderly", "child")
    assert decision.reason == "elderly (80%), whom the child model also helps"
    assert policy.select_route(make_scores(0, 0.8, 0.2)).route == "baseline"


@pytest.mark.parametrize("interval", [(-2, 0), None])
@pytest.mark.parametrize(("probability", "expected"), [(0.8, "baseline"), (0.95, "child")])
def test_select_route_needs_certain_group_for_unproven_gain(interval, probability, expected):
    elderly_result = make_dev_result(-1).model_copy(update={"change_interval": interval})
    results = {"child": make_dev_result(-20), "adult": make_dev_result(0.5)}
    results["elderly"] = elderly_result
    policy = build_policy({}, table={group: {"0": result} for group, result in results.items()})
    assert policy.select_route(make_scores(0, 1 - probability, probability)).route == expected


@pytest.mark.parametrize(("interval", "expected"), [((-3, -0.5), "child"), ((-5, 3), "baseline")])
def test_select_route_ignores_gain_of_other_group_that_may_be_chance(interval, expected):
    adult_result = make_dev_result(-1).model_copy(update={"change_interval": interval})
    table = {"child": {"0": make_dev_result(-20)}, "adult": {"0": adult_result}}
    policy = build_policy({}, table=table)
    assert policy.select_route(make_scores(0, 1, 0)).route == expected


def test_select_route_reason_names_group_that_gains():
    policy = build_policy({"child": [-20], "adult": [0.5], "elderly": [-2]})
    decision = policy.select_route(make_scores(0, 0.6, 0.4))
    assert decision.reason == "adult (60%), but perhaps elderly (40%)"


def test_select_route_min_cost_overrides_smaller_loss():
    policy = build_policy({"child": [-18], "adult": [-12]})
    assert policy.select_route(make_scores(0, 1, 0)).route == "child"
    policy.settings.thresholds = Thresholds(min_cost=2)
    assert policy.select_route(make_scores(0.09, 0.91, 0)).route == "baseline"
    assert policy.select_route(make_scores(0.11, 0.89, 0)).route == "child"


def test_select_route_long_speech_sharpens_probabilities(policy):
    assert policy.select_route(make_scores(0.25, 0.75, 0, seconds=3)).route == "child"
    assert policy.select_route(make_scores(0.75, 0.25, 0, seconds=60)).probabilities["child"] > 0.9
    # The prior of 0.5 against a child fades, and then the odds are squared: (2 / 6) ** 2.
    limit = sharpen_probabilities(make_scores(1 / 7, 6 / 7, 0, seconds=1e9))
    assert limit["child"] == pytest.approx(0.1)
    assert policy.select_route(make_scores(1 / 7, 6 / 7, 0, seconds=1e9)).route == "baseline"


@pytest.mark.parametrize("groups", ["Adult, elderly", ["teen", "elderly"]])
def test_select_route_excludes_unexpected_groups(policy, groups):
    policy = replace(policy, expected_groups=parse_expected_groups(groups))
    decision = policy.select_route(make_scores(0.9, 0.02, 0.08))
    assert decision.group == "elderly"
    assert decision.route == "baseline"
    assert decision.probabilities == pytest.approx({"child": 0, "adult": 0.2, "elderly": 0.8})
    assert policy.select_route(make_scores(1, 0, 0)).group != "child"


@pytest.mark.parametrize(
    ("languages", "expected_route", "expected_language"),
    [
        ({"en": 1}, "child", "en"),
        ({"de": 1}, "baseline", "de"),
        ({"zh": 0.6, "en": 0.4}, "child", "en"),
        ({"zh": 0.999, "en": 0.001}, "baseline", "zh"),
    ],
)
def test_apply_language_constraint_keeps_route_only_for_its_languages(
    policy, languages, expected_route, expected_language
):
    child_decision = policy.select_route(make_scores(1, 0, 0))
    decision, language = policy.apply_language_constraint(child_decision, languages)
    assert decision.group == "child"
    assert decision.route == expected_route
    assert language == expected_language
    assert ("is for en" in decision.reason) == (expected_route == "baseline")


def test_apply_language_constraint_overrides_named_route_only_if_confident(policy):
    named = replace(policy.select_named_route("child"), reason="any wording")
    assert policy.apply_language_constraint(named, {"zh": 0.8, "en": 0.01}) == (named, "en")
    decision, _ = policy.apply_language_constraint(named, {"de": 0.98, "en": 0.01})
    assert decision.route == "baseline"


@pytest.mark.parametrize(("tasks", "expected_route"), [(["transcribe"], "baseline"), ([], "child")])
def test_apply_language_constraint_keeps_route_only_for_its_tasks(tasks, expected_route):
    policy = build_policy({}, tasks=tasks)
    child_decision = policy.select_route_for_group("child")
    decision, _ = policy.apply_language_constraint(child_decision, {"en": 1}, "translate")
    assert decision.route == expected_route


@pytest.mark.parametrize(
    ("age", "expected_group", "expected_route"),
    [
        (0, "child", "child"),
        (12.9, "child", "child"),
        ("7", "child", "child"),
        ("Child", "child", "child"),
        (15, "teen", "baseline"),
        ("sixties", "elderly", "baseline"),
    ],
)
def test_get_forced_decision_age_selects_route(policy, age, expected_group, expected_route):
    decision = policy.get_forced_decision(age=age)
    assert decision.group == expected_group
    assert decision.route == expected_route


def test_get_forced_decision_one_expected_group_selects_route(policy):
    assert policy.get_forced_decision() is None
    child_policy = replace(policy, expected_groups=parse_expected_groups("child"))
    assert child_policy.get_forced_decision().route == "child"


@pytest.mark.parametrize(
    ("adult_changes", "child_seconds", "expected_route"),
    [([-3, 0], 0.5, "child"), ([-12, 5], 1, "baseline"), ([-12, 5], 4, "child")],
)
def test_select_shared_route_weighs_gain_against_loss(adult_changes, child_seconds, expected_route):
    policy = build_policy({"child": [-20], "adult": adult_changes})
    turn_durations = [
        (policy.select_route_for_group("adult"), 10),
        (policy.select_route_for_group("child"), child_seconds),
    ]
    assert policy.select_shared_route(turn_durations) == expected_route


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0.1, 9)), min_size=2, max_size=6))
def test_add_scores_ignores_order_and_repeats(clips):
    all_scores = [make_scores(child, 1 - child, 0, seconds=seconds) for child, seconds in clips]
    speaker = Speaker()
    for index, scores in [*enumerate(all_scores), (0, all_scores[0])]:
        pooled = speaker.add_scores(str(index), scores)
    assert pooled == pool_scores(all_scores[::-1])
    assert sum(pooled.probabilities.values()) == pytest.approx(1)
