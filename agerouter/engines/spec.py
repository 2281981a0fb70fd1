"""The description by which the registry selects an engine without importing its network."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agerouter.types.capabilities import EngineCapabilities

if TYPE_CHECKING:
    from agerouter.engines.base import Engine


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """An entry of the engine registry.

    Attributes:
        class_path: The engine's class, as "module:name".
        capabilities: The capabilities of the model family.
        model_type_prefix: The start of the `model_type` in the config.json of its models.
        repository_pattern: A regular expression for the Hub ids that are known to be its models,
            for which no config.json has to be read.
    """

    class_path: str
    capabilities: EngineCapabilities
    model_type_prefix: str
    repository_pattern: str | None = None

    def import_engine_class(self) -> type[Engine]:
        """Import the engine's module, and with it torch, and return the class."""
        return pkgutil.resolve_name(self.class_path)
