"""The three-way merge of settings that two processes saved into one bundle."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from agerouter.bundle.routes import Route
from agerouter.bundle.schema import BundleSettings
from agerouter.errors import BundleError

# Two processes may set these differently and both be right. One model can have two names.
NON_CONFLICTING_FIELDS = ("base_model", "default_classifier", "seen")


class _SettingKey(NamedTuple):
    """The unit of a merge: a top-level field, a classifier, or the routes for one purpose."""

    section: str | None  # "classifiers" or "routes"; None for a top-level field
    name: str


def merge_settings(
    ancestor: BundleSettings, local: BundleSettings, remote: BundleSettings, directory: Path
) -> None:
    """Apply to `local` each change that only `remote` has made.

    Args:
        ancestor: The settings that were stored when this process opened the bundle.
        local: This process's settings, which are updated in place.
        remote: The settings that another process has stored since.
        directory: The bundle's directory, for the error message.

    Raises:
        BundleError: Both changed the same setting, or their base models or age limits differ.
    """
    conflicts = []
    fingerprints = {local.base_fingerprint, remote.base_fingerprint} - {None}
    if len(fingerprints) > 1:
        conflicts.append("base_model")
    if local.age_limits != remote.age_limits:
        conflicts.append("age_limits")
    remote_changes = _find_changes(ancestor, remote)
    for key, local_value in _find_changes(ancestor, local).items():
        remote_value = remote_changes.pop(key, local_value)
        if remote_value != local_value and key.name not in NON_CONFLICTING_FIELDS:
            conflicts.append(key.name)
    if conflicts:
        raise BundleError(
            f"{directory}: another run has just saved a different {conflicts[0]!r} there; "
            "run again to replace or follow it, or give another directory"
        )
    for key, value in remote_changes.items():
        if key.section == "routes":
            local.put_routes(*value)
        elif key.section == "classifiers":
            local.classifiers[key.name] = value
        else:
            setattr(local, key.name, value)


def _find_changes(before: BundleSettings, after: BundleSettings) -> dict[_SettingKey, Any]:
    """Return the values of `after` that are new or different."""
    old_values = _index_values(before)
    new_values = _index_values(after)
    return {key: value for key, value in new_values.items() if value != old_values.get(key)}


def _index_values(settings: BundleSettings) -> dict[_SettingKey, Any]:
    values: dict[_SettingKey, Any] = {}
    for field_name, value in settings:
        if field_name not in ("classifiers", "routes"):
            values[_SettingKey(None, field_name)] = value
    for name, entry in settings.classifiers.items():
        values[_SettingKey("classifiers", name)] = entry
    # An adapted route and the default route of its group are replaced together.
    routes_by_purpose: dict[str, list[Route]] = defaultdict(list)
    for route in settings.routes:
        routes_by_purpose[", ".join(route.groups) or route.name].append(route)
    for purpose, routes in routes_by_purpose.items():
        values[_SettingKey("routes", purpose)] = routes
    return values
