"""Parakeet's entry in the engine registry. This imports no torch."""

import re

from agerouter.engines.parakeet.vocabulary import LANGUAGE_SCRIPTS
from agerouter.engines.spec import EngineSpec
from agerouter.runtime.model_files import PARAKEET_MODEL_ID
from agerouter.types.capabilities import AdaptationDefaults, EngineCapabilities
from agerouter.types.chunking import ChunkingConfig

SPEC = EngineSpec(
    class_path="agerouter.engines.parakeet.engine:ParakeetEngine",
    model_type_prefix="parakeet",
    repository_pattern=re.escape(PARAKEET_MODEL_ID),
    capabilities=EngineCapabilities(
        name="Parakeet",
        languages=tuple(LANGUAGE_SCRIPTS),
        training_languages=("en",),
        language_scripts=LANGUAGE_SCRIPTS,
        chunking=ChunkingConfig(
            max_seconds=60.0,  # on dev, 30 s has more errors
            max_pause_seconds=10.0,
            overlap_seconds=2.5,
            always_times_words=True,
            max_pack_seconds=30.0,
        ),
        export_formats=("transformers",),
        adaptation=AdaptationDefaults(
            learning_rate=5e-4,
            training_minutes=75,
            may_start_from_other_group=True,
            averages_with_initial_adapter=True,
        ),
        shipped_bundle="parakeet",
    ),
)
