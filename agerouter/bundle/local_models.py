"""References to local models, so that a bundle holds no local path.

A bundle stores `NAME#ID`. The path that belongs to the random ID is recorded in the user's data
directory, which is not shared with the bundle.
"""

import logging
import os
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from agerouter.bundle.entries import SvmEntry
from agerouter.bundle.schema import BundleSettings
from agerouter.paths import remove_directories
from agerouter.runtime.model_files import LOCAL_REFERENCE
from agerouter.storage import write_atomically

log = logging.getLogger(__name__)


def remove_local_paths(settings: BundleSettings, bundle_directory: Path) -> BundleSettings:
    """Return a copy of `settings` to store, with a reference instead of each absolute path."""
    stored_settings = _map_sources(settings, lambda path: _create_reference(path, bundle_directory))
    for entry in (*stored_settings.routes, *stored_settings.classifiers.values()):
        clip_counts: Counter[str] = Counter()
        for label, clip_count in entry.trained_on.items():
            clip_counts[remove_directories(label)] += clip_count
        entry.trained_on = dict(clip_counts)
    return stored_settings


def resolve_references(settings: BundleSettings, bundle_directory: Path) -> BundleSettings:
    """Return a copy of stored `settings` with the path of each reference that can be resolved."""
    return _map_sources(settings, lambda source: _resolve_reference(source, bundle_directory))


def _map_sources(settings: BundleSettings, convert: Callable[[str], str]) -> BundleSettings:
    """Apply `convert` to every field that names a model, in a copy of `settings`."""
    result = settings.model_copy(deep=True)
    result.base_model = convert(result.base_model)
    if result.multilingual_model:
        result.multilingual_model = convert(result.multilingual_model)
    if result.fallback_model:
        result.fallback_model = convert(result.fallback_model)
    for route in result.routes:
        if route.model:
            route.model = convert(route.model)
    svm_entries = [entry for entry in result.classifiers.values() if isinstance(entry, SvmEntry)]
    for entry in (*svm_entries, *result.verifiers, result.language_probe):
        if entry and entry.own_model:
            entry.own_model = convert(entry.own_model)
    return result


def _get_index_directory() -> Path:
    return platformdirs.user_data_path("agerouter") / "models"


def _create_reference(source: str, bundle_directory: Path) -> str:
    """Return `NAME#ID` for an absolute path, and record it. Any other `source` is unchanged."""
    path = Path(source)
    if not path.is_absolute():
        return source
    content = os.fsencode(path)
    with suppress(OSError):
        for index_path in sorted(_get_index_directory().glob("[!.]*")):
            if index_path.read_bytes() == content:
                return f"{path.name}#{index_path.name}"
    model_id = secrets.token_hex(8)
    try:
        write_atomically(_get_index_directory() / model_id, content)
    except OSError as error:
        log.warning(
            "cannot record where %s is (%s); put it inside or beside %s, where it is also found",
            path,
            error,
            bundle_directory,
        )
    return f"{path.name}#{model_id}"


def _resolve_reference(source: str, bundle_directory: Path) -> str:
    """Search for the model at its recorded path, then inside the bundle, then beside it."""
    match = LOCAL_REFERENCE.fullmatch(source)
    if match is None:
        return source
    bundle_directory = bundle_directory.resolve()
    candidates = [bundle_directory / match["name"], bundle_directory.parent / match["name"]]
    with suppress(OSError):
        recorded_path = (_get_index_directory() / match["id"]).read_bytes()
        candidates.insert(0, Path(os.fsdecode(recorded_path)))
    for path in candidates:
        if path != bundle_directory and os.path.exists(path):
            return str(path)
    return source
