"""The decoder's key-value caches during a search."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from agerouter.engines.whisper.network import WhisperNetwork, merge_heads


class CachedDecoder:
    """Runs the decoder one position at a time, with equally many rows for each window."""

    def __init__(
        self,
        network: WhisperNetwork,
        encoded_batches: Sequence[Tensor],
        row_count: int,
        max_length: int,
    ) -> None:
        """Compute the audio's keys and values, and allocate those of the text.

        Args:
            network: The model.
            encoded_batches: The encoder's outputs, in batches of equally many windows.
            row_count: The number of token sequences of all windows together.
            max_length: The maximum number of tokens in a sequence.
        """
        self._network = network
        self._uses_static_shapes = network.weights.backend.uses_static_shapes
        self._window_count = sum(map(len, encoded_batches))
        self._cross_attention_caches = list(map(self._cache_audio, encoded_batches))
        dims = network.dims
        head_width = dims.n_text_state // dims.n_text_head
        shape = (dims.n_text_layer, 2, row_count, dims.n_text_head, max_length, head_width)
        first_keys, _ = self._cross_attention_caches[0][0]
        self._key_value_cache = first_keys.new_empty(shape)
        if self._uses_static_shapes:  # masked positions are read too, and must not be NaN
            self._key_value_cache.zero_()
        self._all_positions = torch.arange(max_length, device=network.weights.device)
        self._cached_length = 0  # unused with static shapes, as a graph's replay cannot update it

    def decode_tokens(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Append `tokens` to the cache, and return their final states.

        Args:
            tokens: The prompts on the first call, and then one token for each row.
            positions: The index of each column of `tokens` in its sequence.
        """
        is_prompt = self._cached_length == 0
        self._cached_length += tokens.shape[1]

        def attend_to_text(layer_index: int, projected: Tensor) -> Tensor:
            queries, new_keys, new_values = self._network.split_heads(projected, 3)
            cache = self._key_value_cache[layer_index]
            cache.index_copy_(3, positions, torch.stack([new_keys, new_values]))
            if self._uses_static_shapes:
                mask = self._all_positions <= positions[:, None]
                return merge_heads(scaled_dot_product_attention(queries, cache[0], cache[1], mask))
            keys, values = cache[..., : self._cached_length, :]
            attended = scaled_dot_product_attention(queries, keys, values, is_causal=is_prompt)
            return merge_heads(attended)

        return self._network.run_decoder(tokens, positions, attend_to_text, self._attend_to_audio)

    def reorder_rows(self, source_rows: Tensor) -> None:
        """Replace each row's text keys and values with those of its entry in `source_rows`."""
        cache = self._key_value_cache
        if not self._uses_static_shapes:
            cache = cache[..., : self._cached_length, :]
        cache.copy_(cache[:, :, source_rows])

    def select_windows(self, window_mask: Sequence[bool], row_mask: Tensor) -> None:
        """Keep only the windows and rows of these masks. Each batch must have a single window."""
        caches = itertools.compress(self._cross_attention_caches, window_mask)
        self._cross_attention_caches = list(caches)
        self._window_count = len(self._cross_attention_caches)
        selected_rows = self._key_value_cache[:, :, row_mask, :, : self._cached_length]
        self._key_value_cache = self._key_value_cache[:, :, : selected_rows.shape[2]]
        self._key_value_cache[..., : self._cached_length, :] = selected_rows

    def _cache_audio(self, encoded: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's keys, shaped (windows * heads, width, positions), and its values."""
        cache = []
        for layer_index in range(self._network.dims.n_text_layer):
            keys, values = self._network.compute_cross_keys_values(layer_index, encoded)
            cache.append((keys.contiguous().flatten(0, 1).mT, values.contiguous().flatten(0, 1)))
        return cache

    def _attend_to_audio(self, layer_index: int, projected: Tensor) -> Tensor:
        """Treat the rows of a window as further queries of one row, as they share its audio."""
        by_window = projected.view(self._window_count, -1, projected.shape[-1])
        [queries] = self._network.split_heads(by_window, 1)
        scaled_queries = (queries * queries.shape[-1] ** -0.5).flatten(0, 1)
        query_batches = scaled_queries.chunk(len(self._cross_attention_caches))
        outputs = []
        for batch_queries, cache in zip(query_batches, self._cross_attention_caches, strict=True):
            keys, values = cache[layer_index]
            attention_weights = torch.bmm(batch_queries, keys).softmax(dim=-1)
            outputs.append(torch.bmm(attention_weights, values))
        return merge_heads(torch.cat(outputs).view_as(queries)).view_as(projected)
