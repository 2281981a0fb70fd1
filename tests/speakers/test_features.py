"""The feature extractors of the SVM classifiers."""

from dataclasses import replace

import numpy as np
import pytest

from agerouter.speakers.features import create_encoder_extractor, create_opensmile_extractor


@pytest.mark.parametrize(
    ("classifier", "feature_count"), [("opensmile", 6373), ("egemaps", 88), ("encoder", 1536)]
)
def test_feature_extractor_ignores_gain_and_reads_the_cache(
    tiny_engine, sample_audio, classifier, feature_count
):
    if classifier == "encoder":
        extractor = create_encoder_extractor(tiny_engine, (1, 4))
    else:
        extractor = create_opensmile_extractor(classifier)
    [features] = extractor.extract_cached_features([sample_audio])
    assert features.shape == (feature_count,)
    np.testing.assert_array_equal(extractor.extract_features([sample_audio / 8]), [features])
    cache_reader = replace(extractor, extract_chunks=lambda _: [])
    np.testing.assert_array_equal(cache_reader.extract_cached_features([sample_audio]), [features])
