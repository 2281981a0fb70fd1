"""Whisper's weights from the Hugging Face Hub, a local directory or an openai .pt file."""

import hashlib
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import whisper
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from whisper.model import Linear, ModelDimensions, Whisper

from agerouter.errors import ModelError
from agerouter.runtime.lora import StateDict
from agerouter.runtime.model_files import (
    CONFIG_FILENAME,
    fetch_model_file,
    find_model_file,
    summarize_error,
)


class VocabularyLayout(NamedTuple):
    """The number of mel bands and the start token of OpenAI's models with one vocabulary."""

    mel_count: int
    start_token_id: int


WEIGHT_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
LAYOUTS_BY_VOCABULARY_SIZE = {
    51864: VocabularyLayout(mel_count=80, start_token_id=50257),
    51865: VocabularyLayout(mel_count=80, start_token_id=50258),
    51866: VocabularyLayout(mel_count=128, start_token_id=50258),
}
TIMESTAMP_TOKEN_COUNT = 1501  # at the end of every vocabulary
# Settings that transformers supports with other values, and openai-whisper does not.
REQUIRED_CONFIG = {"activation_function": "gelu", "scale_embedding": False}
# Regular expressions from Hugging Face's tensor names to openai-whisper's, applied in this order.
TO_OPENAI_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_tokens": "token_embedding",
    r"embed_positions\.weight": "positional_embedding",
}
CONFIG_KEYS_BY_DIMENSION = {
    "n_mels": "num_mel_bins",
    "n_audio_ctx": "max_source_positions",
    "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads",
    "n_audio_layer": "encoder_layers",
    "n_vocab": "vocab_size",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads",
    "n_text_layer": "decoder_layers",
}
SIZES_BY_WIDTH = {384: "tiny", 512: "base", 768: "small", 1024: "medium", 1280: "large"}
DECODER_LAYER_COUNTS = {"tiny": 4, "base": 6, "small": 12, "medium": 24, "large": 32}
UNSUPPORTED_MODEL_ADVICE = "run it in its own library, with `wrap` or as a route on another server"
READ_ERRORS = (
    OSError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
    SafetensorError,
    pickle.UnpicklingError,
)


class _SkipInitialization(TorchFunctionMode):
    """Disables torch.nn.init, which is slow and would advance the caller's random generator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == torch.nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def load_whisper(source: str) -> Whisper:
    """Load a model as openai-whisper's class, frozen and on the CPU.

    Args:
        source: A Hub id, a directory that transformers saved, or an openai .pt file.

    Raises:
        ModelError: The model cannot be downloaded or read, or its architecture is not supported.
    """
    try:
        if Path(source).is_file():
            dims, state = _read_openai_checkpoint(source)
        else:
            dims, state = _read_hugging_face_model(source)
        with _SkipInitialization():
            model = Whisper(dims)
        model.load_state_dict(state)
    except READ_ERRORS as error:
        raise ModelError(
            f"{source}: cannot be read as a Whisper model ({summarize_error(error)}); download it "
            "again, or name a Hugging Face id, a directory with config.json or an openai .pt file"
        ) from error
    alignment_heads = get_alignment_heads(model)
    if alignment_heads:
        model.set_alignment_heads(alignment_heads)
    return model.eval().requires_grad_(False)


def compute_fingerprint(model: Whisper) -> str:
    """Hash the weights that adapters build on. The result is equal for every file format."""
    sha = hashlib.sha256()
    for layer in model.modules():
        if isinstance(layer, Linear):
            sha.update(layer.weight.detach().cpu().half().numpy().data)
    return sha.hexdigest()[:16]


def get_release_name(model: Whisper) -> str | None:
    """Return OpenAI's release with the shape of `model`, like "base.en"; None if there is none."""
    size = SIZES_BY_WIDTH.get(model.dims.n_audio_state)
    decoder_layer_count = model.dims.n_text_layer
    if size == "large" and model.dims.n_mels == 128:
        return {32: "large-v3", 4: "large-v3-turbo"}.get(decoder_layer_count)
    if size is None or decoder_layer_count != DECODER_LAYER_COUNTS[size]:
        return None
    if size == "large":
        return "large-v2"
    return size if model.is_multilingual else f"{size}.en"


