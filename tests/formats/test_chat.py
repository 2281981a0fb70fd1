"""CHAT transcripts: codes, time bullets and participants."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transcript_factories import make_chat, read_error, read_rows

from agerouter.corpus import read_manifest
from agerouter.languages import find_language_code
from agerouter.training.adapters import assign_languages


@pytest.mark.parametrize(
    ("tier", "expected"),
    [
        ("I &*MOT:mhm want a &*MOT:yes cake .", "I want a cake."),
        ("&{l=laughs so funny &}l=laughs &=cries .", "so funny."),
        ("we (a)re here and I (wi)ll go .", "we're here and I'll go."),
        ("I do n(o)t know (be)cause .", "I don't know cause."),
        (
            "\u2308 up \u2309 \u2191high \u2206fast\u2206 \u00b0soft\u00b0 \u21d8",
            "up high fast soft",
        ),
        ("I goed [: went] [*] 0to a ice+cream shop +...", "I goed a ice cream shop."),
        ("<I want> [/] I [x 2] &-um want it ?", "I want I I um want it?"),
        ("she likes xx .", None),
        ("she likes yy [% unclear] .", None),
        ("she likes xxx .", None),
    ],
)
def test_read_chat_returns_only_spoken_words(tmp_path, tier, expected):
    assert read_rows(tmp_path, ".cha", make_chat(f"*CHI:\t{tier} |0_900|"), "text") == [(expected,)]


@pytest.mark.parametrize(
    "tier",
    [
        "one |1000_2000|\n\ttwo . |2000_4000|",
        "one two . 1000_4000",
        "one 1000_2000\n    two . 2000_4000",
        "one two . \u20221000_4000\u2022",
        'one two . |%snd:"call_1"_1000_4000|',
    ],
)
def test_read_chat_spans_all_bullets_in_any_spelling(tmp_path, tier):
    rows = read_rows(tmp_path, ".cha", make_chat(f"*CHI:\t{tier}"), "start end text")
    assert rows == [(1, 4, "one two.")]


def test_read_chat_gives_untimed_lines_the_gaps(tmp_path):
    tiers = [
        "*MOT:\ta .",
        "*CHI:\tb . |1000_2000|",
        "*MOT:\tc .",
        "*CHI:\td . |3000_4000|",
        "*MOT:\te .",
    ]
    rows = read_rows(tmp_path, ".cha", make_chat(*tiers), "speaker start end")
    assert rows == [("Joy", 0, 1), ("Eva", 1, 2), ("Joy", 2, 3), ("Eva", 3, 4), ("Joy", 4, None)]


@given(st.lists(st.sampled_from([None, 0, 100, 2000, 30_000]), min_size=1, max_size=8))
def test_read_chat_keeps_every_word_in_order_whichever_lines_are_timed(tmp_path_factory, gaps):
    tiers = []
    end = 0
    for index, gap in enumerate(gaps):
        bullet = ""
        if gap is not None:
            bullet = f" |{end + gap}_{end + gap + 1000}|"
            end += gap + 1000
        tiers.append(f"*{('CHI', 'MOT')[index % 2]}:\tword{index}{bullet}")
    rows = read_rows(tmp_path_factory.mktemp("chat"), ".cha", make_chat(*tiers), "start text")
    assert " ".join(text for _, text in rows).split() == [
        f"word{index}" for index in range(len(gaps))
    ]
    starts = [start or 0 for start, _ in rows]
    assert starts == sorted(set(starts))


@pytest.mark.parametrize("language", ["eng", "eng, spa"])
def test_read_chat_gives_languages_that_route_training_accepts(tmp_path, language):
    tiers = "*CHI:\thello . |0_900|", "*CHI:\t[- spa] hola . |1000_1900|"
    read_rows(tmp_path, ".cha", make_chat(*tiers, language=language))
    rows = assign_languages(read_manifest(tmp_path).utterances, None)
    assert [row.language for row in rows] == ["en", "es"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("eng", "en"), ("ger", "de"), ("jav", "jw"), ("cmn", "zh"), ("yue", "yue"), ("auto", None)],
)
def test_find_language_code_accepts_three_letter_codes(name, expected):
    assert find_language_code(name) == expected


@pytest.mark.parametrize(("child_age", "expected"), [("", "child"), ("15;02.", "teen")])
def test_read_chat_takes_the_group_from_the_role_unless_an_age_is_given(
    tmp_path, child_age, expected
):
    content = make_chat("*CHI:\ta . |0_900|", "*MOT:\tb . |1000_1900|", child_age=child_age)
    assert read_rows(tmp_path, ".cha", content, "group") == [(expected,), (None,)]


def test_read_chat_applies_the_manifests_age_only_to_the_target(tmp_path):
    read_rows(tmp_path, ".cha", make_chat("*CHI:\ta . |0_900|", "*MOT:\tb . |1000_1900|"))
    (tmp_path / "study.csv").write_text("audio,age\ncall.wav,5\n")
    assert [row.age for row in read_manifest(tmp_path / "study.csv").utterances] == [5, None]


@pytest.mark.parametrize("tier", ["MOT: no asterisk .", "*MOT no colon .", "*MOT:\tb . |900_100|"])
def test_read_chat_names_a_malformed_line(tmp_path, tier):
    assert "call.cha:8: " in read_error(tmp_path, ".cha", make_chat("*CHI:\ta . |0_90|", tier))
