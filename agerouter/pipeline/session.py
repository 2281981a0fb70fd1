"""The state that the speakers of one recording or stream accumulate."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from agerouter.pipeline.speaker_scores import pool_scores
from agerouter.types.decision import SpeakerScores
from agerouter.types.speakers import SpeakerEmbedding

MAX_PROFILE_COUNT = 60  # above it, the oldest profiles of one speaker are merged


class SpeakerProfile(NamedTuple):
    """What some of one speaker's speech shows about them.

    Attributes:
        name: The speaker's name.
        embedding: Their voice; None unless clustering found them.
        scores: The outputs of the age classifier and the verifiers, and the seconds of speech.
    """

    name: str
    embedding: SpeakerEmbedding | None
    scores: SpeakerScores


@dataclass(eq=False)
class SpeakerSession:
    """The speakers so far. Each channel of a file has a new session, and a stream keeps one.

    Attributes:
        profiles: One for each speaker of a file, or of each utterance of a stream. They are kept
            apart, so that a voice too brief to stand out at first is told apart once it recurs.
        languages: The code of each speaker's latest language in a stream, by name.
        language: The code of the stream's latest language.
    """

    profiles: list[SpeakerProfile] = field(default_factory=list)
    languages: dict[str, str] = field(default_factory=dict)
    language: str | None = None

    def copy(self) -> Self:
        """Return a session whose changes do not affect this one."""
        return replace(self, profiles=list(self.profiles), languages=dict(self.languages))

    def pool_scores(self) -> dict[str, SpeakerScores]:
        """Return the scores of all the speech of each speaker, by name."""
        scores_by_name = defaultdict(list)
        for profile in self.profiles:
            scores_by_name[profile.name].append(profile.scores)
        return {name: pool_scores(scores) for name, scores in scores_by_name.items()}

    def add_profile(self, profile: SpeakerProfile) -> None:
        """Append `profile`, and keep the number of profiles bounded."""
        self.profiles.append(profile)
        if len(self.profiles) <= MAX_PROFILE_COUNT:
            return
        first_indices: dict[str, int] = {}
        for index, (name, embedding, scores) in enumerate(self.profiles):
            first_index = first_indices.setdefault(name, index)
            if first_index < index:
                first = self.profiles[first_index]
                if first.embedding and embedding:
                    embedding = first.embedding.merge_with(embedding)
                pooled_scores = pool_scores([first.scores, scores])
                self.profiles[first_index] = SpeakerProfile(name, embedding, pooled_scores)
                del self.profiles[index]
                return

    def rename_profiles(self, indices: Iterable[int], name: str) -> None:
        """Give the profiles at `indices` to the speaker `name`."""
        for index in indices:
            self.profiles[index] = self.profiles[index]._replace(name=name)

    def set_language(self, name: str, language: str) -> None:
        """Record that the speaker `name` has just spoken `language`."""
        self.languages[name] = language
        self.language = language
