"""The training loop and its caches, on minimal models."""

import pytest
import torch
from random_models import load_float32_engine

from agerouter.corpus import read_manifest
from agerouter.errors import ModelError
from agerouter.training.classifier_augmentation import cache_augmented_speech
from agerouter.training.trainer import Trainer, train_epochs
from agerouter.types.lora import LoraConfig


def corrupt_file(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 9 // 10] ^= 64
    path.write_bytes(content)


# At 0, log has an infinite value, and sqrt only an infinite gradient.
@pytest.mark.parametrize("compute_loss", [torch.log, torch.sqrt])
def test_train_step_divergence_raises_and_keeps_weights(tmp_path, compute_loss):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.AdamW([weight])
    trainer = Trainer(
        [weight], optimizer, tmp_path / "checkpoint", step_count=9, seed=0, dtype=torch.float32
    )
    with pytest.raises(ModelError, match="diverged at step 1"):
        trainer.train_step(lambda *_: [compute_loss(weight)])
    assert weight == 0


def test_train_epochs_any_corrupt_file_gives_same_adapters(random_parakeet, tmp_path):
    engine = load_float32_engine(random_parakeet)
    layer_name = "encoder_projector"
    shape = engine.weights.shapes[layer_name]

    def compute_losses(weights, *_):
        yield weights.apply_linear(layer_name, torch.ones(1, shape[1])).square().sum()

    def train_adapters():
        config = LoraConfig(epochs=2)
        adapters = train_epochs(engine, {layer_name: shape}, config, 2, compute_losses, tmp_path)
        return [adapter.to_bytes() for adapter in adapters]

    expected = train_adapters()
    for path in sorted(tmp_path.iterdir()):
        corrupt_file(path)
        assert train_adapters() == expected


def test_cache_augmented_speech_corrupt_entry_is_rewritten(manifests):
    clips = read_manifest(manifests.test).utterances[:1]
    [cached_speech] = cache_augmented_speech(clips, ["plain"], [])
    expected = cached_speech.load_samples()
    corrupt_file(cached_speech.path)
    [rewritten_speech] = cache_augmented_speech(clips, ["plain"], [])
    assert (rewritten_speech.load_samples() == expected).all()
    assert cached_speech.sample_count == len(expected)
