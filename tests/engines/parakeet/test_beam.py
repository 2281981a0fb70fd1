"""Parakeet's beam search, on joint networks whose probabilities are given in tables."""

from types import SimpleNamespace

import pytest
import torch
from random_models import load_float32_engine

from agerouter.engines.parakeet.beam import MAX_OMITTED_TOKENS, revise_results
from agerouter.engines.parakeet.network import FRAME_SECONDS
from agerouter.engines.parakeet.search import MAX_TOKENS_PER_FRAME, search_greedily
from agerouter.runtime.backend import get_backend

A, B, C, BLANK = range(4)


class TableNetwork:
    """A network whose tokens depend on the frame and the previous token, as `table` gives them.

    Any other pair gives a blank. Every step takes `duration` frames.
    """

    def __init__(self, table, duration=1):
        self.table = table
        self.dims = SimpleNamespace(blank_id=BLANK, durations=(duration,))
        device = torch.device("cpu")
        self.weights = SimpleNamespace(device=device, backend=get_backend(device))

    def start_prediction(self, row_count):
        return self.predict_next(torch.full((row_count,), BLANK), torch.zeros(1, 2, row_count, 1))

    def predict_next(self, tokens, lstm_state):
        return tokens[:, None].float(), lstm_state

    def compute_joint_logits(self, encoded, predictions):
        probabilities = torch.zeros(len(encoded), BLANK + 1)
        for row, key in enumerate(torch.cat([encoded, predictions], dim=1).int().tolist()):
            for token_id, probability in self.table.get(tuple(key), {BLANK: 1.0}).items():
                probabilities[row, token_id] = probability
        return probabilities.log(), torch.zeros(len(encoded), 1)


def search_table(table, frame_count, duration=1):
    """Return the tokens of the greedy search, and those after the beam search."""
    network = TableNetwork(table, duration)
    arguments = (network, [torch.arange(frame_count).float()[:, None]], torch.zeros(1, BLANK + 1))
    [greedy_result] = search_greedily(*arguments, None)
    [result] = revise_results(*arguments, [greedy_result], [0])
    return greedy_result.tokens, result.tokens


def list_ids(tokens):
    return [token.id for token in tokens]


def test_revise_results_sums_alignments_and_times_the_likeliest():
    table = {(0, BLANK): {A: 0.4, B: 0.25, BLANK: 0.35}, (1, BLANK): {B: 1.0}}
    greedy_tokens, [token] = search_table(table, 3)
    assert list_ids(greedy_tokens) == [A]
    assert token == pytest.approx((B, FRAME_SECONDS, 2 * FRAME_SECONDS, 1.0))


def test_revise_results_prefers_token_whose_continuation_is_likelier():
    table = {(0, BLANK): {A: 0.55, B: 0.45}, (1, A): {A: 0.6, B: 0.4}, (1, B): {C: 1.0}}
    assert list(map(list_ids, search_table(table, 3))) == [[A, A], [B, C]]


@pytest.mark.parametrize(
    ("token_count", "is_omitted"), [(MAX_OMITTED_TOKENS, True), (MAX_OMITTED_TOKENS + 1, False)]
)
def test_revise_results_omits_no_long_run_of_greedy_tokens(token_count, is_omitted):
    table = {(0, BLANK): {C: 1.0}, (1, C): {A: 0.6, BLANK: 0.4}}
    table |= {(frame, A): {A: 0.8, B: 0.2} for frame in range(2, token_count + 1)}
    table |= {(frame, B): {A: 0.5, B: 0.5} for frame in range(2, token_count + 1)}
    greedy_tokens, tokens = search_table(table, token_count + 2)
    assert list_ids(greedy_tokens) == [C, *[A] * token_count]
    assert list_ids(tokens) == ([C] if is_omitted else list_ids(greedy_tokens))


def test_revise_results_never_gives_empty_result():
    table = {(0, BLANK): {A: 0.6, BLANK: 0.4}, (1, A): {B: 0.55, C: 0.45}}
    assert list(map(list_ids, search_table(table, 2))) == [[A, B], [A, B]]


def test_revise_results_leaves_frame_on_which_tokens_never_end():
    table = {(0, previous_id): {A: 0.9, B: 0.1} for previous_id in (A, B, BLANK)}
    _, tokens = search_table(table, 2, duration=0)
    assert list_ids(tokens) == [A] * MAX_TOKENS_PER_FRAME


def test_revise_results_of_batch_equal_those_of_single_clips(random_parakeet, sample_audio):
    network = load_float32_engine(random_parakeet).get_network()
    encoded_clips = network.encode_clips([sample_audio[:length] for length in (30000, 900, 9000)])

    def search_clips(clips):
        biases = torch.zeros(len(clips), network.dims.blank_id + 1)
        greedy_results = search_greedily(network, clips, biases, None)
        results = revise_results(network, clips, biases, greedy_results, range(len(clips)))
        return [list_ids(result.tokens) for result in results]

    batch_ids = search_clips(encoded_clips)
    assert batch_ids == [search_clips([clip])[0] for clip in encoded_clips]
    assert any(batch_ids)
