"""Measure whether a route transcribes repeated and omitted words as they were spoken."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agerouter.corpus.splits import sample_evenly
from agerouter.errors import NoDataError
from agerouter.experiments.checks.context import CheckContext, compute_percentage, transcribe_texts
from agerouter.experiments.clips import has_verbatim_text
from agerouter.scoring import normalize_text
from agerouter.training.adapters import assign_languages
from agerouter.training.examples import TrainingClip, load_training_clips
from agerouter.training.word_editing import splice_word
from agerouter.types.age import AgeGroup
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.span import Samples


class SplicedClip(NamedTuple):
    """A clip in which one word is repeated or removed.

    Attributes:
        samples: The edited audio.
        word: The normalized word that is repeated or removed.
        reference_words: All the normalized words of the edited audio.
    """

    samples: Samples
    word: str
    reference_words: tuple[str, ...]


def check_verbatim_transcription(context: CheckContext) -> str:
    """Report how the baseline and the child route transcribe clips with a spliced word."""
    router = context.router
    child_clips = list(filter(has_verbatim_text, context.select_test_clips(AgeGroup.CHILD)))
    sample = assign_languages(sample_evenly(child_clips, context.clip_count), context.language)
    aligned_clips = load_training_clips(router.models.engine, sample, [])
    rng = np.random.default_rng(0)
    repetitions = _splice_clips(aligned_clips, context.language, rng, repeat=True)
    removals = _splice_clips(aligned_clips, context.language, rng, repeat=False)
    if not repetitions:
        raise NoDataError("no child's test clip has a word whose time is clear enough to splice")
    routes = [BASELINE_ROUTE]
    if AgeGroup.CHILD in router.bundle.settings.group_routes:
        routes.append(AgeGroup.CHILD)
    else:
        context.omissions.append("the bundle has no child route")
    rows = [_score_route(context, route, repetitions, removals) for route in routes]
    header = ["Route", "Repeats", "Written twice (%)", "Of those written at all (%)"]
    header += ["Skips", "Put back (%)", "In sentence case (%)"]
    title = "Children's test clips with one word spliced in twice, or cut out"
    return context.render_table(title, header, rows)


def is_sentence_case(text: str) -> bool:
    """Return whether `text` starts with a capital or digit and ends with sentence punctuation.

    A text of several words that is entirely in upper case does not count.
    """
    is_upper_case = text.isupper() and len(re.findall(r"[A-Z]{2,}", text)) > 1
    return bool(re.fullmatch(r"\W*[A-Z\d].*[.?!][\"']?", text)) and not is_upper_case


def _splice_clips(
    clips: Sequence[TrainingClip], language: str, rng: np.random.Generator, *, repeat: bool
) -> list[SplicedClip]:
    """Repeat or remove one word in each of `clips` that has a suitable word."""
    spliced_clips = []
    for clip in clips:
        splice = splice_word(clip.utterance.load_audio(), clip.words, rng, repeat=repeat)
        if not splice:
            continue
        samples, edited_words, word_index = splice
        normalized_words = normalize_text(clip.words[word_index].text, language)
        if len(normalized_words) == 1:
            reference_text = " ".join(word.text for word in edited_words)
            reference_words = normalize_text(reference_text, language)
            spliced_clips.append(SplicedClip(samples, normalized_words[0], reference_words))
    return spliced_clips


def _score_route(
    context: CheckContext, route: str, repetitions: list[SplicedClip], removals: list[SplicedClip]
) -> list[object]:
    """Return the table's row for `route`."""
    recordings = [clip.samples for clip in repetitions + removals]
    texts = transcribe_texts(context.router, recordings, route=route, language=context.language)
    hypotheses = [normalize_text(text, context.language) for text in texts]
    is_repeated = []
    is_repeated_if_recognized = []
    for clip, words in zip(repetitions, hypotheses[: len(repetitions)], strict=True):
        has_repetition = (clip.word, clip.word) in itertools.pairwise(words)
        is_repeated.append(has_repetition)
        if clip.word in words:
            is_repeated_if_recognized.append(has_repetition)
    is_restored = [
        words.count(clip.word) > clip.reference_words.count(clip.word)
        for clip, words in zip(removals, hypotheses[len(repetitions) :], strict=True)
    ]
    return [
        route,
        len(repetitions),
        compute_percentage(is_repeated),
        compute_percentage(is_repeated_if_recognized),
        len(removals),
        compute_percentage(is_restored),
        compute_percentage(map(is_sentence_case, texts)),
    ]
