"""The records of `bundle.json` that describe weights files, classifiers and probes.

docs/bundles.md lists their fields.
"""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from agerouter.speakers.metrics import ClassifierReport, ClassReport
from agerouter.speakers.neural.classes import SpeakerClass
from agerouter.speakers.neural.config import ClassifierTrainingConfig, TrainingHistory
from agerouter.types.age import AgeGroup


class StrictModel(BaseModel):
    """A record that rejects unknown keys, so that a misspelt key does not pass as a default."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True, serialize_by_alias=True)


class WeightsFile(StrictModel):
    """The name and checksum of a safetensors file in the bundle's directory."""

    file: str = Field(pattern=r"^[\w-]+\.safetensors$")  # never a path out of the bundle
    sha256: str


class SvmEntry(StrictModel):
    """An age classifier that is a support vector machine."""

    weights: WeightsFile
    classes: tuple[AgeGroup, ...]
    features: str
    # The model whose encoder gives the features, if it is not the bundle's base model.
    own_model: str | None = None
    layers: tuple[int, int] | None = (1, 4)  # the first and last encoder layer that it reads
    c: float
    curve: list[tuple[float, float]]  # C and the UAR of the worst dev corpus
    dev: ClassifierReport
    trained_on: dict[str, int]


class NetworkEntry(StrictModel):
    """A classifier that is a neural network."""

    weights: WeightsFile
    training: ClassifierTrainingConfig
    classes: tuple[SpeakerClass, ...]
    decades: tuple[int, ...]  # the first year of each decade that is not split into five-year bands
    histories: dict[str, TrainingHistory]  # by network
    dev: ClassifierReport | None  # scores on the age groups, if it predicts them
    dev_classes: ClassReport
    trained_on: dict[str, int]


def _get_classifier_kind(entry: Any) -> str:
    """Return the tag of a classifier's `entry`, which is raw JSON or a validated record."""
    is_network = "training" in entry if isinstance(entry, dict) else hasattr(entry, "training")
    return "network" if is_network else "svm"


ClassifierEntry = Annotated[
    Annotated[SvmEntry, Tag("svm")] | Annotated[NetworkEntry, Tag("network")],
    Discriminator(_get_classifier_kind),
]


class ProbeEntry(StrictModel):
    """A binary classifier on encoder features. `own_model` and `layers` are as in `SvmEntry`."""

    weights: WeightsFile
    own_model: str | None = None
    layers: tuple[int, int]
    dev: dict[str, float]  # the percentage of each kind of clip, like `english`, that it accepts


class VerifierEntry(ProbeEntry):
    """A probe that accepts the speakers whom a route was adapted to."""

    heard_as: list[AgeGroup]  # the groups that the age classifier predicts for those speakers
