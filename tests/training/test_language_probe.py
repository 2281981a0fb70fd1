from dataclasses import replace

import pytest
from audio_factories import needs_corpora

from agerouter.corpus import read_manifest
from agerouter.corpus.splits import sample_evenly
from agerouter.speakers.features import create_encoder_extractor
from agerouter.training import language_probe
from agerouter.training.language_probe import train_language_probe


@pytest.fixture
def extractor(tiny_engine):
    return create_encoder_extractor(tiny_engine, tiny_engine.feature_layers)


def test_train_language_probe_with_one_language_returns_none(extractor, manifests):
    train = read_manifest(manifests.train).utterances
    dev = read_manifest(manifests.dev).utterances
    train[0] = replace(train[0], language="de")
    assert train_language_probe(extractor, train, dev, []) is None


@needs_corpora
@pytest.mark.slow
def test_train_language_probe_separates_english_on_dev(extractor, splits, monkeypatch):
    def sample_clips(split, count):
        clips = [clip for clip in splits[split] if clip.corpus == "commonvoice"]
        english = [clip for clip in clips if clip.language == "en"]
        other = [clip for clip in clips if clip.language != "en"]
        return sample_evenly(english, count) + sample_evenly(other, count)

    monkeypatch.setattr(language_probe, "PROBE_AUGMENTATIONS", ["plain"])
    _, percentages = train_language_probe(
        extractor, sample_clips("train", 50), sample_clips("dev", 25), []
    )
    assert percentages["english"] > percentages["other"] + 25
