"""The settings and the training history of a neural classifier. This module imports no torch."""

from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

NetworkName = Literal["cnn1d", "cnn2d", "resnet50", "vit", "ctpf", "pca-cnn"]
FeatureName = Literal["mel", "log-mel", "mfcc", "mfcc-delta", "mfcc-delta2", "spectrogram"]
ClassifierTarget = Literal["age-group", "age-bands", "sex", "age-sex", "group-sex"]
NETWORK_NAMES: tuple[NetworkName, ...] = get_args(NetworkName)

NETWORK_DEFAULTS: dict[str, dict[str, Any]] = {
    "cnn1d": {"features": "mfcc-delta"},
    "cnn2d": {"features": "log-mel"},
    "resnet50": {"features": "mfcc", "epochs": 8},
    "vit": {"features": "mfcc", "epochs": 12},
    "ctpf": {"features": "spectrogram", "epochs": 8},
    "pca-cnn": {"features": "mfcc-delta2", "pca": True},
}


class ClassifierTrainingConfig(BaseModel):
    """How a network is built and trained. `NETWORK_DEFAULTS` overrides the fields' defaults.

    docs/networks.md describes each field.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    network: NetworkName
    features: FeatureName = "log-mel"
    pca: bool = False
    target: ClassifierTarget = "age-group"
    per_sex: bool = False
    augment: bool = True
    epochs: int = Field(default=20, ge=1)
    batch_size: int = Field(default=32, ge=2, le=1024)
    learning_rate: float = Field(default=1e-3, gt=0)
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _apply_network_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return NETWORK_DEFAULTS.get(str(values.get("network")), {}) | values

    @model_validator(mode="after")
    def _check_per_sex_target(self) -> Self:
        if self.per_sex and self.target.endswith("sex"):
            raise ValueError(
                f"one model per sex cannot learn the target {self.target}; "
                "choose age-group or age-bands"
            )
        return self

    @property
    def predicts_age(self) -> bool:
        """Whether the classes can be summed to age groups, and so be used for routing."""
        return self.target != "sex"

    @property
    def classifier_name(self) -> str:
        """The key in a bundle, where a sex classifier must not replace an age classifier."""
        return self.network if self.predicts_age else f"{self.network}-sex"

    @property
    def sex_classifier_config(self) -> "ClassifierTrainingConfig":
        """The settings of the network that weights the two networks of a `per_sex` classifier."""
        return ClassifierTrainingConfig(
            network="pca-cnn",
            target="sex",
            features="mfcc-delta2",
            augment=self.augment,
            seed=self.seed,
        )


class TrainingHistory(BaseModel):
    """The mean training loss and the dev UAR of each epoch."""

    losses: list[float]
    dev_uars: list[float]
    epoch: int  # the selected epoch, counted from 1
