import pytest
from word_factories import make_words

from agerouter.engines.sentences import (
    add_final_mark,
    build_hypothesis,
    capitalize_sentences,
    capitalize_text,
    decapitalize_text,
    join_words,
    omits_repeat,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" our dog", " Our dog"),
        ("¿qué?", "¿Qué?"),
        ("iPad", "iPad"),
        ("3 dogs", "3 dogs"),
        ("", ""),
    ],
)
def test_capitalize_text_changes_only_a_lower_case_first_word(text, expected):
    assert capitalize_text(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("Field Hockey", "field Hockey"), ("I do", "I do"), ("BBC", "BBC")]
)
def test_decapitalize_text_keeps_first_person_and_acronyms(text, expected):
    assert decapitalize_text(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a dog", "a dog."),
        ("a dog,", "a dog."),
        ("a dog?", "a dog?"),
        ("it is 5", "it is 5."),
        ("你好", "你好。"),
        ("สวัสด", "สวัสด"),
        ("", ""),
    ],
)
def test_add_final_mark_follows_the_script(text, expected):
    assert add_final_mark(text) == expected


@pytest.mark.parametrize(
    ("language", "expected"), [("en", "So I ran. Mr. li ran."), ("it", "So i ran. Mr. li ran.")]
)
def test_capitalize_sentences_treats_i_by_language(language, expected):
    words = make_words("so i ran. Mr. li ran.")
    assert join_words(capitalize_sentences(words, language)) == expected


def test_build_hypothesis_makes_a_segment_with_its_tokens_for_each_sentence():
    segments = build_hypothesis(make_words("Dr. Li ran. Why?")).segments
    assert [segment.text for segment in segments] == ["Dr. Li ran.", "Why?"]
    assert [segment.tokens for segment in segments] == [(0, 1, 2), (3,)]


@pytest.mark.parametrize(
    ("text", "revised_text", "expected"),
    [
        ("This, this is red.", "This is red.", True),
        ("Five five five.", "Five five.", True),
        ("I I like two.", "I I like to.", False),
        ("I like it.", "I like like it.", False),
        ("", "Yes.", False),
    ],
)
def test_omits_repeat_ignores_case_and_marks(text, revised_text, expected):
    assert omits_repeat(make_words(text), make_words(revised_text)) == expected
