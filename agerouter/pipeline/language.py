"""Stage 4: detect the language of each speech segment, from three sources in order of their cost.

A probe reads the age classifier's features. The base model's confidence in a draft transcript
costs one decoding. The language engine runs only if these two are inconclusive.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from agerouter.audio.segmentation import compute_pauses
from agerouter.errors import RouteUnavailableError
from agerouter.pipeline.models import ModelLoader
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.session import SpeakerSession
from agerouter.pipeline.speaker_scores import normalize_probabilities
from agerouter.runtime.scheduler import get_scheduler
from agerouter.speakers.viterbi import decode_viterbi, group_by_label
from agerouter.types.hypothesis import Words
from agerouter.types.span import Span, sum_durations

type LanguageProbabilities = dict[str, float]  # by language code

ENGLISH = {"en": 1.0}
MIN_CONFIDENCE = 0.9  # from this probability of English, the language engine is not run
# Without drafts, English needs only this probability if no other language has one half. On dev,
# such an uncertain detection of another language is often English with an accent.
MIN_ENGLISH_PROBABILITY = 0.05
MAX_RULED_OUT_PROBABILITY = 0.02  # of the main language; below it, a region may have another
MIN_SPEAKER_LANGUAGE_SECONDS = 2.5  # of speech, from which a speaker has a language of their own

# These were chosen on dev, and are in nats unless they say otherwise.
DECISIVE_LOG_ODDS = 5.0  # of the probe, from which no English draft is made
FULL_PROBE_SECONDS = 2.0  # of speech; the probe has less weight on one or two words
CONFIDENCE_WEIGHT = 1.75
MAX_EVIDENCE_SECONDS = 12.0  # of speech; more does not increase a draft's weight
MAX_EVIDENCE = 6.0  # so that the language engine decides between two confident drafts
MAX_PRELIMINARY_EVIDENCE = 2.5  # an English draft of German speech can also be confident
# The margins by which a language must beat English. The language engine often takes an accent for
# another language, and the fallback model's text has many errors even in the right one.
SCRIPT_COST = 2.5
FALLBACK_COST = 4.0
# The mean word probability that is no evidence either way. English must cover every accent.
NEUTRAL_ENGLISH_CONFIDENCE = 0.66
NEUTRAL_CONFIDENCE = 0.8
CONFIDENCE_RANGE = (0.3, 0.99)
NO_WORDS_CONFIDENCE = 0.5
MIN_SCRIPT_PROBABILITY = 0.01  # for which a draft is made
MIN_QUICK_ENGLISH_PROBABILITY = 0.1  # from quick detection, for English to need no more drafts
MIN_DETECTED_PROBABILITY = 1e-6

MIN_REGION_SECONDS = 1.0  # of speech; a shorter region is treated as an outlier
MIN_SEGMENT_PROBABILITY = 0.02  # so that one segment costs at most 4 nats
FULL_WEIGHT_SECONDS = 1.5  # a shorter segment has less weight
# The cost of a change of language in nats, interpolated by the duration of the pause.
CHANGE_PAUSE_SECONDS = (0.0, 0.25)
CHANGE_COSTS = (6.0, 1.0)


class DraftModel(NamedTuple):
    """A base model that is not told the language, but only restricted to its script.

    Attributes:
        language_scripts: The script of each language that it transcribes.
        transcribe: Takes a language code, the sorted speech segments that are in that language,
            and a subset of them. Returns at least the words of the subset.
    """

    language_scripts: Mapping[str, str]
    transcribe: Callable[[str, Sequence[Span], Sequence[Span]], Words]


@dataclass(frozen=True)
class LanguageDetector:
    """Detects the languages of one recording.

    Attributes:
        recording: The recording.
        speech_segments: All its speech segments, in order.
        speakers: The name of each segment's speaker.
        models: Gives the language probe and the language engine.
        allowed_languages: The only language codes that may be detected; empty for any.
        draft_model: The base model, if its drafts are evidence of the language.
    """

    recording: AnalyzedRecording
    speech_segments: Sequence[Span]
    speakers: Sequence[str]
    models: ModelLoader
    allowed_languages: Sequence[str] = ()
    draft_model: DraftModel | None = None

    def detect_languages(self, session: SpeakerSession) -> list[LanguageProbabilities]:
        """Return, for each speech segment, the language of the region that it belongs to.

        A speaker has the main language, and a region its speaker's, unless that is ruled out.

        Args:
            session: Has the languages of a stream's earlier speech. Without any, the main language
                is that of all the segments together.

        Raises:
            RouteUnavailableError: The language engine is needed and cannot be loaded.
        """
        probe = self.models.language_probe
        if probe:  # fill the cache in batches, for the calls below
            self.recording.compute_features(probe.feature_extractor, self.speech_segments)
        english_words = self._transcribe_english_draft()
        priors = self._find_speaker_languages(session, english_words)
        prior_by_segment = {
            segment: priors[speaker]
            for segment, speaker in zip(self.speech_segments, self.speakers, strict=True)
        }
        regions = []
        for coarse_region in self._split_by_english_probability(english_words):
            for region in self._split_by_language_engine(coarse_region, english_words):
                runs = itertools.groupby(region, prior_by_segment.__getitem__)
                regions += [(prior, list(run)) for prior, run in runs]
        if len(regions) == 1 and not session.language:
            return list(prior_by_segment.values())
        results: list[LanguageProbabilities] = []
        for prior, region in regions:
            results += [self._update_language(prior, region, english_words)] * len(region)
        return results

    def _find_speaker_languages(
        self, session: SpeakerSession, english_words: Words
    ) -> dict[str, LanguageProbabilities]:
        """Return the prior of each speaker, by name."""
        if session.language:
            languages = session.languages
            return {name: {languages.get(name, session.language): 1.0} for name in self.speakers}
        main_result = self._identify_language(self.speech_segments, english_words)
        segments_by_speaker = defaultdict(list)
        for segment, speaker in zip(self.speech_segments, self.speakers, strict=True):
            segments_by_speaker[speaker].append(segment)
        priors = dict.fromkeys(segments_by_speaker, main_result)
        for speaker, segments in segments_by_speaker.items():
            if len(priors) > 1 and sum_durations(segments) >= MIN_SPEAKER_LANGUAGE_SECONDS:
                priors[speaker] = self._update_language(main_result, segments, english_words)
        return priors

    def _update_language(
        self, prior: LanguageProbabilities, segments: Sequence[Span], english_words: Words
    ) -> LanguageProbabilities:
        """Return `prior`, or the language of `segments` if they rule out its top language."""
        prior_language = max(prior, key=prior.__getitem__)
        result = self._identify_language(
            segments, english_words, favours_english=prior_language == "en"
        )
        prior_probability = result.get(prior_language, 1 - sum(result.values()))
        is_ruled_out = prior_probability < MAX_RULED_OUT_PROBABILITY
        return result if is_ruled_out and max(result.values()) > 0.5 else prior

    def _transcribe_english_draft(self) -> Words:
        """Decode as English the segments on which the probe is inconclusive."""
        if self.draft_model is None:
            return []
        segments = self._select_drafted_segments(self.speech_segments)
        return self.draft_model.transcribe("en", self.speech_segments, segments)

    def _select_drafted_segments(self, segments: Sequence[Span]) -> list[Span]:
        if self.draft_model is None:
            return []
        return [span for span in segments if abs(self._score_probe([span])) < DECISIVE_LOG_ODDS]

    def _split_by_english_probability(self, english_words: Words) -> list[Sequence[Span]]:
        if not _can_split(self.speech_segments):
            return [self.speech_segments]
        rows = []
        for segment in self.speech_segments:
            probability = self._estimate_english_probability([segment], english_words)
            rows.append([probability, 1 - probability])
        return _split_regions(self.speech_segments, rows)

    def _split_by_language_engine(
        self, segments: Sequence[Span], english_words: Words
    ) -> list[Sequence[Span]]:
        """Split a region that is not English. Quick detection only marks where it may change."""
        if not _can_split(segments):
            return [segments]
        if self._estimate_english_probability(segments, english_words) > 0.5:
            return [segments]
        engine = self.models.language_engine

        def detect_quickly(segment: Span) -> list[float]:
            samples = segment.slice_samples(self.recording.samples)
            return list(engine.detect_languages(samples, quickly=True).values())

        rows = self.recording.get_or_compute(
            ("segment languages", *segments), lambda: get_scheduler().map(detect_quickly, segments)
        )
        return _split_regions(segments, rows)

    def _identify_language(
        self, segments: Sequence[Span], english_words: Words, *, favours_english: bool = True
    ) -> LanguageProbabilities:
        """Identify the one language of `segments`.

        Without `favours_english`, English needs as much evidence as a change of language.
        """
        english_probability = self._estimate_english_probability(segments, english_words)
        threshold = MIN_CONFIDENCE if favours_english else 1 - MAX_RULED_OUT_PROBABILITY
        if english_probability >= threshold:
            return ENGLISH
        is_likely_english = english_probability > 0.5
        try:
            if favours_english and is_likely_english and not self._is_english_unlikely(segments):
                return ENGLISH
            detected = self._run_language_engine(segments, quickly=False)
        except RouteUnavailableError:
            if is_likely_english:
                return ENGLISH
            raise
        if self.allowed_languages:
            detected = normalize_probabilities(
                {code: detected.get(code, 0.0) for code in self.allowed_languages}
            )
        if self.draft_model:
            return self._choose_by_drafts(self.draft_model, segments, detected, english_words)
        is_english_possible = detected.get("en", 0) >= MIN_ENGLISH_PROBABILITY
        if favours_english and is_english_possible and _get_top_foreign_probability(detected) < 0.5:
            return ENGLISH
        weights = {}
        for code, probability in detected.items():
            prior = english_probability if code == "en" else 1 - english_probability
            weights[code] = probability * prior
        return normalize_probabilities(weights)

    def _is_english_unlikely(self, segments: Sequence[Span]) -> bool:
        """Return whether quick detection doubts English enough to justify the full detection."""
        detected = self._run_language_engine(segments, quickly=True)
        if self.draft_model:  # the drafts correct the language engine where it mistakes an accent
            return detected.get("en", 0.0) < MIN_QUICK_ENGLISH_PROBABILITY
        return _get_top_foreign_probability(detected) >= MIN_CONFIDENCE

    def _choose_by_drafts(
        self,
        draft_model: DraftModel,
        segments: Sequence[Span],
        detected: LanguageProbabilities,
        english_words: Words,
    ) -> LanguageProbabilities:
        """Return probabilities whose top language is the one with the fewest expected errors.

        The base model transcribes every language of a script alike, so their probabilities add up.
        The fallback model's text is right only in the very language that it is given.
        """
        scripts = draft_model.language_scripts
        scores = {
            code: math.log(max(probability, MIN_DETECTED_PROBABILITY)) - FALLBACK_COST
            for code, probability in detected.items()
            if code not in scripts
        }
        if "en" in detected:
            draft_score = self._score_english_draft(segments, english_words)
            scores["en"] = math.log(max(detected["en"], MIN_DETECTED_PROBABILITY))
            scores["en"] += self._score_probe(segments) + draft_score
        for script in sorted(set(scripts.values()) - {scripts["en"]}):
            codes = [code for code in detected if scripts.get(code) == script]
            script_probability = math.fsum(detected[code] for code in codes)
            if codes and script == "LATIN":
                # The language engine hardly knows some of these, like Maltese, so always draft.
                script_probability = max(script_probability, MIN_SCRIPT_PROBABILITY)
            if script_probability >= MIN_SCRIPT_PROBABILITY:
                code = max(codes, key=detected.__getitem__)
                draft_score = _score_draft(draft_model, segments, code)
                scores[code] = math.log(script_probability) - SCRIPT_COST + draft_score
        best_language = max(scores, key=scores.__getitem__)
        probabilities = dict(zip(scores, softmax(list(scores.values())).tolist(), strict=True))
        if best_language == "en":
            return {"en": probabilities["en"]}
        probabilities.pop("en", None)  # or an English route would favour it a second time
        return probabilities

    def _score_english_draft(self, segments: Sequence[Span], english_words: Words) -> float:
        drafted_segments = self._select_drafted_segments(segments)
        if not drafted_segments:
            return 0.0
        return _score_confidence(english_words, drafted_segments, NEUTRAL_ENGLISH_CONFIDENCE)

    def _estimate_english_probability(
        self, segments: Sequence[Span], english_words: Words
    ) -> float:
        """Return the probability of English from the probe and the draft alone."""
        evidence = min(self._score_english_draft(segments, english_words), MAX_PRELIMINARY_EVIDENCE)
        return float(expit(self._score_probe(segments) + evidence))

    def _score_probe(self, segments: Sequence[Span]) -> float:
        """Return the probe's log odds of English."""
        if self.allowed_languages and "en" not in self.allowed_languages:
            return -math.inf
        probe = self.models.language_probe
        if probe is None:
            return 0.0
        features = self.recording.compute_mean_features(probe.feature_extractor, segments)
        log_odds = float(logit(np.clip(probe.predict_probability(features), 1e-6, 1 - 1e-6)))
        if self.draft_model is None:
            return log_odds
        return log_odds * min(1.0, sum_durations(segments) / FULL_PROBE_SECONDS)

    def _run_language_engine(
        self, segments: Sequence[Span], *, quickly: bool
    ) -> LanguageProbabilities:
        def detect_languages() -> LanguageProbabilities:
            engine = self.models.language_engine
            max_seconds = engine.capabilities.chunking.max_seconds
            excerpt = self.recording.extract_excerpt(segments, max_seconds)
            return engine.detect_languages(excerpt, quickly=quickly)

        return self.recording.get_or_compute(("language", quickly, *segments), detect_languages)


