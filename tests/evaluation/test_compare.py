"""The comparison of systems, on results that can be computed by hand."""

from pathlib import Path

import pytest

from agerouter.corpus import Utterance
from agerouter.evaluation.report_writer import write_results
from agerouter.evaluation.results import Results, WerScore
from agerouter.evaluation.utterances import ScoredUtterance

REFERENCE = "a b c d e"
SYSTEMS = ("baseline", "oracle", "svm", "pooled")


def make_utterance(group, *hypotheses, route="child", **labels):
    """Score `hypotheses`, which are in the order of SYSTEMS. `route` is the classifier's."""
    clip = Utterance(hypotheses[0], Path(), REFERENCE, group=group, **labels)
    texts = dict(zip(SYSTEMS, hypotheses, strict=False))
    routes = {"oracle": "child", "svm": route}
    utterance = ScoredUtterance.from_hypotheses(clip, "en", texts, routes)
    utterance.decisions = {"svm": {}}
    return utterance


def test_write_results_matches_hand_computed_values(tmp_path):
    utterances = [
        make_utterance("child", "x y c d", REFERENCE, REFERENCE, age=7),
        make_utterance("child", "a b c d e f", REFERENCE, "a b c d e f", route="general", age=12),
        make_utterance(None, REFERENCE, REFERENCE, "a b c d x"),
    ]
    results = write_results(Results(), utterances, tmp_path)

    child = results.groups["child"]
    assert child.baseline == WerScore(wer=40, substitutions=2, deletions=1, insertions=1)
    assert child.oracle.wer == 0
    assert child.automatic["svm"].wer == 10
    assert child.automatic["svm"].change == -30
    assert child.automatic["svm"].oracle_gain_kept == 75
    assert results.groups["elderly"] is None
    assert results.groups["all"].words == 15

    age_bands = results.breakdowns["age"]
    wer_by_band = {band: scores["child"].baseline.wer for band, scores in age_bands.items()}
    assert wer_by_band == {"6 to 7": 60, "10 to 12": 20}

    [cost] = results.misrouting
    assert cost.due == "child"
    assert cost.taken == "baseline"
    assert cost.extra_errors == 1
    assert cost.points == 10
    assert "too few speakers" in str(results)


def test_write_results_reports_insignificant_changes_and_confounds(tmp_path):
    child_hypotheses = ("a", REFERENCE, REFERENCE, "a b")
    utterances = [
        make_utterance("child", *child_hypotheses, speaker=str(index), corpus="x")
        for index in range(12)
    ]
    variants = ["a b c d x", REFERENCE, REFERENCE]
    for index in range(12):
        hypotheses = (variants[index % 3], REFERENCE, variants[(index + 1) % 3], REFERENCE)
        utterances.append(make_utterance("elderly", *hypotheses, speaker=str(index), corpus="y"))
    results = write_results(Results(), utterances, tmp_path)

    child = results.groups["child"]
    assert child.automatic["svm"].p_value < 0.01
    assert child.contrasts["svm - pooled"].change_interval == pytest.approx((-60, -60))
    assert results.groups["elderly"].automatic["svm"].p_value > 0.5
    assert "no clear difference" in str(results)
    assert "confounded: no corpus has both child and elderly" in str(results)


def test_write_results_counts_words_for_an_empty_reference_as_insertions(tmp_path):
    clips = [Utterance("u", Path(), "a cat", group="child"), Utterance("v", Path(), "")]
    utterances = [
        ScoredUtterance.from_hypotheses(clip, "en", {"baseline": "a cat"}, {}) for clip in clips
    ]
    results = write_results(Results(), utterances, tmp_path)
    assert results.groups["all"].baseline.wer == 100
    assert "inserted 2" in str(results)


def test_speaker_key_without_speaker_is_shared_by_slices_of_one_channel():
    ids = ("a.wav@1.00", "a.wav@7.50", "a.wav@1.00#1", "b.wav@1.00")
    keys = [ScoredUtterance(clip_id, "calls", None, None, "").speaker_key for clip_id in ids]
    assert keys == ["calls/a.wav", "calls/a.wav", "calls/a.wav#1", "calls/b.wav"]
