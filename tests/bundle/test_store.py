"""Opening and saving bundles."""

import json
import shutil

import pytest

import agerouter
from agerouter.bundle import store
from agerouter.bundle.routes import Route
from agerouter.bundle.store import Bundle
from agerouter.bundle.training_data import TrainingDataHashes
from agerouter.errors import BundleError


@pytest.fixture
def bundle_directory(trained_bundle, tmp_path):
    return shutil.copytree(trained_bundle, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("edit_settings", "expected_message"),
    [
        (lambda raw: raw.update(format_version=99, novel=1), "newer.*upgrade agerouter"),
        (lambda raw: raw.pop("format_version"), "damaged"),
        (lambda raw: raw.update(format_version=4), "damaged"),
        (lambda raw: raw["thresholds"].update(min_cost=-1), "min_cost = -1"),
        (lambda raw: raw["routes"][0].update(enbled=True), "enbled"),
        (lambda raw: raw["routes"][0].update(weights=None), "either 'weights' or 'model'"),
        (lambda raw: raw["routes"][0]["weights"].update(file="../x.safetensors"), "weights.file"),
    ],
)
def test_open_invalid_settings_names_the_fault(bundle_directory, edit_settings, expected_message):
    settings_path = bundle_directory / "bundle.json"
    raw_settings = json.loads(settings_path.read_text())
    edit_settings(raw_settings)
    settings_path.write_text(json.dumps(raw_settings))
    with pytest.raises(BundleError, match=expected_message):
        Bundle.open(bundle_directory)


def test_open_truncated_file_names_the_file(bundle_directory):
    for path in bundle_directory.iterdir():
        content = path.read_bytes()
        path.write_bytes(content[:-9])
        with pytest.raises(BundleError, match=f"{path.name}: damaged"):
            Bundle.open(bundle_directory)
        path.write_bytes(content)


def test_save_interrupted_leaves_earlier_bundle(bundle_directory, monkeypatch):
    original = Bundle.open(bundle_directory)
    bundle = Bundle.open(bundle_directory)
    bundle.settings.routes_by_name["child"].weights = bundle.add_weights("child", b"retrained")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(store, "write_json", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            bundle.save()
    assert Bundle.open(bundle_directory) == original
    bundle.save()
    assert b"retrained" in Bundle.open(bundle_directory).file_contents.values()
    assert len(list(bundle_directory.iterdir())) == 5


def test_copy_classifiers_from_keeps_feature_model(trained_bundle, tmp_path, sample_audio):
    bundle = Bundle.open_or_create(tmp_path)
    bundle.settings.base_model = "never/loaded"
    bundle.copy_classifiers_from(Bundle.open(trained_bundle))
    bundle.save()
    actual = agerouter.load(tmp_path, classifier="encoder").decide(sample_audio)
    expected = agerouter.load(trained_bundle, classifier="encoder").decide(sample_audio)
    assert actual.probabilities == expected.probabilities


def save_route(bundle, name, content):
    bundle.settings.put_routes(Route.create(name, weights=bundle.add_weights(name, content)))
    bundle.training_data_hashes |= TrainingDataHashes(frozenset(content))
    bundle.save()


@pytest.mark.parametrize("initial_state", ["empty", "stored", "copied"])
def test_save_concurrent_routes_merges_or_rejects(tmp_path, initial_state):
    def open_bundle():
        if initial_state == "copied":
            return Bundle.open("base").copy(tmp_path)
        return Bundle.open_or_create(tmp_path)

    if initial_state == "stored":
        Bundle.open("base").copy(tmp_path).save()
    first, second, third = (open_bundle() for _ in range(3))
    save_route(first, "child", b"1")
    save_route(second, "elderly", b"2")
    with pytest.raises(BundleError, match=r"another run .* 'child'"):
        save_route(third, "child", b"3")
    merged = Bundle.open(tmp_path)
    assert {b"1", b"2"} <= set(merged.file_contents.values())
    assert set(b"12") <= merged.training_data_hashes.train
    assert {path.name for path in tmp_path.iterdir()} == {"bundle.json", *merged.file_contents}


def test_save_concurrent_base_models_raises(tmp_path):
    first = Bundle.open_or_create(tmp_path)
    second = Bundle.open_or_create(tmp_path)
    first.settings.base_fingerprint = "tiny"
    second.settings.base_fingerprint = "base"
    save_route(first, "child", b"1")
    with pytest.raises(BundleError, match="base_model"):
        save_route(second, "elderly", b"2")
