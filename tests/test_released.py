"""The files in released/, which earlier releases wrote, still open without loss."""

import json
import shutil

import pytest
from audio_factories import REPOSITORY_ROOT, SAMPLE_TEXT, make_speech

import agerouter
from agerouter.bundle import schema
from agerouter.bundle.store import Bundle
from agerouter.evaluation import results

RELEASED_DIRECTORY = REPOSITORY_ROOT / "tests/released"
for_each_release = pytest.mark.parametrize(
    "release_directory", sorted(RELEASED_DIRECTORY.iterdir()), ids=lambda path: path.name
)


def read_json(path):
    return json.loads(path.read_text())


def assert_contains(actual, expected):
    """Assert that `actual` has every key of `expected`, at any depth, with the same value."""
    if not isinstance(expected, dict):
        assert actual == expected
        return
    for key, value in expected.items():
        assert key in actual
        assert_contains(actual[key], value)


def assert_saved_without_loss(directory):
    """Save the released bundle in `directory`, and compare it with what it held before."""
    released = read_json(directory / "bundle.json")
    Bundle.open(directory).save()
    saved = read_json(directory / "bundle.json")

    expected_routes = released.pop("routes") | released.pop("controls", {})
    expected_routes["general"] = released.pop("general", None)
    for name, route in list(expected_routes.items()):
        expected_routes[f"other-{name}"] = route and route.pop("earlier", None)
    expected_routes = {name: route for name, route in expected_routes.items() if route}
    for route in expected_routes.values():
        assert route.pop("earlier", None) is None
    saved_routes = {route["name"]: route for route in saved["routes"]}
    assert saved_routes.keys() == expected_routes.keys()
    assert_contains(saved_routes, expected_routes)
    assert_contains(saved, released | {"format_version": schema.FORMAT_VERSION})


@for_each_release
def test_load_released_bundle_routes_and_saves_without_loss(release_directory, tmp_path):
    directory = shutil.copytree(release_directory / "bundle", tmp_path / "bundle")
    router = agerouter.load(directory)
    for classifier in router.bundle.settings.classifiers:
        decision = agerouter.load(directory, classifier=classifier).decide(make_speech("child", 30))
        assert decision.group == "child"
    assert router.transcribe(make_speech("adult"), route="child", language="en").text == SAMPLE_TEXT
    assert_saved_without_loss(directory)


@for_each_release
def test_report_released_results_loses_nothing(release_directory, cli, tmp_path):
    results_path = release_directory / "results/results.json"
    released = read_json(results_path)
    assert_contains(results.read_results(results_path).model_dump(mode="json"), released)
    assert cli("report", results_path.parent, "-o", tmp_path).status == 0
    saved = read_json(tmp_path / "results.json")
    assert_contains(saved, released | {"format_version": results.FORMAT_VERSION})
    assert (tmp_path / "report.html").exists()


def test_load_released_adapted_bundle_keeps_both_child_routes(tmp_path):
    directory = shutil.copytree(RELEASED_DIRECTORY / "format-4/adapted", tmp_path / "adapted")
    assert_saved_without_loss(directory)

    router = agerouter.load(directory)
    samples = make_speech("child", 90)
    # The fixture was adapted to a speaker who says "purple" where the sample has "yellow".
    assert router.transcribe(samples, language="en").text == SAMPLE_TEXT.replace("yellow", "purple")
    assert router.transcribe(samples, language="en", route="other-child").text == SAMPLE_TEXT
