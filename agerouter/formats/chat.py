"""CHAT, the format of CLAN and TalkBank."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.errors import ManifestError
from agerouter.formats.base import TranscriptFormat
from agerouter.formats.chat_writer import render_chat
from agerouter.formats.lines import TranscriptLine, TranscriptSource
from agerouter.formats.text_files import read_lines
from agerouter.languages import parse_language_code
from agerouter.types.age import AgeGroup

if TYPE_CHECKING:
    from rustling.chat import Participant

MAIN_TIER = re.compile(r"\*([^\s:]+) ?:\s*")
# A bullet's delimiters are control characters, which editors replace or drop.
BULLET = re.compile(
    r"[\x15\u2022\u00b7](?:%[^\x15]*?_)?(\d+)_(\d+)-?[\x15\u2022\u00b7]|(?<!\S)(\d+)_(\d+)-?$",
    re.MULTILINE,
)
LANGUAGE_PRECODE = re.compile(r"\[- ?([\w-]+)\]")
CHILD_ROLES = ("target_child", "child")
SUBJECT_ROLES = ("target_child", "target_adult", "participant", "subject")
# Codes that rustling would turn into words, each with its replacement.
CODES_BEFORE_PARSING = [
    (BULLET, " "),
    (re.compile(r"&\*\S+|&[{}][ln]=\S+|&=\S+"), " "),  # another speaker's word, and events
    (re.compile(r"(?<![\w'])(?:xx|yy)(?![\w'])"), "xxx"),  # the older spelling
    (re.compile(r"(?<=\w) n\(o\)t\b"), "n't"),
    (re.compile(r"(?<=\w) \((?:a|i|ha|wi|woul|u)\)(re|m|s|ve|d|ll)\b"), r"'\1"),  # you (a)re
]
# Codes that rustling leaves: terminators, lengthening, compounds and conversation-analysis symbols.
# These patterns need the `regex` package.
CODES_AFTER_PARSING = [
    (r"(?<!\S)\+\S*?([.?!]?)(?!\S)", r"\1"),
    (r"(?<=\w):+|[\u02c8\u02cc\u02d0]", ""),
    (r"[+_\u2021\u201e]", " "),
    (r"[\p{So}\p{Sm}\u204e\u2047\u00a7\u2308-\u230b\u3014\u3015\u2039\u203a]", ""),
]


def read_chat(source: TranscriptSource) -> list[TranscriptLine]:
    """Return a line for each utterance of `source`, with its participant's labels.

    Raises:
        ManifestError: If a line is not a tier, a header or a continuation of one.
    """
    from rustling.chat import CHAT

    path = source.path
    headers, raw_lines = _split_tiers(path)
    main_tiers = [f"*{line.speaker}:\t{_replace_codes(line.text)} ." for line in raw_lines]
    content = "\n".join([*headers, *main_tiers, "@End\n"])
    chat = CHAT.from_strs([content], parallel=False, strict=False, mor_tier=None, gra_tier=None)
    participants = {participant.code.upper(): participant for participant in chat.participants()}
    roles = {participant.role.lower() for participant in participants.values()}
    has_subject = not roles.isdisjoint(SUBJECT_ROLES)
    file_language = next(
        (header.languages[0] for header in chat.headers() if header.languages), None
    )
    lines = []
    for raw_line, utterance in zip(raw_lines, chat.utterances(), strict=True):
        text = (utterance.audible or "").removesuffix(".")  # appended so that no tier is empty
        start, end = _parse_bullets(raw_line.text)
        precode = LANGUAGE_PRECODE.search(raw_line.text)
        line = TranscriptLine(
            _replace_remaining_codes(text),
            start,
            end,
            speaker=f"{path.stem}/{raw_line.speaker}",
            line_number=raw_line.line_number,
            language=parse_language_code(precode[1]) if precode else None,
            default_language=parse_language_code(file_language),
            is_subject=not has_subject,
        )
        participant = participants.get(str(raw_line.speaker))
        lines.append(_add_labels(line, participant) if participant else line)
    return lines


def _split_tiers(path: Path) -> tuple[list[str], list[TranscriptLine]]:
    """Return the participant headers, and each main tier with its continuation lines."""
    records: list[tuple[int, list[str]]] = []
    for line_number, text in enumerate(read_lines(path), 1):
        stripped_text = text.strip()
        if not stripped_text:
            continue
        if text.startswith(("@", "*", "%")) or re.match(r"[*%@]\w+:", stripped_text):
            records.append((line_number, [stripped_text]))
        elif text[0] in " \t" and records:
            records[-1][1].append(stripped_text)
        elif records:  # anything above the first header is a title
            raise _create_tier_error(path, line_number)
    headers = []
    lines = []
    for line_number, texts in records:
        text = "\n".join(texts)
        header = re.match(r"(@(?:Languages|Participants|ID):)\s*", text)
        tier = MAIN_TIER.match(text)
        if header:
            headers.append(f"{header[1]}\t{' '.join(text[header.end() :].split())}")
        elif tier:
            lines.append(
                TranscriptLine(text[tier.end() :], speaker=tier[1].upper(), line_number=line_number)
            )
        elif text.startswith("*"):
            raise _create_tier_error(path, line_number)
    return headers, lines


def _create_tier_error(path: Path, line_number: int) -> ManifestError:
    return ManifestError(
        f"{path}:{line_number}: not a CHAT tier or header; start an utterance like '*CHI:', "
        "and a continued line with a tab"
    )


def _replace_codes(text: str) -> str:
    for pattern, replacement in CODES_BEFORE_PARSING:
        text = pattern.sub(replacement, text)
    return " ".join(text.split())


def _replace_remaining_codes(text: str) -> str:
    import regex

    for pattern, replacement in CODES_AFTER_PARSING:
        text = regex.sub(pattern, replacement, text)
    return text


def _parse_bullets(text: str) -> tuple[float | None, float | None]:
    """Return the start of the first bullet and the end of the last, in seconds."""
    times = []
    for groups in BULLET.findall(text):
        times += [int(milliseconds) / 1000 for milliseconds in groups if milliseconds]
    return (times[0], times[-1]) if times else (None, None)


def _add_labels(line: TranscriptLine, participant: "Participant") -> TranscriptLine:
    role = participant.role.lower()
    return replace(
        line,
        speaker=participant.name.replace("_", " ") or line.speaker,
        default_group=AgeGroup.CHILD if role in CHILD_ROLES else None,
        age=str(participant.age) if participant.age else None,
        sex=participant.sex,
        default_language=parse_language_code(participant.language) or line.default_language,
        is_subject=line.is_subject or role in SUBJECT_ROLES,
    )


CHAT_FORMAT = TranscriptFormat(
    "cha",
    render=render_chat,
    read_reference=read_chat,
    reference_priority=60,
    is_response_format=False,
    is_default=False,
)
