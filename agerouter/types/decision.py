"""A routing decision, the speaker scores that it is made from, and the standard route names."""

from dataclasses import dataclass, field

from agerouter.types.age import CLASSES, AgeGroup

type Probabilities = dict[AgeGroup, float]

# The names that users see. Code that has a `Route` reads its purpose from its fields instead.
BASELINE_ROUTE = "baseline"  # the unmodified base model
GENERAL_ROUTE = "general"  # the base model, distilled for the engine's fast path on short clips
FALLBACK_ROUTE = "whisper"  # for the languages and tasks that the base model lacks
CONTROL_ROUTES = ("pooled", "matched")  # fine-tunes that evaluation compares with
UNENROLLED_PREFIX = "other-"  # before a group: its route for speakers that `adapt` did not enroll

_MODEL_DESCRIPTIONS = {
    BASELINE_ROUTE: "the baseline",
    GENERAL_ROUTE: "the baseline",
    FALLBACK_ROUTE: "Whisper",
    **{UNENROLLED_PREFIX + group: f"the {group} model for other voices" for group in CLASSES},
}


@dataclass(frozen=True)
class SpeakerScores:
    """The outputs of the age classifier and the speaker verifiers for one speaker.

    Attributes:
        probabilities: The probability of each age group; empty without speech.
        speech_seconds: The duration of the speech that was classified.
        verification_scores: For each route that `adapt` made, by name, the probability that the
            speaker is one of those whom it enrolled.
    """

    probabilities: Probabilities = field(default_factory=dict)
    speech_seconds: float = 0.0
    verification_scores: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    """The route that was selected for some speech.

    Attributes:
        group: The most probable age group; None without usable speech, or if the user named a
            route.
        probabilities: The probability of each age group.
        route: The name of the route.
        reason: An explanation for people. Its wording may change, so no code depends on it.
    """

    group: AgeGroup | None
    probabilities: Probabilities
    route: str
    reason: str

    def __str__(self) -> str:
        model_description = _MODEL_DESCRIPTIONS.get(self.route, f"the {self.route} model")
        return f"{self.reason}: using {model_description}"


NO_SPEECH_DECISION = Decision(None, {}, BASELINE_ROUTE, "no speech was found")
UNCLEAR_SPEECH_DECISION = Decision(None, {}, BASELINE_ROUTE, "the speech is too unclear to judge")
SEX_ONLY_DECISION = Decision(None, {}, BASELINE_ROUTE, "the classifier tells sex and not age")


def get_serving_route(route_name: str) -> str:
    """Return the route under which reports count `route_name`.

    The general route decodes the short clips of the baseline's speakers, so it counts as the
    baseline. Transcripts and stored results hold only a route's name.
    """
    return BASELINE_ROUTE if route_name == GENERAL_ROUTE else route_name
