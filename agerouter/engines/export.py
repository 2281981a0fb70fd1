"""The formats in which a model is exported for other libraries. This imports no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

EXPORT_FORMATS = ("ctranslate2", "transformers", "openai")
EXPORT_CACHE_VERSION = 1  # increment it with any change to the exported files


class ModelExport(NamedTuple):
    """A model that is ready to be exported.

    Attributes:
        fingerprint: The fingerprint of the model's weights, without the adapter.
        write: Writes the model, with the adapter merged in, into an existing directory.
    """

    fingerprint: str
    write: Callable[[Path], None]


def get_export_path(directory: Path, export_format: str) -> Path:
    """Return the path from which the library of `export_format` loads the export in `directory`."""
    return directory / "model.pt" if export_format == "openai" else directory
