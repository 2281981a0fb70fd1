"""Remove this machine's directories from results, which are meant to be shared."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from agerouter.corpus import InputError
from agerouter.evaluation.utterances import PART_START_PATTERN, ScoredUtterance
from agerouter.paths import remove_directories

ABSOLUTE_PATH_PATTERN = re.compile(r"/|[A-Za-z]:[/\\]")
PATH_SEPARATOR_PATTERN = re.compile(r"[/\\]")


def redact_input_error(problem: InputError) -> InputError:
    """Return `problem` with each path reduced to its file name."""
    if not problem.audio:
        return replace(problem, error=remove_directories(problem.error))
    filename = Path(problem.audio).name
    message = remove_directories(problem.error.replace(problem.audio, filename))
    return replace(problem, audio=filename, error=message)


def shorten_absolute_ids(utterances: Sequence[ScoredUtterance]) -> list[ScoredUtterance]:
    """Shorten ids that are absolute paths to the fewest last components that keep them distinct.

    A speaker id that is local to one recording starts with its path, and is shortened likewise.
    """
    component_count = _count_distinguishing_components({item.id for item in utterances})
    shortened = []
    for utterance in utterances:
        short_id = _shorten_path(utterance.id, component_count)
        speaker = utterance.speaker and _shorten_path(utterance.speaker, component_count + 1)
        shortened.append(replace(utterance, id=short_id, speaker=speaker))
    return shortened


def _count_distinguishing_components(ids: set[str]) -> int:
    absolute_ids = set(filter(ABSOLUTE_PATH_PATTERN.match, ids))
    other_ids = ids - absolute_ids
    recording_paths = set()
    for absolute_id in absolute_ids:
        components = PATH_SEPARATOR_PATTERN.split(absolute_id)
        recording_paths.add(tuple(PART_START_PATTERN.sub("", name) for name in components))
    max_count = max(map(len, recording_paths), default=1)
    for count in range(1, max_count):
        suffixes = {"/".join(path[-count:]) for path in recording_paths}
        if len(suffixes) == len(recording_paths) and suffixes.isdisjoint(other_ids):
            return count
    return max_count


def _shorten_path(text: str, component_count: int) -> str:
    if not ABSOLUTE_PATH_PATTERN.match(text):
        return text
    return "/".join(PATH_SEPARATOR_PATTERN.split(text)[-component_count:])
