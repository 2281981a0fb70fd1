"""The input and the output of every recogniser."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

from agerouter.types.chunking import ChunkingConfig
from agerouter.types.context import DecodingContext
from agerouter.types.decoding import DecodingOptions
from agerouter.types.span import Samples, Span

SEGMENT_SCORE_NAMES = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
MAX_RELIABLE_TEMPERATURE = 0.5  # text that is sampled at a higher one prompts no later chunk


class AudioChunk(NamedTuple):
    """The audio that a recogniser decodes at once. Times are seconds from the chunk's start.

    Attributes:
        samples: The audio.
        language: The code of its language.
        speech_spans: The spans with speech, if they are known.
        is_language_detected: Whether `language` was detected, and not specified by the user.
        previous_text: The text before the chunk, if decoding is conditioned on it.
        sound_spans: All spans that are not silent, including `speech_spans`, if they are known.
        packed_spans: If it is a pack, the spans of one speaker's chunks in it. Each is a separate
            utterance, which is decoded with the others as its context.
        context: The speaker's previous speech, if the hypothesis is to continue it.
        is_draft: Whether it gets no beam search. That is quicker for word times, and needed for
            language detection: beams raise a wrong language's probabilities by omitting words.
        draft_searches: Where a draft stores its searches, by span. The same recogniser continues
            from them when it gets this audio again, so they never change a result.
    """

    samples: Samples
    language: str
    speech_spans: Sequence[Span] = ()
    is_language_detected: bool = False
    previous_text: str = ""
    sound_spans: Sequence[Span] = ()
    packed_spans: Sequence[Span] = ()
    context: DecodingContext | None = None
    is_draft: bool = False
    draft_searches: dict[Span, Any] | None = None


@dataclass(frozen=True)
class Word:
    """A word with its times.

    Attributes:
        word: The text, with the space before it, as in Whisper.
        start: The start in seconds.
        end: The end in seconds.
        probability: The model's confidence, if it reports one.
        speaker: The speaker's name, in a transcript.
    """

    word: str
    start: float
    end: float
    probability: float | None = None
    speaker: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class TokenizedWord(Word):
    """A word with its tokens, so that a segment can be divided between any two words.

    Attributes:
        tokens: The token ids.
        open_text: The text without the final mark that was added to it, if the sentence probably
            continues.
    """

    probability: float = 0.0
    tokens: tuple[int, ...] = ()
    open_text: str | None = None

    def shift(self, offset: float) -> Self:
        """Return this word `offset` seconds later."""
        return replace(self, start=self.start + offset, end=self.end + offset)


type Words = list[TokenizedWord]


@dataclass(frozen=True)
class HypothesisSegment:
    """A part of a hypothesis with its times in seconds, and the fields of Whisper's segments."""

    start: float
    end: float
    text: str
    _: KW_ONLY
    words: tuple[Word, ...] = ()
    tokens: tuple[int, ...] = ()
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


class Hypothesis(NamedTuple):
    """A recogniser's result for one chunk.

    Attributes:
        text: The text of all segments.
        segments: The segments, in order.
        language: The language, if the recogniser detected it.
        used_fast_path: Whether the engine's `FastPath` produced it.
        is_sampled: Whether it was sampled at a high temperature, to break a repetition loop.
        context: If the chunk had a context, the one for the speaker's next chunk.
    """

    text: str
    segments: list[HypothesisSegment]
    language: str | None = None
    used_fast_path: bool = False
    is_sampled: bool = False
    context: DecodingContext | None = None


class Recognizer(Protocol):
    """Anything that transcribes chunks: a local model, an endpoint, a wrapped host or a cache."""

    @property
    def chunking_config(self) -> ChunkingConfig:
        """How long audio has to be divided for this recogniser."""

    def transcribe_chunks(
        self, chunks: Sequence[AudioChunk], options: DecodingOptions, /
    ) -> Iterator[Hypothesis]:
        """Return an iterator over the hypothesis of each of `chunks`, in order.

        A local model queues all chunks before it returns, so that they share batches.
        """

    def get_cache_key(self, chunk: AudioChunk, /) -> object:
        """Return a JSON-like value of the recogniser's state that `chunk`'s result depends on."""


def parse_whisper_result(
    text: str, segments: Iterable[Mapping[str, Any]], duration: float
) -> Hypothesis:
    """Convert a result in Whisper's format to a hypothesis.

    Args:
        text: The full text.
        segments: The segments as dicts. Their times may overlap or exceed `duration`.
        duration: The duration of the audio in seconds.

    Returns:
        The hypothesis without empty segments, whose times are in order and within the audio.
    """
    parsed_segments: list[HypothesisSegment] = []
    for segment in segments:
        segment_text = " ".join(segment["text"].split())
        if not segment_text:
            continue
        min_start = parsed_segments[-1].end if parsed_segments else 0.0
        span = _clamp_times(segment, Span(min_start, duration))
        words = tuple(_parse_word(word, span) for word in segment.get("words") or ())
        scores = {name: float(segment.get(name) or 0) for name in SEGMENT_SCORE_NAMES}
        tokens = tuple(segment.get("tokens") or ())
        parsed_segments.append(
            HypothesisSegment(*span, segment_text, words=words, tokens=tokens, **scores)
        )
    is_sampled = any(segment.temperature > MAX_RELIABLE_TEMPERATURE for segment in parsed_segments)
    return Hypothesis(" ".join(text.split()), parsed_segments, is_sampled=is_sampled)


def _parse_word(word: Mapping[str, Any], bounds: Span) -> Word:
    start, end = _clamp_times(word, bounds)
    probability = word.get("probability")
    return Word(word["word"], start, end, None if probability is None else float(probability))


def _clamp_times(record: Mapping[str, Any], bounds: Span) -> Span:
    """Return the start and end of `record` within `bounds`, rounded to milliseconds."""
    start = min(max(float(record["start"]), bounds.start), bounds.end)
    end = min(max(float(record["end"]), start), bounds.end)
    return Span(round(start, 3), round(end, 3))
