"""The training examples of an adapter: clips with timed words, augmented anew for each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agerouter.audio.samples import compute_audio_digest, get_duration
from agerouter.audio.vad import find_speech
from agerouter.cache import ResultCache
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.engines.base import Engine
from agerouter.engines.training import AugmentedExample
from agerouter.errors import AudioError
from agerouter.evaluation.caching import CachingRecognizer
from agerouter.training.perturbation import Perturbation
from agerouter.training.reference_formatting import TimedWord, format_references
from agerouter.training.word_editing import crop_words, insert_pause, splice_word
from agerouter.types.age import AgeGroup
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis
from agerouter.types.span import Samples, Span

# The limits of a training clip, which every engine's loss supports.
MAX_CLIP_SECONDS = 30
MAX_CLIP_WORDS = 120
MAX_CONCURRENT_CLIPS = 32  # enough to fill the base model's batches

SPLICE_PROBABILITY = 0.25  # that a word is repeated or deleted
REPEAT_PROBABILITY = 0.65  # that a splice repeats its word
MIN_MARGIN_SECONDS = 0.1


@dataclass(frozen=True)
class TrainingClip:
    """An utterance with its target words. It is the `TrainingExample` of the engines' losses."""

    utterance: Utterance
    audio_digest: str
    words: Sequence[TimedWord]
    speech_span: Span  # from the first word to the last
    is_replayed: bool = False  # it is of other speakers, whom the adapter must not forget
    perturbation: Perturbation = field(default_factory=Perturbation)

    @property
    def language(self) -> str | None:
        return self.utterance.language

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    def augment(
        self, rng: np.random.Generator, max_seconds: float, max_margin_seconds: float
    ) -> AugmentedExample:
        """Return the result of `TrainingPack.augment` for this clip alone."""
        [example] = TrainingPack([self]).augment(rng, max_seconds, max_margin_seconds)
        return example

    def edit_audio(
        self, rng: np.random.Generator, max_seconds: float, max_margin_seconds: float
    ) -> AugmentedExample:
        """Load the audio, and vary its words and margins. See `TrainingPack.augment`."""
        samples, words, speech_span = self._edit_words(rng, max_seconds)
        start = max(0.0, speech_span.start - rng.uniform(MIN_MARGIN_SECONDS, max_margin_seconds))
        end = speech_span.end + rng.uniform(MIN_MARGIN_SECONDS, max_margin_seconds)
        text = " ".join(word.text for word in words)
        trimmed_span = Span(speech_span.start - start, speech_span.end - start)
        return AugmentedExample(Span(start, end).slice_samples(samples), text, trimmed_span)

    def _edit_words(
        self, rng: np.random.Generator, max_seconds: float
    ) -> tuple[Samples, Sequence[TimedWord], Span]:
        """Return the audio, the words and the speech span after any cropping and splicing."""
        samples = self.utterance.load_audio()
        words = self.words
        speech_span = self.speech_span
        if self.is_replayed and speech_span.duration > max_seconds:
            cropped = crop_words(samples, words, speech_span, max_seconds, rng)
            if cropped:
                samples, words = cropped
                speech_span = Span(0.0, get_duration(samples))
        duration = get_duration(samples)
        if duration >= MAX_CLIP_SECONDS - 5:
            return samples, words, speech_span
        if rng.random() < SPLICE_PROBABILITY:
            repeat = rng.random() < REPEAT_PROBABILITY
            spliced = splice_word(samples, words, rng, repeat=repeat)
            if spliced:
                samples, words, _ = spliced
        elif self.perturbation.imitated_group == AgeGroup.ELDERLY:
            samples = insert_pause(samples, words, rng)
        speech_end = speech_span.end + get_duration(samples) - duration
        return samples, words, Span(speech_span.start, speech_end)


