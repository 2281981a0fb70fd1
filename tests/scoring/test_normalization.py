"""Normalization of text before scoring."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agerouter.scoring import count_errors, normalize_text
from agerouter.scoring.english import CONTRACTION_PATTERN, _load_english_normalizer
from agerouter.text.english_numbers import DIGIT_WORDS

NUMERIC_TOKENS = [
    "1", "0", "05", "10:00", "3.10", "1,000", "$2", "£1.05", "%", "-", ".", "oh", "one", "twenty",
    "million", "point", "and", "a", "m", "km", "first", "I'm",
]  # fmt: skip


@given(st.lists(st.integers(0, 9), min_size=1, max_size=7), st.sampled_from(["", " ", ", ", "-"]))
def test_normalize_text_digit_sequence_equals_its_words(digits, separator):
    digit_words = tuple(DIGIT_WORDS[digit] for digit in digits)
    numeral_words = normalize_text(separator.join(map(str, digits)) + ".")
    assert numeral_words == normalize_text((separator or " ").join(digit_words).upper())
    if digits[-3:] != [0, 0, 0]:
        assert numeral_words == digit_words


@pytest.mark.parametrize(
    ("text", "equivalent_text"),
    [
        ("ZERO THREE FIVE", "0, 3, 5"),
        ("ZERO THREE FIVE", "035"),
        ("ONE TWO THREE", "1,2,3"),
        ("I AM TWENTY THREE", "I'm 23."),
        ("one thousand", "1,000"),
        ("three point five", "3.5"),
        ("DON'T", "don\u2019t"),
        ("OK", "Okay!"),
        ("COLOUR", "color"),
        ("archaeology", "archeology"),
        ("one euro", "€1"),
        ("a five dollar bill", "a $5 bill"),
        ("two dollars and five cents", "$2.05"),
        ("five pounds fifty", "£5.50"),
        ("ninety nine cents", "$0.99"),
        ("one point five million dollars", "$1.5 million"),
        ("one per cent", "1%"),
        ("five kilometres and one millimetre", "5km and 1 mm"),
        ("minus four degrees celsius", "-4°C"),
        ("nought point one", "0.1"),
        ("oh point five", ".5"),
        ("two point oh", "2.0"),
        ("one point zero one", "1.01"),
        ("two and a half", "2.5"),
        ("a hundred and one", "101"),
        ("between one hundred and two hundred", "between 100 and 200"),
        ("three billion two hundred million", "3,200,000,000"),
        ("two million five hundred thousand", "2.5 million"),
        ("two thousand and five", "2005"),
        ("nineteen oh five", "1905"),
        ("the nineteen nineties", "the 1990's"),
        ("the twenty first", "the 21st"),
        ("one second", "1 second"),
        ("a thirty second wait", "a 30-second wait"),
        ("oh seven seven double oh", "07700"),
        ("at ten one left", "At 10, one left."),
        ("six o'clock", "6:00"),
        ("six p m", "6:00 P.M."),
        ("nine oh one am", "09:01am"),
        ("seven thirty pm", "7.30 p.m."),
        ("OH TWO OF THEM", "Oh, 2 of them"),
        ("<unk> a {breath} cafe [noise]", "A café (laughs)"),
        ("the cat", "\x1b[32mthe\xa0cat\x1b[0m"),
        ("she said hello", "She said 'hello'"),
    ],
)
def test_normalize_text_equivalent_spellings_are_equal(text, equivalent_text):
    assert normalize_text(text) == normalize_text(equivalent_text)


@pytest.mark.parametrize(
    ("language", "reference", "hypothesis"),
    [
        ("en", "one pound", "one"),
        ("en", "1%", "$1"),
        ("en", "2.1", "2 1"),
        ("en", "oh dear", "zero dear"),
        ("en", "minus five dollars", "$5"),
        ("en", "5 mm", "5"),
        ("en", "six am", "6 pm"),
        ("en", "the point and the line", "the and the line"),
        ("en", "x < y but y > z", "x z"),
        ("de", "5 %", "5 €"),
        ("de", "schön", "schon"),
        ("tr", "s\u0131k", "sik"),
        ("hi", "दिन", "दान"),
        ("ja", "かき", "かぎ"),
    ],
)
def test_count_errors_different_speech_has_errors(language, reference, hypothesis):
    assert count_errors(reference, hypothesis, language).errors > 0


@pytest.mark.parametrize(
    ("language", "text", "equivalent_text"),
    [
        ("eng", "she is forty", "She's 40."),
        ("English", "forty", "40"),
        ("en_GB", "forty", "40"),
        ("ger", "[lacht] STRASSE dreiundzwanzig", "Straße 23"),
        ("de", "drei komma fünf", "3,5"),
        ("de", "zweitausend", "2.000"),
        ("fra", "vingt et un", "21"),
        ("tur", "ILIK İNCİR", "\u0131l\u0131k incir"),
        ("cmn", "這個問題", "这个问题"),
        (None, "看著書", "看着书"),
        ("ar", "كَتَبَ", "كتـب"),
        ("he", "שָׁלוֹם", "שלום"),
        ("ru", "ещё", "еще"),
    ],
)
def test_normalize_text_applies_language_rules(language, text, equivalent_text):
    assert normalize_text(text, language) == normalize_text(equivalent_text, language)


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(NUMERIC_TOKENS) | st.text(max_size=3)), st.booleans())
def test_normalize_text_any_text_returns_words_without_spaces(tokens, ignore_disfluencies):
    for language in ("en", "de", "zh", None):
        words = normalize_text(" ".join(tokens), language, ignore_disfluencies=ignore_disfluencies)
        assert list(words) == " ".join(words).split()


@pytest.mark.parametrize(("language", "expected_word_count"), [("en", 5000), ("de", 1)])
def test_normalize_text_very_long_numeral_returns_words(language, expected_word_count):
    assert len(normalize_text("7" * 5000, language)) == expected_word_count


@pytest.mark.parametrize(
    ("language", "disfluent_text", "fluent_text"),
    [
        ("en", "erm I I, uh, I went er home", "I went home"),
        ("en", "and then and then we wen- went", "and then we went"),
        ("en", "a b-b-ball &+fr from th the s shop", "a ball from the shop"),
        ("en", "it's it is two two cats", "it is 2 cats"),
        ("en", "five five five one in twenty twenty", "5551 in 2020"),
        ("en", "a well-known cat's supper", "a well known cat's supper"),
        ("de", "äh er er kommt um acht", "er kommt um acht"),
    ],
)
def test_normalize_text_ignore_disfluencies_equals_fluent_text(
    language, disfluent_text, fluent_text
):
    words = normalize_text(disfluent_text, language, ignore_disfluencies=True)
    assert words == normalize_text(fluent_text, language)


def test_normalize_text_other_language_keeps_combining_marks():
    assert normalize_text("हिन्दी भाषा।", "hi") == ("हिन्दी", "भाषा")
    assert normalize_text("Größe, schön!", "de") == ("grösse", "schön")


def test_contraction_pattern_matches_every_whisper_expansion():
    for pattern in _load_english_normalizer().replacers:
        assert CONTRACTION_PATTERN.search(pattern.replace(r"\b", ""))
