"""Parakeet's beam search, which revises the clips on which the greedy search was uncertain.

It sums the alignments of each token sequence, of which the greedy search follows only one.
"""

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from agerouter.engines.parakeet.network import FRAME_SECONDS, ParakeetNetwork
from agerouter.engines.parakeet.search import MAX_TOKENS_PER_FRAME, SearchResult, TimedToken
from agerouter.parallel import check_preemption

MAX_REVISED_PROBABILITY = 0.95  # the mean of a greedy result's tokens, from which it is final
BEAM_SIZE = 4  # the paths that are extended on a frame, and the tokens that extend each
MAX_SCORE_GAP = 6.0  # nats by which a path may be less probable than the best one
# Once the model has omitted a word, it finds it probable to omit the rest of the utterance. So a
# path ends if the greedy search has emitted more tokens than this since the path's last one.
MAX_OMITTED_TOKENS = 8


@dataclass(eq=False, slots=True)
class _Prefix:
    """A token sequence, as a node of a trie.

    Attributes:
        token_id: Its last token.
        lstm_state: The prediction network's state before `token_id` while `prediction` is None,
            and then after it.
        prediction: The prediction after `token_id`, once it is computed.
        children: The sequences that are one token longer, by that token.
    """

    token_id: int
    lstm_state: Tensor
    prediction: Tensor | None = None
    children: dict[int, "_Prefix"] = field(default_factory=dict)

    def add_token(self, token_id: int) -> "_Prefix":
        """Return the one node for this sequence followed by `token_id`."""
        if token_id not in self.children:
            self.children[token_id] = _Prefix(token_id, self.lstm_state)
        return self.children[token_id]


class _Path(NamedTuple):
    """The alignments of `prefix` that reach one frame.

    `score` is the log of their total probability, and `tokens` is timed by the likeliest.
    """

    score: float
    prefix: _Prefix
    tokens: tuple[TimedToken, ...]


class _Arcs(NamedTuple):
    """The likeliest continuations of a path, with their log probabilities."""

    token_ids: list[int]
    token_scores: list[float]
    duration_scores: list[float]


def revise_results(
    network: ParakeetNetwork,
    encoded_clips: Sequence[Tensor],
    biases: Tensor,
    greedy_results: Sequence[SearchResult],
    indices: Iterable[int],
) -> list[SearchResult]:
    """Replace each uncertain one of `greedy_results` with a beam search's, if that has tokens.

    Only those at `indices` are considered. The other arguments are those of `search_greedily`.
    """
    beams = {
        index: _Beam(network, encoded_clips[index], biases[index], greedy_results[index].tokens)
        for index in indices
        if _is_uncertain(greedy_results[index].tokens)
    }
    while batch := [(beam, path) for beam in beams.values() for path in beam.pop_paths()]:
        for (beam, path), arcs in zip(batch, _score_arcs(network, batch), strict=True):
            beam.extend_path(path, arcs)
        check_preemption()
    results = list(greedy_results)
    for index, beam in beams.items():
        best_path = beam.get_best_path()
        if best_path and best_path.tokens:
            predictions = _compute_predictions(network, [best_path.prefix])
            [next_logits], _ = network.compute_joint_logits(encoded_clips[index][-1:], predictions)
            results[index] = SearchResult(list(best_path.tokens), next_logits.cpu())
    return results


def _is_uncertain(tokens: Sequence[TimedToken]) -> bool:
    return bool(tokens) and fmean(token.probability for token in tokens) < MAX_REVISED_PROBABILITY


