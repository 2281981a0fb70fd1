"""The settings with which a LoRA adapter is trained and applied."""

from pydantic import BaseModel, ConfigDict, Field

LONG_CHUNK_SECONDS = 11.5  # `long_strength` applies to a chunk that is longer


class LoraConfig(BaseModel):
    """The hyperparameters of an adapter. Bundles and recipes store them under these names.

    Attributes:
        epochs: The number of passes over the training set.
        rank: The rank of the update to each layer.
        learning_rate: The peak learning rate.
        replay: The fraction of the training clips that come from other speakers.
        degraded: The fraction of the training clips that get babble, clipping and a codec.
        strength: The factor of the trained update. Below 1, it averages with the base model.
        long_strength: A further factor for chunks longer than LONG_CHUNK_SECONDS, which a corpus
            of short clips does not represent.
        decoder: Whether Whisper's decoder is adapted in addition to its encoder.
        dev_clips: The maximum number of dev clips that are decoded after each epoch.
        seed: The seed of the initial weights, the order of the clips and their augmentation.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    epochs: int = Field(default=2, ge=1)
    rank: int = Field(default=16, ge=1, le=256)
    learning_rate: float = Field(default=1e-3, gt=0)
    replay: float = Field(default=0.3, ge=0, le=0.9)
    degraded: float = Field(default=0.0, ge=0, le=1)
    strength: float = Field(default=1.0, gt=0, le=1)
    long_strength: float = Field(default=1.0, gt=0, le=1)
    decoder: bool = True
    dev_clips: int = Field(default=200, ge=1)
    seed: int = Field(default=0, ge=0)
