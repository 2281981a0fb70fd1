"""The texts that `adapt` trains on: the user's transcripts, or else a model's pseudo-labels."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from agerouter.audio.samples import change_speed
from agerouter.cache import ResultCache
from agerouter.corpus import InputError, Utterance
from agerouter.corpus.inputs import map_recordings
from agerouter.corpus.splits import sample_evenly
from agerouter.errors import NoDataError
from agerouter.evaluation.caching import CachingRecognizer
from agerouter.languages import find_language_code
from agerouter.pipeline.concurrency import MAX_CONCURRENT_RECORDINGS
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.router import Router, load
from agerouter.runtime.model_files import get_repository_id
from agerouter.scoring import normalize_text
from agerouter.scoring.normalization import infer_text_language
from agerouter.training.alignment import (
    AlignedUtterance,
    RecordingRows,
    link_utterances,
    merge_regions,
)
from agerouter.training.recordings import align_recordings, decode_regions, group_by_recording
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.hypothesis import AudioChunk
from agerouter.types.span import Samples

log = logging.getLogger(__name__)

# A teacher needs more context than alignment does.
TEACHER_CHUNKING = ChunkingConfig(max_seconds=11.0, max_pause_seconds=0.6)
LANGUAGE_SAMPLE_ROWS = 8  # from which the language is detected
LANGUAGE_SAMPLE_SECONDS = 120  # of each such row that has no time range
CONSISTENCY_CHECK_SPEED = 0.92  # a self-label is used only if it is the same at this speed


class LabelingResult(NamedTuple):
    """The labelled speech of a user's recordings."""

    utterances: list[AlignedUtterance]
    excluded: list[InputError]  # the speech and the files that are not used
    teacher: str | None = None  # the model that wrote the training texts, if no person did
    reference_model: str | None = None  # the model that writes the test texts


def select_language_rows(
    router: Router, rows: Sequence[Utterance], language: str | None
) -> list[Utterance]:
    """Return the rows that are in one language, each with its code.

    Args:
        router: Detects the language if neither the rows nor their texts show it.
        rows: The user's rows. One that declares no language is assumed to be in this one.
        language: The language code, or None for the commonest in `rows`.

    Raises:
        NoDataError: Every row declares another language.
    """
    language = language or _infer_language(router, rows)
    selected_rows = [row for row in rows if find_language_code(row.language) in (None, language)]
    if not selected_rows:
        raise NoDataError(f"no recording is in the language {language}; check --language")
    excluded_count = len(rows) - len(selected_rows)
    if excluded_count:
        log.info(
            "%d row(s) are not in %s, and are left out; see --language", excluded_count, language
        )
    return [replace(row, language=language) for row in selected_rows]


def _infer_language(router: Router, rows: Sequence[Utterance]) -> str:
    """Return the commonest declared language, or else that of the texts, or of the audio."""
    declared_counts = Counter(filter(None, (find_language_code(row.language) for row in rows)))
    if declared_counts:
        return declared_counts.most_common(1)[0][0]
    return infer_text_language(row.text or "" for row in rows) or _detect_language(router, rows)


def _detect_language(router: Router, rows: Sequence[Utterance]) -> str:
    """Return the language of the most speech segments in a sample of `rows`."""

    def count_languages(_: Utterance, samples: Samples) -> Counter[str]:
        recording = AnalyzedRecording(samples)
        options = router.parse_options(route=BASELINE_ROUTE, num_speakers=1)
        counts: Counter[str] = Counter()
        for routed_turn in router.route_recording(recording, options, always_detect_language=True):
            counts[str(routed_turn.turn.language)] += len(routed_turn.speech_segments)
        return counts

    sampled_rows = [
        replace(row, end=row.end or LANGUAGE_SAMPLE_SECONDS) if row.start is None else row
        for row in sample_evenly(rows, LANGUAGE_SAMPLE_ROWS)
    ]
    segment_counts: Counter[str] = Counter()
    for _, row_counts in map_recordings(count_languages, sampled_rows, "language", []):
        segment_counts.update(row_counts)
    language = max(segment_counts, key=segment_counts.__getitem__, default="en")
    log.info("the detected language of the recordings is %s; --language overrides it", language)
    return language


