"""The training of one classifier network: seeded, resumable, and selecting the best dev epoch."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from agerouter.cache import (
    delete_cached,
    get_cache_directory,
    read_cached,
    require_cached,
    write_cached,
)
from agerouter.runtime.backend import Backend
from agerouter.speakers.metrics import score_classes
from agerouter.speakers.neural.classes import LabelScheme, SpeakerClass
from agerouter.speakers.neural.classifier import ClassifierNetwork, serialize_module
from agerouter.speakers.neural.config import ClassifierTrainingConfig, TrainingHistory
from agerouter.speakers.neural.spectral import SPECTRAL_FEATURES, extract_window
from agerouter.storage import compute_digest
from agerouter.training.calibration import fit_logit_scale
from agerouter.training.classifier_augmentation import UNAUGMENTED, CachedSpeech
from agerouter.training.classifier_dataset import compute_sample_weights
from agerouter.training.trainer import Trainer

log = logging.getLogger(__name__)

CACHE_VERSION = 2  # increment it with any change to a network, its training or its checkpoint
STANDARDIZATION_WINDOW_COUNT = 512
MAX_SAMPLE_WEIGHT = 8.0  # times the mean; otherwise a class with one speaker would be memorised
LABEL_SMOOTHING = 0.05
MIN_STEPS_PER_EPOCH = 4
MIN_LOGIT_SCALE = 0.2  # below 1, because a trained network is overconfident on unseen speakers


@dataclass(frozen=True)
class LabelledSpeech:
    """The train or dev set of one network.

    Attributes:
        entries: The cached speech.
        labels: Each entry's index among the network's classes.
        weights: Each entry's sampling probability.
    """

    entries: list[CachedSpeech]
    labels: Tensor
    weights: np.ndarray

    @classmethod
    def from_entries(
        cls, entries: Sequence[CachedSpeech], scheme: LabelScheme, classes: Sequence[SpeakerClass]
    ) -> Self:
        """Label `entries` by `scheme`, and drop those whose class is not in `classes`."""
        class_indices = {speaker_class: index for index, speaker_class in enumerate(classes)}
        selected_entries = []
        labels = []
        for entry in entries:
            speaker_class = scheme(entry.clip)
            if speaker_class in class_indices:
                selected_entries.append(entry)
                labels.append(class_indices[speaker_class])
        weights = compute_sample_weights(
            [entry.clip for entry in selected_entries],
            [entry.augmentation for entry in selected_entries],
            labels,
        ).clip(0, MAX_SAMPLE_WEIGHT)
        return cls(selected_entries, torch.tensor(labels), weights / weights.sum())

    def compute_digest(self) -> str:
        """Return a hash of the audio, labels and weights, for cache keys."""
        filenames = [entry.path.name for entry in self.entries]
        return compute_digest(filenames, self.labels.tolist(), self.weights.tolist())


def fit_network(
    config: ClassifierTrainingConfig,
    train: LabelledSpeech,
    dev: LabelledSpeech,
    class_count: int,
    backend: Backend,
) -> tuple[ClassifierNetwork, TrainingHistory]:
    """Train one network. An interrupted run resumes, and a finished one is read from the cache.

    Args:
        config: The architecture and the hyperparameters.
        train: The speech to train on.
        dev: The speech that selects the epoch and calibrates the logits.
        class_count: The number of outputs.
        backend: The device to train on, and to return the network on.

    Returns:
        The network in evaluation mode, and its history.
    """
    settings = (config.model_dump(), class_count, backend.name, str(backend.float_dtype))
    run_key = compute_digest(CACHE_VERSION, settings, train.compute_digest(), dev.compute_digest())
    run_directory = get_cache_directory(f"networks/{run_key[:24]}")
    weights_path = run_directory / "weights"
    history_path = run_directory / "history"
    checkpoint_path = run_directory / "checkpoint.pt"
    if not (read_cached(history_path) and read_cached(weights_path)):
        # Initialisation and dropout use torch's global generator, whose state is the caller's.
        with backend.fork_rng():
            run = _NetworkTrainingRun(config, train, dev, class_count, backend)
            network, history = run.train_epochs(checkpoint_path)
        write_cached(weights_path, serialize_module(network))
        write_cached(history_path, history.model_dump_json().encode())
        delete_cached(checkpoint_path)
    state_dict = safetensors.torch.load(require_cached(weights_path))
    network = ClassifierNetwork.from_state_dict(config, state_dict, class_count)
    history = TrainingHistory.model_validate_json(require_cached(history_path))
    return network.to(backend.device), history


class _NetworkTrainingRun:
    def __init__(
        self,
        config: ClassifierTrainingConfig,
        train: LabelledSpeech,
        dev: LabelledSpeech,
        class_count: int,
        backend: Backend,
    ) -> None:
        self._config = config
        self._train = train
        self._dev = dev
        self._backend = backend
        self._feature = SPECTRAL_FEATURES[config.features]
        self._cumulative_weights = train.weights.cumsum()
        rng = np.random.default_rng(config.seed)
        windows, _ = self._sample_batch(rng, STANDARDIZATION_WINDOW_COUNT)
        torch.manual_seed(config.seed)
        network = ClassifierNetwork.from_windows(config, windows, class_count)
        self._network = network.to(backend.device)

    def train_epochs(self, checkpoint_path: Path) -> tuple[ClassifierNetwork, TrainingHistory]:
        """Train the remaining epochs, and return the best epoch's network, calibrated."""
        config = self._config
        network = self._network
        steps_per_epoch = self._count_steps_per_epoch()
        trainer = Trainer(
            [*network.parameters(), *network.buffers()],
            torch.optim.Adam(network.parameters(), config.learning_rate, fused=True),
            checkpoint_path,
            step_count=steps_per_epoch * config.epochs,
            seed=config.seed,
            dtype=self._backend.float_dtype,
        )
        state = trainer.extra_state
        step_losses = state.setdefault("step_losses", [])
        dev_uars = state.setdefault("dev_uars", [])
        dev_labels = self._dev.labels.tolist()
        for epoch in range(len(dev_uars) + 1, config.epochs + 1):
            description = f"{config.classifier_name}, epoch {epoch} of {config.epochs}"
            network.train()
            last_step = epoch * steps_per_epoch
            for loss in trainer.train_until(self._compute_losses, last_step, description):
                step_losses.append(loss)  # singly, because a checkpoint may follow any step
            dev_logits = self._predict_dev()
            uar = score_classes(dev_labels, dev_logits.argmax(dim=1).tolist()).uar
            dev_uars.append(uar)
            epoch_loss = fmean(step_losses[-steps_per_epoch:])
            log.info("%s: loss %.3f, dev UAR %.1f", description, epoch_loss, uar)
            if uar == max(dev_uars):
                state["best_epoch"] = epoch
                state["best_weights"] = serialize_module(network)
                state["best_dev_logits"] = dev_logits
            trainer.save_checkpoint()

        network.load_state_dict(safetensors.torch.load(state["best_weights"]))
        best_logits = state["best_dev_logits"].double().numpy()
        scale = fit_logit_scale(best_logits, dev_labels, self._dev.weights, MIN_LOGIT_SCALE)
        network.sharpening.fill_(scale)
        epoch_losses = np.reshape(step_losses, (-1, steps_per_epoch)).mean(axis=1).tolist()
        history = TrainingHistory(epoch=state["best_epoch"], losses=epoch_losses, dev_uars=dev_uars)
        return network, history

    def _count_steps_per_epoch(self) -> int:
        """Return the number of batches whose windows would cover the unaugmented speech once."""
        window_count = sum(
            len(self._feature.compute_window_starts(entry.sample_count))
            for entry in self._train.entries
            if entry.augmentation == UNAUGMENTED
        )
        return max(MIN_STEPS_PER_EPOCH, math.ceil(window_count / self._config.batch_size))

    def _predict_dev(self) -> Tensor:
        signals = (entry.load_samples() for entry in self._dev.entries)
        return self._network.eval().predict_log_probabilities(signals, mixed_precision=True)

    def _compute_losses(self, _step: int, rng: np.random.Generator) -> Iterator[Tensor]:
        windows, labels = self._sample_batch(rng, self._config.batch_size)
        torch.manual_seed(int(rng.integers(2**63)))
        logits = self._network(windows, mixed_precision=True)
        labels = labels.to(self._backend.device)
        yield cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)

    def _sample_batch(self, rng: np.random.Generator, batch_size: int) -> tuple[Tensor, Tensor]:
        """Sample entries by their weights, and return a random window of each, with its label."""
        indices = np.searchsorted(self._cumulative_weights[:-1], rng.random(batch_size))
        windows = []
        for index in indices:
            speech = self._train.entries[index].load_samples()
            last_start = max(0, len(speech) - self._feature.window_samples)
            start = int(rng.integers(last_start + 1))
            windows.append(extract_window(speech, start, self._feature))
        return torch.stack(windows), self._train.labels[indices]