def _get_top_foreign_probability(probabilities: LanguageProbabilities) -> float:
    """Return the highest probability of a language other than English."""
    return max((value for code, value in probabilities.items() if code != "en"), default=0)


def _score_draft(draft_model: DraftModel, segments: Sequence[Span], language: str) -> float:
    """Return the evidence, in nats, for `language` in a draft of the start of `segments`."""
    cumulative_seconds = np.cumsum([segment.duration for segment in segments])
    last_index = int(np.searchsorted(cumulative_seconds, MAX_EVIDENCE_SECONDS))
    scored_segments = segments[: last_index + 1]
    words = draft_model.transcribe(language, segments, scored_segments)
    return _score_confidence(words, scored_segments, NEUTRAL_CONFIDENCE)


def _score_confidence(words: Words, segments: Sequence[Span], neutral_confidence: float) -> float:
    """Return the evidence, in nats, that the `words` in `segments` are in the right language."""
    probabilities = []
    for segment in segments:
        first_index = bisect.bisect(words, segment.start, key=lambda word: word.end)
        end_index = bisect.bisect(words, segment.end, key=lambda word: word.start)
        probabilities += [word.probability for word in words[first_index:end_index]]
    confidence = np.clip(fmean(probabilities or [NO_WORDS_CONFIDENCE]), *CONFIDENCE_RANGE)
    weight = CONFIDENCE_WEIGHT * math.sqrt(min(sum_durations(segments), MAX_EVIDENCE_SECONDS))
    return min(weight * float(logit(confidence) - logit(neutral_confidence)), MAX_EVIDENCE)


def _can_split(segments: Sequence[Span]) -> bool:
    return len(segments) > 1 and sum_durations(segments) >= 2 * MIN_REGION_SECONDS


def _split_regions(
    segments: Sequence[Span], probabilities: Sequence[Sequence[float]]
) -> list[Sequence[Span]]:
    """Split `segments`, which each have a row of `probabilities`, where the language changes.

    A region that is shorter than MIN_REGION_SECONDS joins a neighbour.
    """
    weights = np.array([[min(1, segment.duration / FULL_WEIGHT_SECONDS)] for segment in segments])
    costs = -np.log(np.maximum(probabilities, MIN_SEGMENT_PROBABILITY)) * weights
    change_costs = np.interp(compute_pauses(segments), CHANGE_PAUSE_SECONDS, CHANGE_COSTS)
    labels = decode_viterbi(costs, change_costs.tolist())
    regions: list[Sequence[Span]] = []
    for run in group_by_label(segments, labels):
        if regions and min(sum_durations(run), sum_durations(regions[-1])) < MIN_REGION_SECONDS:
            regions[-1] = [*regions[-1], *run]
        else:
            regions.append(run)
    return regions
