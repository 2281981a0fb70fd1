"""The conversion of a LoRA adapter that PEFT saved for Whisper."""

import json
import math
import re
from pathlib import Path
from typing import Any

from agerouter.engines.whisper.network import WhisperNetwork
from agerouter.engines.whisper.tokens import is_multilingual
from agerouter.engines.whisper.weights import (
    READ_ERRORS,
    TO_OPENAI_NAMES,
    compute_fingerprint,
    load_whisper,
    read_state_file,
    rename_tensor,
)
from agerouter.errors import ModelError
from agerouter.runtime.lora import Adapter, LayerShapes, StateDict
from agerouter.runtime.model_files import (
    PEFT_CONFIG_FILENAME,
    fetch_model_file,
    get_repository_id,
    is_hub_id,
    summarize_error,
)

MERGE_ADVICE = "merge it with PEFT's merge_and_unload(), save it, and give that directory"
# Other initializations, such as PiSSA, OLoRA, CorDA and LoftQ, also change the base weights.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
UNSUPPORTED_VARIANT_KEYS = (
    "alpha_pattern",
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "kasa_config",
)
LORA_KEY_PATTERN = re.compile(
    r"base_model\.model\.(?P<layer>.*(?:_proj|fc\d))\.lora_(?P<matrix>[AB])\.weight"
)


def import_peft_adapter(
    source: str, network: WhisperNetwork, fingerprint: str, base_model_name: str
) -> Adapter:
    """Read an adapter that PEFT saved, and check that it is for the bundle's model.

    Args:
        source: The adapter's Hub id or directory.
        network: The bundle's model.
        fingerprint: The fingerprint of that model.
        base_model_name: The name under which the bundle refers to it.

    Raises:
        ModelError: The adapter is unreadable, is no plain LoRA, or is for another model.
    """
    try:
        config = json.loads(fetch_model_file(source, PEFT_CONFIG_FILENAME).read_bytes())
        weights_path = fetch_model_file(source, "adapter_model.safetensors", "adapter_model.bin")
        state = read_state_file(weights_path)
        _require_plain_lora(source, config)
        adapter = _convert_weights(source, config, state)
    except READ_ERRORS as error:
        raise ModelError(
            f"{source}: cannot be read as a PEFT adapter ({summarize_error(error)}); "
            "download it again"
        ) from error
    declared_base = config.get("base_model_name_or_path") or ""
    if _has_matching_shapes(adapter, network.weights.shapes) and _may_be_same_model(
        declared_base, base_model_name, network, fingerprint
    ):
        return adapter
    raise ModelError(
        f"{source} is an adapter for {declared_base or 'another model'}, but the bundle's Whisper "
        f"is {base_model_name}; attach it to a new bundle, with "
        f"--base-model {declared_base or 'ITS_BASE'}"
    )


def _require_plain_lora(source: str, config: dict[str, Any]) -> None:
    unsupported_keys = [key for key in UNSUPPORTED_VARIANT_KEYS if config.get(key)]
    if config.get("init_lora_weights", True) not in SUPPORTED_INITIALIZATIONS:
        unsupported_keys.append("init_lora_weights")
    if config["peft_type"] != "LORA":
        unsupported_keys.append("peft_type")
    if unsupported_keys:
        key = unsupported_keys[-1]
        raise ModelError(f"{source}: not plain LoRA, as its {key} is {config[key]}; {MERGE_ADVICE}")


def _convert_weights(source: str, config: dict[str, Any], state: StateDict) -> Adapter:
    """Rename PEFT's matrices A and B to `down` and `up`, and fold its scaling into `up`."""
    weights = {}
    for key, tensor in state.items():
        match = LORA_KEY_PATTERN.fullmatch(key)
        if not match:
            raise ModelError(
                f"{source}: {key} is not LoRA on an inner linear layer; {MERGE_ADVICE}"
            )
        layer = rename_tensor(match["layer"], TO_OPENAI_NAMES)
        weight = tensor.float()
        if match["matrix"] == "A":
            weights[f"{layer}.down"] = weight
        else:
            rank = weight.shape[1]
            divisor = math.sqrt(rank) if config.get("use_rslora") else rank
            weights[f"{layer}.up"] = weight * (config["lora_alpha"] / divisor)
    return Adapter(weights)


def _has_matching_shapes(adapter: Adapter, shapes: LayerShapes) -> bool:
    for key, down in adapter.weights.items():
        if key.endswith(".down"):
            name = key.removesuffix(".down")
            update_shape = (len(adapter.weights[f"{name}.up"]), down.shape[1])
            if shapes.get(name) != update_shape:
                return False
    return True


def _may_be_same_model(
    declared_base: str, base_model_name: str, network: WhisperNetwork, fingerprint: str
) -> bool:
    """Compare by name or weights: whisper-base, whisper-base.en and fine-tunes share shapes."""
    if not declared_base or declared_base == base_model_name:
        return True
    if is_hub_id(declared_base) and is_hub_id(base_model_name):
        declared_id = get_repository_id(declared_base)
        return declared_id.lower() == get_repository_id(base_model_name).lower()
    if is_hub_id(declared_base) or Path(declared_base).exists():
        return compute_fingerprint(load_whisper(declared_base)) == fingerprint
    # It is a directory on the training machine, of which only the name can be checked.
    return declared_base.endswith(".en") != is_multilingual(network.dims)
