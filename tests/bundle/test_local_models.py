"""A bundle on a local model holds no path, and still finds the model."""

import shutil

import pytest
from audio_factories import SAMPLE_TEXT, TINY_WHISPER, make_speech

import agerouter
from agerouter.bundle.store import Bundle
from agerouter.errors import ModelError
from agerouter.runtime.model_files import fetch_model_file


@pytest.fixture
def local_bundle(cli, tmp_path):
    """Return a bundle whose base model and child route are both a local directory."""
    model_directory = tmp_path / "private/tuned"
    model_directory.mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (model_directory / name).symlink_to(fetch_model_file(TINY_WHISPER, name))
    options = "--route", "child", "--base-model", model_directory, "-o", tmp_path / "out/bundle"
    assert cli("attach", model_directory, *options).status == 0
    return tmp_path / "out/bundle"


def transcribe_child(bundle_directory):
    router = agerouter.load(bundle_directory)
    return router.transcribe(make_speech("adult"), route="child", language="en").text


def test_save_local_model_stores_no_path_and_survives_move(local_bundle, tmp_path):
    stored_text = (local_bundle / "bundle.json").read_text()
    assert "private" not in stored_text
    Bundle.open(local_bundle).save()
    assert (local_bundle / "bundle.json").read_text() == stored_text
    assert transcribe_child(local_bundle.rename(tmp_path / "moved")) == SAMPLE_TEXT


def test_open_moved_model_is_found_beside_bundle(local_bundle, tmp_path):
    (tmp_path / "private").rename(tmp_path / "elsewhere")
    with pytest.raises(ModelError, match=r"local model 'tuned'.*inside or beside"):
        transcribe_child(local_bundle)
    shutil.move(tmp_path / "elsewhere/tuned", local_bundle.parent)
    assert transcribe_child(local_bundle) == SAMPLE_TEXT


def test_save_removes_paths_stored_by_earlier_release(trained_bundle, tmp_path):
    bundle = Bundle.open(trained_bundle).copy(tmp_path)
    bundle.settings.classifiers["encoder"].own_model = "/private/models/tiny"
    child_route = bundle.settings.routes_by_name["child"]
    child_route.trained_on = {"model-labelled by /private/teacher, child": 3}
    bundle.save()
    assert "private" not in (tmp_path / "bundle.json").read_text()
    trained_on = Bundle.open(tmp_path).settings.routes_by_name["child"].trained_on
    assert trained_on == {"model-labelled by teacher, child": 3}
