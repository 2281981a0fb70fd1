"""The files of a model, from a directory or from the Hugging Face Hub.

A model's `source` is a path, or a Hub id of the form `owner/name[@revision]`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.constants
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from agerouter.errors import DownloadError, ModelError

CONFIG_FILENAME = "config.json"
PEFT_CONFIG_FILENAME = "adapter_config.json"
PARAKEET_MODEL_ID = "nvidia/parakeet-tdt-0.6b-v3"
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+(@\w[\w./-]*)?")
# The form in which a bundle refers to a model on the machine where the bundle was saved.
LOCAL_REFERENCE = re.compile(r"(?P<name>[^/\\]+)#(?P<id>[0-9a-f]{16})")


def set_model_cache_directory(directory: Path) -> None:
    """Use `directory` instead of Hugging Face's cache, for the rest of this process."""
    huggingface_hub.constants.HF_HUB_CACHE = str(directory.expanduser().resolve())


def is_hub_id(source: str) -> bool:
    """Return whether `source` has the form of a Hub id and is no local path."""
    if not HUB_ID_PATTERN.fullmatch(source) or source.endswith(".pt"):
        return False
    return not os.path.exists(source)


def get_repository_id(source: str) -> str:
    """Return the Hub id `source` without its revision."""
    return source.partition("@")[0]


def pin_revision(source: str) -> str:
    """Return the Hub id `source` with the commit that it resolves to on this machine."""
    commit = fetch_model_file(source, CONFIG_FILENAME).parent.name
    return f"{get_repository_id(source)}@{commit}"


def find_model_file(source: str, *filenames: str) -> Path | None:
    """Like `fetch_model_file`, but return None if the model has none of `filenames`.

    Offline, a cached model is assumed to have only the files that are in the cache.
    """
    if os.path.isfile(source):
        return None
    try:
        return fetch_model_file(source, *filenames)
    except FileNotFoundError:
        return None
    except ModelError as error:
        is_offline = isinstance(error.__cause__, LocalEntryNotFoundError)
        if is_offline and _read_cache_entry(source, CONFIG_FILENAME):
            return None
        raise


def fetch_model_file(source: str, *filenames: str) -> Path:
    """Return the local path of a model's file. A cached file needs no network access.

    Args:
        source: A directory or a Hub id.
        *filenames: Alternative names of the file, in order of preference.

    Raises:
        FileNotFoundError: The model has none of `filenames`.
        DownloadError: The download failed.
        ModelError: `source` is neither a directory nor a Hub id.
    """
    local_reference = LOCAL_REFERENCE.fullmatch(source)
    if os.path.isdir(source):
        candidate_paths = (Path(source, filename) for filename in filenames)
        path = next(filter(Path.is_file, candidate_paths), None)
    elif is_hub_id(source):
        path = _fetch_hub_file(source, filenames)
    elif local_reference:
        raise ModelError(
            f"the bundle's local model {local_reference['name']!r} was moved or is on another "
            "machine; put it inside or beside the bundle's directory, or give a base model as "
            "--base-model"
        )
    else:
        raise ModelError(
            f"{source}: no such model file or directory; check the path, "
            "or give a Hugging Face id like openai/whisper-base"
        )
    if path is None:
        raise FileNotFoundError(f"it has no {filenames[0]}")
    return path


def summarize_error(error: Exception) -> str:
    """Return the type of `error` and the first sentence of its message."""
    first_line = str(error).strip().partition("\n")[0]
    first_sentence = first_line.partition(". ")[0]
    return f"{type(error).__name__}: {first_sentence}"


def _fetch_hub_file(source: str, filenames: Sequence[str]) -> Path | None:
    cache_entries = {filename: _read_cache_entry(source, filename) for filename in filenames}
    for entry in cache_entries.values():
        if isinstance(entry, str):
            return Path(entry)
    for filename, entry in cache_entries.items():
        if entry is None:
            path = _download_file(source, filename)
            if path:
                return path
    return None


def _read_cache_entry(source: str, filename: str) -> object:
    """Return the cached path as a str, a marker if the Hub has no such file, or None if unknown."""
    return huggingface_hub.try_to_load_from_cache(filename=filename, **_parse_hub_id(source))


def _download_file(source: str, filename: str) -> Path | None:
    """Return the path of the downloaded file, or None if the Hub has no such file."""
    try:
        return Path(huggingface_hub.hf_hub_download(filename=filename, **_parse_hub_id(source)))
    except Exception as error:  # the Hub's client also raises the errors of its HTTP library
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        advice = "or point --base-model at a directory that holds the model"
        if get_repository_id(source) == PARAKEET_MODEL_ID:
            advice += "; --bundle base needs a smaller download"
        raise DownloadError(
            f"could not download {source} from Hugging Face ({summarize_error(error)}); "
            "check the name, the connection and the free space in its cache (HF_HOME)",
            advice,
        ) from error


def _parse_hub_id(source: str) -> dict[str, Any]:
    repository_id, _, revision = source.partition("@")
    return {"repo_id": repository_id, "revision": revision or None}
