"""Classification metrics, against hand-computed values and scikit-learn."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from agerouter.corpus import Utterance
from agerouter.speakers.metrics import score_classes, score_classifier
from agerouter.types.age import CLASSES

CHILD, ADULT, ELDERLY = CLASSES


def test_score_classifier_matches_hand_computed_values():
    child = Utterance("child", Path(), group=CHILD, corpus="one")
    teenager = Utterance("teenager", Path(), group="teen", corpus="one")
    woman = Utterance("woman", Path(), group=ADULT, corpus="two", sex="female")
    predictions = [(child, CHILD)] * 3
    predictions += [(child, None), (teenager, CHILD), (woman, ADULT), (woman, CHILD)]
    report = score_classifier(predictions)
    assert report.recall == {CHILD: 75, ADULT: 50, ELDERLY: None}
    assert report.uar == 62.5
    assert report.women_taken_for_children == 50
    assert report.confusion[CHILD] == {"child": 3, "adult": 0, "elderly": 0, "no speech": 1}
    assert report.corpora["two"].uar is None


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_score_classes_matches_scikit_learn(pairs):
    labels, predictions = zip(*pairs, strict=True)
    scores = score_classes(labels, predictions).classes
    precisions, recalls, f1_scores, clip_counts = precision_recall_fscore_support(
        labels, predictions, labels=list(scores), average=None, zero_division=0
    )
    assert [score.precision or 0 for score in scores.values()] == pytest.approx(100 * precisions)
    assert [score.recall for score in scores.values()] == pytest.approx(100 * recalls)
    assert [score.f1 for score in scores.values()] == pytest.approx(100 * f1_scores)
    assert [score.clips for score in scores.values()] == clip_counts.tolist()
