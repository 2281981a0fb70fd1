"""Trained linear classifiers: plain arrays that map a feature vector to probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import safetensors.numpy
from scipy.special import expit, softmax

from agerouter.speakers.features import FeatureExtractor, Features
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.decision import Probabilities

# Some openSMILE functionals have such long tails that one outlier could dominate all the others.
MAX_Z_SCORE = 3.0
# The prior of a child, relative to an adult of the same corpus. At 1, a sixth of young women are
# classified as children.
CHILD_PRIOR = 0.5


class AgeClassifier(NamedTuple):
    """An age classifier. A network's "features" are its probability of each class."""

    feature_extractor: FeatureExtractor
    predict_probabilities: Callable[[Features], Probabilities]


@dataclass(frozen=True)
class FeatureScaler:
    """Standardises features, and clips them to `MAX_Z_SCORE` standard deviations."""

    mean: Features
    scale: Features

    def __call__(self, features: Features) -> Features:
        return np.clip((features - self.mean) / self.scale, -MAX_Z_SCORE, MAX_Z_SCORE)


@dataclass(frozen=True)
class SvmClassifier:
    """A calibrated age classifier. The SVM and its calibration are linear, so form one matrix.

    Attributes:
        classes: The age group of each voice subclass, so a group may occur several times.
        scaler: The standardisation that precedes `weights`.
        weights: A matrix of shape (subclasses, features).
        bias: One value for each subclass.
    """

    classes: tuple[AgeGroup, ...]
    scaler: FeatureScaler
    weights: Features
    bias: Features

    def predict_probabilities(self, features: Features) -> Probabilities:
        """Return each age group's probability for one feature vector, summed over subclasses."""
        logits = self.weights.astype(np.float64) @ self.scaler(features) + self.bias
        subclass_probabilities = softmax(logits)
        subclass_groups = np.array(self.classes)
        return {
            group: min(1.0, float(subclass_probabilities[subclass_groups == group].sum()))
            for group in CLASSES
            if group in self.classes
        }

    def to_bytes(self) -> bytes:
        """Serialise the arrays as safetensors. The bundle's settings store `classes`."""
        arrays = {
            "mean": self.scaler.mean,
            "scale": self.scaler.scale,
            "weights": self.weights,
            "bias": self.bias,
        }
        return safetensors.numpy.save(
            {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        )

    @classmethod
    def from_bytes(cls, content: bytes, classes: tuple[AgeGroup, ...]) -> Self:
        """Load the `content` that `to_bytes` returned for a classifier with these `classes`."""
        arrays = safetensors.numpy.load(content)
        scaler = FeatureScaler(arrays["mean"], arrays["scale"])
        return cls(classes, scaler, arrays["weights"], arrays["bias"])


@dataclass(frozen=True)
class LogisticProbe:
    """A binary logistic regression on encoder features.

    The language classifier gives the probability that speech is English, and a speaker verifier
    the probability that it is by an enrolled speaker.
    """

    weights: Features
    bias: Features  # of shape (1,)

    def __call__(self, features: Features) -> float:
        return float(expit(self.weights.astype(np.float64) @ features + self.bias[0]))

    def to_bytes(self) -> bytes:
        """Serialise the arrays as safetensors."""
        return safetensors.numpy.save(
            {"weights": self.weights.astype(np.float32), "bias": self.bias.astype(np.float32)}
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Load the `content` that `to_bytes` returned."""
        return cls(**safetensors.numpy.load(content))


def get_top_class(probabilities: Probabilities) -> AgeGroup | None:
    """Return the most probable age group, or None if `probabilities` is empty."""
    return max(probabilities, key=probabilities.__getitem__, default=None)
