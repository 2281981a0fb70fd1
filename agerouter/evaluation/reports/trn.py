"""The normalised references and hypotheses, as trn files for NIST's sclite."""

import re
from collections.abc import Sequence

from agerouter.evaluation.utterances import ScoredUtterance

REFERENCE_STEM = "reference"
MAX_STEM_LENGTH = 60  # characters of up to four bytes, in a file name of at most 255 bytes


def render_trn_files(utterances: Sequence[ScoredUtterance]) -> dict[str, str]:
    """Return the content of each file by name. An id numbers the speaker and the utterance."""
    speaker_numbers: dict[str, int] = {}
    ids = []
    for utterance_number, utterance in enumerate(utterances, 1):
        speaker_number = speaker_numbers.setdefault(utterance.speaker_key, len(speaker_numbers) + 1)
        ids.append(f"(s{speaker_number}-{utterance_number})")
    contents = {}
    for filename, system in name_trn_files(utterances).items():
        contents[filename] = "".join(
            " ".join([*utterance.get_normalised_words(system), utterance_id]) + "\n"
            for utterance, utterance_id in zip(utterances, ids, strict=True)
        )
    return contents


def name_trn_files(utterances: Sequence[ScoredUtterance]) -> dict[str, str | None]:
    """Map a file name to each system of `utterances`, and to None for the reference.

    The names are distinct on a case-insensitive file system too.
    """
    systems_by_filename: dict[str, str | None] = {f"{REFERENCE_STEM}.trn": None}
    for system in utterances[0].systems if utterances else ():
        stem = re.sub(r"[^\w-]", "_", system)[:MAX_STEM_LENGTH]
        while f"{stem}.trn".lower() in map(str.lower, systems_by_filename):
            stem += "_"
        systems_by_filename[f"{stem}.trn"] = system
    return systems_by_filename
