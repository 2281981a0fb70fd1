"""Whisper's search over a batch of windows: greedy, sampled or with beams.

A step changes its tensors in place and reads none on the host, so that a backend can capture it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from whisper.tokenizer import Tokenizer

from agerouter.engines.whisper.attention_cache import CachedDecoder
from agerouter.engines.whisper.network import WhisperNetwork
from agerouter.engines.whisper.tokens import get_whisper_tokenizer
from agerouter.parallel import check_preemption
from agerouter.types.decoding import NON_SPEECH_TOKENS, SAMPLING_SEED, DecodingOptions

INITIAL_TIMESTAMP_COUNT = 51  # the first segment starts within a second, as in openai-whisper
LENGTH_PADDING_MULTIPLE = 32  # tokens, with static shapes
MIN_EXPONENTIAL_SAMPLE = 1e-30  # keeps its logarithm finite


class SearchConfig(NamedTuple):
    """The settings of one search.

    Attributes:
        use_timestamps: Whether the text is divided into segments by timestamp tokens.
        temperature: The sampling temperature, or 0 for no sampling.
        width: The number of beams, or of samples at a temperature, for each window.
        patience: A beam search stops when `patience * width` hypotheses have ended.
        length_penalty: The exponent of Google NMT's length penalty, or None to use the length.
        suppress_tokens: The tokens that are never emitted.
    """

    use_timestamps: bool
    temperature: float = 0.0
    width: int = 1
    patience: float = 1.0
    length_penalty: float | None = None
    suppress_tokens: tuple[int, ...] = (NON_SPEECH_TOKENS,)

    @classmethod
    def from_options(
        cls, options: DecodingOptions, temperature: float, *, use_timestamps: bool
    ) -> "SearchConfig":
        """Return the settings for the attempt at `temperature` to decode with `options`."""
        width = options.best_of if temperature else options.beam_size
        return cls(
            use_timestamps,
            temperature,
            width or 1,
            options.patience or 1,
            options.length_penalty,
            options.suppress_tokens,
        )

    @property
    def uses_beams(self) -> bool:
        """Whether this is a beam search."""
        return self.width > 1 and not self.temperature

    def compute_length_penalty(self, length: Any) -> Any:
        """Return the divisor of the log probability of `length` tokens, an int or a tensor."""
        if self.length_penalty is None:
            return length + 1
        return ((5 + length) / 6) ** self.length_penalty


class WindowResult(NamedTuple):
    """The best token sequence of one window.

    Attributes:
        tokens: The tokens, without the prompt and the end-of-text token.
        has_ended: False if the token limit was reached before the end-of-text token.
        avg_logprob: The mean log probability of a token.
        no_speech_prob: The probability of the no-speech token at the start.
    """

    tokens: list[int]
    has_ended: bool
    avg_logprob: float
    no_speech_prob: float


def search_windows(
    network: WhisperNetwork,
    encoded_windows: Sequence[Tensor],
    prompts: Sequence[Sequence[int]],
    token_limits: Sequence[int],
    config: SearchConfig,
) -> list[WindowResult]:
    """Decode windows in as few batches as possible. A result does not depend on its batch.

    A batch has prompts of one length and, with static shapes, windows of one length.

    Args:
        network: The model.
        encoded_windows: The encoder's output for each window, shaped (positions, width).
        prompts: The prompt of each window.
        token_limits: The maximum number of tokens that each window generates.
        config: The settings of the search.

    Returns:
        The result of each window.
    """
    backend = network.weights.backend
    index_groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        position_count = len(encoded_windows[index]) if backend.uses_static_shapes else None
        index_groups[len(prompt), position_count].append(index)
    results: dict[int, WindowResult] = {}
    for (prompt_length, _), indices in index_groups.items():
        padded_indices = backend.pad_batch(indices)
        encoded_batches = [encoded_windows[index][None] for index in padded_indices]
        if backend.uses_static_shapes:
            encoded_batches = [torch.cat(encoded_batches)]
        max_token_count = network.dims.n_text_ctx - prompt_length
        batch_results = _search_batch(
            network,
            encoded_batches,
            [prompts[index] for index in padded_indices],
            [min(token_limits[index], max_token_count) for index in padded_indices],
            config,
        )
        results.update(zip(indices, batch_results, strict=False))
    return [results[index] for index in range(len(prompts))]


def _search_batch(
    network: WhisperNetwork,
    encoded_batches: Sequence[Tensor],
    prompts: Sequence[Sequence[int]],
    token_limits: Sequence[int],
    config: SearchConfig,
) -> list[WindowResult]:
    backend = network.weights.backend
    state = _BeamState(network, encoded_batches, prompts, token_limits, config)
    # Sampling draws from one generator for each window, which a graph does not capture.
    run_step = state.run_step if config.temperature else backend.capture_graph(state.run_step)
    results: dict[int, WindowResult] = {}
    max_token_count = max(token_limits)
    for token_count in range(1, max_token_count + 1):
        if token_count % backend.steps_per_sync == 0 or token_count == max_token_count:
            is_finished = state.get_finished_windows()
            if all(is_finished):
                results |= state.collect_results(is_finished)
                break
            if any(is_finished) and not backend.uses_static_shapes:
                results |= state.collect_results(is_finished)
                state.remove_windows(is_finished)
            check_preemption()
        run_step()
    return [results[index] for index in range(len(prompts))]


class _BeamState:
    """The tensors of a search, with `config.width` consecutive rows for each window."""

    def __init__(
        self,
        network: WhisperNetwork,
        encoded_batches: Sequence[Tensor],
        prompts: Sequence[Sequence[int]],
        token_limits: Sequence[int],
        config: SearchConfig,
    ) -> None:
        """Decode the prompts, which are equally long, and select each row's first token."""
        backend = network.weights.backend
        device = backend.device
        tokenizer = get_whisper_tokenizer(network.dims)
        self._network = network
        self._tokenizer = tokenizer
        self._config = config
        prompt_rows = torch.tensor(prompts, device=device).repeat_interleave(config.width, dim=0)
        row_count, self._prompt_length = prompt_rows.shape
        max_length = self._prompt_length + max(token_limits)
        max_length = backend.pad_length(max_length, LENGTH_PADDING_MULTIPLE)
        self._decoder = CachedDecoder(network, encoded_batches, row_count, max_length)
        self._window_indices = list(range(len(prompts)))
        self._generators = [torch.Generator(device).manual_seed(SAMPLING_SEED) for _ in prompts]
        vocabulary_size = network.dims.n_vocab
        self._token_biases = _build_token_biases(tokenizer, vocabulary_size, config).to(device)
        self._timestamps = torch.arange(tokenizer.timestamp_begin, vocabulary_size, device=device)

        self._tokens = prompt_rows.new_full((row_count, max_length + 1), tokenizer.eot)
        self._is_finished = torch.zeros(row_count, dtype=torch.bool, device=device)
        self._scores = torch.zeros(row_count, device=device)
        if config.uses_beams:  # the beams start out identical, so only the first is expanded
            self._scores.view(-1, config.width)[:, 1:] = -torch.inf
        max_lengths = self._prompt_length + torch.tensor(token_limits, device=device)
        self._max_lengths = max_lengths.repeat_interleave(config.width)
        self._last_tokens = prompt_rows[:, -1].clone()
        # Whether the last token is the timestamp that starts a segment.
        self._is_segment_start = torch.zeros_like(self._is_finished)
        self._last_timestamps = torch.zeros_like(self._last_tokens)  # 0 before the first
        # For beams: the best hypothesis that has ended in each row, and the count in its window.
        self._ended_tokens = self._tokens.clone()
        self._ended_scores = torch.full_like(self._scores, -torch.inf)
        self._ended_penalized_scores = self._ended_scores.clone()
        self._ended_counts = torch.zeros_like(self._last_tokens)

        prompt_positions = torch.arange(self._prompt_length, device=device)
        states = self._decoder.decode_tokens(prompt_rows, prompt_positions)
        sot_position = list(prompts[0]).index(tokenizer.sot)
        sot_probabilities = network.compute_logits(states[:: config.width, sot_position]).softmax(
            -1
        )
        self._no_speech_probabilities = sot_probabilities[:, tokenizer.no_speech].tolist()
        self._position = prompt_positions[-1:].clone()  # of the last token
        logits = network.compute_logits(states[:, -1]).add_(self._token_biases)
        self._restrict_first_token(logits)
        self._append_tokens(logits)

    def run_step(self) -> None:
        states = self._decoder.decode_tokens(self._last_tokens[:, None], self._position)
        logits = self._network.compute_logits(states[:, 0]).add_(self._token_biases)
        if self._config.use_timestamps:
            self._apply_timestamp_rules(logits)
        self._append_tokens(logits)

    def get_finished_windows(self) -> list[bool]:
        return self._is_finished.view(-1, self._config.width).all(dim=1).tolist()

    def collect_results(self, is_finished: Sequence[bool]) -> dict[int, WindowResult]:
        """Return the best hypothesis of each finished window, preferring one that has ended."""
        config = self._config
        token_limits = (self._max_lengths - self._prompt_length).tolist()
        open_hypotheses = self._read_hypotheses(self._tokens, self._scores)
        ended_hypotheses = []
        if config.uses_beams:
            ended_hypotheses = self._read_hypotheses(self._ended_tokens, self._ended_scores)

        def rank_hypothesis(
            tokens: list[int], score: float, has_ended: bool
        ) -> tuple[bool, float, list[int], float]:
            penalized_score = score / config.compute_length_penalty(len(tokens))
            return has_ended and score > -math.inf, penalized_score, tokens, score

        results = {}
        for slot, window_index in itertools.compress(enumerate(self._window_indices), is_finished):
            candidates = []
            for row in range(slot * config.width, (slot + 1) * config.width):
                tokens, score = open_hypotheses[row]
                if config.uses_beams:
                    candidates.append(rank_hypothesis(tokens, score, has_ended=False))
                    candidates.append(rank_hypothesis(*ended_hypotheses[row], has_ended=True))
                else:
                    candidates.append(
                        rank_hypothesis(tokens, score, len(tokens) < token_limits[row])
                    )
            has_ended, _, tokens, score = max(candidates)
            avg_logprob = score / (len(tokens) + 1)
            no_speech_prob = self._no_speech_probabilities[window_index]
            results[window_index] = WindowResult(tokens, has_ended, avg_logprob, no_speech_prob)
        return results

    def remove_windows(self, is_finished: Sequence[bool]) -> None:
        """Remove the rows of the finished windows. This is not possible with static shapes."""
        window_mask = [not finished for finished in is_finished]
        row_mask = torch.tensor(window_mask).repeat_interleave(self._config.width)
        self._decoder.select_windows(window_mask, row_mask)
        self._window_indices = list(itertools.compress(self._window_indices, window_mask))
        self._generators = list(itertools.compress(self._generators, window_mask))
        self._tokens = self._tokens[row_mask]
        self._is_finished = self._is_finished[row_mask]
        self._scores = self._scores[row_mask]
        self._max_lengths = self._max_lengths[row_mask]
        self._last_tokens = self._last_tokens[row_mask]
        self._is_segment_start = self._is_segment_start[row_mask]
        self._last_timestamps = self._last_timestamps[row_mask]
        self._ended_tokens = self._ended_tokens[row_mask]
        self._ended_scores = self._ended_scores[row_mask]
        self._ended_penalized_scores = self._ended_penalized_scores[row_mask]
        self._ended_counts = self._ended_counts[row_mask]

    def _read_hypotheses(self, tokens: Tensor, scores: Tensor) -> list[tuple[list[int], float]]:
        """Return each row's tokens between the prompt and the end-of-text token, with its score."""
        rows = tokens[:, self._prompt_length :].tolist()
        sequences = [row[: row.index(self._tokenizer.eot)] for row in rows]
        return list(zip(sequences, scores.tolist(), strict=True))

    def _restrict_first_token(self, logits: Tensor) -> None:
        """Forbid an empty transcript, and require an early timestamp if timestamps are used."""
        tokenizer = self._tokenizer
        logits[:, [*tokenizer.encode(" "), tokenizer.eot]] = -torch.inf
        if self._config.use_timestamps:
            logits[:, : tokenizer.timestamp_begin] = -torch.inf
            logits[:, tokenizer.timestamp_begin + INITIAL_TIMESTAMP_COUNT :] = -torch.inf

    def _apply_timestamp_rules(self, logits: Tensor) -> None:
        """Apply Whisper's rules: a segment lies between two timestamps, and they never decrease."""
        first_timestamp = self._tokenizer.timestamp_begin
        is_segment_end = (self._last_tokens >= first_timestamp) & ~self._is_segment_start
        # A segment may start at the previous one's end, but must end after its own start.
        min_timestamps = torch.where(
            is_segment_end, self._last_timestamps, self._last_timestamps + 1
        )
        is_too_early = self._timestamps < min_timestamps[:, None]
        timestamp_logits = logits[:, first_timestamp:]
        timestamp_logits.masked_fill_(is_too_early | self._is_segment_start[:, None], -torch.inf)
        logits[:, : self._tokenizer.eot].masked_fill_(is_segment_end[:, None], -torch.inf)
        other_logits = logits[:, :first_timestamp]
        prefers_timestamp = timestamp_logits.logsumexp(dim=-1) > other_logits.amax(dim=-1)
        other_logits.masked_fill_(prefers_timestamp[:, None], -torch.inf)

    def _append_tokens(self, logits: Tensor) -> None:
        """Select the next token of each row from `logits`, and update the row's state."""
        eot = self._tokenizer.eot
        first_timestamp = self._tokenizer.timestamp_begin
        logprobs = logits.log_softmax(dim=-1)
        if self._config.temperature:
            token_logprobs, tokens = self._sample_tokens(logprobs)
        elif self._config.uses_beams:
            token_logprobs, tokens = self._expand_beams(logprobs)
        else:
            token_logprobs, tokens = logprobs.max(dim=-1)
        self._scores += token_logprobs.masked_fill(self._is_finished, 0)
        tokens = tokens.masked_fill(self._is_finished, eot)
        is_timestamp = tokens >= first_timestamp
        is_between_segments = (self._last_tokens >= first_timestamp) | (self._last_timestamps == 0)
        self._is_segment_start.copy_(is_timestamp & is_between_segments)
        self._last_timestamps.copy_(torch.where(is_timestamp, tokens, self._last_timestamps))
        self._last_tokens.copy_(tokens)
        self._position += 1
        self._tokens.index_copy_(1, self._position, tokens[:, None])
        self._is_finished |= (tokens == eot) | (self._position + 1 >= self._max_lengths)

    def _sample_tokens(self, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """Sample with the Gumbel-max trick, which is stable at any small temperature."""
        noise = torch.empty_like(logprobs)
        for rows, generator in zip(noise.split(self._config.width), self._generators, strict=True):
            rows.exponential_(generator=generator)
        log_noise = noise.clamp_(min=MIN_EXPONENTIAL_SAMPLE).log_()
        tokens = (logprobs - self._config.temperature * log_noise).argmax(dim=-1)
        return logprobs.gather(1, tokens[:, None])[:, 0], tokens

    def _expand_beams(self, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """Reorder the rows to each window's best continuations, and return their tokens."""
        width = self._config.width
        eot = self._tokenizer.eot
        row_count, vocabulary_size = logprobs.shape
        total_scores = self._scores[:, None] + logprobs
        eot_scores = total_scores[:, eot].clone()
        total_scores[:, eot] = -torch.inf
        top_scores, top_indices = total_scores.view(-1, width * vocabulary_size).topk(width)
        is_eot_in_beam = (eot_scores.view(-1, width) > top_scores[:, -1:]).flatten()
        self._record_ended_hypotheses(is_eot_in_beam & ~self._is_finished, eot_scores)
        first_rows = torch.arange(0, row_count, width, device=logprobs.device)[:, None]
        source_rows = (first_rows + top_indices // vocabulary_size).flatten()
        tokens = top_indices.flatten() % vocabulary_size
        for row_state in (
            self._tokens,
            self._is_finished,
            self._scores,
            self._last_tokens,
            self._last_timestamps,
        ):
            row_state.copy_(row_state[source_rows])
        self._decoder.reorder_rows(source_rows)
        return logprobs[source_rows, tokens], tokens

    def _record_ended_hypotheses(self, has_ended: Tensor, scores: Tensor) -> None:
        """Keep each row's best ended hypothesis, and finish a window when it has enough."""
        config = self._config
        token_count = self._position + 1 - self._prompt_length
        penalized_scores = scores / config.compute_length_penalty(token_count)
        is_better = has_ended & (penalized_scores > self._ended_penalized_scores)
        self._ended_tokens.copy_(torch.where(is_better[:, None], self._tokens, self._ended_tokens))
        self._ended_scores.copy_(torch.where(is_better, scores, self._ended_scores))
        self._ended_penalized_scores.copy_(
            torch.where(is_better, penalized_scores, self._ended_penalized_scores)
        )
        window_counts = has_ended.view(-1, config.width).sum(dim=1, keepdim=True)
        self._ended_counts.view(-1, config.width).add_(window_counts)
        self._is_finished |= self._ended_counts >= max(1, round(config.patience * config.width))


def _build_token_biases(tokenizer: Tokenizer, vocabulary_size: int, config: SearchConfig) -> Tensor:
    """Return the logit bias of each token: negative infinity if it is suppressed, and else 0."""
    suppressed_tokens = [token for token in config.suppress_tokens if token != NON_SPEECH_TOKENS]
    if NON_SPEECH_TOKENS in config.suppress_tokens:
        suppressed_tokens += tokenizer.non_speech_tokens
    special_tokens_end = tokenizer.timestamp_begin if config.use_timestamps else vocabulary_size
    biases = torch.zeros(vocabulary_size)
    biases[suppressed_tokens] = -torch.inf
    biases[tokenizer.eot + 1 : special_tokens_end] = -torch.inf
    return biases
