"""Calibration of a classifier's scores on speakers that it was not trained on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from agerouter.speakers.classifier import CHILD_PRIOR
from agerouter.training.classifier_dataset import (
    FeatureDataset,
    compute_sample_weights,
    get_voice_subclasses,
)
from agerouter.types.age import AgeGroup

CALIBRATION_L2_PENALTY = 20.0  # strong, because the rarer subclasses have few speakers
MAX_LOGIT_SCALE = 5.0

type Float64Array = NDArray[np.float64]


class ScoreCalibration(NamedTuple):
    """An affine map from an SVM's pairwise scores to the logit of each voice subclass."""

    groups: tuple[AgeGroup, ...]  # the age group of each subclass
    slopes: Float64Array  # of shape (subclasses, scores)
    intercepts: Float64Array


def calibrate_scores(scores: Float64Array, dataset: FeatureDataset) -> ScoreCalibration:
    """Fit a logistic regression on `scores`, which has a row for each row of `dataset`."""
    row_subclasses = get_voice_subclasses(dataset)
    sample_weights = compute_sample_weights(dataset.clips, dataset.augmentations)
    subclasses = sorted(set(row_subclasses))
    labels = [subclasses.index(subclass) for subclass in row_subclasses]
    # A small C gives tiny scores, which the penalty would prevent the regression from scaling up.
    scaler = StandardScaler().fit(scores)
    regression = LogisticRegression(alpha=CALIBRATION_L2_PENALTY, max_iter=1000)
    regression.fit(scaler.transform(scores), labels, sample_weights)
    slopes = regression.coef_ / scaler.scale_
    intercepts = regression.intercept_ - slopes @ scaler.mean_
    if len(slopes) == 1:  # a binary regression has only the second subclass's logit
        slopes = np.pad(slopes, ((1, 0), (0, 0)))
        intercepts = np.pad(intercepts, (1, 0))
    # The penalty stabilises the boundaries, but leaves the probabilities underconfident.
    scale = fit_logit_scale(scores @ slopes.T + intercepts, labels, sample_weights)
    groups = tuple(group for group, _ in subclasses)
    priors = [CHILD_PRIOR if group == AgeGroup.CHILD else 1 for group in groups]
    return ScoreCalibration(groups, scale * slopes, scale * intercepts + np.log(priors))


def fit_logit_scale(
    logits: Float64Array, labels: list[int], sample_weights: Float64Array, min_scale: float = 1
) -> float:
    """Return the factor on `logits` that maximises the weighted likelihood of `labels`.

    It is an inverse temperature between `min_scale` and MAX_LOGIT_SCALE.
    """

    def compute_loss(scale: float) -> float:
        log_probabilities = log_softmax(scale * logits, axis=1)
        return -sample_weights @ log_probabilities[np.arange(len(labels)), labels]

    return minimize_scalar(compute_loss, bounds=(min_scale, MAX_LOGIT_SCALE)).x
