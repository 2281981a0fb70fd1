"""Move a speaker off the baseline if it is uncertain of their first words.

Age does not show an accent, but the baseline's word probabilities do. A speaker who stays costs
nothing, as those words are a part of their transcript.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from agerouter.audio.segmentation import measure_overlap
from agerouter.pipeline.packs import SharedChunk
from agerouter.pipeline.plan import DecodingPlan
from agerouter.pipeline.routing import RoutedTurn
from agerouter.pipeline.shared_chunks import select_turns
from agerouter.pipeline.words import label_words
from agerouter.types.transcript import Turn

SAMPLE_SECONDS = 30.0  # of one speaker's speech, after which no further chunk is sampled

type SpeakerKey = tuple[str | None, str | None]  # a name and a language code


class _SampledChunk(NamedTuple):
    """A `chunk`, and the `turns` that have speech in it."""

    chunk: SharedChunk
    turns: Sequence[RoutedTurn]


def reroute_uncertain_speakers(plans: Sequence[DecodingPlan]) -> list[DecodingPlan]:
    """Return `plans`, with the decisions that the baseline's word probabilities imply.

    Args:
        plans: That of one recording, or those of several recordings of one speaker.
    """
    sample = list(_sample_chunks(plans))
    chunk_count = sum(len(run.shared_chunks) for plan in plans for run in plan.runs)
    # A `Speaker`'s only chunk continues their stored context, so it would be decoded twice.
    if not sample or (plans[0].decoder.contexts and chunk_count == 1):
        return list(plans)
    chunk_words = plans[0].decoder.pack_decoder.decode_alone([chunk for chunk, _ in sample])
    probabilities_by_speaker = defaultdict[SpeakerKey, list[float]](list)
    for (chunk, turns), words in zip(sample, chunk_words, strict=True):
        for word, turn, _ in label_words(words, [routed.turn for routed in turns], chunk.route):
            probabilities_by_speaker[_get_speaker_key(turn)].append(word.probability)
    return [_revise_plan(plan, probabilities_by_speaker) for plan in plans]


def _sample_chunks(plans: Sequence[DecodingPlan]) -> Iterator[_SampledChunk]:
    """Yield the first chunks of each speaker who has another route to move to."""
    seconds_by_speaker = defaultdict[SpeakerKey, float](float)
    for plan in plans:
        for run in plan.runs:
            for chunk in run.shared_chunks:
                turns = select_turns(run.turns, chunk.layout.bounds)
                movable_turns = [routed for routed in turns if _is_movable(plan, routed, chunk)]
                keys = [_get_speaker_key(routed.turn) for routed in movable_turns]
                if any(seconds_by_speaker[key] < SAMPLE_SECONDS for key in keys):
                    yield _SampledChunk(chunk, turns)
                for key, routed in zip(keys, movable_turns, strict=True):
                    seconds = measure_overlap(routed.speech_segments, chunk.layout.bounds)
                    seconds_by_speaker[key] += seconds


def _is_movable(plan: DecodingPlan, routed: RoutedTurn, chunk: SharedChunk) -> bool:
    decision = routed.turn.decision
    task = plan.decoder.options.decoding.task
    route = plan.decoder.policy.find_alternative_route(decision, chunk.language, task)
    return route is not None and chunk.route == decision.route


def _revise_plan(
    plan: DecodingPlan, probabilities_by_speaker: dict[SpeakerKey, list[float]]
) -> DecodingPlan:
    decoder = plan.decoder
    original_turns = [routed for run in plan.runs for routed in run.turns]
    turns = []
    for routed in original_turns:
        turn = routed.turn
        decision = decoder.policy.apply_word_probabilities(
            turn.decision,
            probabilities_by_speaker.get(_get_speaker_key(turn), []),
            turn.language,
            decoder.options.decoding.task,
        )
        turns.append(routed._replace(turn=replace(turn, decision=decision)))
    if turns == original_turns:
        return plan
    return replace(plan, runs=decoder.build_chunks(turns))


def _get_speaker_key(turn: Turn) -> SpeakerKey:
    return turn.speaker, turn.language
