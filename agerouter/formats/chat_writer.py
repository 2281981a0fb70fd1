"""Write CHAT's headers and tiers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from agerouter.formats.base import RenderOptions
from agerouter.formats.participants import (
    TARGET_CHILD_ROLE,
    TranscriptParticipant,
    list_participants,
    sort_utterances,
)
from agerouter.languages import parse_language_code

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript

CODE_PATTERN = re.compile(r"[A-Z][A-Z0-9]{2,6}")  # a name like this is the participant's code
TARGET_CHILD_CODE = "CHI"
UNDETERMINED_LANGUAGE = "und"


def render_chat(transcript: Transcript, options: RenderOptions) -> str:
    """Return CHAT with an utterance for each segment, and its word times in a %wor tier."""
    from agerouter.formats.chat_utterances import UtteranceFormatter

    participants = list_participants(transcript, options)
    pairs = sort_utterances(participants)
    utterances = [utterance for _, utterance in pairs]
    language_codes = [transcript.language, *(utterance.language for utterance in utterances)]
    languages = list(dict.fromkeys(map(_format_language, language_codes)))
    codes = _assign_codes(participants)
    lines = ["@UTF8", "@Begin", f"@Languages:\t{', '.join(languages)}"]
    lines += _format_participants(participants, codes, languages[0])
    if options.media_path:
        media_name = re.sub(r"[\s,\x00-\x1f\ud800-\udfff]", " ", options.media_path.stem)
        lines.append(f"@Media:\t{media_name}, audio")
    formatter = UtteranceFormatter(utterances)
    for participant, utterance in pairs:
        language = _format_language(utterance.language)
        precode = "" if language == languages[0] else f"[- {language}] "
        main_tier, word_tier = formatter.format_tiers(utterance)
        lines.append(f"*{codes[participant.name]}:\t{precode}{main_tier}")
        if word_tier:
            lines.append(f"%wor:\t{word_tier}")
    return "\n".join([*lines, "@End\n"])


def _format_language(name: str | None) -> str:
    """Return the ISO 639-3 code of the language `name`."""
    import langcodes

    return langcodes.Language.get(parse_language_code(name) or UNDETERMINED_LANGUAGE).to_alpha3()


def _assign_codes(participants: Sequence[TranscriptParticipant]) -> dict[str, str]:
    """Return a distinct code for each participant, by name."""
    names = {participant.name for participant in participants}
    numbered_codes = (f"PAR{number}" for number in itertools.count(1))
    unused_codes = (code for code in numbered_codes if code not in names)
    codes = {}
    for participant in participants:
        if CODE_PATTERN.fullmatch(participant.name):
            codes[participant.name] = participant.name
        elif participant.role == TARGET_CHILD_ROLE:
            codes[participant.name] = TARGET_CHILD_CODE
        else:
            codes[participant.name] = next(unused_codes)
    return codes


def _format_participants(
    participants: Sequence[TranscriptParticipant], codes: dict[str, str], language: str
) -> list[str]:
    """Return the headers @Participants and @ID, which need at least one participant."""
    entries = []
    id_headers = []
    for participant in participants:
        code = codes[participant.name]
        name = "" if code == participant.name else re.sub(r"[\s,|]+", "_", participant.name)
        entries.append(" ".join(filter(None, [code, name, participant.role])))
        id_headers.append(_format_id(language, code, participant.age_text, participant.role))
    if not participants:
        entries.append("PAR Unidentified")
        id_headers.append(_format_id(language, "PAR", "", "Unidentified"))
    return [f"@Participants:\t{', '.join(entries)}", *id_headers]


def _format_id(language: str, code: str, age: str, role: str) -> str:
    return f"@ID:\t{language}|agerouter|{code}|{age}||||{role}|||"
