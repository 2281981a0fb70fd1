"""The training of neural classifiers, through the library and the command line."""

import json

import numpy as np
import pytest
import torch
from audio_factories import DEVICES, SAMPLE_TEXT, TINY_WHISPER, make_speech

import agerouter
from agerouter.corpus import read_manifest
from agerouter.errors import BundleError
from agerouter.scoring import count_errors
from agerouter.speakers.neural.classifier import NeuralClassifier
from agerouter.speakers.neural.config import NETWORK_NAMES, ClassifierTrainingConfig
from agerouter.training import trainer
from agerouter.training.networks import train_neural_classifier
from agerouter.types.age import AgeLimits

SEX_CLASSIFIER_OPTIONS = ("pca-cnn", "--target", "sex", "--no-augment", "--epochs", 30)


def make_config(network, epochs=3, seed=0):
    return ClassifierTrainingConfig(
        network=network, epochs=epochs, seed=seed, batch_size=8, augment=False
    )


def train_on_manifests(manifests, config, device="cpu"):
    train = read_manifest(manifests.train).utterances
    dev = read_manifest(manifests.dev).utterances
    return train_neural_classifier(config, train, dev, AgeLimits(), torch.device(device), [])


@pytest.fixture
def bundle_directory(tmp_path):
    return tmp_path / "bundle"


@pytest.fixture
def run_train_command(cli, demographic_manifests, bundle_directory):
    """Return a function that runs `train classifier` into `bundle_directory`."""

    def run_command(classifier, *options, train=demographic_manifests.train):
        paths = (train, "--dev", demographic_manifests.dev, "-o", bundle_directory)
        return cli("train", "classifier", *paths, "--classifier", classifier, *options)

    return run_command


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("network", NETWORK_NAMES)
@pytest.mark.slow
def test_train_neural_classifier_lowers_loss_and_survives_serialization(
    demographic_manifests, network, device
):
    config = make_config(network, epochs=3 if network == "resnet50" else 8)
    result = train_on_manifests(demographic_manifests, config, device)
    history = result.histories["everyone"]
    assert history.losses[-1] < history.losses[0]
    assert history.dev_uars[history.epoch - 1] == max(history.dev_uars)

    classifier = result.classifier
    signals = [make_speech("child", 30), make_speech("elderly", 30)[:4000]]
    expected = classifier.predict_probabilities(signals)
    for load_device, tolerance in ((device, 0), ("cpu", 0.02)):
        loaded = NeuralClassifier.from_bytes(
            classifier.to_bytes(), config, classifier.classes, torch.device(load_device)
        )
        np.testing.assert_allclose(loaded.predict_probabilities(signals), expected, atol=tolerance)


def test_train_neural_classifier_resumes_to_identical_weights_and_depends_on_seed(
    demographic_manifests, tmp_path, monkeypatch
):
    config = make_config("cnn1d")
    rng_state = torch.get_rng_state()
    uninterrupted = train_on_manifests(demographic_manifests, config)
    assert torch.equal(torch.get_rng_state(), rng_state)

    train_step = trainer.Trainer.train_step
    started_steps = []

    def interrupt_seventh_step(self, compute_losses):
        started_steps.append(self.step)
        if len(started_steps) == 7:
            raise KeyboardInterrupt
        return train_step(self, compute_losses)

    monkeypatch.setenv("AGEROUTER_CACHE", str(tmp_path))
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer.Trainer, "train_step", interrupt_seventh_step)
    with pytest.raises(KeyboardInterrupt):
        train_on_manifests(demographic_manifests, config)
    resumed = train_on_manifests(demographic_manifests, config)
    assert started_steps == [*range(7), *range(6, 12)]
    assert resumed.histories == uninterrupted.histories
    assert resumed.classifier.to_bytes() == uninterrupted.classifier.to_bytes()

    reseeded = train_on_manifests(demographic_manifests, make_config("cnn1d", seed=1))
    assert reseeded.histories != uninterrupted.histories