class _Beam:
    """The paths of one clip, which are extended in the order of their frames.

    Attributes:
        encoded: The encoder's frames.
        biases: Added to the logits of the tokens.
        frame: The index of the frame whose paths were popped last.
    """

    def __init__(
        self,
        network: ParakeetNetwork,
        encoded: Tensor,
        biases: Tensor,
        greedy_tokens: Sequence[TimedToken],
    ) -> None:
        self.encoded = encoded
        self.biases = biases
        self.frame = 0
        self._dims = network.dims
        self._frame_count = len(encoded)
        self._greedy_starts = [token.start for token in greedy_tokens]
        self._frame_step_count = 0
        self._min_score = -math.inf
        [prediction], lstm_state = network.start_prediction(1)
        root = _Prefix(self._dims.blank_id, lstm_state[:, :, 0], prediction)
        self._paths_by_frame = defaultdict[int, dict[_Prefix, _Path]](dict)
        self._add_path(0, _Path(0.0, root, ()))

    def pop_paths(self) -> list[_Path]:
        """Remove the earliest frame's paths, and return the best; none if the search has ended."""
        while (frame := min(self._paths_by_frame, default=self._frame_count)) < self._frame_count:
            self._frame_step_count = self._frame_step_count + 1 if frame == self.frame else 1
            self.frame = frame
            all_paths = itertools.chain(*map(dict.values, self._paths_by_frame.values()))
            self._min_score = max(map(_get_score, all_paths)) - MAX_SCORE_GAP
            paths = self._paths_by_frame.pop(frame).values()
            best_paths = heapq.nlargest(BEAM_SIZE, paths, key=_get_score)
            if best_paths[0].score >= self._min_score:
                return [path for path in best_paths if path.score >= self._min_score]
        return []

    def extend_path(self, path: _Path, arcs: _Arcs) -> None:
        """Add a path for each pair of a token and a duration in `arcs` that is probable enough."""
        for token_id, token_score in zip(arcs.token_ids, arcs.token_scores, strict=True):
            for duration, duration_score in zip(
                self._dims.durations, arcs.duration_scores, strict=True
            ):
                score = path.score + token_score + duration_score
                if score < self._min_score:
                    continue
                end_frame = self.frame + max(1, duration)
                if token_id != self._dims.blank_id:
                    times = (self.frame * FRAME_SECONDS, end_frame * FRAME_SECONDS)
                    token = TimedToken(token_id, *times, math.exp(token_score))
                    if duration == 0 and self._frame_step_count < MAX_TOKENS_PER_FRAME:
                        end_frame = self.frame
                    prefix = path.prefix.add_token(token_id)
                    self._add_path(end_frame, _Path(score, prefix, (*path.tokens, token)))
                elif self._count_omitted_tokens(path, end_frame) <= MAX_OMITTED_TOKENS:
                    self._add_path(end_frame, _Path(score, path.prefix, path.tokens))

    def get_best_path(self) -> _Path | None:
        """Return the likeliest path that reached the clip's end, if any did."""
        return max(self._paths_by_frame[self._frame_count].values(), key=_get_score, default=None)

    def _count_omitted_tokens(self, path: _Path, end_frame: int) -> int:
        """Return the number of greedy tokens between the last one of `path` and `end_frame`."""
        start = path.tokens[-1].end if path.tokens else 0.0
        end_index = bisect.bisect_left(self._greedy_starts, end_frame * FRAME_SECONDS)
        return end_index - bisect.bisect_left(self._greedy_starts, start)

    def _add_path(self, frame: int, path: _Path) -> None:
        paths = self._paths_by_frame[min(frame, self._frame_count)]
        if path.prefix in paths:
            worse, better = sorted([path, paths[path.prefix]], key=_get_score)
            score = better.score + math.log1p(math.exp(worse.score - better.score))
            path = better._replace(score=score)
        paths[path.prefix] = path


def _get_score(path: _Path) -> float:
    return path.score


def _score_arcs(network: ParakeetNetwork, batch: Sequence[tuple[_Beam, _Path]]) -> list[_Arcs]:
    """Run the joint network on each path of `batch`, at the current frame of its beam."""
    predictions = _compute_predictions(network, [path.prefix for _, path in batch])
    frames = torch.stack([beam.encoded[beam.frame] for beam, _ in batch])
    biases = torch.stack([beam.biases for beam, _ in batch])
    logits, duration_logits = network.compute_joint_logits(frames, predictions)
    token_scores, token_ids = (logits + biases).log_softmax(dim=-1).topk(BEAM_SIZE)
    duration_scores = duration_logits.log_softmax(dim=-1)
    return list(map(_Arcs, token_ids.tolist(), token_scores.tolist(), duration_scores.tolist()))


def _compute_predictions(network: ParakeetNetwork, prefixes: Sequence[_Prefix]) -> Tensor:
    """Return the prediction after each of `prefixes`, and store those that are new."""
    new_prefixes = [prefix for prefix in prefixes if prefix.prediction is None]
    if new_prefixes:
        token_ids = [prefix.token_id for prefix in new_prefixes]
        predictions, lstm_state = network.predict_next(
            torch.tensor(token_ids, device=network.weights.device),
            torch.stack([prefix.lstm_state for prefix in new_prefixes], dim=2),
        )
        for row, prefix in enumerate(new_prefixes):
            prefix.prediction = predictions[row]
            prefix.lstm_state = lstm_state[:, :, row]
    return torch.stack([prefix.prediction for prefix in prefixes if prefix.prediction is not None])
