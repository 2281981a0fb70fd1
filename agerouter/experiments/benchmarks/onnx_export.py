"""Export transformers' Parakeet to int8 ONNX graphs, in the layout that onnx-asr loads."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from agerouter.cache import ensure_directory, get_cache_directory
from agerouter.errors import require_extra
from agerouter.runtime.int8 import get_int8_weight_limit
from agerouter.storage import compute_digest

CACHE_VERSION = 2  # increase it with any change to the exported files


class FunctionModule(torch.nn.Module):
    """A module whose forward pass is `function(inner, *inputs)`."""

    def __init__(self, inner: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.inner = inner
        self._function = function

    def forward(self, *inputs: Any) -> Any:
        return self._function(self.inner, *inputs)


def export_parakeet_to_onnx(model_directory: Path, fingerprint: str) -> Path:
    """Export a model to the cache directory, unless it is already there.

    Args:
        model_directory: Holds a Parakeet in transformers' format.
        fingerprint: Identifies its weights in the cache key.

    Returns:
        The directory of the export.

    Raises:
        AgeRouterError: If the `benchmark` extra is not installed.
    """
    with require_extra("benchmark"):
        import onnx_asr  # noqa: F401
        from onnxruntime.quantization import quantize_dynamic

    reduce_range = get_int8_weight_limit() < 127  # without VNNI, sums of 8-bit weights overflow
    cache_key = compute_digest(CACHE_VERSION, fingerprint, reduce_range)[:24]
    output_directory = get_cache_directory("onnx") / cache_key

    def write_export() -> None:
        from transformers import AutoModelForTDT

        output_directory.mkdir()
        model = AutoModelForTDT.from_pretrained(model_directory, attn_implementation="eager")
        _write_metadata(model.config, model_directory, output_directory)
        with tempfile.TemporaryDirectory(dir=output_directory) as float_directory:
            graph_paths = _write_float_graphs(model, Path(float_directory))
            del model  # quantization loads a second copy of the weights
            for graph_path in graph_paths:
                # Convolutions stay in float32, because onnxruntime's integer ones are slower.
                quantize_dynamic(
                    graph_path,
                    output_directory / f"{graph_path.stem}.int8.onnx",
                    ["MatMul", "LSTM"],
                    per_channel=True,
                    reduce_range=reduce_range,
                )

    ensure_directory(output_directory, write_export)
    return output_directory


def _write_metadata(config: Any, model_directory: Path, output_directory: Path) -> None:
    """Write the vocabulary and the configuration that onnx-asr reads."""
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    subwords = [*map(tokenizer.id_to_token, range(config.blank_token_id)), "<blk>"]
    lines = [f"{subword} {token_id}\n" for token_id, subword in enumerate(subwords)]
    (output_directory / "vocab.txt").write_text("".join(lines), encoding="utf-8")
    settings = {"features_size": config.encoder_config.num_mel_bins}
    (output_directory / "config.json").write_text(json.dumps(settings))


def _write_float_graphs(model: Any, directory: Path) -> list[Path]:
    """Trace the encoder and one decoder step of `model` in float32, and return the two paths."""
    config = model.config
    for layer in model.encoder.layers:
        _rewrite_encoder_layer(layer)
    encoder_path = directory / "encoder-model.onnx"
    dynamic = torch.export.Dim.DYNAMIC
    _write_graph(
        FunctionModule(model, _encode_features),
        encoder_path,
        inputs={
            "audio_signal": torch.zeros(2, config.encoder_config.num_mel_bins, 100),
            "length": torch.tensor([100, 60]),
        },
        output_names=["outputs", "encoded_lengths"],
        dynamic_shapes=(({0: dynamic, 2: dynamic}, {0: dynamic}),),
    )
    decoder_path = directory / "decoder_joint-model.onnx"
    hidden_size = config.decoder_hidden_size
    hidden_state, cell_state = torch.zeros(2, config.num_decoder_layers, 1, hidden_size)
    _write_graph(
        FunctionModule(model, _decode_step),
        decoder_path,
        inputs={
            "encoder_outputs": torch.zeros(1, hidden_size, 1),
            "targets": torch.tensor([[config.blank_token_id]]),
            "target_length": torch.tensor([1]),
            "input_states_1": hidden_state,
            "input_states_2": cell_state,
        },
        output_names=["outputs", "prednet_lengths", "output_states_1", "output_states_2"],
    )
    return [encoder_path, decoder_path]


def _write_graph(
    module: torch.nn.Module,
    path: Path,
    inputs: dict[str, torch.Tensor],
    output_names: list[str],
    dynamic_shapes: Any = None,
) -> None:
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )


def _rewrite_encoder_layer(layer: Any) -> None:
    """Replace parts of `layer` with equivalents that run faster in onnxruntime.

    Pointwise convolutions become matrix products, which are quantized. As in NeMo's own export,
    the positional embeddings are projected once for the batch.
    """
    for name in ("pointwise_conv1", "pointwise_conv2"):
        weight = getattr(layer.conv, name).weight[..., 0]
        linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight)
        setattr(layer.conv, name, FunctionModule(linear, _project_channels))
    attention = layer.self_attn
    attention.relative_k_proj = FunctionModule(attention.relative_k_proj, _project_first_row)


def _project_channels(linear: Any, hidden_states: Any) -> Any:
    return linear(hidden_states.transpose(1, 2)).transpose(1, 2)


def _project_first_row(linear: Any, positions: Any) -> Any:
    return linear(positions[:1]).expand(positions.shape[0], -1, -1)


def _encode_features(model: Any, features: Any, lengths: Any) -> Any:
    mask = torch.arange(features.shape[2]) < lengths[:, None]
    encoded = model.get_audio_features(features.transpose(1, 2), mask.long())
    return encoded.pooler_output.transpose(1, 2), encoded.attention_mask.long().sum(-1)


def _decode_step(model: Any, frame: Any, token_id: Any, length: Any, *lstm_state: Any) -> Any:
    lstm_output, next_state = model.decoder.lstm(model.decoder.embedding(token_id), lstm_state)
    prediction = model.decoder.decoder_projector(lstm_output)
    logits = model.joint.head((frame.transpose(1, 2) + prediction).relu())
    return logits, length + 0, *next_state
