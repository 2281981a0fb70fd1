"""A route: a model, the speech that it is for, and its results on the dev set."""

from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from agerouter.bundle.entries import StrictModel, VerifierEntry, WeightsFile
from agerouter.types.age import AgeGroup
from agerouter.types.decision import BASELINE_ROUTE, CONTROL_ROUTES, FALLBACK_ROUTE, GENERAL_ROUTE
from agerouter.types.decoding import Task
from agerouter.types.lora import LoraConfig


class RouteRole(StrEnum):
    """What a route is for. Routes are listed in this order."""

    BASELINE = "baseline"  # all speech that no other route takes
    GROUP = "group"  # the speakers of its `groups`
    SHORT_CLIP = "short-clip"  # the baseline's short clips, on the engine's fast path
    CONTROL = "control"  # only for comparison in an evaluation; never selected automatically
    FALLBACK = "fallback"  # the languages and tasks that the base model lacks


# Every other standard route is named after its age group.
ROLES_BY_STANDARD_NAME = {
    BASELINE_ROUTE: RouteRole.BASELINE,
    GENERAL_ROUTE: RouteRole.SHORT_CLIP,
    **dict.fromkeys(CONTROL_ROUTES, RouteRole.CONTROL),
    FALLBACK_ROUTE: RouteRole.FALLBACK,
}


class DevResult(StrictModel):
    """The WER of a route and of the baseline, in per cent, on part of the dev set."""

    speakers: int
    words: int
    baseline_wer: float
    wer: float
    change_interval: tuple[float, float] | None  # the confidence interval of `wer_change`

    @property
    def beats_baseline(self) -> bool:
        """Whether the route's WER is significantly lower than the baseline's."""
        return self.change_interval is not None and self.change_interval[1] < 0

    @property
    def loses_to_baseline(self) -> bool:
        """Whether the route's WER is significantly higher than the baseline's."""
        return self.change_interval is not None and self.change_interval[0] > 0

    @property
    def wer_change(self) -> float:
        """The route's WER minus the baseline's, in points."""
        return self.wer - self.baseline_wer

    @property
    def conservative_wer_change(self) -> float:
        """`wer_change` plus about one standard error: halfway to its interval's upper bound."""
        if self.change_interval is None:
            return self.wer_change
        return (self.wer_change + self.change_interval[1]) / 2


class Route(StrictModel):
    """One recognizer of a bundle, and the speech that it takes.

    Attributes:
        name: The name that users see, which is unique in the bundle.
        role: What the route is for.
        groups: The age groups that a group route is for; empty for any other role.
        languages: The codes of the languages that it takes; empty for any.
        tasks: The tasks that it takes; empty for any.
        enabled: Whether it may be selected automatically.
        weights: An adapter on the base model.
        model: A full checkpoint, instead of `weights`: `owner/name@commit`, a directory or a
            .pt file.
        digest: The digest of a local checkpoint's weights when it was attached.
        short_windows: Whether the adapter may use the engine's fast path.
        verifiers: The probes that `adapt` fitted. A route that has any takes only the speakers
            that one of them accepts.
        dev: The results on its own group, by language.
        table: The results on each group, by corpus.
        tuning: The settings with which the adapter was trained.
        curve: The dev WER after each epoch.
        trained_on: The number of training clips, by corpus and group.
    """

    name: str = Field(pattern=r"^[a-z0-9][a-z0-9_-]*$")
    role: RouteRole
    groups: list[AgeGroup] = Field(default_factory=list)
    languages: list[str] = Field(default_factory=list)
    tasks: list[Task] = Field(default_factory=list)
    enabled: bool = True
    weights: WeightsFile | None = None
    model: str | None = None
    digest: str | None = None
    short_windows: bool = False
    verifiers: list[VerifierEntry] = Field(
        default_factory=list, validation_alias="voices", serialization_alias="voices"
    )
    dev: dict[str, DevResult] = Field(default_factory=dict)
    table: dict[AgeGroup, Annotated[dict[str, DevResult], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    tuning: LoraConfig | None = None
    curve: list[float] = Field(default_factory=list)
    trained_on: dict[str, int] = Field(default_factory=dict)

    @classmethod
    def create(cls, name: str, **fields: Any) -> Self:
        """Create the standard route called `name`, with its role, groups and tasks.

        Args:
            name: An age group, or a key of `ROLES_BY_STANDARD_NAME`.
            **fields: Values for the other fields.

        Returns:
            The route. If it has `languages`, it only transcribes: a model that was fine-tuned to
            transcribe some languages has not learnt to translate.
        """
        role = ROLES_BY_STANDARD_NAME.get(name, RouteRole.GROUP)
        standard_fields = {
            "name": str(name),
            "role": role,
            "groups": [name] if role is RouteRole.GROUP else [],
            "tasks": ["transcribe"] if fields.get("languages") else [],
        }
        return cls.model_validate(standard_fields | fields)

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if bool(self.groups) != (self.role is RouteRole.GROUP):
            raise ValueError("a route needs 'groups' if, and only if, its 'role' is 'group'")
        if self.verifiers and not self.groups:
            raise ValueError("only a route whose 'role' is 'group' can have 'voices'")
        if self.role is not ROLES_BY_STANDARD_NAME.get(self.name, self.role):
            expected_role = ROLES_BY_STANDARD_NAME[self.name]
            raise ValueError(f"the name {self.name!r} is reserved for the role '{expected_role}'")
        return self

    @property
    def has_model(self) -> bool:
        """Whether it has an adapter or a checkpoint."""
        return bool(self.weights or self.model)

    def supports_task(self, task: Task) -> bool:
        """Return whether the route takes `task`."""
        return not self.tasks or task in self.tasks
