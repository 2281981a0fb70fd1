"""Markup that transcribers write in any format: tags, comments, and marks for unclear speech."""

import re

from agerouter.errors import UNPRINTABLE_PATTERN

TAG = re.compile(r"<(?![\s\d]|$)[^<>\n]*>|<\d[\d:.]*>|\{[^{}\n]*\}")
FORMATTING = re.compile(r"\x1b\[[\d;]*m|\*\*")  # terminal colours, and bold type in Markdown
# Sounds, comments and marks of a new speaker, pause or overlap.
ANNOTATION = re.compile(
    r"\[[^][]*\]|(?<!\()\(++[^()]*\)+|(?<!\w)\*(?!\s)[^*]+(?<!\s)\*(?!\w)|♪[^♪]*♪|[][♪♫#|^~]|&=\S+"
    r"|(?<!\S)(?:>>+|[-\u2013]++\s)|^-(?=\D)"
)
UNINTELLIGIBLE_WORD = re.compile(r"(?<![\w./@-])(?:xxx|yyy|www)(?![\w-]|\.\w)", re.IGNORECASE)
UNCLEAR = re.compile(
    rf"{UNINTELLIGIBLE_WORD.pattern}|(?<!\S)\?\?+"
    r"|[\[(<{]\W{0,3}(?:inaud|unintell|unclear|indistinct|cross ?talk|unk\b|\?)",
    re.IGNORECASE,
)
CLOCK = r"\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?"
BRACKETED_CLOCK = re.compile(rf"[\[(]{CLOCK}(?: ?[-\u2013]+>? ?{CLOCK})?[\])]")


def remove_markup(text: str) -> str:
    """Return the spoken words of `text` with their punctuation, or "" if there are none."""
    text = UNPRINTABLE_PATTERN.sub(" ", FORMATTING.sub("", text))
    for pattern in (UNINTELLIGIBLE_WORD, ANNOTATION, TAG):
        text = pattern.sub(" ", text)
    text = re.sub(r" ([.,?!])(?!\w)", r"\1", " ".join(text.split()))
    return text.lstrip(".,:; ") if re.search(r"\w", text) else ""
