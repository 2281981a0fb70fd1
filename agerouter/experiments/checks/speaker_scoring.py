"""Score who spoke when, against reference turns. DER and cpWER need the `dev` extra."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from agerouter.errors import require_extra
from agerouter.formats.rttm import list_speech_turns
from agerouter.scoring import normalize_text
from agerouter.types.age import AgeGroup
from agerouter.types.span import Samples, Span
from agerouter.types.transcript import Transcript

COLLAR_SECONDS = 0.25  # on each side of a reference boundary, which DER does not score
SCORE_COLUMNS = (
    "Recordings", "Words", "Right count", "Wrong speaker", "Right group", "Labelled child", "DER",
    "WER", "cpWER",
)  # fmt: skip


class ReferenceTurn(NamedTuple):
    """One speaker's speech, with their true group and any text."""

    span: Span
    speaker: str
    group: AgeGroup | None
    text: str | None = None


class Conversation(NamedTuple):
    """A recording with its reference `turns`, in order."""

    samples: Samples
    turns: Sequence[ReferenceTurn]

    @property
    def speaker_count(self) -> int:
        """The number of reference speakers."""
        return len({turn.speaker for turn in self.turns})


def score_conversations(
    conversations: Sequence[Conversation], transcripts: Sequence[Transcript], language: str
) -> list[float | None]:
    """Return the values of SCORE_COLUMNS, of which all but the first two are percentages."""
    counts: Counter[str] = Counter()
    for conversation, transcript in zip(conversations, transcripts, strict=True):
        counts["right count"] += len(transcript.speakers) == conversation.speaker_count
        counts.update(count_word_labels(conversation.turns, transcript))
        if all(turn.text for turn in conversation.turns):
            counts.update(_count_word_errors(conversation.turns, transcript, language))

    def compute_percentage(name: str, total: int) -> float | None:
        return 100 * counts[name] / total if total else None

    return [
        len(conversations),
        counts["words"],
        compute_percentage("right count", len(conversations)),
        compute_percentage("wrong speaker", counts["words"]),
        compute_percentage("right group", counts["words"]),
        compute_percentage("labelled child", counts["words"]),
        _compute_der(conversations, transcripts),
        compute_percentage("errors", counts["reference words"]),
        compute_percentage("attributed errors", counts["reference words"]),
    ]


def count_word_labels(turns: Sequence[ReferenceTurn], transcript: Transcript) -> Counter[str]:
    """Count the transcribed words outside overlaps, and those with a wrong or right label.

    A word belongs to the reference turn that is nearest to its midpoint. The transcript's speakers
    are paired with the reference speakers so that the fewest words are wrong.
    """
    reference_names = sorted({turn.speaker for turn in turns})
    names = list(transcript.speakers)
    confusion = np.zeros((len(reference_names), len(names)), int)
    counts: Counter[str] = Counter()
    for segment in transcript.segments:
        for word in segment.words:
            midpoint = (word.start + word.end) / 2
            distances = [
                max(turn.span.start - midpoint, midpoint - turn.span.end) for turn in turns
            ]
            pairs = zip(turns, distances, strict=True)
            if len({turn.speaker for turn, distance in pairs if distance < 0}) > 1:
                continue
            turn = turns[int(np.argmin(distances))]
            confusion[reference_names.index(turn.speaker), names.index(str(word.speaker))] += 1
            counts["right group"] += segment.group == turn.group
            counts["labelled child"] += segment.group == AgeGroup.CHILD
    counts["words"] = int(confusion.sum())
    matched_count = confusion[linear_sum_assignment(confusion, maximize=True)].sum()
    counts["wrong speaker"] = counts["words"] - int(matched_count)
    return counts


def _count_word_errors(
    turns: Sequence[ReferenceTurn], transcript: Transcript, language: str
) -> dict[str, int]:
    """Count the errors of the whole text, and those of each speaker's text (cpWER)."""
    with require_extra("dev"):
        from meeteval.wer import cp_word_error_rate, siso_word_error_rate

    def join_texts(pairs: Sequence[tuple[object, str | None]], speaker: object = None) -> str:
        text = " ".join(str(text) for name, text in pairs if speaker in (None, name))
        return " ".join(normalize_text(text, language))

    references = [(turn.speaker, turn.text) for turn in turns]
    hypotheses = [(segment.speaker, segment.text) for segment in transcript.segments]
    plain_result = siso_word_error_rate(join_texts(references), join_texts(hypotheses))
    attributed_result = cp_word_error_rate(
        [join_texts(references, name) for name in dict(references)],
        [join_texts(hypotheses, name) for name in dict(hypotheses)] or [""],
        reference_sort=False,
        hypothesis_sort=False,
    )
    return {
        "reference words": plain_result.length,
        "errors": plain_result.errors,
        "attributed errors": attributed_result.errors,
    }


def _compute_der(conversations: Sequence[Conversation], transcripts: Sequence[Transcript]) -> float:
    """Return the diarization error rate of what `-f rttm` writes, with overlaps, in percent."""
    with require_extra("dev"):
        from pyannote.core import Annotation, Segment, Timeline
        from pyannote.metrics.diarization import DiarizationErrorRate

    metric = DiarizationErrorRate(collar=2 * COLLAR_SECONDS)
    for conversation, transcript in zip(conversations, transcripts, strict=True):
        reference = Annotation()
        for index, turn in enumerate(conversation.turns):
            reference[Segment(*turn.span), index] = turn.speaker
        hypothesis = Annotation()
        for index, (start, end, speaker) in enumerate(list_speech_turns(transcript)):
            hypothesis[Segment(start, end), index] = speaker
        metric(reference.support(), hypothesis, uem=Timeline([Segment(0, transcript.duration)]))
    return 100 * abs(metric)
