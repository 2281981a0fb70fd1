"""The engine for a model's id or path. torch is imported only when a model is loaded."""

from __future__ import annotations

import importlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.engines.export import ModelExport
from agerouter.engines.spec import EngineSpec
from agerouter.errors import LanguageError
from agerouter.runtime.model_files import (
    CONFIG_FILENAME,
    PEFT_CONFIG_FILENAME,
    find_model_file,
    get_repository_id,
    is_hub_id,
    pin_revision,
)
from agerouter.storage import compute_digest, compute_file_digest, resolve_if_path
from agerouter.types.capabilities import EngineCapabilities

if TYPE_CHECKING:
    from agerouter.engines.base import Engine, LocalRecognizer
    from agerouter.runtime.lora import Adapter

# Each module defines an EngineSpec named SPEC. The first also takes any model that none matches,
# like an openai .pt file, and reports what is wrong with an invalid one.
SPEC_MODULES = [
    "agerouter.engines.whisper.spec",
    "agerouter.engines.parakeet.spec",
]
CHECKPOINT_FILE_PATTERNS = (CONFIG_FILENAME, "*.safetensors", "pytorch_model*.bin")


def find_engine_spec(source: str) -> EngineSpec:
    """Return the registry entry of the engine that runs a model.

    Args:
        source: The model's Hub id or path. Unless the id is a known one, its config.json is read.

    Raises:
        ModelError: `source` does not exist, or its config.json cannot be downloaded.
    """
    specs = _load_specs()
    repository_id = get_repository_id(source)
    for spec in specs:
        if spec.repository_pattern and re.fullmatch(spec.repository_pattern, repository_id):
            return spec
    model_type = _read_model_type(source)
    for spec in specs:
        if model_type.startswith(spec.model_type_prefix):
            return spec
    return specs[0]


def get_capabilities(source: str) -> EngineCapabilities:
    """Return the capabilities of the family of the model `source`, without loading its weights.

    Those of the loaded model, `Engine.capabilities`, may be narrower. For the errors, see
    `find_engine_spec`.
    """
    return find_engine_spec(source).capabilities


def require_engine_language(language: str) -> None:
    """Raise LanguageError if no engine has the code `language`, before any model is downloaded."""
    if not any(language in spec.capabilities.languages for spec in _load_specs()):
        raise LanguageError(
            f"the engines have no language {language!r}; give another language, or omit it to "
            "have it detected"
        )


def load_engine(source: str, device: str = "auto") -> Engine:
    """Load a model.

    Args:
        source: The model's Hub id or path.
        device: The name of the device, as for `select_backend`.

    Raises:
        ModelError: The model cannot be downloaded or read, or the device is unusable.
    """
    engine_class = find_engine_spec(source).import_engine_class()
    return engine_class(resolve_if_path(source), device)


def load_checkpoint_recognizer(source: str, device: str) -> LocalRecognizer:
    """Load a fully fine-tuned model as a recogniser, like `load_engine`.

    Its fingerprint may equal that of its base model, so its commit or digest identifies it.
    """
    from agerouter.engines.base import LocalRecognizer

    engine = load_engine(source, device)
    if is_hub_id(source):
        return LocalRecognizer(engine, checkpoint=pin_revision(source))
    return LocalRecognizer(engine, checkpoint=compute_checkpoint_digest(Path(source)))


def prepare_export(source: str, adapter: Adapter | None, export_format: str) -> ModelExport:
    """Read the model `source` for export. See `Engine.prepare_export`."""
    engine_class = find_engine_spec(source).import_engine_class()
    return engine_class.prepare_export(source, adapter, export_format)


def is_peft_adapter(source: str) -> bool:
    """Return whether `source` is an adapter that PEFT saved, for `Engine.import_adapter`."""
    return find_model_file(source, PEFT_CONFIG_FILENAME) is not None


def compute_checkpoint_digest(path: Path) -> str:
    """Return the digest of a .pt file, or of the configuration and weights in a model directory."""
    if not path.is_dir():
        return compute_file_digest(path)
    file_paths = sorted(file for pattern in CHECKPOINT_FILE_PATTERNS for file in path.glob(pattern))
    return compute_digest(*map(compute_file_digest, file_paths))


def _load_specs() -> list[EngineSpec]:
    return [importlib.import_module(name).SPEC for name in SPEC_MODULES]


def _read_model_type(source: str) -> str:
    """Return the `model_type` of the model's config.json, or "" if there is no valid one."""
    try:
        config_path = find_model_file(source, CONFIG_FILENAME)
        return str(json.loads(config_path.read_bytes())["model_type"]) if config_path else ""
    except (KeyError, TypeError, ValueError):
        return ""