@dataclass(frozen=True)
class TrainingPack:
    """Clips of one speaker. It is the `ExamplePack` of the engines' losses."""

    examples: Sequence[TrainingClip]

    def augment(
        self, rng: np.random.Generator, max_seconds: float, max_margin_seconds: float
    ) -> list[AugmentedExample]:
        """Vary each clip's words and margins, and the voice, speed, channel and gain of all alike.

        Args:
            rng: The source of all randomness.
            max_seconds: A replayed clip with more speech is cropped to about this duration.
            max_margin_seconds: The longest audio that is kept before and after the speech.

        Returns:
            The augmented audio of each clip, with its text and the span of its speech.
        """
        edited = [clip.edit_audio(rng, max_seconds, max_margin_seconds) for clip in self.examples]
        joined_samples = np.concatenate([example.samples for example in edited])
        max_duration = max(get_duration(example.samples) for example in edited)
        max_stretch = (MAX_CLIP_SECONDS - 0.2) / max_duration
        first_clip = self.examples[0]
        perturbed_samples = first_clip.perturbation.perturb_audio(
            joined_samples, first_clip.utterance.sex, max_stretch, rng
        )
        stretch = len(perturbed_samples) / len(joined_samples)
        boundaries = stretch * np.cumsum([len(example.samples) for example in edited[:-1]])
        parts = np.split(perturbed_samples, boundaries.astype(int))
        results = []
        for (_, text, speech), samples in zip(edited, parts, strict=True):
            speech_end = min(get_duration(samples), speech.end * stretch)
            results.append(
                AugmentedExample(samples, text, Span(speech.start * stretch, speech_end))
            )
        return results


def load_training_clips(
    engine: Engine, utterances: Sequence[Utterance], problems: list[InputError]
) -> list[TrainingClip]:
    """Transcribe `utterances` with the base model, and format their texts in its style.

    Args:
        engine: The base model. Its hypothesis is the target of an utterance without a text.
        utterances: The clips, each with a language code.
        problems: Receives an error for each clip that is unreadable, too long or silent.

    Returns:
        The clips that have at least one target word, in order.
    """
    recognizer = CachingRecognizer(engine.create_recognizer(), ResultCache("training/word_times"))
    decoding = DecodingOptions(word_timestamps=True)

    def transcribe_clip(utterance: Utterance, samples: Samples) -> TrainingClip:
        if exceeds_clip_limits(get_duration(samples), utterance.text):
            raise AudioError(
                f"{utterance.audio}: too long to train on; split it and its text into clips "
                f"of at most {MAX_CLIP_SECONDS} s and {MAX_CLIP_WORDS} words"
            )
        speech_mask = find_speech(samples)
        if not speech_mask.duration:
            raise AudioError(f"{utterance.audio}: no speech to train on; check or remove the row")
        # A greedy draft is quicker, and its word times do not change with the search's settings.
        chunk = AudioChunk(samples, str(utterance.language), speech_mask.regions, is_draft=True)
        [hypothesis] = recognizer.transcribe_chunks([chunk], decoding)
        words = _extract_timed_words(hypothesis)
        audio_digest = compute_audio_digest(samples)
        return TrainingClip(utterance, audio_digest, words, speech_mask.span)

    results = map_recordings(transcribe_clip, utterances, "reading", problems, MAX_CONCURRENT_CLIPS)
    clips = [clip for _, clip in results]
    targets = format_references(
        [clip.utterance.text for clip in clips],
        [clip.words for clip in clips],
        [str(clip.language) for clip in clips],
    )
    return [replace(clip, words=words) for clip, words in zip(clips, targets, strict=True) if words]


def exceeds_clip_limits(duration: float, text: str | None) -> bool:
    """Return whether a clip of `duration` seconds with `text` is too long to train on."""
    return duration > MAX_CLIP_SECONDS or len((text or "").split()) > MAX_CLIP_WORDS


def _extract_timed_words(hypothesis: Hypothesis) -> list[TimedWord]:
    """Return the space-separated words of `hypothesis`."""
    timed_words: list[TimedWord] = []
    for segment in hypothesis.segments:
        for word in segment.words:
            text = word.word
            start = word.start
            if timed_words and not text.startswith(" "):  # the rest of "well-known" or of "3.5"
                prefix = timed_words.pop()
                assert prefix.span
                text = prefix.text + text
                start = prefix.span.start
            timed_words.append(TimedWord(text.strip(), Span(start, word.end)))
    return [word for word in timed_words if word.text]
