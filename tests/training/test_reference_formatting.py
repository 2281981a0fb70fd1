import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.scoring import normalize_text
from agerouter.training.reference_formatting import TimedWord, format_references
from agerouter.types.span import Span

REFERENCE_WORDS = st.lists(
    st.sampled_from(["the", "dog", "ran", "to", "China", "I", "it's"]), max_size=9
)
PUNCTUATED_WORDS = st.lists(
    st.sampled_from(["The", "dog", "dog,", "ran.", "cat?", "China", "I"]), max_size=9
)


def make_timed_words(texts):
    """Return words of one second each, so that a word's start is its index."""
    return [TimedWord(text, Span(index, index + 1)) for index, text in enumerate(texts)]


def format_texts(*pairs):
    """Return the training text for each pair of a reference and a hypothesis."""
    references = [reference for reference, _ in pairs]
    hypotheses = [make_timed_words(hypothesis.split()) for _, hypothesis in pairs]
    targets = format_references(references, hypotheses, ["en"] * len(pairs))
    return [" ".join(word.text for word in words) for words in targets]


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("THEN I WENT TO CHINA", "Then I want to China.", "Then I went to China."),
        ("i'm at the table", "I'm at a table?", "I'm at the table?"),
        ("HE IS NINE", "He is 9.", "He is 9."),
        ("ASK MARK", "Ask more.", "Ask mark."),
        ("Is it McKay's, or not?", "is it Mackay's or not", "Is it McKay's, or not?"),
        (None, "Anything at all.", "Anything at all."),
    ],
)
def test_format_references_corrects_only_the_wrong_words(reference, hypothesis, expected):
    assert format_texts((reference, hypothesis)) == [expected]


def test_format_references_misrecognized_word_uses_spelling_from_other_clips():
    texts = format_texts(
        ("TO CHINA", "To China."), ("IN CHINA", "In China."), ("SEE CHINA", "See diner.")
    )
    assert texts[-1] == "See China."


def test_format_references_repeated_similar_name_keeps_model_spelling():
    assert format_texts(*[("SEE LYNDA", "See Linda.")] * 3) == ["See Linda."] * 3


@given(REFERENCE_WORDS, PUNCTUATED_WORDS, st.sampled_from([str.upper, str.lower, str]))
def test_format_references_keeps_reference_words_and_times_only_matches(
    reference_words, hypothesis_words, change_case
):
    reference = change_case(" ".join(reference_words))
    [words] = format_references([reference], [make_timed_words(hypothesis_words)], ["en"])
    text = " ".join(word.text for word in words)
    assert normalize_text(text, "en") == normalize_text(reference, "en")
    timed_words = [word for word in words if word.span]
    spans = [word.span for word in timed_words]
    assert spans == sorted(set(spans))
    for word in timed_words:
        hypothesis_word = hypothesis_words[word.span.start]
        assert normalize_text(word.text, "en") == normalize_text(hypothesis_word, "en")


@given(PUNCTUATED_WORDS)
def test_format_references_correct_hypothesis_keeps_punctuation_and_times(hypothesis_words):
    reference = " ".join(word.strip(",.?") for word in hypothesis_words).upper()
    [words] = format_references([reference], [make_timed_words(hypothesis_words)], ["en"])
    expected = make_timed_words(map(str.lower, hypothesis_words))
    assert [(word.text.lower(), word.span) for word in words] == expected
