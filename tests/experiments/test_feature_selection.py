import numpy as np
import pytest

from agerouter.experiments.studies.feature_selection import (
    compute_symmetric_uncertainty,
    discretize_feature,
    select_features,
)

CLASS_CODES = np.repeat([0, 1, 2], 30)


def test_select_features_redundant_and_noise_columns_are_excluded():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=600)
    first_signal = (labels == 0) + 0.3 * rng.standard_normal(600)
    second_signal = (labels == 1) + 0.3 * rng.standard_normal(600)
    noise = rng.random((600, 20))
    features = np.column_stack([noise, first_signal, 2 * first_signal, second_signal, np.ones(600)])
    assert select_features(features, labels) == [20, 22]


def test_discretize_feature_separable_classes_get_one_bin_each():
    assert discretize_feature(np.arange(90.0), CLASS_CODES).tolist() == CLASS_CODES.tolist()


def test_discretize_feature_uninformative_values_get_one_bin():
    assert not discretize_feature(np.arange(90.0) % 30, CLASS_CODES).any()


def test_compute_symmetric_uncertainty_equivalent_is_one_and_independent_is_zero():
    codes = np.array([[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]])
    assert compute_symmetric_uncertainty(codes, codes[0]) == pytest.approx([1, 1, 0])
