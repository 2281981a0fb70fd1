"""Train a network on a subset of a recipe's data, and test it on that subset of the test set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agerouter.corpus import InputError, Utterance
from agerouter.errors import NoDataError
from agerouter.evaluation.reports.blocks import Notes
from agerouter.runtime.backend import select_backend
from agerouter.speakers.features import Features
from agerouter.speakers.metrics import ClassReport
from agerouter.speakers.neural.classes import SpeakerClass, score_class_probabilities
from agerouter.speakers.neural.config import ClassifierTrainingConfig, NetworkName
from agerouter.training.classifier_augmentation import UNAUGMENTED, cache_augmented_speech
from agerouter.training.corpora import Splits
from agerouter.training.networks import NeuralTrainingResult, train_neural_classifier
from agerouter.training.recipe import Recipe


@dataclass(frozen=True)
class NetworkTrial:
    """A trained network and its output on the test set.

    Attributes:
        training_result: The network, its label scheme and its training data.
        test_probabilities: The class probabilities of each test clip; None if it has no speech.
    """

    training_result: NeuralTrainingResult
    test_probabilities: Mapping[Utterance, Features | None]

    @property
    def classes(self) -> list[SpeakerClass]:
        return list(self.training_result.classifier.classes)

    def score_test_set(self, **labels: str) -> ClassReport:
        """Score the test clips whose fields equal `labels`, such as corpus="commonvoice"."""
        clips = [clip for clip in self.test_probabilities if labels.items() <= vars(clip).items()]
        true_classes = map(self.training_result.label_scheme, clips)
        probabilities = map(self.test_probabilities.get, clips)
        return score_class_probabilities(self.classes, true_classes, probabilities)


@dataclass(frozen=True)
class Study:
    """The data and settings on which a study trains its networks.

    Attributes:
        recipe: Has each network's settings.
        splits: The train, dev and test sets.
        device: "auto", "cpu", "cuda" or "cuda:N".
        problems: Receives an error for each clip that cannot be read.
    """

    recipe: Recipe
    splits: Splits
    device: str
    problems: list[InputError]

    def filter_clips(self, predicate: Callable[[Utterance], object]) -> "Study":
        """Return a study on only the clips for which `predicate` is true."""
        splits = {name: list(filter(predicate, clips)) for name, clips in self.splits.items()}
        return replace(self, splits=splits)

    def build_training_config(
        self, network: NetworkName, published_settings: Mapping[str, Any], **overrides: Any
    ) -> ClassifierTrainingConfig:
        """Return the recipe's settings for `network`, with `overrides`.

        If the recipe sets `full_settings`, the paper's `published_settings` override both, and
        augmentation is disabled.
        """
        if self.recipe.full_settings:
            overrides |= {"augment": False, **published_settings}
        return self.recipe.build_training_config(network, **overrides)

    def run_trial(
        self, network: NetworkName, published_settings: Mapping[str, Any], **overrides: Any
    ) -> NetworkTrial:
        """Train a network, and classify the test set with it.

        Args:
            network: The architecture.
            published_settings: The paper's training settings; see `build_training_config`.
            **overrides: Settings that replace the recipe's.

        Returns:
            The network, and its probabilities for each labelled test clip.

        Raises:
            NoDataError: If no test clip has speech and the labels that the network predicts.
        """
        config = self.build_training_config(network, published_settings, **overrides)
        training_result = train_neural_classifier(
            config,
            self.splits["train"],
            self.splits["dev"],
            self.recipe.age_limits,
            select_backend(self.device).device,
            self.problems,
        )
        test_clips = list(filter(training_result.label_scheme, self.splits["test"]))
        cached_speech = cache_augmented_speech(test_clips, [UNAUGMENTED], self.problems)
        if not cached_speech:
            raise NoDataError(
                f"no test clip has the labels for the target {config.target!r}; add such clips"
            )
        predictions = training_result.classifier.predict_probabilities(
            speech.load_samples() for speech in cached_speech
        )
        test_probabilities: dict[Utterance, Features | None] = dict.fromkeys(test_clips)
        for speech, probabilities in zip(cached_speech, predictions, strict=True):
            test_probabilities[speech.clip] = probabilities
        return NetworkTrial(training_result, test_probabilities)


def build_data_notes(differences: Sequence[str], trial: NetworkTrial) -> Notes:
    """Return the `differences` from a paper's data, followed by the size of the data of `trial`."""
    train_clips = trial.training_result.train_clips
    test_clips = list(trial.test_probabilities)
    speaker_count = len({clip.speaker_key for clip in test_clips})
    description = (
        f"Ours has {len(train_clips)} training clips from {format_corpus_names(train_clips)}, and "
        f"{len(test_clips)} test clips of {speaker_count} other speakers from "
        f"{format_corpus_names(test_clips)}. A test clip without speech counts as a miss."
    )
    return Notes("How the data differ", [*differences, description])


def compute_majority_accuracy(report: ClassReport) -> float:
    """Return the accuracy, in per cent, of always predicting the largest class of `report`."""
    class_sizes = [score.clips for score in report.classes.values()]
    return 100 * max(class_sizes) / sum(class_sizes)


def format_corpus_names(clips: Sequence[Utterance]) -> str:
    """Return the corpora of `clips`, sorted and separated by commas."""
    return ", ".join(sorted({clip.corpus for clip in clips}))
