"""Transcript files for tests, and the rows that are read from them."""

import re
from xml.sax.saxutils import escape

from agerouter.corpus import read_manifest
from agerouter.types.decision import NO_SPEECH_DECISION
from agerouter.types.hypothesis import Word
from agerouter.types.transcript import Segment, Transcript


def make_srt(*texts):
    """Return SRT with a cue of one second for each text."""
    cues = (
        f"{index + 1}\n00:00:{index:02},000 --> 00:00:{index + 1:02},000\n{text}\n"
        for index, text in enumerate(texts)
    )
    return "\n".join(cues)


def make_vtt(*texts):
    return "WEBVTT\n\n" + re.sub(r"(?<=:\d\d),000", ".000", make_srt(*texts))


def make_chat(*tiers, language="eng", child_age=""):
    """Return CHAT with a child and a mother. A bar stands for a bullet's delimiter."""
    headers = [
        "@UTF8",
        "@Begin",
        f"@Languages:\t{language}",
        "@Participants:\tCHI Eva Target_Child, MOT Joy Mother",
        f"@ID:\t{language}|test|CHI|{child_age}||||Target_Child|||",
        f"@ID:\t{language}|test|MOT|||||Mother|||",
    ]
    return "\n".join([*headers, *(tier.replace("|", "\x15") for tier in tiers), "@End\n"])


def make_textgrid(*tiers):
    """Return a short TextGrid from pairs of a name and (start, end, text) intervals."""
    values = ['File type = "ooTextFile"', 'Object class = "TextGrid"', 0, 9, "<exists>", len(tiers)]
    for name, intervals in tiers:
        values += ['"IntervalTier"', f'"{name}"', 0, 9, len(intervals)]
        for start, end, text in intervals:
            values += [start, end, '"' + text.replace('"', '""') + '"']
    return "".join(f"{value}\n" for value in values)


def make_eaf(*tiers, header=""):
    """Return EAF from pairs of tier attributes and annotations.

    An annotation is (start_ms, end_ms, text), or (parent_id, text). Its id is its text. A time that
    is a string names an unaligned slot.
    """
    slots = {}
    body = ""
    for attributes, annotations in tiers:
        body += f"<TIER {attributes}>"
        for *anchors, text in annotations:
            if len(anchors) == 1:
                tag = "REF_ANNOTATION"
                links = f'ANNOTATION_REF="{anchors[0]}"'
            else:
                for time in anchors:
                    slots[time] = f' TIME_VALUE="{time}"' if isinstance(time, int) else ""
                tag = "ALIGNABLE_ANNOTATION"
                links = f'TIME_SLOT_REF1="t{anchors[0]}" TIME_SLOT_REF2="t{anchors[1]}"'
            body += (
                f'<ANNOTATION><{tag} ANNOTATION_ID="{escape(text)}" {links}>'
                f"<ANNOTATION_VALUE>{escape(text)}</ANNOTATION_VALUE></{tag}></ANNOTATION>"
            )
        body += "</TIER>"
    order = "".join(f'<TIME_SLOT TIME_SLOT_ID="t{time}"{value}/>' for time, value in slots.items())
    return (
        f"<ANNOTATION_DOCUMENT><HEADER>{header}</HEADER><TIME_ORDER>{order}</TIME_ORDER>{body}"
        "</ANNOTATION_DOCUMENT>"
    )


def read_transcript(directory, suffix, content, **options):
    """Return the manifest of a directory with `call.wav` and its transcript."""
    (directory / "call.wav").touch()
    (directory / f"call{suffix}").write_bytes(content.encode())
    return read_manifest(directory, **options)


def read_rows(directory, suffix, content, fields="speaker text", **options):
    """Return the named fields of each utterance, and fail on any problem."""
    manifest = read_transcript(directory, suffix, content, **options)
    assert manifest.problems == []
    return [tuple(getattr(row, name) for name in fields.split()) for row in manifest.utterances]


def read_error(directory, suffix, content, **options):
    [problem] = read_transcript(directory, suffix, content, **options).entries
    return problem.error


def make_transcript(*texts):
    """Return a `Transcript` with a segment of one second for each text, with timed words."""
    segments = []
    for start, text in enumerate(texts):
        word_texts = text.split(" ")
        step = 1 / len(word_texts)
        words = tuple(
            Word(f" {word}", start + index * step, start + (index + 1) * step, 1.0)
            for index, word in enumerate(word_texts)
        )
        segments.append(Segment(start, start + 1, text, route="baseline", words=words))
    return Transcript(" ".join(texts), segments, "en", NO_SPEECH_DECISION, [], len(texts))
