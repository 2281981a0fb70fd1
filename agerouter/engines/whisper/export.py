"""The export of a Whisper model to openai-whisper, CTranslate2 and transformers."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from whisper.audio import TOKENS_PER_SECOND
from whisper.model import AudioEncoder, ResidualAttentionBlock, TextDecoder, Whisper
from whisper.tokenizer import Tokenizer

from agerouter.engines.export import get_export_path
from agerouter.engines.whisper.tokens import get_whisper_tokenizer
from agerouter.engines.whisper.weights import (
    get_alignment_heads,
    get_release_name,
    list_alignment_heads,
    rename_tensor,
)
from agerouter.errors import ModelError, require_extra
from agerouter.runtime.lora import StateDict
from agerouter.runtime.model_files import CONFIG_FILENAME, fetch_model_file, find_model_file
from agerouter.storage import write_json

CTRANSLATE2_METADATA_FILENAMES = ("tokenizer.json", "preprocessor_config.json")
TRANSFORMERS_METADATA_FILENAMES = (
    CONFIG_FILENAME,
    "tokenizer.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
)
# Regular expressions from openai-whisper's tensor names to Hugging Face's, applied in this order.
TO_HUGGING_FACE_NAMES = {
    r"\.blocks\.": ".layers.",
    r"\.ln_post\.|\.ln\.": ".layer_norm.",
    "mlp_ln": "final_layer_norm",
    "attn_ln": "attn_layer_norm",
    r"\.attn": ".self_attn",
    "cross_attn": "encoder_attn",
    r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.|\.(out)\.": r".\1\2\3\4_proj.",
    r"mlp\.0": "fc1",
    r"mlp\.2": "fc2",
    "token_embedding": "embed_tokens",
    "positional_embedding": "embed_positions.weight",
    "^": "model.",
}


def export_model(source: str, model: Whisper, export_format: str, directory: Path) -> None:
    """Write a model in float16, like OpenAI's, as files that another library loads offline.

    Args:
        source: The Hub id or path that `model` was loaded from, for its metadata files.
        model: The model, with any adapter merged in.
        export_format: One of EXPORT_FORMATS.
        directory: An existing, empty directory.

    Raises:
        ModelError: A metadata file that the format needs cannot be found.
        AgeRouterError: The format is "ctranslate2", and that library is not installed.
    """
    if export_format == "openai":
        checkpoint = {
            "dims": asdict(model.dims),
            "model_state_dict": _convert_to_half(model),
            "alignment_heads": (get_alignment_heads(model) or b"").decode(),
        }
        torch.save(checkpoint, get_export_path(directory, export_format))
    elif export_format == "ctranslate2":
        _copy_metadata(source, model, CTRANSLATE2_METADATA_FILENAMES, directory)
        _write_ctranslate2_model(model, directory)
    else:
        _copy_metadata(source, model, TRANSFORMERS_METADATA_FILENAMES, directory)
        write_json(directory / "generation_config.json", _build_generation_config(model))
        state = {
            rename_tensor(name, TO_HUGGING_FACE_NAMES): tensor
            for name, tensor in _convert_to_half(model).items()
        }
        save_file(state, directory / "model.safetensors", {"format": "pt"})


def _convert_to_half(model: Whisper) -> StateDict:
    return {name: tensor.half().contiguous() for name, tensor in model.state_dict().items()}


def _copy_metadata(source: str, model: Whisper, filenames: Sequence[str], directory: Path) -> None:
    """Copy each file from `source`, or if that lacks it, from OpenAI's release."""
    release_name = get_release_name(model)
    for filename in filenames:
        path = find_model_file(source, filename)
        if path is None:
            if release_name is None:
                raise ModelError(
                    f"{source}: it has no {filename}; copy that of its base model there"
                )
            path = fetch_model_file(f"openai/whisper-{release_name}", filename)
        shutil.copyfile(path, directory / filename)


def _list_suppressed_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that Whisper never emits: annotations of sounds, and prompt tokens."""
    return [
        *tokenizer.non_speech_tokens,
        tokenizer.sot,
        tokenizer.translate,
        tokenizer.transcribe,
        tokenizer.sot_lm,
        tokenizer.sot_prev,
        tokenizer.no_speech,
    ]


def _build_generation_config(model: Whisper) -> dict[str, object]:
    """Build transformers' settings, as those of a fine-tune often lack what timestamps need."""
    tokenizer = get_whisper_tokenizer(model.dims)
    config: dict[str, object] = {
        "alignment_heads": list_alignment_heads(model),
        "begin_suppress_tokens": [*tokenizer.encode(" "), tokenizer.eot],
        "suppress_tokens": _list_suppressed_tokens(tokenizer),
        "bos_token_id": tokenizer.eot,
        "eos_token_id": tokenizer.eot,
        "pad_token_id": tokenizer.eot,
        "decoder_start_token_id": tokenizer.sot,
        "prev_sot_token_id": tokenizer.sot_prev,
        "no_timestamps_token_id": tokenizer.no_timestamps,
        "is_multilingual": model.is_multilingual,
        "max_initial_timestamp_index": TOKENS_PER_SECOND,  # one second, as in openai-whisper
        "max_length": model.dims.n_text_ctx,
        "return_timestamps": False,
    }
    if model.is_multilingual:
        languages = zip(tokenizer.all_language_codes, tokenizer.all_language_tokens, strict=True)
        config["lang_to_id"] = {f"<|{code}|>": token for code, token in sorted(languages)}
        config["task_to_id"] = {
            "transcribe": tokenizer.transcribe,
            "translate": tokenizer.translate,
        }
        config["forced_decoder_ids"] = [[1, None], [2, tokenizer.transcribe]]
    return config


