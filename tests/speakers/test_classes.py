"""The output classes of a neural classifier, and the checks that the data contain them."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.corpus import Utterance
from agerouter.errors import ManifestError
from agerouter.speakers.neural.classes import LabelScheme
from agerouter.training.class_coverage import require_classes, warn_about_missing_classes
from agerouter.types.age import DECADE_MIDPOINTS, AgeLimits

DEFAULT_LIMITS = AgeLimits()


def make_clip(age=None, sex=None, limits=DEFAULT_LIMITS):
    group = None if age is None else limits.get_group(age)
    return Utterance("id", Path("a.wav"), age=age, group=group, sex=sex)


def get_class_names(target, clips):
    scheme = LabelScheme.from_clips(target, DEFAULT_LIMITS, clips)
    return [str(scheme(clip)) for clip in clips]


def test_label_scheme_age_bands_span_five_years_unless_an_age_is_a_decade():
    expected_bands = {
        6: "5-9",
        12.9: "10-12",
        13: "13-14",
        19: "15-19",
        22: "20-29",
        27: "20-29",
        "twenties": "20-29",
        31: "30-34",
        59: "55-59",
        "sixties": "60-69",
    }
    clips = [make_clip(age) for age in expected_bands]
    assert get_class_names("age-bands", clips) == list(expected_bands.values())


def test_label_scheme_decade_with_five_year_bands_returns_none():
    assert LabelScheme("age-bands", DEFAULT_LIMITS)(make_clip("twenties")) is None


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("age-group", ["child", "None", "elderly", "None"]),
        ("sex", ["male", "female", "None", "female"]),
        ("age-sex", ["5-9 male", "15-19 female", "None", "None"]),
        ("group-sex", ["child male", "None", "None", "None"]),
    ],
)
def test_label_scheme_target_determines_class_names(target, expected):
    clips = [make_clip(8, "male"), make_clip(15, "female"), make_clip(70), make_clip(sex="female")]
    assert get_class_names(target, clips) == expected


@given(
    st.lists(st.integers(0, 120) | st.sampled_from(sorted(DECADE_MIDPOINTS)), min_size=1),
    st.builds(AgeLimits, st.integers(5, 16), st.just(18), st.integers(50, 75)),
)
def test_label_scheme_age_bands_are_disjoint_and_within_one_group(ages, limits):
    clips = [make_clip(age, limits=limits) for age in ages]
    scheme = LabelScheme.from_clips("age-bands", limits, clips)
    expected_groups = [clip.group.replace("teen", "adult") for clip in clips]
    assert [scheme(clip).group for clip in clips] == expected_groups
    boundaries = []
    for speaker_class in scheme.list_classes(clips):
        boundaries += speaker_class.years
    assert boundaries == sorted(boundaries)


@pytest.mark.parametrize(
    ("target", "train_labels", "dev_labels", "message"),
    [
        ("sex", [(8,), (30,)], [(8,)], "train set has no usable row.*'sex' column"),
        ("age-bands", [(8,), (30,)], [()], "dev set has no usable row.*'age' column"),
        ("sex", [(8, "male")], [(8, "male")], "train set has no female clip"),
        ("age-group", [(8,), (30,)], [(30,)], "dev set has no child clip"),
        ("age-group", [(30,), (40,)], [(30,)], "adult only"),
        ("age-bands", [(30,), (40,)], [(35,), (40,)], "two classes in common"),
    ],
)
def test_require_classes_missing_label_or_class_raises(target, train_labels, dev_labels, message):
    train = [make_clip(*labels) for labels in train_labels]
    dev = [make_clip(*labels) for labels in dev_labels]
    with pytest.raises(ManifestError, match=message):
        require_classes(LabelScheme(target, DEFAULT_LIMITS), train, dev)


def test_require_classes_for_one_sex_ignores_other_speakers():
    train = [make_clip(8, "male"), make_clip(30, "male")]
    dev = [make_clip(8, "female"), make_clip(30, "male")]
    with pytest.raises(ManifestError, match="among male speakers, the dev set has no child clip"):
        require_classes(LabelScheme("age-group", DEFAULT_LIMITS), train, dev, "male")


def test_warn_about_missing_classes_names_each_class(caplog):
    train = [make_clip(age) for age in (8, 30, 40)]
    dev = [make_clip(age) for age in (8, 30, 50)]
    warn_about_missing_classes(LabelScheme("age-bands", DEFAULT_LIMITS), train, dev)
    assert "train has no example of 50-54" in caplog.text
    assert "dev has no example of 40-44" in caplog.text
    assert "no elderly" in caplog.text
