"""Joining the words of overlapping chunks, and assigning them to turns."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from word_factories import WORD_SECONDS, make_words

from agerouter.engines.sentences import join_words
from agerouter.pipeline.transcript import assemble_transcript
from agerouter.pipeline.words import group_words, label_words, splice_words, split_pending_words
from agerouter.types.decision import Decision
from agerouter.types.transcript import Turn

ADULT_TURN = Turn(0.0, 1.5, Decision("adult", {}, "baseline", ""))
CHILD_TURN = Turn(1.5, 60.0, Decision("child", {}, "child", ""))


def make_routed_words(text, start=0.0):
    return label_words(make_words(text, start), [CHILD_TURN], "child")


def get_text(routed_words):
    return join_words(routed.word for routed in routed_words)


@pytest.mark.parametrize(
    ("pending", "following", "expected"),
    [
        ("from the sidewalk.", "From the sidewalk, watching.", "from the sidewalk, watching."),
        ("sidewalk.", "Sidewalk, watching.", "sidewalk, watching."),
        ("one two", "Won too three.", "one two three."),
        ("one two.", "", "one two."),
        ("no no no.", "No no no no.", "no no no no."),
    ],
)
def test_splice_words_writes_the_overlap_once(pending, following, expected):
    spliced = splice_words(make_routed_words(pending), make_routed_words(following))
    assert get_text(spliced) == expected


@given(
    st.lists(st.sampled_from(["no", "we", "ran"]), min_size=2, max_size=20),
    st.data(),
    st.floats(-0.2, 0.2),
)
def test_splice_words_restores_any_text_from_overlapping_chunks(texts, data, jitter):
    first_end = data.draw(st.integers(1, len(texts)))
    second_start = data.draw(st.integers(0, first_end))
    overlap_start = second_start * WORD_SECONDS
    final, pending = split_pending_words(
        make_routed_words(" ".join(texts[:first_end])), overlap_start
    )
    following = make_routed_words(" ".join(texts[second_start:]), overlap_start + jitter)
    assert get_text([*final, *splice_words(pending, following)]).split() == texts


@pytest.mark.parametrize(
    ("text", "expected_texts"),
    [
        ("Who is it It is me.", ["Who is it.", "It is me."]),
        ("It had happened to him before.", ["It had happened", "to him before."]),
    ],
)
def test_group_words_labels_shared_chunk_by_turn(text, expected_texts):
    words = label_words(make_words(text), [ADULT_TURN, CHILD_TURN], "child")
    segments = assemble_transcript(list(group_words(words)), None, 0.0).segments
    assert [segment.text for segment in segments] == expected_texts
    assert [segment.group for segment in segments] == ["adult", "child"]
    assert [segment.route for segment in segments] == ["child", "child"]
    assert [segment.start for segment in segments] == [0.0, 1.5]
