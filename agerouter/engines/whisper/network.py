"""Whisper's encoder, for a window of any length up to 30 s, and its decoder."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, pad, scaled_dot_product_attention
from whisper.audio import (
    FRAMES_PER_SECOND,
    HOP_LENGTH,
    TOKENS_PER_SECOND,
    log_mel_spectrogram,
    pad_or_trim,
)
from whisper.model import ModelDimensions, Whisper

from agerouter.audio.samples import get_duration
from agerouter.parallel import check_preemption
from agerouter.runtime.backend import Backend
from agerouter.runtime.weights import LayerFusion, WeightStore
from agerouter.types.span import Samples

OUTPUT_LAYER = "decoder.output"  # the token embedding, as a linear layer
EDGE_FRAME_COUNT = (
    4  # computed after the audio and then removed, so that the STFT reflects no audio
)

type AttentionFunction = Callable[[int, Tensor], Tensor]  # of a layer's index and projected states
type AttentionObserver = Callable[[int, Tensor, Tensor], None]  # of an index, queries and keys


def build_weight_store(model: Whisper, backend: Backend, dtype: torch.dtype) -> WeightStore:
    """Copy the weights of `model` to `backend`, with linear layers in `dtype`."""
    state = model.state_dict() | {f"{OUTPUT_LAYER}.weight": model.decoder.token_embedding.weight}
    return WeightStore(state, _list_linear_layers(model.dims), backend, dtype)


def count_encoder_positions(samples: Samples) -> int:
    """Return the number of encoder positions that `samples` cover, rounded up."""
    return math.ceil(get_duration(samples) * TOKENS_PER_SECOND)


def merge_heads(heads: Tensor) -> Tensor:
    """Reshape (rows, heads, positions, width) to (rows, positions, heads * width)."""
    return heads.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class WhisperNetwork:
    """The computations of Whisper on `weights`, which have openai-whisper's layer names."""

    dims: ModelDimensions
    weights: WeightStore

    def compute_mel(
        self, samples: Samples, window_seconds: int, *, pad_waveform: bool = False
    ) -> Tensor:
        """Return the spectrogram of a window, shaped (bands, frames).

        Args:
            samples: The audio, which is truncated to the window.
            window_seconds: The length of the window.
            pad_waveform: Whether to pad the audio with silence, as language detection and
                transformers do. By default the spectrogram is padded with zeros, as in
                `whisper.transcribe`.
        """
        frame_count = window_seconds * FRAMES_PER_SECOND
        sample_count = frame_count * HOP_LENGTH
        waveform = torch.tensor(samples[:sample_count], device=self.weights.device)
        padding = EDGE_FRAME_COUNT * HOP_LENGTH
        if pad_waveform:
            padding += sample_count - len(waveform)
        mel = log_mel_spectrogram(waveform, self.dims.n_mels, padding=padding)
        return pad_or_trim(mel[:, :-EDGE_FRAME_COUNT], frame_count)

    def encode_clips(self, clips: Sequence[Samples], window_lengths: Sequence[int]) -> list[Tensor]:
        """Return the encoder's output for each clip, in a window of the corresponding seconds."""
        return self._map_groups(self.encode_mels, clips, window_lengths)

    def encode_mels(self, mels: Tensor) -> Tensor:
        """Return the encoder's output for a batch, shaped (clips, positions, width)."""
        [states] = deque(self._iterate_layer_outputs(mels), maxlen=1)
        return self.weights.apply_layer_norm("encoder.ln_post", states)

    def compute_layer_states(self, clips: Sequence[Samples], layer_count: int) -> list[Tensor]:
        """Return each clip's outputs of the first encoder layers, as (frames, layers, width)."""

        def stack_layer_outputs(mels: Tensor) -> Tensor:
            layer_outputs = itertools.islice(self._iterate_layer_outputs(mels), layer_count)
            return torch.stack(list(layer_outputs), dim=1)

        window_lengths = [math.ceil(get_duration(clip)) for clip in clips]
        clip_states = self._map_groups(stack_layer_outputs, clips, window_lengths)
        return [
            states[:, : count_encoder_positions(clip)].transpose(0, 1)
            for clip, states in zip(clips, clip_states, strict=True)
        ]

    def compute_cross_keys_values(self, layer_index: int, encoded: Tensor) -> tuple[Tensor, ...]:
        """Return the keys and the values with which a decoder layer attends to `encoded`."""
        projected = self.weights.apply_linear(f"decoder.blocks.{layer_index}.cross_attn", encoded)
        return self.split_heads(projected, 2)

    def run_decoder(
        self,
        tokens: Tensor,
        positions: Tensor,
        self_attention: AttentionFunction,
        cross_attention: AttentionFunction,
    ) -> Tensor:
        """Return the decoder's final states. The caller implements attention, and any cache.

        Args:
            tokens: The token ids, shaped (rows, positions).
            positions: The index of each column of `tokens` in its sequence.
            self_attention: Receives the fused queries, keys and values of the tokens.
            cross_attention: Receives the queries for the audio.
        """
        weights = self.weights
        states = weights.tensors["decoder.token_embedding.weight"][tokens]
        states = states + weights.tensors["decoder.positional_embedding"][positions]
        for index in range(self.dims.n_text_layer):
            layer = f"decoder.blocks.{index}"
            normalized = weights.apply_layer_norm(f"{layer}.attn_ln", states)
            attended = self_attention(index, weights.apply_linear(f"{layer}.attn", normalized))
            states = states + weights.apply_linear(f"{layer}.attn.out", attended)
            normalized = weights.apply_layer_norm(f"{layer}.cross_attn_ln", states)
            queries = weights.apply_linear(f"{layer}.cross_attn.query", normalized)
            attended = cross_attention(index, queries)
            states = states + weights.apply_linear(f"{layer}.cross_attn.out", attended)
            states = self._apply_feed_forward(layer, states)
        return weights.apply_layer_norm("decoder.ln", states)

    def run_teacher_forced(
        self, tokens: Tensor, encoded: Tensor, observer: AttentionObserver | None = None
    ) -> Tensor:
        """Return the decoder's final states for complete token sequences.

        Args:
            tokens: The token ids, shaped (rows, positions).
            encoded: The encoder's output for each row.
            observer: Receives the queries and keys of each layer's cross-attention.
        """

        def attend_to_text(_: int, projected: Tensor) -> Tensor:
            queries, keys, values = self.split_heads(projected, 3)
            return merge_heads(scaled_dot_product_attention(queries, keys, values, is_causal=True))

        def attend_to_audio(layer_index: int, projected: Tensor) -> Tensor:
            [queries] = self.split_heads(projected, 1)
            keys, values = self.compute_cross_keys_values(layer_index, encoded)
            if observer:
                observer(layer_index, queries, keys)
            return merge_heads(scaled_dot_product_attention(queries, keys, values))

        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.run_decoder(tokens, positions, attend_to_text, attend_to_audio)

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the token logits for the decoder's final `states`."""
        return self.weights.apply_linear(OUTPUT_LAYER, states).float()

    def split_heads(self, projected: Tensor, output_count: int) -> tuple[Tensor, ...]:
        """Split a fused layer's result into outputs shaped (rows, heads, positions, width)."""
        heads = projected.unflatten(-1, (output_count, self.dims.n_text_head, -1))
        return heads.permute(2, 0, 3, 1, 4).unbind()

    def _map_groups(
        self,
        function: Callable[[Tensor], Tensor],
        clips: Sequence[Samples],
        window_lengths: Sequence[int],
    ) -> list[Tensor]:
        """Call `function` on batches of the clips' spectrograms, and return each clip's row.

        With static shapes, a batch has the windows of one length. Otherwise it has a single
        window, which already saturates a CPU.
        """
        backend = self.weights.backend
        index_groups = defaultdict(list)
        for index, window_seconds in enumerate(window_lengths):
            index_groups[window_seconds if backend.uses_static_shapes else index].append(index)
        results: dict[int, Tensor] = {}
        for indices in index_groups.values():
            mels = [self.compute_mel(clips[index], window_lengths[index]) for index in indices]
            rows = function(torch.stack(backend.pad_batch(mels)))
            results.update(zip(indices, rows, strict=False))
        return [results[index] for index in range(len(clips))]

    def _iterate_layer_outputs(self, mels: Tensor) -> Iterator[Tensor]:
        """Yield the output of each encoder layer, shaped (clips, positions, width)."""
        weights = self.weights
        first_kernel = weights.tensors["encoder.conv1.weight"].flatten(1)
        first_bias = weights.tensors["encoder.conv1.bias"]
        states = gelu(linear(_unfold_positions(mels.mT, stride=1), first_kernel, first_bias))
        states = gelu(weights.apply_linear("encoder.conv2", _unfold_positions(states, stride=2)))
        states = states + weights.tensors["encoder.positional_embedding"][: states.shape[1]]
        for index in range(self.dims.n_audio_layer):
            layer = f"encoder.blocks.{index}"
            normalized = weights.apply_layer_norm(f"{layer}.attn_ln", states)
            projected = weights.apply_linear(f"{layer}.attn", normalized)
            attended = self._apply_encoder_attention(projected)
            states = states + weights.apply_linear(f"{layer}.attn.out", attended)
            states = self._apply_feed_forward(layer, states)
            check_preemption()
            yield states

    def _apply_feed_forward(self, layer: str, states: Tensor) -> Tensor:
        normalized = self.weights.apply_layer_norm(f"{layer}.mlp_ln", states)
        hidden = self.weights.apply_linear(f"{layer}.mlp.0", normalized)
        return states + self.weights.apply_linear(f"{layer}.mlp.2", hidden, gelu)

    def _apply_encoder_attention(self, projected: Tensor) -> Tensor:
        queries, keys, values = self.split_heads(projected, 3)
        dtype = self.weights.dtype
        if self.weights.backend.has_fast_fused_attention(dtype):
            return merge_heads(scaled_dot_product_attention(queries, keys, values))
        queries = queries * queries.shape[-1] ** -0.5
        # Softmax is invariant to a shift of the keys, and smaller scores lose less to rounding.
        keys = keys - keys.mean(dim=2, keepdim=True)
        inputs_by_head = [
            tensor.transpose(0, 1).contiguous().to(dtype) for tensor in (queries, keys, values)
        ]
        head_outputs = [
            (head_queries @ head_keys.mT).softmax(dim=-1) @ head_values
            for head_queries, head_keys, head_values in zip(*inputs_by_head, strict=True)
        ]
        return torch.cat(head_outputs, dim=-1)


def _list_linear_layers(dims: ModelDimensions) -> LayerFusion:
    """List all linear layers. Their order determines the initial weights of an adapter."""
    fusion = {OUTPUT_LAYER: [OUTPUT_LAYER], "encoder.conv2": ["encoder.conv2"]}
    for stack, layer_count in (("encoder", dims.n_audio_layer), ("decoder", dims.n_text_layer)):
        fused_members = {"attn": ["query", "key", "value"]}
        unfused_names = ["attn.out", "mlp.0", "mlp.2"]
        if stack == "decoder":
            fused_members["cross_attn"] = ["key", "value"]
            unfused_names += ["cross_attn.query", "cross_attn.out"]
        for index in range(layer_count):
            layer = f"{stack}.blocks.{index}"
            for name, members in fused_members.items():
                fusion[f"{layer}.{name}"] = [f"{layer}.{name}.{member}" for member in members]
            for name in unfused_names:
                fusion[f"{layer}.{name}"] = [f"{layer}.{name}"]
    return fusion


def _unfold_positions(states: Tensor, stride: int) -> Tensor:
    """Concatenate each position with its neighbours, so that a convolution is a linear layer."""
    return pad(states, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)
