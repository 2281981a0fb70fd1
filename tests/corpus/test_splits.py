"""Speaker-disjoint splits and even samples."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.corpus import Utterance
from agerouter.corpus.splits import require_disjoint, sample_evenly, split_speakers
from agerouter.errors import ManifestError


def make_utterance(name, speaker, **fields):
    return Utterance(str(name), Path(f"{name}.wav"), speaker=speaker, **fields)


@pytest.mark.parametrize(
    ("dev_utterance", "message"),
    [
        (make_utterance("b", "ann", corpus="dev"), "share 1 speaker.*'ann'"),
        (make_utterance("a", "bob"), "a.wav is in both"),
        (make_utterance("b", None), "has no speaker"),
    ],
)
def test_require_disjoint_possible_speaker_overlap_raises(dev_utterance, message):
    with pytest.raises(ManifestError, match=message):
        require_disjoint([make_utterance("a", "ann", corpus="train")], [dev_utterance])


@given(st.integers(1, 40), st.integers(1, 40))
def test_split_speakers_any_order_keeps_proportions_in_each_group(child_count, adult_count):
    utterances = [make_utterance(index, f"c{index}", group="child") for index in range(child_count)]
    utterances += [
        make_utterance(index, f"a{index}", group="adult") for index in range(adult_count)
    ]
    proportions = {"train": 0.7, "dev": 0.3}
    splits = split_speakers(utterances, proportions)
    assert splits == split_speakers(utterances[::-1], proportions)
    dev_counts = Counter(speaker[0] for speaker, split in splits.items() if split == "dev")
    assert dev_counts["c"] == pytest.approx(0.3 * child_count, abs=1)
    assert dev_counts["a"] == pytest.approx(0.3 * adult_count, abs=1)


def test_sample_evenly_frequent_speaker_does_not_dominate():
    utterances = [make_utterance(index, "frequent") for index in range(50)]
    utterances += [make_utterance(index, "rare") for index in (50, 51)]
    sample = sample_evenly(utterances, 5)
    assert Counter(utterance.speaker for utterance in sample) == {"frequent": 3, "rare": 2}