@pytest.mark.slow
def test_train_command_with_age_bands_per_sex_produces_a_routing_classifier(
    run_train_command, cli, demographic_manifests, bundle_directory
):
    result = run_train_command(
        "cnn1d", "--target", "age-bands", "--per-sex", "--no-augment", "--epochs", 12
    )
    assert result.status == 0
    assert "picker" in result.out
    assert "Precision" in result.out

    # The epoch is selected on dev. Other clips' classes may vary with the processor's rounding.
    dev_path = demographic_manifests.dev
    records = cli("classify", dev_path, "--bundle", bundle_directory, "--jsonl").records
    expected_groups = ["child", "child", "adult", "adult", "elderly", "elderly"]
    assert [record["group"] for record in records] == expected_groups
    expected_bands = ["5-9", "30-34", "65-69"]
    assert list(records[0]["classes"]) == expected_bands

    router = agerouter.load(bundle_directory, base_model=TINY_WHISPER)
    short_speech = make_speech("elderly", 30)[:24000]
    band_probabilities = router.describe(short_speech)
    group_probabilities = list(router.decide(short_speech).probabilities.values())
    assert list(band_probabilities) == expected_bands
    assert list(band_probabilities.values()) == pytest.approx(group_probabilities, abs=1e-5)
    assert router.describe(np.zeros(16000)) == {}
    transcript = router.transcribe(make_speech("adult"), language="en")
    assert count_errors(SAMPLE_TEXT, transcript.text).errors == 0


@pytest.mark.slow
def test_train_command_with_sex_target_does_not_replace_the_age_classifier(
    run_train_command, cli, demographic_manifests, bundle_directory, tmp_path
):
    test_path = demographic_manifests.test
    inputs = (test_path, "--bundle", bundle_directory)
    assert run_train_command(*SEX_CLASSIFIER_OPTIONS).status == 0
    probabilities = [record["classes"] for record in cli("classify", *inputs, "--jsonl").records]
    assert [max(row, key=row.get) for row in probabilities] == ["female", "male"] * 3
    assert "accuracy 100.0" in cli("evaluate", *inputs, "-o", tmp_path).out
    assert "tells sex and not age" in cli("transcribe", *inputs).err

    assert run_train_command("PCA-CNN", "--epochs", 1).status == 0
    assert run_train_command(*SEX_CLASSIFIER_OPTIONS).status == 0
    labels_path = test_path.with_name("labels.csv")
    labels_path.write_text(test_path.read_text().replace(SAMPLE_TEXT, ""))
    router = agerouter.load(bundle_directory)
    results = agerouter.evaluate(router, labels_path, tmp_path / "results")
    assert list(results.classifiers) == ["pca-cnn"]
    assert results.classes["pca-cnn-sex"].accuracy == 100

    settings_path = bundle_directory / "bundle.json"
    settings = json.loads(settings_path.read_text())
    settings["classifiers"]["pca-cnn"]["training"]["network"] = "vit"
    settings_path.write_text(json.dumps(settings))
    with pytest.raises(BundleError, match="do not fit its weights"):
        agerouter.load(bundle_directory).decide(make_speech("adult"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["vit", "--target", "sex"], "needs a 'sex' column"),
        (["vit", "--per-sex"], "needs a 'sex' column"),
        (["vit", "--target", "age-bands"], "needs an 'age' column"),
        (["vit", "--target", "age-sex", "--per-sex"], "choose age-group or age-bands"),
        (["vit", "--epochs", 0], "epochs = 0"),
        (["encoder", "--epochs", 2], "--epochs is for networks"),
        (["cnn3d"], "choose from opensmile"),
    ],
)
def test_train_command_with_invalid_options_fails_before_training(
    run_train_command, manifests, bundle_directory, options, message
):
    result = run_train_command(*options, train=manifests.train)
    assert result.status == 1
    assert message in result.err
    assert not bundle_directory.exists()
