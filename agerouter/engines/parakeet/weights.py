"""Parakeet's files as transformers saves them, and a cached copy of its weights in int8."""

import hashlib
import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from agerouter.cache import ensure_directory, get_cache_directory, report_cache_error
from agerouter.errors import ModelError
from agerouter.progress import track_progress
from agerouter.runtime.int8 import get_int8_weight_limit, quantize_rows
from agerouter.runtime.lora import Adapter, StateDict
from agerouter.runtime.model_files import (
    CONFIG_FILENAME,
    PARAKEET_MODEL_ID,
    fetch_model_file,
    find_model_file,
    get_repository_id,
    is_hub_id,
    summarize_error,
)
from agerouter.runtime.weights import LayerFusion
from agerouter.storage import compute_digest

log = logging.getLogger(__name__)

REVISION = "541d1f99c6b0c3cd0b11a95167540bb8edefd82b"
WEIGHTS_FILENAME = "model.safetensors"
METADATA_FILENAMES = (
    CONFIG_FILENAME,
    "generation_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
INT8_CACHE_VERSION = 2  # increment it with any change to the contents of the int8 copy
# The only values of these encoder settings that the network implements.
REQUIRED_ENCODER_CONFIG = {
    "hidden_act": "silu",
    "scale_input": False,
    "convolution_bias": False,
    "subsampling_factor": 8,
}
UNFUSED_ENCODER_LINEAR_NAMES = (
    "self_attn.o_proj",
    "self_attn.relative_k_proj",
    "conv.pointwise_conv1",
    "conv.pointwise_conv2",
    "feed_forward1.linear1",
    "feed_forward1.linear2",
    "feed_forward2.linear1",
    "feed_forward2.linear2",
)


@dataclass(frozen=True)
class ParakeetDimensions:
    """The sizes of a model.

    Attributes:
        mel_count: The number of mel bands.
        layer_count: The number of encoder layers.
        head_count: The number of attention heads.
        blank_id: The id of the blank, which is the last token.
        durations: The numbers of frames from which each step of the search chooses one.
        lstm_layer_count: The number of layers of the prediction network.
    """

    mel_count: int
    layer_count: int
    head_count: int
    blank_id: int
    durations: tuple[int, ...]
    lstm_layer_count: int

    @property
    def encoder_layer_names(self) -> list[str]:
        """The prefix of each encoder layer's tensors."""
        return [f"encoder.layers.{index}" for index in range(self.layer_count)]

    @property
    def fusion(self) -> LayerFusion:
        """All linear layers. Their order determines the initial weights of an adapter."""
        unfused_names = [
            "encoder.subsampling.linear",
            "encoder_projector",
            "decoder.decoder_projector",
            "joint.head",
            "encoder.subsampling.layers.3",
            "encoder.subsampling.layers.6",
        ]
        for index in range(self.lstm_layer_count):
            unfused_names += [f"decoder.lstm.ih_l{index}", f"decoder.lstm.hh_l{index}"]
        fused_layers = {}
        for layer in self.encoder_layer_names:
            attention = f"{layer}.self_attn"
            fused_layers[attention] = [f"{attention}.{letter}_proj" for letter in "qkv"]
            unfused_names += [f"{layer}.{name}" for name in UNFUSED_ENCODER_LINEAR_NAMES]
        return fused_layers | {name: [name] for name in unfused_names}


class ParakeetCheckpoint:
    """The files of one model.

    Attributes:
        dims: The model's sizes.
        tokenizer: Its tokenizer.
        fingerprint: Identifies its weights.
    """

    def __init__(self, source: str) -> None:
        """Read the model's metadata, and download its files if necessary.

        Args:
            source: The model's Hub id or directory.

        Raises:
            ModelError: A file is missing or corrupt, or the architecture is not supported.
        """
        self._source = source
        if source == PARAKEET_MODEL_ID and is_hub_id(source):
            self._source = f"{source}@{REVISION}"
        try:
            config = json.loads(fetch_model_file(self._source, CONFIG_FILENAME).read_bytes())
            self.dims = _parse_dimensions(config)
            tokenizer_path = fetch_model_file(self._source, "tokenizer.json")
            self.tokenizer = Tokenizer.from_buffer(tokenizer_path.read_bytes())
            self._weights_path = fetch_model_file(self._source, WEIGHTS_FILENAME)
            self.fingerprint = self._compute_fingerprint()
        except (OSError, LookupError, ValueError, SafetensorError) as error:
            raise ModelError(
                f"{source}: cannot be read as a Parakeet model ({summarize_error(error)}); "
                "download it again"
            ) from error

    def load_state(self, dtype: torch.dtype) -> StateDict:
        """Return all tensors. If `dtype` is int8, the linear layers are quantized, with a cache."""
        if dtype != torch.int8:
            stored_state = load_file(self._weights_path)
            return {_convert_tensor_name(name): tensor for name, tensor in stored_state.items()}
        file_status = self._weights_path.stat()
        cache_key = compute_digest(
            INT8_CACHE_VERSION,
            self.fingerprint,
            file_status.st_size,
            file_status.st_mtime_ns,
            get_int8_weight_limit(),
        )
        directory = get_cache_directory("int8") / cache_key[:24]
        state: StateDict = {}
        try:
            ensure_directory(directory, lambda: self._write_int8(directory))
        except OSError as error:
            report_cache_error(error)
            for _, shard in self._convert_to_int8():
                state |= shard
            return state
        for shard_path in directory.glob("*.safetensors"):
            state |= load_file(shard_path)
        return state

    def export_model(self, adapter: Adapter | None, directory: Path) -> None:
        """Merge `adapter` into the float weights; write them to `directory` for transformers."""
        for filename in METADATA_FILENAMES:
            path = find_model_file(self._source, filename)
            if path:
                shutil.copyfile(path, directory / filename)
        state = load_file(self._weights_path)
        if adapter:
            adapter.merge_into(state)
        save_file(state, directory / WEIGHTS_FILENAME, {"format": "pt"})

    def _compute_fingerprint(self) -> str:
        """Hash the first rows of every matrix, which any fine-tune changes. All rows are slow."""
        sha = hashlib.sha256()
        with safe_open(self._weights_path, "pt") as file:
            for name in sorted(file.keys()):
                tensor_slice = file.get_slice(name)
                if len(tensor_slice.get_shape()) > 1:
                    sha.update(tensor_slice[:2].half().numpy().data)
        return sha.hexdigest()[:16]

    def _write_int8(self, directory: Path) -> None:
        directory.mkdir()
        log.info("converting %s to int8, which is done once", get_repository_id(self._source))
        for shard_name, shard in self._convert_to_int8():
            try:
                save_file(shard, directory / f"{shard_name}.safetensors")
            except SafetensorError as error:
                raise OSError(f"{directory}: could not write the model ({error})") from error

    def _convert_to_int8(self) -> Iterator[tuple[str, StateDict]]:
        """Yield the name and the quantized tensors of each shard.

        Each encoder layer is one shard, so that its file is released as soon as it is loaded.
        """
        linear_names = {name for names in self.dims.fusion.values() for name in names}
        names_by_shard = defaultdict(list)
        with safe_open(self._weights_path, "pt") as file:
            for name in sorted(file.keys()):
                shard_name = name.split(".")[2] if name.startswith("encoder.layers.") else "rest"
                names_by_shard[shard_name].append(name)
        for shard_name, names in track_progress(names_by_shard.items(), "converting"):
            # The file is reopened, as the pages that were read stay in memory while it is open.
            with safe_open(self._weights_path, "pt") as file:
                shard = {
                    _convert_tensor_name(name): file.get_tensor(name).float() for name in names
                }
            for layer in linear_names & {name.removesuffix(".weight") for name in shard}:
                weight = shard[f"{layer}.weight"].flatten(1)
                values, scales = quantize_rows(weight, get_int8_weight_limit())
                shard[f"{layer}.weight"] = values
                shard[f"{layer}.scales"] = scales
            yield shard_name, shard


def _parse_dimensions(config: dict[str, Any]) -> ParakeetDimensions:
    """Read the sizes from config.json, or raise ValueError for an unsupported architecture."""
    encoder_config = config["encoder_config"]
    for key, required_value in REQUIRED_ENCODER_CONFIG.items():
        if encoder_config[key] != required_value:
            raise ValueError(
                f"its {key} is {encoder_config[key]}, and only {required_value} is supported"
            )
    return ParakeetDimensions(
        mel_count=encoder_config["num_mel_bins"],
        layer_count=encoder_config["num_hidden_layers"],
        head_count=encoder_config["num_attention_heads"],
        blank_id=config["blank_token_id"],
        durations=tuple(config["durations"]),
        lstm_layer_count=config["num_decoder_layers"],
    )


def _convert_tensor_name(name: str) -> str:
    """Rename the LSTM's tensors to those of linear layers: `weight_ih_l0` to `ih_l0.weight`."""
    if not name.startswith("decoder.lstm."):
        return name
    parameter, layer = name.removeprefix("decoder.lstm.").split("_", 1)
    return f"decoder.lstm.{layer}.{parameter}"
