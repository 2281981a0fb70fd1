"""Word times from Whisper's cross-attention, and the hallucination filter that uses them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from whisper.audio import TOKENS_PER_SECOND
from whisper.timing import WordTiming, median_filter, merge_punctuations

from agerouter.audio.samples import get_duration
from agerouter.engines.whisper.network import WhisperNetwork
from agerouter.engines.whisper.tokens import build_prompt, get_whisper_tokenizer
from agerouter.types.decoding import Task
from agerouter.types.hypothesis import AudioChunk

# All of these values are openai-whisper's.
MEDIAN_FILTER_WIDTH = 7
LEADING_PUNCTUATION = "\"'“¿([{-"
TRAILING_PUNCTUATION = "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001
ANOMALY_WORD_COUNT = 8  # the first words of a segment, which are scored
MIN_WORD_PROBABILITY = 0.15
MIN_WORD_SECONDS = 0.133
MAX_WORD_SECONDS = 2
ANOMALY_PER_MISSING_SECOND = 15
MIN_ANOMALY_SCORE = 3

type SegmentDict = dict[str, Any]  # a segment in openai-whisper's format
type AlignmentHeads = Sequence[Sequence[int]]  # pairs of a decoder layer's index and a head's


def add_word_times(
    network: WhisperNetwork,
    alignment_heads: AlignmentHeads,
    encoded: Tensor,
    chunk: AudioChunk,
    task: Task,
    segments: list[SegmentDict],
) -> None:
    """Align the tokens to the audio by dynamic time warping of the cross-attention weights.

    Args:
        network: The model.
        alignment_heads: The cross-attention heads that follow the words in time.
        encoded: The encoder's output for `chunk`.
        chunk: The audio, with its language.
        task: The task with which `segments` were decoded.
        segments: The segments. Each gets its "words", and their "start" and "end".
    """
    tokenizer = get_whisper_tokenizer(network.dims, chunk.language)
    segment_tokens = [
        [token for token in segment["tokens"] if token < tokenizer.eot] for segment in segments
    ]
    text_tokens = [token for tokens in segment_tokens for token in tokens]
    if not text_tokens:
        return
    token_times, probabilities = _align_tokens(
        network, alignment_heads, encoded, chunk, task, text_tokens
    )
    start_index = 0
    for segment, tokens in zip(segments, segment_tokens, strict=True):
        words = []
        for text, word_tokens in zip(*tokenizer.split_to_word_tokens(tokens), strict=True):
            end_index = start_index + len(word_tokens)
            probability = probabilities[start_index:end_index].mean()
            start = token_times[start_index]
            end = token_times[end_index]
            words.append(WordTiming(text, word_tokens, start, end, probability))
            start_index = end_index
        merge_punctuations(words, LEADING_PUNCTUATION, TRAILING_PUNCTUATION)
        words = [word for word in words if word.word]  # a merged mark leaves an empty word
        if words:
            segment.update(start=words[0].start, end=words[-1].end, words=list(map(vars, words)))


def remove_hallucinations(segments: list[SegmentDict], silence_seconds: float) -> list[SegmentDict]:
    """Remove each anomalous segment that is more than `silence_seconds` from every normal one."""
    normal_segments = [segment for segment in segments if not _is_anomalous(segment)]
    return [
        segment
        for segment in segments
        if any(_measure_gap(segment, other) <= silence_seconds for other in normal_segments)
    ]


def compute_dtw_boundaries(costs: np.ndarray) -> np.ndarray:
    """Return the column at which the cheapest monotonic path through `costs` enters each row.

    Whisper's implementation takes seconds to compile, and changes torch's number of threads.
    """
    column_count = costs.shape[1]
    path_costs = np.r_[0.0, np.full(column_count, np.inf)]  # to each cell of the previous row
    row_records = []
    for row in costs:
        cumulative_costs = row.cumsum()
        diagonal_costs = path_costs[:-1]
        vertical_costs = path_costs[1:]
        entry_costs = np.minimum(diagonal_costs, vertical_costs) - (cumulative_costs - row)
        row_records.append((entry_costs, diagonal_costs < vertical_costs))
        path_costs = np.r_[np.inf, cumulative_costs + np.minimum.accumulate(entry_costs)]
    entry_columns = []
    exit_column = column_count - 1
    for entry_costs, is_diagonal in reversed(row_records):
        entry_column = int(entry_costs[: exit_column + 1].argmin())
        entry_columns.append(entry_column)
        exit_column = entry_column - 1 if is_diagonal[entry_column] else entry_column
    return np.array(entry_columns[::-1])


def _align_tokens(
    network: WhisperNetwork,
    alignment_heads: AlignmentHeads,
    encoded: Tensor,
    chunk: AudioChunk,
    task: Task,
    text_tokens: list[int],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start of each token and the end of the last, and each token's probability."""
    eot = get_whisper_tokenizer(network.dims).eot
    position_count = max(1, int(get_duration(chunk.samples) * TOKENS_PER_SECOND))
    attention_scores = []

    def collect_scores(layer_index: int, queries: Tensor, keys: Tensor) -> None:
        heads = [head for layer, head in alignment_heads if layer == layer_index]
        scores = queries[0, heads] @ keys[0, heads, :position_count].mT
        attention_scores.append(scores * keys.shape[-1] ** -0.5)

    prompt = build_prompt(network.dims, chunk.language, use_timestamps=False, task=task)
    first_row = len(prompt) - 1  # predicts the first text token
    tokens = torch.tensor([[*prompt, *text_tokens, eot]], device=network.weights.device)
    states = network.run_teacher_forced(tokens, encoded[None], collect_scores)[0, first_row:-2]
    distributions = network.compute_logits(states)[:, :eot].softmax(dim=-1)
    probabilities = distributions[range(len(text_tokens)), text_tokens].cpu().numpy()
    weights = torch.cat(attention_scores).float().softmax(dim=-1).cpu()
    deviation, mean = torch.std_mean(weights, dim=-2, keepdim=True, unbiased=False)
    weights = (weights - mean) / deviation.clamp(min=1e-12)
    weights = median_filter(weights, MEDIAN_FILTER_WIDTH).mean(dim=0)
    boundaries = compute_dtw_boundaries(-weights[first_row:-1].double().numpy())
    return boundaries / TOKENS_PER_SECOND, probabilities


def _is_anomalous(segment: SegmentDict) -> bool:
    """Return whether the first words of `segment` are improbable, or very short or long."""
    words = segment.get("words", [])[:ANOMALY_WORD_COUNT]
    if not words:
        return False
    improbable_words = [word for word in words if word["probability"] < MIN_WORD_PROBABILITY]
    duration_scores = []
    for word in words:
        duration = word["end"] - word["start"]
        missing_seconds = max(0, MIN_WORD_SECONDS - duration)
        excess_seconds = max(0, duration - MAX_WORD_SECONDS)
        duration_scores.append(ANOMALY_PER_MISSING_SECOND * missing_seconds + excess_seconds)
    score = len(improbable_words) + sum(duration_scores)
    return score + 0.01 >= min(MIN_ANOMALY_SCORE, len(words))


def _measure_gap(first: SegmentDict, second: SegmentDict) -> float:
    """Return the seconds between two segments in either order; negative if they overlap."""
    return max(second["start"] - first["end"], first["start"] - second["end"])