@dataclass
class Labeler:
    """Provides the training and test texts of a user's recordings."""

    teacher: str | None  # the bundle or model that the user named
    device: str
    problems: list[InputError]  # receives an error for each unreadable recording
    _reference_bundle: str | None = None  # set if the model labels its own training data

    def label_recordings(
        self, router: Router, rows: Sequence[Utterance], min_minutes: float
    ) -> LabelingResult:
        """Split the recordings into utterances with texts.

        Args:
            router: The router of the bundle to adapt.
            rows: The user's rows, all with the same language code.
            min_minutes: Untranscribed recordings get pseudo-labels only if the transcripts
                cover less speech than this.

        Raises:
            NoDataError: Pseudo-labels are needed, and no better model exists to test them with.
        """
        recordings = group_by_recording(rows)
        transcribed = list(filter(_has_transcript, recordings))
        untranscribed = [recording for recording in recordings if not _has_transcript(recording)]
        excluded: list[InputError] = []
        utterances = align_recordings(router, transcribed, self.problems, excluded)
        transcribed_seconds = sum(aligned.span.duration for aligned in utterances)
        if not untranscribed or transcribed_seconds >= 60 * min_minutes:
            for recording in untranscribed:
                path = str(recording[0].audio)
                excluded.append(InputError(path, f"{path}: no transcript has the same name"))
            return LabelingResult(utterances, excluded)

        engine = router.models.engine
        language = str(rows[0].language)
        teacher = self.teacher or engine.get_teacher_bundle(language)
        if teacher:
            log.info("with no transcripts, %s labels the recordings", teacher)
            utterances += self._transcribe_regions(load(teacher, device=self.device), untranscribed)
            teacher_name = Path(teacher).resolve().name  # the bundle must not hold a local path
            return LabelingResult(utterances, excluded, teacher_name, teacher_name)

        # The reference model may be too slow to label hours on a CPU, but can label the test set.
        self._reference_bundle = engine.get_reference_bundle(language)
        model_name = Path(get_repository_id(router.bundle.settings.base_model)).name
        if language != "en" and "large" in model_name:
            raise NoDataError(
                f"no model is known to beat {model_name}; give transcripts, or a --teacher"
            )
        log.info("with no transcripts, %s trains on its own consistent hypotheses", model_name)
        self_labeled = self._transcribe_regions(router, untranscribed)
        utterances += self._select_consistent(router, self_labeled)
        return LabelingResult(utterances, excluded, model_name, self._reference_bundle)

    def label_test_set(self, utterances: Sequence[Utterance]) -> list[Utterance]:
        """Return `utterances`, with the reference model's texts in place of any self-labels."""
        if not self._reference_bundle:
            return list(utterances)
        reference_router = load(self._reference_bundle, device=self.device)
        transcribe_clip = _create_clip_transcriber(reference_router, speed=1.0)
        results = map_recordings(transcribe_clip, utterances, "labelling", self.problems)
        return [replace(utterance, text=text) for utterance, text in results]

    def _transcribe_regions(
        self, router: Router, recordings: Sequence[RecordingRows]
    ) -> list[AlignedUtterance]:
        """Return an utterance for each region with a non-empty hypothesis, which is its text."""
        labeled_utterances = []
        for rows, regions in decode_regions(router, recordings, self.problems, TEACHER_CHUNKING):
            utterances = link_utterances(
                merge_regions(_find_row_at(rows, region.speech_span.start), [region], region.text)
                for region in regions
            )
            labeled_utterances += [aligned for aligned in utterances if aligned.hypothesis_text]
        return labeled_utterances

    def _select_consistent(
        self, router: Router, aligned_utterances: Sequence[AlignedUtterance]
    ) -> list[AlignedUtterance]:
        """Return the utterances whose words the baseline reproduces at another speed."""
        results = map_recordings(
            _create_clip_transcriber(router, CONSISTENCY_CHECK_SPEED),
            [aligned.utterance for aligned in aligned_utterances],
            "checking",
            self.problems,
            MAX_CONCURRENT_RECORDINGS // 2,
        )
        perturbed_texts = dict(results)
        consistent_utterances = []
        for aligned in aligned_utterances:
            language = aligned.utterance.language
            perturbed_words = normalize_text(perturbed_texts.get(aligned.utterance, ""), language)
            if perturbed_words == normalize_text(aligned.hypothesis_text, language):
                consistent_utterances.append(aligned)
        return consistent_utterances


def _create_clip_transcriber(router: Router, speed: float) -> Callable[[Utterance, Samples], str]:
    """Return a function that decodes a segmented clip at `speed`, as one chunk of the baseline."""
    cache = ResultCache("training/labels")

    def transcribe_clip(utterance: Utterance, samples: Samples) -> str:
        recognizer = CachingRecognizer(router.models.get_recognizer(BASELINE_ROUTE), cache)
        chunk = AudioChunk(change_speed(samples, speed), str(utterance.language))
        [hypothesis] = recognizer.transcribe_chunks([chunk])
        return hypothesis.text

    return transcribe_clip


def _has_transcript(rows: RecordingRows) -> bool:
    return any(row.text for row in rows)


def _find_row_at(rows: RecordingRows, time: float) -> Utterance:
    """Return the last row that starts by `time` seconds, or else the first row."""
    for row in reversed(rows):
        if (row.start or 0) <= time:
            return row
    return rows[0]
