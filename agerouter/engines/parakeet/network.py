"""Parakeet's encoder, prediction network and joint network, with transformers' layer names."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d, glu, pad, silu

from agerouter.engines.parakeet.spectrogram import HOP_SAMPLES, compute_log_mel
from agerouter.engines.parakeet.weights import ParakeetDimensions
from agerouter.parallel import check_preemption
from agerouter.runtime.weights import WeightStore
from agerouter.types.span import SAMPLE_RATE, Samples

SUBSAMPLING_FACTOR = 8  # spectrogram frames for each encoder frame
FRAME_SECONDS = SUBSAMPLING_FACTOR * HOP_SAMPLES / SAMPLE_RATE
# The next three are numbers of encoder frames.
CACHED_POSITION_FRAMES = 400  # 32 s; the position keys of a longer clip are computed each time
FRAME_PADDING_MULTIPLE = 50  # with static shapes, a clip is padded to a multiple of this
MAX_GROUP_FRAMES = 300  # otherwise, encoded at once; more would not stay in the CPU cache
SUBSAMPLING_CONVOLUTION_INDICES = (0, 2, 5)
MAX_CONTEXT_FRAMES = 300  # 24 s of a speaker's previous speech
CONTEXT_DTYPE = torch.bfloat16
BATCH_NORM_EPSILON = 1e-5

# By layer, the keys and values of the frames before a clip, shaped (2, heads, frames, width).
type AttentionCache = dict[str, Tensor]


class EncoderInput(NamedTuple):
    """A spectrogram, and the cache that its frames also attend to and are then added to."""

    mel: Tensor
    cache: AttentionCache | None = None


class FrameBlock(NamedTuple):
    """Consecutive rows of the encoder's states, which hold clips that are padded to one length.

    Attributes:
        clip_count: The number of clips.
        frame_count: The number of rows of each clip.
        frame_mask: With padding, True for each clip's frames that are no padding.
        inputs: The input of each clip.
    """

    clip_count: int
    frame_count: int
    frame_mask: Tensor | None
    inputs: Sequence[EncoderInput]


@dataclass(frozen=True)
class ParakeetNetwork:
    """The computations of Parakeet on `weights`, which `precompute_tensors` has prepared."""

    dims: ParakeetDimensions
    weights: WeightStore

    def precompute_tensors(self) -> None:
        """Add the tensors that are equal for every clip to `weights`. Call it once, on loading."""
        tensors = self.weights.tensors
        for layer in self.dims.encoder_layer_names:
            position_keys = self._compute_position_keys(layer, CACHED_POSITION_FRAMES)
            tensors[f"{layer}.position_keys"] = position_keys
            # Batch normalization is folded into the convolution before it, as a scale and a shift.
            gain = tensors.pop(f"{layer}.conv.norm.weight")
            bias = tensors.pop(f"{layer}.conv.norm.bias")
            mean = tensors.pop(f"{layer}.conv.norm.running_mean")
            variance = tensors.pop(f"{layer}.conv.norm.running_var")
            scale = gain / (variance + BATCH_NORM_EPSILON).sqrt()
            kernel = tensors.pop(f"{layer}.conv.depthwise_conv.weight") * scale[:, None, None]
            tensors[f"{layer}.conv.weight"] = kernel[:, None]
            tensors[f"{layer}.conv.bias"] = bias - mean * scale

    def compute_mel(self, samples: Samples) -> Tensor:
        """Return the model's input for `samples`, shaped (frames, bands)."""
        return compute_log_mel(samples, self.dims.mel_count, self.weights.device)

    def encode_clips(self, clips: Sequence[Samples]) -> list[Tensor]:
        """Return each clip's frames, projected for the joint, in groups that suit the backend."""
        return self.encode_spectrograms(self._compute_inputs(clips))

    def encode_spectrograms(self, inputs: Sequence[EncoderInput]) -> list[Tensor]:
        """Return the frames of each of `inputs` as `encode_clips` does, and update their caches."""
        return self._map_groups(self._encode_inputs, inputs)

    def compute_layer_states(self, clips: Sequence[Samples], layer_count: int) -> list[Tensor]:
        """Return each clip's outputs of the first encoder layers, as (frames, layers, width)."""

        def compute_group_states(inputs: Sequence[EncoderInput]) -> list[Tensor]:
            layer_outputs = itertools.islice(self._iterate_layer_outputs(inputs), layer_count)
            states = torch.stack(list(layer_outputs), dim=1)
            return self._split_by_clip(states, inputs)

        return self._map_groups(compute_group_states, self._compute_inputs(clips))

    def start_prediction(self, row_count: int) -> tuple[Tensor, Tensor]:
        """Return the result of `predict_next` before the first token, for `row_count` clips."""
        embedding = self.weights.tensors["decoder.embedding.weight"]
        width = embedding.shape[1]
        lstm_state = embedding.new_zeros(self.dims.lstm_layer_count, 2, row_count, width)
        blanks = torch.full((row_count,), self.dims.blank_id, device=embedding.device)
        return self.predict_next(blanks, lstm_state)

    def predict_next(self, tokens: Tensor, lstm_state: Tensor) -> tuple[Tensor, Tensor]:
        """Run one step of the prediction network.

        Args:
            tokens: The last token of each row.
            lstm_state: Each layer's hidden and cell state, shaped (layers, 2, rows, width).

        Returns:
            Each row's prediction, projected for the joint network, and the new `lstm_state`.
        """
        weights = self.weights
        states = weights.tensors["decoder.embedding.weight"][tokens]
        new_lstm_state = []
        for index, (hidden, cell) in enumerate(lstm_state):
            gates = weights.apply_linear(f"decoder.lstm.ih_l{index}", states).float()
            gates = gates + weights.apply_linear(f"decoder.lstm.hh_l{index}", hidden)
            input_gate, forget_gate, _, output_gate = gates.sigmoid().chunk(4, dim=-1)
            candidate = gates.chunk(4, dim=-1)[2].tanh()
            cell = forget_gate * cell + input_gate * candidate
            states = output_gate * cell.tanh()
            new_lstm_state += [states, cell]
        predictions = weights.apply_linear("decoder.decoder_projector", states).float()
        return predictions, torch.stack(new_lstm_state).view_as(lstm_state)

    def compute_joint_logits(self, encoded: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the tokens, including the blank, and those of the durations."""
        logits = self.weights.apply_linear("joint.head", (encoded + predictions).relu()).float()
        token_count = self.dims.blank_id + 1
        return logits[..., :token_count], logits[..., token_count:]

    @property
    def _variable_shape_dtype(self) -> torch.dtype:
        return self.weights.backend.get_variable_shape_dtype(self.weights.dtype)

    def _compute_inputs(self, clips: Sequence[Samples]) -> list[EncoderInput]:
        return [EncoderInput(self.compute_mel(clip)) for clip in clips]

    def _encode_inputs(self, inputs: Sequence[EncoderInput]) -> list[Tensor]:
        [states] = deque(self._iterate_layer_outputs(inputs), maxlen=1)
        projected = self.weights.apply_linear("encoder_projector", states).float()
        return self._split_by_clip(projected, inputs)

    def _map_groups(
        self,
        function: Callable[[Sequence[EncoderInput]], list[Tensor]],
        inputs: Sequence[EncoderInput],
    ) -> list[Tensor]:
        """Call `function` on groups of `inputs`, and return the results in order.

        With static shapes, a group has the clips of one padded length. Otherwise it has
        consecutive clips of about MAX_GROUP_FRAMES in total.
        """
        backend = self.weights.backend
        index_groups = defaultdict(list)
        preceding_frame_count = 0
        for index, (mel, _) in enumerate(inputs):
            frame_count = count_encoder_frames(mel)
            if backend.uses_static_shapes:
                group_key = backend.pad_length(frame_count, FRAME_PADDING_MULTIPLE)
            else:
                group_key = preceding_frame_count // MAX_GROUP_FRAMES
            index_groups[group_key].append(index)
            preceding_frame_count += frame_count
        results: dict[int, Tensor] = {}
        for indices in index_groups.values():
            batch = [inputs[index] for index in indices]
            # The rows that pad the batch must not update the cache of the row that they repeat.
            batch += [EncoderInput(mel) for mel, _ in backend.pad_batch(batch)[len(batch) :]]
            results.update(zip(indices, function(batch), strict=False))
        return [results[index] for index in range(len(inputs))]

    def _split_by_clip(self, states: Tensor, inputs: Sequence[EncoderInput]) -> list[Tensor]:
        """Return the rows of `states` that belong to each clip, without padding."""
        frame_counts = [count_encoder_frames(mel) for mel, _ in inputs]
        if self.weights.backend.uses_static_shapes:
            clip_states = states.chunk(len(inputs))
        else:
            clip_states = states[: sum(frame_counts)].split(frame_counts)
        return [rows[:count] for rows, count in zip(clip_states, frame_counts, strict=True)]

    def _iterate_layer_outputs(self, inputs: Sequence[EncoderInput]) -> Iterator[Tensor]:
        """Yield the output of each encoder layer, with a row for each frame of each clip.

        A linear layer takes all rows at once. Attention and convolution take a FrameBlock at a
        time, which is the whole batch with static shapes, and otherwise one unpadded clip.
        """
        weights = self.weights
        groups = [inputs] if weights.backend.uses_static_shapes else [[item] for item in inputs]
        block_features, blocks = zip(*map(self._subsample_inputs, groups), strict=True)
        states = weights.apply_linear("encoder.subsampling.linear", torch.cat(block_features))
        states = states.float()
        for layer in self.dims.encoder_layer_names:
            states = self._apply_feed_forward(layer, 1, states)
            states = self._apply_attention(layer, states, blocks)
            states = self._apply_convolution(layer, states, blocks)
            states = self._apply_feed_forward(layer, 2, states)
            states = weights.apply_layer_norm(f"{layer}.norm_out", states)
            check_preemption()
            yield states

    def _subsample_inputs(self, inputs: Sequence[EncoderInput]) -> tuple[Tensor, FrameBlock]:
        """Return the subsampled features, with a row for each frame, and their layout."""
        mels = [mel for mel, _ in inputs]
        backend = self.weights.backend
        tensors = self.weights.tensors
        dtype = self._variable_shape_dtype
        lengths = [len(mel) for mel in mels]
        max_length = backend.pad_length(max(lengths), SUBSAMPLING_FACTOR * FRAME_PADDING_MULTIPLE)
        unpadded_lengths = None
        if backend.uses_static_shapes:
            unpadded_lengths = torch.tensor(lengths, device=backend.device)[:, None]
        frame_mask = None
        # Channels come last, so that the pointwise convolutions are linear layers.
        padded_mels = [pad(mel, (0, 0, 0, max_length - len(mel))) for mel in mels]
        features = torch.stack(padded_mels)[..., None]
        for index in SUBSAMPLING_CONVOLUTION_INDICES:
            name = f"encoder.subsampling.layers.{index}"
            kernel = tensors[f"{name}.weight"].to(dtype).to(memory_format=torch.channels_last)
            features = conv2d(
                features.permute(0, 3, 1, 2).to(dtype),
                kernel,
                tensors[f"{name}.bias"].to(dtype),
                stride=2,
                padding=1,
                groups=features.shape[-1],
            ).permute(0, 2, 3, 1)
            if index > 0:
                pointwise_name = f"encoder.subsampling.layers.{index + 1}"
                features = self.weights.apply_linear(pointwise_name, features)
            features = features.relu_()
            if unpadded_lengths is not None:
                unpadded_lengths = (unpadded_lengths + 1) // 2
                frame_indices = torch.arange(features.shape[1], device=backend.device)
                frame_mask = frame_indices < unpadded_lengths
                features = features * frame_mask[..., None, None]
        block = FrameBlock(len(features), features.shape[1], frame_mask, tuple(inputs))
        return features.mT.flatten(2).flatten(0, 1), block

    def _apply_feed_forward(self, layer: str, number: int, states: Tensor) -> Tensor:
        weights = self.weights
        normalized = weights.apply_layer_norm(f"{layer}.norm_feed_forward{number}", states)
        hidden = weights.apply_linear(f"{layer}.feed_forward{number}.linear1", normalized)
        update = weights.apply_linear(f"{layer}.feed_forward{number}.linear2", hidden, silu)
        return states.add(update, alpha=0.5)

    def _apply_attention(self, layer: str, states: Tensor, blocks: Sequence[FrameBlock]) -> Tensor:
        weights = self.weights
        normalized = weights.apply_layer_norm(f"{layer}.norm_self_att", states)
        projected = weights.apply_linear(f"{layer}.self_attn", normalized)
        attended = [
            self._attend_block(layer, rows, block)
            for rows, block in _split_by_block(projected, blocks)
        ]
        return states + weights.apply_linear(f"{layer}.self_attn.o_proj", torch.cat(attended))

    def _apply_convolution(
        self, layer: str, states: Tensor, blocks: Sequence[FrameBlock]
    ) -> Tensor:
        weights = self.weights
        normalized = weights.apply_layer_norm(f"{layer}.norm_conv", states)
        gated = glu(weights.apply_linear(f"{layer}.conv.pointwise_conv1", normalized)).float()
        convolved = [
            self._convolve_block(layer, rows, block)
            for rows, block in _split_by_block(gated, blocks)
        ]
        update = weights.apply_linear(f"{layer}.conv.pointwise_conv2", torch.cat(convolved), silu)
        return states + update

    def _attend_block(self, layer: str, projected: Tensor, block: FrameBlock) -> Tensor:
        projected = projected.to(self._variable_shape_dtype)
        heads = projected.view(block.clip_count, block.frame_count, 3, self.dims.head_count, -1)
        heads = heads.permute(2, 0, 3, 1, 4)
        if all(cache is None for _, cache in block.inputs):
            attended = self._attend(layer, heads[0], heads[1:], block.frame_mask)
        else:
            clip_results = [
                self._attend_with_cache(layer, clip_heads, clip_input)
                for clip_heads, clip_input in zip(heads.unbind(1), block.inputs, strict=True)
            ]
            attended = torch.stack(clip_results)
        return attended.transpose(1, 2).reshape(block.clip_count * block.frame_count, -1)

    def _attend_with_cache(self, layer: str, heads: Tensor, clip_input: EncoderInput) -> Tensor:
        """Attend from one clip to itself and to its cache, as if that came just before it.

        Args:
            layer: The layer's name.
            heads: The queries, keys and values, shaped (3, heads, padded frames, width).
            clip_input: The clip, whose cache is updated.
        """
        cache = {} if clip_input.cache is None else clip_input.cache
        frame_count = count_encoder_frames(clip_input.mel)
        queries = heads[0, :, :frame_count]
        keys_and_values = heads[1:, :, :frame_count]
        if layer in cache:
            keys_and_values = torch.cat([cache[layer].to(heads), keys_and_values], dim=2)
        cache[layer] = keys_and_values[:, :, -MAX_CONTEXT_FRAMES:].to(CONTEXT_DTYPE, copy=True)
        # A long clip is its own context, and further positions would cost as much as the clip.
        key_count = max(frame_count, CACHED_POSITION_FRAMES)
        [attended] = self._attend(layer, queries[None], keys_and_values[:, None, :, -key_count:])
        return pad(attended, (0, 0, 0, heads.shape[2] - frame_count))

    def _attend(
        self, layer: str, queries: Tensor, keys_and_values: Tensor, key_mask: Tensor | None = None
    ) -> Tensor:
        """Apply attention, whose score is that of a key's content plus that of its distance.

        Args:
            layer: The layer's name.
            queries: Shaped (clips, heads, frames, width). They belong to the last of the keys.
            keys_and_values: Shaped (2, clips, heads, keys, width).
            key_mask: With padding, True for each clip's keys that are no padding.
        """
        tensors = self.weights.tensors
        keys, values = keys_and_values
        query_count = queries.shape[2]
        key_count = keys.shape[2]
        distance_count = key_count + query_count - 1
        position_keys = self._get_position_keys(layer, key_count)[:, :distance_count]
        content_queries = queries + tensors[f"{layer}.self_attn.bias_u"][:, None].to(queries)
        position_queries = queries + tensors[f"{layer}.self_attn.bias_v"][:, None].to(queries)
        distance_scores = (position_queries @ position_keys.mT).contiguous()
        # The relative shift: each row's scores start one column before those of the row above.
        position_scores = distance_scores.as_strided(
            size=(*distance_scores.shape[:3], key_count),
            stride=(*distance_scores.stride()[:2], distance_count - 1, 1),
            storage_offset=query_count - 1,
        )
        scores = (content_queries @ keys.mT).add_(position_scores).mul_(keys.shape[-1] ** -0.5)
        if key_mask is not None:
            scores = scores.masked_fill(~key_mask[:, None, None], -torch.inf)
        return scores.softmax(dim=-1) @ values

    def _convolve_block(self, layer: str, states: Tensor, block: FrameBlock) -> Tensor:
        kernel = self.weights.tensors[f"{layer}.conv.weight"]
        bias = self.weights.tensors[f"{layer}.conv.bias"]
        features = states.view(block.clip_count, 1, block.frame_count, -1)
        if block.frame_mask is not None:
            features = features * block.frame_mask[:, None, :, None]
        features = conv2d(
            features.permute(0, 3, 1, 2),
            kernel,
            bias,
            padding=(0, kernel.shape[-1] // 2),
            groups=len(bias),
        )
        return features.permute(0, 2, 3, 1).reshape(states.shape)

    def _get_position_keys(self, layer: str, frame_count: int) -> Tensor:
        if frame_count > CACHED_POSITION_FRAMES:
            return self._compute_position_keys(layer, frame_count)
        start = CACHED_POSITION_FRAMES - frame_count
        end = CACHED_POSITION_FRAMES + frame_count - 1
        return self.weights.tensors[f"{layer}.position_keys"][:, start:end]

    def _compute_position_keys(self, layer: str, frame_count: int) -> Tensor:
        """Return the key of each distance in `frame_count` frames, as (heads, distances, width)."""
        width = len(self.weights.tensors["encoder.layers.0.norm_out.weight"])
        encodings = _encode_distances(frame_count, width).to(self.weights.device)
        keys = self.weights.apply_linear(f"{layer}.self_attn.relative_k_proj", encodings)
        keys = keys.unflatten(1, (self.dims.head_count, -1)).transpose(0, 1)
        return keys.contiguous().to(self._variable_shape_dtype)


def count_encoder_frames(mel: Tensor) -> int:
    """Return the number of frames that the encoder gives for the spectrogram `mel`."""
    return math.ceil(len(mel) / SUBSAMPLING_FACTOR)


def _split_by_block(
    states: Tensor, blocks: Sequence[FrameBlock]
) -> Iterator[tuple[Tensor, FrameBlock]]:
    row_counts = [block.clip_count * block.frame_count for block in blocks]
    return zip(states.split(row_counts), blocks, strict=True)


def _encode_distances(frame_count: int, width: int) -> Tensor:
    """Return the sinusoidal encodings of the distances from `frame_count - 1` to its negative."""
    distances = torch.arange(frame_count - 1, -frame_count, -1.0)
    angles = distances[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
