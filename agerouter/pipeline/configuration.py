"""Apply the arguments of `load` to a bundle's routes and thresholds."""

from collections.abc import Collection

from agerouter.bundle.routes import Route, RouteRole
from agerouter.bundle.store import Bundle
from agerouter.errors import BundleError
from agerouter.types.age import CLASSES
from agerouter.types.decision import BASELINE_ROUTE, UNENROLLED_PREFIX

# Points of WER. Dev compared each route with the bundle's own baseline, and not with the user's.
EXTERNAL_BASELINE_MIN_COST = 2.0


def configure_bundle(
    bundle: Bundle, external_route_names: Collection[str], allows_fast_path: bool
) -> Bundle:
    """Return a copy of `bundle` whose routes reflect the arguments of `load`."""
    bundle = bundle.copy()
    settings = bundle.settings
    valid_names = {BASELINE_ROUTE, *CLASSES, *(UNENROLLED_PREFIX + group for group in CLASSES)}
    for name in external_route_names:
        if name not in valid_names:
            raise BundleError(
                f"no route {name!r}; choose from {BASELINE_ROUTE}, {', '.join(CLASSES)}"
            )
        route = settings.routes_by_name.get(name)
        # The languages and dev results of the bundle's own model do not apply to another.
        if name in CLASSES and (route is None or route.has_model):
            settings.put_routes(Route.create(name))
    if BASELINE_ROUTE in external_route_names and settings.thresholds.min_cost is None:
        settings.thresholds.min_cost = EXTERNAL_BASELINE_MIN_COST
    if BASELINE_ROUTE in external_route_names or not allows_fast_path:
        settings.routes = [
            route for route in settings.routes if route.role is not RouteRole.SHORT_CLIP
        ]
    if not allows_fast_path:
        for route in settings.routes:
            route.short_windows = False
    return bundle
