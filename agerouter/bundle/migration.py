"""Convert the `bundle.json` of an earlier release to the current format.

Formats 1 to 4 each only added keys to the one before. They keep routes in four places: `routes`,
by age group; `earlier`, inside an adapted route; `general`; and `controls`, by name. Format 5 has
one flat list.
"""

from typing import Any

from agerouter.types.decision import GENERAL_ROUTE, UNENROLLED_PREFIX

type JsonObject = dict[str, Any]

NESTED_ROUTE_FORMATS = (1, 2, 3, 4)


def migrate_settings(raw_settings: JsonObject) -> JsonObject:
    """Return the parsed `bundle.json` in the current format, without validating it.

    Args:
        raw_settings: The parsed file, in any format. It is not changed.

    Raises:
        AttributeError, KeyError, TypeError, ValueError: The file lacks the structure of its format.
    """
    if raw_settings["format_version"] in NESTED_ROUTE_FORMATS:
        return _flatten_routes(raw_settings)
    return raw_settings


def _flatten_routes(raw_settings: JsonObject) -> JsonObject:
    """Convert one of formats 1 to 4 to format 5."""
    settings = dict(raw_settings)
    group_routes = []
    default_routes = []
    for group, entry in settings.pop("routes", {}).items():
        group_routes.append(_convert_route(entry, group, "group", [group]))
        if entry.get("earlier"):
            route = _convert_route(entry["earlier"], UNENROLLED_PREFIX + group, "group", [group])
            # A nested route was selected only while its parent was enabled and had verifiers.
            if not (entry.get("enabled", True) and entry.get("voices")):
                route["enabled"] = False
            default_routes.append(route)
    routes = group_routes + default_routes
    general_entry = settings.pop("general", None)
    if general_entry:
        routes.append(_convert_route(general_entry, GENERAL_ROUTE, "short-clip", []))
    for name, entry in settings.pop("controls", {}).items():
        routes.append(_convert_route(entry, name, "control", []))
    return settings | {"format_version": 5, "routes": routes}


def _convert_route(entry: JsonObject, name: str, role: str, groups: list[str]) -> JsonObject:
    # These formats implied that a route with languages cannot translate.
    tasks = ["transcribe"] if entry.get("languages") else []
    route = entry | {"name": name, "role": role, "groups": groups, "tasks": tasks}
    route.pop("earlier", None)
    return route
