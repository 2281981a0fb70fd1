"""Parakeet's greedy search, which also times each token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agerouter.engines.parakeet.hotwords import HotwordTrie
from agerouter.engines.parakeet.network import FRAME_SECONDS, ParakeetNetwork
from agerouter.parallel import check_preemption

MAX_TOKENS_PER_FRAME = 10  # after which the search is forced to the next frame


class TimedToken(NamedTuple):
    """A token id, with its start and end in seconds and its probability."""

    id: int
    start: float
    end: float
    probability: float


class SearchResult(NamedTuple):
    """The tokens of one clip, and the logits of a further token on its last frame."""

    tokens: list[TimedToken]
    next_logits: Tensor


def search_greedily(
    network: ParakeetNetwork,
    encoded_clips: Sequence[Tensor],
    biases: Tensor,
    hotword_trie: HotwordTrie | None,
) -> list[SearchResult]:
    """Decode a batch. Each step emits a token or a blank for every clip, and a duration to skip.

    Args:
        network: The model.
        encoded_clips: The encoder's frames of each clip.
        biases: A row for each clip, which is added to the logits of its tokens.
        hotword_trie: The words to boost, if any.

    Returns:
        The result of each clip.
    """
    backend = network.weights.backend
    state = _GreedySearchState(network, encoded_clips, biases, hotword_trie)
    run_step = backend.capture_graph(state.run_step)
    while state.has_unfinished_clips():
        for _ in range(backend.steps_per_sync):
            run_step()
        check_preemption()
    return state.collect_results()


class _GreedySearchState:
    """The tensors of a search, with one row for each clip. A step changes them in place."""

    def __init__(
        self,
        network: ParakeetNetwork,
        encoded_clips: Sequence[Tensor],
        biases: Tensor,
        hotword_trie: HotwordTrie | None,
    ) -> None:
        self._network = network
        self._backend = network.weights.backend
        self._blank_id = network.dims.blank_id
        self._biases = biases
        self._hotword_trie = hotword_trie
        device = self._backend.device
        clip_count = len(encoded_clips)
        self._encoded = pad_sequence(list(encoded_clips), batch_first=True)
        self._rows = torch.arange(clip_count, device=device)
        self._frame_counts = torch.tensor(list(map(len, encoded_clips)), device=device)
        self._durations = torch.tensor(network.dims.durations, device=device)
        self._frames = torch.zeros_like(self._rows)
        self._frame_token_counts = torch.zeros_like(self._rows)  # emitted on the current frame
        self._trie_nodes = torch.zeros_like(self._rows)
        self._predictions, self._lstm_state = network.start_prediction(clip_count)
        self._step_count = self._rows.new_zeros(1)
        max_frame_count = self._encoded.shape[1]
        max_step_count = MAX_TOKENS_PER_FRAME * max_frame_count + self._backend.steps_per_sync
        # For each step: the token, frame, duration and probability of each clip.
        self._history = self._encoded.new_zeros(max_step_count, 4, clip_count)

    def has_unfinished_clips(self) -> bool:
        return bool((self._frames < self._frame_counts).any())

    def run_step(self) -> None:
        logits, duration_logits = self._compute_logits(
            torch.minimum(self._frames, self._frame_counts - 1)
        )
        logits = logits + self._biases
        probabilities = logits.softmax(dim=-1)
        tokens = probabilities.argmax(dim=-1)
        is_emitted = (tokens != self._blank_id) & (self._frames < self._frame_counts)
        if self._hotword_trie:
            tokens = self._select_boosted_tokens(self._hotword_trie, logits, is_emitted)
        durations = self._select_durations(duration_logits, is_emitted)
        step_fields = (
            torch.where(is_emitted, tokens, self._blank_id),
            self._frames,
            durations,
            probabilities[self._rows, tokens],
        )
        step_record = torch.stack([field.float() for field in step_fields])
        self._history.index_copy_(0, self._step_count, step_record[None])
        self._frames.add_(durations)
        self._step_count.add_(1)
        # A captured graph cannot branch on a tensor's value.
        if self._backend.uses_static_shapes or is_emitted.any():
            self._update_predictions(tokens, is_emitted)

    def collect_results(self) -> list[SearchResult]:
        next_logits, _ = self._compute_logits(self._frame_counts - 1)
        clip_histories = self._history[: int(self._step_count)].permute(2, 0, 1).tolist()
        results = []
        for history, clip_logits in zip(clip_histories, next_logits.cpu(), strict=True):
            tokens = []
            for token_id, frame, duration, probability in history:
                if token_id != self._blank_id:
                    start = frame * FRAME_SECONDS
                    end = (frame + max(1, duration)) * FRAME_SECONDS
                    tokens.append(TimedToken(int(token_id), start, end, probability))
            results.append(SearchResult(tokens, clip_logits))
        return results

    def _compute_logits(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        encoded_frames = self._encoded[self._rows, frames]
        return self._network.compute_joint_logits(encoded_frames, self._predictions)

    def _select_boosted_tokens(
        self, trie: HotwordTrie, logits: Tensor, is_emitted: Tensor
    ) -> Tensor:
        """Choose among the non-blank tokens. A boost never changes whether a token is emitted."""
        next_nodes = trie.transitions[self._trie_nodes]
        tokens = (logits + trie.boosts[next_nodes])[:, : self._blank_id].argmax(dim=-1)
        selected_nodes = next_nodes[self._rows, tokens]
        self._trie_nodes.copy_(torch.where(is_emitted, selected_nodes, self._trie_nodes))
        return tokens

    def _select_durations(self, duration_logits: Tensor, is_emitted: Tensor) -> Tensor:
        """Choose the frames to skip: at least one after a blank or MAX_TOKENS_PER_FRAME tokens."""
        durations = self._durations[duration_logits.argmax(dim=-1)]
        is_zero = durations == 0
        self._frame_token_counts.add_(1)
        stays_on_frame = is_emitted & is_zero & (self._frame_token_counts < MAX_TOKENS_PER_FRAME)
        self._frame_token_counts.mul_(stays_on_frame)
        return torch.where(is_zero & ~stays_on_frame, 1, durations)

    def _update_predictions(self, tokens: Tensor, is_emitted: Tensor) -> None:
        predictions, lstm_state = self._network.predict_next(tokens, self._lstm_state)
        row_mask = is_emitted[:, None]
        self._predictions.copy_(torch.where(row_mask, predictions, self._predictions))
        self._lstm_state.copy_(torch.where(row_mask, lstm_state, self._lstm_state))
