"""The top level of `bundle.json`, whose fields docs/bundles.md lists."""

from collections import Counter
from typing import Final, Literal

from pydantic import Field, field_validator

from agerouter.bundle.entries import (
    ClassifierEntry,
    NetworkEntry,
    ProbeEntry,
    StrictModel,
    VerifierEntry,
    WeightsFile,
)
from agerouter.bundle.routes import Route, RouteRole
from agerouter.types.age import AgeGroup, AgeLimits
from agerouter.types.decision import (
    BASELINE_ROUTE,
    FALLBACK_ROUTE,
    UNENROLLED_PREFIX,
)

FORMAT_VERSION: Final = 5
DEFAULT_BASE_MODEL = "openai/whisper-base"
DEFAULT_FALLBACK_MODEL = "openai/whisper-small"


class Thresholds(StrictModel):
    """The parameters of the routing policy."""

    min_speech_seconds: float = Field(default=0.5, ge=0)
    # The least points of WER that a route costs another group; None for what dev measured.
    min_cost: float | None = Field(default=None, gt=0)
    min_language_probability: float = Field(default=0.1, ge=0, le=1)


class BundleSettings(StrictModel):
    """The contents of `bundle.json`, in the current format."""

    format_version: Literal[5] = FORMAT_VERSION
    base_model: str = DEFAULT_BASE_MODEL
    base_fingerprint: str | None = None  # set by the first weights that depend on the base model
    multilingual_model: str | None = None  # detects languages, if the base model cannot
    fallback_model: str | None = None  # of the fallback route; None for `multilingual_model`
    language_probe: ProbeEntry | None = None
    age_limits: AgeLimits = AgeLimits()
    thresholds: Thresholds = Thresholds()
    default_classifier: str | None = None
    classifiers: dict[str, ClassifierEntry] = Field(default_factory=dict)
    # The baseline and the fallback route follow from the models above, and are not stored here.
    routes: list[Route] = Field(default_factory=list)
    seen: WeightsFile | None = None  # the `TrainingDataHashes`

    @field_validator("routes")
    @classmethod
    def _check_routes(cls, routes: list[Route]) -> list[Route]:
        name_counts = Counter(route.name for route in routes)
        for route in routes:
            if name_counts[route.name] > 1:
                raise ValueError(f"more than one route has the name {route.name!r}")
            if route.role in (RouteRole.BASELINE, RouteRole.FALLBACK):
                raise ValueError(
                    f"the role '{route.role}' is not stored; set base_model or fallback_model"
                )
        return routes

    @property
    def routes_by_name(self) -> dict[str, Route]:
        """The stored routes: all but the baseline and the fallback route."""
        return {route.name: route for route in self.routes}

    @property
    def all_routes(self) -> dict[str, Route]:
        """Every route by name: the baseline, the stored routes, and any fallback route."""
        routes = {BASELINE_ROUTE: Route.create(BASELINE_ROUTE), **self.routes_by_name}
        if self.multilingual_model:
            fallback_model = self.fallback_model or self.multilingual_model
            routes[FALLBACK_ROUTE] = Route.create(FALLBACK_ROUTE, model=fallback_model)
        return routes

    @property
    def group_routes(self) -> dict[AgeGroup, Route]:
        """The main route of each group. An enabled route comes first, and then an adapted one."""
        return _index_by_group(self.routes)

    @property
    def default_routes(self) -> dict[AgeGroup, Route]:
        """The route of each group for the speakers that no verifier accepts."""
        return _index_by_group([route for route in self.routes if not route.verifiers])

    @property
    def short_clip_route(self) -> Route | None:
        """The route for the baseline's short clips, if there is one."""
        return next((route for route in self.routes if route.role is RouteRole.SHORT_CLIP), None)

    @property
    def verifiers(self) -> list[VerifierEntry]:
        """The verifiers of all routes."""
        return [verifier for route in self.routes for verifier in route.verifiers]

    @property
    def fine_grained_classifiers(self) -> dict[str, NetworkEntry]:
        """The classifiers whose classes are not the age groups."""
        return {
            name: entry
            for name, entry in self.classifiers.items()
            if isinstance(entry, NetworkEntry) and entry.training.target != "age-group"
        }

    @property
    def weights_files(self) -> list[WeightsFile]:
        """The files of all classifiers, probes and adapters."""
        files = [entry.weights for entry in self.classifiers.values()]
        if self.language_probe:
            files.append(self.language_probe.weights)
        files += [verifier.weights for verifier in self.verifiers]
        files += [route.weights for route in self.routes if route.weights]
        return files

    def predicts_age(self, classifier: str | None) -> bool:
        """Return False if the classifier with this name predicts only the speaker's sex."""
        entry = self.fine_grained_classifiers.get(str(classifier))
        return entry is None or entry.training.predicts_age

    def put_routes(self, *new_routes: Route) -> None:
        """Store `new_routes`, replacing every route that shares a name or a group with one."""
        new_routes_by_name = {route.name: route for route in new_routes}
        new_groups = {group for route in new_routes for group in route.groups}
        routes_by_name = {
            route.name: route
            for route in self.routes
            if route.name in new_routes_by_name or new_groups.isdisjoint(route.groups)
        }
        routes_by_name.update(new_routes_by_name)
        roles = list(RouteRole)
        self.routes = sorted(routes_by_name.values(), key=lambda route: roles.index(route.role))

    def put_adapted_route(self, route: Route) -> None:
        """Store a route that `adapt` trained, and keep the default route for all other speakers.

        Args:
            route: A group route with the new verifier. It also takes the speakers that the
                group's route was adapted to before. An enabled default route of the group is
                renamed to `other-GROUP`.
        """
        previous_routes = [previous for previous in self.routes if previous.groups == route.groups]
        verifiers = [verifier for previous in previous_routes for verifier in previous.verifiers]
        new_routes = [route.model_copy(update={"verifiers": verifiers + route.verifiers})]
        default_route = self.default_routes.get(route.groups[0])
        if default_route and default_route.enabled:
            default_name = UNENROLLED_PREFIX + route.name
            new_routes.append(default_route.model_copy(update={"name": default_name}))
        self.put_routes(*new_routes)

    def describe_group_routes(self, group: AgeGroup, *, keep_verifiers: bool) -> list[Route]:
        """Return copies of a group's routes without their models, for external recognizers.

        Args:
            group: The age group.
            keep_verifiers: Whether the policy that gets the routes can run this bundle's
                verifiers. If not, the result is one route that has the group's name, and the
                languages and dev results of its default route, or else of its adapted route.

        Returns:
            The routes; empty if the group has none.
        """
        update: dict[str, object] = dict.fromkeys(("weights", "model", "digest"))
        update["short_windows"] = False
        routes = [route for route in self.routes if group in route.groups]
        if routes and not keep_verifiers:
            routes = [self.default_routes.get(group) or self.group_routes[group]]
            update |= {"name": str(group), "groups": [group], "verifiers": []}
        return [route.model_copy(update=update) for route in routes]


def _index_by_group(routes: list[Route]) -> dict[AgeGroup, Route]:
    """Return the preferred one of `routes` for each group, in the order of `routes`."""

    def get_priority(route: Route) -> tuple[bool, bool]:
        return route.enabled, bool(route.verifiers)

    routes_by_group: dict[AgeGroup, Route] = {}
    for route in routes:
        for group in route.groups:
            routes_by_group[group] = max(routes_by_group.get(group, route), route, key=get_priority)
    return routes_by_group
