"""What an engine can do. Code outside `engines/` reads this instead of an engine's type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decision import Decision
from agerouter.types.decoding import CONTENT_OPTION_NAMES, DecodingOptions, Task


class FastPath(Protocol):
    """An engine's cheaper way to decode short chunks, which needs an adapter trained for it."""

    @property
    def max_seconds(self) -> float:
        """The duration of the longest chunk that it decodes."""

    def select_route(
        self,
        decision: Decision,
        language: str | None,
        chunk_durations: Sequence[float],
        options: DecodingOptions,
        route_languages: Mapping[str, Sequence[str]],
    ) -> Decision:
        """Return `decision`, with another route if that one decodes these chunks faster.

        Args:
            decision: The decision for the chunks' speaker.
            language: The language of the chunks, or None if it is not known yet.
            chunk_durations: The seconds of each chunk. If it is empty, the result tells whether
                any chunk could change its route.
            options: The options with which the chunks will be decoded.
            route_languages: The languages of each enabled route, by name.
        """


class AdaptationDefaults(NamedTuple):
    """How `adapt` trains an engine on a user's recordings.

    Attributes:
        learning_rate: The peak learning rate.
        training_minutes: The approximate minutes of speech in all epochs together.
        may_start_from_other_group: Whether another group's adapter may be the initial weights.
        averages_with_initial_adapter: Whether the result is the mean of the trained adapter and the
            one that it started from, if any.
    """

    learning_rate: float = 1e-3
    training_minutes: float = 120
    may_start_from_other_group: bool = False
    averages_with_initial_adapter: bool = False


@dataclass(frozen=True, kw_only=True)
class EngineCapabilities:
    """The properties of a model family, or of one loaded model.

    Attributes:
        name: The family's name, for messages.
        languages: The codes of the languages that it transcribes.
        chunking: How it needs long audio divided.
        training_languages: The codes of the languages in which an adapter can be trained.
        tasks: The tasks that it performs.
        decoding_options: The names of the `DecodingOptions` that it obeys.
        detects_languages: Whether it implements `Engine.detect_languages`.
        cost_follows_duration: Whether a shorter chunk takes less time to decode.
        language_scripts: The script of each language, if the model takes no language as input and
            so transcribes all languages of a script identically. Otherwise empty.
        fast_path: Its cheaper way to decode short chunks, if it has one.
        export_formats: The formats in which it can be exported for other libraries.
        adaptation: How `adapt` trains it.
        shipped_bundle: The name of the shipped bundle that is the default for its models.
    """

    name: str
    languages: tuple[str, ...]
    chunking: ChunkingConfig
    training_languages: tuple[str, ...] = ()
    tasks: tuple[Task, ...] = ("transcribe",)
    decoding_options: frozenset[str] = CONTENT_OPTION_NAMES
    detects_languages: bool = False
    cost_follows_duration: bool = True
    language_scripts: Mapping[str, str] = field(default_factory=dict, hash=False)
    fast_path: FastPath | None = None
    export_formats: tuple[str, ...] = ()
    adaptation: AdaptationDefaults = field(default_factory=AdaptationDefaults)
    shipped_bundle: str = "base"

    @property
    def needs_fallback_model(self) -> bool:
        """Whether another model must detect languages, and decode those that this one lacks."""
        return not self.detects_languages

    def get_ignored_options(self, options: DecodingOptions) -> list[str]:
        """Return the names of the `options` that are set but have no effect on this engine."""
        return options.list_changed_options(self.decoding_options)
