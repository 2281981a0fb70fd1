"""A trained neural classifier, which maps speech to the probability of each class."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.torch
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from agerouter.runtime.backend import get_backend
from agerouter.speakers.classifier import CHILD_PRIOR
from agerouter.speakers.features import Features
from agerouter.speakers.neural.classes import SEXES, SpeakerClass
from agerouter.speakers.neural.config import ClassifierTrainingConfig
from agerouter.speakers.neural.networks import ARCHITECTURES
from agerouter.speakers.neural.spectral import FRAMES_PER_WINDOW, SPECTRAL_FEATURES, extract_windows
from agerouter.types.age import AgeGroup
from agerouter.types.span import Samples

PCA_VARIANCE_RATIO = 0.95
SIGNALS_PER_BATCH = 16
# The stored names of a classifier's networks, in addition to SEXES.
SINGLE_NETWORK = "everyone"
SEX_NETWORK = "picker"


class ClassifierNetwork(nn.Module):
    """Feature extraction, standardisation and one architecture, from windows of audio to logits.

    The attributes' names are keys of the stored weights.

    Attributes:
        mean: The mean of each row of the feature maps.
        projection: A matrix that scales the rows, and with PCA selects their principal components.
        sharpening: The factor on the logits (the inverse temperature), calibrated on the dev set.
    """

    mean: Tensor
    projection: Tensor
    sharpening: Tensor

    def __init__(
        self, config: ClassifierTrainingConfig, mean: Tensor, projection: Tensor, class_count: int
    ) -> None:
        super().__init__()
        self.feature = SPECTRAL_FEATURES[config.features]
        self.body = ARCHITECTURES[config.network](len(projection), FRAMES_PER_WINDOW, class_count)
        self.body.to(memory_format=torch.channels_last)
        self.register_buffer("mean", mean)
        self.register_buffer("projection", projection)
        self.register_buffer("sharpening", torch.ones(()))

    @classmethod
    def from_windows(
        cls, config: ClassifierTrainingConfig, windows: Tensor, class_count: int
    ) -> Self:
        """Create an untrained network whose standardisation and PCA are fitted on `windows`."""
        frames = SPECTRAL_FEATURES[config.features](windows).mT.flatten(0, 1).double().numpy()
        scaler = StandardScaler().fit(frames)
        projection = np.diag(1 / scaler.scale_)
        if config.pca:
            pca = PCA(PCA_VARIANCE_RATIO).fit(scaler.transform(frames))
            projection = pca.components_ @ projection
        return cls(
            config,
            torch.tensor(scaler.mean_, dtype=torch.float32),
            torch.tensor(projection, dtype=torch.float32),
            class_count,
        )

    @classmethod
    def from_state_dict(
        cls, config: ClassifierTrainingConfig, state_dict: dict[str, Tensor], class_count: int
    ) -> Self:
        """Load a trained network from `state_dict` onto the CPU, in evaluation mode."""
        with torch.device("meta"):
            network = cls(config, state_dict["mean"], state_dict["projection"], class_count)
        network.to_empty(device="cpu").load_state_dict(state_dict)
        return network.eval()

    def compute_feature_maps(self, windows: Tensor) -> Tensor:
        """Return the standardised and projected feature maps of `windows`."""
        return self.projection @ (self.feature(windows.to(self.mean)) - self.mean[:, None])

    def forward(self, windows: Tensor, *, mixed_precision: bool = False) -> Tensor:
        """Return the logits of `windows`. `mixed_precision` allows the backend's 16-bit type."""
        feature_maps = self.compute_feature_maps(windows)
        backend = get_backend(self.mean.device)
        dtype = backend.float_dtype
        use_autocast = mixed_precision and dtype != torch.float32
        with torch.autocast(backend.name, dtype, enabled=use_autocast):
            return self.sharpening * self.body(feature_maps).float()

    @torch.no_grad()
    def predict_log_probabilities(
        self, signals: Iterable[Samples], *, mixed_precision: bool = False
    ) -> Tensor:
        """Return a row for each of `signals`, computed from the mean logits of its windows."""
        signal_windows = (extract_windows(signal, self.feature) for signal in signals)
        mean_logits = []
        for batch in itertools.batched(signal_windows, SIGNALS_PER_BATCH):
            logits = self(torch.cat(batch), mixed_precision=mixed_precision).cpu()
            for signal_logits in logits.split([len(windows) for windows in batch]):
                mean_logits.append(signal_logits.mean(dim=0))
        return torch.stack(mean_logits).log_softmax(dim=1)


def serialize_module(module: nn.Module) -> bytes:
    """Return the state dict of `module` in the safetensors format."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in module.state_dict().items()}
    return safetensors.torch.save(tensors)


@dataclass(frozen=True)
class NeuralClassifier:
    """One network for all speakers, or one for each sex, weighted by a sex classifier.

    Attributes:
        classes: The output classes.
        networks: Either SINGLE_NETWORK, or SEX_NETWORK and each of SEXES.
    """

    classes: Sequence[SpeakerClass]
    networks: dict[str, ClassifierNetwork]

    def predict_probabilities(self, signals: Iterable[Samples]) -> Features:
        """Return a row for each of `signals`, with the probability of each class."""
        batches = itertools.batched(signals, SIGNALS_PER_BATCH)
        probabilities = np.concatenate([self._predict_batch(batch).numpy() for batch in batches])
        # Age bands get no prior, because few of them are children's.
        is_child_group = [
            speaker_class.group == AgeGroup.CHILD and not speaker_class.years
            for speaker_class in self.classes
        ]
        weighted = probabilities * np.where(is_child_group, CHILD_PRIOR, 1)
        return (weighted / weighted.sum(axis=1, keepdims=True)).astype(np.float32)

    def _predict_batch(self, signals: Sequence[Samples]) -> Tensor:
        outputs = {
            name: network.predict_log_probabilities(signals).exp()
            for name, network in self.networks.items()
        }
        if SEX_NETWORK not in outputs:
            return outputs[SINGLE_NETWORK]
        probabilities_by_sex = torch.stack([outputs[sex] for sex in SEXES], dim=-1)
        return (probabilities_by_sex * outputs[SEX_NETWORK][:, None]).sum(dim=-1)

    def to_bytes(self) -> bytes:
        """Serialise all networks as safetensors, each with its name as the prefix of its keys."""
        return serialize_module(nn.ModuleDict(self.networks))

    @classmethod
    def from_bytes(
        cls,
        content: bytes,
        config: ClassifierTrainingConfig,
        classes: Sequence[SpeakerClass],
        device: torch.device,
    ) -> Self:
        """Load the `content` that `to_bytes` returned onto `device`.

        Raises:
            KeyError, RuntimeError: `config` or `classes` does not match the weights.
        """
        tensors = safetensors.torch.load(content)
        names = (SEX_NETWORK, *SEXES) if config.per_sex else (SINGLE_NETWORK,)
        networks = {}
        for name in names:
            prefix = f"{name}."
            state_dict = {
                key.removeprefix(prefix): tensor
                for key, tensor in tensors.items()
                if key.startswith(prefix)
            }
            network_config = config.sex_classifier_config if name == SEX_NETWORK else config
            class_count = len(SEXES) if name == SEX_NETWORK else len(classes)
            network = ClassifierNetwork.from_state_dict(network_config, state_dict, class_count)
            networks[name] = network.to(device)
        return cls(classes, networks)