def _write_ctranslate2_model(model: Whisper, directory: Path) -> None:
    """Write `model` to `directory`, which must already hold tokenizer.json."""
    with require_extra("faster-whisper"):
        from ctranslate2.specs import WhisperSpec

    dims = model.dims
    tokenizer = get_whisper_tokenizer(dims)
    spec = WhisperSpec(dims.n_audio_layer, dims.n_audio_head, dims.n_text_layer, dims.n_text_head)
    _fill_encoder_spec(spec.encoder, model.encoder)
    _fill_decoder_spec(spec.decoder, model.decoder)
    spec.register_vocabulary(_read_vocabulary(directory / "tokenizer.json", dims.n_vocab))
    spec.config.suppress_ids = _list_suppressed_tokens(tokenizer)
    spec.config.suppress_ids_begin = [*tokenizer.encode(" "), tokenizer.eot]
    spec.config.lang_ids = sorted(tokenizer.all_language_tokens)
    spec.config.alignment_heads = list_alignment_heads(model)
    spec.validate()
    spec.optimize(quantization="float16")
    spec.save(str(directory))


def _fill_encoder_spec(spec: Any, encoder: AudioEncoder) -> None:
    _fill_linear_spec(spec.conv1, encoder.conv1)
    _fill_linear_spec(spec.conv2, encoder.conv2)
    spec.position_encodings.encodings = encoder.positional_embedding
    _fill_norm_spec(spec.layer_norm, encoder.ln_post)
    for layer_spec, block in zip(spec.layer, encoder.blocks, strict=True):
        _fill_layer_spec(layer_spec, block)


def _fill_decoder_spec(spec: Any, decoder: TextDecoder) -> None:
    spec.embeddings.weight = decoder.token_embedding.weight
    spec.projection.weight = decoder.token_embedding.weight
    spec.position_encodings.encodings = decoder.positional_embedding
    _fill_norm_spec(spec.layer_norm, decoder.ln)
    for layer_spec, block in zip(spec.layer, decoder.blocks, strict=True):
        _fill_layer_spec(layer_spec, block)
        attention = block.cross_attn
        _fill_norm_spec(layer_spec.attention.layer_norm, block.cross_attn_ln)
        _fill_linear_spec(layer_spec.attention.linear[0], attention.query)
        _fill_linear_spec(layer_spec.attention.linear[1], attention.key, attention.value)
        _fill_linear_spec(layer_spec.attention.linear[2], attention.out)


def _fill_layer_spec(spec: Any, block: ResidualAttentionBlock) -> None:
    """Copy the self-attention and the feed-forward network of `block`."""
    attention = block.attn
    attention_spec = spec.self_attention
    _fill_norm_spec(attention_spec.layer_norm, block.attn_ln)
    _fill_linear_spec(attention_spec.linear[0], attention.query, attention.key, attention.value)
    _fill_linear_spec(attention_spec.linear[1], attention.out)
    _fill_norm_spec(spec.ffn.layer_norm, block.mlp_ln)
    _fill_linear_spec(spec.ffn.linear_0, block.mlp[0])
    _fill_linear_spec(spec.ffn.linear_1, block.mlp[2])


def _fill_linear_spec(spec: Any, *layers: Any) -> None:
    """Fuse `layers`, which have the same input. A key projection has no bias, and gets zeros."""
    spec.weight = torch.cat([layer.weight for layer in layers])
    biases = [
        torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers
    ]
    spec.bias = torch.cat(biases)


def _fill_norm_spec(spec: Any, layer: nn.LayerNorm) -> None:
    spec.gamma = layer.weight
    spec.beta = layer.bias


def _read_vocabulary(tokenizer_path: Path, size: int) -> list[str]:
    """Return the text of the first `size` tokens, with the timestamps that older files omit."""
    stored_tokenizer = json.loads(tokenizer_path.read_bytes())
    texts_by_id = {token_id: text for text, token_id in stored_tokenizer["model"]["vocab"].items()}
    for added_token in stored_tokenizer["added_tokens"]:
        texts_by_id[added_token["id"]] = added_token["content"]
    texts = [texts_by_id[token_id] for token_id in range(min(size, len(texts_by_id)))]
    timestamps = [f"<|{index / TOKENS_PER_SECOND:.2f}|>" for index in range(size - len(texts))]
    return texts + timestamps
