"""Speaker labels inside the text of subtitles and plain transcripts, like "Ann: Hello".

Each label is classified using the entire file. If that is inconclusive, the file is rejected.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from agerouter.errors import ManifestError
from agerouter.formats.lines import TranscriptLine
from agerouter.formats.markup import FORMATTING
from agerouter.types.age import GROUPS_BY_NAME

MAX_LABEL_WORDS = 10
TURN_MARK = re.compile(r"\s*(?:>>+|[-\u2013](?!\d))?\s*")
COLON_LABEL = re.compile(
    r"((?:[^][():\uff1a\t?!\"\u201c]|\([^()]{0,40}\)){1,80})(?:[:\uff1a](?!\d|//)|\t(?!$))\s*"
)
BRACKET_LABEL = re.compile(r"\[([^][]{1,60})\](:?)\s*")
CHANNEL = re.compile(r"channel (\d+)", re.IGNORECASE)
PRONOUNS_IN_NAME = re.compile(r"\s*\(\w+(?:/\w+)+\)")
# A label that denotes a different person in each recording.
NUMBERED_SPEAKER = re.compile(r"(?:speaker|spk|sprecher|s)[ _-]?\d+|speaker [a-z]", re.IGNORECASE)
ROLE = re.compile(
    r"(?:child|adult|teen|elderly|interviewer|interviewee|participant|examiner|investigator|"
    r"researcher|teacher|student|therapist|clinician|patient|parent|mother|father|narrator|"
    r"moderator|agent|caller|(?:unknown )?speaker)(?:[ _-]?\d+)?",
    re.IGNORECASE,
)
# Words that show a clause, as in "He said: come here".
CLAUSE_WORD = re.compile(
    r"said|says?|ask(?:ed|s)?|replied|answered|shouted|whispered|wrote|told|thought|went|goes|"
    r"is|was|are|were|like|i|we|you|he|she|it|they|this|that|there|here"
)
# First words that introduce speech or a list item, as in "Look: a dog".
DISCOURSE_WORD = re.compile(
    r"note|look|listen|remember|warning|attention|question|answer|example|first|second|third|next|"
    r"finally|then|now|so|well|ok|okay|yes|no|hello|hi|thanks|please|today|tomorrow|step|chapter|"
    r"part|page|lesson|number|rule|at|around|about|until|by|from|after|before",
    re.IGNORECASE,
)


class LabelKind(Enum):
    """What a candidate label is, judged by its form alone."""

    SPEAKER = auto()  # a numbered speaker, a role or a name in capitals
    NAME = auto()  # capitalised like a name
    PHRASE = auto()  # could be a name in lower case or in a script without case
    DISCOURSE = auto()  # usually speech
    CLAUSE = auto()  # speech


@dataclass(frozen=True)
class TextRow:
    """One physical line of text, with what may be its label."""

    line: TranscriptLine
    label: str = ""
    remainder: str = ""  # the text after the label
    is_bracketed: bool = False
    starts_block: bool = True  # False for the later rows of a cue


def split_label(line: TranscriptLine, *, starts_block: bool = True) -> TextRow:
    """Separate the text before a colon or tab, or in leading brackets, from the rest."""
    text = TURN_MARK.sub("", FORMATTING.sub("", line.text), count=1)
    line = replace(line, text=text)
    match = BRACKET_LABEL.match(text)
    if match:
        return TextRow(
            line, match[1], text[match.end() :], is_bracketed=True, starts_block=starts_block
        )
    match = COLON_LABEL.match(text)
    if match is None or line.speaker not in (None, match[1]):
        return TextRow(line, starts_block=starts_block)
    return TextRow(line, match[1].strip(), text[match.end() :], starts_block=starts_block)


def classify_label(label: str, remainder: str = "") -> LabelKind:
    """Classify `label` by its form alone."""
    name = " ".join(re.sub(r"\([^()]*\)", " ", label).split())
    words = re.findall(r"\w[\w'\u2019.-]*", name)
    if NUMBERED_SPEAKER.fullmatch(name) or ROLE.fullmatch(name):
        return LabelKind.SPEAKER
    # A full stop after more than an initial or a title ends a sentence.
    if not 0 < len(words) <= MAX_LABEL_WORDS or re.search(r"\w{5}\. ", name):
        return LabelKind.CLAUSE
    is_capitalised = [word != word.lower() or word.isdecimal() for word in words]
    # Particles like "de la" are in lower case. A telephone number is a caller's name.
    is_mostly_capitalised = 2 * is_capitalised.count(True) >= len(words)
    is_name = is_capitalised[0] and is_capitalised[-1] and is_mostly_capitalised
    if re.fullmatch(r"\d{1,4}", words[0]) and not name.startswith("+"):
        is_name = False
    # "He" and "Said" are names too, so capitalised words count only in text without lower case.
    clause_words = [word.lower() for word in words if name.isupper() or word.islower()]
    if len(words) > 1 and any(map(CLAUSE_WORD.fullmatch, clause_words)):
        return LabelKind.CLAUSE
    if DISCOURSE_WORD.fullmatch(words[0]):
        return LabelKind.DISCOURSE
    if is_name:
        is_emphasised = name.isupper() and len(name) > 1 and not remainder.isupper()
        return LabelKind.SPEAKER if is_emphasised else LabelKind.NAME
    return LabelKind.CLAUSE if CLAUSE_WORD.fullmatch(words[0].lower()) else LabelKind.PHRASE


def assign_speakers(path: Path, rows: Sequence[TextRow]) -> list[TranscriptLine]:
    """Return a line for each row, without its label. A speaker continues until the next label.

    Raises:
        ManifestError: If a label could be either a name or speech. It names the line of `path`.
    """
    evidence = _LabelEvidence(rows)
    lines = []
    current_labels = TranscriptLine("")
    for row in rows:
        is_label = evidence.is_speaker_label(row)
        if is_label is None:
            raise ManifestError(
                f"{path}:{row.line.line_number}: {row.label!r} could be a speaker or speech; write "
                f"a speaker as '[{row.label}]:', or continue speech with a comma"
            )
        if is_label:
            current_labels = _parse_label(row)
        elif row.line.speaker:
            current_labels = TranscriptLine("", speaker=row.line.speaker)
        text = row.remainder if is_label else row.line.text
        line = replace(
            row.line,
            text=text,
            speaker=current_labels.speaker,
            channel=current_labels.channel,
            group=current_labels.group,
        )
        lines.append(line)
    return lines


class _LabelEvidence:
    """Statistics of the labels in one file, which resolve ambiguous labels."""

    def __init__(self, rows: Sequence[TextRow]) -> None:
        colon_rows = [row for row in rows if row.label and not row.is_bracketed]
        self._kinds = {row.label: classify_label(row.label, row.remainder) for row in colon_rows}
        self._counts = Counter(row.label for row in colon_rows)
        block_rows = [row for row in rows if row.starts_block]
        self._all_bracketed = len(block_rows) > 1 and all(row.is_bracketed for row in block_rows)
        self._all_labelled = len(block_rows) > 1 and all(row.label for row in block_rows)
        self._names = self._get_labels(LabelKind.SPEAKER, LabelKind.NAME)
        self._candidates = self._names | self._get_labels(LabelKind.PHRASE)
        self._starts_with_label = bool(rows) and rows[0].label in self._candidates
        self._has_certain_label = bool(self._get_labels(LabelKind.SPEAKER))
        self._has_recurring_name = any(self._counts[name] > 1 for name in self._names)

    def _get_labels(self, *kinds: LabelKind) -> set[str]:
        return {label for label, kind in self._kinds.items() if kind in kinds}

    def is_speaker_label(self, row: TextRow) -> bool | None:
        """Return whether the row's label names a speaker, or None if that is ambiguous."""
        if not row.label:
            return False
        if row.is_bracketed:  # or a sound, which is removed as markup
            return _is_certain_bracket(row) or (self._all_bracketed and bool(row.remainder))
        kind = self._kinds[row.label]
        is_recurring = self._counts[row.label] > 1
        is_systematic = self._all_labelled and row.starts_block
        if kind == LabelKind.SPEAKER or row.label == row.line.speaker:
            return True
        if kind == LabelKind.NAME:
            if len(self._names) > 1:
                is_dialogue = self._has_recurring_name or self._has_certain_label
                return True if is_dialogue or self._starts_with_label else None
            return True if is_systematic or (is_recurring and self._starts_with_label) else None
        if kind == LabelKind.PHRASE:
            is_one_word = " " not in row.label
            has_other_speaker = len(self._candidates) > 1
            if is_systematic and has_other_speaker and (is_one_word or self._names):
                return True if is_one_word or is_recurring else None
            if is_recurring and self._starts_with_label:
                return True if is_one_word and has_other_speaker else None
            return None if is_recurring and self._names else False
        if kind == LabelKind.DISCOURSE and is_systematic and (is_recurring or self._names):
            return None
        return False


def _is_certain_bracket(row: TextRow) -> bool:
    """Recognise "[Ann]:" and the labels that `transcribe` writes, like "[channel 0, child]"."""
    has_colon = row.line.text.startswith(f"[{row.label}]:")
    return has_colon or any(
        part in GROUPS_BY_NAME or CHANNEL.fullmatch(part) or NUMBERED_SPEAKER.fullmatch(part)
        for part in map(str.strip, row.label.split(","))
    )


def _parse_label(row: TextRow) -> TranscriptLine:
    """Return a line without text that holds the label's speaker, channel and group."""
    label = PRONOUNS_IN_NAME.sub("", row.label)
    if not row.is_bracketed:
        return TranscriptLine("", speaker=label)
    line = TranscriptLine("")
    names = []
    for part in map(str.strip, label.split(",")):
        channel = CHANNEL.fullmatch(part)
        if channel:
            line = replace(line, channel=int(channel[1]))
        elif part.lower() in GROUPS_BY_NAME:
            line = replace(line, group=GROUPS_BY_NAME[part.lower()])
        elif part and part != "unknown":
            names.append(part)
    return replace(line, speaker=", ".join(names) or None)