def get_alignment_heads(model: Whisper) -> bytes | None:
    """Return the serialized mask of the heads that follow the words in time, if it is known.

    Weight files omit it, and a fine-tuned model has that of its release.
    """
    return whisper._ALIGNMENT_HEADS.get(get_release_name(model))


def list_alignment_heads(model: Whisper) -> list[list[int]]:
    """Return the layer index and head index of each alignment head that `model` is set to."""
    return model.alignment_heads.indices().T.tolist()


def read_state_file(path: Path) -> StateDict:
    """Read the tensors of a safetensors file, or of a pickled .bin file."""
    return _unpickle_tensors(path) if path.suffix == ".bin" else load_file(path)


def rename_tensor(name: str, replacements: Mapping[str, str]) -> str:
    """Apply each regular expression of `replacements` to `name`, in order."""
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name


def _read_openai_checkpoint(path: str) -> tuple[ModelDimensions, StateDict]:
    checkpoint = _unpickle_tensors(path)
    dims = ModelDimensions(**checkpoint["dims"])
    _require_standard_vocabulary(path, dims, {})
    return dims, checkpoint["model_state_dict"]


def _read_hugging_face_model(source: str) -> tuple[ModelDimensions, StateDict]:
    config = json.loads(fetch_model_file(source, CONFIG_FILENAME).read_bytes())
    dims = ModelDimensions(**{name: config[key] for name, key in CONFIG_KEYS_BY_DIMENSION.items()})
    _require_standard_vocabulary(source, dims, config)
    for key, required_value in REQUIRED_CONFIG.items():
        if config.get(key, required_value) != required_value:
            raise ModelError(
                f"{source}: its {key} is {config[key]}, and only {required_value} is supported; "
                f"{UNSUPPORTED_MODEL_ADVICE}"
            )
    weights_path = fetch_model_file(source, *WEIGHT_FILENAMES)
    if weights_path.suffix == ".json":
        state: StateDict = {}
        for shard_name in set(json.loads(weights_path.read_bytes())["weight_map"].values()):
            state |= read_state_file(fetch_model_file(source, shard_name))
    else:
        state = read_state_file(weights_path)
    if "proj_out.weight" in state:
        output_weight = state.pop("proj_out.weight")
        if not torch.equal(output_weight, state["model.decoder.embed_tokens.weight"]):
            raise ValueError("its output layer is not tied to its token embedding")
    return dims, {rename_tensor(name, TO_OPENAI_NAMES): tensor for name, tensor in state.items()}


def _require_standard_vocabulary(
    source: str, dims: ModelDimensions, config: dict[str, Any]
) -> None:
    """Reject added tokens, which would shift the special tokens' ids that the size implies."""
    layout = LAYOUTS_BY_VOCABULARY_SIZE.get(dims.n_vocab)
    if layout:
        start_token_id = config.get("decoder_start_token_id", layout.start_token_id)
        if VocabularyLayout(dims.n_mels, start_token_id) == layout:
            return
        path = find_model_file(source, "generation_config.json")
        generation_config = json.loads(path.read_bytes()) if path else {}
        no_timestamps_token_id = dims.n_vocab - TIMESTAMP_TOKEN_COUNT - 1
        if generation_config.get("no_timestamps_token_id") == no_timestamps_token_id:
            return
    raise ModelError(
        f"{source}: it has added tokens or a custom vocabulary ({dims.n_vocab} tokens); "
        f"{UNSUPPORTED_MODEL_ADVICE}"
    )


def _unpickle_tensors(path: str | Path) -> Any:
    """Load a pickled file, unless torch is older than 2.10, where `weights_only` can run code."""
    if torch.__version__ < "2.10":  # a TorchVersion, which compares as a version number
        raise ModelError(
            f"{path}: torch {torch.__version__} cannot read a pickled model safely; "
            "upgrade to torch 2.10 or later, or give a directory with safetensors weights"
        )
    return torch.load(path, map_location="cpu", weights_only=True)
