"""The scored utterances of an evaluation, and their file `utterances.jsonl`.

The fields' names are stored keys, which docs/evaluation.md describes.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from agerouter.corpus import Utterance
from agerouter.errors import ManifestError
from agerouter.formats.text_files import read_lines
from agerouter.scoring import WordErrors, count_errors, normalize_text
from agerouter.scoring.counts import should_ignore_disfluencies
from agerouter.types.age import Age, AgeGroup

# The start time in the id of a slice of a recording, such as `a.wav@1.50` or `a.wav@1.50#1`.
PART_START_PATTERN = re.compile(r"@\d+\.\d\d(?=(#\d+)?$)")


class SystemOutput(NamedTuple):
    """One system's hypothesis for one utterance, with its route and its errors."""

    route: str | None
    text: str
    errors: WordErrors


@dataclass
class ScoredUtterance:
    """One utterance's labels and reference, with each system's output."""

    id: str
    corpus: str
    speaker: str | None
    group: AgeGroup | None
    text: str | None
    age: Age | None = None
    sex: str | None = None
    language: str | None = None  # selects the normaliser's rules
    seconds: float | None = None
    decisions: dict[str, dict[str, Any]] = field(default_factory=dict)  # by classifier
    # The baseline is first. Empty if the utterance has no reference.
    systems: dict[str, SystemOutput] = field(default_factory=dict)
    ignore_disfluencies: bool = False
    missing: list[str] = field(default_factory=list)  # the systems that have no hypothesis for it

    @classmethod
    def from_hypotheses(
        cls,
        clip: Utterance,
        language: str | None,
        texts: Mapping[str, str | None],
        routes: Mapping[str, str],
        *,
        ignore_disfluencies: bool = False,
    ) -> Self:
        """Score each system's hypothesis against the reference of `clip`.

        Args:
            clip: The utterance, with its reference and labels.
            language: The language whose rules normalise the texts.
            texts: Each system's hypothesis, the baseline's first. None is scored as empty.
            routes: The route that each system took, if it has one.
            ignore_disfluencies: Ignore fillers, fragments and repeats, even if the manifest row
                of `clip` does not ask for that.
        """
        ignore_disfluencies = should_ignore_disfluencies(clip) or ignore_disfluencies
        systems = {}
        for system, text in texts.items():
            errors = count_errors(
                clip.text or "", text or "", language, ignore_disfluencies=ignore_disfluencies
            )
            systems[system] = SystemOutput(routes.get(system), text or "", errors)
        return cls(
            id=clip.id,
            corpus=clip.corpus,
            speaker=clip.speaker,
            group=clip.group,
            text=clip.text,
            age=clip.age,
            sex=clip.sex,
            language=language,
            systems=systems,
            ignore_disfluencies=ignore_disfluencies,
            missing=[system for system, text in texts.items() if text is None],
        )

    def get_normalised_words(self, system: str | None = None) -> tuple[str, ...]:
        """Apply this release's normaliser to the text of `system`, or to the reference for None."""
        text = (self.text or "") if system is None else self.systems[system].text
        return normalize_text(text, self.language, ignore_disfluencies=self.ignore_disfluencies)

    @property
    def speaker_key(self) -> str:
        """The speaker's identity. Without an id, each recording and channel is one speaker."""
        return f"{self.corpus}/{self.speaker or PART_START_PATTERN.sub('', self.id)}"


def serialize_scored_utterances(utterances: Iterable[ScoredUtterance]) -> str:
    """Return `utterances` as JSON Lines."""
    records = map(_convert_to_record, utterances)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read_scored_utterances(path: Path) -> list[ScoredUtterance]:
    """Read the `utterances.jsonl` of any release at `path`.

    Raises:
        ManifestError: A line is not a scored utterance.
    """
    utterances = []
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            utterances.append(_parse_record(json.loads(line)))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ManifestError(
                f"{path}:{line_number}: damaged ({error!r}); evaluate again"
            ) from None
    return utterances


def _convert_to_record(utterance: ScoredUtterance) -> dict[str, Any]:
    systems = {
        system: {"route": output.route, "text": output.text, **asdict(output.errors)}
        for system, output in utterance.systems.items()
    }
    return vars(utterance) | {"systems": systems}


def _parse_record(record: dict[str, Any]) -> ScoredUtterance:
    systems = {}
    for system, values in record["systems"].items():
        route = values.pop("route")
        text = values.pop("text")
        systems[system] = SystemOutput(route, text, WordErrors(**values))
    group = AgeGroup(record["group"]) if record["group"] else None
    record.update(systems=systems, group=group)
    return ScoredUtterance(**record)
