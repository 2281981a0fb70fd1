"""CSV with a row for each utterance. It is a manifest, so every command reads it."""

from __future__ import annotations

import csv
import io
from typing import TYPE_CHECKING

from agerouter.escaping import escape_formula
from agerouter.formats.base import RenderOptions, TranscriptFormat
from agerouter.formats.participants import list_participants, sort_utterances
from agerouter.formats.speaker_labels import NUMBERED_SPEAKER

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript

# A manifest's "group" is the truth, so the classifier's result has another heading.
HEADINGS = (
    "audio", "audio_start", "audio_end", "audio_channel", "speaker", "role", "age",
    "routed_as", "language", "text", "word_times",
)  # fmt: skip
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read the file as UTF-8


def render_csv(transcript: Transcript, options: RenderOptions) -> str:
    """Return the table. `word_times` has "start-end" for each word, in seconds."""
    audio = options.media_path.as_posix() if options.media_path else options.recording_name
    if escape_formula(audio) != audio:
        audio = f"./{audio}"  # the same path, which a spreadsheet does not evaluate
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(HEADINGS)
    for participant, utterance in sort_utterances(list_participants(transcript, options)):
        speaker = participant.name
        if NUMBERED_SPEAKER.fullmatch(speaker):  # in another recording, it is another person
            speaker = f"{options.recording_name}/{speaker}"
        word_times = [f"{word.start_ms / 1000}-{word.end_ms / 1000}" for word in utterance.words]
        cells = [
            audio,
            utterance.start_ms / 1000,
            utterance.end_ms / 1000,
            utterance.channel if options.media_channel is None else options.media_channel,
            speaker,
            participant.role,
            None if participant.age is None else round(participant.age, 3),
            participant.group,
            utterance.language,
            utterance.text,
            " ".join(word_times),
        ]
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return BYTE_ORDER_MARK + buffer.getvalue()


CSV_FORMAT = TranscriptFormat("csv", render=render_csv, is_response_format=False, is_default=False)
