"""The flat list of routes, and the migration to it from formats 1 to 4."""

import copy
import json

import pytest
from pydantic import ValidationError

from agerouter.bundle.entries import VerifierEntry
from agerouter.bundle.migration import migrate_settings
from agerouter.bundle.routes import DevResult, Route, RouteRole
from agerouter.bundle.schema import FORMAT_VERSION, BundleSettings
from agerouter.bundle.store import SHIPPED_BUNDLES_DIRECTORY


def make_weights(name):
    return {"file": f"{name}.safetensors", "sha256": name}


def make_verifier(name):
    return VerifierEntry(weights=make_weights(name), layers=(1, 4), dev={}, heard_as=["child"])


def make_format_4_settings(*, adapted_enabled=True):
    adapted_route = {
        "weights": make_weights("adapted"),
        "enabled": adapted_enabled,
        "languages": ["en"],
        "voices": [make_verifier("verifier").model_dump(mode="json")],
        "earlier": {"weights": make_weights("shipped"), "curve": [9.0], "earlier": None},
    }
    return {
        "format_version": 4,
        "routes": {"child": adapted_route, "elderly": {"model": "owner/tuned@commit"}},
        "general": {"weights": make_weights("general"), "languages": ["en"]},
        "controls": {"pooled": {"weights": make_weights("pooled"), "enabled": False}},
    }


def migrate_routes(raw_settings):
    return BundleSettings.model_validate(migrate_settings(raw_settings)).routes_by_name


def test_migrate_settings_nested_routes_become_flat_list():
    routes = migrate_routes(make_format_4_settings()).values()
    assert [(route.name, route.role, route.groups) for route in routes] == [
        ("child", RouteRole.GROUP, ["child"]),
        ("elderly", RouteRole.GROUP, ["elderly"]),
        ("other-child", RouteRole.GROUP, ["child"]),
        ("general", RouteRole.SHORT_CLIP, []),
        ("pooled", RouteRole.CONTROL, []),
    ]


def test_migrate_settings_keeps_fields_of_each_route():
    routes = migrate_routes(make_format_4_settings())
    assert routes["child"].verifiers == [make_verifier("verifier")]
    assert routes["other-child"].weights.file == "shipped.safetensors"
    assert routes["other-child"].curve == [9.0]
    assert routes["other-child"].enabled
    assert routes["elderly"].model == "owner/tuned@commit"
    assert not routes["pooled"].enabled


def test_migrate_settings_route_with_languages_only_transcribes():
    routes = migrate_routes(make_format_4_settings())
    assert not routes["child"].supports_task("translate")
    assert routes["elderly"].supports_task("translate")


def test_migrate_settings_disabled_adapted_route_disables_default_route():
    routes = migrate_routes(make_format_4_settings(adapted_enabled=False))
    assert not routes["other-child"].enabled


def test_migrate_settings_leaves_argument_unchanged():
    raw_settings = make_format_4_settings(adapted_enabled=False)
    original = copy.deepcopy(raw_settings)
    migrate_settings(raw_settings)
    assert raw_settings == original


@pytest.mark.parametrize("name", ["base", "parakeet"])
def test_shipped_bundle_has_current_format(name):
    raw_settings = json.loads((SHIPPED_BUNDLES_DIRECTORY / name / "bundle.json").read_text())
    assert raw_settings["format_version"] == FORMAT_VERSION
    assert BundleSettings.model_validate(raw_settings).model_dump(mode="json") == raw_settings


@pytest.mark.parametrize(
    ("routes", "expected_message"),
    [
        ([{"name": "child", "role": "group"}], "needs 'groups'"),
        ([{"name": "whisper", "role": "control"}], "reserved"),
        ([{"name": "second", "role": "baseline"}], "is not stored"),
        ([{"name": "pooled", "role": "control"}] * 2, "more than one route"),
    ],
)
def test_validate_settings_inconsistent_routes_raise(routes, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        BundleSettings.model_validate({"routes": routes})


def test_all_routes_includes_baseline_and_fallback():
    settings = BundleSettings(multilingual_model="owner/detector", routes=[Route.create("child")])
    assert list(settings.all_routes) == ["baseline", "child", "whisper"]
    assert settings.all_routes["whisper"].model == "owner/detector"


def test_put_adapted_route_twice_keeps_default_route_and_both_verifiers():
    settings = BundleSettings(routes=[Route.create("child", model="owner/default")])
    verifiers = [make_verifier("first"), make_verifier("second")]
    for verifier in verifiers:
        settings.put_adapted_route(Route.create("child", verifiers=[verifier]))
    assert list(settings.routes_by_name) == ["child", "other-child"]
    assert settings.group_routes["child"].verifiers == verifiers
    assert settings.default_routes["child"].model == "owner/default"


def test_put_routes_replaces_every_route_of_the_group():
    settings = BundleSettings.model_validate(migrate_settings(make_format_4_settings()))
    settings.put_routes(Route.create("child"), Route.create("adult"))
    assert list(settings.routes_by_name) == ["child", "elderly", "adult", "general", "pooled"]
    assert settings.verifiers == []


@pytest.mark.parametrize(
    ("keep_verifiers", "expected_curves"),
    [(True, {"child": [], "other-child": [9.0]}), (False, {"child": [9.0]})],
)
def test_describe_group_routes_omits_models(keep_verifiers, expected_curves):
    settings = BundleSettings.model_validate(migrate_settings(make_format_4_settings()))
    routes = settings.describe_group_routes("child", keep_verifiers=keep_verifiers)
    assert {route.name: route.curve for route in routes} == expected_curves
    assert not any(route.has_model for route in routes)


@pytest.mark.parametrize(
    ("interval", "expected"), [((-9, -1), True), ((-9, 1), False), (None, False)]
)
def test_beats_baseline_requires_significant_gain(interval, expected):
    result = DevResult(speakers=9, words=99, baseline_wer=9, wer=5, change_interval=interval)
    assert result.beats_baseline == expected
